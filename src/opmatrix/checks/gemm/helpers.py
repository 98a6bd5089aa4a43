"""The checks of the library's helpers, which quantise and lay scales out."""

from __future__ import annotations

import contextlib
from typing import NamedTuple

import ml_dtypes
import numpy as np

from opmatrix.checks import compare
from opmatrix.checks.bridge import Tensor
from opmatrix.checks.failures import NotRun
from opmatrix.checks.gemm.cases import Case
from opmatrix.checks.gemm.library import Function, Library, require_keywords
from opmatrix.checks.gemm.numerics import check_product
from opmatrix.checks.model import fixed
from opmatrix.checks.trial import Trial
from opmatrix.reference.quantise import BLOCK, FP8, PER_BLOCK, PER_CHANNEL, PER_TOKEN, Array, pack_ue8m0, quantise

_COLUMN_MAJOR = "get_mn_major_tma_aligned_tensor", "get_col_major_tma_aligned_tensor"
_PACKING = "get_mn_major_tma_aligned_packed_ue8m0_tensor"
_AXES = ("row", "column")
# A division may be done as a product with a reciprocal. This is four last places of float32.
_RECIPROCAL = 2.0**-21


def check_row_major_scales(trial: Trial, case: Case) -> None:
    """The library lays them out anew. A write past that copy's end seldom shows in d, so its memory is measured."""
    library = Library(trial.subject)
    with contextlib.suppress(NotRun):
        helper = library.helper(_PACKING if library.blackwell else _COLUMN_MAJOR[0])
        _require_room(trial, trial.call(helper, trial.bridge.tensor(np.ones((case.m, case.k // BLOCK), np.float32))))
    check_product(trial, case)


def _require_room(trial: Trial, scales: Tensor) -> None:
    shape, strides = trial.bridge.array(scales, "scales").shape, trial.bridge.strides(scales)
    needed = 4 * (1 + sum((size - 1) * stride for size, stride in zip(shape, strides, strict=True)))
    held = trial.bridge.storage_bytes(scales)
    trial.require(needed <= held, f"an illegal memory access: {needed:,} bytes of scales were written into {held:,}")


class Cast(NamedTuple):
    name: str
    block: tuple[int, int]
    shape: tuple[int, int]
    use_ue8m0: bool


def check_cast(trial: Trial, cast: Cast) -> None:
    """Releases break ties differently, so a code may be any that is nearest to its value under the scale returned."""
    function, keywords = Library(trial.subject).helper(cast.name), {"use_ue8m0": cast.use_ue8m0}
    if trial.subject.backend == "impl":
        require_keywords(function, cast.name, keywords)
    values = _activations(trial.rng, cast.shape)
    # CPU Paddle has no arithmetic on bfloat16.
    x = trial.bridge.tensor(values.astype(ml_dtypes.bfloat16) if trial.subject.capability else values)
    with trial.unchanged(x=x):
        result = trial.call(function, x, **keywords)
    trial.require(isinstance(result, tuple | list) and len(result) == 2, f"{cast.name} did not return (codes, scales)")

    expected = quantise(values, cast.block, power_of_two=cast.use_ue8m0).scales
    if cast.use_ue8m0:
        trial.exact("scales", result[1], expected, dtype=np.float32, axes=_AXES)
    else:
        trial.within("scales", result[1], expected, _RECIPROCAL * expected, dtype=np.float32, axes=_AXES)
    rows, columns = np.indices(cast.shape, sparse=True)
    ideal = values / trial.bridge.array(result[1]).astype(np.float64)[rows // cast.block[0], columns // cast.block[1]]
    # FP8 keeps three bits after the leading one, and is evenly spaced below 2^-6.
    half_step = np.exp2(np.floor(np.log2(np.maximum(np.abs(ideal), 2.0**-6))) - 4)
    # Rounding always uses all of this bound, so its margin is not recorded: it would hide those of the products.
    codes = trial.bridge.array(result[0], "codes")
    compare.same_dtype("codes", codes, FP8)
    compare.within("codes", codes, ideal, half_step + _RECIPROCAL * np.abs(ideal), axes=_AXES)


def check_column_major(trial: Trial, shape: tuple[int, ...]) -> None:
    function = Library(trial.subject).helper(*_COLUMN_MAJOR)
    scales = trial.rng.random(shape, np.float32)
    _check_layout(trial, function, scales, scales)


def check_packing(trial: Trial, shape: tuple[int, ...]) -> None:
    function = Library(trial.subject).helper(_PACKING)
    scales = np.exp2(trial.rng.integers(-126, 128, shape)).astype(np.float32)
    _check_layout(trial, function, scales, pack_ue8m0(scales))


def _check_layout(trial: Trial, function: Function, scales: Array, expected: Array) -> None:
    tensor = trial.bridge.tensor(scales)
    with trial.unchanged(scales=tensor):
        result = trial.call(function, tensor)
    trial.exact("scales", result, expected, bits=True, axes=("group", *_AXES)[-scales.ndim :])
    rows, columns = expected.shape[-2:]
    pitch = rows + -rows % 4
    found, wanted = trial.bridge.strides(result), (pitch * columns, 1, pitch)[-scales.ndim :]
    trial.require(found == wanted, f"the strides are {found}; the kernels need {wanted}")


def _activations(rng: np.random.Generator, shape: tuple[int, int]) -> Array:
    """Values of bfloat16 over many binades, with a block of zeros and rows below the floor on a block's peak."""
    values = rng.standard_normal(shape) * np.exp2(rng.integers(-20, 12, (shape[0], 1)))
    values[:128, :128] = 0
    values = values.astype(np.float32).astype(ml_dtypes.bfloat16).astype(np.float32)
    # A peak of 448 times a power of two sits on the edge between two scales, and releases differ there.
    values[np.abs(np.frexp(values)[0]) == 0.875] = 0
    return values


_CASTS = {"token": (PER_TOKEN, (131, 336)), "block": (PER_BLOCK, (264, 400)), "channel": (PER_CHANNEL, (256, 136))}

CHECKS = [
    *(
        fixed(f"helpers/per-{unit}{suffix}", check_cast, Cast(f"per_{unit}_cast_to_fp8", block, shape, bool(suffix)))
        for unit, (block, shape) in _CASTS.items()
        for suffix in ("", "-ue8m0")
    ),
    fixed("helpers/column-major", check_column_major, (130, 5)),
    fixed("helpers/column-major-groups", check_column_major, (3, 130, 5)),
    fixed("helpers/packing", check_packing, (130, 5)),
    fixed("helpers/packing-groups", check_packing, (3, 130, 8)),
]
