"""The names in a wheel or a source tree. Its Python files are parsed when a name leads into them, and never run."""

from __future__ import annotations

import ast
import re
import zipfile
from collections.abc import Iterator
from dataclasses import dataclass, field
from functools import cache
from pathlib import Path

from opmatrix import source
from opmatrix.errors import UsageError, headline
from opmatrix.loader.catalog import LIBRARIES, OPERATORS, RELEASES
from opmatrix.scan.offers import Answer, Members, Offer, best
from opmatrix.scan.uses import split_root
from opmatrix.scan.values import only

# Real wheels have gigabytes of native code, which is never read.
MOST_FILES = 200_000
LARGEST_SOURCE = 8 * 2**20
_MODULE_FILE = re.compile(r"(\w+)\.(py|pyi|pyc|(?:[\w-]+\.)?(?:so|pyd))")
_PACKAGES = {release.package for release in RELEASES.values()}
_DEEPEST_PACKAGE = 4
_NEVER = ("False", "__name__ == '__main__'")

Entry = Path | zipfile.Path


@dataclass
class _Read(Members):
    # What each imported name stands for, and whether that lies in this package.
    imports: dict[str, list[tuple[str, bool]]] = field(default_factory=dict)
    defined: set[str] = field(default_factory=set)
    exported: list[str] | None = None
    # PaddleFleet copies them in from a module that only a build makes.
    has_custom_ops: bool = False

    def may_have(self, name: str) -> bool:
        return self.others or (self.has_custom_ops and not re.fullmatch(r"is_\w+_available", name))


