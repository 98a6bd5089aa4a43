"""The tokens, routes and weights of all ranks. Every rank draws the same ones, and so knows what it must receive."""

from __future__ import annotations

from typing import Any, NamedTuple

import ml_dtypes
import numpy as np

from opmatrix.checks.bridge import Array
from opmatrix.checks.ep.cases import Traffic
from opmatrix.reference.expert_parallel import Routing

BF16 = ml_dtypes.bfloat16
FP8 = ml_dtypes.float8_e4m3fn


class Batch(NamedTuple):
    routing: Routing
    x: list[Array]
    weights: list[Array]

    def only(self, rank: int) -> Batch:
        """With the other ranks' tokens left out. A combine on `rank` does not depend on them."""

        def kept(arrays: list[Array]) -> list[Array]:
            return [array if source == rank else array[:0] for source, array in enumerate(arrays)]

        return Batch(Routing(kept(self.routing.topk_idx), self.routing.experts), kept(self.x), kept(self.weights))


def draw(case: Traffic, ranks: int, rng: np.random.Generator, turn: int = 0) -> Batch:
    """Each later `turn` passes the ranks' loads round by one, so that a buffer meets new counts."""
    experts = ranks * case.local_experts
    indices = [_route(case, rank, (rank + turn), experts, rng) for rank in range(ranks)]
    x = [_tokens(len(each), case.hidden, rng) for each in indices]
    # Slots that select nothing have weights too, which must not count.
    weights = [(rng.uniform(0.1, 1, each.shape) * rng.choice([-1, 1], each.shape)).astype("f4") for each in indices]
    return Batch(Routing(indices, experts), x, weights)


def random_bits(shape: tuple[int, ...], dtype: Any, rng: np.random.Generator) -> Array:
    """NaNs, infinities and subnormals among them: a dispatch copies bytes."""
    rows, width = shape
    bits: Array = rng.integers(256, size=(rows, width * np.dtype(dtype).itemsize), dtype=np.uint8).view(dtype)
    return bits


def run_expert(expert: int, rows: Array) -> Array:
    """Each expert turns and scales a row in its own way, so that no two outputs can stand in for each other."""
    return np.roll(rows.astype(np.float32), expert + 1, axis=1) * np.float32((-1) ** expert * (1 + expert % 7 / 8))


def run_local_experts(rows: Array, indices: Array, weights: Array, experts: range) -> Array:
    """What a rank does between a normal dispatch and its combine: the weighted sum over its own experts."""
    total = np.zeros(rows.shape, np.float32)
    for slot, local in sorted({(int(slot), int(indices[row, slot])) for row, slot in np.argwhere(indices >= 0)}):
        chosen = indices[:, slot] == local
        total[chosen] += weights[chosen, slot, None] * run_expert(experts[local], rows[chosen])
    return total.astype(BF16)


def _tokens(count: int, hidden: int, rng: np.random.Generator) -> Array:
    """Each 128 channels have a size of their own: some are zero, and some lie below the floor of FP8's scale."""
    sizes = np.exp2(rng.integers(-3, 4, (count, hidden // 128, 1)))
    sizes[:, 1:] *= rng.choice([1, 2**-20, 0, 2**6], sizes[:, 1:].shape, p=[0.85, 0.05, 0.05, 0.05])
    values = rng.random((count, hidden // 128, 128), np.float32) - np.float32(0.5)
    values *= sizes
    return values.reshape(count, hidden).astype(BF16)


def _route(case: Traffic, rank: int, load: int, experts: int, rng: np.random.Generator) -> Array:
    if case.choices:
        spelled = np.array(case.choices[load % len(case.choices)], np.int64).reshape(-1, case.top_k)
        return _without_repeats(np.where(spelled < 0, -1, spelled % experts))
    tokens = case.tokens[load % len(case.tokens)]
    if case.pattern == "repeated":
        return rng.integers(-1, experts, (tokens, 2))[:, rng.integers(2, size=case.top_k)]
    preference = rng.random((tokens, max(experts, case.top_k)))
    if case.pattern == "crowded":
        preference[rng.random(tokens) < 0.97, : case.top_k] -= 1
    if case.pattern == "stay-home":
        preference[:, rank * case.local_experts : (rank + 1) * case.local_experts] -= 1
    indices = preference.argsort(axis=1)[:, : case.top_k].astype(np.int64)
    indices[indices >= experts] = -1
    if case.pattern == "holes":
        indices[(rng.random(indices.shape) < 0.35) | (np.arange(tokens) % 5 == 0)[:, None]] = -1
    if case.pattern in ("nowhere", "one-expert"):
        indices[:] = -1
    if case.pattern == "one-expert":
        indices[np.arange(tokens), rng.integers(case.top_k, size=tokens)] = experts - 1
    return indices


def _without_repeats(indices: Array) -> Array:
    """A router never picks an expert twice, and a low-latency kernel has no room for it."""
    earlier = np.tril(indices[:, :, None] == indices[:, None, :], k=-1).any(axis=2)
    return np.where(earlier, -1, indices)
