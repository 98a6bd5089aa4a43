"""From the options and the host to a recipe for each cell. Nothing is downloaded or written here."""

from __future__ import annotations

import argparse
from dataclasses import dataclass
from pathlib import Path

from opmatrix.doctor.examination import simulated_machine
from opmatrix.doctor.indexes import OLDEST_CUDA, index_for
from opmatrix.errors import UsageError, choose
from opmatrix.loader.catalog import OPERATORS
from opmatrix.matrix.cells import HOSTS, REAL_CELLS, Cell
from opmatrix.matrix.distributions import CHECKOUT
from opmatrix.matrix.install.environments import Environment
from opmatrix.matrix.machine import Machine, dotted, survey
from opmatrix.qualify.recipe import PADDLE, Recipe, Source, Wanted, parts_of, wanted_packages

# Today's layout. Without it, a run could be green although no PaddleFleet was installed anywhere.
_REQUIRED_BY_DEFAULT = "new"


@dataclass(frozen=True)
class Plan:
    """`host` is the simulated machine of a rehearsal."""

    options: argparse.Namespace
    checkout: Path
    folder: Path
    host: str | None
    machine: Machine
    cells: list[Cell]
    wanted: dict[str, Wanted]
    required: tuple[str, ...] = ()

    @classmethod
    def made_from(cls, options: argparse.Namespace) -> Plan:
        if CHECKOUT is None:
            raise UsageError("This runs tests/gpu, so it needs a checkout of opmatrix. Run `nox -s gpu` in one.")
        gpu_hosts = [name for name, host in HOSTS.items() if host.capability]
        host = choose("host", options.rehearse, gpu_hosts) if options.rehearse is not None else None
        names = dict.fromkeys(choose("cell", name, REAL_CELLS) for name in options.cell or REAL_CELLS)
        wanted = wanted_packages(CHECKOUT, options.pin, options.wheel, fakes=bool(host))
        folder = (options.folder or CHECKOUT / ".nox" / "gpu-cells").absolute()
        machine = simulated_machine(host) if host else survey()
        required = tuple(dict.fromkeys(choose("operator", name, OPERATORS) for name in options.require))
        plan = cls(options, CHECKOUT, folder, host, machine, [REAL_CELLS[name] for name in names], wanted, required)
        for part, entry in wanted.items():
            if entry.chosen and not plan.cells_with(part):
                raise UsageError(f"{entry.argument} is in none of the chosen cells. Change --cell, or leave it out.")
        if options.index and options.cuda:
            raise UsageError("--cuda chooses among Paddle's indexes, and --index replaces them. Give one of the two.")
        if options.benchmark and options.workers > 1:
            raise UsageError("--benchmark needs the GPUs to itself. Leave --workers out.")
        if host and "://" in (options.index or ""):
            raise UsageError("--rehearse downloads nothing. Give --index a folder of fake wheels, or leave it out.")
        return plan

    @property
    def fake_index(self) -> Path:
        return self.folder / "fake-index"

    @property
    def fake_default_index(self) -> Path:
        return self.folder / "fake-default-index"

    @property
    def source(self) -> Source:
        nightly = self.options.nightly
        if self.options.index:
            return Source.typed(self.options.index, prereleases=nightly)
        if self.host:
            return Source(str(self.fake_index))
        cuda = self.options.cuda or self.machine.cuda
        if cuda is None:
            raise UsageError("Neither nvidia-smi nor nvcc names a CUDA version. Give --cuda 12.9, or an --index.")
        # A version that was typed is taken at its word.
        index = index_for(cuda, None if self.options.cuda else self.machine.capability, nightly=nightly)
        if index is None:
            raise UsageError(
                f"PaddleFleet is built for CUDA {dotted(OLDEST_CUDA)} and later, not {dotted(cuda)}. "
                "Upgrade the driver and the toolkit, or give your own builds with --index."
            )
        return Source(index, nightly)

    @property
    def pytest_options(self) -> list[str]:
        options = ["--check-profile", self.options.profile, "--check-seed", str(self.options.seed)]
        options += ["--strict"] * self.options.strict + ["--check-benchmark"] * self.options.benchmark
        # One check of each operator shows that the session works; `nox -s rehearse` runs them all.
        if self.host:
            return [*options, "--rehearse", self.host, "--installed-fakes", "--first", "1"]
        return options + ["-n", str(self.options.workers)] * bool(self.options.workers)

    def recipe(self, cell: Cell) -> Recipe:
        # Paddle needs setuptools without saying so.
        rest = ["--editable", str(self.checkout), "pytest", "pytest-xdist", "setuptools"]
        if self.host:
            rest = Source(str(self.fake_default_index)).options
        return Recipe(cell, Environment(self.folder / cell.name), self.source, self.wanted, rest)

    def cells_with(self, part: str) -> list[Cell]:
        return [cell for cell in self.cells if part in (PADDLE, *parts_of(cell))]

    def requires(self, cell: Cell) -> bool:
        """Whether the run fails if this cell cannot be built: it was named, or is the first to hold what was given."""
        given = [part for part, entry in self.wanted.items() if entry.chosen and part != PADDLE]
        if self.options.cell or any(self.cells_with(part)[0] == cell for part in given):
            return True
        return not given and cell.name == _REQUIRED_BY_DEFAULT
