"""Find the modules of a folder that import an operator or its root, and their loader functions. Nothing is run."""

from __future__ import annotations

import ast
import re
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path

from opmatrix import source
from opmatrix.loader.catalog import FLEET_ROOTS, LIBRARIES, OPERATORS, PACKAGE
from opmatrix.matrix.inject.own_fleet import OLD_ROOT
from opmatrix.matrix.project_files import is_vendored_loader, python_files

Function = ast.FunctionDef | ast.AsyncFunctionDef

_ROOTS = {root for roots in FLEET_ROOTS.values() for root in roots}
_LIBRARIES = set(LIBRARIES)
_BUILTINS = {
    rf"{re.escape(operator.builtin)}(\.\w+)?\.{operator.function}" if operator.function else re.escape(operator.builtin)
    for operator in OPERATORS.values()
    if operator.builtin
}
_OWN_LOADER = r"opmatrix\.(load|resolve)"
_OPERATOR_PATH = re.compile(
    rf"({'|'.join([*map(re.escape, _ROOTS | _LIBRARIES), *_BUILTINS, _OWN_LOADER])})([.:].*)?", re.DOTALL
)
_WORDS = {"opmatrix", *_LIBRARIES, *OPERATORS, *(root.partition(".")[0] for root in _ROOTS), " ops", ".ops"}
_ANY_WORD = re.compile("|".join(map(re.escape, _WORDS)).encode())
_PROGRAMS = ("setup.py", "__main__.py")


@dataclass(frozen=True)
class Found:
    file: Path
    line: int
    # A loader in the module; None for the module itself.
    name: str | None = None
    # Why it cannot be run, as a kind of finding and a message.
    trouble: tuple[str, str] | None = None
    # The lines of all the file's import statements that ask a provider.
    imports: tuple[int, ...] = ()
    # What to pass to a loader that serves several.
    operator: str | None = None


def discover(folder: Path) -> Iterator[Found]:
    files = list(python_files(folder))
    copies = [file for file in files if is_vendored_loader(file)]
    found = list(_in_files([file for file in files if file not in copies], {copy.parent.name for copy in copies}))
    # A copy of our loader is judged through the code that calls it, if there is any.
    return iter(found or (Found(copy, 1, "load", operator=operator) for copy in copies for operator in OPERATORS))


def operator_lines(file: Path) -> tuple[int | None, int | None]:
    """The first line that reaches for an operator when the file is imported, and the first that does so at all."""
    tree = _read(file, set())
    return _Module(file, tree, set(), set()).lines() if isinstance(tree, ast.Module) else (None, None)


def _in_files(files: list[Path], copies: set[str]) -> Iterator[Found]:
    trees = {file: _read(file, copies) for file in files}
    # One module may name the roots for another to import.
    constants = {name for tree in trees.values() if isinstance(tree, ast.Module) for name in _root_constants(tree)}
    for file, tree in trees.items():
        if tree is None and constants:
            tree = _read(file, copies, constants)
        if isinstance(tree, ast.Module):
            yield from _Module(file, tree, constants, copies).targets()
        elif tree:
            yield tree


def _read(file: Path, copies: set[str], also: Iterable[str] = ()) -> ast.Module | Found | None:
    """None for a file that has no word of an operator."""
    try:
        text = file.read_bytes()
        words = text.replace(b"\0", b"")
        is_wanted = _ANY_WORD.search(words) or (b"import_" in words and any(name.encode() in words for name in also))
        return source.parse(text, str(file)) if is_wanted or any(name.encode() in words for name in copies) else None
    except source.UNREADABLE as error:
        line, message = source.why_unreadable(error)
        return Found(file, line, trouble=("cannot-run", message))


def _root_constants(tree: ast.Module) -> Iterator[str]:
    for node in _walk(tree.body):
        if isinstance(node, ast.Assign | ast.AnnAssign) and any(map(_is_dotted_operator_path, ast.walk(node))):
            yield from (
                part.id for part in ast.walk(node) if isinstance(part, ast.Name) and type(part.ctx) is ast.Store
            )


