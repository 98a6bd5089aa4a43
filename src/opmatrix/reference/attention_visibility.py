"""Which keys each query sees, and a walk over the score matrix that leaves out what is hidden."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

import numpy as np
from numpy.typing import NDArray

from opmatrix.errors import UsageError

Array = NDArray[Any]
Keys = slice | Array

# Also the tile of `block_mask`.
TILE = 128
# The most scores held at once: 8 MiB in float64.
STRIP_PAIRS = 2**20


class Visibility:
    """The mask of one head. Each rule hides, in key column j, the rows first[j] <= i < last[j]."""

    def __init__(
        self,
        queries: int,
        keys: int,
        indices: Array | None = None,
        causal: bool = False,
        *,
        top_left: bool = False,
        block_mask: Array | None = None,
    ) -> None:
        self.queries, self.keys, self.block_mask = queries, keys, block_mask
        top, bottom = np.zeros(keys, np.int32), np.full(keys, queries, np.int32)
        self.rules: list[tuple[Array, Array]] = []
        if causal:
            self.rules.append((top, np.arange(keys, dtype=np.int32) - (0 if top_left else keys - queries)))
        if indices is not None:
            x = [np.ascontiguousarray(column, np.int32) for column in indices.T]
            if len(x) == 1:
                self.rules += [(x[0], bottom)]
            elif causal:
                self.rules += [(x[0], x[1])]
            elif len(x) == 2:
                self.rules += [(x[0], bottom), (top, x[1])]
            else:
                self.rules += [(x[0], x[1]), (x[2], x[3])]
        self.live = self._live_tiles()

    def hidden(self, rows: slice, keys: Keys) -> Array:
        i = np.arange(rows.start, rows.stop, dtype=np.int32)[:, None]
        j = np.arange(keys.start, keys.stop) if isinstance(keys, slice) else keys
        hidden = np.zeros((len(i), len(j)), bool)
        for first, last in self.rules:
            hidden |= (i >= first[keys]) & (i < last[keys])
        if self.block_mask is not None:
            hidden |= self.block_mask[i // TILE, j // TILE] == 0
        return hidden

    def of_rows(self, rows: Array) -> Array:
        """The same mask for these rising rows alone, as indices of four columns that need no causality."""
        assert self.block_mask is None
        edges = np.zeros((self.keys, 4), np.int32)
        for column, edge in enumerate(edge for rule in self.rules for edge in rule):
            edges[:, column] = np.searchsorted(rows, edge)
        return edges

    def strips(self) -> Iterator[tuple[slice, Keys]]:
        """Bands of rows, each with all the keys that its rows may see. Rows that see no tile are left out."""
        for tile, live in enumerate(self.live):
            columns = np.flatnonzero(live.repeat(TILE)[: self.keys])
            if not len(columns):
                continue
            unbroken = columns[-1] - columns[0] + 1 == len(columns)
            keys = slice(int(columns[0]), int(columns[-1]) + 1) if unbroken else columns
            height, end = min(TILE, STRIP_PAIRS // len(columns)), min((tile + 1) * TILE, self.queries)
            for start in range(tile * TILE, end, height):
                yield slice(start, min(start + height, end)), keys

    def pairs(self) -> int:
        """How many scores the walk computes, counting whole tiles."""
        return int(self.live.sum()) * min(TILE, self.queries) * min(TILE, self.keys)

    def viewers(self) -> Array:
        """For each key, an upper limit on the number of rows that see it."""
        return np.asarray(np.repeat(np.minimum(self.live.sum(axis=0) * TILE, self.queries), TILE)[: self.keys])

    def _live_tiles(self) -> Array:
        """False for each tile that one rule hides whole."""
        tops = np.arange(0, self.queries, TILE)[:, None]
        bottoms = np.minimum(tops + TILE, self.queries)
        lefts = np.arange(0, self.keys, TILE)
        live = np.ones((len(tops), len(lefts)), bool)
        for first, last in self.rules:
            live &= (np.maximum.reduceat(first, lefts) > tops) | (np.minimum.reduceat(last, lefts) < bottoms)
        return live if self.block_mask is None else live & (self.block_mask != 0)


def check_indices(indices: Array, causal: bool, queries: int) -> None:
    if indices.ndim != 4 or indices.dtype.kind not in "iu":
        raise UsageError(
            f"startend_row_indices must be integers of shape [batch, head, key, columns], "
            f"not {indices.dtype} {list(indices.shape)}."
        )
    forms = (1, 2) if causal else (2, 4)
    if indices.shape[3] not in forms:
        raise UsageError(
            f"With causal={causal}, startend_row_indices has {forms[0]} or {forms[1]} columns, not {indices.shape[3]}."
        )
    if indices.size and (indices.min() < 0 or indices.max() > queries):
        raise UsageError(
            f"startend_row_indices holds query rows, so it must lie in [0, {queries}]; "
            f"found {indices.min()} to {indices.max()}. Clip it: kernels disagree about other values."
        )
