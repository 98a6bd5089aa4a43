"""What the source says about one line: which function holds it, and which blocks may stop its exceptions."""

from __future__ import annotations

import ast
import functools
import linecache
import warnings
from collections.abc import Iterator

_TRY = (ast.Try, getattr(ast, "TryStar", ast.Try))
_SCOPES = (ast.FunctionDef, ast.AsyncFunctionDef, ast.ClassDef)


def parse(source: str | bytes, file: str) -> ast.Module:
    with warnings.catch_warnings():
        # Someone else's invalid escape sequences.
        warnings.simplefilter("ignore")
        return ast.parse(source, file)


def enclosing(file: str, line: int) -> list[ast.AST]:
    """The statements and except clauses around the line, outermost first. None if the file cannot be read."""
    nodes: list[ast.AST] = []
    node: ast.AST | None = _tree(file)
    while node := node and next((inner for inner in ast.iter_child_nodes(node) if _holds(inner, line)), None):
        nodes.append(node)
    return [node for node in nodes if isinstance(node, (ast.stmt, ast.ExceptHandler))]


def function_at(file: str, line: int) -> str:
    """Its dotted name in the file; empty at the top level."""
    return ".".join(node.name for node in enclosing(file, line) if isinstance(node, _SCOPES))


def guards(file: str, line: int) -> Iterator[ast.Try | ast.With]:
    """The try and with statements whose body runs the line, innermost first."""
    for node in reversed(enclosing(file, line)):
        if isinstance(node, (ast.FunctionDef, ast.AsyncFunctionDef)) and line >= node.body[0].lineno:
            return
        if isinstance(node, (*_TRY, ast.With)) and any(_holds(statement, line) for statement in node.body):
            yield node


def handler_for(kind: type[BaseException], file: str, line: int) -> ast.ExceptHandler | ast.With | None:
    """The first except clause or `suppress` around the line that takes `kind` and does not end by raising."""
    names = {base.__name__ for base in kind.__mro__}
    for guard in guards(file, line):
        if isinstance(guard, ast.With):
            if any("suppress" in (said := _names(item.context_expr)) and said & names for item in guard.items):
                return guard
        else:
            handler = next((each for each in guard.handlers if not each.type or _names(each.type) & names), None)
            if handler and not _gives_up(handler.body[-1]):
                return handler
    return None


def _gives_up(statement: ast.stmt) -> bool:
    return isinstance(statement, ast.Raise) or (isinstance(statement, ast.Expr) and "exit" in _names(statement))


def _names(node: ast.AST) -> set[str]:
    parts = [part for part in ast.walk(node) if isinstance(part, (ast.Name, ast.Attribute))]
    return {part.id if isinstance(part, ast.Name) else part.attr for part in parts}


def _holds(node: ast.AST, line: int) -> bool:
    if isinstance(node, ast.match_case):
        return node.pattern.lineno <= line <= (node.body[-1].end_lineno or 0)
    return bool(getattr(node, "lineno", line + 1) <= line <= (getattr(node, "end_lineno", None) or 0))


def _tree(file: str) -> ast.Module | None:
    linecache.checkcache(file)
    return _parsed("".join(linecache.getlines(file)))


@functools.lru_cache(maxsize=256)
def _parsed(source: str) -> ast.Module | None:
    try:
        return parse(source, "")
    except (SyntaxError, ValueError):
        return None
