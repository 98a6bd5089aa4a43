"""Distributions, installed or in a wheel, and the pins that cannot all hold. Their metadata is not trusted."""

from __future__ import annotations

import contextlib
import importlib.metadata
import re
import zipfile
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, field, replace
from pathlib import Path

from packaging.requirements import InvalidRequirement, Requirement
from packaging.utils import InvalidWheelFilename, canonicalize_name, parse_wheel_filename
from packaging.version import InvalidVersion, Version

from opmatrix.errors import UsageError, headline
from opmatrix.loader.catalog import DISTRIBUTIONS, LIBRARIES
from opmatrix.matrix.marks import is_fake_distribution

PADDLE_BUILDS = ("paddlepaddle", "paddlepaddle-gpu", "paddlepaddle-xpu")
OPERATOR_PACKAGES = tuple(map(canonicalize_name, (*DISTRIBUTIONS, *LIBRARIES)))
# The packages whose health is the doctor's business. Others matter only through what they pin.
OURS = (*PADDLE_BUILDS, *OPERATOR_PACKAGES)


@dataclass(frozen=True)
class Package:
    """`name` is normalised. `folder` holds the folder `metadata`; for a wheel it is the file."""

    name: str
    version: Version | None
    folder: Path
    requires: list[Requirement] = field(default_factory=list)
    requires_python: str = ""
    fake: bool = False
    damage: list[str] = field(default_factory=list)
    metadata: Path | None = None

    def __str__(self) -> str:
        return f"{self.name} {self.version or '(no version)'}"


def installed(folders: list[str] | None = None) -> list[Package]:
    """Every distribution in import order, second copies too. `folders` stands in for sys.path."""
    found = importlib.metadata.distributions() if folders is None else importlib.metadata.distributions(path=folders)
    packages: dict[object, Package] = {}
    for distribution in found:
        # importlib has no public way to name a distribution whose metadata is gone.
        metadata_folder = Path(str(getattr(distribution, "_path", "")))
        package = _read(distribution, metadata_folder.name, Path(str(distribution.locate_file(""))).resolve())
        # A folder can be on sys.path twice, or under two names, as lib and lib64 are.
        packages.setdefault(
            (package.folder, package.name, metadata_folder.name), replace(package, metadata=metadata_folder)
        )
    return list(packages.values())


def by_name(packages: list[Package]) -> dict[str, Package]:
    """The first copy of each, which is the one that Python imports."""
    return {package.name: package for package in reversed(packages)}


def read_wheel(path: Path) -> tuple[Package, list[str]]:
    """A wheel's metadata and the names of its files."""
    try:
        with zipfile.ZipFile(path) as archive:
            files = archive.namelist()
            folders = [name.partition("/")[0] for name in files if re.fullmatch(r"[^/]+\.dist-info/METADATA", name)]
            if len(folders) != 1:
                raise UsageError(f"{path} is not a wheel: it holds {len(folders)} .dist-info/METADATA files, not one.")
            parse_wheel_filename(path.name)
            distribution = importlib.metadata.PathDistribution(zipfile.Path(archive, f"{folders[0]}/"))
            return _read(distribution, folders[0], path), files
    except OSError as error:
        raise UsageError(f"Cannot read {path}: {error.strerror}. Give the path of a .whl file.") from None
    except zipfile.BadZipFile:
        raise UsageError(f"{path} is not a wheel, or its download was cut short. Fetch it again.") from None
    except InvalidWheelFilename:
        raise UsageError(f"Installers refuse the file name {path.name}. Give the wheel its original name.") from None


def _read(distribution: importlib.metadata.Distribution, folder_name: str, folder: Path) -> Package:
    name_on_disk = canonicalize_name(re.split(r"-|\.(?:dist|egg)-info", folder_name)[0])
    try:
        metadata = distribution.metadata
        name, version, python = ((metadata.get_all(key) or [""])[0] for key in ("Name", "Version", "Requires-Python"))
        if not name:
            return Package(name_on_disk, None, folder, damage=[f"{folder_name} has no metadata that names it"])
        lines, fake = distribution.requires or [], is_fake_distribution(distribution)
    except Exception as error:
        # What damage raises depends on the version of Python.
        return Package(name_on_disk, None, folder, damage=[f"{folder_name} is unreadable ({headline(error)})"])
    damage, requires, parsed_version = [], [], None
    try:
        parsed_version = Version(version)
    except InvalidVersion:
        damage.append(f"{folder_name} has the invalid version {version!r}")
    for line in lines:
        try:
            requires.append(Requirement(line))
        except InvalidRequirement:
            damage.append(f"{folder_name} has the invalid requirement {line!r}")
    return Package(canonicalize_name(name), parsed_version, folder, requires, python, fake, damage)


