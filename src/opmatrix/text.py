"""The one exit for outside text: it shows no credential, steers no terminal or CI runner, and floods no report."""

from __future__ import annotations

import math
import re
import unicodedata
from collections.abc import Iterator

from opmatrix.masking import redact

DETAIL_LIMIT = 16_000
LINE_LIMIT = 400
# Control and format characters (bidirectional overrides among them), lone surrogates and line separators.
_UNSAFE_CATEGORIES = {"Cc", "Cf", "Cs", "Zl", "Zp"}
# GitHub obeys "::" after any indent. It, Azure Pipelines and TeamCity obey "##[" or "##name[" anywhere in a line.
_WORKFLOW_COMMAND = re.compile(r"^[^\S\n]*::|##(?=\w{0,20}\[)", re.MULTILINE)
# No credential is as long, so a cut this far from what is shown cannot leave half of one in sight.
_MASKED_BEYOND = 20_000


def plain(text: object, limit: int = DETAIL_LIMIT, secrets: list[str] | None = None) -> str:
    """`text` with its credentials masked, and then as `inert` gives it."""
    masked, unseen = _masked(text, limit, secrets)
    return inert(masked, limit, unseen)


def one_line(text: object, limit: int = LINE_LIMIT) -> str:
    """Like `plain`, with each run of white space made one space."""
    masked, unseen = _masked(text, limit)
    return inert(" ".join(masked.split()), limit, unseen)


def _masked(text: object, limit: int, secrets: list[str] | None = None) -> tuple[str, int]:
    whole, reach = str(text), limit + _MASKED_BEYOND
    unseen = max(0, len(whole) - 2 * reach)
    return redact(whole[:reach] + whole[reach + unseen :], secrets), unseen


def inert(text: object, limit: int = DETAIL_LIMIT, unseen: int = 0) -> str:
    """`text` with control characters and workflow commands spelled out, in at most `limit` characters.

    A long text loses its middle, because a message leads with its cause and a traceback ends with it.
    `unseen` characters are missing from there already.
    """
    shown = _escape(str(text).replace("\r\n", "\n"))
    if len(shown) <= limit:
        return shown
    total = len(shown) + unseen
    kept = limit - len(_gap(total))
    if kept < 2:
        return shown[:limit]
    return shown[: kept - kept // 2] + _gap(total - kept) + shown[-(kept // 2) :]


def counted(number: int, noun: str) -> str:
    return f"{number:,} {noun}{'' if number == 1 else 's'}"


def flatten(value: object, path: str = "") -> Iterator[tuple[str, str]]:
    """Nested JSON values as pairs of a dotted key and a text. Nulls and empty lists are left out."""
    if isinstance(value, dict):
        for key, item in value.items():
            yield from flatten(item, f"{path}.{key}" if path else str(key))
    elif isinstance(value, list | tuple):
        if any(isinstance(item, dict) for item in value):
            yield from flatten(dict(enumerate(value)), path)
        elif value:
            yield path, ", ".join(map(str, value))
    elif value is not None:
        yield path, str(value)


def _gap(characters: int) -> str:
    return f" [... {characters:,} characters left out ...] "


def _escape(text: str) -> str:
    unsafe = [mark for mark in set(text) - {"\n", "\t"} if unicodedata.category(mark) in _UNSAFE_CATEGORIES]
    spelled = text.translate({ord(mark): mark.encode("unicode_escape").decode() for mark in unsafe})
    return _WORKFLOW_COMMAND.sub(lambda found: f"{found[0][:-1]}\\x{ord(found[0][-1]):02x}", spelled)


def percent(share: float) -> str:
    """Rounded down, so that 100% means all."""
    return f"{math.floor(share * 10_000) / 100:g}%"


def duration(seconds: float, spread: float) -> str:
    unit, factor = ("s", 1) if seconds >= 1 else ("ms", 1e3) if seconds >= 1e-3 else ("us", 1e6)
    return f"{seconds * factor:.3g} {unit} (spread {spread * factor:.2g})"
