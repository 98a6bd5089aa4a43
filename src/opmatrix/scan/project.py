"""The project's files: which of them need to be read, and which one an import means."""

from __future__ import annotations

import ast
import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import cache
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
        self.unread: dict[Path, Unread] = {}
        self.trees: dict[Path, ast.Module] = {}
        self._texts: dict[Path, bytes] = {}
        self._lines: dict[Path, list[bytes]] = {}
        self.top_level = cache(self._top_level)
        named = {path.resolve() for path in paths if path.is_file()}
        # A tree that lies inside the project is not its code.
        others = {other.resolve() for other in leave_out} - {
            at for path in paths for at in (path.resolve(), *path.resolve().parents)
        }
        self.files = [file for file in dict.fromkeys(_files(paths)) if others.isdisjoint(file.parents)]
        self._known = set(self.files)
        self._folders = {folder for file in self.files for folder in file.parents}
        self._tops = [top for path in paths for top in (path.resolve(), path.resolve() / "src")]
        for file in self.files:
            try:
                self._texts[file] = file.read_bytes()
            except OSError as error:
                self.unread[file] = Unread(file, 1, f"Cannot read this file: {error.strerror}.", True)
        self._take(file for file in self._texts if file in named or package_of(file) == PACKAGE)
        self._take(file for file, text in self._texts.items() if _names_an_operator(text) or is_vendored_loader(file))

    def tree(self, file: Path) -> ast.Module | None:
        """A helper that imports by name matters only once a file that is read imports it."""
        if _has(self._texts.get(file, b""), ["import_module", "__import__"]):
            self._take([file])
        return self.trees.get(file)

    def words_of(self, file: Path, node: ast.stmt) -> frozenset[str]:
        lines = self._lines[file][node.lineno - 1 : node.end_lineno]
        return frozenset(_WORD.findall(b" ".join(lines).decode(errors="replace")))

    def take_those_that_import(self, carriers: Mapping[str, set[str]]) -> bool:
        """`carriers` leads from the last name of a module to those of its names that lead to an operator."""

        def imports_one(text: bytes) -> bool:
            stems = [stem for stem, names in carriers.items() if _has(text, [stem]) and _has(text, [*names, "*"])]
            for module, members in _IMPORT.findall(text) if stems else ():
                taken = {*_WORD.findall(members.decode(errors="replace")), *["*"] * (b"*" in members)}
                source_names = carriers.get(module.decode().rpartition(".")[2])
                if not taken.isdisjoint(stems) or (source_names and not taken.isdisjoint(["*", *source_names])):
                    return True
            return False

        return self._take(file for file, text in self._texts.items() if imports_one(text))

    def check_the_rest(self) -> None:
        """No use can lie in these. In a large project, parsing them would double the time."""
        if sum(map(len, self._texts.values())) <= _MOST_BYTES_CHECKED:
            self._take(self._texts, matters=False)

    def _take(self, files: Iterable[Path], matters: bool = True) -> bool:
        """Parse them, and say whether there were any."""
        taken = list(files)
        for file in taken:
            self._lines[file] = (text := self._texts.pop(file)).splitlines()
            try:
                self.trees[file] = source.parse(b"" if is_vendored_loader(file) else text, str(file))
            except source.UNREADABLE as error:
                self.unread[file] = Unread(file, *source.why_unreadable(error), matters)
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


def _files(paths: Sequence[Path]) -> Iterator[Path]:
    for path in paths:
        if path.is_dir():
            yield from python_files(path.resolve())
        elif path.suffix == ".whl":
            raise UsageError(f"{path} is a wheel. Name your own code here, and give the wheel with --against.")
        elif path.is_file():
            yield path.resolve()
        else:
            raise UsageError(f"There is no file or folder {path}. Check the path.")
