"""What an expression may stand for, as far as the scan follows it. An empty set is anything else."""

from __future__ import annotations

import ast
from collections.abc import Iterable
from dataclasses import dataclass, field
from pathlib import Path
from typing import TypeVar

from opmatrix.scan.uses import Name

Kind = TypeVar("Kind")


@dataclass(eq=False)
class Scope:
    """A module, a call, a dict, or a class together with its instances."""

    # Of the module that it lies in. A folder without __init__.py has the file that it lacks.
    file: Path
    parent: Scope | None = None
    is_module: bool = False
    names: dict[str, Values] = field(default_factory=dict)
    # What other code has stored in it, at a time that is not known.
    stored: dict[str, Values] = field(default_factory=dict)
    # The scopes of names that were declared global or nonlocal.
    outer: dict[str, Scope] = field(default_factory=dict)
    # Its base classes, or what it has imported with a star.
    inherited: list[Value] = field(default_factory=list)

    def own(self, name: str) -> Values | None:
        if name in self.names or name in self.stored:
            return self.names.get(name, NOTHING) | self.stored.get(name, NOTHING)
        return None


@dataclass(frozen=True)
class Function:
    node: ast.FunctionDef | ast.AsyncFunctionDef
    closure: Scope
    # All that its source spells.
    words: frozenset[str]
    # The class of a method, which is its first argument.
    owner: Scope | None = None

    @property
    def is_property(self) -> bool:
        return any(ast.unparse(decorator).endswith("property") for decorator in self.node.decorator_list)


@dataclass(frozen=True)
class Items:
    """A tuple, a list or a set."""

    each: tuple[Values, ...]


@dataclass(frozen=True)
class Unparsed:
    """Something in a file of the project that has not seemed to matter so far."""

    file: Path


Value = Name | str | Scope | Function | Items | Unparsed
Values = frozenset[Value]
NOTHING: Values = frozenset()


def union(many: Iterable[Values]) -> Values:
    return NOTHING.union(*many)


def only(kind: type[Kind], values: Iterable[object]) -> list[Kind]:
    return [value for value in values if isinstance(value, kind)]


def elements(values: Values) -> list[Values]:
    return [element for items in only(Items, values) for element in items.each]
