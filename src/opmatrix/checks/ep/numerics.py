"""The checks that build on the two modes' round trips: a buffer's life, and one whole MoE layer."""

from __future__ import annotations

import dataclasses
import math
from typing import Any

import numpy as np

from opmatrix.checks.bridge import Array
from opmatrix.checks.ep import inputs, low_latency, normal
from opmatrix.checks.ep.cases import LowLatency, Normal, Traffic
from opmatrix.checks.ep.inputs import BF16, Batch
from opmatrix.checks.ep.library import Rank, forget_buffers
from opmatrix.checks.failures import CheckFailed, NotRun
from opmatrix.checks.gemm.library import Library
from opmatrix.reference import gemm
from opmatrix.reference.expert_parallel_bounds import sum_bound
from opmatrix.reference.quantise import BLOCK, PER_BLOCK, Quantised, dequantise, pack_ue8m0, quantise


def both_modes(rank: Rank, case: LowLatency) -> None:
    """Prefill and decode take turns on one buffer, with a cleaning between them."""
    for _ in range(2):
        buffer = low_latency.buffer_for(rank, case, mixed=True)
        low_latency.round_trips(rank, case, buffer)
        normal.round_trips(rank, Normal(), buffer)


def new_shapes_without_cleaning(rank: Rank, case: LowLatency) -> None:
    if rank.trial.subject.backend == "real" and rank.is_built_in:
        raise NotRun("the built-in may predate https://github.com/deepseek-ai/DeepEP/pull/313, and would then hang")
    larger = dataclasses.replace(case, hidden=max(case.hidden, 4096), spare=8)
    buffer = low_latency.buffer_for(rank, larger)
    for shape in (case, larger, case):
        low_latency.round_trips(rank, shape, buffer)


def destroy(rank: Rank, case: Normal) -> None:
    rank.method(rank.buffer_class, "destroy")
    options = rank.need("__init__", explicitly_destroy=True)
    if rank.rdma_bytes():
        forget_buffers()
    for _ in range(2):
        buffer = rank.trial.call(rank.buffer_class, rank.group, rank.nvl_bytes(), rank.rdma_bytes(), **options)
        normal.round_trips(rank, case, buffer)
        rank.call(buffer, "destroy")


def rare_corruption(rank: Rank, case: LowLatency) -> None:
    """A race needs many rounds and many experts to show. A fake has none, so a few of each rehearse the check."""
    if rank.trial.subject.backend == "fake":
        case = dataclasses.replace(case, rounds=min(case.rounds, 2), top_k=min(case.top_k, 2))
    rank.trial.note(rounds=case.rounds)
    low_latency.round_trips(rank, case)


def prefill(rank: Rank, case: Normal) -> None:
    """The caller quantises, sorts what arrives by expert, and applies the weights before the combine."""
    trial, tensor = rank.trial, rank.trial.bridge.tensor
    layer = _Layer(rank, case, "contiguous")
    buffer = rank.normal_buffer()
    layout, _ = normal.laid_out(rank, buffer, layer.batch.routing, layer.topk_idx)
    options = {"topk_idx": layer.topk_idx, "topk_weights": layer.weights, "expert_alignment": BLOCK, **layout}
    x, indices, weights, counts, handle, _ = rank.call(
        buffer, "dispatch", tuple(map(tensor, layer.x)), results=6, **options
    )
    codes, scales, indices, weights = (trial.bridge.array(part) for part in (*x, indices, weights))

    rows, slots, owners = _sort_by_expert(indices, counts)
    total = np.zeros(codes.shape, np.float32)
    if len(rows):
        products = tensor(np.full((len(rows), case.hidden), np.nan, BF16))
        a = (
            tensor(codes[rows]),
            trial.bridge.column_major(pack_ue8m0(scales[rows]) if layer.packs else scales[rows], align=4),
        )
        trial.call(layer.multiply, a, layer.local_matrices(), products, tensor(owners))
        terms = trial.bridge.array(products).astype(np.float32) * weights[rows, slots, None]
        np.add.at(total, rows[owners >= 0], terms[owners >= 0])
    combined = rank.call(buffer, "combine", tensor(total.astype(BF16)), handle, results=3)[0]
    layer.judge(combined, rounded_on_each_rank=True)


def decode(rank: Rank, case: LowLatency) -> None:
    """The dispatch quantises, its results go straight into the masked GEMM, and the combine applies the weights."""
    trial, tensor = rank.trial, rank.trial.bridge.tensor
    layer = _Layer(rank, case, "masked")
    # The oldest deep_gemm wants an expert's rows to fill whole tiles.
    slots = math.lcm(BLOCK, 4 * rank.count) // rank.count
    case = dataclasses.replace(case, spare=-case.most_tokens % slots)
    experts = layer.batch.routing.experts
    buffer = rank.low_latency_buffer(case.max_tokens, case.hidden, experts)
    x = tensor(dequantise(layer.x).astype(BF16))
    arguments = low_latency.dispatch_arguments(rank, x, layer.topk_idx, case.max_tokens, experts)
    packs = layer.packs and rank.takes("low_latency_dispatch", "use_ue8m0")
    options = {"round_scale": True, "use_ue8m0": True} if packs else {}
    a, counts, handle = low_latency.completed(
        rank, buffer, case, "low_latency_dispatch", *arguments, results=5, **options
    )
    products = tensor(np.full((case.local_experts, rank.count * case.max_tokens, case.hidden), np.nan, BF16))
    trial.call(layer.multiply, a, layer.local_matrices(), products, counts, case.max_tokens)
    [combined] = low_latency.completed(
        rank, buffer, case, "low_latency_combine", products, layer.topk_idx, layer.weights, handle, results=3
    )
    layer.judge(combined, rounded_on_each_rank=False)


