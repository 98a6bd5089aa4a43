"""Holds the installed packages to the matrix's table of winners, and the fakes to the installed packages."""

from __future__ import annotations

import inspect
import re
from ast import literal_eval
from collections.abc import Callable, Iterator
from contextlib import suppress
from functools import partial
from itertools import product, takewhile
from types import ModuleType
from typing import Any

from packaging.requirements import Requirement

from opmatrix.loader.catalog import LIBRARIES, LOADABLE, OPERATORS, RELEASES
from opmatrix.matrix import expected, observation
from opmatrix.matrix.cells import Cell, release_of, whole_build
from opmatrix.matrix.distributions import describe, library_fake, top_level_names
from opmatrix.qualify.builds import Signatures, as_built
from opmatrix.report.model import Backend, Result
from opmatrix.text import counted

# What inside.py saw of one set of packages.
Seen = dict[str, Any]

_DRIFT_ADVICE = (
    "Tests that passed on these fakes may fail with this release. "
    "If the real package is as intended, change the fake under fakes/ to match it."
)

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
    return min(fakes, key=lambda fake: [len(lines) for lines in _observation_drift(real, fake)])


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
    alike = f"behaves like the fakes ({', '.join(fake['distributions'])})"
    yield _drift("fakes/observations", *_observation_drift(real, fake), alike, backend)
    for subject, ours in fake["signatures"].items():
        name, theirs = f"fakes/signatures/{subject}", real["signatures"].get(subject)
        if theirs is None:
            yield Result(name, "not run", backend, "the real one does not load here", step="fakes")
            continue
        operator, provider = subject.rstrip("]").split("[")
        breaks = dict(_unlike(as_built(ours, theirs, operator, provider, real["observation"]), theirs, _takes))
        notes = {key: line for key, line in _unlike(ours, theirs, _same) if key not in breaks}
        found = [key for key in ours if key in theirs]
        same = [key for key in found if None not in (ours[key], theirs[key]) and key not in notes]
        summary = f"{counted(len(found), 'name')} found, {counted(len(same), 'signature')} the same"
        yield _drift(name, [*breaks.values()], [*notes.values()], summary, backend)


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


def _drift(name: str, breaks: list[str], notes: list[str], alike: str, backend: Backend) -> Result:
    data = {"notes": notes} if notes else {}
    if not breaks:
        harmless = f", but for {counted(len(notes), 'harmless difference')}: {notes[0]}" if notes else ""
        return Result(name, "passed", backend, alike + harmless, "\n".join(notes), data, step="fakes")
    summary = f"the fake differs from the real package in {counted(len(breaks), 'place')}: {breaks[0]}"
    detail = "\n".join([*breaks, "", _DRIFT_ADVICE])
    return Result(name, "failed", backend, summary, detail, {"drift": breaks, **data}, step="fakes")


def _observation_drift(real: Seen, fake: Seen) -> tuple[list[str], list[str]]:
    """The differences that would break a caller, and the others."""
    modelled = fake["observation"]
    lines = observation.differences(_comparable(real["observation"], modelled), _comparable(modelled, modelled))
    lines = [re.sub(r": (.*) against ", r": real \1 against fake ", line, count=1) for line in lines]
    return [line for line in lines if not _is_harmless(line)], [line for line in lines if _is_harmless(line)]


def _is_harmless(line: str) -> bool:
    """Pins, inner modules, a module's __name__, and a proxy that is tidied up."""
    where, _, values = line.partition(": ")
    section, _, name = where.partition("/")
    if section in ("modules", "installed"):
        # A library under its bare name passes for a standalone one.
        return name not in LIBRARIES
    if where.endswith(("/name", "/import")):
        return not re.search(r"raises |None|\(missing\)", values)
    return section == "metadata" or line.startswith("proxy_left_on: real False")


def _comparable(seen: dict[str, Any], modelled: dict[str, Any]) -> dict[str, Any]:
    """A fake has fewer modules and requirements, and its own version and files."""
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
    for name, member in _public_members(operator):
        if not callable(member) or (own_only and not _is_own(name, operator)):
            continue
        if not inspect.isclass(member):
            found[name] = _parameters(member)
            continue
        for method, function in inspect.getmembers(member, inspect.isroutine):
            if method == "__init__" or not method.startswith("_"):
                found[f"{name}.{method}"] = _parameters(function)
    return found


def _public_members(library: ModuleType) -> Iterator[tuple[str, Any]]:
    """Also those that it loads on first use."""
    for name in dict.fromkeys([*vars(library), *dir(library), *vars(library).get("__all__", ())]):
        if not name.startswith("_"):
            with suppress(Exception):
                yield name, getattr(library, name)


def differences(fake: Signatures, real: Signatures) -> Iterator[str]:
    """A fake may lack functions. Those that it has must exist, and take every call that the fake takes."""
    return (line for _, line in _unlike(fake, real, _takes))


def _unlike(
    fake: Signatures, real: Signatures, agree: Callable[[list[str], list[str]], bool]
) -> Iterator[tuple[str, str]]:
    for name, ours in fake.items():
        theirs = real.get(name)
        if name not in real:
            yield name, f"{name}: the real package has no such name"
        elif ours is not None and theirs is not None and not agree(ours, theirs):
            yield name, f"{name}: real ({', '.join(theirs)}) against fake ({', '.join(ours)})"


def _same(fake: list[str], real: list[str]) -> bool:
    """As far as they can be compared."""
    if _hands_on(fake):
        fake = _by_position(fake)
        real = real[: len(fake)]
    return len(fake) == len(real) and all(a == b or _UNNAMED.fullmatch(b) for a, b in zip(fake, real, strict=True))


def _takes(fake: list[str], real: list[str]) -> bool:
    """Whether every call of the fake is a call of the real one, and means the same."""
    ours, theirs = _by_position(fake), _by_position(real)
    others = [*theirs[len(ours) :], *real[len(theirs) :]]
    by_keyword = {part.partition("=")[0]: part for part in others if not part.startswith("*")}
    any_keyword = any(part.startswith("**") for part in real)
    if len(ours) > len(theirs) and not (_hands_on(real) and any_keyword):
        return False
    pairs = list(zip(ours, theirs, strict=False))
    for part in fake[len(ours) :]:
        name = part.partition("=")[0]
        if name in by_keyword:
            pairs.append((part, by_keyword.pop(name)))
        elif not (part.startswith("*") or any_keyword):
            return False
    needs_more = any("=" not in part for part in by_keyword.values()) and not _hands_on(fake)
    return all(_serves(*pair) for pair in pairs) and not needs_more


def _serves(ours: str, theirs: str) -> bool:
    (name, _, default), (their_name, _, their_default) = ours.partition("="), theirs.partition("=")
    if _UNNAMED.fullmatch(theirs):
        return True
    if name != their_name or (default and not their_default):
        return False
    try:
        # "..." is a default that cannot be read.
        return default in ("", "...") or literal_eval(their_default) in (..., literal_eval(default))
    except (ValueError, SyntaxError):
        return default == their_default


def _by_position(parameters: list[str]) -> list[str]:
    return list(takewhile(lambda part: not part.startswith("*"), parameters))


def _hands_on(parameters: list[str]) -> bool:
    """Whether it has *args, and so leaves the rest to another function."""
    return any(part[0] == "*" and part[1:].isidentifier() for part in parameters)


def _is_own(name: str, library: ModuleType) -> bool:
    if "__all__" in vars(library):
        return name in library.__all__
    return str(getattr(library, name).__module__).partition(".")[0] in top_level_names()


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
