"""A case's numbers, and what the reference expects of them."""

from __future__ import annotations

import math
from collections.abc import Iterator
from dataclasses import dataclass, replace
from itertools import accumulate
from typing import Any

import ml_dtypes
import numpy as np

from opmatrix.checks.gemm.cases import Case
from opmatrix.checks.gemm.values import KINDS, Kind, Wanted
from opmatrix.reference import gemm, tensor_core
from opmatrix.reference.quantise import BLOCK, FP8, Array, Quantised, count_blocks, with_row_scales

# With more terms, a sum of exact inputs could need more bits than float32 has.
_MOST_EXACT_TERMS = 16384
# A sampled case repeats its data after this many groups, rows and blocks. They are prime, so that an index which
# wraps round at a power of two still finds other data.
_PERIODS = 7, 263, 17
_RANDOM_SAMPLES = 96


@dataclass(frozen=True)
class Problem:
    """`layout` holds each row's group for a contiguous call, and the sizes of the groups for the others."""

    case: Case
    a: Quantised
    b: Quantised
    addend: Array | None
    layout: Array
    shape: tuple[int, ...]
    alignment: int = BLOCK

    @property
    def dtype(self) -> np.dtype[np.generic]:
        return _dtype(self.case)

    @property
    def defined_rows(self) -> Array:
        if self.case.call == "masked":
            return np.arange(self.shape[-2]) < self.layout[:, None]
        return self.layout >= 0 if self.case.call == "contiguous" else np.ones(self.shape[:-1], bool)

    def expected(self, accumulator: str) -> gemm.Expected:
        if self.case.call == "contiguous":
            return gemm.contiguous(self.a, self.b, self.layout, accumulator=accumulator)
        if self.case.call == "masked":
            return gemm.masked(self.a, self.b, self.layout, accumulator=accumulator)
        if self.case.call == "k-grouped":
            return gemm.k_grouped(self.a, self.b, self.layout.tolist(), self.addend, accumulator=accumulator)
        return gemm.dense(self.a, self.b, self.addend, accumulator=accumulator, output=self.case.output)

    def sample(self, rng: np.random.Generator) -> tuple[Array, Array]:
        """Rows and columns of d: at the ends, beside each power of two, where groups end, and some by chance."""
        defined = self.defined_rows
        ends = np.nonzero(defined & ~np.roll(defined, -1, axis=-1))[-1]
        changes = np.flatnonzero(np.diff(self.layout)) if self.case.call == "contiguous" else ends
        rows = _some(np.flatnonzero(defined.any(axis=tuple(range(defined.ndim - 1)))), rng)
        return np.unique(np.concatenate([rows, ends, changes])), _some(np.arange(self.shape[-1]), rng)

    def part(self, rows: Array, columns: Array) -> Problem:
        """The problem whose d is these rows and columns, which are sorted."""
        a, b = (
            Quantised(*(each[..., kept, :] for each in with_row_scales(operand)))
            for operand, kept in ((self.a, rows), (self.b, columns))
        )
        addend = None if self.addend is None else np.broadcast_to(self.addend, self.shape)[..., rows[:, None], columns]
        layout = self.layout[rows] if self.case.call == "contiguous" else self.layout
        layout = np.searchsorted(rows, layout) if self.case.call == "masked" else layout
        return replace(self, a=a, b=b, addend=addend, layout=layout, shape=(*self.shape[:-2], len(rows), len(columns)))

    def modelled(self, gpu: str, most_products: int) -> Iterator[tuple[Any, Array]]:
        """Places in a float32 d, spread evenly, and the bits that the hardware model gives there."""
        case, side = self.case, max(1, math.isqrt(most_products // max(1, self.case.depth)))
        rows, columns = (np.arange(0, size, count_blocks(size, side) or 1) for size in (case.m, case.n))
        part = self.part(rows, columns)
        start = np.broadcast_to(0 if part.addend is None else part.addend, part.shape)
        ks = case.groups or (case.k,)
        for group, (k, end) in enumerate(zip(ks, accumulate(ks), strict=True)):
            which = (group,) * bool(case.groups)
            blocks = slice((end - k) // BLOCK, count_blocks(end))
            left, right = ((codes[:, end - k : end], scales[:, blocks]) for codes, scales in (part.a, part.b))
            yield (*which, *np.ix_(rows, columns)), tensor_core.product(left, right, start[which], gpu=gpu)


def draw(case: Case, rng: np.random.Generator, *, power_of_two: bool, alignment: int = BLOCK) -> Problem:
    """`alignment` is the multiple on which each group of a contiguous call starts."""
    layout = _indices(case, alignment, rng) if case.call == "contiguous" else np.array(case.groups, np.int32)
    count = len(case.groups)
    rows = {"contiguous": (len(layout),), "masked": (count, case.m)}.get(case.call, (case.m,))
    columns = (count, case.n) if case.call in ("contiguous", "masked") else (case.n,)
    shape = (count, case.m, case.n) if case.call == "k-grouped" else (*rows, case.n)

    kind, height = KINDS[case.values], 1 if case.b_scales_per_row else BLOCK
    a, b = (
        _repeating(kind, wanted) if case.sampled else kind.draw(wanted)
        for wanted in (
            Wanted(rng, (*rows, case.depth), 1, power_of_two, case.widths[0]),
            Wanted(rng, (*columns, case.depth), height, power_of_two, case.widths[1]),
        )
    )
    if kind.exact and case.depth > _MOST_EXACT_TERMS:
        a.codes[..., :-1][..., rng.permutation(case.depth - 1) >= _MOST_EXACT_TERMS - 1] = 0

    addend = None
    if case.add:
        size = shape[-1:] if case.add == "bias" else shape
        drawn = (min(math.prod(size), math.prod(_PERIODS)),) if case.sampled else size
        # Only a float32 c holds the odd integers above 256, so a c that passes through bfloat16 shows.
        values = rng.integers(-1000, 1000, drawn) if kind.exact else 8 * rng.standard_normal(drawn)
        addend = np.resize((values * kind.takes_addend).astype(np.float32).astype(_dtype(case)), size)
    problem = Problem(case, a, b, addend, layout, shape, alignment)
    if case.call in ("contiguous", "masked"):
        _spoil(a.codes, ~problem.defined_rows, rng)
    return problem


def _dtype(case: Case) -> np.dtype[np.generic]:
    return np.dtype(ml_dtypes.bfloat16 if case.output == "bfloat16" else np.float32)


def _repeating(kind: Kind, wanted: Wanted) -> Quantised:
    """Drawing costs far more than copying. Exact values are cheap, and some are exact only if K does not repeat."""
    groups, rows, blocks = _PERIODS
    periods = (groups, rows, wanted.shape[-1] if kind.exact else blocks * wanted.width)[-len(wanted.shape) :]
    codes, scales = kind.draw(wanted._replace(shape=tuple(map(min, wanted.shape, periods))))
    return Quantised(_tiled(codes, wanted.shape), _tiled(scales, wanted.scale_shape))


def _tiled(array: Array, shape: tuple[int, ...]) -> Array:
    for axis in reversed(range(array.ndim)):
        if array.shape[axis] != shape[axis]:
            array = array.take(np.arange(shape[axis]) % array.shape[axis], axis)
    return array


def _some(indices: Array, rng: np.random.Generator) -> Array:
    is_kept = rng.random(len(indices)) < _RANDOM_SAMPLES / max(1, len(indices))
    is_kept[:8] = is_kept[-8:] = True
    kept: Array = indices[is_kept | (indices & (indices - 1) == 0) | (indices & (indices + 1) == 0)]
    return kept


def _indices(case: Case, alignment: int, rng: np.random.Generator) -> Array:
    runs = [[group] * size + [-1] * (-size % alignment) for group, size in enumerate(case.groups)]
    spare = [-1] * (count_blocks(case.m, alignment) * alignment)
    indices = np.array([index for run in [*runs, spare] for index in run], np.int32)
    if case.cut:
        indices = indices[: np.flatnonzero(indices >= 0).max(initial=-1) + 1]
    if case.order == "shuffled":
        # A cut tile stays last, so that the case alone decides the shapes.
        whole = len(indices) - len(indices) % alignment
        indices[:whole] = rng.permutation(indices[:whole].reshape(-1, alignment)).ravel()
    return indices


def _spoil(codes: Array, padding: Array, rng: np.random.Generator) -> None:
    """Any codes, NaN among them. The scales stay valid, because Blackwell packs those of the padding too."""
    count = int(padding.sum())
    garbage = rng.integers(256, size=(min(count, _PERIODS[1]), codes.shape[-1]), dtype=np.uint8).view(FP8)
    codes[padding] = _tiled(garbage, (count, codes.shape[-1]))
