"""Low-precision operations on a simulated host, against float64 NumPy."""

import ml_dtypes
import numpy as np
import paddle
import paddle.nn.functional as F
import pytest
from paddle import _C_ops
from paddle.incubate.nn.functional import fused_rms_norm_ext

from opmatrix.testing import inject

pytestmark = pytest.mark.opmatrix(cells="neither", hosts="sm90")
TYPES = {"bfloat16": ml_dtypes.bfloat16, "float16": np.float16, "float8_e4m3fn": ml_dtypes.float8_e4m3fn}
halves = pytest.mark.parametrize("dtype", ["bfloat16", "float16"])


def operands(dtype, *shapes):
    random = np.random.default_rng(0)
    return [random.uniform(0.5, 2, shape).astype(TYPES[dtype]).astype(np.float64) for shape in shapes]


def tensor(array, dtype, stop_gradient=True):
    made = paddle.to_tensor(np.float32(array)).astype(dtype)
    made.stop_gradient = stop_gradient
    return made


def values(tensor):
    return tensor.astype("float32").numpy().astype(np.float64)


def assert_rounded_once(got, truth, dtype):
    """Half a unit in the last place, and what float32 loses on the way."""
    assert (got.dtype, got.shape) == (getattr(paddle, dtype), list(np.shape(truth)))
    unit = float(ml_dtypes.finfo(TYPES[dtype]).eps) * 2 ** np.floor(np.log2(np.abs(truth) + 1e-30))
    np.testing.assert_array_less(np.abs(values(got) - truth), unit / 2 + 4e-6 * max(1, np.abs(truth).max()))


def gradients(reference, arrays, upstream):
    """By central differences."""

    def slope(array, index):
        losses, kept = [], array[index]
        for array[index] in (kept + 1e-6, kept - 1e-6):
            losses.append((reference(*arrays) * upstream).sum())
        array[index] = kept
        return (losses[0] - losses[1]) / 2e-6

    return [np.reshape([slope(array, index) for index in np.ndindex(array.shape)], array.shape) for array in arrays]


def silu(x):
    return x / (1 + np.exp(-x))


def rms(x, scale):
    return x / np.sqrt((x * x).mean(-1, keepdims=True) + 1e-5) * scale


def added_in_place(x, y):
    return x.clone().add_(y)


def assigned_by_index(x, y):
    copy = x.clone()
    copy[paddle.to_tensor([0, 1])] = y[:2]
    return copy


OPERATIONS = {
    "add": (lambda x, y: x + y, None),
    "add_": (added_in_place, np.add),
    "broadcast multiply": (lambda x, y: x * y[0], None),
    "number": (lambda x, y: x * 0.0883, None),
    "reflected": (lambda x, y: 0.3 - x, None),
    "divide": (lambda x, y: x / y, None),
    "matmul": (lambda x, y: x @ y.T, None),
    "mean": (lambda x, y: x.mean(), None),
    "einsum": (lambda x, y: paddle.einsum("ij,kj->ik", x, y), lambda x, y: x @ y.T),
    "linear": (lambda x, y: F.linear(x, y.T), lambda x, y: x @ y.T),
    "silu": (lambda x, y: F.silu(x), lambda x, y: silu(x)),
    "swiglu": (F.swiglu, lambda x, y: silu(x) * y),
    "softmax": (lambda x, y: F.softmax(x), lambda x, y: np.exp(x) / np.exp(x).sum(-1, keepdims=True)),
    "layer_norm": (lambda x, y: F.layer_norm(x, [4], y[0]), lambda x, y: rms(x - x.mean(-1, keepdims=True), y[0])),
    "rms_norm": (lambda x, y: F.rms_norm(x, [4], y[0])[0], lambda x, y: rms(x, y[0])),
    # A CPU build has these, but not their gradients.
    "concat": (lambda x, y: paddle.concat([x, y]), lambda x, y: np.concatenate([x, y])),
    "log": (lambda x, y: paddle.log(x), lambda x, y: np.log(x)),
    "tile": (lambda x, y: x.tile([2, 1]), lambda x, y: np.tile(x, [2, 1])),
    "assignment": (assigned_by_index, lambda x, y: np.concatenate([y[:2], x[2:]])),
}


@halves
@pytest.mark.parametrize("name", OPERATIONS)
def test_results_and_gradients_are_rounded_once(name, dtype):
    operation, reference = OPERATIONS[name][0], OPERATIONS[name][1] or OPERATIONS[name][0]
    arrays = operands(dtype, (12, 4), (12, 4))
    x, y = (tensor(array, dtype, stop_gradient=False) for array in arrays)
    result, truth = operation(x, y), reference(*arrays)
    assert_rounded_once(result, truth, dtype)

    (upstream,) = operands(dtype, np.shape(truth))
    result.backward(tensor(upstream, dtype))
    for leaf, gradient in zip((x, y), gradients(reference, arrays, upstream), strict=True):
        if gradient.any():
            assert_rounded_once(leaf.grad, gradient, dtype)


