"""What a project's expressions and imports stand for. Each one that reaches for an operator's name is noted."""

from __future__ import annotations

import ast
import builtins
import importlib.util
import re
from abc import ABC, abstractmethod
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from itertools import islice, product
from pathlib import Path

from opmatrix.loader.catalog import LOADABLE, PACKAGE, RELEASES, ROOT
from opmatrix.matrix.project_files import is_vendored_loader
from opmatrix.scan.project import Project, package_of
from opmatrix.scan.uses import COMPUTED, Choices, Condition, Name, Use, is_operator_name
from opmatrix.scan.values import NOTHING, Function, Items, Scope, Value, Values, elements, only, union

Conditions = tuple[Condition, ...]

# Only such text can become part of a name.
_PATH_TEXT = re.compile(r"[\w.:*{}%]{1,200}")
_PLACEHOLDER = re.compile(r"\{\w*\}|%s")
_MOST_TEXTS = 64
_IMPORTS_BY_NAME = ("import_module", "__import__", "find_spec", "resolve_name", "importorskip", "try_import")
# Their caller gets None for what is missing.
_ONLY_ASK = ("find_spec", "importorskip", "try_import", "hasattr")


class Expressions(ABC):
    def __init__(self, project: Project) -> None:
        self.project = project
        self.uses: list[Use] = []
        self.caught: frozenset[type[Exception]] = frozenset()
        self.conditions: Conditions = ()
        # The functions that import or return an operator.
        self.giving: set[ast.AST] = set()
        # Counts what was learnt that an earlier function may not have known.
        self.changes = 0
        self._scopes: dict[Path | ast.AST, Scope] = {}
        # What the project itself has put on an operator's module or object.
        self._added: set[str] = set()

    @abstractmethod
    def run_module(self, scope: Scope, tree: ast.Module) -> None: ...

    @abstractmethod
    def enter(self, function: Function, arguments: Sequence[Values], keywords: dict[str, Values]) -> Values: ...

    @contextmanager
    def assuming(self, conditions: Conditions) -> Iterator[None]:
        before = self.conditions
        self.conditions += conditions
        try:
            yield
        finally:
            self.conditions = before

    @contextmanager
    def catching(self, kinds: Iterable[type[Exception]]) -> Iterator[None]:
        before = self.caught
        self.caught |= set(kinds)
        try:
            yield
        finally:
            self.caught = before

    def _note(self, values: Values, node: ast.AST, scope: Scope, error: type[Exception] | None) -> Values:
        """`error` is what a missing member raises here; None where nothing is raised."""
        if not (names := only(Name, values)):
            return values
        survives = (error is None or ModuleNotFoundError in self.caught, error is None or error in self.caught)
        wanted = {
            replace(name, asked=False)
            for name in names
            if name.reached < len(name.parts) and is_operator_name(name.path)
        }
        if choices := tuple(sorted(name for name in wanted if name.path not in self._added)):
            self.uses.append(Use(scope.file, getattr(node, "lineno", 1), choices, survives, self.conditions))
        return values.difference(names) | {
            replace(name, reached=len(name.parts), asked=any(survives) and is_operator_name(name.path))
            for name in names
        }

    def module(self, file: Path) -> Scope:
        if file not in self._scopes:
            scope = self._scopes[file] = Scope(file, is_module=True)
            if tree := self.project.tree(file):
                self.run_module(scope, tree)
        return self._scopes[file]

    def scope_of(self, node: ast.AST, parent: Scope) -> Scope:
        """The same one in each round, so that what is stored in it is kept."""
        return self._scopes.setdefault(node, Scope(parent.file, parent))

    def import_statement(self, node: ast.Import | ast.ImportFrom, scope: Scope) -> None:
        for alias in node.names:
            if isinstance(node, ast.Import):
                found = self._note(self._imported(alias.name, scope), alias, scope, ImportError)
                top = alias.name.partition(".")[0]
                if not alias.asname:
                    found = self._top_of(found, top, scope)
                self.assign(alias.asname or top, found, scope)
                continue
            module = self._imported("." * node.level + (node.module or ""), scope)
            if alias.name == "*":
                scope.inherited += self._note(module, alias, scope, ImportError)
            else:
                found = self._note(self._member(module, alias.name), alias, scope, ImportError)
                self.assign(alias.asname or alias.name, found, scope)

    def _top_of(self, imported: Values, top: str, scope: Scope) -> Values:
        """What `import a.b` binds. Whether `a` is there is that statement's matter."""
        asked = any(name.asked for name in only(Name, imported))
        return frozenset(
            replace(each, reached=1, asked=asked) if isinstance(each, Name) else each
            for each in self._imported(top, scope)
        )

    def _imported(self, path: str, scope: Scope) -> Values:
        parts, level = list(filter(None, path.split("."))), len(path) - len(path.lstrip("."))
        if level:
            file: Path | None = scope.file.parents[min(level, len(scope.file.parents)) - 1] / "__init__.py"
        elif not parts or not (file := self.project.top_level(parts[0], scope.file.parent)):
            return frozenset([Name(path, len(parts))] if parts else [])
        values: Values = frozenset([self.module(file)] if file else [])
        for part in parts[0 if level else 1 :]:
            files = [self.project.module_in(package.file.parent, part) for package in only(Scope, values)]
            values = frozenset(self.module(file) for file in files if file) or self._member(values, part)
        return frozenset(replace(each, modules=len(each.parts)) if isinstance(each, Name) else each for each in values)

    def _member(self, values: Values, name: str, seen: tuple[Scope, ...] = ()) -> Values:
        found: list[Values] = []
        for value in values:
            if isinstance(value, Name):
                # Every object has such members, and what lies below a version is Python's own.
                if not value.parts[-1].startswith("__") and (name == "__version__" or not name.startswith("__")):
                    found.append(frozenset([replace(value, path=f"{value.path}.{name}", asked=False)]))
            elif isinstance(value, Scope) and value not in seen:
                found.append(self._member_of_scope(value, name, (*seen, value)))
        return union(found)

    def _member_of_scope(self, scope: Scope, name: str, seen: tuple[Scope, ...]) -> Values:
        is_package = scope.is_module and scope.file.name == "__init__.py"
        if is_package and is_vendored_loader(scope.file):
            return frozenset([Name(f"opmatrix.{name}")])
        if is_package and is_operator_name(path := f"{PACKAGE}.{name}") and package_of(scope.file) == PACKAGE:
            return frozenset([Name(path)])
        if (own := scope.own(name)) is not None:
            properties = [function for function in only(Function, own) if function.owner and function.is_property]
            return union(self.enter(function, [], {}) for function in properties) if properties else own
        if is_package and (file := self.project.module_in(scope.file.parent, name)):
            return frozenset([self.module(file)])
        return self._member(frozenset(only(Scope, scope.inherited)), name, seen)

    def enclosing(self, scope: Scope | None) -> Iterator[Scope]:
        while scope:
            yield scope
            scope = scope.parent

    def _variable(self, node: ast.Name, scope: Scope) -> Values:
        for holder in self.enclosing(scope):
            if (own := holder.outer.get(node.id, holder).own(node.id)) is not None:
                return own
        if hasattr(builtins, node.id):
            return frozenset([Name(node.id)])
        # It came with a star. If it may have come from some other package, nothing can be said.
        stars = frozenset(holder.inherited)
        if all(is_operator_name(name.path) for name in only(Name, stars)):
            own = self._member(frozenset(only(Scope, stars)), node.id)
            return own or self._note(self._member(stars, node.id), node, scope, NameError)
        return self._member(frozenset(only(Scope, stars)), node.id)

    def assign(self, name: str, values: Values, scope: Scope) -> None:
        if name in scope.outer:
            self._store(scope.outer[name], name, values)
        else:
            scope.names[name] = values

    def _store(self, scope: Scope, name: str, values: Values) -> None:
        had = scope.stored.get(name, NOTHING)
        if len(had) < _MOST_TEXTS and not had >= values:
            scope.stored[name] = had | values
            self.changes += self.carries(values)

    def carries(self, values: Iterable[Value], seen: set[Scope] | None = None) -> bool:
        """Whether an operator, or its name as text, can be got from one of the values."""
        seen = set() if seen is None else seen
        for value in values:
            match value:
                case Name(path) | str(path):
                    found = is_operator_name(path) or path in (PACKAGE, "opmatrix.load", "opmatrix.resolve")
                case Function(node):
                    found = node in self.giving
                case Items(each):
                    found = self.carries(union(each), seen)
                case Scope():
                    found = value not in seen and self._holds_one(value, seen)
            if found:
                return True
        return False

    def leading_names(self, scope: Scope, seen: set[Scope]) -> set[str]:
        """Those of its names, and of its members' names, that lead to an operator."""
        seen.add(scope)
        found = {"load", "resolve"} if scope.is_module and is_vendored_loader(scope.file) else set()
        inner = only(Scope, scope.inherited)
        for name, values in (*scope.names.items(), *scope.stored.items()):
            if values and self.carries(values):
                found.add(name)
                inner += only(Scope, values)
        return found.union(*(self.leading_names(each, seen) for each in inner if each not in seen))

    def _holds_one(self, scope: Scope, seen: set[Scope]) -> bool:
        seen.add(scope)
        held = union([*scope.names.values(), *scope.stored.values()])
        return (scope.is_module and is_vendored_loader(scope.file)) or self.carries([*held, *scope.inherited], seen)

    def bind(self, target: ast.expr, values: Values, scope: Scope) -> None:
        match target:
            case ast.Name(name):
                self.assign(name, values, scope)
            case ast.Attribute(value, name):
                owners = self.evaluate(value, scope)
                self._added.update(f"{owner.path}.{name}" for owner in only(Name, owners))
                for owner in only(Scope, owners):
                    self._store(owner, name, values)
            case ast.Subscript(value, key):
                owners, keys = self.evaluate(value, scope), only(str, self.evaluate(key, scope))
                for owner, name in product(only(Scope, owners), keys or [COMPUTED]):
                    self._store(owner, name, values)
            case ast.Tuple(targets) | ast.List(targets):
                fitting = [items.each for items in only(Items, values) if len(items.each) == len(targets)]
                for position, part in enumerate(targets):
                    self.bind(part, union(each[position] for each in fitting), scope)
            case ast.Starred(value):
                self.bind(value, NOTHING, scope)

    def rounds(self, iterable: ast.expr, scope: Scope, as_one: bool) -> list[Values]:
        each = list(dict.fromkeys(elements(self.evaluate(iterable, scope))))
        return each if each and not as_one and len(each) <= _MOST_TEXTS else [union(each)]

    def test(self, node: ast.expr, scope: Scope) -> tuple[Values, Conditions, Conditions]:
        """Its value, and what is known if it is true and if it is false."""
        match node:
            case ast.UnaryOp(ast.Not(), operand) | ast.Compare(operand, [ast.Is()], [ast.Constant(None)]):
                _, if_true, if_false = self.test(operand, scope)
                return NOTHING, if_false, if_true
            case ast.Compare(operand, [ast.IsNot()], [ast.Constant(None)]):
                values, if_true, if_false = self.test(operand, scope)
                return frozenset(_asked(values)), if_true, if_false
            case ast.BoolOp(operator, operands):
                goes_on_if_true, found = isinstance(operator, ast.And), []
                known: Conditions = ()
                for operand in operands:
                    with self.assuming(known):
                        values, if_true, if_false = self.test(operand, scope)
                    known += if_true if goes_on_if_true else if_false
                    found.append(values)
                return (found[-1], known, ()) if goes_on_if_true else (union(found), (), known)
        values = self.evaluate(node, scope)
        if asked := _asked(values):
            return values, (Condition((asked,), True),), (Condition((asked,), False),)
        return values, (), ()

    def quietly(self, node: ast.expr | None, scope: Scope) -> Values:
        """For what was noted where it is written."""
        start = len(self.uses)
        values = self.evaluate(node, scope)
        del self.uses[start:]
        return values

    def evaluate(self, node: ast.AST | None, scope: Scope) -> Values:
        match node:
            case None:
                return NOTHING
            case ast.Name():
                return self._variable(node, scope)
            case ast.Constant(text):
                return frozenset([text]) if isinstance(text, str) and _PATH_TEXT.fullmatch(text) else NOTHING
            case ast.Attribute():
                return self._note(self._chain(node, scope), node, scope, AttributeError)
            case ast.Call():
                return self._call(node, scope)
            case ast.BoolOp() | ast.Compare(_, [ast.IsNot()], [ast.Constant(None)]):
                return self.test(node, scope)[0]
            case ast.IfExp(condition, body, orelse):
                _, if_true, if_false = self.test(condition, scope)
                with self.assuming(if_true):
                    values = self.evaluate(body, scope)
                with self.assuming(if_false):
                    return values | self.evaluate(orelse, scope)
            case ast.NamedExpr(target, value):
                self.bind(target, values := self.evaluate(value, scope), scope)
                return values
            case ast.Await(value) | ast.FormattedValue(value):
                return self.evaluate(value, scope)
            case ast.Tuple(parts) | ast.List(parts) | ast.Set(parts):
                each = tuple(self.evaluate(part, scope) for part in parts)
                return frozenset([Items(each)] if any(each) else [])
            case ast.Dict(keys, entries):
                table = self.scope_of(node, scope)
                for key, entry in zip(keys, entries, strict=True):
                    names, values = only(str, self.evaluate(key, scope)), self.evaluate(entry, scope)
                    table.names |= dict.fromkeys(names or [COMPUTED], values)
                return frozenset([table])
            case ast.Subscript(value, key):
                return self._item(self.evaluate(value, scope), self.evaluate(key, scope), node, scope)
            case ast.JoinedStr(parts):
                return _texts([self.evaluate(part, scope) for part in parts])
            case ast.BinOp(left, ast.Add() | ast.Mod() as operator, right):
                first, second = self.evaluate(left, scope), self.evaluate(right, scope)
                if isinstance(operator, ast.Mod):
                    return _filled(first, elements(second) or [second])
                return _texts([first, second]) if only(str, first) else NOTHING
            case ast.Lambda(arguments, body):
                self.evaluate(arguments, scope)
                hidden = {parameter.arg: NOTHING for parameter in only(ast.arg, ast.iter_child_nodes(arguments))}
                self.evaluate(body, Scope(scope.file, scope, names=hidden))
            case ast.ListComp() | ast.SetComp() | ast.GeneratorExp() | ast.DictComp():
                return frozenset([Items(tuple(self._comprehension(node, node.generators, Scope(scope.file, scope))))])
            case _:
                for child in ast.iter_child_nodes(node):
                    self.evaluate(child, scope)
        return NOTHING

    def _chain(self, node: ast.expr, scope: Scope) -> Values:
        """Only its whole length is a use."""
        if not isinstance(node, ast.Attribute):
            return self.evaluate(node, scope)
        owners = self._chain(node.value, scope)
        values = self._member(owners, node.attr)
        if not values:
            self._note(owners, node, scope, AttributeError)
        return values

    def _comprehension(self, node: ast.expr, loops: list[ast.comprehension], scope: Scope) -> Iterator[Values]:
        if not loops:
            results = [self.evaluate(part, scope) for part in only(ast.expr, ast.iter_child_nodes(node))]
            yield results[0]
            return
        for values in self.rounds(loops[0].iter, scope, as_one=bool(loops[0].ifs)):
            self.bind(loops[0].target, values, scope)
            known = tuple(condition for each in loops[0].ifs for condition in self.test(each, scope)[1])
            with self.assuming(known):
                results = list(self._comprehension(node, loops[1:], scope))
            yield from results

    def _item(self, owners: Values, keys: Values, node: ast.expr, scope: Scope) -> Values:
        texts = only(str, keys)
        if any(name.path == "sys.modules" for name in only(Name, owners)):
            return self._by_name(texts, node, scope, KeyError if isinstance(node, ast.Subscript) else None)
        tables = only(Scope, owners)
        found = (table.own(key) for table in tables for key in [*(texts or (*table.names, *table.stored)), COMPUTED])
        return union([*elements(owners), *filter(None, found)])

    def _call(self, node: ast.Call, scope: Scope) -> Values:
        method = node.func.attr if isinstance(node.func, ast.Attribute) else ""
        start, callees = len(self.uses), self.evaluate(node.func, scope)
        arguments = [self.evaluate(argument, scope) for argument in node.args]
        keywords = {keyword.arg or "": self.evaluate(keyword.value, scope) for keyword in node.keywords}
        first, second = [*arguments, *keywords.values(), NOTHING, NOTHING][:2]
        if method in ("format", "get", "join") and isinstance(node.func, ast.Attribute) and len(self.uses) == start:
            owners = self.quietly(node.func.value, scope)
            if known := self._builtin_method(method, owners, [*arguments, *keywords.values()], node, scope):
                return known
        results = [self.enter(function, arguments, keywords) for function in only(Function, callees)]
        for kind in only(Scope, callees):
            for initialiser in only(Function, self._member(frozenset([kind]), "__init__")):
                self.enter(initialiser, arguments, keywords)
            results.append(frozenset([kind]))
        outside = {name.path for name in only(Name, callees)}
        spelled = {path.rpartition(".")[2] for path in outside} if callees else {method or getattr(node.func, "id", "")}
        error = None if spelled.intersection(_ONLY_ASK) else ImportError
        if outside & {"getattr", "hasattr"}:
            members = union(self._member(first, name) for name in only(str, second) or [COMPUTED])
            can_fail = error and len(arguments) < 3
            return self._note(members, node, scope, AttributeError if can_fail else None) | union(arguments[2:])
        if outside & {"opmatrix.load", "opmatrix.resolve"}:
            loaded = frozenset(name for operator in only(str, first) for name in _places_of(operator))
            return loaded if "opmatrix.load" in outside else frozenset([Scope(scope.file, names={"value": loaded})])
        if spelled.intersection(_IMPORTS_BY_NAME):
            paths = only(str, first | union(elements(first)))
            packages = only(str, second) if "import_module" in spelled else []
            paths = [_absolute(path, package) for path in paths for package in packages] or paths
            # FastDeploy's try_import takes a member's name beside the modules.
            attributes = only(str, keywords.get("name", second)) if "try_import" in spelled else []
            found = self._by_name(paths, node, scope, error, attributes)
            is_top = "__import__" in spelled and len(arguments) < 4 and "fromlist" not in keywords
            return union(self._imported(path.partition(".")[0], scope) for path in paths) if is_top else found
        if outside & {"list", "tuple", "sorted", "reversed", "next"}:
            return union(elements(first)) if "next" in outside else first
        return union(results) | self.instances(only(Name, callees))

    def _builtin_method(
        self, name: str, owners: Values, arguments: list[Values], node: ast.Call, scope: Scope
    ) -> Values:
        first = arguments[0] if arguments else NOTHING
        if name == "get":
            return self._item(owners, first, node, scope)
        if name == "format":
            return _filled(owners, arguments)
        parts: list[Values] = [each for part in elements(first) for each in (owners, part)][1:]
        is_text = any(isinstance(owner, str) for owner in owners)
        return _texts(parts) if parts and is_text else NOTHING

    def _by_name(
        self,
        paths: Iterable[str],
        node: ast.AST,
        scope: Scope,
        error: type[Exception] | None,
        members: Sequence[str] = (),
    ) -> Values:
        found = []
        for path in paths:
            module, _, attributes = path.partition(":")
            values = self._imported(module, scope)
            for attribute in filter(None, attributes.split(".")):
                values = self._member(values, attribute)
            found += [self._member(values, member) for member in members] or [values]
        return self._note(union(found), node, scope, error)

    def instances(self, classes: Iterable[Name]) -> Values:
        """An object stands under the name of its class, which is known by its capital."""
        is_class = (name for name in classes if is_operator_name(name.path) and name.parts[-1][:1].isupper())
        return frozenset(replace(name, asked=False) for name in is_class)


