"""Checks of deep_ep. Each body runs on every rank: over NCCL on GPUs, and over gloo on a CPU."""

from opmatrix.checks.ep.catalogue import COMBINE_RACE, WIDE_ROWS_TRAP, checks_for
from opmatrix.checks.ep.nvshmem import GuardedPool
from opmatrix.checks.model import Check, Suite
from opmatrix.child.ranks import launched_ranks


def checks_for_this_run() -> list[Check]:
    """Launched ranks are as many as they are. Otherwise the checks start their own."""
    if count := launched_ranks():
        checks = list(checks_for(count))
    else:
        checks = [*checks_for(2), *checks_for(4, again=True), *checks_for(8, sample=True, again=True)]
    # A check with a known defect is followed by a new process and new ranks, so those come last, the trap at the end.
    return sorted(checks, key=lambda check: [None, COMBINE_RACE, WIDE_ROWS_TRAP].index(check.defect))


SUITE = Suite("deep_ep", checks_for_this_run(), start=GuardedPool, frameworks=("paddle",))
