"""The checks that compare numbers: products, and the library's helpers that quantise and lay scales out."""

from __future__ import annotations

import contextlib
import warnings
from numbers import Integral
from typing import NamedTuple

import ml_dtypes
import numpy as np

from opmatrix.checks import compare
from opmatrix.checks.bridge import Tensor
from opmatrix.checks.failures import CheckFailed, NotRun
from opmatrix.checks.gemm.cases import KINDS, Case
from opmatrix.checks.gemm.inputs import Problem, draw, prepare
from opmatrix.checks.gemm.library import OLD_NAMES, Function, Library, require_keywords
from opmatrix.checks.model import fixed
from opmatrix.checks.trial import Trial
from opmatrix.reference.gemm import Expected
from opmatrix.reference.quantise import BLOCK, FP8, PER_BLOCK, PER_CHANNEL, PER_TOKEN, Array, pack_ue8m0, quantise

_LARGEST_ALIGNMENT = 1024
# The model is slow, so a larger case is sampled.
_MODELLED_PRODUCTS = 2**22

_COLUMN_MAJOR = "get_mn_major_tma_aligned_tensor", "get_col_major_tma_aligned_tensor"
_PACKING = "get_mn_major_tma_aligned_packed_ue8m0_tensor"
_AXES = ("row", "column")
# A division may be done as a product with a reciprocal. This is four last places of float32.
_RECIPROCAL = 2.0**-21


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


def check_mantissa_shows(trial: Trial, case: Case) -> None:
    """Blackwell keeps only a scale's exponent. Other scales give wrong sums without an error, and the bound sees it."""
    library = Library(trial.subject)
    if not library.blackwell:
        raise NotRun("only Blackwell packs float32 scales")
    check_product(trial, case)
    problem = draw(case, trial.rng, power_of_two=False)
    output = _run(trial, problem, library.names(case.task)[0])
    value, bound, _ = problem.expected("blackwell")
    try:
        compare.within("d", output, value, bound)
    except CheckFailed:
        return
    raise CheckFailed("scales that are no powers of two gave the right answer, which they cannot on Blackwell")


def _check_function(trial: Trial, case: Case, name: str) -> None:
    library, kind = Library(trial.subject), KINDS[case.values]
    case = library.settled(case, name)
    if obstacle := library.obstacle(case, name):
        raise NotRun(obstacle)
    if name in OLD_NAMES.values():
        trial.note(called=name)
    if case.strided and library.ignores_row_strides(case):
        trial.leave_out("strided a and b", "Hopper's kernel with c ignores their row strides")
    problem = draw(case, trial.rng, power_of_two=library.blackwell, alignment=_alignment(trial, case))
    accumulator = "blackwell" if library.blackwell else kind.on_hopper
    expected = None
    for _ in range(case.repeats):
        output = _run(trial, problem, name)
        if expected is None and case.output == "float32":
            _hold_beside_the_model(trial, problem, output)
        # After the call, so that a function which declines a production shape costs no reference.
        expected = expected or problem.expected(accumulator)
        _judge(trial, problem, output, expected, accumulator)


def _run(trial: Trial, problem: Problem, name: str) -> Array:
    function, call = trial.subject.function(name), prepare(problem, Library(trial.subject), name)
    if trial.subject.backend == "impl":
        require_keywords(function, name, call.keywords)
    before = None if call.surroundings is None else trial.bridge.array(call.surroundings)
    with trial.unchanged(**call.inputs(trial.bridge)), warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        returned = trial.call(function, *call.arguments, **call.keywords)
    if any(getattr(each.category, "__opmatrix_fake__", False) for each in caught):
        trial.note(sums="approximated")
    if before is not None:
        outside = np.ones(before.shape, bool)
        outside[: problem.case.m, : problem.case.n] = False
        trial.exact("memory around d", call.surroundings, before, bits=True, axes=("row", "column"), where=outside)
    output = trial.bridge.array(call.d)
    untouched = problem.case.call == "dense" and output.size and np.isnan(output).all()
    if untouched and returned is not None and returned is not call.d:
        raise CheckFailed(f"{name} returned a result and left d as it was. It must write into d")
    return output


def _hold_beside_the_model(trial: Trial, problem: Problem, output: Array) -> None:
    # The bits of a call that a fake has approximated say nothing.
    if "sums" not in trial.notes:
        for where, bits in problem.modelled(Library(trial.subject).gpu, _MODELLED_PRODUCTS):
            trial.beside_the_model(output[where], bits)


def _judge(trial: Trial, problem: Problem, output: Array, expected: Expected, accumulator: str) -> None:
    value, bound, defined = expected
    axes, dtype = ("group", "row", "column")[-value.ndim :], problem.dtype
    if KINDS[problem.case.values].exact:
        trial.exact("d", output, value.astype(np.float32).astype(dtype), dtype=dtype, axes=axes, where=defined)
    else:
        trial.note(bound=accumulator)
        trial.within("d", output, value, bound, dtype=dtype, axes=axes, where=defined, uncalibrated=True)


def _alignment(trial: Trial, case: Case) -> int:
    names = "get_mk_alignment_for_contiguous_layout", "get_m_alignment_for_contiguous_layout"
    if case.call == "contiguous":
        with contextlib.suppress(NotRun):
            alignment = trial.call(Library(trial.subject).helper(*names))
            if not (isinstance(alignment, Integral) and 0 < int(alignment) <= _LARGEST_ALIGNMENT):
                raise CheckFailed(f"the groups' alignment is {alignment!r}, expected 1 to {_LARGEST_ALIGNMENT}")
            return int(alignment)
    return BLOCK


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
