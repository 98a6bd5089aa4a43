"""The matrix, the probe, the scan, injection and start-up."""

from __future__ import annotations

import contextlib
import importlib.metadata
import io
import logging
import shutil
import sys
import tempfile
from collections.abc import Callable, Iterator
from pathlib import Path

import opmatrix
from benchmarks.measure import Row, command, medians
from opmatrix.loader.catalog import OPERATORS
from opmatrix.matrix.inject.injection import inject, prepare
from opmatrix.matrix.install import environments
from opmatrix.matrix.scenarios import Scenario
from opmatrix.probe.runner import run_jobs
from opmatrix.probe.target import Target

_FRESH_PADDLE = command(sys.executable, "-c", "import paddle")
# A cell in which all three operators load.
_SCENARIO = Scenario("both+flash_mask")


def matrix() -> Iterator[Row]:
    with tempfile.TemporaryDirectory() as folder:
        nox = (sys.executable, "-m", "nox", "--envdir")
        ours = command(*nox, f"{folder}/ours", "-s", "matrix")
        plain = (*nox, f"{folder}/plain", "-f", "benchmarks/plain_noxfile.py", "-j", "2")
        ours()  # fills uv's cache for both
        shutil.rmtree(f"{folder}/ours")
        first, plain_first = medians(ours, command(*plain), rounds=1)
        yield Row("matrix from no environments", first, plain_first, 0.55)
        again, plain_again = medians(ours, command(*plain, "-r"), rounds=3)
        yield Row("matrix again, nothing changed", again, plain_again, 1)


def probe() -> Iterator[Row]:
    prepare([_SCENARIO])
    target = Target("opmatrix:load", "opmatrix", "load", [], "deep_ep")

    def scenarios(count: int) -> Callable[[], None]:
        def run() -> None:
            assert all(outcome.returned for outcome in run_jobs(target, [(_SCENARIO, None)] * count))

        return run

    one, fresh = medians(scenarios(1), _FRESH_PADDLE, rounds=11)
    yield Row("one probe scenario", one, fresh, 1 / 15)
    many, few = medians(scenarios(200), scenarios(20), rounds=3)
    yield Row("200 scenarios against 20", many, few, 11)


def folder() -> Iterator[Row]:
    home = Path(str(importlib.metadata.distribution("paddleformers").locate_file("")))
    # Status 1, since it has findings.
    whole = command(sys.executable, "-m", "opmatrix", "probe", "./paddleformers", cwd=home, status=1)
    ours, fresh = medians(whole, _FRESH_PADDLE, rounds=3)
    yield Row("probe of all PaddleFormers", ours, fresh, 100)


def scan() -> Iterator[Row]:
    home = Path(str(importlib.metadata.distribution("paddleformers").locate_file("")))
    whole = command(sys.executable, "-m", "opmatrix", "scan", "paddleformers", cwd=home, status=1)
    # With -f, or only its first round would compile anything.
    compiled = command(sys.executable, "-m", "compileall", "-q", "-f", "paddleformers", cwd=home)
    ours, baseline = medians(whole, compiled, rounds=7)
    yield Row("scan of all PaddleFormers", ours, baseline, 1)


def injection() -> Iterator[Row]:
    def enter_load_and_leave() -> None:
        with contextlib.redirect_stdout(io.StringIO()), inject(_SCENARIO.cell):
            logging.root.setLevel(logging.WARNING)
            for operator in OPERATORS:
                opmatrix.load(operator)

    enter_load_and_leave()
    ours, fresh = medians(enter_load_and_leave, _FRESH_PADDLE, rounds=11)
    yield Row("enter a cell, load three operators, leave", ours, fresh, 1 / 25)


def startup() -> Iterator[Row]:
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        (folder / "test_one.py").write_text("def test_one(): pass")
        # Real installs with and without the package, since pytest also reads the file list of a disabled plugin.
        with_it, without = (environments.create(folder / side) for side in ("with", "without"))
        with_it.install("--compile-bytecode", "--no-deps", Path.cwd())
        for environment in (with_it, without):
            environment.install("--compile-bytecode", "pytest")
        imports = (command(with_it.python, "-c", code, cwd=folder) for code in ("import opmatrix", "pass"))
        ours, bare = medians(*imports, rounds=41)
        yield Row("import opmatrix", ours, bare, 3)
        runs = (command(side.python, "-m", "pytest", "test_one.py", cwd=folder) for side in (with_it, without))
        ours, bare = medians(*runs, rounds=41)
        yield Row("pytest with the plugin unused", ours, bare, 1.05)
