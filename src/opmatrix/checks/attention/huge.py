"""Tensors past 2^31 elements. They hold copies of a small case, whose reference then serves for any of them."""

from __future__ import annotations

import contextlib
from dataclasses import dataclass
from typing import Literal

import numpy as np

from opmatrix.checks.attention.cases import TRAINED, Case
from opmatrix.checks.attention.inputs import Inputs, sample
from opmatrix.checks.attention.library import Route
from opmatrix.checks.attention.numerics import AXES, Results, Run, need_memory_for_scores, on_each_route
from opmatrix.checks.bridge import Array, Tensor
from opmatrix.checks.failures import named
from opmatrix.checks.trial import Trial


@dataclass(frozen=True)
class Copies:
    """The case has one mask for all heads, and no sink. Its size is no power of two, so a wrapped offset shows."""

    case: Case
    along: Literal["batch", "head"]
    count: int


def copies_match(trial: Trial, copies: Copies) -> None:
    case = copies.case
    q, k, v, out = (
        2 * copies.count * case.batch * rows * dim
        for rows, dim in (
            (case.queries * case.heads, case.dim),
            (case.keys * case.kv_heads, case.dim),
            (case.keys * case.kv_heads, case.dims[1] * (case.fused != "v-in-k")),
            (case.queries * case.heads, case.dims[1]),
        )
    )
    # Each gradient is summed in float32 before it is stored.
    trial.need_memory(host=max(q, k, v), device=(q + k + v) * (4 if case.backward else 1) + out * (1 + case.backward))
    need_memory_for_scores(trial, case, copies.count)
    inputs = Inputs(case, trial.rng)
    on_each_route(trial, [case], lambda route: _CopiesRun(trial, inputs, route, copies).judge())


class _CopiesRun(Run):
    def __init__(self, trial: Trial, inputs: Inputs, route: Route, copies: Copies) -> None:
        self.copies = copies
        # The guards watch a tensor only while it is in use.
        self.held: list[Tensor] = []
        super().__init__(trial, inputs, route)

    def judge(self) -> None:
        results = self.forward()
        gradients = self.backward(results["out"])
        for copy in sample(self.copies.count, 2, self.trial.rng).tolist():
            with named(f"copy {copy} of {self.copies.count}"):
                self.compare(self._one_copy({**results, **gradients}, copy))
        with_backward = bool(gradients)
        del results, gradients
        self.time(with_backward=with_backward)

    def _placed(self) -> dict[str, Tensor]:
        arrays = self.inputs.arrays
        if self.case.fused == "v-in-k":
            del arrays["v"]
        tensors = {name: self._copied(name, array) for name, array in arrays.items()}
        return {"v": tensors["k"], **tensors}

    def _copied(self, name: str, array: Array) -> Tensor:
        bridge, axis = self.trial.bridge, 0 if self.copies.along == "batch" else 2
        count = 1 if axis and name not in self.case.layouts else self.copies.count
        before, after = array.shape[:axis], array.shape[axis:]
        copies = np.broadcast_to(np.expand_dims(array, axis), (*before, count, *after))
        whole = bridge.tensor(copies, grad=self.case.backward and name in TRAINED, name=name)
        self.held.append(whole)
        return whole.reshape([*before, count * after[0], *after[1:]])

    def _one_copy(self, results: Results, copy: int) -> Results:
        def part(name: str, tensor: Tensor) -> Tensor:
            axis = AXES[name].index(self.copies.along)
            size = tensor.shape[axis] // self.copies.count
            return tensor.detach()[(slice(None),) * axis + (slice(copy * size, (copy + 1) * size),)]

        return {name: part(name, tensor) for name, tensor in results.items()}

    def _watching(self, out: Tensor) -> contextlib.AbstractContextManager[None]:
        """Not at this size: it would copy both to the host."""
        return contextlib.nullcontext()
