"""The project's files: which of them need to be read, and which one an import means."""

from __future__ import annotations

import ast
import re
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from functools import cache
from itertools import takewhile
from pathlib import Path

from opmatrix import source
from opmatrix.errors import UsageError
from opmatrix.loader.catalog import LIBRARIES, PACKAGE
from opmatrix.matrix.project_files import is_vendored_loader, python_files
from opmatrix.scan.uses import ROOTS

# Code with none of these can get an operator only from other code of the project.
FIRST_WORDS = frozenset({"opmatrix", *LIBRARIES, *(root.partition(".")[0] for root in ROOTS)})
_MOST_BYTES_CHECKED = 2**20
_WORD = re.compile(r"\w+")
_IMPORT = re.compile(rb"^[ \t]*(?:from[ \t]+([\w.]+)[ \t]+)?import\b((?:[^\n(\\]|\\\s+|\([^)]*\))*)", re.MULTILINE)
# Most code wants only PaddleFleet's Python half, and spells a library only in a comment or an option's name.
_ROOT_OR_LIBRARY = re.compile(
    rf"""{"|".join(map(re.escape, ["opmatrix", *ROOTS]))}
    | {PACKAGE}(?: \._extensions | ["',] | \s+as\b | \s+import\b[^.]*?\b(?:ops|_?extensions)\b)
    | (?: ["'] | ^\s*from\s+ | \bimport\s[^\n]*?\b)(?:{"|".join(LIBRARIES)})\b""",
    re.VERBOSE | re.MULTILINE,
)


@dataclass(frozen=True)
class Unread:
    file: Path
    line: int
    message: str
    # Whether a use may be hidden in it.
    matters: bool


class Project:
    def __init__(self, paths: Sequence[Path], leave_out: Sequence[Path] = ()) -> None:
        """`leave_out` are trees that may lie inside the project, and are not its code."""
        self.unread: dict[Path, Unread] = {}
        self.trees: dict[Path, ast.Module] = {}
        self._texts: dict[Path, bytes] = {}
        self._lines: dict[Path, list[bytes]] = {}
        self.top_level = cache(self._top_level)
        given = [path.resolve() for path in paths]
        others = {other.resolve() for other in leave_out} - {at for path in given for at in (path, *path.parents)}
        # The files that were asked about. Their neighbours are read only for what they pass on.
        self.files = {file for path in paths for file in _files(path) if others.isdisjoint(file.parents)}
        self._known = self.files.union(*map(python_files, {top for path in given if (top := _top_package(path))}))
        self._known.update(
            file for folder in {path.parent for path in given if path.is_file()} for file in folder.glob("*.py")
        )
        self._folders = {folder for file in self._known for folder in file.parents}
        self._tops = [top for path in given for top in (path, path / "src")]
        for file in sorted(self._known):
            try:
                self._texts[file] = file.read_bytes()
            except OSError as error:
                self.cannot_read(file, 1, f"Cannot read this file: {error.strerror}.")
        self._take(file for file in self._texts if file in given or package_of(file) == PACKAGE)
        self._take(file for file, text in self._texts.items() if _names_an_operator(text) or is_vendored_loader(file))

    def cannot_read(self, file: Path, line: int, message: str, matters: bool = True) -> None:
        if file in self.files:
            self.unread[file] = Unread(file, line, message, matters)

    def is_unparsed(self, file: Path) -> bool:
        return file in self._texts

    def words_of(self, file: Path, node: ast.stmt) -> frozenset[str]:
        lines = self._lines[file][node.lineno - 1 : node.end_lineno]
        return frozenset(_WORD.findall(b" ".join(lines).decode(errors="replace")))

    def take_more(self, wanted: set[Path], carriers: Mapping[str, set[str]]) -> bool:
        """`carriers` leads from the last name of a module to those of its names that lead to an operator."""

        def reaches(text: bytes, stem: str, names: set[str]) -> bool:
            if not (_has(text, [stem]) and _has(text, [*names, "*"])):
                return False
            for module, members in _IMPORT.findall(text):
                taken = {*_WORD.findall(members.decode(errors="replace")), *["*"] * (b"*" in members)}
                if module.decode().rpartition(".")[2] == stem and not taken.isdisjoint(["*", *names]):
                    return True
            return _has(text, (f".{name}" for name in names))

        return self._take(
            file
            for file, text in self._texts.items()
            if file in wanted or any(reaches(text, stem, names) for stem, names in carriers.items())
        )

    def check_the_rest(self) -> None:
        """No use can lie in these. In a large project, parsing them would double the time."""
        rest = [file for file in self._texts if file in self.files]
        if sum(len(self._texts[file]) for file in rest) <= _MOST_BYTES_CHECKED:
            self._take(rest, matters=False)

    def _take(self, files: Iterable[Path], matters: bool = True) -> bool:
        """Parse them, and say whether there were any."""
        taken = list(files)
        for file in taken:
            self._lines[file] = (text := self._texts.pop(file)).splitlines()
            try:
                self.trees[file] = source.parse(b"" if is_vendored_loader(file) else text, str(file))
            except source.UNREADABLE as error:
                self.cannot_read(file, *source.why_unreadable(error), matters)
        return bool(taken)

    def _top_level(self, name: str, nearest: Path) -> Path | None:
        """The project's module of this name, if there is one. A package's own folder is not on the path."""
        folders = (
            folder for folder in (nearest, *nearest.parents, *self._tops) if folder / "__init__.py" not in self._known
        )
        found = (self.module_in(folder, name) for folder in folders)
        # A bare folder loses to anything that is installed.
        return next((file for file in found if file and (file in self._known or name not in FIRST_WORDS)), None)

    def module_in(self, folder: Path, name: str) -> Path | None:
        package, module = folder / name / "__init__.py", folder / f"{name}.py"
        if module in self._known and package not in self._known:
            return module
        return package if package.parent in self._folders else None


def package_of(file: Path) -> str | None:
    """The name of the top-level package whose __init__.py this is."""
    is_top = file.name == "__init__.py" and not (file.parents[1] / "__init__.py").exists()
    return file.parent.name if is_top else None


def _names_an_operator(text: bytes) -> bool:
    # Without the zeros, a file in UTF-16 shows its words too.
    text = text.replace(b"\0", b"")
    return _has(text, FIRST_WORDS) and _ROOT_OR_LIBRARY.search(text.decode(errors="replace")) is not None


def _has(text: bytes, words: Iterable[str]) -> bool:
    return any(word.encode() in text for word in words)


def _top_package(path: Path) -> Path | None:
    packages = list(takewhile(lambda folder: (folder / "__init__.py").is_file(), path.parents))
    return packages[-1] if packages else None


def _files(path: Path) -> Iterable[Path]:
    if path.is_dir():
        return python_files(path.resolve())
    if path.suffix == ".whl":
        raise UsageError(f"{path} is a wheel. Name your own code here, and give the wheel with --against.")
    if not path.is_file():
        raise UsageError(f"There is no file or folder {path}. Check the path.")
    return [path.resolve()]
