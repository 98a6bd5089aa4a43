"""One row of the table, and how it is timed."""

from __future__ import annotations

import statistics
import subprocess
import time
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from pathlib import Path

ROOT = Path(__file__).parents[1]


@dataclass(frozen=True)
class Row:
    work: str
    measured: float
    baseline: float
    at_most: float
    unit: str = "s"

    @property
    def ratio(self) -> float:
        return self.measured / self.baseline


def medians(*works: Callable[[], object], rounds: int) -> list[float]:
    """Wall times. The works take turns, so that a busy moment falls on all of them."""
    times: list[list[float]] = [[] for _ in works]
    for _ in range(rounds):
        for work, taken in zip(works, times, strict=True):
            started = time.perf_counter()
            work()
            taken.append(time.perf_counter() - started)
    return [statistics.median(taken) for taken in times]


def command(
    *words: str | Path, cwd: Path = ROOT, env: Mapping[str, str] | None = None, status: int = 0
) -> Callable[[], None]:
    def run() -> None:
        done = subprocess.run(words, cwd=cwd, env=env, capture_output=True, text=True, check=False)
        if done.returncode != status or "Traceback" in done.stderr:
            raise SystemExit(f"{' '.join(map(str, words))} failed:\n{done.stdout}{done.stderr}")

    return run
