"""The card's plain matrix product beside the hardware model, for `opmatrix calibrate`."""

from __future__ import annotations

from typing import NamedTuple

import ml_dtypes
import numpy as np

from opmatrix.checks.failures import NotRun
from opmatrix.checks.model import Suite, fixed
from opmatrix.checks.trial import Trial
from opmatrix.reference import tensor_core

_GPUS = {9: "hopper", 10: "blackwell"}
# Each type, the products in one of its instructions, and its smallest normal number.
_TYPES = {
    "e4m3": (ml_dtypes.float8_e4m3fn, 32, 2.0**-6),
    "bfloat16": (ml_dtypes.bfloat16, 16, 2.0**-126),
    "float16": (np.float16, 16, 2.0**-14),
}
_SIDE = 256


class Case(NamedTuple):
    """The recordings cover one instruction on normal data. More test the accumulator, and `wide` subnormal codes."""

    type: str
    instructions: int
    wide: bool


def check_matmul(trial: Trial, case: Case) -> None:
    gpu = _GPUS.get((trial.subject.capability or (0, 0))[0])
    if gpu is None:
        raise NotRun("the hardware model is of GPUs of compute capability 9 and 10")
    dtype, products, smallest = _TYPES[case.type]
    shape = 2, _SIDE, case.instructions * products
    values = trial.rng.standard_normal(shape) * (np.exp2(trial.rng.integers(-18, 6, shape)) if case.wide else 1)
    a, b = values.astype(np.float32).astype(dtype)
    d = trial.bridge.array(trial.call(trial.subject.function("matmul"), *map(trial.bridge.tensor, (a, b))))
    if d.dtype == np.float32 and d.shape == (_SIDE, _SIDE):
        trial.beside_the_model(d, tensor_core.dot(a[:, None], b, gpu=gpu))

    left, right = a.astype(float), b.astype(float)
    aligned = [np.maximum(np.abs(each), smallest) * (each != 0) for each in (left, right)]
    # Every product, and twice in each instruction the sum, may lose a last place.
    last_place = 2.0**-13 if (gpu, case.type) == ("hopper", "e4m3") else 2.0**-23
    bound = case.instructions * (products + 2) * last_place * (aligned[0] @ aligned[1].T)
    trial.within("d", d, left @ right.T, bound, dtype=np.float32, axes=("row", "column"), uncalibrated=True)


SUITE = Suite(
    "tensor_cores",
    [
        fixed(f"{type}/{name}{'-wide' * wide}", check_matmul, Case(type, instructions, wide))
        for type in _TYPES
        for name, instructions in (("one-instruction", 1), ("four-instructions", 4))
        for wide in (False, True)
    ],
    frameworks=("torch",),
)
