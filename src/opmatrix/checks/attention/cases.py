"""What a case can say: its family of masks, its kind of values, and the sizes and options of the call.

Mask edges are drawn to fall on and beside tile edges.
"""

from __future__ import annotations

import itertools
import math
from collections.abc import Callable, Collection
from dataclasses import dataclass

import numpy as np
from numpy.random import Generator

from opmatrix.checks.attention.layouts import FUSED, LAYOUTS
from opmatrix.checks.attention.values import KINDS
from opmatrix.checks.model import fields_to_show
from opmatrix.errors import UsageError
from opmatrix.reference import masks
from opmatrix.reference.attention import MAX_ELEMENTS, MAX_PAIRS, MAX_TOKENS, SINK_TYPES
from opmatrix.reference.attention_bounds import FORMATS
from opmatrix.reference.masks import Mask

# Every kernel's tiles are multiples of this.
EDGE = 64

MAX_DIM = 576
# Beyond these, the gradients of some kinds of values overflow float16.
SCALES = (2.0**-6, 2.0)
# The inputs that can take a gradient.
TRAINED = ("q", "k", "v", "learnable_sink")


@dataclass(frozen=True)
class Family:
    """`draw(rng, queries, keys)` gives one head's mask. Without it, the call has no startend_row_indices."""

    causal: bool
    columns: int = 0
    draw: Callable[[Generator, int, int], Mask] | None = None


def _point(rng: Generator, low: int, high: int) -> int:
    """From low to high inclusive; half the time within one of a tile edge."""
    point = int(rng.integers(low, high + 1))
    if rng.random() < 0.5:
        point = max(1, round(point / EDGE)) * EDGE + int(rng.integers(-1, 2))
    return point if low <= point <= high else int(rng.integers(low, high + 1))


def _edges(rng: Generator, length: int, pieces: int = 4) -> list[int]:
    return sorted({0, length, *(_point(rng, 1, length) for _ in range(pieces - 1))})


def _lengths(rng: Generator, length: int, pieces: int = 4) -> list[int]:
    return [end - start for start, end in itertools.pairwise(_edges(rng, length, pieces))]


