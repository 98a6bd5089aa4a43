"""Follows a recipe, and stops at the first sign that the cell cannot be what it should."""

from __future__ import annotations

import re
from collections.abc import Callable, Iterable
from pathlib import Path

from opmatrix.doctor.indexes import GUARDED, is_guarded
from opmatrix.doctor.layout import ROOTS, Layout
from opmatrix.doctor.packages import OURS, PADDLE_BUILDS, Package, active_pins, by_name, clashes, installed, read_wheel
from opmatrix.loader.catalog import OPERATORS
from opmatrix.matrix.cells import Cell
from opmatrix.matrix.install.environments import Environment, InstallFailed, create
from opmatrix.qualify import versions
from opmatrix.qualify.installer import NotBuilt, run, would_install
from opmatrix.qualify.recipe import PADDLE, Command, Recipe, parts_of
from opmatrix.text import counted

_NO_SOLUTION = ("pin-clash", "no set of versions meets the packages' requirements")


def build(recipe: Recipe, *, fakes: bool, note: Callable[[str], object] = lambda text: None) -> dict[str, Package]:
    """Make the cell anew. `fakes` says which kind of wheel it must hold. `note` hears of an unexpected choice."""
    packages = _first_set_that_fits(recipe, fakes, note)
    pins = active_pins(packages)
    _write(recipe.other_requirements, _lines(packages, [name for name in pins if not is_guarded(name)]))
    # The default index's packages may require guarded names that are new to us.
    excluded: set[str] = set()
    found = {*GUARDED, *filter(is_guarded, pins)}
    while not found <= excluded:
        excluded |= found
        _write(recipe.excluded, (f"{name}<0" for name in sorted(excluded)))
        found = set(filter(is_guarded, would_install(recipe.others(), *_NO_SOLUTION)))
    run(recipe.others(), *_NO_SOLUTION)
    _require_layout(recipe.cell, layout_of(recipe.environment))
    return _inspect(recipe, fakes)


def _first_set_that_fits(recipe: Recipe, fakes: bool, note: Callable[[str], object]) -> dict[str, Package]:
    _empty(recipe.environment)
    misfits: list[tuple[str, NotBuilt]] = []
    for candidate in versions.candidates(recipe):
        try:
            packages = _real_packages(candidate, fakes)
        except NotBuilt as obstacle:
            # The two APIs are never of one release, so an older one would only clash too.
            if not obstacle.impossible or (obstacle.kind == "pin-clash" and recipe.cell.old and recipe.cell.new):
                raise
            misfits.append((" and ".join(candidate.wanted[part].argument for part in parts_of(recipe.cell)), obstacle))
            _empty(recipe.environment)
            continue
        if misfits:
            names, why = misfits[0]
            note(f"skipped {counted(len(misfits), 'set')} of versions, the first being {names}: {why.summary}")
        if "fleet" in parts_of(recipe.cell):
            fleet, ops = (packages[recipe.wanted[part].name] for part in ("fleet", "ops"))
            if fleet.version and ops.version and fleet.version.release != ops.version.release:
                note(f"{fleet} and {ops} are not from the same release")
        return packages
    raise misfits[0][1] if misfits else NotBuilt("cannot-exist", recipe.nothing_fits)


def _empty(environment: Environment) -> None:
    try:
        create(environment.folder)
    except InstallFailed as error:
        raise NotBuilt("install-failed", "uv could not make the environment", str(error)) from None


def _real_packages(recipe: Recipe, fakes: bool) -> dict[str, Package]:
    packages: dict[str, Package] = {}
    # One at a time, so that a paddlefleet that has no Paddle costs no download of ops.
    for part in parts_of(recipe.cell):
        packages = _from_source(recipe.from_source(recipe.wanted[part].argument), recipe, fakes)
        _write(recipe.source_requirements, _guarded_requirements(packages, recipe))
        would_install(recipe.paddle(), "cannot-exist", recipe.nothing_fits)
    # Paddle may ask for more of Paddle's own packages, such as its build of NVSHMEM.
    asked: list[str] | None = None
    while (guarded := _guarded_requirements(packages, recipe)) != asked:
        asked = guarded
        _write(recipe.source_requirements, guarded)
        packages = _from_source(recipe.paddle(), recipe, fakes)
    return packages


def layout_of(environment: Environment) -> Layout:
    site = environment.site_packages
    patterns = [
        "*/__init__.py",
        *(f"{root.replace('.', '/')}/{below}__init__.py" for root in ROOTS for below in ("", "*/")),
    ]
    return Layout.of_files([file.relative_to(site).as_posix() for pattern in patterns for file in site.glob(pattern)])


def _from_source(command: Command, recipe: Recipe, fakes: bool) -> dict[str, Package]:
    run(command, "cannot-exist", recipe.nothing_fits)
    packages, paddle = _inspect(recipe, fakes), recipe.wanted[PADDLE]
    to_come = {paddle.name: read_wheel(Path(paddle.argument))[0]} if paddle.is_file else {}
    if found := clashes({**to_come, **packages}):
        raise NotBuilt("pin-clash", "; ".join(clash.summary for clash in found))
    return packages


def _inspect(recipe: Recipe, fakes: bool) -> dict[str, Package]:
    packages = by_name(installed([str(recipe.environment.site_packages)]))
    wrong = [str(package) for package in packages.values() if package.name in OURS and package.fake != fakes]
    if wrong:
        rule = "--rehearse refuses real packages" if fakes else "a real run refuses opmatrix's fakes"
        raise NotBuilt("refused", f"{rule}: {', '.join(wrong)}")
    return packages


def _comes_from_source(name: str) -> bool:
    # Another build of Paddle would be installed over the GPU one.
    return is_guarded(name) and (name == "paddlepaddle-gpu" or name not in PADDLE_BUILDS)


def _guarded_requirements(packages: dict[str, Package], recipe: Recipe) -> list[str]:
    paddle = recipe.wanted[PADDLE]
    # A wheel file is what it is; a pin that excludes it shows as a clash.
    names = [
        name
        for name in active_pins(packages)
        if _comes_from_source(name) and not (paddle.is_file and name == paddle.name)
    ]
    return _lines(packages, names)


def _lines(packages: dict[str, Package], names: list[str]) -> list[str]:
    """Without markers: those have been evaluated, and one on an extra would be false outside its package."""
    pins = active_pins(packages)
    return sorted({re.split(r"\s*; (?=[\w(\"])", str(pin.requirement))[0] for name in names for pin in pins[name]})


def _write(path: Path, lines: Iterable[str]) -> None:
    path.write_text("".join(f"{line}\n" for line in lines), "utf-8", "surrogateescape")


def _require_layout(cell: Cell, layout: Layout) -> None:
    """A version number does not tell old from new, so the files must."""
    expected = ["old"] * cell.old + ["new"] * cell.new
    has_attention = bool(OPERATORS["flashmask_attention"].libraries.keys() & layout.standalone)
    if list(layout.roots) != expected or has_attention != cell.flash_mask:
        raise NotBuilt(
            "wrong-layout",
            f"these wheels have the wrong layout for this cell: {layout}. Choose others with --pin.",
        )
