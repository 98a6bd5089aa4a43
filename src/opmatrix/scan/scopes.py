"""Where a project keeps its operators: its modules, imports and variables. Each use that is met is noted here."""

from __future__ import annotations

import ast
import builtins
from abc import ABC, abstractmethod
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path

from opmatrix.loader.catalog import PACKAGE
from opmatrix.matrix.project_files import is_vendored_loader
from opmatrix.scan.project import Project, package_of
from opmatrix.scan.uses import Condition, Name, Use, is_operator_name
from opmatrix.scan.values import NOTHING, Function, Items, Scope, Unparsed, Value, Values, only, union

Conditions = tuple[Condition, ...]

OWN_LOADER = frozenset({"opmatrix.load", "opmatrix.resolve"})
_MOST_VALUES = 64


class Scopes(ABC):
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
        # Unparsed files that were handed an operator.
        self.wanted: set[Path] = set()
        # What each file has put on an operator's module or object.
        self._added: set[tuple[Path, str]] = set()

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

    def note(self, values: Values, node: ast.AST, scope: Scope, error: type[Exception] | None) -> Values:
        """`error` is what a missing member raises here; None where nothing is raised."""
        if not (names := only(Name, values)):
            return values
        survives = (error is None or ModuleNotFoundError in self.caught, error is None or error in self.caught)
        ours = [name for name in names if is_operator_name(name.path)]
        new = (name for name in ours if name.reached < len(name.parts) and (scope.file, name.path) not in self._added)
        if choices := tuple(sorted({replace(name, asked=False) for name in new})):
            line, has_rival = getattr(node, "lineno", 1), len(ours) < len(values)
            self.uses.append(Use(scope.file, line, choices, survives, self.conditions, has_rival))
        return values.difference(names) | {
            replace(name, reached=len(name.parts), asked=any(survives) and is_operator_name(name.path))
            for name in names
        }

    def module(self, file: Path) -> Scope:
        if file not in self._scopes:
            scope = self._scopes[file] = Scope(file, is_module=True)
            if tree := self.project.trees.get(file):
                self.run_module(scope, tree)
        return self._scopes[file]

    def scope_of(self, node: ast.AST, parent: Scope) -> Scope:
        """The same one in each round, so that what is stored in it is kept."""
        return self._scopes.setdefault(node, Scope(parent.file, parent))

    def import_statement(self, node: ast.Import | ast.ImportFrom, scope: Scope) -> None:
        for alias in node.names:
            if isinstance(node, ast.Import):
                found = self.note(self.imported(alias.name, scope), alias, scope, ImportError)
                top = alias.name.partition(".")[0]
                if not alias.asname:
                    found = self._top_of(found, top, scope)
                self.assign(alias.asname or top, found, scope)
                continue
            module = self.imported("." * node.level + (node.module or ""), scope)
            if alias.name == "*":
                scope.inherited += self.note(module, alias, scope, ImportError)
            else:
                found = self.note(self.member(module, alias.name), alias, scope, ImportError)
                self.assign(alias.asname or alias.name, found, scope)

    def _top_of(self, imported: Values, top: str, scope: Scope) -> Values:
        """What `import a.b` binds. Whether `a` is there is that statement's matter."""
        asked = any(name.asked for name in only(Name, imported))
        return frozenset(
            replace(each, reached=1, asked=asked) if isinstance(each, Name) else each
            for each in self.imported(top, scope)
        )

    def imported(self, path: str, scope: Scope) -> Values:
        parts, level = list(filter(None, path.split("."))), len(path) - len(path.lstrip("."))
        if level:
            file: Path | None = scope.file.parents[min(level, len(scope.file.parents)) - 1] / "__init__.py"
        elif not parts or not (file := self.project.top_level(parts[0], scope.file.parent)):
            return frozenset([Name(path, len(parts))] if parts else [])
        values: Values = frozenset([self.module(file)] if file else [])
        for part in parts[0 if level else 1 :]:
            files = [self.project.module_in(package.file.parent, part) for package in only(Scope, values)]
            values = frozenset(self.module(file) for file in files if file) or self.member(values, part)
        return frozenset(replace(each, modules=len(each.parts)) if isinstance(each, Name) else each for each in values)

    def member(self, values: Values, name: str, seen: tuple[Scope, ...] = ()) -> Values:
        found: list[Values] = []
        for value in values:
            if isinstance(value, Name):
                # Every object has such members, and what lies below a version is Python's own.
                if not value.parts[-1].startswith("__") and (name == "__version__" or not name.startswith("__")):
                    found.append(frozenset([replace(value, path=f"{value.path}.{name}", asked=False)]))
            elif isinstance(value, Scope) and value not in seen:
                found.append(self._member_of_scope(value, name, (*seen, value)))
            elif isinstance(value, Unparsed):
                found.append(frozenset([value]))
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
        if scope.is_module and self.project.is_unparsed(scope.file):
            return frozenset([Unparsed(scope.file)])
        return self.member(frozenset(each for each in scope.inherited if not isinstance(each, Name)), name, seen)

    def enclosing(self, scope: Scope | None) -> Iterator[Scope]:
        while scope:
            yield scope
            scope = scope.parent

    def variable(self, node: ast.Name, scope: Scope) -> Values:
        for holder in self.enclosing(scope):
            if (own := holder.outer.get(node.id, holder).own(node.id)) is not None:
                return own
        if hasattr(builtins, node.id):
            return frozenset([Name(node.id)])
        # It came with a star. If it may have come from some other package, nothing can be said.
        stars = frozenset(holder.inherited)
        if all(is_operator_name(name.path) for name in only(Name, stars)):
            own = self.member(frozenset(only(Scope, stars)), node.id)
            return own or self.note(self.member(stars, node.id), node, scope, NameError)
        return self.member(frozenset(only(Scope, stars)), node.id)

    def assign(self, name: str, values: Values, scope: Scope) -> None:
        if name in scope.outer:
            self.store(scope.outer[name], name, values)
        else:
            scope.names[name] = values
            self.changes += scope.is_module and self.carries(values)

    def set_member(self, owners: Values, name: str, values: Values, scope: Scope) -> None:
        self._added.update((scope.file, f"{owner.path}.{name}") for owner in only(Name, owners))
        for owner in only(Scope, owners):
            self.store(owner, name, values)

    def store(self, scope: Scope, name: str, values: Values) -> None:
        had = scope.stored.setdefault(name, NOTHING)
        if len(had) < _MOST_VALUES and not had >= values:
            scope.stored[name] = had | values
            self.changes += self.carries(values)
            self.hand_over(frozenset(scope.inherited), values)
            # The methods of a base class meet the same object.
            for base in only(Scope, scope.inherited) if not scope.is_module else ():
                self.store(base, name, values)

    def carries(self, values: Iterable[Value], seen: set[Scope] | None = None) -> bool:
        """Whether an operator, or its name as text, can be got from one of the values.

        A module does not count: code that goes through one must still spell a name that does.
        """
        seen = set() if seen is None else seen
        for value in values:
            found = False
            match value:
                case Name(path) | str(path):
                    found = is_operator_name(path) or path in (PACKAGE, *OWN_LOADER)
                case Function(node):
                    found = node in self.giving
                case Items(each):
                    found = self.carries(union(each), seen)
                case Scope(is_module=False) if value not in seen:
                    seen.add(value)
                    found = self.carries(
                        union([*value.names.values(), *value.stored.values()]).union(value.inherited), seen
                    )
            if found:
                return True
        return False

    def leading_names(self, scope: Scope, seen: set[Scope], deep: bool = False) -> set[str]:
        """Those of its names that lead to an operator. With `deep`, those of its classes too."""
        seen.add(scope)
        found = {"load", "resolve"} if scope.is_module and is_vendored_loader(scope.file) else set()
        inner = only(Scope, scope.inherited)
        for name, values in (*scope.names.items(), *scope.stored.items()):
            if values and self.carries(values):
                found.add(name)
                inner += only(Scope, values) if deep else []
        return found.union(*(self.leading_names(each, seen, deep) for each in inner if each not in seen))

    def hand_over(self, receivers: Values, values: Values) -> None:
        if (unparsed := only(Unparsed, receivers)) and self.carries(values):
            self.wanted.update(each.file for each in unparsed)