class Tree(Offer):
    def __init__(self, path: Path) -> None:
        self.path = path
        # A folder may be named as a release is.
        self.label = f"./{path}" if str(path) in RELEASES else str(path)
        self.notes: list[str] = []
        self._is_wheel = not path.is_dir()
        self._members: dict[str, Members | None] = {}
        self._following: set[str] = set()
        self._modules = cache(_modules_in)
        top = self._open() if self._is_wheel else path.resolve()
        try:
            self._top_level = dict(reversed(list(self._packages(top))))
        except OSError as error:
            raise UsageError(f"Cannot read {error.filename}: {error.strerror}. Repair that, and run again.") from None
        self.roots = sorted(self._roots(), reverse=True)
        if not (self.roots or self._top_level.keys() & {*LIBRARIES, *_PACKAGES}):
            held = ", ".join(sorted(self._top_level)[:8]) or "no Python package"
            raise UsageError(
                f"{path} has neither PaddleFleet nor an operator's library. It holds {held}. Give another."
            )

    def _open(self) -> zipfile.Path:
        try:
            archive = zipfile.ZipFile(self.path)
        except OSError as error:
            raise UsageError(f"Cannot read {self.path}: {error.strerror}. Give a .whl file or a folder.") from None
        except (zipfile.BadZipFile, ValueError, NotImplementedError):
            raise UsageError(
                f"{self.path} is not a wheel, or is damaged or cut short. Fetch it again. Unpack any other archive."
            ) from None
        if len(archive.infolist()) > MOST_FILES:
            raise UsageError(
                f"{self.path} is too large: it has over {MOST_FILES:,} files. Check that it is the right wheel."
            )
        return zipfile.Path(archive)

    def _packages(self, top: Entry) -> Iterator[tuple[str, list[Entry]]]:
        """The nearest first. A checkout has them below src/ or packages/."""
        level = [top]
        for _ in range(_DEEPEST_PACKAGE + 1):
            packages = [folder for folder in level if (folder / "__init__.py").is_file()]
            yield from ((folder.name, [folder]) for folder in packages)
            plain = (folder for folder in level if folder not in packages)
            level = [each for folder in plain for each in folder.iterdir() if each.is_dir() and each.name[0] != "."]

    def _roots(self) -> Iterator[str]:
        known = {release.root for release in RELEASES.values()}
        for top in self._top_level.keys() - LIBRARIES.keys():
            for path in (top, f"{top}.ops"):
                below = self._below(path) if self._entries(path) else None
                if below is not None and (below.keys() & LIBRARIES or (path in known and "ops" not in below)):
                    yield path

    def place(self, path: str) -> str | None:
        """A standalone library answers for PaddleFleet's copy of it too."""
        root, rest = split_root(path)
        if path.partition(".")[0] in self._top_level or (root and self.roots):
            return path
        library = LIBRARIES.get(rest.partition(".")[0])
        return rest if library and OPERATORS[str(library.operator)].libraries.keys() & self._top_level else None

    def _entries(self, path: str) -> list[Entry]:
        package, _, name = path.rpartition(".")
        return (self._below(package) if package else self._top_level).get(name, [])

    def _below(self, path: str) -> dict[str, list[Entry]]:
        folder = next((entry for entry in self._entries(path) if entry.is_dir()), None)
        return self._modules(folder) if folder else {}

    def members(self, path: str) -> Members | None:
        if not path:
            return Members(set(self._top_level))
        if path not in self._members and self._entries(path):
            below = self._below(path)
            read = self._members[path] = _Read(set(below) - {"__init__"})
            is_package = any(entry.is_dir() for entry in self._entries(path))
            files = below.get("__init__", []) if is_package else self._entries(path)
            sources = sorted((file for file in files if file.name.endswith((".py", ".pyi"))), key=lambda at: at.name)
            tree = self._parse(sources[0]) if sources else None
            read.others = bool(files) and tree is None
            if tree:
                self._read(tree, read, path, path if is_package else path.rpartition(".")[0])
        return self._members.get(path)

    def _parse(self, file: Entry) -> ast.Module | None:
        try:
            with file.open("rb") as stream:
                text = stream.read(LARGEST_SOURCE + 1)
        except Exception as error:
            # Each kind of damage raises the error of another library.
            raise UsageError(f"{file} is damaged or cannot be read ({headline(error)}). Fetch it again.") from None
        if len(text) > LARGEST_SOURCE:
            limit = f"{LARGEST_SOURCE // 2**20} MiB"
            raise UsageError(f"{file} is too large: the limit for a Python file is {limit}. Check where it came from.")
        try:
            return source.parse(text, file.name)
        except source.UNREADABLE as error:
            line, message = source.why_unreadable(error)
            self.notes.append(f"{file}:{line}: {message.partition(' Repair')[0]} Its names cannot be checked.")
            return None

    def _read(self, tree: ast.Module, read: _Read, path: str, package: str) -> None:
        nodes = list(_at_import(tree.body))
        tried = {statement for node in only(ast.Try, nodes) if node.handlers for statement in node.body}
        for node in nodes:
            if isinstance(node, ast.Import | ast.ImportFrom):
                self._import(node, read, package, is_optional=node in tried)
            elif isinstance(node, ast.ClassDef):
                self._members[f"{path}.{node.name}"] = _class_members(node, path, self._members)
            elif isinstance(node, ast.FunctionDef) and node.name == "__getattr__":
                # PaddleFleet's own only raises, to explain a gate.
                read.others |= any(isinstance(inner, ast.Return) and inner.value for inner in ast.walk(node))
            elif isinstance(node, ast.Assign) and ast.unparse(node.targets[0]) == "__all__":
                read.exported = list(_strings(node)) if isinstance(node.value, ast.List | ast.Tuple) else None
            elif isinstance(node, ast.AugAssign) and ast.unparse(node.target) == "__all__":
                read.exported = None
            read.defined.update(_bound_by(node))
            if isinstance(node, ast.Name) and isinstance(node.ctx, ast.Del):
                read.defined.discard(node.id)
                read.imports.pop(node.id, None)
        self._note_what_is_made_at_run_time(tree, read, package)
        read.values |= read.defined | read.imports.keys()
        read.unsure -= read.values | read.modules

    def _note_what_is_made_at_run_time(self, tree: ast.Module, read: _Read, package: str) -> None:
        for node in ast.walk(tree):
            if isinstance(node, ast.Global):
                read.unsure.update(node.names)
            elif isinstance(node, ast.Subscript) and isinstance(node.ctx, ast.Store) and _is_own_namespace(node.value):
                read.unsure.update(_last_parts(node.slice))
                read.others |= not isinstance(node.slice, ast.Constant)
            elif isinstance(node, ast.Subscript) and ast.unparse(node.value) == "sys.modules":
                read.unsure.update(_last_parts(tree) if isinstance(node.ctx, ast.Store) else ())
                read.others |= isinstance(node.ctx, ast.Store) and _is_own_namespace(node)
            elif isinstance(node, ast.Call):
                handed = [
                    *node.args,
                    *(keyword.value for keyword in node.keywords),
                    getattr(node.func, "value", node.func),
                ]
                callee = ast.unparse(node.func) if any(map(_is_own_namespace, handed)) else ""
                if callee == "import_custom_ops":
                    read.has_custom_ops |= not self._star(self._absolute("".join(_strings(node)), package), read)
                elif callee.endswith("_load_ecosystem_lib") and node.args and isinstance(node.args[0], ast.Constant):
                    read.unsure.update(_strings(node))
                elif callee and not callee.endswith(".get"):
                    read.unsure.update(_last_parts(tree))
                    read.others = True

    def _import(self, node: ast.Import | ast.ImportFrom, read: _Read, package: str, is_optional: bool) -> None:
        for alias in node.names:
            if isinstance(node, ast.Import):
                name = alias.asname or alias.name.partition(".")[0]
                target = self._absolute(alias.name if alias.asname else name, package)
                read.imports.setdefault(name, []).append((target, False))
                continue
            above = package.split(".")[: len(package.split(".")) + 1 - node.level]
            module = (
                ".".join(filter(None, (*above, node.module)))
                if node.level
                else self._absolute(node.module or "", package)
            )
            if alias.name == "*":
                read.others |= not self._star(module, read)
            elif is_optional and not node.level and not self._entries(module):
                read.unsure.add(alias.asname or alias.name)
            else:
                read.imports.setdefault(alias.asname or alias.name, []).append(
                    (f"{module}.{alias.name}", node.level > 0)
                )

    def _absolute(self, module: str, package: str) -> str:
        """A vendored library still imports itself and its neighbours by their top-level names."""
        candidates = (f"{root}.{module}" for root in self.roots if f"{package}.".startswith(f"{root}."))
        return next((path for path in candidates if self._entries(path)), module)

    def _star(self, module: str, read: _Read) -> bool:
        """Whether all that the module gives is known."""
        given = self.members(module) if module else None
        if not isinstance(given, _Read):
            return False
        public = [name for name in {*given.defined, *given.imports} if not name.startswith("_")]
        for name in public if given.exported is None else given.exported:
            read.imports.setdefault(name, []).append((f"{module}.{name}", True))
        read.unsure |= given.unsure
        return given.exported is not None or not given.others

    def value(self, path: str) -> Answer:
        owner, _, name = path.rpartition(".")
        read = self._members[owner]
        if not isinstance(read, _Read) or name not in read.imports:
            return Answer("there", inside=path if path in self._members else None)
        if path in self._following:
            # As in `from . import utils`, which leads to itself.
            return Answer("there", inside=path) if name in read.modules else Answer("cannot tell")
        self._following.add(path)
        answers = [self._imported(target, is_own) for target, is_own in read.imports[name]]
        self._following.remove(path)
        # What a handler defines instead may be no more than None.
        return best([*answers, *[Answer("cannot tell")] * (name in read.defined)])

    def _imported(self, target: str, is_own: bool) -> Answer:
        """A name that is imported by name from native code, or from another package, is there if the import works."""
        parts = target.split(".")
        found = self.follow(parts)
        if found.state == "missing" and (found.depth == len(parts) - 1 > 0 or (is_own and self._is_wheel)):
            return found
        return Answer("there", inside=found.inside)


