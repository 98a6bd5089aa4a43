"""Hold the bounds and the hardware model against a card, with nothing but PyTorch."""

from __future__ import annotations

import argparse
import os
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path

from opmatrix.checks import lanes
from opmatrix.checks.display import Progress, print_summary
from opmatrix.checks.driver import Driver, Plan
from opmatrix.checks.suites import select, suite_for
from opmatrix.checks.target import Settings, Target
from opmatrix.child.process import usable_cores
from opmatrix.commands.options import count, saving, seconds
from opmatrix.report import terminal
from opmatrix.report.model import Record, Result

# The most telling first.
_SUBJECTS = {
    "tensor_cores": "opmatrix.checks.tensor_cores.cublas",
    "deep_gemm": "opmatrix.checks.gemm.scaled_mm",
    "flashmask_attention": "opmatrix.checks.attention.flex",
}
# Each holds a few GiB of memory.
_MOST_JOBS = 12
# The cases of a generated check run one after another, and each may compile twice.
_EXAMPLES = 8
_NAME_WIDTH = 56


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add, jobs = parser.add_argument, min(_MOST_JOBS, usable_cores())
    add("--case", action="append", default=[], metavar="ID", help="only this check, group or glob; may be repeated")
    add("--seed", type=count, default=0, metavar="N", help="the seed for all data and cases (default: 0)")
    add("--jobs", type=count, default=0, metavar="N", help=f"the number of parallel processes (default: {jobs})")
    add("--timeout", type=seconds, default=540.0, metavar="S", help="deadline for the whole run (default: 540)")
    add("--device", choices=["gpu", "cpu"], default="gpu", help="cpu is a dry run without a GPU (default: gpu)")
    parser.set_defaults(json="calibration.json")


def run(arguments: argparse.Namespace) -> Record:
    end, out = time.monotonic() + arguments.timeout, terminal.console()
    chosen = select([suite_for(operator) for operator in _SUBJECTS], "quick", arguments.case)
    checks = {
        Target(operator, "impl", impl=_SUBJECTS[operator], device=arguments.device, framework="torch"): own
        for operator, own in chosen.items()
    }
    settings = Settings(seed=arguments.seed, examples=_EXAMPLES, shrink=False)
    # Every core has a process of its own. They share one cache of kernels, which a second run finds again.
    cache = Path(tempfile.gettempdir(), f"opmatrix-torchinductor-{os.getuid()}")
    env = {"TORCHINDUCTOR_COMPILE_THREADS": "1", "OMP_NUM_THREADS": "1", "TORCHINDUCTOR_CACHE_DIR": str(cache)}
    driver = Driver(Plan("calibrate", checks, settings, check_timeout=arguments.timeout / 2), {**env, **os.environ})
    results: list[Result] = []
    with saving(arguments) as save, Progress(out, _NAME_WIDTH) as progress:
        save(driver.record(results))
        for result in _results(driver, progress, arguments.jobs or min(_MOST_JOBS, usable_cores()), end):
            results.append(result)
            save(driver.record(results))
            progress.finished(result)
    record = driver.conclude(sorted(results, key=lambda result: result.name))
    out.print(f"\nOn {next(iter(record.context['hardware']['gpus']), 'no GPU')}. The record is {arguments.json}.")
    print_summary(out, record)
    return record


def _results(driver: Driver, progress: Progress, processes: int, end: float) -> Iterator[Result]:
    progress.waiting_for("PyTorch to load")
    obstacles = driver.obstacles()
    yield from obstacles.values()
    jobs = [(target, check) for target, own in driver.plan.checks.items() if target not in obstacles for check in own]
    if jobs:
        progress.loaded(f"PyTorch's kernels, in up to {processes} processes", len(jobs))
        progress.waiting_for("the next result")
    yield from lanes.run(driver, jobs, processes, end)
