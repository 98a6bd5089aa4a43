"""How long a kernel's call takes, from its launch until the device is idle."""

from __future__ import annotations

import hashlib
import time
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np

# The first call of a shape compiles its kernel, and the next ones raise the clocks.
WARM_UP = 3
FEWEST_CALLS = 15
# Another program can slow every call for a tenth of a second. That must not move the median.
SECONDS = 0.5
# Ranks must agree on the count, so they cannot go by a clock.
CALLS_TOGETHER = 100
# A fake's time is never compared: it only shows that the option works.
CALLS_OF_A_FAKE = 3

# For each case and each label: the median and the spread, in seconds.
Times = dict[str, dict[str, list[float]]]


def measure(once: Callable[[], float], *, fixed_calls: int | None = None) -> list[float]:
    """The median, and the distance between the quartiles. `once` makes a call, and gives its time."""
    for _ in range(min(WARM_UP, (fixed_calls or FEWEST_CALLS) // WARM_UP)):
        once()
    end = time.perf_counter() + SECONDS
    samples = [once() for _ in range(fixed_calls or FEWEST_CALLS)]
    while not fixed_calls and time.perf_counter() < end:
        samples.append(once())
    lower, median, upper = np.quantile(samples, [0.25, 0.5, 0.75])
    return [float(median), float(upper - lower)]


def merge(into: Times, other: Times) -> None:
    """Where several ranks timed one case, the slowest counts."""
    for case, labels in other.items():
        known = into.setdefault(case, {})
        known.update({label: max(figures, known.get(label, figures)) for label, figures in labels.items()})


def totals(times: Times, seed: int) -> Mapping[str, Any]:
    """For each label, the sums over its cases, and a digest that tells whether two runs timed the same calls."""
    found = {}
    for label in dict.fromkeys(label for labels in times.values() for label in labels):
        cases = sorted(case for case, labels in times.items() if label in labels)
        median, spread = np.sum([times[case][label] for case in cases], axis=0).tolist()
        digest = hashlib.sha256(f"{seed} {cases}".encode()).hexdigest()[:12]
        found[label] = {"median": median, "spread": spread, "cases": len(cases), "digest": digest}
    return found
