"""Many hosts cannot start NVSHMEM. That is one failure, and it leaves the checks that do not need it alone."""

from __future__ import annotations

from typing import Any, NamedTuple

from opmatrix.checks.ep import low_latency, normal
from opmatrix.checks.ep.cases import LowLatency, Normal, Traffic
from opmatrix.checks.ep.library import RANKS_ON_A_NODE, Body, Pool, Rank
from opmatrix.checks.failures import CheckFailed, NotRun
from opmatrix.checks.subject import Subject
from opmatrix.checks.target import Settings
from opmatrix.checks.trial import Trial

# Nothing is compiled on the way, so a start takes seconds. A timeout far above the default raises this with it.
START_SECONDS = 60.0
_START_SHARE_OF_TIMEOUT = 1 / 12

_CAUSE = "probably because NVSHMEM is missing from the build or has no usable RDMA card"
_ADVICE = """\
The other checks that need NVSHMEM are listed as not run.
Next: replay this case with NVSHMEM_DEBUG=INFO, and see whether `ibv_devinfo` lists an active card.
A container needs /dev/infiniband and unlimited locked memory. If the start is only slow, raise the timeout.
On one node, leave NVSHMEM_DISABLE_P2P unset, so that NVLink is used in place of the cards."""
_ADVICE_FOR_MORE_RANKS = "It did start on fewer ranks, so some GPU may lack a card: see NVSHMEM_HCA_PE_MAPPING."


class _Mode(NamedTuple):
    name: str
    body: Body
    plain_case: Traffic


_LOW_LATENCY = _Mode("low-latency mode", low_latency.round_trips, LowLatency())
_ACROSS_NODES = _Mode("normal mode across nodes", normal.round_trips, Normal())


class GuardedPool(Pool):
    """Tries a mode once for each number of ranks, before the first case that needs it, under a short deadline.

    After one failure nothing is tried again: only what has already started goes on.
    """

    def __init__(self, subject: Subject, settings: Settings) -> None:
        super().__init__(subject, settings)
        earlier = settings.remembered or {"started": [], "why_not": ""}
        self._started: list[list[Any]] = list(earlier["started"])
        self._why_not: str = earlier["why_not"]

    def run(self, trial: Trial, count: int, body: Body, case: Any) -> None:
        if isinstance(case, LowLatency):
            self._start(_LOW_LATENCY, count, trial.case)
        elif isinstance(case, Normal) and count > RANKS_ON_A_NODE:
            self._start(_ACROSS_NODES, count, trial.case)
        super().run(trial, count, body, case)

    def _start(self, mode: _Mode, count: int, id: str) -> None:
        if [mode.name, count] in self._started:
            return
        self.require_gpus(count)
        if self._why_not:
            raise NotRun(self._why_not)
        if (failure := self._try(mode, count)) is None:
            self._started.append([mode.name, count])
            return
        self.stop_ranks()
        what = f"{mode.name} cannot start on {count} ranks, {_CAUSE}"
        self._why_not = f"{what}; see {id.partition('@')[0]}"
        fewer = [_ADVICE_FOR_MORE_RANKS] if any(fewer < count for _, fewer in self._started) else []
        detail = "\n".join([_ADVICE, *fewer, f"What happened: {failure}"])
        summary = f"{what} (NVSHMEM_DEBUG=INFO says more): {failure.summary}"
        remember = {"started": self._started, "why_not": self._why_not}
        raise CheckFailed(summary, detail, kind="unavailable", data={"remember": remember})

    def _try(self, mode: _Mode, count: int) -> CheckFailed | None:
        trial = Trial(self.subject, self.settings, "start")
        seconds = min(self.timeout, max(START_SECONDS, self.timeout * _START_SHARE_OF_TIMEOUT))
        with self.expendable_ranks(count) as ranks:
            # Starting the ranks and NCCL has the usual deadline, and a failure there is not NVSHMEM's.
            self.call(ranks, trial, _meet, None)
            try:
                self.call(ranks, trial, mode.body, mode.plain_case, seconds)
            except NotRun:
                return None
            except CheckFailed as failure:
                # A wrong answer shows that it has started, and is for the checks to report.
                return None if failure.kind == "mismatch" else failure
        return None


def _meet(rank: Rank, case: None) -> None:
    import paddle.distributed

    paddle.distributed.all_gather_object([], rank.index, rank.group)
