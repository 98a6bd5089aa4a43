"""Flash attention as the device computes it: float32 tiles, an online softmax, 16-bit operands for each product."""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np

from .problem import Array, Mask, Problem, spans

LOG2_E = math.log2(math.e)
SMALLEST_NORMAL = {"float16": 2.0**-14, "bfloat16": 2.0**-126}
# The cubic with which FA4 computes some of its exponentials, highest power first.
CUBIC_EXP2 = np.array([0.07711909, 0.22756439, 0.69514614, 1.0], np.float32)


@dataclass(frozen=True)
class Head:
    """The operands of one query head, widened to float32."""

    problem: Problem
    batch: int
    index: int
    kv_index: int
    q: Array
    k: Array
    v: Array
    mask: Mask


@dataclass(frozen=True)
class Kernel:
    block_q: int = 128
    block_k: int = 128
    causal_top_left: bool = False
    empty_lse: float = -math.inf
    # The running maximum moves only when a tile exceeds it by more than this many powers of two.
    rescale_threshold: float = 0.0
    cubic_exp: bool = False
    flush_subnormals: bool = False
    # With grouped queries, dk and dv are written for each query head and summed afterwards.
    rounds_each_head: bool = False

    def forward(self, problem: Problem) -> tuple[Array, Array]:
        """The output, and lse as [batch, head, query]."""
        batches, length, heads, _ = problem.q.shape
        out = np.full((batches, length, heads, problem.v.shape[3]), np.nan, problem.q.dtype)
        lse = np.full((batches, heads, length), np.nan, np.float32)
        # A device raises no floating-point exceptions.
        with np.errstate(all="ignore"):
            for head in self.heads(problem):
                for rows in self.row_tiles(head):
                    tile, lse[head.batch, head.index, rows] = self.attend(head, rows)
                    out[head.batch, rows, head.index] = self.store(tile, out.dtype)
        return out, lse

    def attend(self, head: Head, rows: slice) -> tuple[Array, Array]:
        height = rows.stop - rows.start
        peak = np.full((height, 1), -np.inf, np.float32)
        total = np.zeros((height, 1), np.float32)
        values = np.zeros((height, head.v.shape[1]), np.float32)
        for keys in reversed(self.key_tiles(head, rows)):
            scores = self.scores(head, rows, keys)
            tile_peak = scores.max(axis=1, keepdims=True)
            new_peak = np.where(tile_peak > peak + self.rescale_threshold, tile_peak, peak)
            shift = np.where(np.isinf(new_peak), np.float32(0), new_peak)
            weights = self.exp2(scores - shift)
            total, values = self.rescale(total, values, np.exp2(peak - shift))
            total += weights.sum(axis=1, keepdims=True)
            values += self.operand(weights * self.kept(head, rows, keys), head) @ head.v[keys]
            peak = new_peak
        return self.normalise(head, values, total, peak)

    def rescale(self, total: Array, values: Array, factor: Array) -> tuple[Array, Array]:
        return total * factor, values * factor

    def normalise(self, head: Head, values: Array, total: Array, peak: Array) -> tuple[Array, Array]:
        if head.problem.sink is not None:
            sink = np.float32(head.problem.sink[head.index]) * np.float32(LOG2_E)
            # As upstream, only an empty row takes the sink for its maximum. Far below the sink, the sum overflows.
            peak = np.where(np.isneginf(peak), sink, peak)
            total = total + np.exp2(sink - peak)
        # The real epilogues take a NaN sum for an empty row too.
        empty = (total == 0) | np.isnan(total)
        lse = np.where(empty, np.float32(self.empty_lse), peak / LOG2_E + np.log(total))
        return values * np.where(empty, np.float32(1), 1 / total), lse[:, 0]

    def backward(self, problem: Problem, out: Array, lse: Array, dout: Array) -> tuple[Array, Array, Array, Array]:
        """dq, dk, dv, and the sink's gradient in float32, from the rounded output that forward returned."""
        dq, dk, dv = (np.zeros(x.shape, np.float32) for x in (problem.q, problem.k, problem.v))
        dsink = np.zeros(problem.q.shape[2], np.float32)
        with np.errstate(all="ignore"):
            for head in self.heads(problem):
                b, h = head.batch, head.index
                upstream = dout[b, :, h].astype(np.float32)
                delta = self.delta(out[b, :, h].astype(np.float32), upstream)
                # An empty row's probabilities must come out as 0, whichever infinity marks it.
                row_lse = np.where(np.isinf(lse[b, h]), np.float32(np.inf), lse[b, h])[:, None]
                dq[b, :, h], head_dk, head_dv = self.gradients(head, upstream, row_lse, delta)
                self.add_head(dk, head, head_dk)
                self.add_head(dv, head, head_dv)
                if problem.sink is not None:
                    dsink[h] -= (np.exp(np.float32(problem.sink[h]) - row_lse) * delta).sum()
            return self.store(dq, out.dtype), self.store(dk, out.dtype), self.store(dv, out.dtype), dsink

    def delta(self, out: Array, upstream: Array) -> Array:
        return np.asarray((out * upstream).sum(axis=1, keepdims=True))

    def gradients(self, head: Head, upstream: Array, lse: Array, delta: Array) -> tuple[Array, Array, Array]:
        dq, dk, dv = np.zeros_like(head.q), np.zeros_like(head.k), np.zeros_like(head.v)
        for rows in self.row_tiles(head):
            for keys in self.key_tiles(head, rows):
                kept = self.kept(head, rows, keys)
                weights = np.exp2(self.scores(head, rows, keys) - lse[rows] * LOG2_E)
                dscores = self.operand(weights * (upstream[rows] @ head.v[keys].T * kept - delta[rows]), head)
                dq[rows] += dscores @ head.k[keys]
                dk[keys] += dscores.T @ head.q[rows]
                dv[keys] += self.operand(weights * kept, head).T @ upstream[rows]
        return dq * head.problem.scale, dk * head.problem.scale, dv

    def add_head(self, total: Array, head: Head, part: Array) -> None:
        total[head.batch, :, head.kv_index] += self.operand(part, head) if self.rounds_each_head else part

    def heads(self, problem: Problem) -> Iterator[Head]:
        for b, h in np.ndindex(problem.q.shape[0], problem.q.shape[2]):
            kv = self.shared_head(h, problem.q.shape[2], problem.k.shape[2])
            q, k, v = (x.astype(np.float32) for x in (problem.q[b, :, h], problem.k[b, :, kv], problem.v[b, :, kv]))
            yield Head(problem, b, h, kv, q, k, v, self.mask(problem, b, h))

    def shared_head(self, index: int, heads: int, shared: int) -> int:
        return index // (heads // shared)

    def mask(self, problem: Problem, batch: int, head: int) -> Mask:
        rows, keys = problem.q.shape[1], problem.k.shape[1]
        diagonal = (0 if self.causal_top_left else keys - rows) if problem.causal else None
        if problem.indices is None:
            no_spans = np.zeros((0, keys), np.int32)
            return Mask(no_spans, no_spans, diagonal, None)
        index = self.shared_head(head, problem.q.shape[2], problem.indices.shape[1])
        blocks = None if problem.block_mask is None else problem.block_mask[batch, index]
        return Mask(*spans(problem.indices[batch, index], problem.causal, rows), diagonal, blocks)

    def row_tiles(self, head: Head) -> list[slice]:
        return [slice(first, min(first + self.block_q, len(head.q))) for first in range(0, len(head.q), self.block_q)]

    def key_tiles(self, head: Head, rows: slice) -> list[slice]:
        return head.mask.key_tiles(rows, self.block_k)

    def scores(self, head: Head, rows: slice, keys: slice) -> Array:
        """Scaled and masked, in powers of two."""
        scores = head.q[rows] @ head.k[keys].T * np.float32(head.problem.scale * LOG2_E)
        return np.where(head.mask.hidden(rows, keys), np.float32(-np.inf), scores)

    def exp2(self, x: Array) -> Array:
        if not self.cubic_exp:
            return np.asarray(np.exp2(x))
        clamped = np.maximum(x, -127)
        whole = np.floor(clamped)
        power = np.polyval(CUBIC_EXP2, clamped - whole) * np.exp2(np.maximum(whole, -126))
        return np.asarray(power * (whole > -127))

    def kept(self, head: Head, rows: slice, keys: slice) -> Array | float:
        """Dropout's factor. Backward draws the same one again. The random stream is not the device's."""
        rate = head.problem.dropout
        if not rate:
            return 1.0
        random = np.random.default_rng([*head.problem.seed, head.batch, head.index, rows.start, keys.start])
        survives = random.random((rows.stop - rows.start, keys.stop - keys.start)) >= rate
        return np.asarray(survives / np.float32(1 - rate), np.float32)

    def operand(self, x: Array, head: Head) -> Array:
        """A float32 value as a tensor core receives it."""
        return self.narrow(x, head.problem.q.dtype).astype(np.float32)

    def store(self, x: Array, dtype: np.dtype[Any]) -> Array:
        return self.narrow(x, dtype)

    def narrow(self, x: Array, dtype: np.dtype[Any]) -> Array:
        if self.flush_subnormals:
            x = np.where(np.abs(x) < SMALLEST_NORMAL[dtype.name], np.float32(0), x)
        return x.astype(dtype)


KERNELS = {
    "FA2": Kernel(block_k=64, causal_top_left=True, empty_lse=math.inf, rounds_each_head=True),
    # flash_mask's own kernel on Hopper follows the same conventions.
    "FA3": Kernel(),
    "FA4": Kernel(rescale_threshold=8.0, cubic_exp=True),
}
