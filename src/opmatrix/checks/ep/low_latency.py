"""Low-latency mode on one rank: dispatch, the experts, and the weighted combine."""

from __future__ import annotations

from typing import Any

import numpy as np

from opmatrix.checks.bridge import Array, Tensor
from opmatrix.checks.ep import inputs
from opmatrix.checks.ep.cases import LowLatency
from opmatrix.checks.ep.inputs import BF16, FP8, Batch
from opmatrix.checks.ep.library import Rank
from opmatrix.checks.failures import CheckFailed
from opmatrix.reference.expert_parallel_bounds import fp8_scales, fp8_values, pair_rows, per_token_fp8
from opmatrix.reference.quantise import BLOCK, unpack_ue8m0

AXES = ("row", "channel")
# Two halves take turns in the buffer, so what an earlier round left in either differs from this round's.
DISTINCT_BATCHES = 3
_PAYLOAD_OPTIONS: dict[str, dict[str, Any]] = {
    "rounded-fp8": {"round_scale": True},
    "ue8m0": {"round_scale": True, "use_ue8m0": True},
    "per-token-fp8": {"num_per_channel": -1},
}


def round_trips(rank: Rank, case: LowLatency, buffer: Any = None) -> None:
    trial = rank.trial
    buffer = buffer or buffer_for(rank, case)
    batches = [inputs.draw(case, rank.count, trial.rng, turn) for turn in range(min(case.rounds, DISTINCT_BATCHES))]
    options = rank.need("low_latency_dispatch", **_PAYLOAD_OPTIONS.get(case.payload, {}))
    total = np.arange(case.local_experts, dtype=np.int32)
    if case.running_counts:
        running = trial.bridge.tensor(total)
        options.update(rank.need("low_latency_dispatch", cumulative_local_expert_recv_stats=running))
    if case.output == "zero-copy":
        rank.method(buffer, "get_next_low_latency_combine_buffer")
    for turn in range(case.rounds):
        batch = batches[turn % DISTINCT_BATCHES]
        _round_trip(rank, buffer, case, batch, options)
        total = total + batch.routing.received_counts(rank.index)
    if case.running_counts:
        with rank.judging():
            trial.exact("cumulative_local_expert_recv_stats", running, total, axes=["expert"])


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


def _round_trip(rank: Rank, buffer: Any, case: LowLatency, batch: Batch, options: dict[str, Any]) -> None:
    trial, routing = rank.trial, batch.routing
    x, topk_idx, weights = (
        trial.bridge.tensor(each[rank.index]) for each in (batch.x, routing.topk_idx, batch.weights)
    )
    outputs, handle = _dispatch_and_run_experts(rank, buffer, case, batch, x, topk_idx, options)
    outputs = trial.bridge.tensor(outputs)
    combined = _combine(rank, buffer, case, outputs, topk_idx, weights, handle)
    with rank.judging():
        trial.exact("input topk_idx after the call", topk_idx, routing.topk_idx[rank.index], bits=True)
        trial.exact("input topk_weights after the call", weights, batch.weights[rank.index], bits=True)
        mine = batch.only(rank.index)
        chosen = [rows for other in range(rank.count) for rows in mine.routing.low_latency_dispatch(other, mine.x)]
        results = [inputs.run_expert(expert, rows).astype(BF16) for expert, rows in enumerate(chosen)]
        expected = mine.routing.low_latency_combine(rank.index, results, batch.weights[rank.index])
        trial.within("combined_x", combined, *expected, dtype=BF16, axes=("token", "channel"))


def _dispatch_and_run_experts(
    rank: Rank, buffer: Any, case: LowLatency, batch: Batch, x: Tensor, topk_idx: Tensor, options: dict[str, Any]
) -> tuple[Any, Any]:
    """The experts' outputs and the handle. What arrived, which can take a gigabyte, is let go before the combine."""
    trial, routing = rank.trial, batch.routing
    arguments = dispatch_arguments(rank, x, topk_idx, case.max_tokens, routing.experts)
    received, counts, handle = completed(
        rank, buffer, case, "low_latency_dispatch", *arguments, results=5, use_fp8=case.payload != "bf16", **options
    )
    # Rows past an expert's count hold NaN, which a combine must never read.
    outputs = np.full((case.local_experts, rank.count * case.max_tokens, case.hidden), -1, np.int16).view(BF16)
    with rank.judging():
        trial.exact("input x after the call", x, batch.x[rank.index], bits=True)
        trial.exact("recv_count", counts, routing.received_counts(rank.index), dtype=np.int32, axes=["expert"])
        parts = _read(rank, case, received, outputs.shape)
        for local, rows in enumerate(routing.low_latency_dispatch(rank.index, batch.x)):
            in_order = _judge_rows(rank, case, rows, *(part[local, : len(rows)] for part in parts))
            outputs[local, : len(rows)] = inputs.run_expert(routing.experts_of(rank.index)[local], in_order)
    return outputs, handle


def _combine(
    rank: Rank, buffer: Any, case: LowLatency, x: Tensor, topk_idx: Tensor, weights: Tensor, handle: Any
) -> Any:
    tensor = rank.trial.bridge.tensor
    options: dict[str, Any] = {}
    if case.output == "out":
        options = rank.need("low_latency_combine", out=tensor(np.full((weights.shape[0], case.hidden), np.nan, BF16)))
    if case.output == "zero-copy":
        rank.call(buffer, "get_next_low_latency_combine_buffer", handle)[:] = x
        x, options = tensor(np.full(x.shape, np.nan, BF16)), {"zero_copy": True}
    [combined] = completed(
        rank, buffer, case, "low_latency_combine", x, topk_idx, weights, handle, results=3, **options
    )
    return options.get("out", combined)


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


def _judge_rows(rank: Rank, case: LowLatency, expected: Array, rows: Array, scales: Array | None = None) -> Array:
    """Compare one expert's rows as a multiset. Give the expected ones in the order of arrival."""
    if scales is None:
        in_order: Array = expected[pair_rows(rows, expected)]
        rank.trial.exact("an expert's rows in recv_x", rows, in_order, bits=True, axes=AXES)
        return in_order
    if case.payload == "per-token-fp8":
        peaks, codes = per_token_fp8(expected)
        order = pair_rows(_scaled(rows, scales), _scaled(codes.value, peaks))
        rank.trial.exact("FP8 scales, which are each token's peak", scales, peaks[order], axes=("row", "group"))
        rank.trial.within("FP8 codes", rows, codes.value[order], codes.bound[order], axes=AXES)
        return np.take(expected, order, axis=0)
    values = _scaled(rows, scales)
    in_order = expected[pair_rows(values, expected)]
    how: dict[str, Any] = {"round_scale": case.payload in ("rounded-fp8", "ue8m0")}
    rank.trial.within("FP8 scales", scales, *fp8_scales(in_order, **how), axes=("row", "group"))
    rank.trial.within("FP8 values", values, *fp8_values(in_order, **how), axes=AXES)
    return in_order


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
