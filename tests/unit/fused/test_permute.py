"""Paddle's moe_permute and moe_unpermute on a simulated host, against plain loops."""

import ml_dtypes
import numpy as np
import pytest

from opmatrix.checks.compare import exact, within
from opmatrix.reference.quantise import pack_ue8m0, quantise

BF16 = ml_dtypes.bfloat16
TOKENS, EXPERTS, ALIGNMENT = 70, 5, 8

rng = np.random.default_rng(0)
X = rng.standard_normal((TOKENS, 136)).astype(BF16)
# Tokens with no expert, one and several. Expert 2 has no token.
CHOICES = np.array([rng.permutation([0, 1, 3, 4, -1, -1, -1, -1])[:3] for _ in X], np.int32)
PROBS = rng.random(CHOICES.shape, np.float32)
COUNTS = [int((expert == CHOICES).sum()) for expert in range(EXPERTS)]


def layout():
    """For each row its token, expert and probability; -1, -1 and 0 for padding."""
    rows = []
    for expert in range(EXPERTS):
        rows += [(token, expert, PROBS[token, slot]) for token, slot in np.argwhere(expert == CHOICES)]
        rows += [(-1, -1, 0)] * (-len(rows) % ALIGNMENT)
    return map(np.array, zip(*rows, strict=True))


def gathered(values):
    return np.concatenate([values, np.zeros_like(values[:1])])[next(layout())]


def permute(bridge, x=X, scale=None, choices=CHOICES, counts=COUNTS, **options):
    tensors = [None if array is None else bridge.tensor(array) for array in (x, scale, choices, PROBS[: len(x)])]
    results = bridge.module.nn.functional.moe_permute(*tensors, EXPERTS, counts, ALIGNMENT, **options)
    return [*map(bridge.array, results)]


def unpermute(bridge, rows, rowmap, probs, **options):
    tensors = map(bridge.tensor, (rows, rowmap, CHOICES, probs))
    return map(bridge.array, bridge.module.nn.functional.moe_unpermute(*tensors, TOKENS, EXPERTS, **options))


def test_each_expert_gets_its_tokens_in_order_and_zeros_for_padding(bridge):
    rows, rowmap, probs, scales, indices = permute(bridge, return_expert_indices=True)
    tokens, experts, expected_probs = layout()
    expected_map = np.full((TOKENS, EXPERTS), -1, np.int32)
    expected_map[tokens[tokens >= 0], experts[tokens >= 0]] = np.flatnonzero(tokens >= 0)
    exact("rows", rows, gathered(X), bits=True)
    exact("row map", rowmap, expected_map, bits=True)
    exact("probs", probs, expected_probs.astype(np.float32), bits=True)
    exact("indices", indices, experts.astype(np.int32), bits=True)
    assert scales.shape == (0,)


@pytest.mark.parametrize("packed", [False, True])
def test_scales_travel_with_fp8_tokens(bridge, packed):
    codes, scales = quantise(X, power_of_two=True)
    scales = pack_ue8m0(scales) if packed else scales
    rows, _, _, row_scales = permute(bridge, codes, scales, using_ue8m0_scale=packed)
    exact("rows", rows, gathered(codes), bits=True)
    exact("scales", row_scales, gathered(scales), bits=True)


def test_without_gathering_only_the_map_and_the_probabilities_come_back(bridge):
    rows, rowmap, probs, _ = permute(bridge, do_gather=False)
    assert rows.shape == (0, 136)
    exact("row map", rowmap, permute(bridge)[1])
    exact("probs", probs, permute(bridge)[2])


def test_an_overridden_size_needs_no_counts_and_leaves_the_padding_unwritten(bridge):
    rows, _, probs, _, indices = permute(bridge, counts=[], override_buffer_size=200, return_expert_indices=True)
    _, experts, _ = layout()
    exact("indices", indices, np.pad(experts, (0, 200 - len(experts)), constant_values=-1))
    exact("rows", rows[indices >= 0], gathered(X)[experts >= 0])
    assert np.isnan(rows[indices < 0].astype(np.float32)).all() and np.isnan(probs[indices < 0]).all()


def test_a_count_that_is_too_large_leaves_a_gap_after_the_earlier_blocks_of_tokens(bridge):
    choices = np.tile(np.array([0, -1, -1], np.int32), (TOKENS, 1))
    rows, rowmap, _, _ = permute(bridge, choices=choices, counts=[80, 0, 0, 0, 0])
    assert rowmap[:, 0].tolist() == [*range(64), *range(74, 80)]
    assert np.isnan(rows[64:74].astype(np.float32)).all()


def test_no_tokens_give_no_rows(bridge):
    results = permute(bridge, X[:0], choices=CHOICES[:0], counts=[0] * EXPERTS)
    assert [result.shape for result in results] == [(0, 136), (0, EXPERTS), (0,), (0,)]


@pytest.mark.parametrize("weighted", [False, True])
def test_unpermuting_sums_each_tokens_rows_and_weights_them_if_there_are_several(bridge, weighted):
    rows, rowmap, probs, _ = permute(bridge)
    outputs = np.random.default_rng(1).standard_normal(rows.shape).astype(BF16)
    summed, zipped_probs = unpermute(bridge, outputs, rowmap, probs, using_weighted_combine=weighted)
    expected, magnitude, fan_out = np.zeros(X.shape), np.zeros(X.shape), (CHOICES >= 0).sum(axis=1)
    assert set(fan_out) == {0, 1, 2, 3}
    for output, token, _, prob in zip(outputs.astype(np.float64), *layout(), strict=True):
        if token >= 0:
            expected[token] += output * (prob if weighted and fan_out[token] > 1 else 1)
            magnitude[token] += np.abs(output)
    assert summed.dtype == BF16
    within("tokens", summed, expected, 2.0**-8 * np.abs(expected) + 2.0**-22 * magnitude)
    exact("probs", zipped_probs, np.where(CHOICES >= 0, PROBS, np.float32(0)), bits=True)


@pytest.mark.parametrize(
    ("mistake", "words"),
    [
        ({"x": X.astype(np.float32)}, "bfloat16 or float8_e4m3fn"),
        ({"x": quantise(X).codes}, "scale must be a tensor"),
        ({"x": quantise(X).codes, "scale": quantise(X).scales, "using_ue8m0_scale": True}, "scale must be int32"),
        ({"choices": CHOICES.astype(np.int64)}, "int32"),
        ({"counts": [1] * EXPERTS}, "tokens_per_expert is too small"),
        ({"counts": COUNTS[:-1]}, "tokens_per_expert is too small"),
        ({"override_buffer_size": 8}, "override_buffer_size is too small"),
    ],
)
def test_permuting_refuses(bridge, mistake, words):
    with pytest.raises(ValueError, match=words):
        permute(bridge, **mistake)


def test_unpermuting_refuses_float32_rows_and_too_few_rows(bridge):
    rows, rowmap, probs, _ = permute(bridge)
    with pytest.raises(ValueError, match="bfloat16"):
        unpermute(bridge, rows.astype(np.float32), rowmap, probs)
    with pytest.raises(ValueError, match="beyond the rows"):
        unpermute(bridge, rows[:8], rowmap, probs)
