"""What a case can say: its kind of numbers, which decides how it is judged, and the shapes of the call."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np

from opmatrix.reference.gemm import refuse_if_too_large
from opmatrix.reference.quantise import BLOCK, FP8, FP8_MAX, Array, Quantised, count_blocks, quantise

_FINITE_CODES = np.array([code for code in range(256) if code % 128 != 127], np.uint8).view(FP8)
_INTEGERS = np.arange(-4.0, 5.0).astype(FP8)

# Beyond this, a sum of exact inputs could need more bits than float32 has.
LONGEST_EXACT_K = 16384
_MOST_GROUPS = 128
_MOST_REPEATS = 1000


class Wanted(NamedTuple):
    """An operand to draw: its shape, the rows that share a scale, and whether scales must be powers of two."""

    rng: np.random.Generator
    shape: tuple[int, ...]
    height: int
    power_of_two: bool

    @property
    def scale_shape(self) -> tuple[int, ...]:
        return (*self.shape[:-2], count_blocks(self.shape[-2], self.height), count_blocks(self.shape[-1]))

    def pick(self, codes: Array) -> Array:
        picked: Array = codes[self.rng.integers(len(codes), size=self.shape, dtype=np.uint8)]
        return picked

    def quantised(self, values: Array) -> Quantised:
        return quantise(values, (self.height, BLOCK), power_of_two=self.power_of_two)

    def powers(self, lowest: int, highest: int) -> Array:
        """A power of two for each row of scales."""
        exponents = self.rng.integers(lowest, highest, (*self.scale_shape[:-1], 1), endpoint=True)
        return np.exp2(exponents).astype(np.float32)


@dataclass(frozen=True)
class Kind:
    """`exact`: no honest kernel rounds anything but the output. Otherwise `on_hopper` names the bound there.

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
        codes[..., row * wanted.height : (row + 1) * wanted.height, block * BLOCK : (block + 1) * BLOCK] = 0
        scales[..., row, block] = 2.0**-99 if wanted.power_of_two else 1e-30
    return Quantised(codes, scales)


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
}
# For the calls that have one layout only.
_FIXED = ("production", "row-major")
_CHOICES = {
    "call": ("dense", "contiguous", "masked", "k-grouped"),
    "values": tuple(KINDS),
    "scales": ("production", "row-major", "column-major", "transposed", "packed"),
    "add": ("", "c", "in-place", "bias"),
    "output": ("bfloat16", "float32"),
    "form": ("nt", "nn", "tn", "tt"),
    "strided": (False, True),
    "b_blocks": (False, True),
}


@dataclass(frozen=True)
class Case:
    """What the fields mean for each call:

    call        m                          groups
    dense       rows                       (none)
    contiguous  rows of -1 at the end      the rows of each group
    masked      rows that a group can hold the rows of each group
    k-grouped   rows                       the K of each group; k is not used

    `scales` is their layout: "row-major", A's "column-major", B's "transposed", or both "packed" as UE8M0.
    "production" is what real callers pass: packed on Blackwell, and column-major elsewhere. On Blackwell, B's
    float32 scales come one for each row, or with `b_blocks` one for each block, which some builds cannot pack.
    `add` is a separate "c", a c that is d ("in-place"), or a "bias". `strided` makes a, b and d views of wider tensors.
    """

    call: str = "dense"
    m: int = 0
    n: int = 128
    k: int = 128
    groups: tuple[int, ...] = ()
    values: str = "integers"
    scales: str = "production"
    add: str = ""
    output: str = "bfloat16"
    form: str = "nt"
    strided: bool = False
    repeats: int = 1
    b_blocks: bool = False

    def __post_init__(self) -> None:
        for name, valid in _CHOICES.items():
            _need(getattr(self, name) in valid, f"{name} must be one of {', '.join(map(repr, valid))}")
        sizes = (self.m, self.n, self.k, self.repeats, *self.groups)
        _need(all(type(size) is int and size >= 0 for size in sizes), "sizes must be whole numbers, none negative")
        _need(1 <= self.repeats <= _MOST_REPEATS, f"repeats must be from 1 to {_MOST_REPEATS}")
        _need(self.n > 0 and self.n % 8 == 0, "n must be a positive multiple of 8")
        _need(self.k % 16 == 0, "k must be a multiple of 16")
        _need(not self.accumulates or self.output == "float32", "adding to c needs a float32 output")
        _need(not KINDS[self.values].exact or self.depth <= LONGEST_EXACT_K, f"exact needs K <= {LONGEST_EXACT_K}")
        self._check_dense() if self.call == "dense" else self._check_grouped()
        self._check_size()

    @property
    def accumulates(self) -> bool:
        return self.add in ("c", "in-place")

    @property
    def task(self) -> str:
        """The call, but "accumulate" for a dense one with c: the first generation has another function for that."""
        return "accumulate" if self.call == "dense" and self.accumulates else self.call

    @property
    def b_scales_per_row(self) -> bool:
        return self.accumulates or self.scales == "packed" or not self.b_blocks

    def on(self, *, blackwell: bool) -> Case:
        """With the layout of its scales settled."""
        is_fixed = self.form != "nt" or self.call == "k-grouped"
        usual = "row-major" if is_fixed else "packed" if blackwell else "column-major"
        scales = usual if self.scales == "production" else self.scales
        return replace(self, scales=scales, b_blocks=self.b_blocks or not blackwell)

    @property
    def depth(self) -> int:
        """The columns of A and B."""
        return sum(self.groups) if self.call == "k-grouped" else self.k

    def _check_dense(self) -> None:
        _need(not self.groups, "a dense call has no groups")
        _need(self.form == "nt" or self.m % 16 == self.n % 16 == 0, "a transposed form needs m and n in steps of 16")
        _need(self.form == "nt" or (self.scales in _FIXED and not self.strided), "a form fixes the layout")
        _need(not self.strided or min(self.m, self.k) > 0, "a strided case cannot be empty")

    def _check_grouped(self) -> None:
        _need(0 < len(self.groups) <= _MOST_GROUPS, f"a grouped call needs 1 to {_MOST_GROUPS} groups")
        _need((self.form, self.strided) == ("nt", False), "form and strided are for dense calls")
        _need(self.m % BLOCK == 0, f"m must be a multiple of {BLOCK} in a grouped call")
        _need(self.m > 0 or self.call == "contiguous", "m must be positive")
        if self.call == "k-grouped":
            _need(self.accumulates and self.scales in _FIXED, "k-grouped needs add, and fixes its scales' layout")
            _need(all(size % BLOCK == 0 for size in (self.n, *self.groups)), f"n and each K go in steps of {BLOCK}")
        else:
            _need(self.k > 0 and (self.add, self.output) == ("", "bfloat16"), "this call needs k, bfloat16 and no add")
            _need(self.call != "masked" or max(self.groups) <= self.m, "no group can have more than m rows")

    def _check_size(self) -> None:
        count = max(1, len(self.groups))
        rows = self.m + sum(self.groups) + BLOCK * count if self.call == "contiguous" else self.m * count
        weights = self.n * (1 if self.call == "k-grouped" else count)
        refuse_if_too_large(rows * self.n * self.depth, max(rows * self.n, rows * self.depth, weights * self.depth))


def _need(holds: bool, rule: str) -> None:
    if not holds:
        raise ValueError(rule)
