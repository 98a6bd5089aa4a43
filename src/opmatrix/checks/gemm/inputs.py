"""A case's numbers, what the reference expects of them, and the call in the layouts that real callers use."""

from __future__ import annotations

import math
from collections.abc import Iterator
from dataclasses import dataclass, field
from itertools import accumulate
from typing import Any

import ml_dtypes
import numpy as np

from opmatrix.checks.bridge import Bridge, Tensor
from opmatrix.checks.gemm.cases import KINDS, Case, Wanted
from opmatrix.checks.gemm.library import OLD_NAMES, Library
from opmatrix.reference import gemm, tensor_core
from opmatrix.reference.quantise import BLOCK, FP8, Array, Quantised, count_blocks, pack_ue8m0, with_row_scales

Pair = tuple[Tensor, Tensor]

# The columns, and the rows of the output, that a strided case leaves unused. Rows still start on 16 bytes.
_MARGIN = 16
_UNTOUCHED = 12345


@dataclass(frozen=True)
class Problem:
    """`layout` holds each row's group for a contiguous call, and the sizes of the groups for the others."""

    case: Case
    a: Quantised
    b: Quantised
    addend: Array | None
    layout: Array
    shape: tuple[int, ...]

    @property
    def dtype(self) -> np.dtype[np.generic]:
        return _dtype(self.case)

    def expected(self, accumulator: str) -> gemm.Expected:
        if self.case.call == "contiguous":
            return gemm.contiguous(self.a, self.b, self.layout, accumulator=accumulator)
        if self.case.call == "masked":
            return gemm.masked(self.a, self.b, self.layout, accumulator=accumulator)
        if self.case.call == "k-grouped":
            return gemm.k_grouped(self.a, self.b, self.case.groups, self.addend, accumulator=accumulator)
        return gemm.dense(self.a, self.b, self.addend, accumulator=accumulator, output=self.case.output)

    def modelled(self, gpu: str, most_products: int) -> Iterator[tuple[Any, Array]]:
        """Places in a float32 d, spread evenly, and the bits that the hardware model gives there."""
        case, side = self.case, max(1, math.isqrt(most_products // max(1, self.case.depth)))
        rows, columns = (np.arange(0, size, count_blocks(size, side) or 1) for size in (case.m, case.n))
        a, b = (
            Quantised(*(part[kept] for part in with_row_scales(each)))
            for each, kept in ((self.a, rows), (self.b, columns))
        )
        start = np.broadcast_to(0 if self.addend is None else self.addend, self.shape)
        ks = case.groups or (case.k,)
        for group, (k, end) in enumerate(zip(ks, accumulate(ks), strict=True)):
            where: tuple[Any, ...] = (*[group] * bool(case.groups), *np.ix_(rows, columns))
            blocks = slice((end - k) // BLOCK, count_blocks(end))
            left, right = ((codes[:, end - k : end], scales[:, blocks]) for codes, scales in (a, b))
            yield where, tensor_core.product(left, right, start[where], gpu=gpu)


def draw(case: Case, rng: np.random.Generator, *, power_of_two: bool, alignment: int = BLOCK) -> Problem:
    """`alignment` is the multiple on which each group of a contiguous call starts."""
    layout = _indices(case, alignment) if case.call == "contiguous" else np.array(case.groups, np.int32)
    count = len(case.groups)
    rows = {"contiguous": (len(layout),), "masked": (count, case.m)}.get(case.call, (case.m,))
    columns = (count, case.n) if case.call in ("contiguous", "masked") else (case.n,)
    shape = (count, case.m, case.n) if case.call == "k-grouped" else (*rows, case.n)

    kind = KINDS[case.values]
    a = kind.draw(Wanted(rng, (*rows, case.depth), 1, power_of_two))
    b = kind.draw(Wanted(rng, (*columns, case.depth), 1 if case.b_scales_per_row else BLOCK, power_of_two))
    if case.call == "contiguous":
        _spoil(a.codes, layout < 0, rng)
    if case.call == "masked":
        _spoil(a.codes, np.arange(case.m) >= layout[:, None], rng)

    addend = None
    if case.add:
        size = shape[-1:] if case.add == "bias" else shape
        # Only a float32 c holds the odd integers above 256, so a c that passes through bfloat16 shows.
        values = rng.integers(-1000, 1000, size) if kind.exact else 8 * rng.standard_normal(size)
        addend = (values * kind.takes_addend).astype(np.float32).astype(_dtype(case))
    return Problem(case, a, b, addend, layout, shape)


def _dtype(case: Case) -> np.dtype[np.generic]:
    return np.dtype(ml_dtypes.bfloat16 if case.output == "bfloat16" else np.float32)


def _indices(case: Case, alignment: int) -> Array:
    runs = [[group] * size + [-1] * (-size % alignment) for group, size in enumerate(case.groups)]
    spare = [-1] * (count_blocks(case.m, alignment) * alignment)
    return np.array([index for run in [*runs, spare] for index in run], np.int32)


def _spoil(codes: Array, padding: Array, rng: np.random.Generator) -> None:
    """Any codes, NaN among them. The scales stay valid, because Blackwell packs those of the padding too."""
    codes[padding] = rng.integers(256, size=(int(padding.sum()), codes.shape[-1]), dtype=np.uint8).view(FP8)


@dataclass
class Call:
    """`surroundings` is the larger tensor of which a strided `d` is the top left corner."""

    a: Pair
    b: Pair
    d: Tensor
    surroundings: Tensor | None = None
    more: list[Any] = field(default_factory=list)
    keywords: dict[str, Any] = field(default_factory=dict)

    @property
    def arguments(self) -> list[Any]:
        """By position, because releases differ in what they call these."""
        return [self.a, self.b, self.d, *self.more]

    def inputs(self, bridge: Bridge) -> dict[str, Tensor]:
        """Every tensor that the call must leave alone."""
        named = {"a": self.a[0], "scales of a": self.a[1], "b": self.b[0], "scales of b": self.b[1], **self.keywords}
        named["group layout"] = next(filter(bridge.is_tensor, self.more), None)
        return {name: value for name, value in named.items() if bridge.is_tensor(value) and value is not self.d}


def prepare(problem: Problem, library: Library, name: str) -> Call:
    case, bridge, old = problem.case, library.subject.bridge, name in OLD_NAMES.values()
    if case.call == "k-grouped":
        a, b = (_joined_along_k(operand, case.groups, library, old) for operand in (problem.a, problem.b))
    else:
        a = _operand(problem.a, problem, library, case.form[0] == "t", case.scales == "column-major")
        b = _operand(problem.b, problem, library, case.form[1] == "n", case.scales == "transposed")
    call = Call(a, b, *_output(problem, library))

    if case.call == "k-grouped":
        call.more.append(list(case.groups))
    if case.call != "dense" and not (old and case.call == "k-grouped"):
        call.more.append(bridge.tensor(problem.layout))
    if case.call == "masked":
        # Only a hint for tuning, so a group may be well above it.
        call.more.append(max(1, sum(case.groups) // len(case.groups)))
    if problem.addend is not None and not old:
        addend = call.d if case.add == "in-place" else bridge.tensor(problem.addend)
        call.keywords["bias" if case.add == "bias" else "c"] = addend
    if case.b_scales_per_row and (case.accumulates or case.scales != "packed") and case.call != "k-grouped" and not old:
        call.keywords["recipe"] = (1, 1, BLOCK)
    return call


def _operand(operand: Quantised, problem: Problem, library: Library, transposed: bool, by_column: bool) -> Pair:
    case, bridge, (codes, scales) = problem.case, library.subject.bridge, operand
    if transposed:
        # Blackwell reads a matrix that really is stored the other way round. Hopper takes only a view.
        return (bridge.tensor if library.blackwell else bridge.column_major)(codes.T), bridge.column_major(scales.T)
    strided = case.strided and not library.ignores_row_strides(case)
    tensor = bridge.strided(codes, (case.k + _MARGIN, 1)) if strided else _matrix(codes, library)
    if case.scales == "packed":
        return tensor, bridge.column_major(pack_ue8m0(scales), align=4)
    if by_column:
        return tensor, bridge.column_major(scales, align=4 if case.scales == "column-major" else 1)
    return tensor, bridge.tensor(scales)


def _joined_along_k(operand: Quantised, ks: tuple[int, ...], library: Library, old: bool) -> Pair:
    bridge, (codes, scales) = library.subject.bridge, operand
    if library.blackwell and not old:
        return bridge.tensor(codes.T), bridge.tensor(scales.T)
    flat = np.concatenate([codes[:, end - k : end].ravel() for k, end in zip(ks, accumulate(ks), strict=True)])
    return bridge.tensor(flat), bridge.tensor(scales.T) if old else bridge.column_major(scales)


def _output(problem: Problem, library: Library) -> tuple[Tensor, Tensor | None]:
    """Full of NaN unless it is also c, so that an element shows if it is not written, or is read."""
    bridge = library.subject.bridge
    in_place = problem.addend is not None and problem.case.add == "in-place"
    start = np.full(problem.shape, problem.addend if in_place else np.nan, problem.dtype)
    if not problem.case.strided:
        return _matrix(start, library), None
    wider = np.full([size + _MARGIN for size in start.shape], _UNTOUCHED, np.float32).astype(start.dtype)
    wider[: len(start), : start.shape[1]] = start
    surroundings = bridge.tensor(wider)
    return bridge.view(surroundings, start.shape, (wider.shape[1], 1)), surroundings


def _matrix(array: Array, library: Library) -> Tensor:
    """Paddle gives a new empty tensor no last stride of 1, which the library would refuse. A slice has one, but
    Paddle does not call it contiguous, which is what the first generation asks."""
    bridge = library.subject.bridge
    if array.size or array.ndim != 2 or library.has_only_the_old_name("dense"):
        return bridge.tensor(array)
    rows, columns = array.shape
    return bridge.tensor(np.zeros((max(rows, 1), max(columns, _MARGIN)), array.dtype))[:rows, :columns]
