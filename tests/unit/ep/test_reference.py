"""The reference against an example worked out by hand, and its bounds against arithmetic that is known to be honest."""

import ml_dtypes
import numpy as np
import pytest

from opmatrix.errors import UsageError
from opmatrix.reference.expert_parallel import Routing
from opmatrix.reference.expert_parallel_bounds import fp8_scales, fp8_values, pair_rows, per_token_fp8, sum_bound

BF16 = ml_dtypes.bfloat16
# Experts 0 and 1 live on rank 0, experts 2 and 3 on rank 1.
ROUTING = Routing([[[0, 3], [-1, -1], [2, 3]], [[1, 1], [-1, 2]]], experts=4)
X = [np.array([[1], [2], [3]], BF16), np.array([[4], [5]], BF16)]
WEIGHTS = [np.array([[1, 2], [3, 4], [5, 6]], np.float32), np.array([[7, 8], [9, 10]], np.float32)]


def test_a_layout_counts_tokens_for_ranks_and_slots_for_experts():
    first, second = ROUTING.layout(0), ROUTING.layout(1)
    assert first.tokens_per_rank.tolist() == [1, 2]
    assert first.token_in_rank.tolist() == [[True, True], [False, False], [False, True]]
    assert first.tokens_per_node is None
    assert second.tokens_per_expert.tolist() == [0, 2, 1, 0]


def test_a_layout_counts_a_token_once_for_each_node():
    routing = Routing([[[0, 7], [7, 8]]] * 16, experts=16)
    assert routing.layout(3).tokens_per_node.tolist() == [2, 1]


def test_a_dispatch_arrives_by_rank_and_then_by_token():
    assert ROUTING.dispatch(1, X).ravel().tolist() == [1, 3, 5]
    indices, weights = ROUTING.received_topk(1, WEIGHTS)
    assert indices.tolist() == [[-1, 1], [0, 1], [-1, 0]]
    assert weights.tolist() == [[0, 2], [5, 6], [0, 10]]
    assert ROUTING.received_counts(0) == [1, 2]
    assert ROUTING.received_counts(0, alignment=3) == [3, 3]
    assert Routing([[[0]], [[0]]], 2).received_counts(1, alignment=128) == [0]


def test_a_combine_adds_one_row_from_each_rank_without_weights():
    returned = [np.array([[10], [20]], BF16), np.array([[1], [2], [4]], BF16)]
    value, bound = ROUTING.combine(0, returned)
    assert value.ravel().tolist() == [11, 0, 2]
    assert bound[1] == 0
    assert ROUTING.combine(1, returned, [X[1]]).value.ravel().tolist() == [24, 9]


def test_low_latency_mode_has_a_row_for_each_slot_and_applies_weights():
    assert [rows.ravel().tolist() for rows in ROUTING.low_latency_dispatch(1, X)] == [[3, 5], [1, 3]]
    outputs = [np.array(rows, BF16).reshape(-1, 1) for rows in ([1], [2, 2], [10, 20], [100, 200])]
    assert ROUTING.low_latency_combine(0, outputs, WEIGHTS[0]).value.ravel().tolist() == [201, 0, 1250]
    assert ROUTING.low_latency_combine(1, outputs, WEIGHTS[1]).value.ravel().tolist() == [30, 200]


@pytest.mark.parametrize("across_nodes", [False, True])
def test_the_sum_bound_holds_for_any_order_and_is_tight(across_nodes):
    rng = np.random.default_rng(0)
    terms = (rng.standard_normal((16, 20_000)) * np.exp2(rng.integers(-8, 8, (16, 20_000)))).astype(BF16)
    exact = terms.astype(np.float64)
    bound = sum_bound(exact.sum(0), np.abs(exact).sum(0), 16, BF16, across_nodes)
    parts = rng.permutation(terms).astype(np.float32)
    if across_nodes:
        parts = parts.reshape(2, 8, -1).sum(1).astype(BF16).astype(np.float32)
    margin = (np.abs(parts.sum(0).astype(BF16).astype(np.float64) - exact.sum(0)) / bound).max()
    assert 0.5 < margin <= 1