def test_gradient_kernels_can_be_called_directly():
    arrays = operands("bfloat16", (4, 4), (4, 4), (4, 4))
    x, y, upstream = (tensor(array, "bfloat16") for array in arrays)
    inverse = fused_rms_norm_ext(x, y[0])[1]
    for results, reference, inputs in (
        (_C_ops.matmul_grad(x, y, upstream, False, False), np.matmul, arrays[:2]),
        (_C_ops.swiglu_grad(x, y, upstream), lambda x, y: silu(x) * y, arrays[:2]),
        (
            _C_ops.swiglu_grad(paddle.concat([x, y], 1), None, upstream)[0].split(2, 1),
            lambda x, y: silu(x) * y,
            arrays[:2],
        ),
        (_C_ops.fused_rms_norm_ext_grad(x, y[0], inverse, upstream, 1e-5), rms, [arrays[0], arrays[1][0]]),
    ):
        for result, gradient in zip(results, gradients(reference, inputs, arrays[2]), strict=True):
            assert_rounded_once(result, gradient, "bfloat16")


def test_the_fused_norm_takes_its_type_from_the_scale():
    x, scale = operands("bfloat16", (2, 3, 4), (4,))
    y, inverse = fused_rms_norm_ext(tensor(x, "float32"), tensor(scale, "bfloat16"))
    assert_rounded_once(y, rms(x, scale), "bfloat16")
    np.testing.assert_allclose(inverse.numpy(), ((x * x).mean(-1).ravel() + 1e-5) ** -0.5, rtol=1e-6)
    with pytest.raises(ValueError, match="float32 or bfloat16"):
        fused_rms_norm_ext(tensor(x, "float16"), tensor(scale, "float16"))


def test_writing_in_place_reaches_views_and_out_arguments():
    x, out = paddle.ones([2, 2], "bfloat16"), paddle.zeros([2, 2], "bfloat16")
    column = x.T[1]
    assert column.add_(column) is column
    paddle.matmul(x, x, out=out)
    assert (values(x).tolist(), values(out).tolist()) == ([[1, 2], [1, 2]], [[3, 6], [3, 6]])
    x.stop_gradient = False
    with pytest.raises(ValueError, match="inplace"):
        x.add_(out)


def test_paddle_decides_the_type_of_a_result():
    x = paddle.ones([2], "bfloat16")
    assert (
        (x + paddle.ones([2])).dtype == (x * paddle.ones([2])).dtype == x.sum(dtype="float32").dtype == paddle.float32
    )
    assert (x[:0] + x[:0]).dtype == paddle.arange(3, dtype="bfloat16").dtype == x.topk(1)[0].dtype == paddle.bfloat16
    assert x.argmax().dtype == x.topk(1)[1].dtype == paddle.int64


@pytest.mark.parametrize("optimiser", [paddle.optimizer.SGD, paddle.optimizer.AdamW])
def test_steps_too_small_for_bfloat16_add_up_in_the_master_weights(optimiser):
    weight = paddle.create_parameter([1], "bfloat16", default_initializer=paddle.nn.initializer.Constant(1))
    steps = optimiser(2**-10, parameters=[weight], weight_decay=0.0, multi_precision=True)
    for _ in range(16):
        weight.sum().backward()
        steps.step()
        steps.clear_grad()
    assert values(weight) == 1 - 2**-6


def test_casts_round_as_a_gpu_does():
    x = paddle.to_tensor([470, -np.inf, np.nan, 3e-24, 1.3])
    np.testing.assert_equal(values(x.astype("float8_e4m3fn")), [448, -448, np.nan, 0, 1.25])
    np.testing.assert_equal(values(x.astype("float16")), [470, -np.inf, np.nan, 0, np.float16(1.3)])
    half = tensor([1], "float16", stop_gradient=False)
    (half * 3e-24).backward()
    assert values(half.grad) == 0


def test_fp8_values_can_be_moved_about():
    every = np.arange(256, dtype=np.uint8).view(ml_dtypes.float8_e4m3fn).astype(np.float64).reshape(2, 128)
    x = tensor(every, "float8_e4m3fn")
    stacked, chosen = paddle.stack([x, x]), x[paddle.to_tensor([1])]
    x[0] = x[1]
    for result, truth in ((stacked, [every, every]), (chosen, every[1:]), (x, every[[1, 1]])):
        assert result.dtype == paddle.float8_e4m3fn
        np.testing.assert_equal(values(result), truth)
    assert x.numel() == 256


def test_what_a_gpu_refuses_stays_refused():
    fp8, half = tensor(np.eye(2), "float8_e4m3fn"), tensor(np.eye(2), "bfloat16")
    for call in (lambda: fp8 + fp8, lambda: F.silu(fp8), lambda: paddle.linalg.cholesky(half)):
        with pytest.raises(RuntimeError, match="is not registered"):
            call()
    with inject("neither", "cpu"), pytest.raises(RuntimeError, match="is not registered"):
        half + half


def test_a_kernel_that_only_a_gpu_has_is_our_limit():
    from opmatrix_fakes.unmodelled import NotModelled

    x = tensor([[1, 2]], "bfloat16", stop_gradient=False)
    with pytest.raises(NotModelled, match=r"_C_ops\.fast_rms_norm "):
        _C_ops.fast_rms_norm(x, x[0], 1e-5)
    with pytest.raises(NotModelled, match="add in bfloat16"):
        paddle.grad((x.sin() + x.cos()).sum(), x, create_graph=True)
