"""A module that has moved since a release stays importable at its old path."""

from __future__ import annotations

import importlib.abc
from importlib.machinery import ModuleSpec
from types import ModuleType

# From a module to the released ones whose names it now holds. All are inside opmatrix.
MOVED = {
    "checks.attention.cases": ["checks.attention.case", "checks.attention.families"],
    "checks.attention.library": ["checks.attention.routes"],
    "checks.attention.strategies": ["checks.attention.strategy"],
    "checks.compare": ["checks.errormap"],
    "checks.display": ["report.checks", "report.progress"],
    "checks.driver": ["checks.operators"],
    "checks.ep.inputs": ["checks.ep.data"],
    "checks.ep.library": ["checks.ep.pool", "checks.ep.rank"],
    "checks.ep.numerics": ["checks.ep.layer", "checks.ep.lifecycle"],
    "checks.ep.refusals": ["checks.ep.lifecycle"],
    "checks.failures": ["checks.outcomes"],
    "checks.gemm.cases": ["checks.gemm.case"],
    "checks.gemm.inputs": ["checks.gemm.calls", "checks.gemm.problem"],
    "checks.gemm.numerics": ["checks.gemm.products"],
    "checks.subject": ["checks.loading"],
    "checks.worker": ["checks.survey"],
    "child.process": ["process"],
    "child.rank_worker": ["checks.ranks.worker"],
    "child.ranks": ["checks.ranks.blame", "checks.ranks.joined", "checks.ranks.launcher"],
    "commands.gpu": ["qualify.options"],
    "doctor.attempts": ["doctor.trials", "doctor.watching"],
    "doctor.diagnosis": ["doctor.blame", "doctor.kinds", "doctor.kinds.stopped"],
    "doctor.imports": ["doctor.findings"],
    "doctor.inventory": ["doctor.wheel"],
    "doctor.native_errors": ["doctor.kinds.native"],
    "doctor.packages": ["doctor.pins"],
    "doctor.python_errors": ["doctor.kinds.python"],
    "loader.resolution": ["loader.outcome"],
    "matrix.cells": ["matrix.hosts"],
    "matrix.inject.answers": ["matrix.answers"],
    "matrix.inject.injection": ["matrix.injection"],
    "matrix.inject.isolation": ["matrix.isolation", "matrix.modules"],
    "matrix.inject.selection": ["matrix.selection"],
    "matrix.inject.simulation": ["matrix.simulation"],
    "matrix.inject.staging": ["matrix.hiding", "matrix.staging"],
    "matrix.inject.stubs": ["matrix.probe.stubs"],
    "matrix.install.cell_report": ["matrix.cell_report"],
    "matrix.install.environments": ["matrix.environments", "matrix.wheels"],
    "matrix.install.runner": ["matrix.runner", "matrix.summary"],
    "matrix.machine": ["doctor.host"],
    "matrix.scenarios": ["matrix.probe.plan"],
    "probe": ["matrix.probe"],
    "probe.config": ["matrix.probe.acceptance", "matrix.probe.config"],
    "probe.display": ["matrix.probe.display"],
    "probe.holdings": ["matrix.probe.winners"],
    "probe.observer": ["matrix.probe.trial"],
    "probe.outcome": ["matrix.probe.outcome"],
    "probe.review": ["matrix.probe.results"],
    "probe.rules": ["matrix.probe.rules"],
    "probe.runner": ["matrix.probe.runner"],
    "probe.target": ["matrix.probe.target"],
    "probe.tracebacks": ["matrix.probe.blame", "matrix.probe.causes", "matrix.probe.obstacles"],
    "probe.watch": ["matrix.probe.watch"],
    "qualify.drift": ["qualify.signatures"],
    "qualify.recipe": ["qualify.wanted"],
    "qualify.steps": ["qualify.session", "qualify.stages"],
    "reference.attention": ["reference.attention_call"],
    "reference.attention_bounds": ["reference.attention_rounding", "reference.attention_strips"],
    "report.terminal": ["report.tables", "report.verdict"],
    "text": ["report.text"],
}


def spec_for(name: str) -> ModuleSpec | None:
    homes = [f"opmatrix.{home}" for home, old in MOVED.items() if name.removeprefix("opmatrix.") in old]
    # As a package with no folder, so that an old path below it comes here too.
    return ModuleSpec(name, _Alias(homes), is_package=True) if homes else None


class _Alias(importlib.abc.Loader):
    def __init__(self, homes: list[str]) -> None:
        self._homes = homes

    def exec_module(self, module: ModuleType) -> None:
        for home in map(importlib.import_module, self._homes):
            for name, value in vars(home).items():
                # Not a module, which could hide an old path below this one.
                if not (name.startswith("__") or isinstance(value, ModuleType)):
                    setattr(module, name, value)
