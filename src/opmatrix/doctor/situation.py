"""What a diagnosis is made from, and what it says."""

from __future__ import annotations

from dataclasses import dataclass
from functools import cached_property
from typing import Any

from packaging.requirements import Requirement
from packaging.utils import canonicalize_name

from opmatrix.doctor.files import Files
from opmatrix.doctor.indexes import install_advice, reinstall_advice
from opmatrix.doctor.layout import Layout
from opmatrix.doctor.packages import PADDLE_BUILDS, Package
from opmatrix.loader.catalog import NEWEST
from opmatrix.matrix.machine import Machine, Release
from opmatrix.report.model import Backend, Result


@dataclass(frozen=True)
class Situation:
    """`paddle_cuda` is the CUDA version that Paddle was built for; `capability` is Paddle's answer, or nvidia-smi's."""

    machine: Machine
    packages: dict[str, Package]
    layout: Layout
    paddle_cuda: Release | None = None
    capability: Release | None = None

    @property
    def cuda(self) -> Release | None:
        """What any further wheel must be built for."""
        return self.paddle_cuda or self.machine.cuda

    @cached_property
    def files(self) -> Files:
        """Read only once something has failed."""
        return Files(self.packages.values())

    def meeting(self, requirement: str) -> Package | None:
        """The installed package that meets it already."""
        wanted = Requirement(requirement)
        package = self.packages.get(canonicalize_name(wanted.name))
        if package is None or not wanted.specifier:
            return package
        return package if package.version and wanted.specifier.contains(package.version, prereleases=True) else None

    def install(self, requirement: str) -> str:
        """All advice to install passes here, so that none is a command that would do nothing."""
        package = self.meeting(requirement)
        return self.reinstall(package) if package else install_advice(requirement, self.cuda, self.capability)

    def reinstall(self, package: Package) -> str:
        return reinstall_advice(package, self.cuda, self.capability)

    def needs(self, requirement: str, kind: str, meaning: str) -> Diagnosis:
        """For a failure that another version should mend, unless that is the version which is installed."""
        wanted = Requirement(requirement)
        # Every build of Paddle has the same Python code.
        names = PADDLE_BUILDS if wanted.name in PADDLE_BUILDS else [wanted.name]
        present = next(filter(None, (self.meeting(f"{name}{wanted.specifier}") for name in names)), None)
        if present is None:
            return Diagnosis(kind, meaning, self.install(requirement))
        return Diagnosis(
            kind,
            f"{meaning} Yet {present} is installed, which should be enough, so the doctor does not know the cause.",
            f"Look for another copy of {present.name} that is imported in its place, and read the frames below.",
            unsure=True,
        )

    def install_operators(self) -> str:
        return self.install(NEWEST.distribution)

    def backend(self, *names: str) -> Backend:
        return "fake" if any(self.packages[name].fake for name in names if name in self.packages) else "real"


@dataclass(frozen=True)
class Diagnosis:
    """`kind` is a stable name for programs; `meaning` and `next_step` are for people.

    `unsure` means that a damaged file could give the same failure. `remarks` go before the evidence.
    """

    kind: str
    meaning: str
    next_step: str
    unsure: bool = False
    remarks: str = ""

    def as_result(self, name: str, backend: Backend, cause: str, evidence: str = "", **data: Any) -> Result:
        evidence = "\n\n".join(filter(None, [self.remarks, evidence]))
        detail = f"Cause:     {cause}\nMeaning:   {self.meaning}\nNext step: {self.next_step}\n\n{evidence}".rstrip()
        facts = {"kind": self.kind, "cause": cause, "next_step": self.next_step, **data}
        return Result(name, "failed", backend, f"{self.kind}: {cause}", detail, facts)
