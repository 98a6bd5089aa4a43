"""Block-wise FP8 quantisation, and the packed form of its scales."""

from __future__ import annotations

from typing import Any, NamedTuple

import ml_dtypes
import numpy as np
from numpy.typing import ArrayLike, NDArray

from opmatrix.errors import UsageError

__all__ = [
    "BLOCK",
    "FP8",
    "FP8_MAX",
    "PER_BLOCK",
    "PER_TOKEN",
    "Quantised",
    "count_blocks",
    "dequantise",
    "pack_ue8m0",
    "quantise",
    "unpack_ue8m0",
    "with_row_scales",
]

Array = NDArray[Any]

FP8 = np.dtype(ml_dtypes.float8_e4m3fn)
FP8_MAX = 448.0
BLOCK, NARROW_BLOCK = 128, 32
PER_TOKEN, PER_BLOCK, PER_CHANNEL = (1, BLOCK), (BLOCK, BLOCK), (BLOCK, 1)

_SMALLEST_PEAK = 1e-4
_VALUES = np.arange(256, dtype=np.uint8).view(FP8).astype(np.float64)
_CACHED_ELEMENTS = 2**15


class Quantised(NamedTuple):
    """An operand as deep_gemm takes it. A value is its code times the scale of its block."""

    codes: Array
    scales: Array


def count_blocks(length: int, size: int = BLOCK) -> int:
    return -(-length // size)


def quantise(values: ArrayLike, block: tuple[int, int] = PER_TOKEN, *, power_of_two: bool = False) -> Quantised:
    """Scale each block of the last two axes so that its peak fits FP8. Blackwell needs `power_of_two`."""
    if np.asarray(values).dtype == np.uint16:
        raise UsageError("uint16 is how Paddle hands over bfloat16. Pass tensor.numpy().view(ml_dtypes.bfloat16).")
    with np.errstate(over="ignore"):
        matrix = np.asarray(values, np.float32)
    if matrix.ndim < 2 or len(block) != 2 or min(block) < 1:
        raise UsageError(f"Cannot quantise shape {matrix.shape} in blocks of {block}. Pass a matrix and two sizes.")
    if not np.isfinite(matrix).all():
        raise UsageError("Cannot quantise NaN or infinity. Pass values that are finite in float32.")
    rows, columns = matrix.shape[-2:]
    height, width = block
    peaks = np.maximum.reduceat(np.abs(matrix), np.arange(0, columns, width), axis=-1)
    peaks = np.maximum.reduceat(peaks, np.arange(0, rows, height), axis=-2)
    scales = np.maximum(peaks, np.float32(_SMALLEST_PEAK)) / np.float32(FP8_MAX)
    if power_of_two:
        fractions, exponents = np.frexp(scales)
        scales = np.where(fractions == 0.5, scales, np.ldexp(np.float32(1), exponents))
    factors = (np.float32(1) / scales).repeat(height, axis=-2)[..., :rows, :].repeat(width, axis=-1)[..., :columns]
    return Quantised((matrix * factors).astype(FP8), scales)


def dequantise(operand: tuple[Array, Array], out: Array | None = None) -> Array:
    """The values in float64, which holds them exactly. Scales are per token or per block, float32 or packed."""
    codes, scales = with_row_scales(operand)
    *groups, rows, columns = codes.shape
    values = np.empty(codes.shape) if out is None else out
    # A few rows at a time stay in the cache between the two passes.
    height, width = max(1, _CACHED_ELEMENTS // max(1, columns)), width_of(Quantised(codes, scales))
    for group in np.ndindex(*groups):
        for top in range(0, rows, height):
            part = (*group, slice(top, top + height))
            _VALUES.take(codes[part].view(np.uint8), out=values[part], mode="clip")
            values[part] *= scales[part].astype(np.float64).repeat(width, axis=-1)[:, :columns]
    return values


def width_of(operand: Quantised) -> int:
    """The columns that share a float32 scale: 128, or on Blackwell 32."""
    blocks = count_blocks(operand.codes.shape[-1], NARROW_BLOCK)
    return NARROW_BLOCK if operand.scales.shape[-1:] == (blocks,) else BLOCK


def with_row_scales(operand: tuple[Array, Array], name: str = "The operand") -> Quantised:
    """The same operand with a float32 scale for each row and each 128 columns, or each 32."""
    if not isinstance(operand, tuple | list) or len(operand) != 2:
        raise UsageError(f"{name} must be a pair (codes, scales). Make one with quantise().")
    codes, scales = operand
    if not isinstance(codes, np.ndarray) or codes.dtype != FP8 or codes.ndim < 2:
        raise UsageError(
            f"{name} must hold a NumPy matrix of float8_e4m3fn codes, not {_describe(codes)}. "
            "For a Paddle tensor, pass tensor.numpy().view(ml_dtypes.float8_e4m3fn)."
        )
    *groups, rows, columns = codes.shape
    blocks = count_blocks(columns)
    per_token, per_block = (*groups, rows, blocks), (*groups, count_blocks(rows), blocks)
    packed = (*groups, rows, count_blocks(blocks, 4))
    if isinstance(scales, np.ndarray):
        if scales.dtype == np.int32 and scales.shape == packed:
            return Quantised(codes, unpack_ue8m0(scales)[..., :blocks])
        fits = scales.dtype == np.float32 and scales.shape[-1:] == (
            count_blocks(columns, width_of(Quantised(codes, scales))),
        )
        if fits and scales.shape[:-1] == per_token[:-1]:
            return Quantised(codes, scales)
        if fits and scales.shape[:-1] == per_block[:-1]:
            return Quantised(codes, scales.repeat(BLOCK, axis=-2)[..., :rows, :])
    raise UsageError(
        f"{name} has codes of shape {codes.shape} and scales of {_describe(scales)}. "
        f"Pass NumPy scales: float32 {per_token} per token, float32 {per_block} per block, or int32 {packed} packed."
    )


def pack_ue8m0(scales: Array) -> Array:
    """Four exponents in each int32, the first block in the lowest byte. Spare bytes are zero."""
    bits = np.asarray(scales, np.float32).view(np.uint32)
    exponents = bits >> 23
    if (exponents << 23 != bits).any() or (exponents > 254).any():
        raise UsageError("UE8M0 holds only positive powers of two. Quantise with power_of_two=True.")
    padded = np.zeros((*bits.shape[:-1], 4 * count_blocks(bits.shape[-1], 4)), np.uint8)
    padded[..., : bits.shape[-1]] = exponents
    return padded.view("<i4")


def unpack_ue8m0(packed: Array) -> Array:
    """Four float32 scales from each int32."""
    exponents = np.ascontiguousarray(packed, "<i4").view(np.uint8)
    return (exponents.astype(np.uint32) << 23).view(np.float32)


def _describe(value: object) -> str:
    return f"{value.dtype} {value.shape}" if isinstance(value, np.ndarray) else f"type {type(value).__name__}"
