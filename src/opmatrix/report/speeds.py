"""The kernels' times in two records, and whether they may be compared."""

from __future__ import annotations

import math
from collections.abc import Iterator
from typing import Any, NamedTuple

from opmatrix.errors import UsageError
from opmatrix.report.model import Record, Result
from opmatrix.text import duration, one_line

# A kernel is slower if its median grew by this share, and by more than the noise.
THRESHOLD = 0.1
# The noise is this many times the two spreads together.
NOISE = 2
_INSTEAD = "Add --no-times to compare the rest."


class Time(NamedTuple):
    median: float
    spread: float
    card: str
    # Tells whether the same calls were timed.
    digest: str


def times_of(result: Result) -> dict[str, Time]:
    try:
        given: dict[str, dict[str, Any]] = result.data.get("times", {})
        times = {
            label: Time(float(each["median"]), float(each["spread"]), str(each["card"]), str(each["digest"]))
            for label, each in given.items()
        }
    except (AttributeError, KeyError, TypeError, ValueError, OverflowError):
        pass
    else:
        if all(0 < each.median < math.inf and 0 <= each.spread < math.inf for each in times.values()):
            return times
    raise UsageError(f"The times of {one_line(result.name)} are damaged. Write the record again. {_INSTEAD}")


def require_comparable(old: Record, new: Record) -> int:
    """How many times can be compared. UsageError where both records have times, and they would mislead."""
    sides = [
        {(each.name, *item) for each in record.results for item in times_of(each).items()} for record in (old, new)
    ]
    if not all(sides):
        return 0
    if any(each.backend == "fake" and times_of(each) for each in (*old.results, *new.results)):
        raise UsageError(f"A fake's time says nothing about a kernel, so it is never compared. {_INSTEAD}")
    before, after = ({(name, label): time for name, label, time in side} for side in sides)
    pairs = [(before[key], after[key]) for key in sorted(before) if key in after]
    for was, now in pairs:
        if was.card != now.card:
            cards = f"{one_line(was.card)}, and the new on {one_line(now.card)}"
            raise UsageError(f"The old times were taken on {cards}. Time both on one kind of card. {_INSTEAD}")
    if pairs and all(was.digest != now.digest for was, now in pairs):
        raise UsageError(f"The two runs timed different calls. Give both the same --seed and --profile. {_INSTEAD}")
    return sum(was.digest == now.digest for was, now in pairs)


def changes(was: Result, now: Result, threshold: float) -> Iterator[tuple[str, str]]:
    """Each kind of change, and its facts."""
    after = times_of(now)
    for label, old in times_of(was).items():
        if (new := after.get(label)) is None:
            yield "no longer timed", f"{label} (was --benchmark given?)"
        elif new.digest != old.digest:
            yield "other calls timed", label
        elif abs(new.median - old.median) > NOISE * (old.spread + new.spread):
            ratio = new.median / old.median
            facts = f"{label} {duration(*old[:2])} -> {duration(*new[:2])}, {ratio:.2f} times as long"
            if max(ratio, 1 / ratio) > 1 + threshold:
                yield "slower" if ratio > 1 else "faster", facts
