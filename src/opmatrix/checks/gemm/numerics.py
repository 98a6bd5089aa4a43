"""The checks that compare products."""

from __future__ import annotations

import contextlib
import warnings
from dataclasses import replace
from numbers import Integral
from typing import Any

import numpy as np

from opmatrix.checks import compare
from opmatrix.checks.failures import CheckFailed, NotRun, named
from opmatrix.checks.gemm.cases import Case
from opmatrix.checks.gemm.inputs import Call, output, prepare
from opmatrix.checks.gemm.library import OLD_NAMES, Library
from opmatrix.checks.gemm.problems import Problem, draw
from opmatrix.checks.gemm.values import KINDS
from opmatrix.checks.trial import Trial
from opmatrix.reference.quantise import BLOCK, Array

_LARGEST_ALIGNMENT = 1024
# The model is slow, so a larger case is sampled.
_MODELLED_PRODUCTS = 2**22
# Of a case's tensors, at the peak.
_HOST_COPIES, _DEVICE_COPIES = 5, 1.25
_EVERY_K = [*range(16, 512, 16), *range(512, 4097, BLOCK)]
_AXES = ("group", "row", "column")


def check_product(trial: Trial, case: Case) -> None:
    _check_function(trial, case, Library(trial.subject).names(case.task, case.form)[0])


def check_every_name(trial: Trial, case: Case) -> None:
    """Callers use the aliases and the first generation's names too, and one of them may be bound wrongly."""
    for name in Library(trial.subject).names(case.task, case.form):
        trial.note(called=name)
        try:
            _check_function(trial, case, name)
        except NotRun as reason:
            trial.leave_out(name, str(reason))


def check_each(trial: Trial, cases: tuple[Case, ...]) -> None:
    """The calls through which one defect shows."""
    for case in cases:
        try:
            check_product(trial, case)
        except NotRun as reason:
            trial.leave_out(f"{case.call} with {case.scales} scales", str(reason))


def check_every_k(trial: Trial, case: Case) -> None:
    """K decides how the work is split and how full a word of scales is. Where it can be, K is not compiled in."""
    library = Library(trial.subject)
    with contextlib.suppress(NotRun):
        case = library.fitted(replace(case, compiled_dims="n"), library.names(case.task)[0])
    check_product(trial, case)
    for k in _EVERY_K[: trial.settings.examples or None]:
        with named(f"with K = {k}"), contextlib.suppress(NotRun):
            check_product(trial, replace(case, k=k))


def check_mantissa_shows(trial: Trial, case: Case) -> None:
    """Blackwell keeps only a scale's exponent. Other scales give wrong sums without an error, and the bound sees it."""
    library = Library(trial.subject)
    if not library.blackwell:
        raise NotRun("only Blackwell packs float32 scales")
    check_product(trial, case)
    problem = draw(case, trial.rng, power_of_two=False)
    d = _Turn(trial, problem, library.names(case.task)[0]).run()
    value, bound, _ = problem.expected("blackwell")
    try:
        compare.within("d", d, value, bound)
    except CheckFailed:
        return
    raise CheckFailed("scales that are no powers of two gave the right answer, which they cannot on Blackwell")


def _check_function(trial: Trial, case: Case, name: str) -> None:
    library = Library(trial.subject)
    case = library.fitted(case, name)
    if name in OLD_NAMES.values():
        trial.note(called=name)
    if case.strided and library.ignores_row_strides(case):
        trial.leave_out("strided a and b", "Hopper's kernel with c ignores their row strides")
    if case.sampled:
        size = sum(case.elements) + case.elements[2] * (1 if case.output == "bfloat16" else 3 + 4 * (case.add == "c"))
        trial.need_memory(host=_HOST_COPIES * size, device=_DEVICE_COPIES * size)
    with library.set_to(case.settings):
        cases = [case, *([_other(case, library)] if case.again else [])]
        alignment = _alignment(trial, case)
        turns = [
            _Turn(trial, draw(each, trial.rng, power_of_two=library.blackwell, alignment=alignment), name)
            for each in cases
        ]
        shared = prepare(turns[0].problem, library, name) if case.again == "refilled" else None
        for number in range(case.repeats):
            turn = turns[number % len(turns)]
            turn.judge(turn.run(into=shared), number)
        last = turn.call
        trial.time(name, lambda: trial.subject.function(name)(*last.arguments, **last.keywords))


def _other(case: Case, library: Library) -> Case:
    """The same kernel and shapes, with the groups the other way round. A moved tensor has other strides if it can."""
    groups = case.groups if case.cut else case.groups[::-1]
    if case.again == "refilled":
        return replace(case, groups=groups)
    free = {"dense": "abcd", "contiguous": "ad"}.get(case.call, "") if library.takes_gaps else ""
    free = free.lstrip("ab") if library.ignores_row_strides(case) else free
    layouts: dict[str, Any] = {
        f"{tensor}_layout": "" if layout else "gaps" if tensor in free else "offset"
        for tensor, layout in zip("abcd", case.layouts, strict=True)
        if layout != "transposed"
    }
    return replace(case, groups=groups, **layouts)


