"""Low-latency mode on one rank: dispatch, the experts, and the weighted combine."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np

from opmatrix.checks.bridge import Array, Tensor
from opmatrix.checks.ep import inputs
from opmatrix.checks.ep.cases import LowLatency
from opmatrix.checks.ep.inputs import BF16, FP8, Batch
from opmatrix.checks.ep.library import BUILT_IN_HIDDEN, Rank
from opmatrix.checks.failures import CheckFailed, NotRun
from opmatrix.reference.expert_parallel_bounds import Bounded, fp8_scales, fp8_values, pair_rows, per_token_fp8
from opmatrix.reference.quantise import BLOCK, unpack_ue8m0

AXES = ("row", "channel")
TOKENS = ("token", "channel")
# Two halves take turns in the buffer, so what an earlier round left in either differs from this round's.
DISTINCT_BATCHES = 3
_HIDDEN_OF_EVERY_FORK = (2048, 2560, 4096, 5120, 6144, 7168, 8192)
_TOP_K_OF_EVERY_BUILD = 9
# A larger x of a combine is not kept for a second look.
_MOST_ELEMENTS_HELD = 2**20
_RUNNING_COUNTS = "cumulative_local_expert_recv_stats"
_PAYLOAD_OPTIONS: dict[str, dict[str, Any]] = {
    "rounded-fp8": {"round_scale": True},
    "ue8m0": {"round_scale": True, "use_ue8m0": True},
    "per-token-fp8": {"num_per_channel": -1},
}


def round_trips(rank: Rank, case: LowLatency, buffer: Any = None) -> None:
    _need(rank, case)
    trial = rank.trial
    buffer = buffer or buffer_for(rank, case)
    if "zero-copy" in case.output:
        rank.method(buffer, "get_next_low_latency_combine_buffer")
    statistics = _Statistics(rank, case)
    distinct = [
        RoundTrip(rank, buffer, case, inputs.draw(case, rank.count, trial.rng, turn), statistics)
        for turn in range(min(case.rounds, DISTINCT_BATCHES))
    ]
    trips = [distinct[turn % len(distinct)] for turn in range(case.rounds + case.repeats)]
    # Upstream lets a caller hold the results of two calls, and no more.
    at_once = min(2 if case.overlap else 1, len(distinct))
    with _sizes_of_this_build(rank, case):
        for start in range(0, len(trips), at_once):
            together = trips[start : start + at_once]
            for trip in together:
                trip.dispatch()
                rank.release(results_only=True)
            for trip in together:
                trip.run_experts()
            for trip in together:
                trip.combine(is_repeat=start >= case.rounds)
    rank.release()
    statistics.judge(trips)
    trips[-1].time()


def dispatch_arguments(rank: Rank, x: Tensor, topk_idx: Tensor, max_tokens: int, experts: int) -> list[Any]:
    """Paddle's built-in takes one more argument than the fork, in the middle."""
    scale = [None] if rank.is_built_in else []
    return [x, topk_idx, *scale, max_tokens, experts]


def completed(rank: Rank, buffer: Any, case: LowLatency, name: str, *arguments: Any, **options: Any) -> Any:
    """Make a low-latency call, wait in the way that the case says, and give the results but for event and hook."""
    *results, event, hook = rank.call(
        buffer, name, *arguments, async_finish=case.asynchronous, return_recv_hook=case.hook, **options
    )
    if case.hook:
        rank.trial.call(hook)
    if case.asynchronous:
        rank.call(event, "current_stream_wait")
    return results


