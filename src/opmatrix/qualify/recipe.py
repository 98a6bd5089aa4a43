"""Which real packages a cell wants, and the commands that fill it. A dry run prints these commands.

No installer option says "these names from here only, the rest from anywhere", and with two indexes a name that the
first lacks is taken from the second. So the real packages are installed without dependencies, with the chosen source
as the only one; their other requirements follow from the default index, with the real names excluded.
"""

from __future__ import annotations

import os
import shlex
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from urllib.parse import urlsplit

from packaging.requirements import InvalidRequirement, Requirement
from packaging.utils import canonicalize_name
from uv import find_uv_bin

from opmatrix.doctor.layout import Layout
from opmatrix.doctor.packages import read_wheel
from opmatrix.errors import UsageError, choose
from opmatrix.loader.catalog import OPERATORS, holders
from opmatrix.masking import redact
from opmatrix.matrix.cells import Cell
from opmatrix.matrix.distributions import read_toml
from opmatrix.matrix.install.environments import Environment
from opmatrix.report.model import Result

PADDLE = "paddle"
# The parts that hold operators, and the loader's names for them.
_PROVIDERS = {"old": "old", "ops": "new", "flash_mask": "standalone"}

# Under which a wheel may fill a part.
_OTHER_NAMES = {"old": holders("old"), "ops": holders("new"), "flash_mask": OPERATORS["flashmask_attention"].libraries}

Command = list[str]

# Each of these would add a second source, or swap a package for another. --no-config covers only files.
_OTHER_SOURCES = (
    "UV_INDEX",
    "UV_DEFAULT_INDEX",
    "UV_INDEX_URL",
    "UV_EXTRA_INDEX_URL",
    "UV_FIND_LINKS",
    "UV_CONFIG_FILE",
    "UV_OVERRIDE",
    "UV_CONSTRAINT",
)


@dataclass(frozen=True)
class Wanted:
    """`argument` is what the installer is given: a requirement, or a wheel's path. `chosen` means by the user."""

    name: str
    argument: str
    chosen: bool = False

    @property
    def is_file(self) -> bool:
        return self.argument.endswith(".whl")


def parts_of(cell: Cell) -> list[str]:
    """Besides Paddle, which every cell holds. The names are the keys of [tool.opmatrix-gpu]."""
    if cell.old or cell.new:
        return ["old" if cell.old else "fleet", *["ops"] * cell.new]
    return ["flash_mask"] * cell.flash_mask


def unchecked(wanted: dict[str, Wanted], results: Sequence[Result]) -> list[Wanted]:
    """The user's choices of which no kernel was checked. Paddle's own attention does not qualify a wheel."""
    ran = {result.provider for result in results if result.step == "checks" and result.status != "not run"}
    return [wanted[part] for part, provider in _PROVIDERS.items() if wanted[part].chosen and provider not in ran]


def wanted_packages(checkout: Path, pins: Sequence[str], wheels: Sequence[Path], *, fakes: bool) -> dict[str, Wanted]:
    """By part: what pyproject.toml declares, unless a pin or a wheel takes its place."""
    declared = read_toml(checkout / "pyproject.toml")["tool"]["opmatrix-gpu"]
    wanted = {part: Wanted(canonicalize_name(Requirement(text).name), text) for part, text in declared.items()}
    for part, choice in [
        *(_pinned(pin, wanted) for pin in pins),
        *(_from_file(path, wanted, fakes) for path in wheels),
    ]:
        if wanted[part].chosen:
            raise UsageError(f"Both {wanted[part].argument} and {choice.argument} are given for {part}. Give one.")
        wanted[part] = choice
    return wanted


def _pinned(pin: str, wanted: dict[str, Wanted]) -> tuple[str, Wanted]:
    """From "ops=0.3.0", "ops==0.3.0" or "ops>=0.3,<0.4"."""
    split = next((position for position, mark in enumerate(pin) if mark in "=<>!~"), len(pin))
    part, versions = choose("part in --pin", pin[:split], wanted), pin[split:].strip()
    if versions.startswith("=") and not versions.startswith("=="):
        versions = f"={versions}" if versions[1:].strip()[:1].isdigit() else versions[1:]
    try:
        specifier = Requirement(f"{wanted[part].name}{versions}").specifier
    except InvalidRequirement:
        specifier = None
    if not specifier:
        raise UsageError(f"--pin {pin} names no version. Write it as {part}=0.3.0 or '{part}>=0.3,<0.4'.")
    return part, Wanted(wanted[part].name, f"{wanted[part].name}{specifier}", chosen=True)


