"""Follows a recipe, and stops at the first sign that the cell cannot be what it should."""

from __future__ import annotations

import re
from collections.abc import Iterable
from pathlib import Path

from opmatrix.child import process
from opmatrix.doctor.indexes import is_guarded
from opmatrix.doctor.layout import ROOTS, Layout
from opmatrix.doctor.packages import OURS, PADDLE_BUILDS, Package, active_pins, by_name, clashes, installed
from opmatrix.loader.catalog import OPERATORS
from opmatrix.matrix.cells import Cell
from opmatrix.matrix.install.environments import Environment, InstallFailed, create
from opmatrix.qualify.recipe import PADDLE, Command, Recipe, shown

# Paddle and its CUDA libraries are several gigabytes.
_INSTALL_SECONDS = 3 * 3600
# uv also finds no solution where an index turns it away, which says nothing about the packages.
_TURNED_AWAY = re.compile(r"\b40[13]\b|authentication|offline|network was disabled", re.IGNORECASE)


class NotBuilt(Exception):
    """`impossible` tells a cell that the available packages cannot make from one whose install went wrong."""

    def __init__(self, kind: str, summary: str, detail: str = "") -> None:
        super().__init__(summary)
        self.kind = kind
        self.summary = summary
        self.detail = detail
        self.impossible = kind in ("cannot-exist", "pin-clash")


def build(recipe: Recipe, *, fakes: bool) -> dict[str, Package]:
    """Make the cell anew, so that nothing stale is left. `fakes` says which kind of wheel it must hold."""
    try:
        create(recipe.environment.folder)
    except InstallFailed as error:
        raise NotBuilt("install-failed", "uv could not make the environment", str(error)) from None
    packages: dict[str, Package] = {}
    if command := recipe.operators():
        packages = _from_source(command, recipe, fakes)
    # Paddle may ask for more of Paddle's own packages, such as its build of NVSHMEM.
    asked: list[str] | None = None
    while (guarded := _guarded_requirements(packages, recipe)) != asked:
        asked = guarded
        _write(recipe.source_requirements, guarded)
        packages = _from_source(recipe.paddle(), recipe, fakes)

    pins = active_pins(packages)
    _write(recipe.other_requirements, _lines(packages, [name for name in pins if not is_guarded(name)]))
    _write(recipe.excluded, sorted({*OURS, *filter(is_guarded, [*packages, *pins])}))
    _run(recipe.others(), "pin-clash", "no set of versions meets the packages' requirements")
    _require_layout(recipe.cell, layout_of(recipe.environment))
    return _inspect(recipe, fakes)


def layout_of(environment: Environment) -> Layout:
    site = environment.site_packages
    patterns = [
        "*/__init__.py",
        *(f"{root.replace('.', '/')}/{below}__init__.py" for root in ROOTS for below in ("", "*/")),
    ]
    return Layout.of_files([file.relative_to(site).as_posix() for pattern in patterns for file in site.glob(pattern)])


def _from_source(command: Command, recipe: Recipe, fakes: bool) -> dict[str, Package]:
    _run(command, "cannot-exist", f"{recipe.source} has no wheel that fits; give one with --wheel, or another --index")
    packages = _inspect(recipe, fakes)
    if found := clashes(packages):
        raise NotBuilt("pin-clash", "; ".join(clash.summary for clash in found))
    return packages


def _inspect(recipe: Recipe, fakes: bool) -> dict[str, Package]:
    packages = by_name(installed([str(recipe.environment.site_packages)]))
    wrong = [str(package) for package in packages.values() if package.name in OURS and package.fake != fakes]
    if wrong:
        rule = "a rehearsal refuses real packages" if fakes else "a real run refuses opmatrix's fakes"
        raise NotBuilt("refused", f"{rule}: {', '.join(wrong)}")
    return packages


def _comes_from_source(name: str) -> bool:
    # Another build of Paddle would be installed over the GPU one.
    return is_guarded(name) and (name == "paddlepaddle-gpu" or name not in PADDLE_BUILDS)


def _guarded_requirements(packages: dict[str, Package], recipe: Recipe) -> list[str]:
    paddle = recipe.wanted[PADDLE]
    # A wheel file is what it is; a pin that excludes it shows as a clash once it is in.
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
    path.write_text("".join(f"{line}\n" for line in lines))


def _run(command: Command, unsolvable_kind: str, unsolvable_summary: str) -> None:
    finished = process.start(command, timeout=_INSTALL_SECONDS).wait()
    if finished.ok:
        return
    detail = f"{shown(command)}\n{finished.output.strip()}"
    # uv wraps its lines, and draws a tree beside them.
    words = " ".join(re.sub(r"[^\x20-\x7e]", " ", finished.output).split())
    if "No solution found" in words and not _TURNED_AWAY.search(words):
        reason = re.search(r"Because (.*?)(?: and you require|, we can conclude|$)", words)
        raise NotBuilt(unsolvable_kind, unsolvable_summary + (f" ({reason[1]})" if reason else ""), detail)
    raise NotBuilt("install-failed", f"the installer {finished.ending}", detail)


def _require_layout(cell: Cell, layout: Layout) -> None:
    """A version number does not tell old from new, so the files must."""
    expected = ["old"] * cell.old + ["new"] * cell.new
    has_attention = bool(OPERATORS["flashmask_attention"].libraries.keys() & layout.standalone)
    if list(layout.roots) != expected or has_attention != cell.flash_mask:
        raise NotBuilt("wrong-layout", f"these wheels do not make this cell, but: {layout}. Choose others with --pin.")