class _Statistics:
    """The tensors that the kernels add to. They start past 2^24, where a float32 would lose counts."""

    def __init__(self, rank: Rank, case: LowLatency) -> None:
        self.rank = rank
        self.options: dict[str, dict[str, Tensor]] = {"low_latency_dispatch": {}, "low_latency_combine": {}}
        self.starts: dict[str, Array] = {}
        waits: Array = np.arange(rank.count, dtype=np.int64) + 2**40
        counts: Array = np.arange(case.local_experts, dtype=np.int32) + 2**24 + 1
        for is_used, method, name, start in [
            (case.running_counts, "low_latency_dispatch", _RUNNING_COUNTS, counts),
            (case.waiting_times, "low_latency_dispatch", "dispatch_wait_recv_cost_stats", waits),
            (case.waiting_times, "low_latency_combine", "combine_wait_recv_cost_stats", waits),
        ]:
            if is_used:
                tensor = rank.tensor(name, start, offset=case.offset, is_input=False)
                self.options[method].update(rank.need(method, **{name: tensor}))
                self.starts[name] = start

    def judge(self, trips: list[RoundTrip]) -> None:
        rank, trial = self.rank, self.rank.trial
        with rank.judging():
            for name, tensor in (item for options in self.options.values() for item in options.items()):
                if name == _RUNNING_COUNTS:
                    total = self.starts[name] + np.sum([trip.counts for trip in trips], axis=0)
                    trial.exact(name, tensor, total, axes=["expert"])
                else:
                    waited = trial.bridge.array(tensor) - self.starts[name]
                    trial.require((waited >= 0).all(), f"{name} fell by {-waited.min()}, where waiting times add up")


