"""FP8 GEMM in float64, from the very codes and scales that the kernel gets, with a bound for each element.

An operand is a pair (codes, scales) of NumPy arrays. `accumulator` is "hopper", "hopper-worst-case", "blackwell" or
"float32", and `output` is the kernel's "bfloat16" or "float32".
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from itertools import accumulate
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import ArrayLike

from opmatrix.errors import UsageError, choose
from opmatrix.reference.gemm_bounds import ACCUMULATORS, ROUNDOFF, error_bound
from opmatrix.reference.quantise import Array, Quantised, dequantise, width_of, with_row_scales

__all__ = [
    "MAX_ELEMENTS",
    "MAX_PRODUCTS",
    "Expected",
    "contiguous",
    "dense",
    "k_grouped",
    "masked",
    "refuse_if_too_large",
]

MAX_PRODUCTS = 2**39
MAX_ELEMENTS = 2**28

Operand = tuple[Array, Array]
_PANEL_ROWS = 2048
_CACHED_ELEMENTS = 2**15


class Expected(NamedTuple):
    """A correct kernel has |d - value| <= bound wherever `defined` is True. All three have the shape of d."""

    value: Array
    bound: Array
    defined: Array


def dense(
    a: Operand, b: Operand, c: ArrayLike | None = None, *, accumulator: str = "hopper", output: str = "bfloat16"
) -> Expected:
    """C + A @ B.T for a [M, K] and b [N, K]. `c` is [M, N], or a bias [N]."""
    left, right = _operands(a, b, "[M, K]", "[N, K]")
    (m, k), n = left.codes.shape, len(right.codes)
    result = _Result((m, n), m * n * k, max(m, n) * k, accumulator, output)
    result.fill(slice(None), left, right, _addend(c, (m, n)))
    return result.expected


def contiguous(a: Operand, b: Operand, indices: ArrayLike, *, accumulator: str = "hopper") -> Expected:
    """Row i of a [M, K] times matrix indices[i] of b [G, N, K]. Rows whose index is -1 are undefined."""
    left, right = _operands(a, b, "[M, K]", "[G, N, K]")
    m, (groups, n, k) = len(left.codes), right.codes.shape
    owners = _integers("indices", indices, m, -1, groups - 1)
    result = _Result((m, n), int((owners >= 0).sum()) * n * k, max(m, n) * k, accumulator, "bfloat16")
    for group in np.unique(owners[owners >= 0]):
        rows = owners == group
        result.fill(rows, _take(left, rows), _take(right, group))
    return result.expected


def masked(a: Operand, b: Operand, counts: ArrayLike, *, accumulator: str = "hopper") -> Expected:
    """The first counts[g] rows of each matrix of a [G, M, K] times that of b [G, N, K]. The rest is undefined."""
    left, right = _operands(a, b, "[G, M, K]", "[G, N, K]")
    (groups, m, k), n = left.codes.shape, right.codes.shape[1]
    if len(right.codes) != groups:
        raise UsageError(f"a has {groups} groups and b has {len(right.codes)}. Give both the same G.")
    sizes = _integers("counts", counts, groups, 0, m)
    result = _Result((groups, m, n), int(sizes.sum()) * n * k, max(m, n) * k, accumulator, "bfloat16")
    for group in np.flatnonzero(sizes):
        rows = (group, slice(sizes[group]))
        result.fill(rows, _take(left, rows), _take(right, group))
    return result.expected


def k_grouped(
    a: Operand, b: Operand, ks: Sequence[int], c: ArrayLike | None = None, *, accumulator: str = "hopper"
) -> Expected:
    """C[g] plus the product over the next ks[g] columns of a [M, K] and b [N, K], in a float32 d [G, M, N]."""
    left, right = _operands(a, b, "[M, K]", "[N, K]")
    (m, k), n = left.codes.shape, len(right.codes)
    sizes = _integers("ks", ks, np.size(ks), 0, k).tolist()
    step = max(width_of(left), width_of(right))
    if sum(sizes) != k or any(size % step for size in sizes):
        raise UsageError(f"ks is {sizes}. Pass multiples of {step} that add up to K, which is {k}.")
    result = _Result((len(sizes), m, n), m * n * k, max(m, n) * k, accumulator, "float32")
    addend = _addend(c, (len(sizes), m, n))
    for group, (size, end) in enumerate(zip(sizes, accumulate(sizes), strict=True)):
        one, other = (_columns(operand, end - size, end) for operand in (left, right))
        result.fill(group, one, other, None if addend is None else addend[group])
    return result.expected


def refuse_if_too_large(products: int, elements: int) -> None:
    """`elements` counts the largest of the output and one matrix of each operand."""
    if products > MAX_PRODUCTS or elements > MAX_ELEMENTS:
        raise UsageError(
            f"This GEMM has {products:,} products and a matrix of {elements:,} elements; the reference takes at most "
            f"{MAX_PRODUCTS:,} and {MAX_ELEMENTS:,}. Check some of the rows of A or B at a time."
        )


class _Result:
    """An output that starts undefined and is filled in, a group at a time."""

    def __init__(self, shape: tuple[int, ...], products: int, elements: int, accumulator: str, output: str) -> None:
        refuse_if_too_large(products, max(int(np.prod(shape)), elements))
        self.accumulator = choose("accumulator", accumulator, ACCUMULATORS)
        self.output = choose("output", output, ROUNDOFF)
        self.expected = Expected(np.zeros(shape), np.zeros(shape), np.zeros(shape, bool))

    def fill(self, where: Any, a: Quantised, b: Quantised, addend: Array | None = None) -> None:
        value, bound = self.expected.value[where], self.expected.bound[where]
        with np.errstate(all="ignore"):
            self._compute(value, bound, a, b, addend)
        if not value.size:
            return
        if not np.isfinite(bound.max()):
            raise UsageError(
                "This GEMM has no bound: a defined row holds NaN or infinity, or the sums overflow float32. "
                "Check the codes, the scales and c."
            )
        # A mask selects a copy. For a view, NumPy skips these.
        self.expected.value[where], self.expected.bound[where], self.expected.defined[where] = value, bound, True

    def _compute(self, value: Array, bound: Array, a: Quantised, b: Quantised, addend: Array | None) -> None:
        k = a.codes.shape[1]
        lefts, rights = (_Panels(each, ACCUMULATORS[self.accumulator].as_aligned) for each in (a, b))
        for columns, right, right_sizes in rights:
            for rows, left, left_sizes in lefts:
                products = np.matmul(left, right.T, out=value[rows, columns])
                magnitudes = left_sizes @ right_sizes.T
                for band in _bands(len(left), _CACHED_ELEMENTS // len(right)):
                    extra = None if addend is None else addend[rows, columns][band].astype(np.float64)
                    limits = error_bound(products[band], magnitudes[band], extra, k, self.accumulator, self.output)
                    bound[rows, columns][band] = limits
                    if extra is not None:
                        products[band] += extra


class _Panels:
    """An operand's values and their sizes, a band of rows at a time.

    The buffers are reused, because touching fresh memory costs more than dequantising again. The sizes are float32,
    which is enough for a bound and halves the cost of their product.
    """

    def __init__(self, operand: Quantised, as_aligned: bool) -> None:
        self._operand, self._as_aligned = operand, as_aligned
        rows, k = operand.codes.shape
        self._values = np.empty((min(rows, _PANEL_ROWS), k))
        self._sizes = np.empty(self._values.shape, np.float32)

    def __iter__(self) -> Iterator[tuple[slice, Array, Array]]:
        for rows in _bands(len(self._operand.codes), _PANEL_ROWS):
            panel = _take(self._operand, rows)
            values = dequantise(panel, out=self._values[: len(panel.codes)])
            sizes = np.abs(values, out=self._sizes[: len(values)])
            if self._as_aligned:
                # The codes 1 to 7 are subnormal, and 8 is the smallest normal one.
                codes = panel.codes.view(np.uint8) & 0x7F
                subnormal = np.nonzero(codes - np.uint8(1) < 7)
                sizes[subnormal] = np.abs(values[subnormal]) * 8 / codes[subnormal]
            yield rows, values, sizes


def _bands(rows: int, height: int) -> list[slice]:
    return [slice(top, top + max(1, height)) for top in range(0, rows, max(1, height))]


def _take(operand: Quantised, index: Any) -> Quantised:
    return Quantised(operand.codes[index], operand.scales[index])


def _columns(operand: Quantised, start: int, end: int) -> Quantised:
    width = width_of(operand)
    return Quantised(operand.codes[:, start:end], operand.scales[:, start // width : end // width])


def _operands(a: Operand, b: Operand, a_axes: str, b_axes: str) -> tuple[Quantised, Quantised]:
    left, right = with_row_scales(a, "a"), with_row_scales(b, "b")
    shapes = left.codes.shape, right.codes.shape
    if [len(shape) for shape in shapes] != [len(a_axes.split()), len(b_axes.split())] or shapes[0][-1] != shapes[1][-1]:
        raise UsageError(f"a has shape {shapes[0]} and b has {shapes[1]}. Pass a {a_axes} and b {b_axes}.")
    return left, right


def _addend(c: ArrayLike | None, shape: tuple[int, ...]) -> Array | None:
    if c is None:
        return None
    addend = np.asarray(c)
    # Paddle's numpy() gives bfloat16 as uint16 bits, which would be read as numbers.
    if addend.shape not in (shape, shape[-1:]) or addend.dtype.kind in "uOSU":
        raise UsageError(f"c is {addend.dtype} {addend.shape}. Pass floats of shape {shape}, or a bias {shape[-1:]}.")
    return np.broadcast_to(addend, shape)


def _integers(name: str, values: ArrayLike, count: int, lowest: int, highest: int) -> Array:
    array = np.asarray(values)
    if array.shape != (count,) or (count and array.dtype.kind not in "iu"):
        raise UsageError(f"{name} is {array.dtype} {array.shape}. Pass {count} integers.")
    if (outside := array[(array < lowest) | (array > highest)]).size:
        raise UsageError(f"{name} holds {outside[0]}. Pass values from {lowest} to {highest}.")
    return array.astype(np.int64)