def _modules_in(folder: Entry) -> dict[str, list[Entry]]:
    found: dict[str, list[Entry]] = {}
    for entry in folder.iterdir():
        if match := _MODULE_FILE.fullmatch(entry.name):
            found.setdefault(match[1], []).append(entry)
        elif entry.name.isidentifier() and entry.name != "__pycache__" and _holds_something(entry):
            found.setdefault(entry.name, []).append(entry)
    return found


def _holds_something(entry: Entry) -> bool:
    """An uninstall leaves empty folders, and so does a clone without its submodules."""
    return entry.is_dir() and any(each.name != "__pycache__" for each in entry.iterdir())


def _at_import(nodes: list[ast.stmt]) -> Iterator[ast.AST]:
    """In the order of the source, without the insides of functions and classes."""
    waiting: list[ast.AST] = list(reversed(nodes))
    while waiting:
        yield (node := waiting.pop())
        if isinstance(node, ast.If) and (source.is_for_type_checkers(node) or ast.unparse(node.test) in _NEVER):
            waiting += reversed(node.orelse)
        elif isinstance(node, ast.AnnAssign) and not node.value:
            continue
        elif not isinstance(node, (*source.SCOPES, ast.Lambda, ast.comprehension)):
            waiting += reversed(list(ast.iter_child_nodes(node)))


def _bound_by(node: ast.AST) -> list[str]:
    if isinstance(node, ast.Name) and isinstance(node.ctx, ast.Store):
        return [node.id]
    return [node.name] if isinstance(node, source.SCOPES) else []


def _class_members(node: ast.ClassDef, module: str, known: dict[str, Members | None]) -> Members:
    stores = (each for each in ast.walk(node) if isinstance(each, ast.Attribute) and isinstance(each.ctx, ast.Store))
    values = {name for each in _at_import(node.body) for name in _bound_by(each)} | {each.attr for each in stores}
    # The fields of a dataclass.
    values.update(ast.unparse(each.target) for each in only(ast.AnnAssign, node.body))
    bases = [known.get(f"{module}.{name}") for name in map(ast.unparse, node.bases) if name != "object"]
    others = "__getattr__" in values or not all(base and not base.others for base in bases)
    return Members(values=values.union(*(base.values for base in bases if base)), others=others)


def _is_own_namespace(node: ast.AST) -> bool:
    is_short = isinstance(node, ast.Subscript) or (isinstance(node, ast.Call) and not node.args)
    return is_short and ast.unparse(node) in ("globals()", "sys.modules[__name__]")


def _strings(node: ast.AST) -> Iterator[str]:
    return (each.value for each in ast.walk(node) if isinstance(each, ast.Constant) and isinstance(each.value, str))


def _last_parts(node: ast.AST) -> Iterator[str]:
    return (text.rpartition(".")[2] for text in _strings(node))
