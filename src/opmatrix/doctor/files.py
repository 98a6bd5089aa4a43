"""Installed files against the RECORD of their distribution."""

from __future__ import annotations

import base64
import csv
import hashlib
import time
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Literal, NamedTuple

from opmatrix.doctor.packages import Package

# For all the checks of one examination. After that, only the files that a failure names are looked at, by their size.
SECONDS = 10.0
_CHUNK = 1 << 20


class Entry(NamedTuple):
    """One line of a RECORD. `name` is relative to site-packages; `digest` and `size` may be empty."""

    package: Package
    name: str
    path: str
    digest: str
    size: str


@dataclass(frozen=True)
class Damage:
    """`by` is the distribution whose file is there instead."""

    entry: Entry
    state: Literal["missing", "overwritten", "changed"]
    by: Package | None = None

    def __str__(self) -> str:
        words = {"missing": "is missing", "overwritten": f"was overwritten by {self.by}", "changed": "was changed"}
        return f"{self.entry.name} of {self.entry.package} {words[self.state]}"


class Files:
    def __init__(self, packages: Iterable[Package]) -> None:
        self.entries = {package.name: _entries(package) for package in packages}
        self._claims: dict[str, list[Entry]] = defaultdict(list)
        for entry in self:
            self._claims[entry.path].append(entry)
        self._damage: dict[tuple[str, str, bool], Damage | None] = {}
        self._deadline = time.monotonic() + SECONDS
        self.cut_short = False

    def __iter__(self) -> Iterator[Entry]:
        return (entry for entries in self.entries.values() for entry in entries)

    def damage(self, name: str, is_named: Callable[[Entry], bool]) -> Iterator[Damage]:
        """Wheels hold gigabytes, so a file is read only if the failure names it or two distributions claim it."""
        for entry in self.entries.get(name, []):
            named = is_named(entry)
            if (key := (name, entry.path, named)) not in self._damage:
                # An entry without a digest is a generated file, which may come and go.
                wanted = named or (entry.digest and not self._out_of_time())
                self._damage[key] = self._check(entry, named) if wanted else None
            if found := self._damage[key]:
                yield found

    def _check(self, entry: Entry, named: bool) -> Damage | None:
        rivals = [other for other in self._claims[entry.path] if other.digest not in ("", entry.digest)]
        try:
            size = Path(entry.path).stat().st_size
            if not entry.digest or not (named or rivals) or self._holds(entry, size):
                return None
            by = next((other.package for other in rivals if self._holds(other, size)), None)
        except (FileNotFoundError, NotADirectoryError):
            return Damage(entry, "missing")
        except (OSError, ValueError, TypeError):
            # It cannot be read, or the RECORD names no usable hash. Neither shows damage.
            return None
        return Damage(entry, "overwritten" if by else "changed", by)

    def _holds(self, entry: Entry, size: int) -> bool:
        algorithm, _, expected = entry.digest.partition("=")
        hasher = hashlib.new(algorithm)
        if entry.size.isdecimal() and int(entry.size) != size:
            return False
        # A pipe or a device has no size, and reading it might never end.
        if size:
            with Path(entry.path).open("rb") as file:
                while chunk := file.read(_CHUNK):
                    if self._out_of_time():
                        return True
                    hasher.update(chunk)
        # Some builders write hexadecimal, against the standard.
        return expected.rstrip("=") in (
            base64.urlsafe_b64encode(hasher.digest()).decode().rstrip("="),
            hasher.hexdigest(),
        )

    def _out_of_time(self) -> bool:
        self.cut_short = time.monotonic() > self._deadline
        return self.cut_short


def _entries(package: Package) -> list[Entry]:
    """Not Distribution.files: since Python 3.12 that leaves out the files that are missing."""
    if package.metadata is None:
        return []
    try:
        rows = list(csv.reader((package.metadata / "RECORD").read_text(encoding="utf-8").splitlines()))
    except (OSError, ValueError, csv.Error):
        return []
    site = str(package.metadata.parent.absolute())
    # Installers move or rewrite scripts, bytecode and metadata, and no import needs them.
    ignored = ("../", "/", "bin/", "Scripts/", f"{package.metadata.name}/")
    return [
        Entry(package, name, f"{site}/{name}", digest, size)
        for name, digest, size in (row for row in rows if len(row) == 3)
        if name and not name.startswith(ignored) and not name.endswith(".pyc") and (not digest or "=" in digest)
    ]
