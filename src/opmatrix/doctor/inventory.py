"""What is wrong with the installed files, or would be with some wheels. Nothing is imported or installed."""

from __future__ import annotations

import platform
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import replace
from pathlib import Path

from packaging.specifiers import InvalidSpecifier, SpecifierSet
from packaging.tags import sys_tags
from packaging.utils import canonicalize_name, parse_wheel_filename

from opmatrix.doctor.layout import TOP_LEVEL, Layout, copies_on_path, leftover_folders
from opmatrix.doctor.packages import (
    OPERATOR_PACKAGES,
    OURS,
    PADDLE_BUILDS,
    Clash,
    Package,
    Pin,
    active_pins,
    clashes,
    read_wheel,
)
from opmatrix.doctor.python_errors import ops_not_installed
from opmatrix.doctor.situation import Diagnosis, Situation
from opmatrix.errors import UsageError
from opmatrix.loader.catalog import LIBRARIES, NEWEST, PACKAGE, RELEASES, holders
from opmatrix.loader.presence import is_installed
from opmatrix.report.model import Result
from opmatrix.text import counted


def inspect(situation: Situation, every_copy: list[Package]) -> list[Result]:
    findings = [*_paddle_builds(situation), *_copies(situation, every_copy), *_damage(situation, every_copy)]
    findings += _lost_libraries(situation)
    return [_layout(situation), *(replace(each, role="finding") for each in findings), *_requirements(situation)]


def clash_result(clash: Clash, situation: Situation, today: Situation | None = None) -> Result:
    """`today` is what is installed, where `situation` has wheels in it that are not."""
    if clash.solvable:
        kept = today and today.meeting(clash.wanted)
        step = f"Keep {kept}, and do not install this wheel." if kept else situation.install(clash.wanted)
        diagnosis = Diagnosis(clash.kind, f"Another version of {clash.name} meets every pin.", step)
    else:
        owners = " and ".join(dict.fromkeys(pin.owner.name for pin in clash.opponents))
        step = f"Choose releases of {owners} whose pins overlap, or give them separate environments."
        diagnosis = Diagnosis(
            "pin-clash", f"Whichever {clash.name} is installed, one of its users gets the wrong one.", step
        )
    pins = [str(pin) for pin in clash.pins]
    evidence = "\n".join([*pins, f"{clash.present} is there" if clash.present else f"{clash.name} is not installed"])
    backend = situation.backend(*(pin.owner.name for pin in clash.pins))
    result = diagnosis.as_result(f"requirements/{clash.name}", backend, clash.summary, evidence, pins=pins)
    return replace(result, role="finding")


def _layout(situation: Situation) -> Result:
    layout, backend = situation.layout, situation.backend(*OPERATOR_PACKAGES)
    wheel = next((name for name in holders("new") if name in situation.packages), None)
    if layout.has_paddlefleet and not layout.roots and not wheel:
        cause = f"{PACKAGE} is installed, but neither {RELEASES['old'].root} nor {NEWEST.root} is"
        return ops_not_installed(situation).as_result("layout", backend, cause)
    if wheel and "new" not in layout.roots:
        package = next(release.package for release in RELEASES.values() if release.distribution == wheel)
        return _files_gone(wheel, package, situation, "layout")
    notes = [
        f"{folder} has no __init__.py, and imports as an empty package. If an uninstall left it, delete it."
        for folder in leftover_folders()
    ]
    shared = [library for library in LIBRARIES if len(layout.holders(library)) > 1]
    if shared:
        notes.append(
            f"There is more than one copy of {', '.join(shared)}. A process that imports two runs the second's Python "
            "over the first's native code. Keep one where you can."
        )
    if not layout.roots:
        notes.append(f"To get the operators: {situation.install_operators()}")
    releases = {api: [release.name for release in layout.releases(api)] for api in layout.roots}
    for api, names in releases.items():
        notes += [f"{layout.roots[api]} is laid out as the release {' or '.join(names)}."] if names else []
    data = {"roots": layout.roots, "releases": releases, "notes": notes}
    return Result("layout", "passed", backend, str(layout), data=data)


def _files_gone(package: str, module: str, situation: Situation, name: str) -> Result:
    """As when one of two packages that share a folder is uninstalled."""
    step = situation.install(package)
    diagnosis = Diagnosis("incomplete-install", "Its metadata is there and its files are not.", step)
    return diagnosis.as_result(name, situation.backend(package), f"{package} is installed, but {module} is not there")


def _lost_libraries(situation: Situation) -> Iterator[Result]:
    """The loader takes these for absent, so no import fails."""
    for library in LIBRARIES:
        package = canonicalize_name(library)
        if package in situation.packages and not is_installed(library):
            listed = (entry for entry in situation.files.entries[package] if entry.name == f"{library}/__init__.py")
            if any(not Path(entry.path).exists() for entry in listed):
                yield _files_gone(package, library, situation, f"files/{package}")


def _paddle_builds(situation: Situation) -> Iterator[Result]:
    # A fake holds no files of Paddle's.
    builds = [build for name in PADDLE_BUILDS if (build := situation.packages.get(name)) and not build.fake]
    if len(builds) == 1 and not is_installed("paddle"):
        yield _files_gone(builds[0].name, "paddle", situation, "paddle/builds")
    if len(builds) > 1:
        names = [build.name for build in builds]
        yield Diagnosis(
            "two-paddles",
            "Both install the package paddle, so one overwrites or hides the other.",
            f"pip uninstall {' '.join(names)}, then: {situation.install(names[-1])}",
        ).as_result("paddle/builds", "real", " and ".join(map(str, builds)) + " are installed together")


