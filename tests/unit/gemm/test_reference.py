from fractions import Fraction

import ml_dtypes
import numpy as np
import pytest

from mutants.honest_gemm import tensor_core, widened
from opmatrix.errors import UsageError
from opmatrix.reference import gemm
from opmatrix.reference.quantise import FP8, PER_BLOCK, PER_TOKEN, quantise


def operand(*shape, block=PER_TOKEN, seed=0):
    return quantise(np.random.default_rng([seed, *shape]).standard_normal(shape), block)


def part(pair, index):
    return pair[0][index], pair[1][index]


def test_an_element_equals_the_sum_in_exact_fractions():
    a, b = operand(3, 272), operand(136, 272, block=PER_BLOCK)

    value = gemm.dense(a, b).value

    for i, j in [(0, 0), (1, 127), (2, 128), (2, 135)]:
        factors = [(a[0][i, k], a[1][i, k // 128], b[0][j, k], b[1][j // 128, k // 128]) for k in range(272)]
        truth = sum(np.prod([Fraction(float(factor)) for factor in four]) for four in factors)
        assert value[i, j] == pytest.approx(float(truth), rel=1e-12)


@pytest.mark.parametrize(
    ("accumulator", "output", "of_result", "of_magnitude"),
    [
        ("float32", "float32", 2**-24, 0),
        ("float32", "bfloat16", 2**-8, 0),
        ("hopper", "bfloat16", 2**-7, 2**-11),
        ("hopper-worst-case", "float32", 2**-24, 136 * 2**-13),
        ("blackwell", "float32", 2**-24, 8 * 16 * 2**-24),
    ],
)
def test_the_bound_is_the_documented_one(accumulator, output, of_result, of_magnitude):
    signs = np.array([[1.0] * 256, [1.0, -1.0] * 128])
    a, b = (signs.astype(FP8), np.ones((2, 2), np.float32)), (signs[:1].astype(FP8), np.ones((1, 2), np.float32))

    value, bound, _ = gemm.dense(a, b, accumulator=accumulator, output=output)

    assert value[:, 0].tolist() == [256, 0]
    documented = of_result * value + (of_magnitude + (128 + 4 + 32) * 2**-24) * 256
    assert (documented <= bound).all()
    assert (bound <= 1.005 * documented).all()


def test_c_is_added_and_its_rounding_is_allowed_for():
    a, b = operand(4, 128), operand(8, 128)
    c = np.full((4, 8), 1e6, np.float32)

    plain, added = gemm.dense(a, b, output="float32"), gemm.dense(a, b, c, output="float32")

    np.testing.assert_array_equal(added.value, plain.value + 1e6)
    assert (added.bound - plain.bound > 1e6 * 2**-24).all()
    bias = np.arange(8).astype(ml_dtypes.bfloat16)
    np.testing.assert_array_equal(gemm.dense(a, b, bias).value, plain.value + np.arange(8))


def test_flushing_an_underflowed_scale_is_within_the_bound():
    pair = np.full((1, 128), 448).astype(FP8), np.full((1, 1), 0.99 * 2.0**-63, np.float32)

    value, bound, _ = gemm.dense(pair, pair, accumulator="float32")

    assert 0 < value[0, 0] <= bound[0, 0] < 2 * value[0, 0]


def test_only_the_worst_case_bound_holds_when_one_product_swamps_the_rest():
    a = np.array([[256] + [2**-6 * 1.875] * 127]).astype(FP8), np.ones((1, 1), np.float32)
    b = np.array([[256] + [256] * 127]).astype(FP8), np.ones((1, 1), np.float32)
    summed = tensor_core(14, 32, np.trunc)(*widened(*a), *widened(*b))

    def margin(accumulator):
        value, bound, _ = gemm.dense(a, b, accumulator=accumulator, output="float32")
        return (np.abs(summed - value) / bound).item()

    assert margin("hopper") > 3
    assert 0.8 < margin("hopper-worst-case") <= 1


def test_panels_join_up(monkeypatch):
    a, b, c = operand(70, 144), operand(136, 144, block=PER_BLOCK), np.arange(70 * 136.0).reshape(70, 136)
    whole = gemm.dense(a, b, c)
    monkeypatch.setattr(gemm, "_PANEL_ROWS", 32)
    monkeypatch.setattr(gemm, "_CACHED_ELEMENTS", 100)

    pieces = gemm.dense(a, b, c)

    np.testing.assert_allclose(pieces.value, whole.value, rtol=1e-12)
    np.testing.assert_allclose(pieces.bound, whole.bound, rtol=1e-5)


def test_contiguous_rows_take_their_own_group_and_padding_is_ignored():
    a, b = operand(5, 128), operand(3, 8, 128, block=PER_BLOCK)
    a.codes[1] = np.nan

    value, bound, defined = gemm.contiguous(a, b, [2, -1, 0, 2, -1])

    assert defined.all(axis=1).tolist() == defined.any(axis=1).tolist() == [True, False, True, True, False]
    for row, group in [(0, 2), (2, 0), (3, 2)]:
        alone = gemm.dense(part(a, [row]), part(b, group))
        np.testing.assert_allclose([value[row], bound[row]], [alone.value[0], alone.bound[0]], rtol=1e-5)


def test_masked_rows_past_the_count_are_undefined():
    a, b = operand(3, 4, 128), operand(3, 8, 128, block=PER_BLOCK)
    a.codes[2, 1:] = np.nan

    value, _, defined = gemm.masked(a, b, [4, 0, 1])

    assert defined.sum(axis=(1, 2)).tolist() == [32, 0, 8]
    np.testing.assert_allclose(value[2, :1], gemm.dense(part(a, (2, slice(1))), part(b, 2)).value)


def test_groups_along_k_add_up_to_the_dense_product():
    a, b, c = operand(4, 384), operand(8, 384), np.ones((3, 4, 8))

    value = gemm.k_grouped(a, b, [128, 0, 256], c).value

    np.testing.assert_allclose(value.sum(axis=0), gemm.dense(a, b).value + 3)
    np.testing.assert_allclose(value[0], gemm.dense(*((x[:, :128], s[:, :1]) for x, s in (a, b))).value + 1)
    assert (value[1] == 1).all()


@pytest.mark.parametrize(("m", "n", "k"), [(2**14, 2**14, 2**14), (2**15, 2**15, 128), (2**20, 128, 2**20)])
def test_a_case_beyond_the_stated_size_is_refused_before_any_work(m, n, k):
    def unallocated(rows, scale_rows):
        return np.broadcast_to(FP8.type(1), (rows, k)), np.broadcast_to(np.float32(1), (scale_rows, k // 128))

    with pytest.raises(UsageError, match="some of the rows"):
        gemm.dense(unallocated(m, m), unallocated(n, n // 128))


A, B, GROUPS = operand(4, 256), operand(8, 256), operand(2, 8, 256)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: gemm.dense(A[0], B), "must be a pair"),
        (lambda: gemm.dense((A[0].view(np.int8), A[1]), B), r"tensor.numpy\(\).view"),
        (lambda: gemm.dense(A, (B[0], B[1].T)), r"float32 \(8, 2\) per token"),
        (lambda: gemm.dense(A, operand(8, 128)), r"b \[N, K\]"),
        (lambda: gemm.dense(A, GROUPS), r"b \[N, K\]"),
        (lambda: gemm.dense(A, B, np.ones(4)), r"shape \(4, 8\)"),
        (lambda: gemm.dense(A, B, np.ones(8, np.uint16)), "Pass floats"),
        (lambda: gemm.dense(A, B, accumulator="hoper"), "Did you mean 'hopper'"),
        (lambda: gemm.dense(A, B, output="float16"), "Unknown output"),
        (lambda: gemm.dense((A[0], A[1] * np.nan), B), "no bound"),
        (lambda: gemm.dense((A[0], A[1] * 1e30), (B[0], B[1] * 1e30)), "overflow"),
        (lambda: gemm.contiguous(A, GROUPS, [0, 1, 2, 0]), "holds 2"),
        (lambda: gemm.contiguous(A, GROUPS, [0.0] * 4), "4 integers"),
        (lambda: gemm.masked(GROUPS, GROUPS, [9, 0]), "from 0 to 8"),
        (lambda: gemm.masked(operand(3, 8, 256), GROUPS, [0, 0, 0]), "the same G"),
        (lambda: gemm.k_grouped(A, B, [64, 192]), "multiples of 128"),
    ],
)
def test_a_wrong_call_says_what_to_pass(call, message):
    with pytest.raises(UsageError, match=message):
        call()
