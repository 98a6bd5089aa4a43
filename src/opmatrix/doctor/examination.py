"""The doctor's whole examination, as one record that is safe to paste."""

from __future__ import annotations

import re
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from opmatrix.child import process
from opmatrix.doctor import compiler, imports, inventory
from opmatrix.doctor.attempts import Answer
from opmatrix.doctor.imports import Launcher, try_everything
from opmatrix.doctor.inventory import inspect_wheels
from opmatrix.doctor.layout import Layout
from opmatrix.doctor.packages import OURS, by_name, installed
from opmatrix.doctor.situation import Situation
from opmatrix.matrix.cells import HOSTS
from opmatrix.matrix.machine import TOOL_SECONDS, Gpu, Machine, survey
from opmatrix.report.model import Record
from opmatrix.report.redaction import redact_record

DEFAULT_TIMEOUT = 120.0
# Besides our own, the packages whose versions a bug report will be asked for.
_OF_INTEREST = re.compile(
    r"cutlass-dsl$|tvm-ffi|nvshmem|^(?:flashinfer|fastdeploy|tilelang|paddleformers)|^(?:torch|triton|transformers|numpy)$"
)


def examine(
    timeout: float = DEFAULT_TIMEOUT,
    modules: Sequence[list[str]] = (),
    host: str | None = None,
    launch: Launcher = process.spawn,
) -> Record:
    """Examine this interpreter's environment, and import each list of `modules` in a child of its own.

    `host` simulates that machine over installed fakes. `launch` may be `process.fork` where CUDA cannot have started.
    """
    machine = simulated_machine(host) if host else survey(min(timeout, TOOL_SECONDS))
    every_copy = installed()
    situation = Situation(machine, by_name(every_copy), Layout.importable(), capability=machine.capability)
    answers = try_everything(situation.layout, modules, timeout=timeout, host=host, launch=launch)
    situation = _with_paddle(situation, answers.get("paddle"))
    results = [*inventory.inspect(situation, every_copy), *imports.interpret(answers, situation)]
    if host is None:
        results += compiler.inspect(answers, situation, min(timeout, TOOL_SECONDS))
    context = _context(situation, paddle=imports.describe_paddle(answers.get("paddle")))
    if any(result.backend == "fake" for result in results):
        context["fakes"] = "FAKE packages made by opmatrix are installed. They say nothing about real kernels."
    return redact_record(Record("doctor", results, context))


def examine_wheels(paths: Sequence[Path], timeout: float = DEFAULT_TIMEOUT) -> Record:
    """Ask whether these wheels fit this environment. Nothing is installed or imported."""
    machine = survey(min(timeout, TOOL_SECONDS))
    situation = Situation(machine, by_name(installed()), Layout.importable(), capability=machine.capability)
    return redact_record(Record("doctor", inspect_wheels(paths, situation), _context(situation)))


def simulated_machine(host: str) -> Machine:
    capability = HOSTS[host].capability
    gpus = [Gpu(f"simulated {HOSTS[host].gpu}", capability, "0 MiB")] if capability else []
    return Machine(gpus, "the simulated host has none", nvcc=(12, 9), nvcc_note="simulated")


def _with_paddle(situation: Situation, paddle: Answer | None) -> Situation:
    build = paddle.build if paddle else None
    cuda = re.match(r"(\d+)\.(\d+)", build.cuda) if build and build.cuda else None
    return replace(
        situation,
        paddle_cuda=(int(cuda[1]), int(cuda[2])) if cuda else None,
        capability=(build.capability if build else None) or situation.capability,
    )


def _context(situation: Situation, **more: str) -> dict[str, Any]:
    versions = {
        name: str(package.version or "unknown")
        for name, package in sorted(situation.packages.items())
        if name in OURS or _OF_INTEREST.search(name)
    }
    return {**situation.machine.as_context(), **more, "layout": str(situation.layout), "packages": versions}
