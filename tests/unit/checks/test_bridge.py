import ml_dtypes
import numpy as np
import pytest

from opmatrix.checks.bridge import BRIDGES
from opmatrix.checks.failures import CheckFailed, NotRun

NARROW = [ml_dtypes.bfloat16, np.float16, ml_dtypes.float8_e4m3fn]
ALL = [*NARROW, np.float32, np.int32, np.int64, np.uint8, np.bool_]


@pytest.fixture(params=["paddle", pytest.param("torch", marks=pytest.mark.torch)])
def bridge(request):
    return BRIDGES[request.param]("cpu")


def counting(shape, dtype):
    return (np.arange(np.prod(shape)) % 16).reshape(shape).astype(dtype)


@pytest.mark.parametrize("dtype", NARROW)
def test_every_bit_pattern_survives_and_means_the_same_number(bridge, dtype):
    width = np.dtype(dtype).itemsize
    array = np.arange(256**width).astype(f"u{width}").view(dtype)
    tensor = bridge.tensor(array)
    assert tensor.dtype == bridge.dtype(dtype)
    assert bridge.array(tensor).dtype == dtype
    assert bridge.array(tensor).tobytes() == array.tobytes()
    with np.errstate(invalid="ignore"):
        np.testing.assert_array_equal(bridge.array(tensor.float()), array.astype(np.float32))


@pytest.mark.parametrize("dtype", ALL)
@pytest.mark.parametrize("shape", [(0, 4), (4, 0), (1,), (2, 3, 5)])
def test_shape_and_type_survive(bridge, dtype, shape):
    array = counting(shape, dtype)
    back = bridge.array(bridge.tensor(array))
    assert (back.shape, back.dtype, back.tobytes()) == (array.shape, array.dtype, array.tobytes())


def test_neither_direction_shares_memory(bridge):
    array = np.ones(4, np.float32)
    tensor = bridge.tensor(array)
    earlier = bridge.array(tensor)
    tensor.zero_()
    assert array.tolist() == earlier.tolist() == [1, 1, 1, 1]


@pytest.mark.parametrize("dtype", [*NARROW, np.int32])
@pytest.mark.parametrize(("align", "strides"), [(1, (15, 1, 5)), (4, (24, 1, 8))])
def test_column_major(bridge, dtype, align, strides):
    array = counting((2, 5, 3), dtype)
    tensor = bridge.column_major(array, align=align)
    assert bridge.strides(tensor) == strides
    assert bridge.array(tensor).tobytes() == array.tobytes()


def test_the_gaps_of_a_strided_tensor_hold_garbage(bridge):
    tensor = bridge.strided(np.zeros((2, 3), np.float32), (4, 1))
    assert np.isnan(bridge.array(bridge.view(tensor, (2, 4), (4, 1)))[0, 3])


def test_a_write_through_a_view_shows_in_its_storage(bridge):
    storage = bridge.tensor(np.zeros((2, 3), ml_dtypes.bfloat16))
    bridge.view(storage, (2, 2), (3, 1)).copy_(bridge.tensor(np.ones((2, 2), ml_dtypes.bfloat16)))
    assert bridge.array(storage).astype(int).tolist() == [[1, 1, 0], [1, 1, 0]]


@pytest.mark.parametrize("dtype", [ml_dtypes.bfloat16, np.float32])
def test_gradients(bridge, dtype):
    x, unused = (bridge.tensor(np.array([1, 2, 3], dtype), grad=True) for _ in range(2))
    dx, nothing = bridge.gradients(x.float() * x.float(), [x, unused], np.float32([1, 2, 4]))
    assert bridge.array(dx).dtype == dtype
    assert bridge.array(dx).astype(int).tolist() == [2, 8, 24]
    assert nothing is None


def test_backward_is_not_run_on_an_output_without_a_gradient(bridge):
    x = bridge.tensor(np.float32([1]), grad=True)
    with pytest.raises(NotRun, match="no gradient"):
        bridge.gradients(x.detach(), [x], np.float32([1]))


def test_what_is_no_tensor_fails_the_check(bridge):
    with pytest.raises(CheckFailed, match="lse is of type NoneType"):
        bridge.array(None, "lse")


def test_paddle_is_never_handed_uint16():
    with pytest.raises(TypeError, match="bfloat16"):
        BRIDGES["paddle"]().tensor(np.uint16([1]))
