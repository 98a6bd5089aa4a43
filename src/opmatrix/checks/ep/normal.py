"""Normal mode on one rank: layout, dispatch, a cached dispatch, the experts, and combine."""

from __future__ import annotations

from typing import Any

import numpy as np

from opmatrix.checks.bridge import Array, Tensor
from opmatrix.checks.ep import inputs
from opmatrix.checks.ep.cases import Normal
from opmatrix.checks.ep.inputs import BF16, FP8, Batch
from opmatrix.checks.ep.library import Rank
from opmatrix.checks.failures import NotRun
from opmatrix.reference.expert_parallel import Routing

AXES = ("row", "channel")
SLOTS = ("row", "slot")


def round_trips(rank: Rank, case: Normal, buffer: Any = None) -> None:
    buffer = buffer or rank.normal_buffer()
    waiting = []
    for turn in range(case.rounds):
        waiting.append(RoundTrip(rank, buffer, case, inputs.draw(case, rank.count, rank.trial.rng, turn)))
        if not case.overlap:
            waiting.pop().finish()
    for trip in waiting:
        trip.finish()


def laid_out(rank: Rank, buffer: Any, routing: Routing, topk_idx: Tensor, **stream: Any) -> tuple[dict[str, Any], Any]:
    """Ask for the layout and judge it. Give it as the keywords of dispatch, and its event."""
    *layout, event = rank.call(buffer, "get_dispatch_layout", topk_idx, routing.experts, results=5, **stream)
    names = ("num_tokens_per_rank", "num_tokens_per_rdma_rank", "num_tokens_per_expert", "is_token_in_rank")
    with rank.judging():
        for name, actual, expected in zip(names, layout, routing.layout(rank.index), strict=True):
            if expected is None:
                rank.trial.require(actual is None, f"{name} is not None on one node")
            else:
                rank.trial.exact(name, actual, expected, bits=True)
    return dict(zip(names, layout, strict=True)), event


