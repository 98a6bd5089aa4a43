"""The bits that NVIDIA's tensor cores give. docs/explanation/tensor-cores.md has the rules."""

from __future__ import annotations

from typing import NamedTuple

import numpy as np
from numpy.typing import ArrayLike

from opmatrix.errors import UsageError, choose
from opmatrix.reference.quantise import BLOCK, Array, Quantised, with_row_scales

__all__ = ["dot", "product"]


class _Unit(NamedTuple):
    """The products in one instruction, and the fraction bits that it keeps of its largest term and of its sum."""

    products: int
    term_bits: int
    sum_bits: int


_SIXTEEN_BITS = {"bfloat16": _Unit(16, 25, 23), "float16": _Unit(16, 25, 23)}
_UNITS = {
    "hopper": {"float8_e4m3fn": _Unit(32, 13, 13), **_SIXTEEN_BITS},
    "blackwell": {"float8_e4m3fn": _Unit(32, 25, 23), **_SIXTEEN_BITS},
}
_LOWEST_EXPONENTS = {"float8_e4m3fn": -6, "float16": -14, "bfloat16": -126, "float32": -126}
_LOWEST_ALIGNMENT = -133
_LOWEST_SCALE = -127
# Stands for the exponent of a zero, which has no say.
_NO_SAY = -1000
_CACHED_OUTPUTS = 1024


def dot(a: Array, b: Array, c: ArrayLike = 0.0, *, gpu: str, shift: ArrayLike = 0) -> Array:
    """c + sum(a * b) over the last axis, as a chain of instructions gives it in float32. The other axes broadcast.

    a and b are both float8_e4m3fn, bfloat16 or float16, and `gpu` is "hopper" or "blackwell".
    Every product is scaled by 2 ** `shift`, as by Blackwell's block scales.
    """
    units = _UNITS[choose("gpu", gpu, _UNITS)]
    a, b = np.asarray(a), np.asarray(b)
    if a.dtype != b.dtype or a.dtype.name not in units or not a.ndim or a.shape[-1:] != b.shape[-1:]:
        raise UsageError(
            f"a is {a.dtype} {a.shape} and b is {b.dtype} {b.shape}. "
            f"Pass arrays with the same last axis, both of one of these types: {', '.join(units)}."
        )
    unit, shifts = units[a.dtype.name], np.asarray(shift, np.int32)
    left, right, left_exponents, right_exponents = a.astype(float), b.astype(float), _exponents(a), _exponents(b)
    total = np.asarray(c, np.float32) + np.zeros(np.broadcast_shapes(a.shape[:-1], b.shape[:-1]), np.float32)
    with np.errstate(all="ignore"):
        for start in range(0, a.shape[-1], unit.products):
            step = (..., slice(start, start + unit.products))
            largest = (left_exponents[step] + right_exponents[step]).max(axis=-1) + shifts
            last_place = np.maximum(np.maximum(largest, _exponents(total)), _LOWEST_ALIGNMENT) - unit.term_bits
            products = left[step] * right[step] * np.ldexp(1.0, shifts - last_place)[..., None]
            places = np.trunc(products, out=products).sum(axis=-1) + np.trunc(np.ldexp(total, -last_place, dtype=float))
            exact = np.ldexp(places, last_place)
            last_place = np.maximum(np.frexp(exact)[1] - 1, _LOWEST_EXPONENTS["float32"]) - unit.sum_bits
            total = np.ldexp(np.trunc(np.ldexp(exact, -last_place)), last_place).astype(np.float32) + np.float32(0)
    return total


def product(a: tuple[Array, Array], b: tuple[Array, Array], c: ArrayLike = 0.0, *, gpu: str) -> Array:
    """C + A @ B.T in float32, as DeepGEMM's kernel for `gpu` is written to give it. Operands as in `gemm.dense`."""
    left, right = with_row_scales(a, "a"), with_row_scales(b, "b")
    gpu = choose("gpu", gpu, _UNITS)
    if (left.codes.ndim, right.codes.shape[1:]) != (2, left.codes.shape[1:]):
        raise UsageError(f"a has shape {left.codes.shape} and b has {right.codes.shape}. Pass a [M, K] and b [N, K].")
    if gpu == "blackwell" and not all(np.isin(np.frexp(each.scales)[0], (0, 0.5)).all() for each in (left, right)):
        raise UsageError("Blackwell takes only scales that are powers of two. Quantise with power_of_two=True.")
    total = np.zeros((len(left.codes), len(right.codes)), np.float32)
    height = max(1, _CACHED_OUTPUTS // max(1, len(right.codes)))
    with np.errstate(all="ignore"):
        for rows in (slice(top, top + height) for top in range(0, len(total), height)):
            total[rows] = _band(Quantised(left.codes[rows], left.scales[rows]), right, gpu)
        return total + np.asarray(c, np.float32)


def _band(a: Quantised, b: Quantised, gpu: str) -> Array:
    total = np.zeros((len(a.codes), len(b.codes)), np.float32)
    for block, start in enumerate(range(0, a.codes.shape[1], BLOCK)):
        codes = a.codes[:, None, start : start + BLOCK], b.codes[None, :, start : start + BLOCK]
        scales = a.scales[:, None, block], b.scales[None, :, block]
        if gpu == "hopper":
            total = _fused_multiply_add(scales[0] * scales[1], dot(*codes, gpu=gpu), total)
        else:
            shifts = (np.where(each < 2.0**-126, _LOWEST_SCALE, _exponents(each)) for each in scales)
            total = dot(*codes, total, gpu=gpu, shift=sum(shifts))
    return total


def _exponents(values: Array) -> Array:
    """A subnormal number counts with its format's lowest exponent."""
    fractions, exponents = np.frexp(values.astype(np.float32))
    return np.where(fractions == 0, _NO_SAY, np.maximum(exponents - 1, _LOWEST_EXPONENTS[values.dtype.name]))


def _fused_multiply_add(x: Array, y: Array, z: Array) -> Array:
    """The product is exact in float64. Its sum with z may be rounded there, which matters only if that makes a tie."""
    terms = np.stack([x.astype(float) * y, z.astype(float)])
    small, large = np.take_along_axis(terms, np.abs(terms).argsort(axis=0), axis=0)
    total = large + small
    remainder = small - (total - large)
    nearest = total.astype(np.float32)
    mirrored = 2 * total - nearest
    is_tie = (mirrored == mirrored.astype(np.float32)) & np.isfinite(mirrored)
    return np.asarray(np.where(is_tie & (remainder * (mirrored - total) > 0), mirrored, nearest), np.float32)
