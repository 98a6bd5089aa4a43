"""A problem as a call: its tensors in the case's layouts, and its keywords."""

from __future__ import annotations

from dataclasses import dataclass, field
from itertools import accumulate
from typing import Any

import numpy as np

from opmatrix.checks.bridge import Bridge, Tensor
from opmatrix.checks.gemm.library import OLD_NAMES, Library
from opmatrix.checks.gemm.problems import Problem
from opmatrix.reference.quantise import Array, Quantised, pack_ue8m0

Pair = tuple[Tensor, Tensor]

# The copy engine needs every row to start on a multiple of this.
_ROW_BYTES = 16
# The columns that a view with gaps leaves unused.
_MARGIN = 16


@dataclass
class Call:
    a: Pair
    b: Pair
    d: Tensor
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

    def refill(self, other: Call, bridge: Bridge) -> None:
        """Take the data of a call with the same shapes."""
        for name, tensor in self.inputs(bridge).items():
            bridge.overwrite(tensor, other.inputs(bridge)[name])
        bridge.overwrite(self.d, other.d)
        self.more = [own if bridge.is_tensor(own) else new for own, new in zip(self.more, other.more, strict=True)]


def prepare(problem: Problem, library: Library, name: str) -> Call:
    case, bridge, old = problem.case, library.subject.bridge, name in OLD_NAMES.values()
    if case.call == "k-grouped":
        a = _joined_along_k("a", problem.a, problem, library, old, case.a_layout)
        b = _joined_along_k("b", problem.b, problem, library, old, case.b_layout)
    else:
        usual = "wider" * (case.strided and not library.ignores_row_strides(case))
        a_scales = "row-major" if case.scales == "transposed" else case.scales
        b_scales = "transposed" if case.scales_of_b.startswith("transposed") else case.scales_of_b
        a = _operand("a", problem.a, library, case.a_layout or usual, a_scales, turned=case.form[0] == "t")
        b = _operand("b", problem.b, library, case.b_layout or usual, b_scales, turned=case.form[1] == "n")
    call = Call(a, b, output(problem, library), keywords={} if old else case.keywords)

    if case.call == "k-grouped":
        call.more.append(problem.layout.tolist())
    if case.call != "dense" and not (old and case.call == "k-grouped"):
        call.more.append(bridge.tensor(_ends(problem) if case.order == "ends" else problem.layout, name="group layout"))
    if case.call == "masked":
        # Only a hint for tuning, so a group may be well above it.
        call.more.append(case.hint or max(1, sum(case.groups) // len(case.groups)))
    if problem.addend is not None and case.add == "bias":
        call.keywords["bias"] = bridge.tensor(problem.addend, name="bias")
    elif problem.addend is not None and not old:
        call.keywords["c"] = call.d if case.add == "in-place" else _matrix("c", problem.addend, library, case.c_layout)
    return call


def output(problem: Problem, library: Library) -> Tensor:
    """Full of NaN unless it is also c, so that an element shows if it is not written, or is read."""
    case = problem.case
    start = problem.addend if problem.addend is not None and case.add == "in-place" else np.array(np.nan, problem.dtype)
    return _matrix("d", np.broadcast_to(start, problem.shape), library, case.d_layout or "wider" * case.strided)


def _ends(problem: Problem) -> Array:
    """Each group starts at the first aligned row after the one before it."""
    sizes = np.array(problem.case.groups)
    padding = -sizes % problem.alignment
    ends: Array = np.cumsum(sizes + padding) - padding
    return ends.astype(np.int32)


def _operand(name: str, operand: Quantised, library: Library, layout: str, scales: str, *, turned: bool) -> Pair:
    """`turned` is how the form wants it. Blackwell reads a matrix that is stored either way; Hopper takes a view."""
    by_column = library.blackwell and turned != (layout == "transposed")
    codes = _matrix(name, operand.codes, library, layout, by_column=by_column, turned=turned)
    values = pack_ue8m0(operand.scales) if scales == "packed" else operand.scales
    rows, columns = values.shape[-2:]
    pitches: dict[str, int] = {
        "packed": rows + -rows % 4,
        "column-major": rows + -rows % 4,
        "transposed": rows,
        "gaps": columns + 3,
    }
    pitch = pitches.get(scales) or columns
    by_column, start = scales in ("packed", "column-major", "transposed"), 4 * (layout in ("offset", "gaps"))
    return codes, _stored(f"the scales of {name}", values, library, pitch, start, by_column, turned)


def _joined_along_k(name: str, operand: Quantised, problem: Problem, library: Library, old: bool, layout: str) -> Pair:
    bridge, (codes, scales), ks = library.subject.bridge, operand, problem.layout.tolist()
    start = _ROW_BYTES * bool(layout)
    if library.blackwell and not old:
        return bridge.strided(codes.T, [len(codes), 1], start=start, name=name), bridge.tensor(scales.T)
    flat = np.concatenate([codes[:, end - k : end].ravel() for k, end in zip(ks, accumulate(ks), strict=True)])
    tensor = bridge.strided(flat, [1], start=start, name=name)
    return tensor, bridge.tensor(scales.T) if old else bridge.column_major(scales)


def _matrix(
    name: str, array: Array, library: Library, layout: str, *, by_column: bool = False, turned: bool = False
) -> Tensor:
    """A view starts on 16 bytes and no more, which is the least that the kernels take."""
    step, inner = _ROW_BYTES // array.itemsize, array.shape[-2 if by_column else -1]
    pitch = inner + -inner % step + _MARGIN * (layout in ("gaps", "wider"))
    return _stored(name, array, library, pitch, step * (layout in ("offset", "gaps")), by_column, turned)


def _stored(name: str, array: Array, library: Library, pitch: int, start: int, by_column: bool, turned: bool) -> Tensor:
    bridge, (rows, columns) = library.subject.bridge, array.shape[-2:]
    if array.size == 0 and array.ndim == 2 and not library.has_only_the_old_name("dense"):
        # Paddle gives a new empty tensor no last stride of 1, which the library would refuse. A slice has one, but
        # Paddle does not call it contiguous, which is what the first generation asks.
        empty = bridge.tensor(np.zeros((max(rows, 1), max(columns, _MARGIN)), array.dtype))[:rows, :columns]
        return empty.T if turned else empty
    last = [1, pitch] if by_column else [pitch, 1]
    outer = [pitch * (columns if by_column else rows)] * (array.ndim - 2)
    array, last = (array.swapaxes(-1, -2), last[::-1]) if turned else (array, last)
    return bridge.strided(array, [*outer, *last], start=start, name=name)