class RoundTrip:
    """Dispatches when it is made. What arrived is judged in `finish`, which may come after other dispatches."""

    def __init__(self, rank: Rank, buffer: Any, case: Normal, batch: Batch) -> None:
        self.rank, self.buffer, self.case, self.batch = rank, buffer, case, batch
        self.trial, self.routing = rank.trial, batch.routing
        self.payload = self._random_fp8() if case.fp8 else [batch.x]
        self.rows = self.routing.dispatch(rank.index, batch.x)
        self.room = sum(map(len, batch.x)) + 3 if case.worst_tokens else len(self.rows)
        options = rank.need("dispatch", num_worst_tokens=self.room) if case.worst_tokens else {}
        if case.biases:
            rank.need("combine", bias=None)
        for method in ("get_dispatch_layout", "dispatch", "combine") if case.comm_stream else ():
            rank.need(method, allocate_on_comm_stream=True)

        topk_idx, weights = (self._mine(arrays) for arrays in (self.routing.topk_idx, batch.weights))
        if case.with_topk:
            options.update(topk_idx=topk_idx, topk_weights=weights)
        layout, event = laid_out(rank, buffer, self.routing, topk_idx, **self._stream())
        parts = [self._mine(part) for part in self.payload]
        with rank.judging(), self.trial.unchanged(x=parts[0], topk_idx=topk_idx, topk_weights=weights):
            self.received = self._call(
                "dispatch", _packed(parts), results=6, after=event, expert_alignment=case.alignment, **layout, **options
            )
        self.handle = self.received[4]

    def finish(self) -> None:
        with self.rank.judging():
            self._judge_dispatch()
        if not self.case.worst_tokens:
            self._dispatch_again()
        self._combine()

    def _judge_dispatch(self) -> None:
        trial, index = self.trial, self.rank.index
        x, indices, weights, counts = self.received[:4]
        self._judge_payload("recv_x", x, self.payload)
        expected = [] if self.case.worst_tokens else self.routing.received_counts(index, self.case.alignment)
        trial.require(
            isinstance(counts, list) and counts == expected, f"the experts' counts are {counts}, not {expected}"
        )
        if not self.case.with_topk:
            trial.require(indices is None and weights is None, "recv_topk_idx or recv_topk_weights came unasked")
            return
        local, local_weights = self.routing.received_topk(index, self.batch.weights)
        trial.exact("recv_topk_idx", indices, self._padded(local, -1), bits=True, axes=SLOTS)
        self._judge_rows("recv_topk_weights", weights, local_weights, SLOTS)

    def _dispatch_again(self) -> None:
        """The handle must carry other bytes along the same routes, as the backward pass of a combine needs."""
        payload = [self._random(BF16, self.case.hidden)] if self.case.fp8 else self._random_fp8()
        parts = [self._mine(part) for part in payload]
        try:
            x, *rest, _ = self._call("dispatch", _packed(parts), results=6, handle=self.handle)
        except NotRun as reason:
            self.trial.leave_out("cached dispatch", str(reason))
            return
        with self.rank.judging():
            self._judge_payload("recv_x of a cached dispatch", x, payload)
            self.trial.require(all(each is None for each in rest), "a cached dispatch returned more than recv_x")

    def _combine(self) -> None:
        rank, trial, tensor = self.rank, self.trial, self.trial.bridge.tensor
        outputs, weights = _run_experts(self.batch, rank.index)
        x = tensor(self._padded(outputs, np.nan))
        options = {"topk_weights": tensor(self._padded(weights, np.nan))} if self.case.with_topk else {}
        everyones = [[np.roll(x, turn + 9, axis=1) for x in self.batch.x] for turn in range(self.case.biases)]
        if everyones:
            options["bias"] = _packed([self._mine(bias) for bias in everyones])
        with rank.judging(), trial.unchanged(x=x):
            combined = self._call("combine", x, self.handle, results=3, **options)
            mine = self.batch.only(rank.index)
            returned = [_run_experts(mine, other)[0] for other in range(rank.count)]
            expected = mine.routing.combine(rank.index, returned, [bias[rank.index] for bias in everyones])
            trial.within("combined_x", combined[0], *expected, dtype=BF16, axes=("token", "channel"))
            if self.case.with_topk:
                chosen = np.where(self.routing.topk_idx[rank.index] >= 0, self.batch.weights[rank.index], 0)
                trial.exact("combined_topk_weights", combined[1], chosen, dtype=np.float32, axes=("token", "slot"))
            else:
                trial.require(combined[1] is None, "combined_topk_weights came unasked")

    def _judge_payload(self, name: str, received: Any, payload: list[list[Array]]) -> None:
        if len(payload) == 2:
            self.trial.require(isinstance(received, tuple) and len(received) == 2, f"{name} is not (codes, scales)")
            self._judge_rows(f"scales of {name}", received[1], self.routing.dispatch(self.rank.index, payload[1]))
            received = received[0]
        self._judge_rows(name, received, self.routing.dispatch(self.rank.index, payload[0]))

    def _judge_rows(self, name: str, actual: Tensor, expected: Array, axes: tuple[str, str] = AXES) -> None:
        arrived = (np.arange(self.room) < len(expected))[:, None]
        self.trial.exact(name, actual, self._padded(expected, 0), bits=True, axes=axes, where=arrived)

    def _padded(self, rows: Array, fill: float) -> Array:
        return np.concatenate([rows, np.full((self.room - len(rows), rows.shape[1]), fill, rows.dtype)])

    def _random_fp8(self) -> list[list[Array]]:
        return [self._random(FP8, self.case.hidden), self._random(np.float32, self.case.hidden // 128)]

    def _random(self, dtype: Any, width: int) -> list[Array]:
        return [inputs.random_bits((len(x), width), dtype, self.trial.rng) for x in self.batch.x]

    def _mine(self, arrays: list[Array]) -> Tensor:
        return self.trial.bridge.tensor(arrays[self.rank.index])

    def _stream(self, after: Any = None) -> dict[str, Any]:
        if not self.case.asynchronous:
            return {}
        options = {"allocate_on_comm_stream": True} if self.case.comm_stream else {}
        return {"previous_event": after or self.rank.call(self.buffer, "capture"), "async_finish": True, **options}

    def _call(self, name: str, *arguments: Any, after: Any = None, **options: Any) -> Any:
        returned = self.rank.call(self.buffer, name, *arguments, **options, **self._stream(after))
        if self.case.asynchronous:
            self.rank.call(returned[-1], "current_stream_wait")
        return returned


def _run_experts(batch: Batch, rank: int) -> tuple[Array, Array]:
    """A rank's outputs and weights, from what it should have received, so that a combine is judged alone."""
    indices, weights = batch.routing.received_topk(rank, batch.weights)
    rows = batch.routing.dispatch(rank, batch.x)
    return inputs.run_local_experts(rows, indices, weights, batch.routing.experts_of(rank)), weights


def _packed(parts: list[Tensor]) -> Any:
    return parts[0] if len(parts) == 1 else tuple(parts)
