"""What a project's expressions stand for: attributes, text, tests, and the calls that import or ask."""

from __future__ import annotations

import ast
import importlib.util
import re
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from itertools import islice, product

from opmatrix.loader.catalog import LOADABLE, RELEASES, ROOT
from opmatrix.scan.scopes import OWN_LOADER, Conditions, Scopes
from opmatrix.scan.uses import COMPUTED, Choices, Condition, Name, is_operator_name, split_root
from opmatrix.scan.values import NOTHING, Function, Items, Scope, Values, elements, only, union

# Only such text can become part of a name.
_PATH_TEXT = re.compile(r"[\w.:*{}%]{1,200}")
_PLACEHOLDER = re.compile(r"\{\w*\}|%s")
_MOST_TEXTS = 64
_IMPORTS_BY_NAME = re.compile(r"import|lazy|resolve_name", re.IGNORECASE)
_METHODS = ("format", "get", "items", "join", "values")


class Expressions(Scopes):
    def bind(self, target: ast.expr, values: Values, scope: Scope) -> None:
        match target:
            case ast.Name(name):
                self.assign(name, values, scope)
            case ast.Attribute(value, name):
                self.set_member(self.evaluate(value, scope), name, values, scope)
            case ast.Subscript(value, key):
                owners, keys = self.evaluate(value, scope), only(str, self.evaluate(key, scope))
                for owner, name in product(only(Scope, owners), keys or [COMPUTED]):
                    self.store(owner, name, values)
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
                if goes_on_if_true:
                    return found[-1].union(*map(_asked, found)), known, ()
                return union(found), (), known
            case ast.Compare(member, [ast.In()], [ast.Call(ast.Name("dir" | "vars"), [owner])]):
                return self.test(ast.copy_location(ast.Call(ast.Name("hasattr"), [owner, member], []), node), scope)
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
                return self.variable(node, scope)
            case ast.Constant(text):
                return frozenset([text]) if isinstance(text, str) and _PATH_TEXT.fullmatch(text) else NOTHING
            case ast.Attribute():
                return self.note(self._chain(node, scope), node, scope, AttributeError)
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
                    for name in names or [COMPUTED]:
                        self.store(table, name, values)
                return frozenset([table])
            case ast.Subscript(value, ast.Constant(int(index))):
                owners = self.evaluate(value, scope)
                items = union(each.each[index] for each in only(Items, owners) if index < len(each.each))
                return items | self._item(frozenset(only(Scope, owners)), NOTHING, node, scope)
            case ast.Subscript(value, key):
                return self._item(self.evaluate(value, scope), self.evaluate(key, scope), node, scope)
            case ast.JoinedStr(parts):
                return _texts([self.evaluate(part, scope) for part in parts])
            case ast.BinOp(left, ast.Add() | ast.Mod() as operator, right):
                first, second = self.evaluate(left, scope), self.evaluate(right, scope)
                if isinstance(operator, ast.Mod):
                    return _filled(first, elements(second) or [second])
                if joined := elements(first) + elements(second):
                    return frozenset([Items(tuple(joined))])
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
        values = self.member(owners, node.attr)
        if not values:
            self.note(owners, node, scope, AttributeError)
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
        found = elements(owners)
        for table in only(Scope, owners):
            every = [*table.names, *table.stored]
            keys_meant = [text for text in texts if text in every] or ([COMPUTED] if texts else every)
            found += [table.own(key) or NOTHING for key in keys_meant]
        return union(found)

    def _call(self, node: ast.Call, scope: Scope) -> Values:
        start, callees = len(self.uses), self.evaluate(node.func, scope)
        is_a_use = len(self.uses) > start
        arguments = [self.evaluate(argument, scope) for argument in node.args]
        keywords = {keyword.arg or "": self.evaluate(keyword.value, scope) for keyword in node.keywords}
        given = [*arguments, *keywords.values()]
        self.hand_over(callees, union(given))
        results = [self.enter(function, arguments, keywords) for function in only(Function, callees)]
        for kind in only(Scope, callees):
            self._construct(kind, arguments, keywords)
            results.append(frozenset([kind]))
        if results or is_a_use:
            return union(results) | self.instances(only(Name, callees))
        if isinstance(node.func, ast.Attribute) and node.func.attr in _METHODS:
            return self._builtin_method(node.func.attr, self.quietly(node.func.value, scope), given, node, scope)
        paths = {name.path for name in only(Name, callees)}
        if paths & OWN_LOADER:
            loaded = frozenset(name for operator in only(str, union(given[:1])) for name in _places_of(operator))
            return loaded if "opmatrix.load" in paths else frozenset([Scope(scope.file, names={"value": loaded})])
        spelled = getattr(node.func, "attr", getattr(node.func, "id", ""))
        name = min(paths, default=spelled).rpartition(".")[2]
        return self._known_function(name, arguments, keywords, node, scope) | self.instances(only(Name, callees))

    def _construct(self, kind: Scope, arguments: list[Values], keywords: dict[str, Values]) -> None:
        initialisers = self.member(frozenset([kind]), "__init__")
        self.hand_over(initialisers, union([*arguments, *keywords.values()]))
        for initialiser in only(Function, initialisers):
            self.enter(replace(initialiser, owner=kind), arguments, keywords)
        # A dataclass, or a named tuple.
        for name, values in () if initialisers else (*zip(kind.names, arguments, strict=False), *keywords.items()):
            self.store(kind, name, values)

    def _known_function(
        self, name: str, arguments: list[Values], keywords: dict[str, Values], node: ast.Call, scope: Scope
    ) -> Values:
        """One of Python's own, or one whose name says that it imports."""
        first, second = [*arguments, *keywords.values(), NOTHING, NOTHING][:2]
        match name:
            case "getattr" | "hasattr":
                members = union(self.member(first, text) for text in only(str, second) or [COMPUTED])
                can_fail = name == "getattr" and len(arguments) < 3
                found = self.note(members, node, scope, AttributeError if can_fail else None)
                if node.args[2:] and (asked := _asked(found)):
                    with self.assuming((Condition((asked,), False),)):
                        return found | self.evaluate(node.args[2], scope)
                return found | union(arguments[2:])
            case "__import__":
                found = self._by_name(only(str, first), node, scope, ImportError)
                if len(arguments) >= 4 or "fromlist" in keywords:
                    return found
                return union(self.imported(path.partition(".")[0], scope) for path in only(str, first))
            case "import_module":
                paths = [_absolute(path, package) for path in only(str, first) for package in only(str, second)]
                return self._by_name(paths or only(str, first), node, scope, ImportError)
            case "find_spec" | "importorskip":
                return self._by_name(only(str, first), node, scope, None)
            case "try_import":
                # FastDeploy's takes a list of modules, and the name of a member.
                members_wanted = only(str, keywords.get("name", second))
                return self._by_name(only(str, first.union(*elements(first))), node, scope, None, members_wanted)
            case "setattr":
                for text in only(str, second):
                    self.set_member(first, text, union(arguments[2:]), scope)
            case "partial":
                for function in only(Function, first):
                    self.enter(function, arguments[1:], keywords)
                return frozenset(only(Function, first))
            case "super":
                owners = union(each.names.get("__class__", NOTHING) for each in self.enclosing(scope))
                return frozenset(base for owner in only(Scope, owners) for base in owner.inherited)
            case "globals":
                return frozenset([self.module(scope.file)])
            case "dict" | "SimpleNamespace":
                table = self.scope_of(node, scope)
                for key, values in keywords.items():
                    self.store(table, key, values)
                return frozenset([table])
            case "cast" | "getenv":
                return second
            case "list" | "tuple" | "sorted" | "reversed" | "bool":
                return first
            case "next":
                return union(elements(first))
        # Without a root, such text is more often the value of an option.
        texts = only(str, union([*arguments, *keywords.values()])) if _IMPORTS_BY_NAME.search(name) else []
        return self._by_name(
            [text for text in texts if split_root(text.partition(":")[0])[0]], node, scope, ImportError
        )

    def _builtin_method(self, name: str, owners: Values, given: list[Values], node: ast.Call, scope: Scope) -> Values:
        first = union(given[:1])
        entries = [(frozenset([key]), values) for table in only(Scope, owners) for key, values in table.stored.items()]
        match name:
            case "get":
                return self._item(owners, first, node, scope) | union(given[1:])
            case "values":
                return frozenset([Items(tuple(values for _, values in entries))])
            case "items":
                return frozenset([Items(tuple(frozenset([Items(entry)]) for entry in entries))])
            case "format":
                return _filled(owners, given)
        parts: list[Values] = [each for part in elements(first) for each in (owners, part)][1:]
        return _texts(parts) if parts and any(isinstance(owner, str) for owner in owners) else NOTHING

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
            values = self.imported(module, scope)
            for attribute in filter(None, attributes.split(".")):
                values = self.member(values, attribute)
            found += [self.member(values, member) for member in members] or [values]
        return self.note(union(found), node, scope, error)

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