class _Module:
    def __init__(self, file: Path, tree: ast.Module, root_constants: set[str], copies: set[str]) -> None:
        """`copies` are the names of the packages that `opmatrix vendor` wrote."""
        self._file, self._tree, self._copies = file, tree, copies
        imports = [
            node for node in _walk(tree.body, into_functions=True) if isinstance(node, ast.Import | ast.ImportFrom)
        ]
        # From each name that an import binds to its dotted path.
        self._paths = {name: path for node in imports for name, path, _ in self._bindings(node)}
        self._spells_a_root = any(
            _is_dotted_operator_path(node)
            or (isinstance(node, ast.Name | ast.Attribute) and _is_imported(self._path(node), root_constants))
            for node in _walk(tree.body, into_functions=True)
        )
        # Paddle's attention function is there on every host, so nobody watches its import.
        watched = (node for node in imports if not ast.unparse(node).startswith("from paddle.nn"))
        self._imports = tuple(sorted(node.lineno for node in watched if self._reaches(node)))
        self._functions = dict(_functions(tree.body))
        # Functions that import an operator, or that call one that does.
        self._importers: set[str] = set()
        while more := {name for name, node in self._functions.items() if self._line(node.body)} - self._importers:
            self._importers |= more

    def lines(self) -> tuple[int | None, int | None]:
        at_import = self._line(self._tree.body)
        return at_import, at_import or self._line(self._tree.body, into_functions=True)

    def targets(self) -> Iterator[Found]:
        at_import, anywhere = self.lines()
        if anywhere and self._file.name in _PROGRAMS:
            yield Found(self._file, anywhere, trouble=("not-reached", "Importing this file would start the program."))
        elif anywhere:
            loaders = [name for name, node in self._functions.items() if self._is_loader(name, node)]
            # A helper is judged through its caller, which may well be the one with the fallback.
            loaders = [name for name in loaders if not any(self._calls(other, name) for other in loaders)] or loaders
            if at_import or not loaders:
                yield Found(self._file, anywhere, imports=self._imports)
            for name in loaders:
                yield Found(
                    self._file, self._functions[name].lineno, name.removesuffix(".__init__"), None, self._imports
                )

    def _line(self, body: list[ast.stmt], into_functions: bool = False) -> int | None:
        """The first line that reaches for an operator."""
        nodes = _walk(body, into_functions)
        return min(
            (node.lineno for node in nodes if isinstance(node, ast.stmt | ast.expr) and self._reaches(node)),
            default=None,
        )

    def _reaches(self, node: ast.AST) -> bool:
        if isinstance(node, ast.Import | ast.ImportFrom):
            # Importing our own loader loads nothing yet.
            return any(_is_operator(full) and not full.startswith("opmatrix") for *_, full in self._bindings(node))
        if isinstance(node, ast.Attribute):
            # Through a package that does not import the operator by itself, such as paddlefleet.
            return self._path(node) == OLD_ROOT
        if not isinstance(node, ast.Call):
            return False
        called = self._path(node.func)
        owner, _, function = called.rpartition(".")
        if function in ("load", "resolve") and owner.rpartition(".")[2] in self._copies:
            return True
        if re.fullmatch(_OWN_LOADER, called) or _callee(node) in self._importers:
            return True
        texts = [part.value for part in ast.walk(node) if isinstance(part, ast.Constant) and type(part.value) is str]
        is_computed = bool(node.args) and not isinstance(node.args[0], ast.Constant)
        imports = re.search(r"import|resolve_name", function) is not None
        return imports and (any(map(_is_operator, texts)) or (is_computed and self._spells_a_root))

    def _is_loader(self, name: str, function: Function) -> bool:
        """It needs no arguments, and hands on or keeps what it got. Others may do hours of work."""
        arguments, decorators = function.args, {self._path(node) for node in function.decorator_list}
        is_init = name.endswith(".__init__")
        if "." in name and not (is_init or decorators & {"staticmethod", "classmethod"}):
            return False
        required = len(arguments.posonlyargs + arguments.args) - len(arguments.defaults)
        if required > (is_init or "classmethod" in decorators) or None in arguments.kw_defaults:
            return False
        nodes = list(_walk(function.body))
        is_manager = any(name.endswith("contextmanager") for name in decorators)
        is_lazy = not is_manager and any(isinstance(node, ast.Yield) for node in nodes)
        is_fixture = any("fixture" in ast.unparse(node) for node in function.decorator_list)
        if is_lazy or is_fixture or re.match(r"main$|test|Test", name):
            return False
        returned = [node.value for node in nodes if isinstance(node, ast.Return | ast.Yield) and node.value]
        keeps = is_init or any(map(_stores_outside, nodes))
        return bool(name in self._importers and (returned or keeps)) or any(map(self._picks_a_library, returned))

    def _picks_a_library(self, value: ast.expr) -> bool:
        """As in `return paddlefleet_ops.deep_ep`, with the root imported at the top."""
        if isinstance(value, ast.IfExp):
            return self._picks_a_library(value.body) or self._picks_a_library(value.orelse)
        root, _, library = self._path(value).rpartition(".")
        return isinstance(value, ast.Attribute) and root in _ROOTS and library in _LIBRARIES

    def _calls(self, caller: str, callee: str) -> bool:
        calls = (node for node in _walk(self._functions[caller].body) if isinstance(node, ast.Call))
        return caller != callee and any(_callee(call) == callee for call in calls)

    def _path(self, node: ast.expr) -> str:
        if isinstance(node, ast.Attribute):
            return f"{self._path(node.value)}.{node.attr}"
        return self._paths.get(node.id, node.id) if isinstance(node, ast.Name) else "?"

    def _bindings(self, node: ast.Import | ast.ImportFrom) -> Iterator[tuple[str, str, str]]:
        """Each name that the statement binds, the path that it stands for, and the path that is imported."""
        for alias in node.names:
            if isinstance(node, ast.Import):
                top = alias.name.partition(".")[0]
                yield alias.asname or top, alias.name if alias.asname else top, alias.name
            else:
                package = self._package(node.level) if node.level else None
                path = ".".join(filter(None, (package, node.module, alias.name)))
                yield alias.asname or alias.name, path, path

    def _package(self, level: int) -> str:
        """Only the last name of what the dots stand for, which is enough to know paddlefleet's own."""
        parts = self._file.absolute().parts
        name = parts[max(0, len(parts) - level - 1)]
        return name if name == PACKAGE else "?"


