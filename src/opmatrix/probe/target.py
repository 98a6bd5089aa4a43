"""What to probe, and how to get it to import."""

from __future__ import annotations

import shlex
import sys
from dataclasses import dataclass, field
from pathlib import Path

from opmatrix import masking
from opmatrix.child import entry_points
from opmatrix.errors import UsageError, choose
from opmatrix.loader.catalog import LOADABLE, PACKAGE
from opmatrix.matrix.distributions import top_level_names
from opmatrix.matrix.inject import stubs
from opmatrix.matrix.inject.own_fleet import is_python_half
from opmatrix.matrix.scenarios import Scenario

DEFAULT_TIMEOUT = 30.0


@dataclass(frozen=True)
class Target:
    spec: str
    module: str
    attribute: str | None
    search_path: list[str]
    operator: str | None = None
    env: dict[str, str] = field(default_factory=dict)
    stubs: list[str] = field(default_factory=list)
    skip_init: list[str] = field(default_factory=list)
    timeout: float = DEFAULT_TIMEOUT
    infer_stubs: bool = False
    # Found in a folder, not named by the user.
    discovered: bool = False
    # What the runner has learnt: missing modules that stop the import although they look guarded.
    needed: list[str] = field(default_factory=list)
    # Have the stand-ins guess the other way.
    contrary: bool = False
    supports: tuple[str, ...] = ()
    # Ask a returned object for its attributes, which runs its code.
    insists: bool = False

    def __post_init__(self) -> None:
        if self.operator is not None:
            object.__setattr__(self, "operator", choose("operator", self.operator, LOADABLE))
        stubs.checked("--stub", self.stubs)
        stubs.checked("--skip-init", [name for name in self.skip_init if name not in self.parents])
        for name in self.stubs:
            if f"{self.module}.".startswith(f"{name}."):
                raise UsageError(f"--stub {name} would replace the target itself. For a parent, use --skip-init.")
        if self.module in self.skip_init:
            raise UsageError(f"--skip-init {self.module} would skip the target itself. Leave it out.")

    @property
    def parents(self) -> list[str]:
        parts = self.module.split(".")
        return [".".join(parts[:depth]) for depth in range(1, len(parts))]

    def replay(self, scenario: Scenario, operator: str | None) -> str:
        words = ["opmatrix", "probe", self.spec]
        for option, values in (
            ("--operator", [operator or self.operator]),
            ("--cell", [scenario.cell]),
            ("--host", [scenario.host]),
            ("--fault", [scenario.fault or "none"]),
            ("--supports", list(self.supports)),
            ("--env", [masking.assignment(name, value) for name, value in self.env.items()]),
            ("--stub", self.stubs),
            ("--skip-init", self.skip_init),
        ):
            words += [word for value in values if value for word in (option, value)]
        return shlex.join(words + ["--infer-stubs"] * self.infer_stubs)


def is_folder(spec: str) -> bool:
    place = spec.strip()
    return place in (".", "..") or ("/" in place and Path(place).is_dir())


def locate(spec: str, project: Path) -> tuple[str, str | None, list[str]]:
    """The module, attribute and search path for MODULE_OR_FILE[:NAME], as typed in the current folder."""
    place, colon, attribute = spec.strip().partition(":")
    if colon and not _is_dotted_name(attribute):
        raise UsageError(f"After the colon in {spec!r}, name a function or a global, such as load_deep_ep.")
    if not (entry_points.is_file(spec) or _is_dotted_name(place)):
        raise UsageError(f"{spec!r} is neither a module name nor a .py file. Try myapp.moe:load or myapp/moe.py.")
    taken = {"paddle", *top_level_names(), *sys.stdlib_module_names}
    entry = entry_points.locate(spec, project, taken=taken)
    if entry.root and (name := entry.module).partition(".")[0] in taken:
        is_own_fleet = (name == PACKAGE or is_python_half(name)) and (entry.root / PACKAGE / "__init__.py").is_file()
        if not is_own_fleet:
            raise UsageError(
                f"{place} would be imported as {name}, which is another module. Run from the folder above."
            )
    homes = (project, Path.cwd(), entry_points.home_of(entry.file or Path.cwd() / place))
    folders = [entry.root, *(folder for home in homes if home for folder in (home, home / "src"))]
    return entry.module, entry.attribute, list(dict.fromkeys(str(path) for path in folders if path and path.is_dir()))


def _is_dotted_name(text: str) -> bool:
    return all(part.isidentifier() for part in text.split("."))
