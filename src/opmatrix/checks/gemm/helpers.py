"""The checks of the library's helpers, which quantise and lay scales out."""

from __future__ import annotations

import contextlib
import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import ml_dtypes
import numpy as np

from opmatrix.checks import compare
from opmatrix.checks.bridge import Tensor
from opmatrix.checks.contracts import Class, Contract, Rule
from opmatrix.checks.failures import NotRun
from opmatrix.checks.gemm.cases import Case
from opmatrix.checks.gemm.defects import SHORT_STORAGE
from opmatrix.checks.gemm.library import Library, require_keywords
from opmatrix.checks.gemm.numerics import check_product
from opmatrix.checks.model import fixed, pairwise
from opmatrix.checks.subject import Subject
from opmatrix.checks.trial import Trial
from opmatrix.reference.quantise import BLOCK, FP8, NARROW_BLOCK, Array, count_blocks, pack_ue8m0, quantise

_COLUMN_MAJOR = "get_mn_major_tma_aligned_tensor", "get_col_major_tma_aligned_tensor"
_PACKING = "get_mn_major_tma_aligned_packed_ue8m0_tensor"
_AXES = ("row", "column")
_LAYOUTS = ("plain", "offset", "gaps", "transposed", "column-major")
_MOST_ELEMENTS = 2**24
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


@dataclass(frozen=True)
class Cast:
    """`unit` is what shares a scale: a "token", a "block" or a "channel", `width` long."""

    unit: str = "token"
    rows: int = 128
    columns: int = 128
    use_ue8m0: bool = False
    width: int = BLOCK
    packed: bool = False
    layout: str = "plain"

    def __post_init__(self) -> None:
        _check_fields(self, unit=("token", "block", "channel"), width=(BLOCK, NARROW_BLOCK), layout=_LAYOUTS)
        if self.unit == "channel" and self.rows % self.width:
            raise ValueError("a channel's rows go in steps of the width")
        if self.packed and not (
            self.unit == "token" and self.use_ue8m0 and count_blocks(self.columns, self.width) % 4 == 0
        ):
            raise ValueError("packed needs a token's scales in fours, and use_ue8m0")

    @property
    def block(self) -> tuple[int, int]:
        return 1 if self.unit == "token" else self.width, 1 if self.unit == "channel" else self.width


@dataclass(frozen=True)
class Scales:
    """`groups` is 0 for a matrix."""

    packing: bool = False
    groups: int = 0
    rows: int = 128
    columns: int = 4
    layout: str = "plain"

    def __post_init__(self) -> None:
        _check_fields(self, groups=range(1024), layout=_LAYOUTS)


def _check_fields(case: Cast | Scales, **choices: Sequence[object]) -> None:
    for name, valid in choices.items():
        if getattr(case, name) not in valid:
            raise ValueError(f"{name} cannot be {getattr(case, name)!r}")
    sizes = case.rows, case.columns, getattr(case, "groups", 0) or 1
    if not all(type(size) is int and size > 0 for size in sizes) or math.prod(sizes) > _MOST_ELEMENTS:
        raise ValueError(f"rows and columns must be positive, with at most {_MOST_ELEMENTS:,} elements")


def _laid_out(trial: Trial, values: Array, layout: str) -> Tensor:
    if layout in ("transposed", "column-major"):
        return trial.bridge.column_major(values, align=4 if layout == "column-major" else 1)
    pitch = values.shape[-1] + 8 * (layout == "gaps")
    strides = (pitch * values.shape[-2], pitch, 1)[-values.ndim :]
    return trial.bridge.strided(values, strides, start=8 * (layout != "plain"))


