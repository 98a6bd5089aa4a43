"""Holds the installed packages to the matrix's table of winners, and the fakes to the installed packages."""

from __future__ import annotations

import inspect
import re
from collections.abc import Callable, Iterator
from functools import partial
from itertools import product, zip_longest
from types import ModuleType
from typing import Any

from packaging.requirements import Requirement

from opmatrix.loader.catalog import LOADABLE, OPERATORS, RELEASES
from opmatrix.matrix import expected, observation
from opmatrix.matrix.cells import Cell, release_of, whole_build
from opmatrix.matrix.distributions import describe, library_fake, top_level_names
from opmatrix.report.model import Backend, Result
from opmatrix.text import counted

# What inside.py saw of one set of packages.
Seen = dict[str, Any]

_DRIFT_ADVICE = (
    "Tests that passed on these fakes may not hold for this release. "
    "If the real package is as intended, change the fake under fakes/ to match it."
)

# Each parameter as "name" or "name=default". None stands for a function that does not show its signature.
Signatures = dict[str, list[str] | None]
_UNNAMED = re.compile(r"arg\d+")
_LITERAL = re.compile(r"None|True|False|'.*'|[-\d(][-\d.e, ()]*")


def candidates(cell: Cell) -> list[list[str]]:
    """A real package may be any release of its provider, and its version does not say which."""

    def alternatives(name: str) -> list[str]:
        if (usual := release_of(name)) is None:
            return [name, *(library_fake(library).folder.name for library in _same_operator(name))]
        releases = [usual, *(other for other in RELEASES.values() if other.provider == usual.provider)]
        return [whole_build(release) for release in releases]

    choices = (dict.fromkeys(alternatives(name)) for name in cell.distributions)
    return [list(names) for names in product(*choices)]


def _same_operator(fake: str) -> list[str]:
    operators = (operator for operator in OPERATORS.values() if operator.libraries.keys() & describe(fake).modules)
    return [library for operator in operators for library in operator.libraries]


def closest(real: Seen, fakes: list[Seen]) -> Seen:
    return min(fakes, key=lambda fake: len(_observation_drift(real, fake)))


def import_results(real: Seen, distributions: list[str], backend: Backend) -> Iterator[Result]:
    seen, major = real["observation"], real["capability"][0]
    for operator in LOADABLE:
        found = seen["operators"][operator]
        attempts = "\n".join(f"{name}: {' '.join(filter(None, how))}" for name, how in found["attempts"].items())
        should = partial(expected.winner, operator, distributions, major)
        yield _agreement(f"imports/{operator}", found["provider"], should, backend, attempts)
    should_be = partial(expected.attention_version, distributions, major)
    yield _agreement("imports/attention-version", seen["attention_version"], should_be, backend)


def drift_results(real: Seen, fake: Seen, backend: Backend) -> Iterator[Result]:
    alike = f"observed as the fakes are ({', '.join(fake['distributions'])})"
    yield _drift("fakes/observations", _observation_drift(real, fake), alike, backend)
    for subject, ours in fake["signatures"].items():
        name = f"fakes/signatures/{subject}"
        if subject in real["signatures"]:
            lines = list(differences(ours, real["signatures"][subject]))
            unread = sum(
                parameters is None or real["signatures"][subject].get(key) is None for key, parameters in ours.items()
            )
            summary = f"{counted(len(ours), 'name')} found, {counted(len(ours) - unread, 'signature')} the same"
            yield _drift(name, lines, summary, backend)
        else:
            yield Result(name, "not run", backend, "the real one does not load here", step="fakes")


def _agreement(name: str, found: object, expect: Callable[[], object], backend: Backend, evidence: str = "") -> Result:
    try:
        should = expect()
    except expected.NotStated as gap:
        return Result(name, "not run", backend, f"found {found or 'none'}. {gap}", step="imports")
    data = {"found": found, "expected": should}
    if found == should:
        return Result(name, "passed", backend, str(found or "unavailable, as expected"), data=data, step="imports")
    summary = f"expected {should or 'none'}, found {found or 'none'}"
    return Result(name, "failed", backend, summary, f"{summary}\n{evidence}".strip(), data, step="imports")


def _drift(name: str, lines: list[str], alike: str, backend: Backend) -> Result:
    if not lines:
        return Result(name, "passed", backend, alike, step="fakes")
    summary = f"the fake has drifted in {counted(len(lines), 'place')}: {lines[0]}"
    return Result(
        name, "failed", backend, summary, "\n".join([*lines, "", _DRIFT_ADVICE]), {"drift": lines}, step="fakes"
    )