def _asked(values: Values) -> Choices:
    return tuple(sorted(replace(name, reached=len(name.parts)) for name in only(Name, values) if name.asked))


def _places_of(operator: str) -> Iterator[Name]:
    """What our own loader gives. It copes with every release, so only what is done with its answer is a use."""
    for release in RELEASES.values() if operator in LOADABLE else ():
        library = release.library_of(operator)
        if operator == ROOT or (library and not library.submodule):
            path = f"{release.root}.{library.name}" if library else release.root
            yield Name(path, reached=path.count(".") + 1)


def _absolute(path: str, package: str) -> str:
    try:
        return importlib.util.resolve_name(path, package)
    except ImportError:
        return ""


def _texts(parts: Sequence[Values]) -> Values:
    choices = [sorted(only(str, part)) or [COMPUTED] for part in parts]
    return frozenset(filter(_PATH_TEXT.fullmatch, map("".join, islice(product(*choices), _MOST_TEXTS))))


def _filled(templates: Values, arguments: Sequence[Values]) -> Values:
    filled = []
    for template in only(str, templates):
        first, *rest = (frozenset([text]) for text in _PLACEHOLDER.split(template))
        holes = [*arguments, *[NOTHING] * len(rest)]
        filled.append(_texts([first, *(part for pair in zip(holes, rest, strict=False) for part in pair)]))
    return union(filled)
