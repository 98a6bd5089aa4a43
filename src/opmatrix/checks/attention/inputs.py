"""The arrays of a case, and what the reference makes of them."""

from __future__ import annotations

import importlib
import math
from collections.abc import Iterator
from typing import Any

import numpy as np
from numpy.random import Generator

from opmatrix.checks.attention.cases import Case
from opmatrix.checks.attention.layouts import shared_axes
from opmatrix.checks.attention.values import KINDS, Values
from opmatrix.checks.bridge import Array
from opmatrix.reference import masks
from opmatrix.reference.attention import Attention, Call, attention
from opmatrix.reference.attention_visibility import TILE, Keys, Visibility

# Large, yet finite in every product: a correct kernel multiplies hidden values by zero.
GARBAGE = 1000.0
# How far a sink may lie above a row's best score. FA4 overflows from 88.7, less the 5.5 by which its maximum may lag.
SINK_REACH = 80
# The kinds of values are made for scales and groups up to these. Beyond them, q, k or dout shrinks to fit float16.
_PLAIN_SCALE, _PLAIN_GROUP = 0.5, 16
# Where a count or a kernel's buffer may run out. A sample has the rows beside each.
_LIMITS = [2**bits for bits in range(6, 18)]


class Inputs:
    def __init__(self, case: Case, rng: Generator) -> None:
        self.case = case
        self.q, self.k, self.v, self.dout = _draw_values(case, rng)
        self.indices = _draw_indices(case, rng)
        self.block_mask = None
        if case.block_mask:
            tiles = (case.batch, case.mask_heads, -(-case.queries // TILE), -(-case.keys // TILE))
            self.block_mask = (rng.permutation(math.prod(tiles)).reshape(tiles) % 3 != 1).astype(np.int32)
        for mask in (self.indices, self.block_mask):
            if mask is not None:
                _share(mask, shared_axes(case.mask_layout, is_mask=True))
        self.sink = rng.normal(2, 2, case.heads).astype(_dtype(case.sink_dtype)) if case.sink else None
        self._meant_indices = self.indices if case.window_size is None else _window_indices(case, case.window_size)
        # The rows that are judged.
        self.rows = sample(case.queries, case.sampled, rng) if case.sampled else np.arange(case.queries)
        self._share_values()
        if case.sampled:
            self.dout[:, np.setdiff1d(np.arange(case.queries), self.rows)] = 0
        else:
            self._put_garbage_in_padding(rng)
            self._share_values()
        # [batch, head, query]: the rows that see a key, and whose scores all lie out of the sink's reach.
        self.far_below_sink = np.zeros((case.batch, case.heads, len(self.rows)), bool)
        if self.sink is not None:
            ceiling = self._best_scores() + SINK_REACH
            if not case.distant_sink:
                self.sink = _at_most(self.sink, ceiling.min(axis=(0, 2)))
            self.far_below_sink = self.sink.astype(np.float32)[:, None] > ceiling
        self._expected: dict[tuple[bool, bool], Attention] = {}
        self.is_exact = case.values == "exact" and math.log2(case.scale).is_integer() and not case.sink

    @property
    def arrays(self) -> dict[str, Array]:
        """What the call is given, by the names of its arguments."""
        masks = {"startend_row_indices": self.indices, "block_mask": self.block_mask}
        others = {"learnable_sink": self.sink, "dout": self.dout if self.case.backward else None}
        every = {"q": self.q, "k": self.k, "v": self.v, **masks, **others}
        return {name: array for name, array in every.items() if array is not None}

    def expected(self, top_left: bool, exact: bool = False) -> Attention:
        """With the judged rows only. The others add nothing to dk and dv."""
        case = self.case
        if (top_left, exact) not in self._expected:
            self._expected[top_left, exact] = attention(
                self.q[:, self.rows],
                self.k,
                self.v,
                self._mask_of_sample(top_left) if case.sampled else self._meant_indices,
                causal=case.family.causal and not case.sampled,
                softmax_scale=case.softmax_scale,
                block_mask=self.block_mask,
                learnable_sink=self.sink,
                dout=self.dout[:, self.rows] if case.backward else None,
                top_left=top_left,
                exact=exact,
            )
        return self._expected[top_left, exact]

    def _mask_of_sample(self, top_left: bool) -> Array:
        case, given = self.case, self._meant_indices
        found = np.empty((case.batch, 1 if given is None else given.shape[1], case.keys, 4), np.int32)
        for where in np.ndindex(found.shape[:2]):
            indices = None if given is None else given[where]
            mask = Visibility(case.queries, case.keys, indices, case.family.causal, top_left=top_left)
            found[where] = mask.of_rows(self.rows)
        return found

    def _share_values(self) -> None:
        """Elements that lie at one place in memory are equal."""
        for name in ("q", "k", "v", "dout"):
            _share(getattr(self, name), shared_axes(self.case.layouts[name]))
        if self.case.fused == "v-in-k":
            self.v[...] = self.k[..., : self.v.shape[3]]

    def _put_garbage_in_padding(self, rng: Generator) -> None:
        """Padding is each row that sees no key and each key that no row sees, however causality is aligned."""
        case = self.case
        used_rows, used_keys = np.zeros(self.q.shape[:3], bool), np.zeros(self.k.shape[:3], bool)
        for top_left in {False, case.alignment_matters}:
            for batch, head, kv_head, rows, keys, visible in self._strips(top_left):
                used_rows[batch, rows, head] |= visible.any(axis=1)
                used_keys[batch, keys, kv_head] |= visible.any(axis=0)
        for name, used in (("q", used_rows), ("dout", used_rows), ("k", used_keys), ("v", used_keys)):
            array, axes = getattr(self, name), shared_axes(case.layouts[name])[:3]
            unused = np.broadcast_to(~used.any(axis=axes, keepdims=True), used.shape)
            array[unused] = rng.uniform(-GARBAGE, GARBAGE, (np.count_nonzero(unused), array.shape[3]))

    def _best_scores(self) -> Array:
        """Each row's highest score, as [batch, head, query]. A row that sees no key gets +inf, and so sets no limit."""
        case, q, k = self.case, self.q.astype(np.float32), self.k.astype(np.float32)
        best = np.full((case.batch, case.heads, case.queries), -np.inf)
        for batch, head, kv_head, rows, keys, visible in self._strips(top_left=False):
            scores = q[batch, rows, head] @ k[batch, keys, kv_head].T * case.scale
            best[batch, head, rows] = scores.max(axis=1, where=visible, initial=-np.inf)
        return np.where(np.isinf(best), np.inf, best)

    def _strips(self, top_left: bool) -> Iterator[tuple[int, int, int, slice, Keys, Array]]:
        """The batch entry, head, key head, rows and keys of each strip of the scores, and which of them are visible."""
        case = self.case
        call = Call(
            self.q, self.k, self.v, self._meant_indices, case.family.causal, top_left, block_mask=self.block_mask
        )
        for batch, head in np.ndindex(case.batch, case.heads):
            mask = call.visibility(batch, head)
            for rows, keys in mask.strips():
                yield batch, head, head * case.kv_heads // case.heads, rows, keys, ~mask.hidden(rows, keys)


def sample(length: int, count: int, rng: Generator) -> Array:
    """Rising positions: both ends, those beside each limit, and one from each of `count` equal stretches."""
    edges = np.add.outer([0, *_LIMITS, length - 1], [-1, 0, 1]).ravel()
    drawn = ((np.arange(count) + rng.random(count)) * length / count).astype(int)
    return np.union1d(edges[(edges >= 0) & (edges < length)], drawn)


def _share(array: Array, axes: tuple[int, ...]) -> None:
    if axes:
        array[...] = array[tuple(slice(1 if axis in axes else None) for axis in range(4))].copy()


def _at_most(values: Array, limit: Array) -> Array:
    """In the values' own 16 bits. A limit is first lowered by more than rounding can raise it."""
    return np.minimum(values.astype(np.float64), limit * (1 - np.sign(limit) * 2.0**-7)).astype(values.dtype)


def _draw_values(case: Case, rng: Generator) -> list[Array]:
    dim, value_dim = case.dims
    rows, keys = (case.batch, case.queries, case.heads), (case.batch, case.keys, case.kv_heads)
    shapes = [(*rows, dim), (*keys, dim), (*keys, value_dim), (*rows, value_dim)]
    scale = min(case.scale, _PLAIN_SCALE)
    values = Values(rng, case.dtype, scale, *(rng.standard_normal(shape, np.float32) for shape in shapes))
    KINDS[case.values](values)
    if scale < case.scale:
        values.q *= scale / case.scale
        values.dout *= scale / case.scale
    if case.heads > _PLAIN_GROUP * case.kv_heads:
        values.dout /= _PLAIN_GROUP
    return [x.astype(_dtype(case.dtype)) for x in (values.q, values.k, values.v, values.dout)]


def _draw_indices(case: Case, rng: Generator) -> Array | None:
    if (draw := case.family.draw) is None:
        return None
    grid = [[draw(rng, case.queries, case.keys) for _ in range(case.mask_heads)] for _ in range(case.batch)]
    # The paper's families are square. With fewer queries they lose their last rows.
    indices = np.minimum(masks.stack(grid).indices, case.queries)
    if case.idle != "nothing":
        entries = indices if case.idle == "batch" else indices.swapaxes(0, 1)
        entries[rng.integers(len(entries))] = [0, case.queries, 0, 0][: case.family.columns]
    return indices


def _window_indices(case: Case, size: int | tuple[int, int]) -> Array:
    left, right = (size, size) if isinstance(size, int) else size
    mask = masks.sliding_window(case.keys, left + 1) if case.family.causal else masks.band(case.keys, left, right)
    return masks.stack([[mask]] * case.batch).indices


def _dtype(name: str) -> np.dtype[Any]:
    # ml_dtypes is slow to import, and listing the checks does not need it.
    return np.dtype(importlib.import_module("ml_dtypes").bfloat16 if name == "bfloat16" else name)
