"""Real environments: one that holds the heavy dependencies, and a light one for each cell."""

from __future__ import annotations

import copy
import fcntl
import hashlib
import importlib.metadata
import math
import os
import shutil
import sys
import sysconfig
import tempfile
from collections.abc import Iterable, Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path

from hatchling.builders.wheel import WheelBuilder
from packaging.requirements import Requirement

from opmatrix.child import process
from opmatrix.errors import UsageError
from opmatrix.matrix.cells import Cell
from opmatrix.matrix.distributions import CHECKOUT, PACKAGE, describe, distribution_names, normalised

_OWNER_MARK = "made-by-opmatrix"


class InstallFailed(Exception):
    """uv refused. The message holds its command and its output."""


@dataclass(frozen=True)
class Environment:
    folder: Path

    @property
    def python(self) -> Path:
        return self.folder / "bin" / "python"

    @property
    def site_packages(self) -> Path:
        return Path(sysconfig.get_path("purelib", "posix_prefix", {"base": str(self.folder)}))

    def variables(self) -> dict[str, str]:
        """For a process that runs in this environment."""
        # Without bytecode, every import of Paddle takes four times as long.
        dropped = ("PYTHONDONTWRITEBYTECODE", "PYTHONHOME", "PYTHONPATH")
        variables = {name: value for name, value in os.environ.items() if name not in dropped}
        path = os.pathsep.join([str(self.python.parent), variables.get("PATH", os.defpath)])
        return {**variables, "VIRTUAL_ENV": str(self.folder), "PATH": path}

    def install(self, *arguments: str | Path) -> None:
        uv("pip", "install", "--python", self.python, *arguments)
        # An editable install writes its path in UTF-8, and Python before 3.13 reads it in the locale's encoding.
        for file in self.site_packages.glob("*.pth"):
            if not (content := file.read_bytes()).isascii():
                # A new file, since this one may be a link into uv's cache.
                file.unlink()
                file.write_bytes(b"\n".join(map(_ascii_entry, content.splitlines())) + b"\n")

    def share(self, other: Environment) -> None:
        """See all that `other` holds, behind this environment's own packages."""
        # addsitedir rather than a bare path, so that an editable install there is followed.
        line = f"import os, site; site.addsitedir(os.fsdecode({bytes(other.site_packages)!r}))\n"
        (self.site_packages / "opmatrix-shared.pth").write_text(line)


def create(folder: Path) -> Environment:
    """An empty environment, in place of one that opmatrix made there before."""
    environment = Environment(folder.absolute())
    if folder.exists() and any(folder.iterdir()):
        if not (folder / _OWNER_MARK).exists():
            raise UsageError(
                f"opmatrix did not make {folder}, and will not replace it. Move it, or use another folder."
            )
        shutil.rmtree(folder)
    # Marked first, so that an interrupted run leaves nothing that the next would refuse.
    folder.mkdir(parents=True, exist_ok=True)
    (folder / _OWNER_MARK).touch()
    uv("venv", "--no-project", "--allow-existing", "--python", sys.executable, folder)
    (folder / _OWNER_MARK).write_text(sys.version)
    return environment


