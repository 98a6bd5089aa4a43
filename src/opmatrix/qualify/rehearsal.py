"""What a rehearsal has in place of Paddle's index, the default index and GPU Paddle. All of it is local and fake."""

from __future__ import annotations

import shutil
import sys
from collections.abc import Iterable
from pathlib import Path

from hatchling.builders.wheel import WheelBuilder
from packaging.utils import canonicalize_name

from opmatrix.doctor.packages import OPERATOR_PACKAGES, Pin, by_name, installed, read_wheel, versions_meeting
from opmatrix.matrix.cells import REAL_CELLS, RUNTIME, release_of, whole_build
from opmatrix.matrix.distributions import describe
from opmatrix.matrix.install.environments import Environment, build_wheels, ensure_base
from opmatrix.matrix.marks import VERSION_MARK

_STAND_IN_PADDLE = "3.3.1"


def make_index(folder: Path) -> Path:
    """Fake wheels of every real package. As in real ones, each API carries flash_mask."""
    shutil.rmtree(folder, ignore_errors=True)
    names = {name for cell in REAL_CELLS.values() for name in cell.distributions} - {RUNTIME}
    build_wheels([whole_build(release) if (release := release_of(name)) else name for name in sorted(names)], folder)
    # Empty: CPU Paddle is shared from another environment. Through it every cell gets the fakes' runtime.
    _empty_wheel(folder, "paddlepaddle-gpu", _STAND_IN_PADDLE, [describe(RUNTIME).name])
    return folder


def make_default_index(folder: Path, wheels: Iterable[Path], base: Environment) -> Path:
    """The fakes' runtime, and an empty wheel for each requirement that the fakes declare and do not need."""
    shutil.rmtree(folder, ignore_errors=True)
    build_wheels([RUNTIME], folder)
    shared = by_name(installed([str(base.site_packages)]))
    versions = set()
    for wheel, _ in map(read_wheel, wheels):
        for requirement in wheel.requires:
            name, pin = canonicalize_name(requirement.name), Pin(wheel, requirement)
            # A stand-in's metadata hides that of a shared package, so it takes that version where it can.
            present = shared[name].version if name in shared else None
            fitting = [present] if present and pin.admits(present) else versions_meeting([pin])
            versions |= {(name, version.public) for version in fitting[:1] if name != describe(RUNTIME).name}
    for name, version in sorted(versions):
        _empty_wheel(folder, name, version)
    return folder


def shared_paddle(folder: Path) -> Environment:
    """The running environment, if it has all that a cell needs and nothing that a cell must lack."""
    present = {package.name for package in installed()}
    if {"paddlepaddle", "pytest"} <= present and present.isdisjoint(OPERATOR_PACKAGES):
        return Environment(Path(sys.prefix))
    return ensure_base(folder)


def _empty_wheel(folder: Path, name: str, version: str, requires: Iterable[str] = ()) -> None:
    project = {"name": name, "version": version + VERSION_MARK, "dependencies": list(requires)}
    config = {"project": project, "tool": {"hatch": {"build": {"targets": {"wheel": {"bypass-selection": True}}}}}}
    list(WheelBuilder(str(folder), config=config).build(directory=str(folder), versions=["standard"]))
