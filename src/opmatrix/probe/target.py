"""What to probe, and how to get it to import."""

from __future__ import annotations

import re
import shlex
import sys
from dataclasses import dataclass, field
from pathlib import Path

from opmatrix.errors import UsageError, choose
from opmatrix.loader.catalog import LOADABLE
from opmatrix.matrix.distributions import top_level_names
from opmatrix.matrix.inject import stubs
from opmatrix.matrix.inject.own_fleet import PACKAGE, is_python_half
from opmatrix.matrix.scenarios import Scenario

DEFAULT_TIMEOUT = 30.0


@dataclass(frozen=True)
class Target:
    """Holds JSON values only, so that it can be handed to a fresh interpreter."""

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
            ("--env", [f"{name}={value}" for name, value in self.env.items()]),
            ("--stub", self.stubs),
            ("--skip-init", self.skip_init),
        ):
            words += [word for value in values if value for word in (option, value)]
        return shlex.join(words + ["--infer-stubs"] * self.infer_stubs)


def is_file(spec: str) -> bool:
    place = spec.strip().partition(":")[0]
    return place.endswith(".py") or "/" in place


def is_folder(spec: str) -> bool:
    place = spec.strip()
    return place in (".", "..") or ("/" in place and Path(place).is_dir())


def locate(spec: str, folder: Path, project: Path) -> tuple[str, str | None, list[str]]:
    """The module, attribute and search path for MODULE_OR_FILE[:NAME], as typed in `folder` of `project`."""
    place, colon, attribute = spec.strip().partition(":")
    if colon and not _is_dotted_name(attribute):
        raise UsageError(f"After the colon in {spec!r}, name a function or a global, such as load_deep_ep.")
    search_path = [project, project / "src", folder, folder / "src"]
    if is_file(spec):
        module, root = _dotted_name((folder / place).absolute(), project)
        search_path.insert(0, root)
    elif _is_dotted_name(place):
        module = place
    else:
        raise UsageError(f"{spec!r} is neither a module name nor a .py file. Try myapp.moe:load or myapp/moe.py.")
    return module, attribute or None, list(dict.fromkeys(str(path) for path in search_path if path.is_dir()))


def _dotted_name(path: Path, folder: Path) -> tuple[str, Path]:
    """A file is imported under its dotted name, or its relative imports would fail."""
    file = (path / "__init__.py" if path.is_dir() else path).resolve()
    if not file.is_file():
        raise UsageError(f"There is no file or folder {file}. Check the path, or give a module name.")
    root = file.parent
    for parent in file.parents:
        # Inside the project, a folder without __init__.py may still lie in a package.
        in_reach = parent == root or folder.resolve() in parent.parents or folder.resolve() not in file.parents
        if in_reach and (parent / "__init__.py").is_file():
            root = parent.parent
    if root == file.parent and folder.resolve() in root.parents and _needs_a_package(file):
        root = folder.resolve()
    name = ".".join(file.relative_to(root).with_suffix("").parts).removesuffix(".__init__")
    is_own_fleet = (name == PACKAGE or is_python_half(name)) and (root / PACKAGE / "__init__.py").is_file()
    if _is_taken(name.partition(".")[0]) and not is_own_fleet:
        raise UsageError(f"{file} would be imported as {name}, which is another module. Run from the folder above.")
    return name, root


def _needs_a_package(file: Path) -> bool:
    """Then its folders, which have no __init__.py, serve as a namespace package."""
    return _is_taken(file.stem) or re.search(rb"^\s*from\s+\.", file.read_bytes(), re.MULTILINE) is not None


def _is_taken(name: str) -> bool:
    return name in {"paddle", *top_level_names(), *sys.stdlib_module_names}


def _is_dotted_name(text: str) -> bool:
    return all(part.isidentifier() for part in text.split("."))