@pytest.mark.parametrize("reciprocal", [False, True])
def test_the_fp8_bounds_hold_for_every_peak(reciprocal):
    peaks = np.arange(0x7F80, dtype=np.uint16).view(BF16).astype(np.float32)[:, None]
    rows = (peaks * np.array([1, -0.77, 0.3, 0.01, 1e-4, 1e-5, 3e-6, 0], np.float32)).astype(BF16)
    floored = np.maximum(peaks, np.float32(1e-4))
    scales = floored * np.float32(1 / 448) if reciprocal else floored / np.float32(448)
    codes = np.clip(rows.astype(np.float32) * (np.float32(448) / floored), -448, 448).astype(ml_dtypes.float8_e4m3fn)
    value, bound = fp8_scales(rows, channels=8)
    assert (np.abs(scales - value) <= bound).all()
    value, bound = fp8_values(rows, channels=8)
    assert 0.9 < (np.abs(codes.astype(np.float64) * scales - value) / bound).max() <= 1


def test_rounded_scales_are_the_next_power_of_two():
    rows = np.array([[448], [450], [224], [0]], BF16)
    assert fp8_scales(rows, channels=1, round_scale=True).value.ravel().tolist() == [1, 2, 0.5, 2.0**-22]


def test_per_token_scales_are_the_peaks_and_codes_reach_440():
    peaks, codes = per_token_fp8(np.array([[-55, 8], [0, 0]], BF16))
    assert peaks.tolist() == [[55], [np.float32(1e-4)]]
    assert codes.value.tolist() == [[-440, 64], [0, 0]]
    assert codes.bound == pytest.approx(np.array([[27.5, 4], [2**-10, 2**-10]]), rel=1e-4)


def test_rows_are_paired_as_a_multiset():
    rng = np.random.default_rng(1)
    expected = rng.standard_normal((6, 64)) * np.logspace(-9, 6, 6)[:, None]
    expected[4] = expected[1]
    received = expected[[3, 1, 5, 4, 0, 2]]
    assert np.array_equal(expected[pair_rows(received, expected)], received)
    assert np.array_equal(expected[pair_rows(received * 1.03, expected)], received)


def test_a_doubled_row_cannot_hide_a_lost_one():
    expected = np.eye(3)
    assert sorted(pair_rows(expected[[0, 0, 2]], expected)) == [0, 1, 2]
    assert pair_rows(np.array([[np.nan] * 3, [0.9, 0, 0], [0, 0, 1]]), expected).tolist() == [1, 0, 2]


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: Routing([[[0]], [[0]]], 3), "do not divide"),
        (lambda: Routing([[[0]], [[0, 1]]], 2), "same top_k"),
        (lambda: Routing([[[0.5]], [[0]]], 2), "integer matrix"),
        (lambda: Routing([[[2]], [[0]]], 2), "from -1 to 1"),
        (lambda: ROUTING.layout(-1), "no rank -1"),
        (lambda: ROUTING.dispatch(0, X[::-1]), r"needs \[3, 2\]"),
        (lambda: ROUTING.dispatch(0, [[1], [2]]), "NumPy matrices"),
        (lambda: ROUTING.received_counts(0, 0), "1 or more"),
        (lambda: ROUTING.combine(0, X[::-1], [X[1]]), "bias has shape"),
        (lambda: ROUTING.combine(0, [x.view(np.uint16) for x in X[::-1]]), "ml_dtypes.bfloat16"),
        (lambda: ROUTING.low_latency_combine(0, X, WEIGHTS[1]), "rank 0's"),
        (lambda: fp8_scales(X[0]), "groups of 128"),
        (lambda: pair_rows(*X), "Compare counts first"),
    ],
)
def test_bad_input_is_explained(call, message):
    with pytest.raises(UsageError, match=message):
        call()
