"""Wrong calls that every release since July 2025 refuses on the host, before anything reaches the device."""

from __future__ import annotations

import re
from collections.abc import Callable
from dataclasses import dataclass, field, replace

import ml_dtypes
import numpy as np

from opmatrix.checks.bridge import Bridge
from opmatrix.checks.failures import NotRun, failure_from
from opmatrix.checks.gemm.cases import Case
from opmatrix.checks.gemm.inputs import Call, prepare
from opmatrix.checks.gemm.library import OLD_NAMES, Library
from opmatrix.checks.gemm.problems import Problem, draw
from opmatrix.checks.model import fixed
from opmatrix.checks.trial import Trial
from opmatrix.reference.quantise import pack_ue8m0

_DENSE = Case(m=128, k=1024)
_MASKED = Case("masked", m=128, groups=(1, 2))
# A missing or failing compiler is an "Assertion error" too, raised from the library's jit folder.
_FROM_THE_COMPILER = re.compile(r"\bjit/|nvcc|nvrtc|cuobjdump", re.IGNORECASE)


@dataclass(frozen=True)
class Mistake:
    what: str
    case: Case
    make: Callable[[Call, Problem, Bridge], Call] = field(repr=False)


def check_refusal(trial: Trial, mistake: Mistake) -> None:
    library = Library(trial.subject)
    name = library.names(mistake.case.task)[0]
    if name in OLD_NAMES.values():
        raise NotRun("some copies of the first generation have their argument checks taken out")
    problem = draw(library.settled(mistake.case, name), trial.rng, power_of_two=True)
    call = mistake.make(prepare(problem, library, name), problem, trial.bridge)
    with trial.refuses(mistake.what, RuntimeError, match="Assertion error"):
        try:
            trial.subject.function(name)(*call.arguments)
        except RuntimeError as error:
            if _FROM_THE_COMPILER.search(str(error)):
                raise failure_from(
                    error, f"{mistake.what} got as far as the compiler, which raised", "raised"
                ) from None
            raise


def _shorter_b(call: Call, problem: Problem, bridge: Bridge) -> Call:
    return replace(call, b=(bridge.tensor(problem.b.codes[:, :-16]), call.b[1]))


def _bfloat16_a(call: Call, problem: Problem, bridge: Bridge) -> Call:
    return replace(call, a=(bridge.tensor(np.zeros(problem.a.codes.shape, ml_dtypes.bfloat16)), call.a[1]))


def _too_few_scales(call: Call, problem: Problem, bridge: Bridge) -> Call:
    return replace(call, a=(call.a[0], bridge.tensor(problem.a.scales[:, :-1])))


def _row_major_packed_scales(call: Call, problem: Problem, bridge: Bridge) -> Call:
    return replace(call, a=(call.a[0], bridge.tensor(pack_ue8m0(problem.a.scales))))


def _float16_d(call: Call, problem: Problem, bridge: Bridge) -> Call:
    return replace(call, d=bridge.tensor(np.zeros(problem.shape, np.float16)))


def _column_major_d(call: Call, problem: Problem, bridge: Bridge) -> Call:
    return replace(call, d=bridge.column_major(np.zeros(problem.shape, problem.dtype)))


def _int64_layout(call: Call, problem: Problem, bridge: Bridge) -> Call:
    return replace(call, more=[bridge.tensor(problem.layout.astype(np.int64)), *call.more[1:]])


def _no_expected_rows(call: Call, problem: Problem, bridge: Bridge) -> Call:
    return replace(call, more=[call.more[0], 0])


_MISTAKES = {
    "unequal-k": Mistake("a b whose K differs from a's", _DENSE, _shorter_b),
    "bfloat16-operand": Mistake("a bfloat16 a", _DENSE, _bfloat16_a),
    "scale-shape": Mistake("an a with too few scales", _DENSE, _too_few_scales),
    "row-major-packed-scales": Mistake("an a with row-major packed scales", _DENSE, _row_major_packed_scales),
    "float16-output": Mistake("a float16 d", _DENSE, _float16_d),
    "column-major-output": Mistake("a column-major d", _DENSE, _column_major_d),
    "int64-indices": Mistake("an int64 group layout", Case("contiguous", groups=(1, 2)), _int64_layout),
    "int64-counts": Mistake("an int64 masked_m", _MASKED, _int64_layout),
    "expected-m-of-zero": Mistake("expected_m = 0", _MASKED, _no_expected_rows),
}

CHECKS = [fixed(f"refuses/{id}", check_refusal, mistake) for id, mistake in _MISTAKES.items()]
