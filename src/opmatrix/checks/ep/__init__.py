"""Checks of deep_ep. Each body runs on every rank: over NCCL on GPUs, and over gloo on a CPU."""

from opmatrix.checks.ep.catalogue import checks_for
from opmatrix.checks.ep.library import Pool
from opmatrix.checks.model import Check, Suite
from opmatrix.child.ranks import launched_ranks


def checks_for_this_run() -> list[Check]:
    """Launched ranks are as many as they are. Otherwise the checks start their own."""
    if count := launched_ranks():
        return list(checks_for(count))
    return [*checks_for(2), *checks_for(4), *checks_for(8, sample=True)]


SUITE = Suite("deep_ep", checks_for_this_run(), start=Pool, frameworks=("paddle",))
