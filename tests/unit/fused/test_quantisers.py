"""Paddle's quantisers on a simulated host, through Paddle's own front ends."""

import itertools

import ml_dtypes
import numpy as np
import pytest

from opmatrix.checks.compare import exact, within
from opmatrix.reference.quantise import FP8, PER_BLOCK, PER_TOKEN, dequantise, pack_ue8m0, quantise, unpack_ue8m0
from opmatrix.testing import inject

BF16 = ml_dtypes.bfloat16


@pytest.fixture
def fused(bridge):
    return bridge.module.incubate.nn.functional


def draw(*shape, seed=0, dtype=BF16):
    """Rows and columns of unlike sizes, so that a misplaced scale shows."""
    rng = np.random.default_rng(seed)
    sizes = np.exp2(rng.integers(-3, 4, (*shape[:-1], 1)) + rng.integers(-3, 4, shape[-1]))
    return (rng.standard_normal(shape) * sizes).astype(dtype)


def assert_quantises(values, block, codes, scales, *, power_of_two, slack=2.0**-22):
    """Powers of two leave nothing to round but the codes. Other scales are a quotient and a reciprocal away."""
    expected = quantise(values, block, power_of_two=power_of_two)
    assert (codes.dtype, scales.dtype) == (FP8, np.float32)
    within("scales", scales, expected.scales, 0 if power_of_two else slack * expected.scales)
    rows, columns = np.indices(values.shape, sparse=True)
    ideal = values.astype(np.float64) / scales[rows // block[0], columns // block[1]]
    half_step = np.exp2(np.floor(np.log2(np.maximum(np.abs(ideal), 2.0**-6))) - 4)
    within("codes", codes, ideal, half_step + slack * np.abs(ideal))


@pytest.mark.parametrize("block", [PER_TOKEN, PER_BLOCK])
@pytest.mark.parametrize(("by_column", "power_of_two"), list(itertools.product([False, True], repeat=2)))
def test_a_matrix_and_its_transpose_are_each_quantised_along_their_rows(bridge, fused, block, by_column, power_of_two):
    x = draw(256, 384)
    options = {"output_scale_transpose": by_column, "using_pow2_scale": power_of_two, "input_transpose": True}
    options["quant_method"] = "{}x{}".format(*block)
    results = fused.fp8_quant_blockwise(bridge.tensor(x), **options)
    assert all(result.is_contiguous() for result in results)
    codes, scales, codes_t, scales_t = map(bridge.array, results)
    assert_quantises(x, block, codes, scales.T if by_column else scales, power_of_two=power_of_two)
    assert_quantises(x.T, block, codes_t, scales_t.T if by_column else scales_t, power_of_two=power_of_two)
    only = fused.fp8_quant_blockwise(bridge.tensor(x), return_transpose_only=True, **options)
    for found, expected in zip(only, (codes_t, scales_t), strict=True):
        exact("transpose only", bridge.array(found), expected, bits=True)


@pytest.mark.parametrize("block", [PER_TOKEN, PER_BLOCK])
@pytest.mark.parametrize("by_column", [False, True])
def test_packed_scales_are_powers_of_two_with_a_word_for_each_row(bridge, fused, block, by_column):
    x, method = draw(256, 640), "{}x{}".format(*block)
    options = {"using_ue8m0_scale": True, "using_pow2_scale": False, "output_scale_transpose": by_column}
    codes, words = map(bridge.array, fused.fp8_quant_blockwise(bridge.tensor(x), quant_method=method, **options))
    expected = quantise(x, block, power_of_two=True)
    assert (words.dtype, words.shape) == (np.int32, (2, 256) if by_column else (256, 2))
    exact("codes", codes, expected.codes, bits=True)
    exact("scales", unpack_ue8m0(words.T if by_column else words)[:, :5], expected.scales.repeat(block[0], axis=0))


@pytest.mark.parametrize("dtype", [BF16, np.float16])
def test_a_ragged_matrix_gets_scales_for_a_multiple_of_four_rows(bridge, fused, dtype):
    x = draw(130, 200, dtype=dtype)
    codes, scales = map(bridge.array, fused.fp8_quant_blockwise(bridge.tensor(x)))
    assert scales.shape == (2, 132) and np.isnan(scales[:, 130:]).all()
    assert_quantises(x, PER_TOKEN, codes, scales.T[:130], power_of_two=True)


def test_no_rows_give_empty_results(bridge, fused):
    results = fused.fp8_quant_blockwise(bridge.tensor(np.zeros((0, 256), BF16)), input_transpose=True)
    assert [result.shape for result in results] == [[0, 256], [2, 0], [256, 0], [0, 256]]


@pytest.mark.parametrize(
    ("first", "options", "scale", "code"),
    [
        (0.0, {}, 1.0, 0.0),
        (0.0, {"epsilon": 7.0}, 2.0**-6, 0.0),
        (1.0, {"epsilon": 7.0}, 2.0**-6, 64.0),
        (448.0, {}, 1.0, 448.0),
        (450.0, {}, 2.0, 224.0),
        (2.0**-125, {}, 2.0**-127, 4.0),
        (np.nan, {}, 1.0, np.nan),
        (np.inf, {}, np.inf, np.nan),
    ],
)
def test_the_scale_of_a_block_at_the_edges(bridge, fused, first, options, scale, code):
    x = np.zeros((4, 128), BF16)
    x[0, 0] = first
    codes, scales = map(bridge.array, fused.fp8_quant_blockwise(bridge.tensor(x), **options))
    exact("scale and code", [scales[0, 0], float(codes[0, 0])], [scale, code])


@pytest.mark.parametrize("transpose", [False, True])
def test_experts_are_stacked_and_quantised_in_blocks(bridge, fused, transpose):
    weights = [draw(256, 384, seed=seed) for seed in range(3)]
    results = fused.fused_stack_transpose_quant([*map(bridge.tensor, weights)], transpose=transpose)
    stacked = np.concatenate([weight.T if transpose else weight for weight in weights])
    assert_quantises(stacked, PER_BLOCK, *map(bridge.array, results), power_of_two=False)


@pytest.mark.parametrize("power_of_two", [False, True])
@pytest.mark.parametrize("given", ["bfloat16", "fp8", "wlch"])
def test_tokens_are_split_by_expert_and_quantised_along_the_tokens(bridge, fused, given, power_of_two):
    x, counts = draw(384, 200), [128, 0, 256]
    if given == "wlch":
        # Two senders, each with 64 tokens for each of three places.
        by_sender = np.stack([np.stack([x[128 * i + 64 * w :][:64] for i in range(3)]) for w in range(2)])
        results = fused.fused_transpose_wlch_split_quant(bridge.tensor(by_sender), counts, power_of_two)
    elif given == "fp8":
        operand = quantise(x, power_of_two=True)
        x = dequantise(operand)
        results = fused.fused_transpose_split_quant(*map(bridge.tensor, operand), counts, power_of_two)
    else:
        results = fused.fused_transpose_split_quant(bridge.tensor(x), None, counts, power_of_two)
    first, empty, last = ([*map(bridge.array, pair)] for pair in zip(*results, strict=True))
    assert [array.shape for array in empty] == [(200, 0), (0, 200)]
    for part, (codes, scales) in ((x[:128], first), (x[128:], last)):
        assert_quantises(part.T, PER_TOKEN, codes, scales.T, power_of_two=power_of_two)


@pytest.mark.parametrize("form", ["float32", "flat", "packed"])
def test_dequantising_rounds_to_bfloat16(bridge, fused, form):
    codes, scales = operand = quantise(draw(5, 700), power_of_two=form == "packed")
    given = pack_ue8m0(scales) if form == "packed" else scales.ravel() if form == "flat" else scales
    found = bridge.array(fused.fused_act_dequant(bridge.tensor(codes), bridge.tensor(given)))
    exact("values", found, dequantise(operand).astype(np.float32).astype(BF16), bits=True)


def swiglu(x):
    gate, up = np.split(x.astype(np.float64), 2, axis=-1)
    return gate / (1 + np.exp(-gate)) * up


@pytest.mark.parametrize(("weighted", "power_of_two"), [(False, True), (True, False)])
def test_swiglu_is_weighted_and_quantised_without_rounding_between(bridge, fused, weighted, power_of_two):
    x, weights = draw(2, 3, 400), np.linspace(0.1, 0.9, 6, dtype=np.float32)[:, None]
    prob = bridge.tensor(weights) if weighted else None
    results = fused.fused_weighted_swiglu_act_quant(bridge.tensor(x), prob, power_of_two)
    expected = swiglu(x).reshape(6, 200) * (weights if weighted else 1)
    # Eight roundings in float32: exp counts as two.
    assert_quantises(expected, PER_TOKEN, *map(bridge.array, results), power_of_two=power_of_two, slack=2.0**-20)


def test_the_gradient_of_weighted_swiglu_agrees_with_finite_differences(bridge, fused):
    rng = np.random.default_rng(0)
    x, upstream = rng.standard_normal((2, 3, 16)).astype(BF16), rng.standard_normal((2, 3, 8)).astype(BF16)
    weights = rng.random((2, 3, 1), np.float32)
    dx, dweights, y = map(bridge.array, fused.fused_swiglu_weighted_bwd(*map(bridge.tensor, (x, upstream, weights))))
    upstream, step = upstream.astype(np.float64), 1e-5
    changes = [swiglu(x.astype(np.float64) + h) - swiglu(x.astype(np.float64) - h) for h in step * np.eye(16)]
    slopes = np.stack([(change * weights * upstream).sum(axis=-1) / (2 * step) for change in changes], axis=-1)
    assert (dx.dtype, dweights.dtype, y.dtype) == (BF16, np.float32, BF16)
    within("dx", dx, slopes, 2.0**-8 * np.abs(slopes) + 2.0**-20)
    within("y", y, swiglu(x) * weights, (2.0**-8 + 2.0**-20) * np.abs(swiglu(x) * weights))
    terms = swiglu(x) * upstream
    within("dweights", dweights, terms.sum(-1, keepdims=True), 2.0**-20 * np.abs(terms).sum(-1, keepdims=True))


@pytest.mark.parametrize(
    ("call", "words"),
    [
        (lambda f, t: f.fp8_quant_blockwise(t(128, 128, dtype=np.float32)), "bfloat16 or float16"),
        (lambda f, t: f.fp8_quant_blockwise(t(2, 128, 128)), "2 dimensions"),
        (lambda f, t: f.fp8_quant_blockwise(t(128, 130)), "divisible by 4"),
        (lambda f, t: f.fp8_quant_blockwise(t(130, 128), input_transpose=True), "not aligned"),
        (lambda f, t: f.fp8_quant_blockwise(t(128, 132), quant_method="128x128"), "not aligned"),
        (lambda f, t: f.fused_stack_transpose_quant([t(128, 128), t(128, 256)]), "one shape"),
        (lambda f, t: f.fused_stack_transpose_quant([t(64, 128)]), "multiples of 128"),
        (lambda f, t: f.fused_transpose_split_quant(t(128, 8), None, [64, 64]), "divisible by 128"),
        (lambda f, t: f.fused_transpose_split_quant(t(256, 8), None, [128]), "sum to 256"),
        (lambda f, t: f.fused_transpose_split_quant(t(128, 8, dtype=FP8), None, [128]), "input_scales"),
        (lambda f, t: f.fused_act_dequant(t(4, 256, dtype=FP8), t(2, 4, dtype=np.float32)), r"shape \[4, 2\]"),
        (lambda f, t: f.fused_weighted_swiglu_act_quant(t(4, 7)), "even"),
        (lambda f, t: f.fused_swiglu_weighted_bwd(t(4, 8), t(4, 4), t(4, dtype=np.float32)), "2 dimensions"),
    ],
)
def test_what_paddle_refuses_is_refused(bridge, fused, call, words):
    with pytest.raises(ValueError, match=words):
        call(fused, lambda *shape, dtype=BF16: bridge.tensor(np.ones(shape, dtype)))


def test_a_cpu_host_has_no_quantiser(bridge, fused):
    with inject("neither", "cpu"), pytest.raises(RuntimeError, match="fp8_quant_blockwise"):
        fused.fp8_quant_blockwise(bridge.tensor(draw(128, 128)))