def _observation_drift(real: Seen, fake: Seen) -> list[str]:
    modelled = fake["observation"]
    lines = observation.differences(_comparable(real["observation"], modelled), _comparable(modelled, modelled))
    return [re.sub(r": (.*) against ", r": real \1 against fake ", line, count=1) for line in lines]


def _comparable(seen: dict[str, Any], modelled: dict[str, Any]) -> dict[str, Any]:
    """A fake has fewer modules and requirements, and its own version and files. The rest must be the same."""
    modules = {name: own for name, own in seen["modules"].items() if name in modelled["modules"] or "." not in name}
    metadata = {}
    for name, entry in seen["metadata"].items():
        claimed = _pins(modelled["metadata"][name])
        metadata[name] = entry and {"requires": {key: pin for key, pin in _pins(entry).items() if key in claimed}}
    return {**seen, "modules": modules, "metadata": metadata}


def _pins(entry: dict[str, Any] | None) -> dict[str, str]:
    declared = map(Requirement, entry["requires"] if entry else [])
    # NVSHMEM's name follows the CUDA version.
    return {
        re.sub(r"^paddle-(?=nvidia)|-cu\d+$", "", needed.name.lower().replace("_", "-")): str(needed.specifier)
        for needed in declared
        if not needed.marker or needed.marker.evaluate({"extra": ""})
    }


def signatures_of(operator: Any, *, own_only: bool = False) -> Signatures:
    """`own_only` leaves out what a fake has merely imported."""
    if not isinstance(operator, ModuleType):
        return {operator.__name__: _parameters(operator)}
    found: Signatures = {}
    for name, member in vars(operator).items():
        if name.startswith("_") or not callable(member) or (own_only and not _is_own(name, operator)):
            continue
        if not inspect.isclass(member):
            found[name] = _parameters(member)
            continue
        for method, function in inspect.getmembers(member, inspect.isroutine):
            if method == "__init__" or not method.startswith("_"):
                found[f"{name}.{method}"] = _parameters(function)
    return found


def differences(fake: Signatures, real: Signatures) -> Iterator[str]:
    """A fake may lack functions. Those that it has must exist, and take the same arguments."""
    for name, parameters in fake.items():
        theirs = real.get(name)
        if name not in real:
            yield f"{name}: the real package has no such name"
        elif parameters is not None and theirs is not None and not _agree(parameters, theirs):
            yield f"{name}: real ({', '.join(theirs)}) against fake ({', '.join(parameters)})"


def _agree(fake: list[str], real: list[str]) -> bool:
    for ours, theirs in zip_longest(fake, real, fillvalue=""):
        if ours.startswith("*") and ours[1:].isidentifier() and not theirs.startswith("*"):
            # The fake hands the rest on to another function.
            return True
        if ours != theirs and not (ours and _UNNAMED.fullmatch(theirs)):
            return False
    return True


def _is_own(name: str, library: ModuleType) -> bool:
    if "__all__" in vars(library):
        return name in library.__all__
    return str(vars(library)[name].__module__).partition(".")[0] in top_level_names()


def _parameters(function: Any) -> list[str] | None:
    try:
        signature = inspect.signature(function)
        bare = [parameter.replace(annotation=parameter.empty) for parameter in signature.parameters.values()]
        text = str(inspect.Signature(bare))
    except (TypeError, ValueError):
        # pybind11 writes the signature on the docstring's first line.
        text = (getattr(function, "__doc__", None) or "").strip().partition("\n")[0]
    if not re.match(r"\w*\(", text):
        return None
    parameters = [_plain_parameter(part) for part in _split(text.partition("(")[2])]
    # Only *args and **kwargs: an overloaded or a wrapped function.
    return None if len(parameters) == 2 and all(part.startswith("*") for part in parameters) else parameters


def _split(text: str) -> list[str]:
    """At the commas outside brackets, up to the bracket that closes the list. "/" is dropped."""
    parts, depth = [""], 0
    for mark in text.replace("->", ""):
        depth += (mark in "([{<") - (mark in ")]}>")
        if depth < 0:
            break
        if mark == "," and depth == 0:
            parts.append("")
        else:
            parts[-1] += mark
    return [part.strip() for part in parts if part.strip() not in ("", "/")]


def _plain_parameter(text: str) -> str:
    """Without the annotation, and with a default only where it is a literal: an object's repr differs anyway."""
    head, has_default, default = (part.strip() for part in text.partition("="))
    name = head.partition(":")[0].strip()
    return f"{name}={default if _LITERAL.fullmatch(default) else '...'}" if has_default else name