def _is_operator(path: str) -> bool:
    return _OPERATOR_PATH.fullmatch(path) is not None


def _is_imported(path: str, names: set[str]) -> bool:
    owner, _, name = path.rpartition(".")
    return bool(owner) and name in names


def _is_dotted_operator_path(node: ast.AST) -> bool:
    """A bare "deep_ep" is as often the value of an option."""
    text = node.value if isinstance(node, ast.Constant) and type(node.value) is str else ""
    return text not in _LIBRARIES and " " not in text and _is_operator(text)


def _callee(call: ast.Call) -> str:
    return ast.unparse(call.func) if isinstance(call.func, ast.Name | ast.Attribute) else ""


def _stores_outside(node: ast.AST) -> bool:
    is_member = isinstance(node, ast.Attribute | ast.Subscript) and isinstance(node.ctx, ast.Store)
    return is_member or isinstance(node, ast.Global)


def _functions(body: list[ast.stmt], prefix: str = "") -> Iterator[tuple[str, Function]]:
    for node in body:
        if isinstance(node, Function):
            yield prefix + node.name, node
        elif isinstance(node, ast.ClassDef):
            yield from _functions(node.body, f"{prefix}{node.name}.")


def _walk(nodes: Iterable[ast.AST], into_functions: bool = False) -> Iterator[ast.AST]:
    """What runs with these statements. A block for type checkers never does, nor in an import one for __main__."""
    waiting = list(nodes)
    while waiting:
        node = waiting.pop()
        yield node
        test = ast.unparse(node.test) if isinstance(node, ast.If) else ""
        if re.fullmatch(r"(\w+\.)?TYPE_CHECKING", test) or (test == "__name__ == '__main__'" and not into_functions):
            waiting += getattr(node, "orelse", [])
        elif into_functions or not isinstance(node, Function | ast.Lambda):
            waiting += ast.iter_child_nodes(node)
