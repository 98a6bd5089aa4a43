"""Imports that stop the target and have nothing to do with the operators, each with the option that gets past it."""

from __future__ import annotations

import os
import sys
from importlib.metadata import PackageNotFoundError
from types import ModuleType

from opmatrix.errors import chain, headline
from opmatrix.loader import Unavailable
from opmatrix.matrix.inject import stubs
from opmatrix.matrix.inject.own_fleet import is_python_half, own_fleet
from opmatrix.matrix.probe import blame, causes
from opmatrix.matrix.probe.target import Target
from opmatrix.report.text import one_line


def module_at_fault(error: BaseException) -> str | None:
    """The module that is not there, or that lacks a name."""
    if isinstance(error, AttributeError) and isinstance(error.obj, ModuleType):
        return error.obj.__name__
    return error.name if isinstance(error, ImportError) else None


def missing_import(error: BaseException, target: Target) -> str | None:
    """A module that is not there, or a name from a skipped __init__. Either is a wrong call in any scenario."""
    name = module_at_fault(error)
    if not name or not _is_unrelated(name, error):
        return None
    where = _where(error)
    if name in target.skip_init:
        return f"{where} needs a name from {name}, whose __init__ was skipped: {error}. Leave out that --skip-init."
    if not isinstance(error, ModuleNotFoundError):
        return None
    if isinstance(error, PackageNotFoundError):
        return f"{where} needs the distribution {name}, which is not installed. Install it, or add --infer-stubs"
    if name in (target.module, *target.parents):
        return f"There is no module {name} here. Run from your project's folder, or give the file's path."
    return f"{where} imports {name}, which is not installed. Install it, or add {_remedies(name, error, target)}"


def needed_dependency(error: BaseException | None) -> str | None:
    """The missing dependency behind the error. A guard whose fallback does not exist has guarded nothing."""
    while isinstance(error, ModuleNotFoundError) and error.name and _is_unrelated(error.name, error):
        if stubs.is_dependency(error.name):
            return None if error.name in sys.modules else error.name
        error = error.__context__
    return None


def failing_import(error: BaseException, target: Target) -> str | None:
    """A module that is there but does not import, such as a package whose kernels were never compiled."""
    if not isinstance(error, ImportError) or isinstance(error, Unavailable):
        return None
    # The innermost: a module that only rewords the failure may hold the GPU query, and is better left unstubbed.
    named = (link.name for link in reversed(chain(error)) if isinstance(link, ImportError))
    cause = causes.innermost(error)
    name = next(filter(None, named), None) or blame.being_imported(cause)
    if not name or name == target.module or not _is_unrelated(name, error):
        return None
    return (
        f"The target gets no operator, because the import of {name} fails at {_where(cause)} "
        f"({one_line(headline(cause))}). Repair that, or add {_remedies(name, error, target)}"
    )


def _is_unrelated(name: str, error: BaseException) -> bool:
    # Outside PaddleFleet's checkout, a missing name of its Python half is the cell's answer.
    ours = is_python_half(name) and own_fleet() is None
    return stubs.is_unrelated(name) and not ours and not blame.raised_by_provider(error)


def _where(error: BaseException) -> str:
    place = blame.raised_at(error)
    return f"{os.path.relpath(place.file)}:{place.line}" if place else "The target"


def _remedies(name: str, error: BaseException, target: Target) -> str:
    first = f"--skip-init {name}" if name in target.parents else f"--stub {name}"
    skips = (f"--skip-init {parent}" for parent in blame.parents_passed(error, target))
    return " or ".join(dict.fromkeys([first, *skips]))
