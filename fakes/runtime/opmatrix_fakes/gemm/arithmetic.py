"""Block-wise FP8 sums, bit for bit as DeepGEMM forms them on the tensor cores. See docs/explanation/tensor-cores.md."""

import warnings
from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

Array = NDArray[Any]

# The tensor cores are emulated product by product. A larger call sums its blocks in float32.
EMULATION_LIMIT, LONGEST_EMULATED_SIDE = 2**28, 2**16
_STEP = 32
# Bits kept after the leading one: of the largest term, and of the sum.
_HOPPER_BITS, _BLACKWELL_BITS = (13, 13), (25, 23)
# Large enough to hide Python's cost, and small enough for the cache.
_TILE_OUTPUTS, _TILE_WIDTH = 16384, 256
_SMALLEST_NORMAL_CODE = 2.0**-6
_EXPONENT_FIELD = 0x7FF << 52
# By the top bits of a sum of weights: the power of two of the largest product in it.
_POWERS = np.array([0.0, 0.0, *np.exp2(np.arange(-12.0, 17.0)), np.nan])


class Approximated(UserWarning):
    __opmatrix_fake__ = True


class Matrix(NamedTuple):
    """FP8 codes, with one scale for each row and each `width` columns."""

    codes: Array
    scales: Array
    width: int

    def take(self, index: Any) -> "Matrix":
        """Some rows, or one group."""
        return Matrix(self.codes[index], self.scales[index], self.width)

    def widened(self) -> "Matrix":
        return self._replace(codes=self.codes.astype(np.float32))


def is_emulated(products: int, longest_side: int = 0) -> bool:
    """Whether a call of this size gets the tensor cores' own bits. It warns if not."""
    is_small = products <= EMULATION_LIMIT and longest_side <= LONGEST_EMULATED_SIDE
    if not is_small:
        warnings.warn(
            f"opmatrix's fake GEMM approximated this call by float32 sums, since it has more than {EMULATION_LIMIT:,} "
            f"products or a side above {LONGEST_EMULATED_SIDE:,}. Its last bits are not those of a tensor core.",
            Approximated,
            stacklevel=2,
        )
    return is_small


def multiply(a: Matrix, b: Matrix, *, hopper: bool, emulated: bool) -> Array:
    """A @ B.T in float32."""
    total = np.zeros((len(a.codes), len(b.codes)), np.float32)
    # NumPy is quick along the last axis only, and the rules treat both operands alike.
    (left, right), out = ((a, b), total) if len(a.codes) <= len(b.codes) else ((b, a), total.T)
    # A device does not warn about NaN, overflow or underflow.
    with np.errstate(all="ignore"):
        if emulated and total.size:
            left, right = left.widened(), right.widened()
            for rows, columns in _tiles(*out.shape):
                out[rows, columns] = (_on_hopper if hopper else _on_blackwell)(left.take(rows), right.take(columns))
        elif total.size:
            for k, scales in _blocks(a, b):
                scales *= a.codes[:, k].astype(np.float32) @ b.codes[:, k].astype(np.float32).T
                total += scales
    return total


def _on_hopper(a: Matrix, b: Matrix) -> Array:
    """Each block of K is summed unscaled from zero, then scaled and added in float32."""
    core, total = _Core(a.codes, b.codes, *_HOPPER_BITS), np.zeros((len(a.codes), len(b.codes)), np.float32)
    for k, scales in _blocks(a, b):
        block = core.add(np.zeros(total.shape), k, 1.0)
        total = _add_with_one_rounding(total, block * scales)
    return total


def _on_blackwell(a: Matrix, b: Matrix) -> Array:
    """One accumulator for all of K. Scales are exponents, and the lowest stands for 2^-127."""
    core, total = _Core(a.codes, b.codes, *_BLACKWELL_BITS), np.zeros((len(a.codes), len(b.codes)))
    a, b = (each._replace(scales=np.maximum(each.scales.astype(np.float64), 2.0**-127)) for each in (a, b))
    for k, scales in _blocks(a, b):
        total = core.add(total, k, scales)
    return total


