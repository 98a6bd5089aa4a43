"""Element-wise comparison of NumPy arrays. Each function raises CheckFailed, an AssertionError that explains itself.

`axes` names the axes for the explanation. `where` (broadcast to the shape) marks the elements that are defined.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import ArrayLike, NDArray

from opmatrix.checks.failures import CheckFailed

__all__ = ["UNCALIBRATED", "exact", "same_dtype", "within"]

Array = NDArray[Any]

UNCALIBRATED = (
    "Note: this bound is uncalibrated. No real kernel has been measured against it yet, "
    "so a narrow miss may be the bound's fault."
)

_MOST_LINES = 8
_MOST_COLUMNS = 64
_MOST_SPANS = 6


def within(
    name: str,
    actual: ArrayLike,
    expected: ArrayLike,
    bound: ArrayLike,
    *,
    axes: Sequence[str] = (),
    where: ArrayLike = True,
    uncalibrated: bool = False,
) -> float:
    """Require |actual - expected| <= bound everywhere; return the margin, which is the worst error over its bound.

    An infinity must be matched exactly, and NaN always fails.
    """
    got, wanted = _as_float64(actual), _as_float64(expected)
    _same_shape(name, got, wanted)
    limit = np.broadcast_to(_as_float64(bound), wanted.shape)
    judged = np.broadcast_to(np.asarray(where, bool), wanted.shape)
    if (judged & ~np.isinf(wanted) & (np.isnan(wanted) | ~np.isfinite(limit) | (limit < 0))).any():
        raise ValueError(f"{name}: the reference has a NaN, or a bound that is negative or not finite")
    with np.errstate(all="ignore"):
        ratio = np.where(judged & (got != wanted), np.abs(got - wanted) / np.abs(limit), 0.0)
    ratio[np.isnan(ratio)] = np.inf
    margin = float(ratio.max(initial=0.0))
    if margin <= 1:
        return margin
    wrong, worst = ratio > 1, _position(ratio)
    values = {"actual": float(got[worst]), "expected": float(wanted[worst]), "bound": float(limit[worst])}
    unbounded = f"such as {values['actual']:.9g} in place of {values['expected']:.9g}"
    size = f"up to {margin:.3g} times the bound" if np.isfinite(margin) else unbounded
    facts = [f"{label:<8} {value:.9g}" for label, value in values.items()]
    raise CheckFailed(
        f"{name}: {_share(wrong, judged)} out of bounds, {size}",
        _explain(name, worst, facts, got, wrong, axes) + (f"\n{UNCALIBRATED}" if uncalibrated else ""),
        data={"margin": margin, "worst": {"of": name, "index": list(worst), **values}},
    )


def exact(
    name: str,
    actual: ArrayLike,
    expected: ArrayLike,
    *,
    bits: bool = False,
    axes: Sequence[str] = (),
    where: ArrayLike = True,
) -> None:
    """Require equal values, where -0 equals 0 and NaN equals NaN. With `bits`, require the same dtype and bytes."""
    got, wanted = np.asarray(actual), np.asarray(expected)
    _same_shape(name, got, wanted)
    if bits:
        same_dtype(name, got, wanted.dtype)
        differs = _as_bits(got) != _as_bits(wanted)
    elif got.dtype.kind in "biu" and wanted.dtype.kind in "biu":
        differs = got != wanted
    else:
        got, wanted = _as_float64(got), _as_float64(wanted)
        differs = (got != wanted) & ~(np.isnan(got) & np.isnan(wanted))
    judged = np.broadcast_to(np.asarray(where, bool), wanted.shape)
    wrong = np.asarray(differs & judged)
    if not wrong.any():
        return
    numbers = _as_float64(got)
    with np.errstate(all="ignore"):
        worst = _position(np.where(wrong, np.nan_to_num(np.abs(numbers - _as_float64(wanted)), nan=np.inf), -1.0))
    sides = {"actual": got, "expected": wanted}
    facts = [
        f"{label:<8} {_number(side[worst])}" + (f" (bits {int(_as_bits(side)[worst]):#x})" if bits else "")
        for label, side in sides.items()
    ]
    values = {label: float(_as_float64(side[worst])) for label, side in sides.items()}
    raise CheckFailed(
        f"{name}: {_share(wrong, judged)} wrong, where an exact match is required",
        _explain(name, worst, [*facts, "bound    0 (exact)"], numbers, wrong, axes),
        data={"worst": {"of": name, "index": list(worst), **values, "bound": 0}},
    )


def same_dtype(name: str, actual: Array, dtype: Any) -> None:
    if actual.dtype != dtype:
        raise CheckFailed(f"{name}: dtype is {actual.dtype}, expected {np.dtype(dtype)}")


def _same_shape(name: str, actual: Array, expected: Array) -> None:
    if actual.shape != expected.shape:
        raise CheckFailed(f"{name}: shape is {list(actual.shape)}, expected {list(expected.shape)}")


def _as_float64(values: ArrayLike) -> NDArray[np.float64]:
    # A signalling NaN, as found in garbage, warns when it is cast.
    with np.errstate(invalid="ignore"):
        return np.asarray(values).astype(np.float64, copy=False)


def _as_bits(values: Array) -> Array:
    return values.view(f"u{values.itemsize}")


def _number(value: Any) -> str:
    return str(value) if value.dtype.kind in "biu" else f"{float(value):.9g}"


def _position(scores: Array) -> tuple[int, ...]:
    return tuple(int(index) for index in np.unravel_index(scores.argmax(), scores.shape))


def _share(wrong: Array, judged: Array) -> str:
    count = int(wrong.sum())
    return f"{count:,} of {int(judged.sum()):,} elements {'is' if count == 1 else 'are'}"


def _explain(name: str, worst: tuple[int, ...], facts: list[str], got: Array, wrong: Array, axes: Sequence[str]) -> str:
    named = len(axes) == wrong.ndim
    place = ", ".join(f"{axes[axis]} {index}" if named else str(index) for axis, index in enumerate(worst))
    lines = [f"Worst element of {name}, at [{place}] in shape {list(wrong.shape)}:", *(f"  {fact}" for fact in facts)]
    if not_finite := int((wrong & ~np.isfinite(got)).sum()):
        lines.append(f"NaN or infinite: {not_finite:,} of the wrong elements.")
    lines.append(draw(wrong, axes if named else [f"axis {axis}" for axis in range(wrong.ndim)]))
    return "\n".join(lines).rstrip()


def draw(wrong: NDArray[np.bool_], axes: Sequence[str]) -> str:
    """Draw the two longest axes, and list the affected positions along every axis."""
    if wrong.size < 2:
        return ""
    spread = [axis for axis in range(wrong.ndim) if wrong.shape[axis] > 1]
    lines = [f"  {axes[axis]}: {_spans(_any_along(wrong, [axis]))}" for axis in spread]
    drawn = sorted(sorted(spread, key=lambda axis: -wrong.shape[axis])[:2])
    plane = np.atleast_2d(_any_along(wrong, drawn))
    height, width = _step(plane.shape[0], _MOST_LINES), _step(plane.shape[1], _MOST_COLUMNS)
    down = f"{axes[drawn[0]]} down, " if len(drawn) == 2 else ""
    lines.append(f"  {down}{axes[drawn[-1]]} across; a mark is {height} x {width}: # all wrong, + some, . none")
    for top in range(0, plane.shape[0], height):
        tiles = [plane[top : top + height, left : left + width] for left in range(0, plane.shape[1], width)]
        marks = "".join("#" if tile.all() else "+" if tile.any() else "." for tile in tiles)
        lines.append(f"  {top if down else '':>7} {marks}")
    return "\n".join(["Where:", *lines])


def _any_along(wrong: NDArray[np.bool_], kept: Sequence[int]) -> NDArray[np.bool_]:
    return np.asarray(wrong.any(axis=tuple(axis for axis in range(wrong.ndim) if axis not in kept)))


def _step(length: int, most: int) -> int:
    """A power of two, so that marks line up with a kernel's tiles."""
    return 1 << ((length - 1) // most).bit_length()


def _spans(affected: NDArray[np.bool_]) -> str:
    if affected.all():
        return f"all {affected.size}"
    edges = np.flatnonzero(np.diff(affected, prepend=False, append=False)).reshape(-1, 2)
    spans = [f"{start}" if stop - start == 1 else f"{start}-{stop - 1}" for start, stop in edges[:_MOST_SPANS]]
    more = ", ..." if len(edges) > _MOST_SPANS else ""
    return f"{', '.join(spans)}{more} ({affected.sum()} of {affected.size})"
