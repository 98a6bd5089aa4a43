"""Where the fake deep_gemm is as awkward as the real one. Its products are judged by the checks."""

import contextlib
import inspect

import ml_dtypes
import numpy as np
import pytest

from opmatrix.checks.subject import open_subject
from opmatrix.checks.target import Target
from opmatrix.reference import gemm
from opmatrix.reference.quantise import FP8, PER_BLOCK, PER_TOKEN, pack_ue8m0, quantise


class Bench:
    def __init__(self, subject):
        self.library, self.bridge = subject.value, subject.bridge

    def ones(self, *shape, height=1):
        scale_shape = (*shape[:-2], -(-shape[-2] // height), -(-shape[-1] // 128))
        return self.tensors((np.ones(shape, FP8), np.ones(scale_shape, np.float32)))

    def tensors(self, arrays):
        return tuple(map(self.bridge.tensor, arrays))

    def zeros(self, *shape, dtype=ml_dtypes.bfloat16):
        return self.bridge.tensor(np.zeros(shape, dtype))

    def integers(self, values):
        return self.bridge.tensor(np.array(values, np.int32))

    def numbers(self, tensor):
        return self.bridge.array(tensor).astype(np.float64)

    def experts(self, *weights):
        """Matrices [8, 128] whose rows sum to these weights."""
        scales = np.array(weights, np.float32).reshape(-1, 1, 1) / 128
        return self.tensors((np.ones((len(weights), 8, 128), FP8), scales))


@pytest.fixture
def on():
    with contextlib.ExitStack() as stack:
        yield lambda host: Bench(stack.enter_context(open_subject(Target("deep_gemm", "fake", host=host))))


@pytest.mark.parametrize(("host", "expected"), [("sm90", 65536), ("sm100", 65536 + 127 * 4)])
def test_only_hopper_drops_products_14_bits_below_the_largest(on, host, expected):
    bench = on(host)
    pair = bench.tensors((np.tile([256] + [2] * 127, (40, 1)).astype(FP8), np.ones((40, 1), np.float32)))
    d = bench.zeros(40, 40, dtype=np.float32)

    bench.library.fp8_gemm_nt(pair, pair, d, c=d, recipe=(1, 1, 128))

    assert (bench.numbers(d) == expected).all()


@pytest.mark.parametrize(("rows", "expected"), [(2048, 65536), (2052, 65536 + 127 * 4)])
def test_a_call_above_the_size_limit_says_that_it_was_approximated(on, recwarn, rows, expected):
    bench = on("sm90")
    a, b = (
        bench.tensors((np.tile([256] + [2] * 127, (count, 1)).astype(FP8), np.ones((count, 1), np.float32)))
        for count in (rows, 1024)
    )
    d = bench.zeros(rows, 1024, dtype=np.float32)

    bench.library.fp8_gemm_nt(a, b, d, c=d, recipe=(1, 1, 128))

    assert (bench.numbers(d) == expected).all()
    assert any("approximated" in str(each.message) for each in recwarn) == (rows > 2048)


@pytest.mark.parametrize("host", ["sm90", "sm100"])
def test_padding_rows_of_zeros_give_zeros(on, host):
    bench = on(host)
    a = bench.tensors(((np.arange(128)[:, None] < np.full(128, 3)).astype(FP8), np.ones((128, 1), np.float32)))
    d = bench.bridge.tensor(np.ones((128, 8), ml_dtypes.bfloat16))

    bench.library.m_grouped_fp8_gemm_nt_contiguous(a, bench.experts(2), d, bench.integers([0] * 2 + [-1] * 126))

    np.testing.assert_array_equal(bench.numbers(d)[:, 0], [2, 2, np.nan] + [0] * 125)


def test_padding_is_poisoned_and_a_misaligned_group_gets_the_wrong_weights(on):
    bench = on("sm100")
    d = bench.zeros(256, 8)
    indices = bench.integers([0] * 100 + [1] * 100 + [-1] * 56)

    bench.library.m_grouped_fp8_gemm_nt_contiguous(bench.ones(256, 128), bench.experts(1, 2), d, indices)

    np.testing.assert_array_equal(bench.numbers(d)[:, 0], [1] * 128 + [2] * 72 + [np.nan] * 56)


@pytest.mark.parametrize(("host", "second_half"), [("sm90", np.nan), ("sm100", 1)])
def test_hopper_skips_a_half_tile_that_starts_with_padding(on, host, second_half):
    bench = on(host)
    d = bench.zeros(128, 8)
    indices = bench.integers([0] * 64 + [-1] + [0] * 63)

    bench.library.m_grouped_fp8_gemm_nt_contiguous(bench.ones(128, 128), bench.experts(1), d, indices)

    np.testing.assert_array_equal(bench.numbers(d)[:, 0], [1] * 64 + [np.nan] + [second_half] * 63)


def test_the_layout_may_be_the_ends_of_the_groups_at_another_alignment(on):
    bench = on("sm100")
    bench.library.set_mk_alignment_for_contiguous_layout(32)
    d = bench.zeros(64, 8)

    bench.library.m_grouped_fp8_gemm_nt_contiguous(
        bench.ones(64, 128), bench.experts(1, 2), d, bench.integers([3, 40]), use_psum_layout=True
    )

    np.testing.assert_array_equal(bench.numbers(d)[:, 0], [1] * 3 + [np.nan] * 29 + [2] * 8 + [np.nan] * 24)


@pytest.mark.parametrize(
    ("counts", "expected"), [([1, 2], [[1, np.nan], [2, 2]]), ([3, 2], [[np.nan, np.nan], [np.nan, np.nan]])]
)
def test_rows_past_a_count_are_poisoned_and_a_count_too_large_spoils_all(on, counts, expected):
    bench = on("sm90")
    d = bench.zeros(2, 2, 8)

    bench.library.m_grouped_fp8_gemm_nt_masked(bench.ones(2, 2, 128), bench.experts(1, 2), d, bench.integers(counts), 1)

    np.testing.assert_array_equal(bench.numbers(d)[..., 0], expected)


def test_blackwell_takes_a_scale_for_every_32_of_k(on):
    bench = on("sm100")
    a = bench.tensors((np.ones((4, 128), FP8), np.tile(np.float32([1, 2, 4, 8]), (4, 1))))
    d = bench.zeros(4, 8)

    bench.library.fp8_gemm_nt(a, bench.ones(8, 128, height=128), d, recipe_a=(1, 32), recipe_b=(128, 128))

    assert (bench.numbers(d) == 32 * 15).all()


def test_a_mantissa_spills_into_the_packed_byte_below(on):
    bench = on("sm100")
    scales = bench.bridge.tensor(np.float32([[1, 1.5, 1, 1]]))

    packed = bench.library.get_mn_major_tma_aligned_packed_ue8m0_tensor(scales)

    assert bench.bridge.array(packed).tolist() == [[0x7F7F7FFF]]


def test_the_helpers_feed_the_kernel_as_in_fastdeploy(on):
    bench, rng = on("sm100"), np.random.default_rng(0)
    x, w = rng.standard_normal((5, 512), np.float32), rng.standard_normal((136, 512), np.float32)
    library, d = bench.library, bench.zeros(5, 136)
    a = library.utils.per_token_cast_to_fp8(bench.bridge.tensor(x), use_ue8m0=True)
    b = library.utils.math.per_block_cast_to_fp8(bench.bridge.tensor(w), use_ue8m0=True)
    a_scales = library.transform_sf_into_required_layout(a[1], 5, 512, (1, 128, 128), is_sfa=True)
    b_scales = library.transform_sf_into_required_layout(b[1], 136, 512, (1, 128, 128), is_sfa=False)

    library.fp8_gemm_nt((a[0], a_scales), (b[0], b_scales), d)

    operands = quantise(x, PER_TOKEN, power_of_two=True), quantise(w, PER_BLOCK, power_of_two=True)
    value, bound, _ = gemm.dense(*operands, accumulator="blackwell")
    assert (np.abs(bench.numbers(d) - value) <= bound).all()
    packed = library.per_token_cast_to_fp8(bench.bridge.tensor(x), True, use_packed_ue8m0=True)[1]
    np.testing.assert_array_equal(bench.bridge.array(packed), pack_ue8m0(operands[0].scales))
    np.testing.assert_array_equal(bench.numbers(library.unpack_ue8m0_from_int(packed)), operands[0].scales)
    assert library.ceil_to_ue8m0(bench.bridge.tensor(np.float32([-3, 4, 0]))).tolist() == [4, 4, 2.0**-126]


def test_native_functions_have_a_docstring_and_no_signature(on):
    library = on("sm100").library

    with pytest.raises(ValueError, match="no signature"):
        inspect.signature(library.fp8_gemm_nt)
    assert "bias:" in library.fp8_gemm_nt.__doc__
    assert not hasattr(library, "gemm_fp8_fp8_bf16_nt")


def dense(bench, *, n=8, k=128, dtype=ml_dtypes.bfloat16, height=128, a=None, **keywords):
    a, b = a or bench.ones(8, k), bench.ones(n, k, height=height)
    bench.library.fp8_gemm_nt(a, b, bench.zeros(8, n, dtype=dtype), **keywords)


def k_grouped(bench, form, ks, **keywords):
    a = bench.tensors((np.ones((256, 16), FP8), np.ones((2, 16), np.float32)))
    d = bench.zeros(2, 16, 16, dtype=np.float32)
    call = getattr(bench.library, f"k_grouped_fp8_gemm_{form}_contiguous")
    call(a, a, d, ks, bench.integers(ks), **{"c": d, **keywords})


def by_keyword(bench):
    call = bench.library.m_grouped_fp8_gemm_nt_contiguous
    call(bench.ones(1, 128), bench.experts(1), bench.zeros(1, 8), m_indices=bench.integers([0]))


def by_column(bench):
    return bench.bridge.column_major(np.ones((8, 128), FP8)), bench.ones(8, 128)[1]


REFUSALS = {
    "sm90": [
        (lambda b: dense(b, dtype=np.float32), RuntimeError, "needs a bfloat16 d"),
        (lambda b: dense(b, height=1, recipe=(1, 1, 128)), RuntimeError, "needs c"),
        (lambda b: dense(b, bias=b.zeros(8)), RuntimeError, "only SM100"),
        (lambda b: dense(b, a=by_column(b)), RuntimeError, "K-major"),
        (lambda b: dense(b, a=(b.ones(8, 128)[0], b.integers([[127]] * 8))), RuntimeError, "float32 scales only"),
        (lambda b: k_grouped(b, "tn", [128, 128]), RuntimeError, "Unsupported architecture"),
        (lambda b: dense(b, k=24), RuntimeError, "CUDA driver error"),
        (lambda b: dense(b, n=4), RuntimeError, "CUDA driver error"),
    ],
    "sm100": [
        (lambda b: dense(b, disable_ue8m0_cast=True), RuntimeError, "scaling factor types"),
        (lambda b: dense(b, c=b.zeros(8, 8)), RuntimeError, "float32"),
        (lambda b: dense(b, bias=b.zeros(8, dtype=np.float32)), RuntimeError, "dtype of d"),
        (lambda b: dense(b, recipe_a=(1, 128)), RuntimeError, "come together"),
        (lambda b: k_grouped(b, "nt", [128, 128]), RuntimeError, "Unsupported architecture"),
        (lambda b: k_grouped(b, "tn", [128, 128], c=None), RuntimeError, "needs c"),
        (lambda b: k_grouped(b, "tn", [192, 64]), RuntimeError, "multiple of 128"),
        (by_keyword, TypeError, "m_indices"),
        (lambda b: dense(b, a=(np.ones((8, 128)), np.ones((8, 1)))), TypeError, "incompatible function arguments"),
        (lambda b: dense(b, a=b.ones(8, 128)[:1]), TypeError, "is a pair"),
        (lambda b: b.library.per_channel_cast_to_fp8(b.zeros(100, 8), False), AssertionError, None),
        (lambda b: b.library.pack_ue8m0_to_int(b.bridge.tensor(np.float32([1, 1, 1, 3]))), AssertionError, None),
        (lambda b: b.library.bf16_gemm_nt(None, None, None), NotImplementedError, "deep_gemm.bf16_gemm_nt exists"),
    ],
}


@pytest.mark.parametrize("host", REFUSALS)
def test_it_refuses_what_the_real_library_refuses(on, host):
    bench = on(host)
    dense(bench)

    for call, error, message in REFUSALS[host]:
        with pytest.raises(error, match=message):
            call(bench)


@pytest.mark.parametrize(("host", "right"), [("sm90", False), ("sm100", True)])
def test_only_hopper_ignores_the_row_stride_of_an_operand_when_it_adds_to_c(on, host, right):
    bench = on(host)
    b = bench.ones(40, 128)
    a = bench.bridge.strided(np.ones((40, 128), FP8), (144, 1)), b[1]
    d = bench.zeros(40, 40, dtype=np.float32)

    bench.library.fp8_gemm_nt(a, b, d, c=d, recipe=(1, 1, 128))

    assert (bench.numbers(d) == 128).all() == right