class RoundTrip:
    """One batch, which may go out and come back many times."""

    def __init__(self, rank: Rank, buffer: Any, case: LowLatency, batch: Batch, statistics: _Statistics) -> None:
        self.rank, self.buffer, self.case, self.batch = rank, buffer, case, batch
        self.trial, self.routing, self.statistics = rank.trial, batch.routing, statistics.options
        self.options = rank.need("low_latency_dispatch", **_PAYLOAD_OPTIONS.get(case.payload, {}))
        self.counts = self.routing.received_counts(rank.index)
        self.rows = self.routing.low_latency_dispatch(rank.index, batch.x)
        self.x = self._tensor("x", batch.x[rank.index])
        self.topk_idx = self._tensor("topk_idx", self.routing.topk_idx[rank.index])
        self.arguments = dispatch_arguments(rank, self.x, self.topk_idx, case.max_tokens, self.routing.experts)
        weights = [batch.weights[rank.index]]
        if case.twice:
            weights.append(inputs.along(self.routing, case, 8, self.trial.rng).weights[rank.index])
        self.weights = [(array, self._tensor("topk_weights", array)) for array in weights]
        self.first_combined: dict[int, Array] = {}

    def dispatch(self) -> None:
        self.received, self.received_counts, self.handle = self._dispatch(self._completed)

    def run_experts(self) -> None:
        """Judge what arrived, and let it go before the combine: it can take a gigabyte."""
        rank, case, received = self.rank, self.case, self.received
        self.received, self.in_order = None, self.rows
        with rank.judging():
            self.trial.exact("recv_count", self.received_counts, self.counts, dtype=np.int32, axes=["expert"])
            self.in_order = _judge_rows(rank, case, self.rows, _read(rank, case, received, self._shape))

    def combine(self, *, is_repeat: bool) -> None:
        rank, trial = self.rank, self.trial
        for turn, (weights, _) in enumerate(self.weights):
            name = "combined_x" if turn == 0 else "combined_x of a second combine"
            outputs = self._outputs(turn)
            x = self._tensor("x", outputs, is_input=False)
            if outputs.size <= _MOST_ELEMENTS_HELD and not is_repeat:
                rank.hold("input x of a combine", x)
            del outputs
            combined, out = self._combine(self._completed, turn, *self._staged(x))
            rank.release(results_only=True)
            with rank.judging():
                array = rank.hold(name, combined)
                if out is not None:
                    trial.exact("out, compared with the tensor that was returned", out, array, bits=True)
                if is_repeat and turn in self.first_combined:
                    # The slots are added in their order, whichever rank answers first.
                    trial.exact(f"a repeated {name}", array, self.first_combined[turn], bits=True, axes=TOKENS)
                else:
                    trial.within(name, array, *self._expected(turn, weights), dtype=BF16, axes=TOKENS)
                    self.first_combined[turn] = array

    def time(self) -> None:
        """Each call clears the flags that the next one needs, so either kind may follow itself."""
        if not self.trial.settings.benchmark:
            return

        def call(name: str, *arguments: Any, results: int, **options: Any) -> Any:
            waits = {"async_finish": self.case.asynchronous, "return_recv_hook": self.case.hook}
            *returned, _, hook = getattr(self.buffer, name)(*arguments, **waits, **options)
            if self.case.hook:
                hook()
            return returned

        x = self._tensor("x", self._outputs(0), is_input=False)
        self.trial.time(
            "low-latency combine",
            lambda staged: self._combine(call, 0, *staged),
            before=lambda: self._staged(x),
            together=True,
        )
        self.trial.time("low-latency dispatch", lambda: self._dispatch(call), together=True)

    @property
    def _shape(self) -> tuple[int, int, int]:
        return self.case.local_experts, self.rank.count * self.case.max_tokens, self.case.hidden

    def _dispatch(self, call: Callable[..., Any]) -> Any:
        name, case = "low_latency_dispatch", self.case
        options = {"use_fp8": case.payload != "bf16", **self.options, **self.statistics[name]}
        return call(name, *self.arguments, results=5, **options)

    def _outputs(self, turn: int) -> Array:
        """Rows past an expert's count hold NaN, which a combine must never read."""
        outputs: Array = np.full(self._shape, -1, np.int16).view(BF16)
        for local, expert in enumerate(self.routing.experts_of(self.rank.index)):
            if self.counts[local]:
                outputs[local, : self.counts[local]] = inputs.run_expert(expert + 3 * turn, self.in_order[local])
        return outputs

    def _staged(self, x: Tensor) -> tuple[Tensor, dict[str, Any]]:
        """The x and the options of one combine. With zero_copy, the rows are in the buffer and x must not be read."""
        rank, output = self.rank, self.case.output
        options: dict[str, Any] = {}
        if output.endswith("out"):
            out = self._tensor("out", np.full(self.x.shape, np.nan, BF16), is_input=False)
            options = rank.need("low_latency_combine", out=out)
        if "zero-copy" in output:
            rank.call(self.buffer, "get_next_low_latency_combine_buffer", self.handle)[:] = x
            x = self._tensor("x", np.full(x.shape, -1, np.int16).view(BF16), is_input=False)
            options["zero_copy"] = True
        return x, options

    def _combine(self, call: Callable[..., Any], turn: int, x: Tensor, options: dict[str, Any]) -> tuple[Any, Any]:
        name, arguments = "low_latency_combine", (x, self.topk_idx, self.weights[turn][1], self.handle)
        [combined] = call(name, *arguments, results=3, **options, **self.statistics[name])
        return combined, options.get("out")

    def _expected(self, turn: int, weights: Array) -> Bounded:
        routing, x, _ = self.batch.only(self.rank.index)
        chosen = [rows for other in range(self.rank.count) for rows in routing.low_latency_dispatch(other, x)]
        results = [
            inputs.run_expert(expert + 3 * turn, rows).astype(BF16) if len(rows) else rows
            for expert, rows in enumerate(chosen)
        ]
        return routing.low_latency_combine(self.rank.index, results, weights)

    def _completed(self, name: str, *arguments: Any, **options: Any) -> Any:
        return completed(self.rank, self.buffer, self.case, name, *arguments, **options)

    def _tensor(self, name: str, array: Array, *, is_input: bool = True) -> Tensor:
        return self.rank.tensor(name, array, offset=self.case.offset, is_input=is_input)


def _need(rank: Rank, case: LowLatency) -> None:
    if rank.count * case.max_tokens % 4:
        raise NotRun(f"{rank.count} ranks times a capacity of {case.max_tokens} is no multiple of 4")
    slots = case.local_experts * rank.count * case.max_tokens * case.hidden
    rows = case.all_tokens(rank.count) * case.top_k * case.hidden
    rank.need_memory(host=7 * rank.count * slots + 50 * rows, device=16 * slots)


