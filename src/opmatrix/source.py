"""What the source says about one line: which function holds it, which blocks stop its exceptions, and its name."""

from __future__ import annotations

import ast
import functools
import hashlib
import linecache
import os
import warnings
from collections.abc import Iterable, Iterator
from pathlib import Path

TRY = (ast.Try, getattr(ast, "TryStar", ast.Try))
SCOPES = (ast.FunctionDef, ast.AsyncFunctionDef, ast.ClassDef)
Place = tuple[str, str, int]


UNREADABLE = (OSError, SyntaxError, ValueError, RecursionError, MemoryError)


def parse(source: str | bytes, file: str) -> ast.Module:
    with warnings.catch_warnings():
        # Someone else's invalid escape sequences.
        warnings.simplefilter("ignore")
        return ast.parse(source, file)


def why_unreadable(error: BaseException) -> tuple[int, str]:
    """The line, and a message."""
    problem = getattr(error, "msg", None) or getattr(error, "strerror", None) or str(error) or "it is too complex"
    return getattr(
        error, "lineno", None
    ) or 1, f"Python cannot read this file: {problem}. Repair it, and save it as UTF-8."


def is_for_type_checkers(node: ast.If) -> bool:
    return getattr(node.test, "id", getattr(node.test, "attr", "")) == "TYPE_CHECKING"


def enclosing(file: str, line: int) -> list[ast.AST]:
    """The statements and except clauses around the line, outermost first. None if the file cannot be read."""
    nodes: list[ast.AST] = []
    node: ast.AST | None = _tree(file)
    while node := node and next((inner for inner in ast.iter_child_nodes(node) if _holds(inner, line)), None):
        nodes.append(node)
    return [node for node in nodes if isinstance(node, (ast.stmt, ast.ExceptHandler))]


def function_at(file: str, line: int) -> str:
    """Its dotted name in the file; empty at the top level."""
    return ".".join(node.name for node in enclosing(file, line) if isinstance(node, SCOPES))


def guards(file: str, line: int) -> Iterator[ast.Try | ast.With]:
    """The try and with statements whose body runs the line, innermost first."""
    for node in reversed(enclosing(file, line)):
        if isinstance(node, (ast.FunctionDef, ast.AsyncFunctionDef)) and line >= node.body[0].lineno:
            return
        if isinstance(node, (*TRY, ast.With)) and any(_holds(statement, line) for statement in node.body):
            yield node


def handler_for(kind: type[BaseException], file: str, line: int) -> ast.ExceptHandler | ast.With | None:
    """The first except clause or `suppress` around the line that takes `kind` and does not end by raising."""
    return next(filter(None, (handler_in(guard, kind) for guard in guards(file, line))), None)


def handler_in(guard: ast.Try | ast.With, kind: type[BaseException]) -> ast.ExceptHandler | ast.With | None:
    names = {base.__name__ for base in kind.__mro__}
    if isinstance(guard, ast.With):
        said = (_names(item.context_expr) for item in guard.items)
        return guard if any("suppress" in words and words & names for words in said) else None
    handler = next((each for each in guard.handlers if not each.type or _names(each.type) & names), None)
    return handler if handler and not gives_up(handler.body[-1]) else None


def gives_up(statement: ast.stmt) -> bool:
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


def fingerprints(places: Iterable[Place], project: Path) -> dict[Place, str]:
    """A name for each kind, file and line, made from the function and the statement there."""
    named: dict[Place, str] = {}
    alike: dict[str, int] = {}
    for kind, file, line in sorted(set(places)):
        parts = (kind, os.path.relpath(file, project), function_at(file, line), _statement(file, line))
        digest = hashlib.sha256(repr(parts).encode()).hexdigest()[:16]
        alike[digest] = alike.get(digest, 0) + 1
        named[kind, file, line] = f"{digest}-{alike[digest]}"
    return named


def _statement(file: str, line: int) -> str:
    nodes = enclosing(file, line)
    if len(nodes) > 1 and isinstance(nodes[-1], ast.ExceptHandler):
        # One `except:` looks like the next, so what it guards tells them apart.
        guarded = [part for statement in getattr(nodes[-2], "body", []) for part in ast.walk(statement)]
        nodes = sorted(guarded, key=lambda part: not isinstance(part, ast.Import | ast.ImportFrom))[:1]
    return ast.unparse(nodes[-1]).partition("\n")[0] if nodes and line > 1 else ""


def shown_path(file: str) -> str:
    relative = os.path.relpath(file)
    return file if relative.startswith("..") else relative
