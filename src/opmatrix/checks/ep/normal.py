"""Normal mode on one rank: layout, dispatch, a cached dispatch, the experts, and combine."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from opmatrix.checks.bridge import Array, Tensor
from opmatrix.checks.ep import inputs
from opmatrix.checks.ep.cases import ROW_STEP, Normal, element_bytes, nearest_width, round_up
from opmatrix.checks.ep.inputs import Batch
from opmatrix.checks.ep.library import USUAL_ROW_BYTES, Rank
from opmatrix.checks.failures import NotRun
from opmatrix.reference.expert_parallel import Routing
from opmatrix.reference.expert_parallel_bounds import Bounded

AXES = ("row", "channel")
SLOTS = ("row", "slot")
# The built-in takes contiguous float32 scales only, and the fork scales of two dimensions only.
FORK_ONLY = ("fp8-column-major", "fp8-padded-columns", "fp8-sliced", "fp8-packed", "fp8-packed-columns")
BUILT_IN_ONLY = ("fp8-flat-scales",)
# A combine frees a slot only when each of its warps has passed it, so with a shorter queue it can wait forever.
COMBINE_QUEUE_BEYOND_A_CHUNK = 32


def round_trips(rank: Rank, case: Normal, buffer: Any = None) -> None:
    _need(rank, case)
    with rank.using_sms(case.set_num_sms):
        buffer = buffer or _buffer_for(rank, case)
        trips = []
        for turn in range(case.rounds):
            trips.append(RoundTrip(rank, buffer, case, inputs.draw(case, rank.count, rank.trial.rng, turn)))
            if not case.overlap:
                trips[-1].finish()
        for trip in trips if case.overlap else ():
            trip.finish()
        for trip in reversed(trips) if case.backward_hidden else ():
            trip.backward()
        for turn in range(case.repeats):
            trips[turn % case.rounds].repeat()
        rank.release()
        trips[0].time()
        # A step refers to its trip, and a cycle would keep the tensors and the buffer until the next collection.
        for trip in trips:
            trip.steps.clear()


def laid_out(rank: Rank, buffer: Any, routing: Routing, topk_idx: Tensor, **stream: Any) -> tuple[dict[str, Any], Any]:
    """Ask for the layout and judge it. Give it as the keywords of dispatch, and its event."""
    *layout, event = rank.call(buffer, "get_dispatch_layout", topk_idx, routing.experts, results=5, **stream)
    names = ("num_tokens_per_rank", "num_tokens_per_rdma_rank", "num_tokens_per_expert", "is_token_in_rank")
    with rank.judging():
        for name, actual, expected in zip(names, layout, routing.layout(rank.index), strict=True):
            if expected is None:
                rank.trial.require(actual is None, f"{name} is not None on one node")
            else:
                rank.trial.exact(name, rank.hold(name, actual), expected, bits=True)
    return dict(zip(names, layout, strict=True)), event


class _Step(NamedTuple):
    """A call that can be made again. `run` is given the function that calls a method by its name."""

    label: str
    run: Callable[[Callable[..., Any]], Any]
    first_results: list[Array]
    # With num_worst_tokens, the rows that hold tokens.
    defined: Array | bool


class RoundTrip:
    """Dispatches when it is made. `finish` and `backward` may come after other dispatches."""

    def __init__(self, rank: Rank, buffer: Any, case: Normal, batch: Batch) -> None:
        self.rank, self.buffer, self.case, self.batch = rank, buffer, case, batch
        self.trial, self.routing = rank.trial, batch.routing
        self.configs = dict(zip(("dispatch", "combine"), _tuned(rank, case), strict=False))
        self.steps: list[_Step] = []
        self.indices, self.weights = self.routing.received_topk(rank.index, batch.weights)
        self.room = len(self.indices)
        if case.worst_tokens:
            self.room = max(self.room, 1) if case.worst_is_exact else sum(map(len, batch.x)) + 3
        self.arrived = np.arange(self.room)[:, None] < len(self.indices) if case.worst_tokens else True
        self.handle: Any = None
        self._dispatch()

    def finish(self) -> None:
        self._dispatch_again(self.case.cached_payload, self.case.hidden)
        self._combine(self.batch, self.case.combine_weights, self.case.biases)

    def backward(self) -> None:
        """Other data and other options, so that nothing of the first combine may stay behind."""
        case = self.case
        self._dispatch_again(case.first_payload, case.backward_hidden)
        gradients = inputs.along(self.routing, case, case.backward_hidden, self.trial.rng)
        weights = "none" if case.combine_weights == "dense" else "dense"
        self._combine(gradients, weights, 0, " of a second combine")

    def repeat(self) -> None:
        """Neither the order of rows nor the order of a sum depends on timing."""
        for step in self.steps:
            results, name = _flat(step.run(self._call)), f"a result of a repeated {step.label}"
            with self.rank.judging():
                self.trial.require(len(results) == len(step.first_results), f"{name} is missing or unexpected")
                for result, first in zip(results, step.first_results, strict=True):
                    self.trial.exact(name, result, first, bits=True, where=step.defined if first.ndim == 2 else True)

    def time(self) -> None:
        def call(name: str, *arguments: Any, results: int, **options: Any) -> Any:
            return getattr(self.buffer, name)(*arguments, **{**self._options(name), **options})

        for step in self.steps:
            self.trial.time(step.label, functools.partial(step.run, call), together=True)

    def _first(self, label: str, run: Callable[[Callable[..., Any]], Any], defined: Array | bool = True) -> Any:
        returned = run(self._call)
        results = [
            self.rank.hold(f"a result of {label}", each) if self.trial.bridge.is_tensor(each) else np.asarray(each)
            for each in _flat(returned)
        ]
        self.steps.append(_Step(label, run, results, defined))
        return returned

    def _dispatch(self) -> None:
        rank, trial, case, batch = self.rank, self.trial, self.case, self.batch
        kind = case.first_payload
        payload = [batch.x] if kind == "bf16" else self._random(kind, case.hidden)
        x, topk_idx = self._placed(kind, payload), self._mine("topk_idx", self.routing.topk_idx)
        stream = self._options("get_dispatch_layout")
        options, event = laid_out(rank, self.buffer, self.routing, topk_idx, **stream)
        if case.asynchronous and "previous_event" in stream:
            options["previous_event"] = event
        if case.with_topk:
            options.update(topk_idx=topk_idx, topk_weights=self._mine("topk_weights", batch.weights))
        if case.worst_tokens:
            options["num_worst_tokens"] = self.room

        def run(call: Callable[..., Any]) -> Any:
            *returned, self.handle, _ = call("dispatch", x, results=6, expert_alignment=case.alignment, **options)
            return tuple(returned)

        received, indices, weights, counts = self._first("dispatch", run, self.arrived)
        with rank.judging():
            self._judge_payload("recv_x", received, kind, payload)
            expected = [] if case.worst_tokens else self.routing.received_counts(rank.index, case.alignment)
            trial.require(
                isinstance(counts, list) and counts == expected, f"the experts' counts are {counts}, not {expected}"
            )
            if case.with_topk:
                trial.exact("recv_topk_idx", indices, self._padded(self.indices, -1), bits=True, axes=SLOTS)
                self._judge_rows("recv_topk_weights", weights, self.weights, SLOTS)
            else:
                trial.require(indices is None and weights is None, "recv_topk_idx or recv_topk_weights is unexpected")

    def _dispatch_again(self, kind: str, hidden: int) -> None:
        """The handle must carry other bytes along the same routes, as the backward pass of a combine needs."""
        payload = self._random(kind, nearest_width(hidden, kind))
        x = self._placed(kind, payload)
        try:
            received, *rest = self._first(
                "cached dispatch", lambda call: call("dispatch", x, results=6, handle=self.handle)[:-1], self.arrived
            )
        except NotRun as reason:
            self.trial.leave_out("cached dispatch", str(reason))
            return
        with self.rank.judging():
            self._judge_payload("recv_x of a cached dispatch", received, kind, payload)
            self.trial.require(all(each is None for each in rest), "a cached dispatch returned more than recv_x")

    def _combine(self, batch: Batch, weights: str, biases: int, which: str = "") -> None:
        """Each rank returns what it should have received, changed in its own way, so a combine is judged alone."""
        rank, trial, case, mine = self.rank, self.trial, self.case, batch.only(self.rank.index)
        dtype = np.dtype(case.combine_dtype)

        def returned(batch: Batch, rows: list[Array], by: int, dtype: Any) -> Array:
            return inputs.run_expert(by, batch.routing.dispatch(by, rows)).astype(dtype)

        x = self._arrivals("x", returned(batch, batch.x, rank.index, dtype))
        options: dict[str, Any] = {}
        if weights == "dense":
            options["topk_weights"] = self._arrivals("topk_weights", returned(batch, batch.weights, rank.index, "f4"))
        elif weights == "as-dispatched" and case.with_topk:
            options["topk_weights"] = self._arrivals("topk_weights", self.weights)
        added = [np.roll(batch.x[rank.index], turn + 9, axis=1).astype(dtype) for turn in range(biases)]
        if placed := [rank.tensor("bias", bias, offset=case.offset) for bias in added]:
            options["bias"] = _packed([None, *placed][-2:] if case.bias_is_second else placed)
        combined = self._first("combine", lambda call: call("combine", x, self.handle, results=3, **options)[:-1])

        def total(rows: list[Array], dtype: Any, biases: list[Array]) -> Bounded:
            return mine.routing.combine(
                rank.index, [returned(mine, rows, by, dtype) for by in range(rank.count)], biases
            )

        name, axes = f"combined_topk_weights{which}", ("token", "slot")
        with rank.judging():
            expected = total(mine.x, dtype, added)
            trial.within(f"combined_x{which}", combined[0], *expected, dtype=dtype, axes=("token", "channel"))
            if "topk_weights" not in options:
                trial.require(combined[1] is None, f"{name} came unasked")
            elif weights == "dense":
                trial.within(name, combined[1], *total(mine.weights, "f4", []), dtype=np.float32, axes=axes)
            else:
                chosen = np.where(self.routing.topk_idx[rank.index] >= 0, batch.weights[rank.index], 0)
                trial.exact(name, combined[1], chosen, dtype=np.float32, axes=axes)

    def _judge_payload(self, name: str, received: Any, kind: str, payload: list[list[Array]]) -> None:
        if len(payload) == 2:
            self.trial.require(isinstance(received, tuple) and len(received) == 2, f"{name} is not (codes, scales)")
            scales = self.routing.dispatch(self.rank.index, payload[1])
            self._judge_rows(f"scales of {name}", received[1], scales[:, 0] if kind in BUILT_IN_ONLY else scales)
            received = received[0]
        self._judge_rows(name, received, self.routing.dispatch(self.rank.index, payload[0]))

    def _judge_rows(self, name: str, actual: Tensor, expected: Array, axes: tuple[str, str] = AXES) -> None:
        self.trial.exact(name, actual, self._padded(expected, 0), bits=True, axes=axes, where=self.arrived)

    def _padded(self, rows: Array, fill: float) -> Array:
        missing = self.room - len(rows)
        return np.concatenate([rows, np.full((missing, rows.shape[1]), fill, rows.dtype)]) if missing else rows

    def _random(self, kind: str, hidden: int) -> list[list[Array]]:
        """The rows of all ranks, and perhaps their scales."""
        drawn = [inputs.random_payload(kind, len(x), hidden, self.trial.rng) for x in self.batch.x]
        return [list(part) for part in zip(*drawn, strict=True)]

    def _placed(self, kind: str, payload: list[list[Array]]) -> Any:
        x = self._mine("x", payload[0])
        if len(payload) == 1:
            return x
        scales = payload[1][self.rank.index]
        tokens, groups = scales.shape
        # deep_gemm pads each column to 16 bytes.
        strides = {
            "fp8-column-major": (1, tokens),
            "fp8-padded-columns": (1, round_up(tokens + 1, 4)),
            "fp8-packed-columns": (1, round_up(tokens, 4)),
            "fp8-sliced": (2 * groups + 3, 2),
        }.get(kind, ())
        scales = scales[:, 0] if kind in BUILT_IN_ONLY else scales
        return x, self.rank.tensor("scales", scales, offset=self.case.offset, strides=strides)

    def _mine(self, name: str, arrays: list[Array]) -> Tensor:
        return self.rank.tensor(name, arrays[self.rank.index], offset=self.case.offset)

    def _arrivals(self, name: str, rows: Array) -> Tensor:
        return self.rank.tensor(name, self._padded(rows, np.nan), offset=self.case.offset)

    def _options(self, method: str) -> dict[str, Any]:
        case = self.case
        options = {"config": self.configs[method]} if method in self.configs else {}
        if case.previous_event == "always" or (case.asynchronous and case.previous_event != "never"):
            options["previous_event"] = self.rank.method(self.buffer, "capture")()
        flags = {
            "async_finish": case.asynchronous,
            "allocate_on_comm_stream": case.comm_stream,
            "skip_x_record_stream": case.skip_x_record_stream and method != "get_dispatch_layout",
        }
        return {**options, **{name: True for name, is_set in flags.items() if is_set}}

    def _call(self, name: str, *arguments: Any, **options: Any) -> Any:
        returned = self.rank.call(self.buffer, name, *arguments, **{**self._options(name), **options})
        if self.case.asynchronous:
            self.rank.call(returned[-1], "current_stream_wait")
        return returned


def _need(rank: Rank, case: Normal) -> None:
    """NotRun, on all ranks and before any traffic, unless this Buffer and this host can take the case."""
    for is_used, option, methods in [
        (case.worst_tokens, "num_worst_tokens", ["dispatch"]),
        (case.biases, "bias", ["combine"]),
        (case.config, "config", ["dispatch", "combine"]),
        (case.skip_x_record_stream, "skip_x_record_stream", ["dispatch", "combine"]),
        (case.comm_stream, "allocate_on_comm_stream", ["get_dispatch_layout", "dispatch", "combine"]),
    ]:
        for method in methods if is_used else ():
            rank.need(method, **{option: True})
    for kind in (case.first_payload, case.cached_payload):
        if kind in (FORK_ONLY if rank.is_built_in else BUILT_IN_ONLY):
            raise NotRun(f"its dispatch does not take the scales of {kind}")
    if not rank.is_built_in and (case.row_bytes % ROW_STEP or case.combine_dtype != "bfloat16"):
        raise NotRun(f"only the built-in combines float32, or dispatches rows that are no multiple of {ROW_STEP} bytes")
    elements = case.all_tokens(rank.count) * max(case.hidden, case.backward_hidden)
    kept = elements * case.rounds * (2 if case.backward_hidden else 1)
    rank.need_memory(host=60 * elements + 16 * rank.count * kept, device=16 * kept)


def _tuned(rank: Rank, case: Normal) -> list[Any]:
    """The case's configs for dispatch and combine, if it has any. The built-in does not export their class."""
    if not case.config:
        return []
    sms, chunk, queue = case.config
    queues = queue, max(queue, chunk + COMBINE_QUEUE_BEYOND_A_CHUNK)
    return [rank.trial.call(type(rank.configs()[0]), sms, chunk, slots, 6, 128) for slots in queues]


def _buffer_for(rank: Rank, case: Normal) -> Any:
    # As PaddleFleet does, count at least two bytes for an element. A cached dispatch may round the width up.
    size = max(*map(element_bytes, (case.first_payload, case.cached_payload)), np.dtype(case.combine_dtype).itemsize)
    row_bytes = round_up(max(case.hidden, case.backward_hidden) * size, ROW_STEP)
    if case.own_buffer or case.config or case.set_num_sms or row_bytes > USUAL_ROW_BYTES:
        return rank.own_buffer(_tuned(rank, case), row_bytes)
    return rank.normal_buffer()


def _packed(parts: list[Tensor]) -> Any:
    return parts[0] if len(parts) == 1 else tuple(parts)


def _flat(results: Any) -> list[Any]:
    if isinstance(results, tuple):
        return [each for part in results for each in _flat(part)]
    return [] if results is None else [results]