def check_cast(trial: Trial, cast: Cast) -> None:
    """Releases break ties differently, so a code may be any that is nearest to its value under the scale returned."""
    name, shape = f"per_{cast.unit}_cast_to_fp8", (cast.rows, cast.columns)
    function = Library(trial.subject).helper(name)
    keywords: dict[str, Any] = {"use_ue8m0": cast.use_ue8m0}
    keywords |= ({"gran_k": cast.width} if cast.width != BLOCK else {}) | (
        {"use_packed_ue8m0": True} if cast.packed else {}
    )
    require_keywords(function, name, keywords)
    values = _activations(trial.rng, shape)
    # CPU Paddle has no arithmetic on bfloat16.
    x = _laid_out(trial, values.astype(ml_dtypes.bfloat16) if trial.subject.capability else values, cast.layout)
    with trial.unchanged(x=x):
        result = trial.call(function, x, **keywords)
    trial.require(isinstance(result, tuple | list) and len(result) == 2, f"{name} did not return (codes, scales)")

    expected = quantise(values, cast.block, power_of_two=cast.use_ue8m0).scales
    if cast.packed:
        trial.exact("scales", result[1], pack_ue8m0(expected), bits=True, axes=_AXES)
    elif cast.use_ue8m0:
        trial.exact("scales", result[1], expected, dtype=np.float32, axes=_AXES)
    else:
        trial.within("scales", result[1], expected, _RECIPROCAL * expected, dtype=np.float32, axes=_AXES)
    rows, columns = np.indices(shape, sparse=True)
    scales = expected if cast.packed else trial.bridge.array(result[1])
    ideal = values / scales.astype(np.float64)[rows // cast.block[0], columns // cast.block[1]]
    # FP8 keeps three bits after the leading one, and is evenly spaced below 2^-6.
    half_step = np.exp2(np.floor(np.log2(np.maximum(np.abs(ideal), 2.0**-6))) - 4)
    # Rounding always uses all of this bound, so its margin is not recorded: it would hide those of the products.
    codes = trial.bridge.array(result[0], "codes")
    compare.same_dtype("codes", codes, FP8)
    compare.within("codes", codes, ideal, half_step + _RECIPROCAL * np.abs(ideal), axes=_AXES)


def check_scales(trial: Trial, case: Scales) -> None:
    function = Library(trial.subject).helper(*([_PACKING] if case.packing else _COLUMN_MAJOR))
    shape = (case.groups, case.rows, case.columns)[not case.groups :]
    if case.packing:
        scales = np.exp2(trial.rng.integers(-126, 128, shape)).astype(np.float32)
    else:
        scales = trial.rng.random(shape, np.float32)
    tensor, expected = _laid_out(trial, scales, case.layout), pack_ue8m0(scales) if case.packing else scales
    with trial.unchanged(scales=tensor):
        result = trial.call(function, tensor)
    trial.exact("scales", result, expected, bits=True, axes=("group", *_AXES)[-scales.ndim :])
    rows, columns = expected.shape[-2:]
    pitch = rows + -rows % 4
    found, wanted = trial.bridge.strides(result), (pitch * columns, 1, pitch)[-scales.ndim :]
    # A stride along an axis of one element means nothing.
    agree = all(size == 1 or one == other for size, one, other in zip(expected.shape, found, wanted, strict=True))
    trial.require(agree, f"the strides are {found}; the kernels need {wanted}")


def _activations(rng: np.random.Generator, shape: tuple[int, int]) -> Array:
    """Values of bfloat16 over many binades, with a block of zeros and rows below the floor on a block's peak."""
    values = rng.standard_normal(shape) * np.exp2(rng.integers(-20, 12, (shape[0], 1)))
    values[: min(128, len(values) - 1), : min(128, shape[1] - 1)] = 0
    values = values.astype(np.float32).astype(ml_dtypes.bfloat16).astype(np.float32)
    # A peak of 448 times a power of two sits on the edge between two scales, and releases differ there.
    values[np.abs(np.frexp(values)[0]) == 0.875] = 0
    return values


def casts(subject: Subject) -> Contract:
    Library(subject).helper("per_token_cast_to_fp8", "per_block_cast_to_fp8", "per_channel_cast_to_fp8")
    classes: dict[str, Sequence[Class]] = {
        "unit": ("token", "block", "channel"),
        "rows": (256, 1, 127, 129, 384),
        "columns": (256, 1, 100, 129, 500, 512),
        "use_ue8m0": (False, True),
        "width": (BLOCK, NARROW_BLOCK),
        "packed": (False, True),
        "layout": ("plain", "offset", "gaps"),
    }
    rules = [
        Rule("a channel's rows go in steps of the width", lambda unit, rows: unit != "channel" or rows % BLOCK == 0),
        Rule("the cast by channel reshapes its input", lambda unit, layout: unit != "channel" or layout != "gaps"),
        Rule(
            "only a token's powers of two are packed, in fours",
            lambda packed, unit, use_ue8m0, columns, width: (
                not packed or (unit == "token" and use_ue8m0 and count_blocks(columns, width) % 4 == 0)
            ),
        ),
    ]
    return Contract("the casts to FP8", classes, lambda row, rng: Cast(**row), rules)


def scale_layouts(subject: Subject) -> Contract:
    Library(subject).helper(*_COLUMN_MAJOR, _PACKING)
    classes: dict[str, Sequence[Class]] = {
        "packing": (False, True),
        "groups": (0, 1, 3),
        # The kernels take 48, 64 or 128 rows at a time, and 64 columns.
        "rows": (128, 1, 4, 47, 52, 130, 260, 2**16 + 4),
        "columns": (4, 1, 3, 5, 8, 65),
        "layout": _LAYOUTS,
    }
    rules = [
        Rule(
            "one matrix of rows in fours is packed only if it is contiguous or transposed",
            lambda packing, groups, rows, layout: not (packing and groups < 2 and rows % 4 == 0 and layout == "gaps"),
        ),
        Rule(
            "two such sizes together are left to the full profile",
            lambda rows, columns, groups: rows * columns * max(groups, 1) < 2**23,
            "cost",
        ),
    ]
    if subject.capability:
        why = f"{SHORT_STORAGE.what} (reports/odd-m-row-major-scales)"
        rules.append(
            Rule(why, lambda rows, columns, layout: rows % 4 == 0 or columns == 1 or layout == "column-major", "defect")
        )
    return Contract("the helpers that lay scales out", classes, lambda row, rng: Scales(**row), rules)


_CASTS = {"token": (131, 336), "block": (264, 400), "channel": (256, 136)}

CHECKS = [
    *(
        fixed(f"helpers/per-{unit}{suffix}", check_cast, Cast(unit, *shape, bool(suffix)))
        for unit, shape in _CASTS.items()
        for suffix in ("", "-ue8m0")
    ),
    fixed("helpers/column-major", check_scales, Scales(False, 0, 130, 5)),
    fixed("helpers/column-major-groups", check_scales, Scales(False, 3, 130, 5)),
    fixed("helpers/packing", check_scales, Scales(True, 0, 130, 5)),
    fixed("helpers/packing-groups", check_scales, Scales(True, 3, 130, 8)),
    pairwise("pairs/casts", check_cast, Cast, casts),
    pairwise("pairs/scale-layouts", check_scales, Scales, scale_layouts),
]