class _Turn:
    """One problem, which may be run many times."""

    def __init__(self, trial: Trial, problem: Problem, name: str) -> None:
        self._trial, self.problem, self._name, self._library = trial, problem, name, Library(trial.subject)
        self.call = prepare(problem, self._library, name)
        self._first: Array | None = None

    def run(self, into: Call | None = None) -> Array:
        """With `into`, the data goes into that call's tensors, where a cache that trusts an address goes wrong."""
        trial, bridge, call = self._trial, self._trial.bridge, into or self.call
        if into:
            into.refill(self.call, bridge)
        elif self._first is not None:
            call.d = output(self.problem, self._library)
            call.keywords |= {"c": call.d} if self.problem.case.add == "in-place" and "c" in call.keywords else {}
        # Reading every input back costs more than a small call. One that a repeat changes spoils the next.
        watched = call.inputs(bridge) if self._first is None else {}
        with trial.unchanged(**watched), warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always")
            returned = trial.call(trial.subject.function(self._name), *call.arguments, **call.keywords)
        if any(getattr(each.category, "__opmatrix_fake__", False) for each in caught):
            trial.note(sums="approximated")
        d = bridge.array(call.d)
        if returned is not None and returned is not call.d and d.size and np.isnan(d).all() and not call.more:
            raise CheckFailed(f"{self._name} returned a result and left d as it was. It must write into d")
        return d

    def judge(self, d: Array, number: int) -> None:
        trial, problem, name = self._trial, self.problem, f"d of call {number + 1}" if number else "d"
        # DeepGEMM sums each element in one fixed order. An implementation may split K, and add in any order.
        if self._first is not None and trial.subject.backend != "impl":
            axes, where = _AXES[-d.ndim :], problem.defined_rows[..., None]
            trial.exact(
                f"{name}, compared with the first call on the same data",
                d,
                self._first,
                bits=True,
                axes=axes,
                where=where,
            )
            return
        if self._first is not None and d.tobytes() == self._first.tobytes():
            return
        if not number and problem.case.output == "float32":
            self._hold_beside_the_model(d)
        self._first = d
        self._judge_sample(name, d) if problem.case.sampled else self._judge_all(name, d, problem)

    def _judge_sample(self, name: str, d: Array) -> None:
        problem = self.problem
        rows, columns = problem.sample(self._trial.rng)
        try:
            self._judge_all(f"{name} (sampled)", d[..., rows[:, None], columns], problem.part(rows, columns))
        except CheckFailed as failure:
            *group, row, column = failure.data["worst"]["index"]
            place = [*group, int(rows[row]), int(columns[column])]
            detail = f"The worst element is at {place} in d. Below, only the sample is counted.\n{failure.detail}"
            raise CheckFailed(failure.summary, detail, data=failure.data) from None
        unwritten = np.isnan(d).any(axis=-1) & problem.defined_rows
        self._trial.exact(f"NaN in the rows of {name}", unwritten, np.zeros_like(unwritten), axes=_AXES[-d.ndim : -1])

    def _judge_all(self, name: str, d: Array, problem: Problem) -> None:
        """Called after the kernel, so that a function which declines a production shape costs no reference."""
        trial, kind, dtype, axes = self._trial, KINDS[problem.case.values], problem.dtype, _AXES[-d.ndim :]
        accumulator = "blackwell" if self._library.blackwell else kind.on_hopper
        value, bound, defined = problem.expected(accumulator)
        if kind.exact:
            trial.exact(name, d, value.astype(np.float32).astype(dtype), dtype=dtype, axes=axes, where=defined)
        else:
            trial.note(bound=accumulator)
            trial.within(name, d, value, bound, dtype=dtype, axes=axes, where=defined, uncalibrated=True)

    def _hold_beside_the_model(self, d: Array) -> None:
        # The bits of a call that a fake has approximated say nothing.
        case = self.problem.case
        if "sums" not in self._trial.notes and case.widths == (BLOCK, BLOCK) and not case.sampled:
            for where, bits in self.problem.modelled(self._library.gpu, _MODELLED_PRODUCTS):
                self._trial.beside_the_model(d[where], bits)


def _alignment(trial: Trial, case: Case) -> int:
    names = "get_mk_alignment_for_contiguous_layout", "get_m_alignment_for_contiguous_layout"
    if case.call == "contiguous":
        with contextlib.suppress(NotRun):
            alignment = trial.call(Library(trial.subject).helper(*names))
            if not (isinstance(alignment, Integral) and 0 < int(alignment) <= _LARGEST_ALIGNMENT):
                raise CheckFailed(f"the groups' alignment is {alignment!r}, expected 1 to {_LARGEST_ALIGNMENT}")
            return int(alignment)
    return BLOCK
