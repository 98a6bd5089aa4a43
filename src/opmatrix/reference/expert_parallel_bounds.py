"""The error bounds of DeepEP, and rows in no promised order. See docs/explanation/deep-ep-bounds.md."""

from __future__ import annotations

from collections import defaultdict
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from opmatrix.errors import UsageError

__all__ = ["Bounded", "fp8_scales", "fp8_values", "pair_rows", "sum_bound"]

Array = NDArray[Any]

_ROUNDOFF = {"bfloat16": 2.0**-8, "float32": 2.0**-24}
_FLOAT32 = _ROUNDOFF["float32"]
_SMALLEST_NORMAL = 2.0**-126
_FP8_MAX = 448.0
_PER_TOKEN_PEAK = 440.0
_FP8_ROUNDOFF = 2.0**-4
_FP8_HALF_SUBNORMAL = 2.0**-10
_SMALLEST_PEAK = float(np.float32(1e-4))


class Bounded(NamedTuple):
    """A correct kernel has |result - value| <= bound in every element."""

    value: Array
    bound: Array


def sum_bound(total: Array, magnitude: Array, terms: int, dtype: Any, across_nodes: bool = False) -> Array:
    """For float32 terms or products added in any order and rounded once. `magnitude` sums the terms' sizes."""
    # Paddle's numpy() gives bfloat16 as uint16 bits, which would be read as numbers.
    if np.dtype(dtype).name not in _ROUNDOFF:
        raise UsageError(f"Combine adds bfloat16 or float32, not {dtype}. View Paddle's bits as ml_dtypes.bfloat16.")
    output = _ROUNDOFF[np.dtype(dtype).name]
    # Across nodes, each node's partial sum is rounded to the output's type before it travels.
    before_rounding = ((terms + 1) * _FLOAT32 + output * across_nodes) * magnitude
    flushed = np.where(magnitude > 0, (terms + 1) * _SMALLEST_NORMAL, 0)
    bound: Array = output * np.abs(total) + (1 + output) * before_rounding + flushed
    return bound


def fp8_scales(rows: Array, *, channels: int = 128, round_scale: bool = False) -> Bounded:
    """The low-latency kernel's scales: within one float32 ulp, or exact when they are powers of two."""
    scales = _peaks(rows, channels) / _FP8_MAX
    if round_scale:
        return Bounded(np.exp2(np.ceil(np.log2(scales))), np.zeros_like(scales))
    nearest = scales.astype(np.float32)
    return Bounded(nearest.astype(np.float64), np.spacing(nearest).astype(np.float64))


def fp8_values(rows: Array, *, channels: int = 128, round_scale: bool = False) -> Bounded:
    """What codes times scales must come to after the low-latency kernel has quantised `rows`."""
    return _cast(rows, fp8_scales(rows, channels=channels, round_scale=round_scale).value.repeat(channels, axis=1))


def per_token_fp8(rows: Array) -> tuple[Array, Bounded]:
    """Paddle's built-in with num_per_channel=-1: the exact scales, which are the rows' peaks, and the codes.

    A row's peak becomes 440, so a value is its code times the scale, divided by 440.
    """
    peaks = _peaks(rows, rows.shape[-1])
    return peaks, _cast(rows.astype(np.float64) * (_PER_TOKEN_PEAK / peaks), np.ones_like(peaks))


def _peaks(rows: Array, channels: int) -> Array:
    if rows.ndim != 2 or channels < 1 or rows.shape[1] % channels:
        raise UsageError(f"Rows of shape {rows.shape} do not split into groups of {channels} channels.")
    groups = rows.astype(np.float32).reshape(len(rows), rows.shape[1] // channels, channels)
    peaks: Array = np.maximum(np.abs(groups).max(axis=2).astype(np.float64), _SMALLEST_PEAK)
    return peaks


def _cast(rows: Array, scales: Array) -> Bounded:
    value = rows.astype(np.float64)
    size = np.abs(value)
    cast = np.maximum(_FP8_ROUNDOFF * size, _FP8_HALF_SUBNORMAL * scales)
    # The factor, the product and the stored scale are each rounded in float32.
    return Bounded(value, cast + 8 * _FLOAT32 * (size + cast))


def pair_rows(received: Array, expected: Array) -> Array:
    """The order that makes `expected[order]` line up with `received`, so that two multisets can be compared.

    Each expected row is used once. Equal bytes are paired first, and then the nearest of the rest.
    """
    if received.ndim != 2 or received.shape != expected.shape:
        raise UsageError(f"Cannot pair rows of shapes {received.shape} and {expected.shape}. Compare counts first.")
    order = np.full(len(received), -1)
    if received.dtype == expected.dtype:
        unused = defaultdict(list)
        for index, row in enumerate(expected):
            unused[row.tobytes()].append(index)
        for index, row in enumerate(received):
            if twins := unused[row.tobytes()]:
                order[index] = twins.pop()
    left, right = np.flatnonzero(order < 0), np.setdiff1d(np.arange(len(expected)), order)
    distances = _distances(received[left], expected[right])
    # Good matches choose first, so that one wrong row cannot take another's partner.
    for row in np.argsort(distances.min(axis=1, initial=np.inf)):
        column = distances[row].argmin()
        order[left[row]] = right[column]
        distances[:, column] = np.inf
    return order


def _distances(one: Array, other: Array) -> Array:
    """Squared distances relative to the rows' sizes, so that small rows are told apart as well as large ones."""
    with np.errstate(invalid="ignore"):
        a, b = (np.nan_to_num(rows.astype(np.float64), posinf=0, neginf=0) for rows in (one, other))
    sizes = (a * a).sum(axis=1)[:, None] + (b * b).sum(axis=1)
    distances: Array = (sizes - 2 * a @ b.T) / np.maximum(sizes, np.finfo(np.float64).tiny)
    return distances
