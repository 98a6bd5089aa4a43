"""The kinds of numbers that a case can have. The kind decides how the case is judged."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from opmatrix.reference.quantise import BLOCK, FP8, FP8_MAX, Array, Quantised, count_blocks, quantise

_FINITE_CODES = np.array([code for code in range(256) if code % 128 != 127], np.uint8).view(FP8)
_INTEGERS = np.arange(-4.0, 5.0).astype(FP8)


class Wanted(NamedTuple):
    """An operand to draw: its shape, the block that shares a scale, and whether scales must be powers of two."""

    rng: np.random.Generator
    shape: tuple[int, ...]
    height: int
    power_of_two: bool
    width: int = BLOCK

    @property
    def scale_shape(self) -> tuple[int, ...]:
        return (*self.shape[:-2], count_blocks(self.shape[-2], self.height), count_blocks(self.shape[-1], self.width))

    def pick(self, codes: Array) -> Array:
        picked: Array = codes[self.rng.integers(len(codes), size=self.shape, dtype=np.uint8)]
        return picked

    def quantised(self, values: Array) -> Quantised:
        return quantise(values, (self.height, self.width), power_of_two=self.power_of_two)

    def powers(self, lowest: int, highest: int) -> Array:
        """A power of two for each row of scales."""
        exponents = self.rng.integers(lowest, highest, (*self.scale_shape[:-1], 1), endpoint=True)
        return np.exp2(exponents).astype(np.float32)


@dataclass(frozen=True)
class Kind:
    """`exact`: no correct kernel rounds anything but the output. Otherwise `on_hopper` names the bound there.

    Without `takes_addend`, a c is all zeros, since no other could be added exactly.
    """

    draw: Callable[[Wanted], Quantised]
    exact: bool = False
    on_hopper: str = "hopper"
    takes_addend: bool = True


def _distinct_neighbours(wanted: Wanted) -> Array:
    """Scales from 1/2, 1 and 2 that differ from their neighbours along every axis, so that a wrong index shows."""
    walks = [wanted.rng.integers(1, 3, size).cumsum() for size in wanted.scale_shape]
    scales: Array = np.exp2(sum(np.ix_(*walks)) % 3 - 1).astype(np.float32)
    return scales


def _from(codes: Array) -> Callable[[Wanted], Quantised]:
    return lambda wanted: Quantised(wanted.pick(codes), _distinct_neighbours(wanted))


def _every_code(wanted: Wanted) -> Quantised:
    """Only the last column is not zero, so each output is one product, and 254 rows hold every code."""
    codes = np.zeros(wanted.shape, FP8)
    codes[..., -1:] = np.resize(wanted.rng.permutation(_FINITE_CODES), (*wanted.shape[:-1], 1))
    return Quantised(codes, _distinct_neighbours(wanted))


def _wide_scales(wanted: Wanted) -> Quantised:
    scales = _distinct_neighbours(wanted) * wanted.powers(-24, 24)
    if not wanted.power_of_two:
        scales *= 1 + wanted.rng.random(scales.shape, np.float32)
    return Quantised(wanted.pick(_INTEGERS), scales)


def _normal(wanted: Wanted) -> Quantised:
    return wanted.quantised(wanted.rng.standard_normal(wanted.shape, np.float32))


def _uniform(wanted: Wanted) -> Quantised:
    return wanted.quantised(wanted.rng.random(wanted.shape, np.float32))


def _heavy_tails(wanted: Wanted) -> Quantised:
    return wanted.quantised(wanted.rng.standard_t(2, wanted.shape))


def _rescaled(lowest: int, highest: int) -> Callable[[Wanted], Quantised]:
    def draw(wanted: Wanted) -> Quantised:
        codes, scales = _normal(wanted)
        return Quantised(codes, scales * wanted.powers(lowest, highest))

    return draw


def _dead_channel(wanted: Wanted) -> Quantised:
    """In every block of K, one row of scales covers only zeros, and is 1e-30 or the power of two next to it."""
    codes, scales = _normal(wanted)
    for block in range(scales.shape[-1] if scales.size else 0):
        row = int(wanted.rng.integers(scales.shape[-2]))
        rows, columns = (
            slice(at * size, (at + 1) * size) for at, size in ((row, wanted.height), (block, wanted.width))
        )
        codes[..., rows, columns] = 0
        scales[..., row, block] = 2.0**-99 if wanted.power_of_two else 1e-30
    return Quantised(codes, scales)


def _zeros(wanted: Wanted) -> Quantised:
    """A quarter each of the rows, the scales and the blocks of K are zero, as in padding and in dead experts."""
    codes, scales = _from(_INTEGERS)(wanted)
    codes[wanted.rng.random(codes.shape[:-1]) < 0.25] = 0
    codes[..., np.repeat(wanted.rng.random(scales.shape[-1:]) < 0.25, wanted.width)[: codes.shape[-1]]] = -0.0
    return Quantised(codes, scales * (wanted.rng.random(scales.shape) > 0.25))


KINDS = {
    # A block of these sums to at most 2^11, which even Hopper's 14 bits hold.
    "integers": Kind(_from(_INTEGERS), exact=True),
    "positive-integers": Kind(_from(_INTEGERS[5:]), exact=True),
    "saturated": Kind(_from(np.array([-FP8_MAX, FP8_MAX]).astype(FP8)), exact=True, takes_addend=False),
    "every-code": Kind(_every_code, exact=True, takes_addend=False),
    # Integers again, so Hopper truncates nothing and only float32 rounding is left.
    "wide-scales": Kind(_wide_scales, on_hopper="float32"),
    "normal": Kind(_normal),
    "uniform": Kind(_uniform),
    # The smallest products of two scales underflow, and the largest sums come near the top of float32.
    "tiny": Kind(_rescaled(-64, -24)),
    "huge": Kind(_rescaled(30, 54)),
    "dead-channel": Kind(_dead_channel),
    "heavy-tails": Kind(_heavy_tails, on_hopper="hopper-worst-case"),
    # Not exact, since Blackwell reads a scale of zero as 2^-127.
    "zeros": Kind(_zeros, on_hopper="float32"),
}
