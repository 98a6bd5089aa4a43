"""Which fake operators a value holds. None of the value's own code runs."""

from __future__ import annotations

import gc
import sys
from collections.abc import Iterable, Iterator
from contextvars import ContextVar
from types import CodeType, FrameType, FunctionType, ModuleType, TracebackType
from typing import NamedTuple

from opmatrix.matrix.marks import identify, own_attributes

# Enough for an operator in a registry of objects. Further out, everything leads to everything.
_DEPTH = 8
_ATOMS = {str, bytes, int, float, bool, type(None), CodeType, FrameType, TracebackType}
_LIBRARIES = {"paddle", "numpy", "_pytest", *sys.stdlib_module_names}


class Holding(NamedTuple):
    operator: str
    provider: str
    value: object


def holdings(values: Iterable[object]) -> Iterator[Holding]:
    """The nearest first."""
    level, seen = list(values), {}
    for _ in range(_DEPTH):
        fresh = {id(value): value for value in level if type(value) not in _ATOMS and id(value) not in seen}
        seen.update(fresh)
        level = []
        for value in fresh.values():
            if identity := identify(value):
                yield Holding(*identity, value)
            else:
                level += _parts(value)


def winners(values: Iterable[object]) -> dict[str, str]:
    return best_of(holdings(values))


def best_of(held: Iterable[Holding]) -> dict[str, str]:
    """From each operator to its provider. A provider outranks Paddle's built-in, which is often imported as well."""
    found: dict[str, str] = {}
    for operator, provider, _ in held:
        if found.get(operator, "paddle") == "paddle":
            found[operator] = provider
    return found


def globals_of(module: object) -> list[object]:
    return [value for name, value in list(own_attributes(module).items()) if not name.startswith("__")]


def _parts(value: object) -> Iterable[object]:
    kind = type(value)
    if issubclass(kind, ModuleType):
        return ()
    if issubclass(kind, type):
        attributes = own_attributes(value)
        is_a_librarys = str(attributes.get("__module__", "builtins")).partition(".")[0] in _LIBRARIES - {"abc", "types"}
        return () if is_a_librarys else [*attributes.values(), *type.__getattribute__(value, "__bases__")]
    if type(value) is FunctionType:
        return [*vars(value).values(), *(value.__closure__ or ()), value.__defaults__, value.__kwdefaults__]
    if type(value) is ContextVar:
        return [value.get(None), *gc.get_referents(value)]
    # The collector knows the inside of every container. Not the class: it may list what this object did not choose.
    return [part for part in gc.get_referents(value) if part is not kind and not _is_a_namespace(part)]


def _is_a_namespace(part: object) -> bool:
    """A module's globals, to which a suspended generator or a native object may point."""
    return type(part) is dict and "__spec__" in part