def _blocks(a: Matrix, b: Matrix) -> Iterator[tuple[slice, Array]]:
    width = min(a.width, b.width)
    for start in range(0, a.codes.shape[1], width):
        yield slice(start, start + width), np.outer(a.scales[:, start // a.width], b.scales[:, start // b.width])


def _tiles(rows: int, columns: int) -> Iterator[tuple[slice, slice]]:
    height = _TILE_OUTPUTS // max(1, min(columns, _TILE_WIDTH))
    for top in range(0, rows, height):
        for left in range(0, columns, _TILE_WIDTH):
            yield slice(top, top + height), slice(left, left + _TILE_WIDTH)


class _Core:
    """A tensor core with one tile's codes. Its accumulator is held in float64, where all its steps are exact."""

    def __init__(self, a: Array, b: Array, term_bits: int, sum_bits: int) -> None:
        self._a, self._b, self._term_bits, self._sum_bits = a, b, term_bits, sum_bits
        self._products = np.empty((_STEP, len(a), len(b)), np.float32)
        self._places = np.empty(self._products.shape, np.int32)

    def add(self, total: Array, k: slice, scales: Array | float) -> Array:
        a, b = (np.ascontiguousarray(codes[:, k].T) for codes in (self._a, self._b))
        if missing := -len(a) % _STEP:
            a, b = (np.pad(codes, [(0, missing), (0, 0)]) for codes in (a, b))
        steps = (each.reshape(-1, _STEP, each.shape[1]) for each in (a, b, _weights(a), _weights(b)))
        for left, right, left_weights, right_weights in zip(*steps, strict=True):
            largest = _POWERS.take((left_weights.T @ right_weights).view(np.uint32) >> 26, mode="clip") * scales
            total = self._instruction(left, right, largest, total, scales)
        return total

    def _instruction(self, a: Array, b: Array, largest: Array, total: Array, scales: Array | float) -> Array:
        place = np.maximum(np.maximum(largest, 2.0**-133), _power(total) * (total != 0)) * 2.0**-self._term_bits
        products = np.einsum("ki,kj->kij", a, b, out=self._products)
        # The limit matters only where all products are zero. The cast cuts toward zero.
        products *= np.minimum(scales / place, 2.0**64).astype(np.float32)
        np.copyto(self._places, products, casting="unsafe")
        # Half of Blackwell's products fit 32 bits together.
        first, second = self._places.reshape(2, _STEP // 2, *total.shape).sum(axis=1, dtype=np.int32)
        whole = (np.trunc(total / place) + first + second) * place
        place = _power(whole) * 2.0**-self._sum_bits
        cut: Array = (np.trunc(whole / place) * place + 0.0).astype(np.float32).astype(np.float64)
        # An overflow stays, unless a NaN comes.
        if np.isinf(total).any():
            cut = np.where(np.isinf(total), total + largest, cut)
        return cut


def _weights(codes: Array) -> Array:
    """256 to the power of each code's exponent, placed within float32's range. Zero for a zero, and NaN for NaN.

    32 products of weights cannot add up to the next power of 256, so one matrix product finds the largest exponents.
    """
    powers = np.maximum((codes.view(np.int32) & 0xFF << 23).view(np.float32), _SMALLEST_NORMAL_CODE)
    weights: Array = np.square(np.square(np.square(powers * np.sign(codes) / 2))) * 1.5
    return weights


def _power(values: Array) -> Array:
    """The weight of the leading bit, as float32 has it."""
    powers: Array = np.maximum((values.view(np.int64) & _EXPONENT_FIELD).view(np.float64), 2.0**-126)
    return powers


def _add_with_one_rounding(total: Array, exact: Array) -> Array:
    """A fused multiply-add. A float64 sum that lost something is made odd, so that it cannot pass for a tie."""
    rounded = exact + total
    taken = rounded - exact
    lost = (exact - (rounded - taken)) + (total - taken)
    wrong = (np.abs(lost) > 0) & (rounded.view(np.int64) & 1 == 0)
    rounded[wrong] = np.nextafter(rounded[wrong], lost[wrong] * np.inf)
    result: Array = rounded.astype(np.float32)
    return result
