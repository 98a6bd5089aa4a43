"""What a diagnosis is made from, and what it says."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

from opmatrix.doctor.indexes import install_advice
from opmatrix.doctor.layout import Layout
from opmatrix.doctor.packages import Package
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

    def install(self, requirement: str) -> str:
        return install_advice(requirement, self.cuda, self.capability)

    def install_operators(self) -> str:
        return self.install(NEWEST.distribution)

    def backend(self, *names: str) -> Backend:
        return "fake" if any(self.packages[name].fake for name in names if name in self.packages) else "real"


@dataclass(frozen=True)
class Diagnosis:
    """`kind` is a stable name for programs; `meaning` and `next_step` are for people."""

    kind: str
    meaning: str
    next_step: str

    def as_result(self, name: str, backend: Backend, cause: str, evidence: str = "", **data: Any) -> Result:
        detail = f"Cause:     {cause}\nMeaning:   {self.meaning}\nNext step: {self.next_step}\n\n{evidence}".rstrip()
        facts = {"kind": self.kind, "cause": cause, "next_step": self.next_step, **data}
        return Result(name, "failed", backend, f"{self.kind}: {cause}", detail, facts)