def _reach(rng: Generator, length: int) -> int:
    return _point(rng, 1, max(1, min(length // 2, 1024)))


def _powers_of_two(rng: Generator, queries: int, keys: int) -> Mask:
    """Documents of 1, 2, 4 ... 128 tokens, in which equal weights are exact in 16 bits."""
    lengths: list[int] = []
    for power in itertools.cycle(range(8)):
        if not (left := keys - sum(lengths)):
            break
        lengths.append(1 << min(power, left.bit_length() - 1))
    return masks.document(lengths)


def _short_lengths(rng: Generator, length: int) -> list[int]:
    """About 200 tokens each, so that the work grows no faster than the sequence."""
    return _lengths(rng, length, 2 + length // 200)


def _padded(rng: Generator, queries: int, keys: int) -> Mask:
    """Causal documents, then padding: rows that see nothing and keys that nobody sees."""
    used = _point(rng, 1, max(1, min(queries, keys) * 2 // 3))
    ends = masks.causal_document(_lengths(rng, used, 3)).indices
    return Mask(np.pad(ends, [(0, 0), (0, 0), (0, keys - used), (0, 0)], constant_values=used), True)


def _requests(rng: Generator, queries: int, keys: int) -> Mask:
    """FastDeploy's batch: one decoding step, then prefills. Spare keys are the requests' caches."""
    shared = min(queries, keys)
    fresh = [1, *_lengths(rng, shared - 1, 3)] if shared > 1 else [1]
    cached = rng.multinomial(keys - shared, np.full(len(fresh), 1 / len(fresh)))
    return masks.packed_requests([(new, new + int(old)) for new, old in zip(fresh, cached, strict=True)])


def _arbitrary(causal: bool, order: list[int]) -> Family:
    """Any ordered indices. Runs of columns share them, so that whole tiles are hidden, and some columns stray."""

    def draw(rng: Generator, queries: int, keys: int) -> Mask:
        runs = _lengths(rng, keys, 5)
        rows = np.repeat([[_point(rng, 0, queries) for _ in order] for _ in runs], runs, axis=0)
        strays = rng.random(keys) < rng.choice([0, 0.02, 0.5])
        rows[strays] = rng.integers(0, queries + 1, (int(strays.sum()), len(order)))
        return Mask(np.sort(rows)[:, order].astype(np.int32)[None, None], causal)

    return Family(causal, len(order), draw)


FAMILIES = {
    "none": Family(False),
    "none-causal": Family(True),
    "full": Family(False, 2, lambda rng, queries, keys: masks.full(keys, queries)),
    "causal": Family(True, 1, lambda rng, queries, keys: masks.causal(keys, queries)),
    "sliding-window": Family(True, 1, lambda rng, _, keys: masks.sliding_window(keys, _reach(rng, keys))),
    "band": Family(False, 2, lambda rng, _, keys: masks.band(keys, _reach(rng, keys), _reach(rng, keys))),
    "causal-document": Family(True, 1, lambda rng, _, keys: masks.causal_document(_lengths(rng, keys))),
    "document": Family(False, 2, lambda rng, _, keys: masks.document(_lengths(rng, keys))),
    "short-documents": Family(False, 2, lambda rng, _, keys: masks.document(_short_lengths(rng, keys))),
    "short-causal-documents": Family(True, 1, lambda rng, _, keys: masks.causal_document(_short_lengths(rng, keys))),
    "shared-question": Family(
        True, 1, lambda rng, _, keys: masks.shared_question([_lengths(rng, n) for n in _lengths(rng, keys, 2)])
    ),
    "global-window": Family(
        False, 4, lambda rng, _, keys: masks.global_sliding_window(keys, *(_reach(rng, keys // 2) for _ in range(3)))
    ),
    "causal-blockwise": Family(True, 2, lambda rng, _, keys: masks.causal_blockwise(_lengths(rng, keys))),
    "prefix-document": Family(
        False, 2, lambda rng, _, keys: masks.prefix_lm_document([(_point(rng, 0, n), n) for n in _lengths(rng, keys)])
    ),
    "prefix-causal": Family(False, 2, lambda rng, _, keys: masks.prefix_lm_causal(keys, _reach(rng, keys))),
    "qk-sparse": Family(
        True, 2, lambda rng, _, keys: masks.qk_sparse(keys, list(itertools.pairwise(_edges(rng, keys, 5)))[1::2])
    ),
    "random-eviction": Family(True, 1, lambda rng, _, keys: masks.random_eviction(keys, int(rng.integers(2**32)))),
    "requests": Family(False, 2, _requests),
    "padded": Family(True, 1, _padded),
    "powers-of-two": Family(False, 2, _powers_of_two),
    "all-hidden": Family(False, 2, lambda rng, _, keys: masks.full(keys, queries=0)),
    # The order turns sorted rows into LTS, LTE, UTS, UTE.
    "any-causal-1": _arbitrary(True, [0]),
    "any-causal-2": _arbitrary(True, [0, 1]),
    "any-2": _arbitrary(False, [1, 0]),
    "any-4": _arbitrary(False, [2, 3, 0, 1]),
}


@dataclass(frozen=True)
class Case:
    queries: int = 128
    keys: int = 128
    mask: str = "none"
    values: str = "normal"
    dtype: str = "bfloat16"
    batch: int = 1
    heads: int = 1
    kv_heads: int = 1
    mask_heads: int = 1
    dim: int = 64
    # None is `dim`.
    value_dim: int | None = None
    softmax_scale: float | None = None
    window_size: int | tuple[int, int] | None = None
    block_mask: bool = False
    sink: bool = False
    lse: bool = True
    backward: bool = True
    # Short for the layout "row-gaps" of q, k and v.
    strided: bool = False
    # The framework's deterministic mode is on, and the call must repeat bit for bit.
    deterministic: bool = False
    # The sink stays as drawn, however far above a row's scores that is.
    distant_sink: bool = False
    sink_dtype: str = "bfloat16"
    q_layout: str = "contiguous"
    k_layout: str = "contiguous"
    v_layout: str = "contiguous"
    dout_layout: str = "contiguous"
    # Of the indices, and of block_mask.
    mask_layout: str = "contiguous"
    fused: str = "separate"
    # After backward, both passes run once more, and these inputs take no gradient.
    frozen: tuple[str, ...] = ()
    # The mask hides everything in one "batch" entry, or for one "head".
    idle: str = "nothing"
    # After backward, forward runs once more without gradients, and with the other choice of `lse`.
    inference: bool = False
    # Above 0, only that many rows are judged, and those beside a limit. The other rows have a cotangent of 0.
    sampled: int = 0

    def __post_init__(self) -> None:
        self._check_fields()
        self._check_combination()
        self._check_layouts()
        longest, widest = max(self.queries, self.keys), max(self.dims)
        elements = self.batch * max(self.queries * self.heads, self.keys * self.kv_heads) * widest
        pairs = self.batch * self.heads * (self.sampled or self.queries) * self.keys
        _need(
            longest <= MAX_TOKENS and elements <= MAX_ELEMENTS and pairs <= MAX_PAIRS,
            f"a case has at most {MAX_TOKENS:,} tokens, {MAX_ELEMENTS:,} elements in a tensor "
            f"and {MAX_PAIRS:,} query-key pairs",
        )

    def __repr__(self) -> str:
        shown = fields_to_show(self, "queries", "keys", "mask", "values", "dtype", "dim")
        return ", ".join(f"{name}={value}" for name, value in shown.items())

    @property
    def family(self) -> Family:
        return FAMILIES[self.mask]

    @property
    def dims(self) -> tuple[int, int]:
        return self.dim, self.dim if self.value_dim is None else self.value_dim

    @property
    def scale(self) -> float:
        return self.softmax_scale or 1 / math.sqrt(self.dim)

    @property
    def masked(self) -> bool:
        """Whether the kernel gets indices, from the caller or from Paddle's `window_size`."""
        return self.family.draw is not None or self.window_size is not None

    @property
    def alignment_matters(self) -> bool:
        return self.family.causal and self.queries != self.keys

    @property
    def layouts(self) -> dict[str, str]:
        own = {"q": self.q_layout, "k": self.k_layout, "v": self.v_layout}
        operands = dict.fromkeys(own, "row-gaps") if self.strided else own
        return {**operands, "dout": self.dout_layout, "mask": self.mask_layout}

    def _check_fields(self) -> None:
        choices: dict[str, Collection[str]] = {
            "mask": FAMILIES,
            "values": KINDS,
            "dtype": FORMATS,
            "sink_dtype": SINK_TYPES,
            "fused": FUSED,
            "idle": ("nothing", "batch", "head"),
            **{f"{name}_layout": LAYOUTS for name in self.layouts},
        }
        for name, valid in choices.items():
            _need(getattr(self, name) in valid, f"{name} must be one of {', '.join(valid)}")
        _need(_whole(self.sampled, 0), "sampled must be a whole number")
        _need(
            isinstance(self.frozen, tuple) and all(name in TRAINED for name in self.frozen),
            f"frozen must be a list of names from {', '.join(TRAINED)}",
        )
        for name in ("queries", "keys", "batch", "heads", "kv_heads", "mask_heads"):
            _need(_whole(getattr(self, name), 1), f"{name} must be a whole number of at least 1")
        for name in ("block_mask", "sink", "lse", "backward", "strided", "deterministic", "distant_sink", "inference"):
            _need(isinstance(getattr(self, name), bool), f"{name} must be true or false")
        _need(
            all(_whole(dim, 8) and dim % 8 == 0 and dim <= MAX_DIM for dim in self.dims),
            f"dim and value_dim must be multiples of 8, at most {MAX_DIM}",
        )
        scale, (least, most) = self.softmax_scale, SCALES
        _need(
            scale is None or (isinstance(scale, float) and least <= scale <= most),
            f"softmax_scale must lie between {least} and {most}",
        )
        if self.window_size is not None:
            sides = self.window_size if isinstance(self.window_size, tuple) else (self.window_size, self.window_size)
            _need(
                len(sides) == 2 and all(_whole(side, 0) and side <= MAX_TOKENS for side in sides),
                f"window_size must be a whole number up to {MAX_TOKENS:,}, or a pair of them",
            )

    def _check_combination(self) -> None:
        _need(self.heads % self.kv_heads == 0, "kv_heads must divide heads")
        _need(self.mask_heads in (1, self.kv_heads, self.heads), "mask_heads must be 1, kv_heads or heads")
        _need(
            self.window_size is None or (self.family.draw is None and self.queries == self.keys),
            "window_size needs equal lengths and the mask none or none-causal",
        )
        _need(
            not self.block_mask or (self.family.draw and self.dims == (128, 128) and not self.deterministic),
            "block_mask needs a mask with indices, dim 128 and deterministic off",
        )
        _need(self.sink or not self.distant_sink, "distant_sink needs sink")
        _need(self.idle == "nothing" or self.family.draw, "idle needs a mask with indices")
        _need({*TRAINED[: 3 + self.sink]} - {*self.frozen}, "not every input can be frozen: use inference")
        _need(self.backward or not (self.frozen or self.inference), "frozen and inference need backward")
        _need(
            not (self.sampled and (self.sink or self.block_mask or self.dout_layout == "one-number")),
            "sampled does not go with sink, block_mask or a dout of one number",
        )

    def _check_layouts(self) -> None:
        own = (self.q_layout, self.k_layout, self.v_layout)
        _need(not self.strided or set(own) == {"contiguous"}, "strided leaves q, k and v no layout of their own")
        _need(
            all(self.layouts[name] == "contiguous" for name in FUSED[self.fused]),
            "a fused tensor has no layout of its own",
        )
        _need(
            self.fused != "v-in-k" or (self.dims[1] <= self.dim and ("k" in self.frozen) == ("v" in self.frozen)),
            "v-in-k needs a value_dim of at most dim, and k and v both frozen or neither",
        )


def _whole(value: object, least: int) -> bool:
    return type(value) is int and value >= least


def _need(holds: object, rule: str) -> None:
    if not holds:
        raise UsageError(rule)
