"""The mask families of the FlashMask paper, as `startend_row_indices`."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from numpy.typing import ArrayLike, NDArray

from opmatrix.errors import UsageError
from opmatrix.reference.attention_visibility import Visibility, check_indices

__all__ = [
    "MAX_PICTURE_PAIRS",
    "Mask",
    "band",
    "causal",
    "causal_blockwise",
    "causal_document",
    "document",
    "full",
    "global_sliding_window",
    "packed_requests",
    "prefix_lm_causal",
    "prefix_lm_document",
    "qk_sparse",
    "random_eviction",
    "shared_question",
    "sliding_window",
    "stack",
]

MAX_PICTURE_PAIRS = 2**26


@dataclass(frozen=True)
class Mask:
    """The two arguments that make a mask. `indices` is int32 [batch, head, key, 1, 2 or 4]."""

    indices: NDArray[np.int32]
    causal: bool

    def picture(self, queries: int | None = None) -> NDArray[np.bool_]:
        """True where a query sees a key, as [batch, head, query, key]. `queries` defaults to the number of keys."""
        batches, heads, keys, _ = self.indices.shape
        queries = _rows(keys, queries)
        check_indices(self.indices, self.causal, queries)
        if batches * heads * queries * keys > MAX_PICTURE_PAIRS:
            raise UsageError(f"A picture holds at most {MAX_PICTURE_PAIRS:,} pairs. Draw a smaller mask.")
        picture = np.empty((batches, heads, queries, keys), bool)
        for where in np.ndindex(batches, heads):
            rules = Visibility(queries, keys, self.indices[where], self.causal)
            picture[where] = ~rules.hidden(slice(0, queries), slice(0, keys))
        return picture


def stack(grid: Sequence[Sequence[Mask]]) -> Mask:
    """Join single masks of one form and length: `grid[batch][head]`."""
    forms = {(len(row), mask.causal, mask.indices.shape) for row in grid for mask in row}
    if len(forms) != 1 or not all(grid):
        raise UsageError("Stack masks of one length and one form (causal, columns), as many for each batch entry.")
    rows = [np.concatenate([mask.indices for mask in row], axis=1) for row in grid]
    return Mask(np.concatenate(rows), grid[0][0].causal)


def full(keys: int, queries: int | None = None) -> Mask:
    """Hides nothing."""
    return _mask(False, np.full(_count("keys", keys), _rows(keys, queries)), 0)


def causal(keys: int, queries: int | None = None) -> Mask:
    """Hides nothing but what causality hides."""
    return _mask(True, np.full(_count("keys", keys), _rows(keys, queries)))


def sliding_window(length: int, window: int) -> Mask:
    """Each row sees `window` keys, its own among them. Paddle's `window_size=w` shows w + 1."""
    return _mask(True, np.minimum(_positions(length) + _count("window", window), length))


def band(length: int, left: int, right: int) -> Mask:
    """Row i sees keys i - left to i + right."""
    j = _positions(length)
    return _mask(
        False, np.minimum(j + _count("left", left, 0) + 1, length), np.maximum(j - _count("right", right, 0), 0)
    )


def causal_document(lengths: Sequence[int]) -> Mask:
    """Causal within each document."""
    return _mask(True, _documents(lengths)[1])


def document(lengths: Sequence[int]) -> Mask:
    """Each row sees its whole document."""
    starts, ends = _documents(lengths)
    return _mask(False, ends, starts)


def shared_question(documents: Sequence[Sequence[int]]) -> Mask:
    """Each document is (question, answer, answer, ...) lengths. An answer sees the question and itself."""
    ends = _documents([part for parts in documents for part in parts])[1]
    starts, document_ends = _documents([sum(parts) for parts in documents])
    in_question = ends == ends[starts]
    return _mask(True, np.where(in_question, document_ends, ends))


def global_sliding_window(length: int, global_tokens: int, left: int, right: int) -> Mask:
    """A band, in which the first `global_tokens` positions also see everything and are seen by all."""
    below, above = band(length, left, right).indices[0, 0].T
    is_global = _positions(length) < _count("global_tokens", global_tokens, 0)
    hides_above = above > global_tokens
    return _mask(False, np.where(is_global, length, below), length, global_tokens * hides_above, above * hides_above)


def causal_blockwise(lengths: Sequence[int]) -> Mask:
    """Causal blocks that do not see each other, except the last, which sees all before it."""
    starts, ends = _documents(lengths)
    hides = ends < starts[-1]
    return _mask(True, np.where(hides, ends, ends[-1]), np.where(hides, starts[-1], ends[-1]))


def prefix_lm_document(documents: Sequence[tuple[int, int]]) -> Mask:
    """Each document is (prefix, length). Its prefix is seen by the whole document; the rest is causal."""
    lengths = [length for _, length in documents]
    starts, ends = _documents(lengths)
    prefixes = np.repeat([_count("prefix", prefix, 0) for prefix, _ in documents], lengths)
    j = np.arange(len(ends))
    return _mask(False, ends, np.where(j < starts + prefixes, starts, j))


def prefix_lm_causal(length: int, prefix: int) -> Mask:
    """One document with a prefix."""
    return prefix_lm_document([(prefix, length)])


def qk_sparse(length: int, dropped: Sequence[tuple[int, int]]) -> Mask:
    """Causal. The keys of each dropped span (start, end) are hidden from the rows of that span."""
    j = _positions(length)
    starts, ends = np.full(length, length), np.full(length, length)
    for start, end in dropped:
        if not 0 <= start <= end <= length:
            raise UsageError(f"The span ({start}, {end}) must satisfy 0 <= start <= end <= {length}.")
        starts[start:end], ends[start:end] = j[start:end], end
    return _mask(True, starts, ends)


def random_eviction(length: int, seed: int = 0) -> Mask:
    """Causal. Each key is evicted at a random later row."""
    return _mask(True, np.random.default_rng(seed).integers(_positions(length) + 1, length + 1))


def packed_requests(requests: Sequence[tuple[int, int]]) -> Mask:
    """FastDeploy's mask. Each request is (queries, keys), and is causal with its last query on its last key."""
    lengths = [keys for _, keys in requests]
    _, key_ends = _documents(lengths)
    queries = np.array([_count("queries", queries) for queries, _ in requests])
    query_ends = np.repeat(np.cumsum(queries), lengths)
    keys_left = key_ends - np.arange(len(key_ends))
    return _mask(False, query_ends, query_ends - np.minimum(keys_left, np.repeat(queries, lengths)))


def _mask(is_causal: bool, *columns: ArrayLike) -> Mask:
    return Mask(np.stack(np.broadcast_arrays(*columns), axis=-1).astype(np.int32)[None, None], is_causal)


def _count(name: str, value: int, least: int = 1) -> int:
    if not isinstance(value, int | np.integer) or value < least:
        raise UsageError(f"{name} must be a whole number of at least {least}, not {value!r}.")
    return int(value)


def _rows(keys: int, queries: int | None) -> int:
    return keys if queries is None else _count("queries", queries, 0)


def _positions(length: int) -> NDArray[np.int64]:
    return np.arange(_count("length", length), dtype=np.int64)


def _documents(lengths: Sequence[int]) -> tuple[NDArray[np.int64], NDArray[np.int64]]:
    """For each position, where its document starts and ends."""
    _count("the number of documents", len(lengths))
    sizes = np.array([_count("each length", length) for length in lengths])
    ends = np.cumsum(sizes)
    return np.repeat(ends - sizes, sizes), np.repeat(ends, sizes)