@contextlib.contextmanager
def _sizes_of_this_build(rank: Rank, case: LowLatency) -> Iterator[None]:
    """Versions differ in these sizes. The host code refuses one that it lacks before any kernel starts."""
    everywhere = (BUILT_IN_HIDDEN,) if rank.is_built_in else _HIDDEN_OF_EVERY_FORK
    try:
        yield
    except CheckFailed as failure:
        if failure.kind == "raised" and rank.trial.subject.backend != "fake":
            if case.hidden not in everywhere and "Unsupported hidden" in failure.summary:
                raise NotRun(f"this build has no low-latency kernel for hidden size {case.hidden}") from None
            if case.top_k > _TOP_K_OF_EVERY_BUILD and "kNumMaxTop" in failure.summary:
                raise NotRun(f"this build's low-latency top-k is under {case.top_k}") from None
        raise


def _read(rank: Rank, case: LowLatency, received: Any, shape: tuple[int, ...]) -> list[Array]:
    """The rows, and with FP8 their scales as float32."""
    bridge = rank.trial.bridge
    if case.payload == "bf16":
        return [_typed("recv_x", bridge.array(received, "recv_x"), BF16, shape)]
    rank.trial.require(isinstance(received, tuple) and len(received) == 2, "recv_x is not (codes, scales)")
    codes, scales = (bridge.array(part, "recv_x") for part in received)
    groups = 1 if case.payload == "per-token-fp8" else case.hidden // BLOCK
    if case.payload == "ue8m0":
        scales = unpack_ue8m0(_typed("the scales", scales, np.int32, (*shape[:2], groups // 4)))
    if groups > 1 and rank.trial.subject.backend != "impl":
        strides = bridge.strides(received[1])
        rank.trial.require(strides[1] == 1, f"the scales have strides {strides}; deep_gemm needs them column-major")
    return [_typed("recv_x", codes, FP8, shape), _typed("the scales", scales, np.float32, (*shape[:2], groups))]


def _judge_rows(rank: Rank, case: LowLatency, expected: list[Array], parts: list[Array]) -> list[Array]:
    """Compare each expert's rows as a multiset. Give the expected ones in the order of arrival."""
    trial, counts = rank.trial, np.array([len(rows) for rows in expected])
    ends = counts.cumsum()
    used = np.arange(parts[0].shape[1]) < counts[:, None]
    rows, *scales = (part[used] for part in parts)
    in_order = np.concatenate(expected)

    def order(received: Array, wanted: Array) -> Array:
        spans = [slice(end - count, end) for end, count in zip(ends, counts, strict=True) if count]
        return np.concatenate([ends[:0], *(span.start + pair_rows(received[span], wanted[span]) for span in spans)])

    if not scales:
        in_order = in_order[order(rows, in_order)]
        trial.exact("the experts' rows in recv_x", rows, in_order, bits=True, axes=AXES)
    elif case.payload == "per-token-fp8":
        peaks, codes = per_token_fp8(in_order)
        paired = order(_scaled(rows, scales[0]), _scaled(codes.value, peaks))
        trial.exact("FP8 scales, which are each token's peak", scales[0], peaks[paired], axes=("row", "group"))
        trial.within("FP8 codes", rows, codes.value[paired], codes.bound[paired], axes=AXES)
        in_order = in_order[paired]
    else:
        values = _scaled(rows, scales[0])
        in_order = in_order[order(values, in_order)]
        how: dict[str, Any] = {"round_scale": case.payload in ("rounded-fp8", "ue8m0")}
        trial.within("FP8 scales", scales[0], *fp8_scales(in_order, **how), axes=("row", "group"))
        trial.within("FP8 values", values, *fp8_values(in_order, **how), axes=AXES)
    return np.split(in_order, ends[:-1])


def _scaled(codes: Array, scales: Array) -> Array:
    with np.errstate(all="ignore"):
        values: Array = codes.astype(np.float64) * scales.repeat(codes.shape[1] // scales.shape[1], axis=1)
    return values


def _typed(name: str, array: Array, dtype: Any, shape: tuple[int, ...]) -> Array:
    if (array.dtype, array.shape) != (dtype, shape):
        raise CheckFailed(f"{name}: found {array.dtype} {list(array.shape)}, expected {np.dtype(dtype)} {list(shape)}")
    return array


def buffer_for(rank: Rank, case: LowLatency, *, mixed: bool = False) -> Any:
    return rank.low_latency_buffer(case.max_tokens, case.hidden, rank.count * case.local_experts, mixed=mixed)
