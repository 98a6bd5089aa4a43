import numpy as np
import pytest

from opmatrix.checks import compare
from opmatrix.checks.failures import CheckFailed

INF, NAN = np.inf, np.nan


def failure_of(function, *arguments, **keywords):
    with pytest.raises(CheckFailed) as caught:
        function("out", *arguments, **keywords)
    return caught.value


def test_the_margin_is_the_worst_error_over_its_own_bound():
    assert compare.within("out", [1.5, 12.0], [1.0, 10.0], [1.0, 8.0]) == 0.5


def test_an_error_equal_to_the_bound_passes_and_the_next_float_fails():
    assert compare.within("out", [1.0], [0.0], 1.0) == 1.0
    failure_of(compare.within, [np.nextafter(1.0, 2.0)], [0.0], 1.0)


@pytest.mark.parametrize(
    ("actual", "expected", "bound"),
    [(NAN, 1, 9), (INF, 1, 9), (1, INF, 9), (-INF, INF, 9), (NAN, INF, 9), (1e-300, 0, 0), (1e-300, 0, -0.0)],
)
def test_what_no_bound_excuses(actual, expected, bound):
    assert failure_of(compare.within, [actual], [expected], bound).data["margin"] == INF


def test_matching_infinities_zero_bounds_and_empty_arrays_pass():
    assert compare.within("out", [-INF, 0.0], [-INF, -0.0], [NAN, 0.0]) == 0
    assert compare.within("out", np.zeros((0, 4)), np.zeros((0, 4)), 0) == 0


@pytest.mark.parametrize(("expected", "bound"), [(NAN, 1), (1, INF), (1, NAN), (1, -1)])
def test_a_comparison_that_could_not_fail_is_the_checks_own_error(expected, bound):
    with pytest.raises(ValueError, match="the reference has"):
        compare.within("out", [1.0], [expected], bound)


def test_undefined_elements_are_not_judged():
    actual, expected, defined = [[1.0, 1.0], [NAN, 7.0]], [[1.0, 1.0], [0.0, NAN]], [[True], [False]]
    assert compare.within("out", actual, expected, 0.1, where=defined) == 0
    compare.exact("out", actual, expected, where=defined)


@pytest.mark.parametrize("judge", [compare.exact, lambda name, a, b: compare.within(name, a, b, 1)])
def test_shapes_never_broadcast(judge):
    assert failure_of(judge, np.zeros((1, 3)), np.zeros((2, 3))).summary == "out: shape is [1, 3], expected [2, 3]"


def test_a_failure_names_the_worst_element_and_maps_the_errors():
    actual = np.zeros((2, 16, 128))
    actual[1, 8:10, 64:] = 1
    actual[1, 9, 70] = 3
    failure = failure_of(compare.within, actual, np.zeros_like(actual), 0.5, axes=("batch", "row", "column"))
    assert failure.summary == "out: 128 of 4,096 elements are out of bounds, up to 6 times the bound"
    assert failure.data["worst"] == {"of": "out", "index": [1, 9, 70], "actual": 3, "expected": 0, "bound": 0.5}
    lines = [line.strip() for line in failure.detail.splitlines()]
    assert lines[:4] == [
        "Worst element of out, at [batch 1, row 9, column 70] in shape [2, 16, 128]:",
        "actual   3",
        "expected 0",
        "bound    0.5",
    ]
    assert {"batch: 1 (1 of 2)", "row: 8-9 (2 of 16)", "8 " + "." * 32 + "#" * 32, "10 " + "." * 64} <= set(lines)
    assert "uncalibrated" not in failure.detail


def test_a_failure_against_an_uncalibrated_bound_says_so():
    assert "uncalibrated" in failure_of(compare.within, [2.0], [0.0], 1, uncalibrated=True).detail


def test_exact_values_ignore_the_sign_of_zero_and_exact_bits_do_not():
    compare.exact("out", np.float32([0.0, NAN]), [-0.0, NAN])
    assert "0x80000000" in failure_of(compare.exact, np.float32([0.0]), np.float32([-0.0]), bits=True).detail
    assert "dtype is float16" in failure_of(compare.exact, np.float16([1]), np.float32([1]), bits=True).summary


def test_exact_tells_apart_integers_that_float64_cannot():
    assert str(2**60 + 1) in failure_of(compare.exact, [2**60 + 1], [2**60]).detail


def test_scalars_are_compared_too():
    assert "actual   3" in failure_of(compare.exact, 3, 4).detail
    assert "actual   3" in failure_of(compare.within, 3.0, 4.0, 0.5).detail


@pytest.mark.parametrize("shape", [(100_000,), (3000, 700), (2, 3, 500, 2, 65), (1, 1, 2)])
def test_the_map_stays_small(shape):
    wrong = np.random.default_rng(0).random(shape) < 0.7
    lines = compare.draw(wrong, "abcde").splitlines()
    assert len(lines) <= 10 + len(shape)
    assert max(map(len, lines)) <= 100


def test_a_miss_of_a_zero_bound_does_not_read_like_a_margin():
    with pytest.raises(CheckFailed, match=r"out of bounds, such as 0\.5 in place of 0\n"):
        compare.within("out", [0.5, 1.0], [0.0, 1.0], [0.0, 0.1])
