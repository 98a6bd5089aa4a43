"""Follow the operators through a project's statements: its variables, branches, functions and classes.

Both ways of a branch are taken, a loop is taken once, and a call of the project's own function is entered.
"""

from __future__ import annotations

import ast
from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path

from opmatrix import source
from opmatrix.scan.expressions import Expressions
from opmatrix.scan.project import FIRST_WORDS, Project
from opmatrix.scan.scopes import Conditions
from opmatrix.scan.uses import Condition, Name, Use, is_operator_name
from opmatrix.scan.values import NOTHING, Function, Items, Scope, Unparsed, Values, only, union

_IMPORT_ERRORS = (ModuleNotFoundError, ImportError, AttributeError)
_DEEPEST_CALL = 5
# Each round can pass a stored value on by one step.
_MOST_ROUNDS = 8


def find_uses(project: Project) -> list[Use]:
    while True:
        tracer = Tracer(project)
        uses = tracer.trace()
        if not project.take_more(tracer.wanted, tracer.carriers()):
            project.check_the_rest()
            asked_about = (use for use in dict.fromkeys(uses) if use.file in project.files)
            return sorted(asked_about, key=lambda use: (use.file, use.line, use.choices))


class Tracer(Expressions):
    def __init__(self, project: Project) -> None:
        super().__init__(project)
        self._functions: dict[ast.AST, Function] = {}
        self._calls: dict[object, Values] = {}
        self._called: set[ast.AST] = set()
        self._returns: list[list[Values]] = []
        self._leading: dict[object, set[str]] = {}
        self._carriers: dict[str, set[str]] = {}
        # Where in `uses` the innermost try statement began.
        self._tried_from: int | None = None

    def trace(self) -> list[Use]:
        for file in list(self.project.trees):
            self.module(file)
        at_import, called_at_import = self.uses, self._called
        in_functions: list[Use] = []
        for _ in range(_MOST_ROUNDS):
            before, self._carriers = self.changes, self.carriers()
            in_functions = self._trace_functions(at_import, called_at_import)
            if self.changes == before:
                break
        return [*at_import, *in_functions]

    def _trace_functions(self, at_import: list[Use], called_at_import: set[ast.AST]) -> list[Use]:
        """A function that another calls is judged through that caller, which may be the one with the fallback."""
        traced: dict[ast.AST, tuple[list[Use], set[ast.AST]]] = {}
        while waiting := [node for node in self._functions if node not in traced]:
            for node in waiting:
                self.uses, self._called, self._calls = [], set(), {}
                function = self._functions[node]
                with self._reading(function.closure.file):
                    self.enter(function, [], {})
                traced[node] = self.uses, self._called
        callers = Counter(callee for node, (_, called) in traced.items() for callee in called - {node})
        kept: list[Use] = []
        alone: list[Use] = []
        for node, (uses, called) in traced.items():
            if node in called_at_import or callers[node]:
                callers.subtract(called - {node})
                alone += uses
            else:
                kept += uses
        # A later call may find more in the variables than its callers did.
        met = {(use.file, use.line) for use in (*at_import, *kept)}
        return kept + [use for use in alone if (use.file, use.line) not in met]

    def carriers(self) -> dict[str, set[str]]:
        """By the last name of each module, the names through which another file could get an operator from it."""
        found: dict[str, set[str]] = {}
        for file in list(self.project.trees):
            if names := self.leading_names(self.module(file), set()):
                found.setdefault(file.parent.name if file.name == "__init__.py" else file.stem, set()).update(names)
        return found

    def _matters(self, function: Function) -> bool:
        """Most functions have nothing to do with the operators, and their words show it."""
        module = function.closure
        if not module.is_module or only(Name, module.inherited) or not function.words.isdisjoint(FIRST_WORDS):
            return True
        state = (module, self.changes, len(module.inherited))
        if state not in self._leading:
            self._leading[state] = self.leading_names(module, set(), deep=True)
        spelled = (names for stem, names in self._carriers.items() if stem in function.words or stem in module.names)
        return any(not function.words.isdisjoint(names) for names in (self._leading[state], *spelled))

    def run_module(self, scope: Scope, tree: ast.Module) -> None:
        outer = self.caught, self.conditions, self._returns, self._tried_from
        self.caught, self.conditions, self._returns, self._tried_from = frozenset(), (), [], None
        with self._reading(scope.file):
            self.block(tree.body, scope)
        self.caught, self.conditions, self._returns, self._tried_from = outer

    @contextmanager
    def _reading(self, file: Path) -> Iterator[None]:
        try:
            yield
        except RecursionError:
            self.project.cannot_read(file, 1, "Its code is nested too deeply to follow. Split it up.")

    def enter(self, function: Function, arguments: Sequence[Values], keywords: dict[str, Values]) -> Values:
        if not (self._matters(function) or self.carries(union([*arguments, *keywords.values()]))):
            return NOTHING
        key = (function, tuple(arguments), tuple(keywords.items()), self.caught, self.conditions)
        if key not in self._calls and len(self._returns) < _DEEPEST_CALL:
            self._calls[key] = NOTHING
            self._called.add(function.node)
            scope = self._parameters(function, arguments, keywords)
            start = len(self.uses)
            self._returns.append([])
            try:
                self.block(function.node.body, scope)
            finally:
                self._calls[key] = union(self._returns.pop())
            imports = any(name.reached == 0 for use in self.uses[start:] for name in use.choices)
            if function.node not in self.giving and (imports or self.carries(self._calls[key])):
                self.giving.add(function.node)
                self.changes += 1
        return self._calls.get(key, NOTHING)

    def _parameters(self, function: Function, arguments: Sequence[Values], keywords: dict[str, Values]) -> Scope:
        declared, closure = function.node.args, function.closure
        positional = [*declared.posonlyargs, *declared.args]
        defaults = [*zip(reversed(positional), reversed(declared.defaults), strict=False)]
        given = {
            parameter.arg: self.quietly(default, closure)
            for parameter, default in (*defaults, *zip(declared.kwonlyargs, declared.kw_defaults, strict=True))
        }
        arguments = [frozenset([function.owner]), *arguments] if function.owner else arguments
        given |= {parameter.arg: values for parameter, values in zip(positional, arguments, strict=False)} | keywords
        if declared.vararg:
            given[declared.vararg.arg] = frozenset([Items(tuple(arguments[len(positional) :]))])
        scope = Scope(closure.file, closure, names={"__class__": frozenset([function.owner])} if function.owner else {})
        for parameter in only(ast.arg, ast.iter_child_nodes(declared)):
            scope.names[parameter.arg] = given.get(parameter.arg) or self._annotated(parameter.annotation, closure)
        return scope

    def _annotated(self, annotation: ast.expr | None, scope: Scope) -> Values:
        match annotation:
            case ast.BinOp(kind, ast.BitOr(), ast.Constant(None)) | ast.Subscript(ast.Name("Optional"), kind):
                return self._annotated(kind, scope)
        return self.instances(only(Name, self.quietly(annotation, scope)))

    def block(self, body: Sequence[ast.stmt], scope: Scope) -> None:
        with self.assuming(()):
            for position, statement in enumerate(body, 1):
                self._statement(statement, scope, body[position : position + 1])

    def _statement(self, node: ast.stmt, scope: Scope, following: Sequence[ast.stmt] = ()) -> None:
        match node:
            case ast.Import() | ast.ImportFrom():
                self.import_statement(node, scope)
            case ast.Assign(targets, value):
                values = self._assigned(value, scope)
                for target in targets:
                    self.bind(target, values, scope)
            case ast.AnnAssign(target, annotation, value):
                self.evaluate(annotation, scope)
                if value or not scope.is_module:
                    self.bind(target, self._assigned(value, scope), scope)
            case ast.Assert(test):
                self._insist(self.test(test, scope)[1], node, scope)
            case ast.FunctionDef() | ast.AsyncFunctionDef():
                self._define(node, scope, scope, None)
            case ast.ClassDef():
                self._class(node, scope)
            case ast.Return(value) if self._returns:
                self._returns[-1].append(self._assigned(value, scope))
            case ast.Global(names) | ast.Nonlocal(names):
                holders = list(self.enclosing(scope))[1:] or [scope]
                nearest = holders[-1:] if isinstance(node, ast.Global) else holders
                for name in names:
                    scope.outer[name] = next((each for each in nearest if name in each.names), holders[-1])
            case ast.If():
                self._if(node, scope)
            case ast.For() | ast.AsyncFor():
                self._for(node, scope, following)
            case ast.With() | ast.AsyncWith():
                for item in node.items:
                    values = self.evaluate(item.context_expr, scope)
                    if item.optional_vars:
                        self.bind(item.optional_vars, values, scope)
                with self._catching(node):
                    self.block(node.body, scope)
            case ast.While(test, body):
                self.evaluate(test, scope)
                self._either(scope, (body, ()), (node.orelse, ()))
            case ast.Match(subject, cases):
                self.evaluate(subject, scope)
                for case in cases:
                    captured = (getattr(part, "name", None) for part in ast.walk(case.pattern))
                    scope.names |= dict.fromkeys(filter(None, captured), NOTHING)
                    self.evaluate(case.guard, scope)
                self._either(scope, ([], ()), *((case.body, ()) for case in cases))
            case _ if isinstance(node, source.TRY):
                self._try(node, scope)
            case _:
                for child in only(ast.expr, ast.iter_child_nodes(node)):
                    self.evaluate(child, scope)

    def _assigned(self, value: ast.expr | None, scope: Scope) -> Values:
        """In `try: import x; HAVE_X = True`, the True stands for the import."""
        tried = self.uses[self._tried_from :] if self._tried_from is not None else []
        if tried and isinstance(value, ast.Constant) and value.value is True:
            return frozenset(replace(name, asked=True) for name in tried[-1].choices)
        return self.evaluate(value, scope)

    def _define(
        self, node: ast.FunctionDef | ast.AsyncFunctionDef, scope: Scope, closure: Scope, owner: Scope | None
    ) -> None:
        for child in (*node.decorator_list, node.args, node.returns):
            self.evaluate(child, scope)
        is_static = any(ast.unparse(decorator) == "staticmethod" for decorator in node.decorator_list)
        words = self.project.words_of(scope.file, node)
        self._functions[node] = function = Function(node, closure, words, None if is_static else owner)
        self.assign(node.name, frozenset([function]), scope)

    def _class(self, node: ast.ClassDef, scope: Scope) -> None:
        members = self.scope_of(node, scope)
        bases = union(self.evaluate(base, scope) for base in node.bases)
        members.inherited = [*only(Scope, bases), *only(Unparsed, bases)]
        for child in (*node.decorator_list, *node.keywords):
            self.evaluate(child, scope)
        for statement in node.body:
            if isinstance(statement, ast.FunctionDef | ast.AsyncFunctionDef):
                self._define(statement, members, scope, members)
            else:
                self._statement(statement, members)
        self.assign(node.name, frozenset([members]), scope)

    def _if(self, node: ast.If, scope: Scope) -> None:
        _, if_true, if_false = self.test(node.test, scope)
        if source.is_for_type_checkers(node):
            with self.catching(_IMPORT_ERRORS):
                self._either(scope, (node.body, ()))
            self.block(node.orelse, scope)
            return
        for branch, otherwise in (node.body, if_false), (node.orelse, if_true):
            if any(map(source.gives_up, branch[-1:])):
                self._insist(otherwise, node, scope)
        self._either(scope, (node.body, if_true), (node.orelse, if_false))
        self.conditions += (if_false if _leaves(node.body) else ()) + (if_true if _leaves(node.orelse) else ())

    def _insist(self, conditions: Conditions, node: ast.stmt, scope: Scope) -> None:
        """Code that asks for a name and gives up without it has no fallback."""
        for choices in (choices for condition in conditions if condition.present for choices in condition.wanted):
            self.note(
                frozenset(replace(name, reached=len(name.parts) - 1) for name in choices), node, scope, ImportError
            )

    def _try(self, node: ast.Try, scope: Scope) -> None:
        before, outer = dict(scope.names), self._tried_from
        start = self._tried_from = len(self.uses)
        with self._catching(node):
            self.block(node.body, scope)
        wanted = tuple(dict.fromkeys(use.choices for use in self.uses[start:]))
        can_tell = wanted and any(source.handler_in(node, kind) for kind in _IMPORT_ERRORS)
        worked, failed = ((Condition(wanted, present),) if can_tell else () for present in (True, False))
        half_done = _joined([before, scope.names])
        with self.assuming(worked):
            self.block(node.orelse, scope)
        self._tried_from = outer
        ends = [scope.names]
        for handler in node.handlers:
            scope.names = half_done | ({handler.name: NOTHING} if handler.name else {})
            with self.assuming(failed):
                self.block(handler.body, scope)
            # What only stands in for an operator is no rival: where the operator is there, the code must work with it.
            ours = {name for name, values in ends[0].items() if _operators_in(values)}
            ends.append(scope.names | {name: _operators_in(scope.names.get(name, NOTHING)) for name in ours})
        scope.names = _joined(ends)
        self.block(node.finalbody, scope)
        if _leaves(node.orelse or node.body):
            self.conditions += failed
        elif node.handlers and all(_leaves(handler.body) for handler in node.handlers):
            self.conditions += worked

    @contextmanager
    def _catching(self, node: ast.AST) -> Iterator[None]:
        is_guard = isinstance(node, (*source.TRY, ast.With))
        with self.catching(kind for kind in _IMPORT_ERRORS if is_guard and source.handler_in(node, kind)):  # type: ignore[arg-type]
            yield

    def _for(self, node: ast.For | ast.AsyncFor, scope: Scope, following: Sequence[ast.stmt]) -> None:
        """A loop that may stop early looks for one of its items. Any other wants them all."""
        stops = any(isinstance(inner, ast.Break | ast.Return) for inner in ast.walk(node))
        start = len(self.uses)
        for values in self.rounds(node.iter, scope, as_one=stops):
            self.bind(node.target, values, scope)
            self._either(scope, (node.body, ()), ([], ()))
        if stops and any(map(source.gives_up, node.orelse[-1:] or following)):
            # Its handler only leads to the next item.
            survives = (ModuleNotFoundError in self.caught, ImportError in self.caught)
            self.uses[start:] = [replace(use, survives=survives) for use in self.uses[start:]]
        self.block(node.orelse, scope)

    def _either(self, scope: Scope, *branches: tuple[list[ast.stmt], Conditions]) -> None:
        before, ends = scope.names, []
        for body, conditions in branches:
            scope.names = dict(before)
            with self.assuming(conditions):
                self.block(body, scope)
            if not (body and isinstance(body[-1], ast.Return | ast.Raise)):
                ends.append(scope.names)
        scope.names = _joined(ends or [before])


def _operators_in(values: Values) -> Values:
    return frozenset(name for name in only(Name, values) if is_operator_name(name.path))


def _joined(ends: Sequence[dict[str, Values]]) -> dict[str, Values]:
    joined = dict(ends[0])
    for end in ends[1:]:
        joined |= {name: joined.get(name, NOTHING) | values for name, values in end.items() - ends[0].items()}
    return joined


def _leaves(body: Sequence[ast.stmt]) -> bool:
    """Not by raising: the code after that is what the program needs."""
    return bool(body) and isinstance(body[-1], ast.Return | ast.Continue | ast.Break)
