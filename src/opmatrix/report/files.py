"""Records on disk. The format is described in docs/reference/records.md."""

from __future__ import annotations

import contextlib
import json
import math
import os
import shutil
from collections import Counter
from collections.abc import Mapping
from functools import partial
from itertools import islice
from pathlib import Path
from typing import Any, get_args

from opmatrix import __version__
from opmatrix.child.endings import NO_ROOM
from opmatrix.errors import UsageError
from opmatrix.report import markdown
from opmatrix.report.model import LABELS, Backend, Record, Result, Status
from opmatrix.report.redaction import redact_record
from opmatrix.text import LINE_LIMIT, inert, one_line

__all__ = ["SCHEMA", "TOOL", "is_stream", "read_json", "write_json", "write_markdown"]

SCHEMA = 1
TOOL = "opmatrix"
# Reading takes several times this much memory.
MOST_MEBIBYTES = 256
_JSON_TYPES: dict[type, str] = {str: "text", list: "a list", dict: "an object"}


def write_json(record: Record, path: str | Path) -> None:
    record = redact_record(record)
    document = {
        "schema": SCHEMA,
        "tool": TOOL,
        "version": __version__,
        "command": record.command,
        "ok": record.ok,
        "context": record.context,
        "results": [
            {key: value for key, value in vars(result).items() if value is not None} for result in record.results
        ],
    }
    _write(Path(path), json.dumps(_strict(document), indent=2, allow_nan=False) + "\n")


def write_markdown(record: Record, path: str | Path, page: str | None = None) -> None:
    """`page` is a command's own account of the record, with its credentials already taken out."""
    _write(Path(path), page or markdown.render(redact_record(record)))


def read_json(path: str | Path) -> Record:
    """Raises UsageError for a file that is missing, cut short, not a record, or from a newer opmatrix."""
    try:
        document = _parse(Path(path))
    except MemoryError:
        raise UsageError(
            f"{path} is too large. A record has at most {MOST_MEBIBYTES} MiB, and must fit in memory. "
            "Check that this is the right file, or record fewer targets in one run."
        ) from None
    if not isinstance(document, dict) or document.get("tool") != TOOL or "schema" not in document:
        raise UsageError(f"{path} is JSON, but not an opmatrix record. Write one with --json FILE.")
    if isinstance(document["schema"], int | float) and document["schema"] > SCHEMA:
        raise UsageError(
            f"{path} has schema {one_line(document['schema'], 20)}, and opmatrix {__version__} reads schema {SCHEMA}. "
            "Upgrade opmatrix to read it."
        )
    try:
        return _record(document)
    except ValueError as error:
        raise UsageError(f"{path} is a damaged record: {error}. Run the command that wrote it again.") from None


def is_stream(path: Path) -> bool:
    """A pipe or a device is written to, never replaced. So is /dev/stdout where the shell has sent it to a log."""
    return str(path).startswith(("/dev/std", "/dev/fd/", "/proc/self/fd/")) or (path.exists() and not path.is_file())


def _parse(path: Path) -> object:
    try:
        with path.open("rb") as file:
            # In parts, since a pipe or a device does not say how long it is.
            data = b"".join(islice(iter(partial(file.read, 1 << 20), b""), MOST_MEBIBYTES))
            if file.read(1):
                raise MemoryError
    except OSError as error:
        raise UsageError(f"Cannot read {path}: {error.strerror}. Give a file that was written with --json.") from None
    try:
        # Given bytes, json finds the encoding by itself: a byte-order mark, or PowerShell's UTF-16.
        return _strict(json.loads(data))
    except (ValueError, RecursionError) as error:
        if not data.strip():
            problem = "is empty. Run the command that wrote it again"
        elif data.decode(json.detect_encoding(data), "replace").lstrip().startswith("{"):
            problem = f"is cut short or damaged ({one_line(error)}). Copy it again, or run its command again"
        else:
            problem = "is not JSON, so not an opmatrix record. Write one with --json FILE"
        raise UsageError(f"{path} {problem}.") from None


def _record(document: dict[str, Any]) -> Record:
    if document["schema"] != SCHEMA:
        raise ValueError(f"'schema' is {one_line(repr(document['schema']), 60)}, not the number {SCHEMA}")
    results = [_result(entry, number) for number, entry in enumerate(_field(document, "results", list), start=1)]
    for name, times in Counter(result.name for result in results).most_common(1):
        if times > 1:
            raise ValueError(f"{times} results are named '{one_line(name)}'")
    return Record(_field(document, "command", str), results, _field(document, "context", dict, {}))


def _result(entry: object, number: int) -> Result:
    try:
        if not isinstance(entry, dict):
            raise ValueError("it is not an object")
        for key, valid in (("status", get_args(Status)), ("backend", get_args(Backend))):
            if entry.get(key) not in valid:
                raise ValueError(f"'{key}' is {one_line(repr(entry.get(key)), 60)}, not one of {', '.join(valid)}")
        summary, detail = _field(entry, "summary", str, ""), _field(entry, "detail", str, "")
        name, data = _field(entry, "name", str), _field(entry, "data", dict, {})
        labels = {label: _field(entry, label, str) for label in LABELS if entry.get(label) is not None}
    except ValueError as error:
        raise ValueError(f"in result {number}, {error}") from None
    return Result(name, entry["status"], entry["backend"], summary, detail, data, **labels)


def _field(entry: dict[str, Any], key: str, kind: type, default: object = None) -> Any:
    value = entry.get(key, default)
    if not isinstance(value, kind):
        raise ValueError(f"'{key}' is not {_JSON_TYPES[kind]}" if key in entry else f"'{key}' is missing")
    return value


def _strict(value: object) -> object:
    """A value that every JSON parser takes. NaN and the infinities become text, and text is bounded."""
    if value is None or isinstance(value, bool | int):
        return value
    if isinstance(value, float):
        return value if math.isfinite(value) else str(float(value))
    if isinstance(value, Mapping):
        return {inert(key, LINE_LIMIT): _strict(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [_strict(item) for item in value]
    return inert(value)


def _write(path: Path, text: str) -> None:
    """Readers see the old file or the new one, never a part."""
    try:
        if is_stream(path):
            with path.open("a", encoding="utf-8") as stream:
                stream.write(text)
        else:
            _replace(Path(os.path.realpath(path)), text)
    except OSError as error:
        remedy = "Free some space, or name another file" if error.errno in NO_ROOM else "Name a file that you can write"
        raise UsageError(f"Cannot write {path}: {error.strerror}. {remedy}.") from None


def _replace(path: Path, text: str) -> None:
    path.parent.mkdir(parents=True, exist_ok=True)
    draft = path.with_name(f".opmatrix-{os.urandom(6).hex()}.tmp")
    try:
        with draft.open("x", encoding="utf-8") as stream:
            with contextlib.suppress(OSError):
                shutil.copymode(path, draft)
            stream.write(text)
            stream.flush()
            os.fsync(stream.fileno())
        draft.replace(path)
    finally:
        with contextlib.suppress(OSError):
            draft.unlink()