@dataclass(frozen=True)
class Pin:
    owner: Package
    requirement: Requirement

    def admits(self, version: Version) -> bool:
        return self.requirement.specifier.contains(version, prereleases=True)

    def __str__(self) -> str:
        return f"{self.owner} requires {self.requirement.name}{self.requirement.specifier}"


@dataclass(frozen=True)
class Clash:
    """The pins on one dependency, which exclude each other or exclude the version that is `present`."""

    name: str
    pins: list[Pin]
    present: Package | None
    solvable: bool

    @property
    def summary(self) -> str:
        if self.solvable:
            return f"{self.present} is {self._fault()}: " + "; ".join(map(str, self.unmet))
        return "no version meets every pin: " + "; ".join(map(str, self.opponents))

    @property
    def unmet(self) -> list[Pin]:
        version = self.present and self.present.version
        return [pin for pin in self.pins if version and not pin.admits(version)]

    @property
    def opponents(self) -> list[Pin]:
        """The pins that exclude another one outright; all of them, where it takes three to clash."""
        return [pin for pin in self.pins if any(not versions_meeting([pin, other]) for other in self.pins)] or self.pins

    @property
    def wanted(self) -> str:
        """One requirement that meets every pin."""
        return self.name + ",".join(sorted({str(clause) for pin in self.pins for clause in pin.requirement.specifier}))

    @property
    def kind(self) -> str:
        return {"too old": "dependency-too-old", "too new": "dependency-too-new"}.get(
            self._fault(), "dependency-version"
        )

    def _fault(self) -> str:
        """What is wrong with the version that is present, where another would do."""
        assert self.present is not None and self.present.version is not None
        newer = {version > self.present.version for version in versions_meeting(self.pins)}
        return "excluded" if len(newer) == 2 else "too old" if True in newer else "too new"


def active_pins(packages: Mapping[str, Package]) -> dict[str, list[Pin]]:
    """The requirements that apply on this interpreter, by dependency, with those of extras that another asks for."""
    pins: dict[str, list[Pin]] = defaultdict(list)
    waiting = [(name, "") for name in sorted(packages)]
    seen = set(waiting)
    for owner, extra in waiting:
        for requirement in packages[owner].requires:
            pin, name = Pin(packages[owner], requirement), canonicalize_name(requirement.name)
            if not _applies(requirement, extra) or pin in pins[name]:
                continue
            pins[name].append(pin)
            asked = {(name, wanted) for wanted in requirement.extras if name in packages} - seen
            seen |= asked
            waiting.extend(sorted(asked))
    return dict(pins)


def with_requirements(names: Iterable[str], packages: Mapping[str, Package]) -> list[str]:
    """Those of these distributions that are installed, then all that they require, the nearest first."""
    pins = active_pins(packages)
    found = sorted(packages.keys() & names)
    for owner in found:
        required = (name for name in pins if any(pin.owner.name == owner for pin in pins[name]))
        found += [name for name in required if name in packages and name not in found]
    return found


def clashes(packages: Mapping[str, Package]) -> list[Clash]:
    """A dependency need not be installed for the pins on it to clash."""
    found = []
    for name, pins in sorted(active_pins(packages).items()):
        limits = [pin for pin in pins if pin.requirement.specifier]
        clash = Clash(name, limits, packages.get(name), solvable=True)
        if clash.present and clash.present.version and not clash.unmet:
            continue
        if limits and not versions_meeting(limits):
            found.append(Clash(name, limits, clash.present, solvable=False))
        elif clash.unmet:
            found.append(clash)
    return found


def _applies(requirement: Requirement, extra: str) -> bool:
    try:
        return requirement.marker is None or requirement.marker.evaluate({"extra": extra})
    except (ValueError, KeyError):
        # A marker that cannot be evaluated here, such as a version comparison with a kernel's release name.
        return False


def versions_meeting(pins: list[Pin]) -> list[Version]:
    """A range of versions ends only at a version that a pin names, so those and their neighbours are enough to try."""
    named = [clause.version.removesuffix(".*") for pin in pins for clause in pin.requirement.specifier]
    return [version for version in _neighbours(named) if all(pin.admits(version) for pin in pins)]


def _neighbours(named: Iterable[str]) -> Iterator[Version]:
    yield Version("0")
    for text in named:
        with contextlib.suppress(InvalidVersion):
            version = Version(text)
            yield version
            yield Version(f"{version.base_version}.0.0.0.1")
            # The next release at each level, where a wildcard or a "~=" ends; the next pre-, post- or dev release.
            for level, number in enumerate(version.release):
                yield Version(f"{version.epoch}!" + ".".join(map(str, [*version.release[:level], number + 1])))
            stem = version.public.rstrip("0123456789")
            yield Version(f"{stem}{int(version.public[len(stem) :]) + 1}")