def _copies(situation: Situation, every_copy: list[Package]) -> Iterator[Result]:
    for name in TOP_LEVEL:
        paths = list(map(str, copies_on_path(name)))
        if len(paths) > 1:
            yield Diagnosis(
                "two-copies",
                "Python imports the first on sys.path, whichever was installed last.",
                "Remove the one that you do not want, or take its folder off PYTHONPATH.",
            ).as_result(f"copies/{name}", "real", f"{paths[0]} hides {', '.join(paths[1:])}")
    for name in OURS:
        copies = [package for package in every_copy if package.name == name]
        together = [package for package in copies if package.folder == copies[0].folder]
        if len(together) > 1:
            cause = f"{' and '.join(sorted(map(str, together)))} are both installed in {together[0].folder}"
            yield Diagnosis(
                "two-copies",
                "One was installed over the other, so the files may be a mix of both.",
                f"Run `pip uninstall {name}` until none is left, then install one.",
            ).as_result(f"installs/{name}", situation.backend(name), cause)


def _damage(situation: Situation, every_copy: list[Package]) -> Iterator[Result]:
    damage: dict[str, list[str]] = defaultdict(list)
    for package in every_copy:
        for problem in package.damage:
            damage[package.name].append(f"in {package.folder}, {problem}")
    for name, problems in sorted(damage.items()):
        if name in OURS:
            step = "Delete that folder, and install the package again from its wheel."
            diagnosis = Diagnosis("damaged-metadata", "An install was cut short, or its files were edited.", step)
            yield diagnosis.as_result(f"metadata/{name}", situation.backend(name), "; ".join(problems))
        else:
            yield Result(f"metadata/{name}", "not run", "real", f"its pins may be missed: {'; '.join(problems)}")


def _requirements(situation: Situation) -> list[Result]:
    packages = situation.packages
    found = [clash_result(clash, situation) for clash in clashes(packages)]
    # Only the imports show whether this matters. Fakes declare the real requirements, and need none of them.
    notes = [
        f"{pin}, which is not installed."
        for name, pins in active_pins(packages).items()
        for pin in pins
        if name not in packages and pin.owner.name in OURS and not pin.owner.fake
    ]
    summary = f"no clash among {counted(len(packages), 'distribution')}"
    return found or [Result("requirements", "passed", "real", summary, data={"notes": notes})]


def inspect_wheels(paths: Sequence[Path], situation: Situation) -> list[Result]:
    """Each wheel takes the place of an installed package of its name. Clashes that involve no wheel are left out."""
    contents = [read_wheel(path) for path in dict.fromkeys(paths)]
    wheels = {wheel.name: wheel for wheel, _ in contents}
    if len(wheels) < len(contents):
        raise UsageError(
            "Two of the wheels are the same package, and cannot be installed together. Ask about each alone."
        )
    after = replace(situation, packages={**situation.packages, **wheels})
    found = [
        clash
        for clash in clashes(after.packages)
        if clash.name in wheels or any(pin.owner.name in wheels for pin in (*clash.unmet, *_opponents(clash)))
    ]
    # An installer moves a dependency by itself, where some version meets every pin.
    moved = [clash for clash in found if clash.solvable and clash.name not in wheels]
    notes = [f"Installing replaces {clash.present} with {clash.wanted}." for clash in moved]
    failures = [clash_result(clash, after, situation) for clash in found if clash not in moved]
    no_clash = Result(
        "requirements", "passed", after.backend(*wheels), "no clash with what is installed", data={"notes": notes}
    )
    return [*(_fit(wheel, files, after) for wheel, files in contents), *(failures or [no_clash])]


def _opponents(clash: Clash) -> list[Pin]:
    return [] if clash.solvable else clash.opponents


def _fit(wheel: Package, files: list[str], after: Situation) -> Result:
    name, backend = f"wheel/{wheel.name}", after.backend(wheel.name)
    if wheel.damage:
        diagnosis = Diagnosis("damaged-metadata", "Installers may refuse this wheel.", "Fetch or build it again.")
        return diagnosis.as_result(name, backend, "; ".join(wheel.damage))
    if misfit := _misfit(wheel):
        step = f"Get the wheel for Python {platform.python_version()} on {platform.machine()}."
        return Diagnosis("wrong-platform", "An installer will refuse it here.", step).as_result(name, backend, misfit)
    others = [str(after.packages[build]) for build in PADDLE_BUILDS if build != wheel.name and build in after.packages]
    if wheel.name in PADDLE_BUILDS and others:
        diagnosis = Diagnosis("two-paddles", "Both install the package paddle.", "Uninstall the other build first.")
        return diagnosis.as_result(name, backend, f"{wheel} would be installed over {others[0]}")
    holds = f" holds: {Layout.of_files(files)}" if wheel.name in OPERATOR_PACKAGES else " fits this Python"
    return Result(name, "passed", backend, f"{wheel}{holds}")


def _misfit(wheel: Package) -> str:
    tags = parse_wheel_filename(wheel.folder.name)[3]
    if tags.isdisjoint(sys_tags()):
        return f"{wheel} is built for {', '.join(sorted(map(str, tags)))}"
    try:
        fits = SpecifierSet(wheel.requires_python).contains(platform.python_version().rstrip("+"), prereleases=True)
    except InvalidSpecifier:
        fits = True  # as installers take it
    return "" if fits else f"{wheel} requires Python {wheel.requires_python}"
