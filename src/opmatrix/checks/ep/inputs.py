"""The tokens, routes and weights of all ranks. Every rank draws the same ones, and so knows what it must receive."""

from __future__ import annotations

from typing import Any, NamedTuple

import ml_dtypes
import numpy as np

from opmatrix.checks.bridge import Array
from opmatrix.checks.ep.cases import BUSY_EXPERTS, Traffic, round_up
from opmatrix.reference.expert_parallel import Routing

BF16 = ml_dtypes.bfloat16
FP8 = ml_dtypes.float8_e4m3fn
_DTYPES = {"bf16": BF16, "float16": np.float16, "float32": np.float32, "fp8-alone": FP8}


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
    routing = Routing([_route(case, rank, ranks, turn, rng) for rank in range(ranks)], ranks * case.local_experts)
    return along(routing, case, round_up(case.hidden, 8), rng)


def along(routing: Routing, case: Traffic, hidden: int, rng: np.random.Generator) -> Batch:
    """New tokens and weights on the same routes. Slots that select nothing have weights too, which must not count."""
    x = [_tokens(len(each), hidden, case.values, rng) for each in routing.topk_idx]
    return Batch(routing, x, [_weights(each.shape, case.weights, rng) for each in routing.topk_idx])


def random_payload(payload: str, tokens: int, hidden: int, rng: np.random.Generator) -> list[Array]:
    """One rank's rows for normal mode, and their scales if they have any."""
    rows = random_bits((tokens, hidden), _DTYPES.get(payload, FP8), rng)
    if payload in _DTYPES:
        return [rows]
    if "packed" in payload:
        return [rows, random_bits((tokens, -(-hidden // 512)), np.int32, rng)]
    groups = 1 if payload in ("fp8-per-token", "fp8-flat-scales") else -(-hidden // 128)
    return [rows, random_bits((tokens, groups), np.float32, rng)]


def random_bits(shape: tuple[int, ...], dtype: Any, rng: np.random.Generator) -> Array:
    """NaNs, infinities and subnormals among them: a dispatch copies bytes."""
    rows, width = shape
    size = rows * width * np.dtype(dtype).itemsize
    bits: Array = rng.bit_generator.random_raw(-(-size // 8)).view(np.uint8)[:size].view(dtype).reshape(shape)
    return bits


def run_expert(expert: int, rows: Array) -> Array:
    """Each expert turns and scales a row in its own way, so that no two outputs can stand in for each other."""
    return np.roll(rows, expert + 1, axis=1).astype(np.float32) * np.float32((-1) ** expert * (1 + expert % 7 / 8))


def _tokens(count: int, hidden: int, kind: str, rng: np.random.Generator) -> Array:
    """Each 128 channels have a size of their own: some are zero, and some lie below the floor of FP8's scale.

    A token's first 128 survive FP8, so that it can be told from the others, unless the whole token is zero.
    """
    groups = -(-hidden // 128)
    sizes = np.exp2(rng.integers(-3, 4, (count, groups, 1)))
    sizes[:, 1:] *= rng.choice([1, 2**-20, 0, 2**6], sizes[:, 1:].shape, p=[0.85, 0.05, 0.05, 0.05])
    if kind == "wide":
        exponents = rng.uniform(-90, 90, sizes.shape)
        exponents[:, 0] = np.abs(exponents[:, 0])
        sizes *= np.exp2(exponents) * (np.arange(count) % 7 != 3)[:, None, None]
    values = rng.random((count, groups, min(hidden, 128)), np.float32) - np.float32(0.5)
    values *= sizes.astype(np.float32)
    return values.reshape(count, groups * values.shape[2])[:, :hidden].astype(BF16)


def _weights(shape: tuple[int, ...], kind: str, rng: np.random.Generator) -> Array:
    weights = rng.uniform(0.1, 1, shape) * rng.choice([-1, 1], shape)
    if kind == "zeros":
        weights *= (rng.random(shape) < 0.6) & (np.arange(shape[0]) % 4 != 1)[:, None]
    if kind == "wide":
        weights *= np.exp2(rng.integers(-30, 16, shape))
    return np.ones(shape, np.float32) if kind == "ones" else weights.astype(np.float32)


def _route(case: Traffic, rank: int, ranks: int, turn: int, rng: np.random.Generator) -> Array:
    load, experts = rank + turn, np.arange(ranks * case.local_experts).reshape(ranks, -1)
    if case.choices:
        spelled = np.array(case.choices[load % len(case.choices)], np.int64).reshape(-1, case.top_k)
        return _without_repeats(np.where(spelled < 0, -1, spelled % experts.size))
    tokens = case.tokens[load % len(case.tokens)]
    unchosen = [(each - turn) % ranks for each in case.unchosen]
    busy = np.delete(experts, unchosen, axis=0)[:, BUSY_EXPERTS[case.busy_experts]].ravel()
    if case.pattern == "nowhere" or not len(busy) or any((each - load) % ranks == 0 for each in case.silent):
        return np.full((tokens, case.top_k), -1, np.int64)
    picks = _picks(case, tokens, busy // case.local_experts - rank, rng)
    return np.where(picks < 0, -1, busy[picks]).astype(np.int64)


def _picks(case: Traffic, tokens: int, owners: Array, rng: np.random.Generator) -> Array:
    """Places in the list of busy experts, or -1. `owners` has their ranks, counted from the sender's."""
    busy, top_k, order = len(owners), case.top_k, np.arange(tokens)
    if case.pattern == "repeated":
        return rng.integers(-1, busy, (tokens, 2))[:, rng.integers(2, size=top_k)]
    if case.pattern == "one-expert":
        return np.where(np.arange(top_k) == rng.integers(top_k, size=(tokens, 1)), busy - 1, -1)
    # Very many tokens share fewer routes, which are slow to draw.
    routes = min(tokens, 1024)
    preference = rng.random((routes, busy))
    if case.pattern == "crowded":
        preference[rng.random(routes) < 0.97, :top_k] -= 1
    if case.pattern in ("stay-home", "away"):
        preference[:, (owners == 0) == (case.pattern == "stay-home")] -= 1
    picks = np.full((routes, top_k), -1)
    picks[:, :busy] = preference.argsort(axis=1)[:, :top_k]
    if busy < top_k:
        picks = rng.permuted(picks, axis=1)
    if routes < tokens:
        picks = picks[rng.integers(routes, size=tokens)]
    if case.pattern == "holes":
        picks[(rng.random(picks.shape) < 0.35) | ((order % 5 == 0) & (tokens > 1))[:, None]] = -1
    if case.pattern == "runs":
        # Four runs of tokens take turns to go by one route and nowhere, so that whole channels are idle.
        runs = 4 * order // max(tokens, 1)
        picks = np.where(runs[:, None] % 2, -1, picks[np.minimum(runs, tokens - 1)])
    return picks


def _without_repeats(indices: Array) -> Array:
    """A router never picks an expert twice, and a low-latency kernel has no room for it."""
    earlier = np.tril(indices[:, :, None] == indices[:, None, :], k=-1).any(axis=2)
    return np.where(earlier, -1, indices)