@contextmanager
def locked(folder: Path) -> Iterator[None]:
    folder.parent.mkdir(parents=True, exist_ok=True)
    with folder.with_name(f"{folder.name}.lock").open("w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        yield


@contextmanager
def shared_base(cache: Path, requirements: Sequence[str] = ()) -> Iterator[Environment]:
    """One base for all that ask for the same requirements, also at the same time."""
    folder = cache / f"base-{hashlib.sha256(repr(list(requirements)).encode()).hexdigest()[:8]}"
    with ExitStack() as stack:
        with locked(folder):
            users = stack.enter_context(folder.with_suffix(".users").open("w"))
            base = Environment(folder.absolute())
            # One that is in use is left alone: uv installs an editable project anew each time.
            with suppress(BlockingIOError):
                fcntl.flock(users, fcntl.LOCK_EX | fcntl.LOCK_NB)
                base = ensure_base(folder, requirements)
            fcntl.flock(users, fcntl.LOCK_SH)
        yield base


def ensure_base(folder: Path, requirements: Sequence[str] = ()) -> Environment:
    """opmatrix, CPU Paddle, pytest and `requirements`, and nothing else. Reused when it is there."""
    base = Environment(folder.absolute())
    if not (base.python.exists() and _text(folder / _OWNER_MARK) == sys.version):
        create(folder)
    # --exact removes what is no longer asked for, which `nox -r` would keep.
    base.install("--exact", *_own_requirements(), *requirements)
    if CHECKOUT is None:
        _link_installed_opmatrix(base)
    present = {normalised(found.name) for found in importlib.metadata.distributions(path=[str(base.site_packages)])}
    if intruders := sorted(present & distribution_names()):
        raise UsageError(f"The requirements bring {', '.join(intruders)} into every cell. Leave that to the cells.")
    return base


def make_cell(cell: Cell, folder: Path, base: Environment) -> Environment:
    """Made anew each time: that takes a fraction of a second, and cannot be stale."""
    environment = create(folder)
    environment.share(base)
    wheels = build_wheels(cell.distributions, environment.folder / "wheels")
    # By path and without an index: a fake bears a real name, and some of those names belong to strangers.
    environment.install("--no-deps", "--no-index", "--no-cache", *wheels)
    return environment


def uv(*arguments: str | Path) -> str:
    command = [sys.executable, "-m", "uv", *map(str, arguments)]
    # uv reads paths as UTF-8, and asks Python for them. In another locale it would install into a garbled folder.
    finished = process.start(command, timeout=math.inf, env={**os.environ, "LC_ALL": "C.UTF-8"}).wait()
    if not finished.ok:
        raise InstallFailed(f"uv {' '.join(command[3:])} failed:\n{finished.output.strip()}")
    return finished.output


def _own_requirements() -> Iterable[str]:
    if CHECKOUT is not None:
        return ["--editable", f"{CHECKOUT}[cpu]"]
    declared = map(Requirement, importlib.metadata.requires("opmatrix") or ())
    wanted = [needed for needed in declared if not needed.marker or needed.marker.evaluate({"extra": "cpu"})]
    return [f"{needed.name}{needed.specifier}" for needed in wanted]


def _link_installed_opmatrix(base: Environment) -> None:
    """Use the very copy that is running. Outside site-packages, where --exact would uninstall it through the link."""
    links = base.folder / "linked"
    shutil.rmtree(links, ignore_errors=True)
    links.mkdir()
    for source in (PACKAGE, *PACKAGE.parent.glob("opmatrix-*.dist-info")):
        (links / source.name).symlink_to(source)
    (base.site_packages / "opmatrix-linked.pth").write_bytes(_ascii_entry(bytes(links)) + b"\n")


def _ascii_entry(line: bytes) -> bytes:
    """A line of a .pth file that means the same in every locale."""
    is_path = line.startswith(b"/") and not line.isascii()
    return f"import os, sys; sys.path.append(os.fsdecode({line!r}))".encode() if is_path else line


def _text(path: Path) -> str | None:
    return path.read_text() if path.exists() else None


def build_wheels(names: Iterable[str], folder: Path) -> list[Path]:
    """Both builds of an API get the same file name, so give each cell a folder of its own."""
    wheels: list[Path] = []
    for name in names:
        fake = copy.deepcopy(describe(name))
        with tempfile.TemporaryDirectory() as scratch:
            for position, (target, text) in enumerate(fake.written.items()):
                (file := Path(scratch, str(position))).write_text(text)
                fake.includes[str(file)] = target
            # In process: an isolated build would cost each wheel a second.
            builder = WheelBuilder(str(fake.folder), config=fake.pyproject)
            wheels.extend(map(Path, builder.build(directory=str(folder), versions=["standard"])))
    return wheels