def _from_file(path: Path, wanted: dict[str, Wanted], fakes: bool) -> tuple[str, Wanted]:
    wheel, files = read_wheel(path)
    if wheel.fake and not fakes:
        raise UsageError(f"{path} is one of opmatrix's fakes, and a real run refuses those. Add --rehearse sm100.")
    takes = {part: [entry.name, *map(canonicalize_name, _OTHER_NAMES.get(part, ()))] for part, entry in wanted.items()}
    parts = [part for part in wanted if wheel.name in takes[part]]
    if not parts:
        names = ", ".join(dict.fromkeys(name for names in takes.values() for name in names))
        raise UsageError(f"{path} holds {wheel.name}, which is in no cell. --wheel takes: {names}.")
    if "old" in parts:
        parts = ["old" if "old" in Layout.of_files(files).roots else "fleet"]
    return parts[0], Wanted(wheel.name, str(path.resolve()), chosen=True)


@dataclass(frozen=True)
class Source:
    """A package index by its URL, or a folder of wheels."""

    location: str
    prereleases: bool = False

    @classmethod
    def typed(cls, text: str, *, prereleases: bool = False) -> Source:
        if "://" not in text:
            folder = Path(text).expanduser()
            if not folder.is_dir():
                raise UsageError(f"--index {redact(text)} is neither a folder nor a URL that starts with https://.")
            return cls(str(folder.resolve()), prereleases)
        try:
            host = urlsplit(text).hostname or ""
        except ValueError:
            raise UsageError(f"--index {redact(text)} is not a valid URL.") from None
        if "pypi" in host.split(".")[-2:-1]:
            raise UsageError("On PyPI the real names are unclaimed or outdated. Give Paddle's index, or your own.")
        return cls(text, prereleases)

    @property
    def options(self) -> list[str]:
        return (
            ["--default-index", self.location]
            if "://" in self.location
            else ["--no-index", "--find-links", self.location]
        )

    def __str__(self) -> str:
        return redact(self.location)


@dataclass(frozen=True)
class Recipe:
    """`rest` is what the last command takes besides the requirements: the tools that run the tests."""

    cell: Cell
    environment: Environment
    source: Source
    wanted: dict[str, Wanted]
    rest: list[str]

    @property
    def source_requirements(self) -> Path:
        return self.environment.folder / "from-source.txt"

    @property
    def other_requirements(self) -> Path:
        return self.environment.folder / "from-default-index.txt"

    @property
    def excluded(self) -> Path:
        return self.environment.folder / "never-from-default-index.txt"

    @property
    def nothing_fits(self) -> str:
        return f"{self.source} has no wheel that fits; give one with --wheel, or try --nightly or another --index"

    def operators(self) -> Command | None:
        """First, because their pins choose Paddle's version, and a clash then costs no download of Paddle."""
        arguments = [self.wanted[part].argument for part in parts_of(self.cell)]
        return self.from_source(*arguments) if arguments else None

    def paddle(self) -> Command:
        return self.from_source(self.wanted[PADDLE].argument, "--requirements", str(self.source_requirements))

    def others(self) -> Command:
        # --excludes does not reach what a source distribution needs for its build.
        guard = ["--excludes", str(self.excluded), "--build-constraints", str(self.excluded)]
        return self._install("--requirements", str(self.other_requirements), *guard, *self.rest)

    def script(self) -> list[str]:
        steps = [
            ("the operators' packages; a run narrows these to versions that belong together", self.operators()),
            (f"Paddle; {self.source_requirements.name} lists what they require of Paddle's packages", self.paddle()),
            (f"the rest; {self.other_requirements.name} lists their other requirements", self.others()),
        ]
        return [line for why, command in steps if command for line in (f"# {why}", shown(command))]

    def from_source(self, *arguments: str) -> Command:
        unset = [word for name in _OTHER_SOURCES if name in os.environ for word in ("-u", name)]
        options = ["--no-config", "--no-deps", "--only-binary", ":all:", *self.source.options]
        options += ["--prerelease", "allow"] * self.source.prereleases
        # Some of Paddle's wheels have one version in their name and another inside.
        return ["env", *unset, "UV_SKIP_WHEEL_FILENAME_CHECK=1", *self._install(*options, *arguments)]

    def _install(self, *arguments: str) -> Command:
        return [find_uv_bin(), "pip", "install", "--python", str(self.environment.python), *arguments]


def shown(command: Command) -> str:
    return shlex.join(map(redact, command))