class _Layer:
    """One rank's inputs, and each expert's square matrix: one band of 128 rows, repeated at different scales."""

    def __init__(self, rank: Rank, case: Traffic, task: str) -> None:
        self.rank, rng = rank, rank.trial.rng
        self.deep_gemm = Library(rank.trial.subject.sibling("deep_gemm"))
        self.multiply = self.deep_gemm.subject.function(*self.deep_gemm.names(task))
        # As in production: some builds cannot pack block scales themselves. The first generation has no packing.
        self.packs = self.deep_gemm.blackwell and not self.deep_gemm.has_only_the_old_name(task)
        self.batch: Batch = inputs.draw(case, rank.count, rng)
        self.topk_idx = rank.trial.bridge.tensor(self.batch.routing.topk_idx[rank.index])
        self.weights = rank.trial.bridge.tensor(self.batch.weights[rank.index])
        self.x = [_quantised(x.shape, (1, BLOCK), rng) for x in self.batch.x][rank.index]
        self.gains = np.exp2(rng.integers(-2, 3, (self.batch.routing.experts, case.hidden // BLOCK))).astype("f4")
        self._seed = int(rng.integers(2**32))

    def band(self, expert: int) -> Quantised:
        return _quantised((BLOCK, self.x.codes.shape[1]), PER_BLOCK, np.random.default_rng([self._seed, expert]))

    def local_matrices(self) -> tuple[Any, ...]:
        bands = {expert: self.band(expert) for expert in self.batch.routing.experts_of(self.rank.index)}
        codes = np.stack([np.tile(band.codes, (self.gains.shape[1], 1)) for band in bands.values()])
        scales = np.stack([self.gains[expert, :, None] * band.scales for expert, band in bands.items()])
        bridge = self.rank.trial.bridge
        if self.packs:
            return bridge.tensor(codes), bridge.column_major(pack_ue8m0(scales.repeat(BLOCK, axis=1)), align=4)
        return bridge.tensor(codes), bridge.tensor(scales)

    def judge(self, combined: Any, *, rounded_on_each_rank: bool) -> None:
        """Against a dense layer that knows nothing of ranks: each token times its experts' matrices, weighted."""
        trial, routing = self.rank.trial, self.batch.routing
        indices, weights = routing.topk_idx[self.rank.index], self.batch.weights[self.rank.index]
        total, magnitude, error = np.zeros((3, *self.x.codes.shape))
        for expert in np.unique(indices[indices >= 0]):
            product = gemm.dense(self.x, self.band(expert), accumulator=self.deep_gemm.gpu)
            value, bound = (np.kron(self.gains[expert], part) for part in (product.value, product.bound))
            weight = np.where(indices == expert, weights, 0).sum(axis=1, keepdims=True, dtype=np.float64)
            total += weight * value
            magnitude += np.abs(weight) * (np.abs(value) + bound)
            error += np.abs(weight) * bound
        terms = indices.shape[1] + routing.ranks
        if rounded_on_each_rank:
            error += sum_bound(magnitude, magnitude, terms, BF16)
        error += sum_bound(np.abs(total) + error, magnitude + error, terms, BF16, routing.ranks > 8)
        with self.rank.judging():
            axes = ("token", "channel")
            trial.within("the layer's output", combined, total, error, dtype=BF16, axes=axes, uncalibrated=True)


def _quantised(shape: tuple[int, ...], block: tuple[int, int], rng: np.random.Generator) -> Quantised:
    """Every block peaks at 448 times a power of two, so a correct quantiser finds these codes and scales again."""
    codes, scales = quantise(rng.standard_normal(shape, np.float32), block)
    return Quantised(codes, np.exp2(rng.integers(-9, -6, scales.shape)).astype(np.float32))


def _sort_by_expert(indices: Array, counts: list[int]) -> tuple[Array, Array, Array]:
    """For each row of the GEMM: the received row, its slot, and its expert or -1 for padding."""
    rows, slots = np.zeros((2, sum(counts)), np.int64)
    owners = np.full(sum(counts), -1, np.int32)
    for expert, count in enumerate(counts):
        chosen = np.nonzero(indices == expert)
        if count % BLOCK or count < len(chosen[0]):
            raise CheckFailed(f"expert {expert} has {len(chosen[0])} rows, but its aligned count is {count}")
        span = slice(sum(counts[:expert]), sum(counts[:expert]) + len(chosen[0]))
        (rows[span], slots[span]), owners[span] = chosen, expert
    return rows, slots, owners
