"""A suite for testing the harness itself. Its operator doubles a matrix, so its checks cost nothing."""

import os
import sys
from dataclasses import dataclass, replace
from types import SimpleNamespace

import numpy as np

from opmatrix.checks.defects import Defect
from opmatrix.checks.model import Suite, fixed, generated


@dataclass(frozen=True)
class Shape:
    rows: int
    columns: int = 1

    def __post_init__(self):
        if not 0 < self.rows * self.columns <= 10**6:
            raise ValueError("a case holds 1 to 1,000,000 elements")


def doubles(trial, shape):
    x = trial.rng.normal(size=(shape.rows, shape.columns)).astype(np.float32)
    tensor = trial.bridge.tensor(x)
    with trial.unchanged(x=tensor):
        y = trial.call(trial.subject.value, tensor)
    if trial.subject.device == "gpu":
        trial.note(devices=os.environ.get("CUDA_VISIBLE_DEVICES"))
    trial.within("y", y, 2 * x, 0.01, axes=("row", "column"), dtype=np.float32)


def shapes(subject):
    from hypothesis import strategies as st

    return st.builds(Shape, st.integers(1, 200), st.integers(1, 20))


OPERATOR = "flashmask_attention"
SUITE = Suite(
    OPERATOR,
    [
        *(fixed(f"rows/{rows}", doubles, Shape(rows, 3)) for rows in (1, 2, 3, 4, 100)),
        fixed("trap", doubles, Shape(7), fakes_only="traps the device"),
        fixed("production/large", doubles, Shape(300, 300), profile="full"),
        generated("generated", doubles, Shape, shapes, quick=15, full=30),
    ],
)
DEFECT = Defect("two rows are doubled wrongly", "https://example.org/2", ("mismatch", "crash"), "^y: |SIGSEGV")
if os.environ.get("TOY_DEFECT"):
    SUITE = replace(SUITE, checks=[replace(c, defect=DEFECT) if c.id == "rows/2" else c for c in SUITE.checks])
_SECOND = SimpleNamespace(SUITE=replace(SUITE, operator="deep_ep", frameworks=("paddle",)))


def register(suites):
    """Make the toy the suite of two operators, and drop the others."""
    sys.modules["toy_second"] = _SECOND
    suites.clear()
    suites.update({OPERATOR: "toy", "deep_ep": "toy_second"})
