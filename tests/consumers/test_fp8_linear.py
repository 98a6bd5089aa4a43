"""PaddleFormers' FP8 layers, unchanged. They quantise with powers of two, so the reference starts from the same
codes, and each product is held to the GEMM's own bound."""

from types import SimpleNamespace

import ml_dtypes
import numpy as np
import pytest

from opmatrix.checks.bridge import PaddleBridge
from opmatrix.checks.compare import within
from opmatrix.reference import gemm
from opmatrix.reference.quantise import PER_BLOCK, PER_TOKEN, quantise
from opmatrix.testing import provider_of

BF16 = ml_dtypes.bfloat16


def draw(seed, *shape, size=1.0):
    return (size * np.random.default_rng(seed).standard_normal(shape)).astype(BF16)


def rows(array):
    return array.reshape(-1, array.shape[-1])


def reference(a, b, block, output="bfloat16"):
    """a @ b.T, from a's rows and b's blocks in FP8."""
    import paddle

    accumulator = "hopper" if paddle.cuda.get_device_capability()[0] == 9 else "float32"
    operands = quantise(a, PER_TOKEN, power_of_two=True), quantise(b, block, power_of_two=True)
    return gemm.dense(*operands, accumulator=accumulator, output=output)[:2]


def assert_linear(x, weight, y, dy, dx, dweight):
    x, y, dy, dx = map(rows, (x, y, dy, dx))
    within("the output", y, *reference(x, weight.T, PER_BLOCK))
    within("the input's gradient", dx, *reference(dy, weight, PER_BLOCK))
    within("the weight's gradient", dweight, *reference(x.T, dy.T, PER_TOKEN, dweight.dtype.name))


def load(bridge, parameter, seed):
    values = draw(seed, *parameter.shape, size=0.05)
    parameter.set_value(bridge.tensor(values))
    return values


def run_linear(provider, tokens, main_grad):
    from paddleformers.transformers import fp8_utils

    assert provider_of(fp8_utils.deep_gemm) == provider
    bridge, layer = PaddleBridge(), fp8_utils.FP8Linear(256, 384)
    weight, x, dy = load(bridge, layer.weight, 0), draw(1, 2, tokens // 2, 256), draw(2, 2, tokens // 2, 384)
    if main_grad:
        layer.weight.main_grad = None
    leaf = bridge.tensor(x, grad=True)
    y = layer(leaf)
    y.backward(bridge.tensor(dy))
    dweight = layer.weight.main_grad if main_grad else layer.weight.grad
    assert_linear(x, weight, bridge.array(y), dy, bridge.array(leaf.grad), bridge.array(dweight))


# It pads 200 tokens to 512 for the weight's gradient, and quantises 512 both ways in one call.
@pytest.mark.opmatrix(cells="new+flash_mask", hosts=["sm90", "sm100"])
@pytest.mark.parametrize(("tokens", "main_grad"), [(200, False), (512, True)])
def test_fp8_linear_on_paddlefleets_deep_gemm(tokens, main_grad):
    run_linear("new", tokens, main_grad)


@pytest.mark.opmatrix(cells="new+flash_mask", hosts="sm90", faults="missing-library")
def test_fp8_linear_falls_back_on_paddles_deep_gemm():
    run_linear("paddle", 200, main_grad=True)


@pytest.mark.opmatrix(cells="new+flash_mask", hosts="sm90")
def test_ernies_fused_mlp_on_paddles_deep_gemm(monkeypatch):
    """An error within the bound can move an FP8 code of the next layer, so each is judged on what it was given."""
    import paddle
    from paddleformers.cli.train.ernie_pretrain.models import fp8_linear

    bridge, swiglu_grad, seen = PaddleBridge(), paddle._C_ops.swiglu_grad, SimpleNamespace()

    def watched(o1, absent, do2):
        do1, nothing = swiglu_grad(o1, absent, do2)
        seen.o1, seen.o2, seen.do2, seen.do1 = map(bridge.array, (o1, fp8_linear.swiglu(o1), do2, do1))
        return do1, nothing

    monkeypatch.setattr(paddle._C_ops, "swiglu_grad", watched)
    assert provider_of(fp8_linear.deep_gemm) == "paddle"
    layer = fp8_linear.Fp8FusedMlp(SimpleNamespace(hidden_size=256, intermediate_size=128))
    w1, w2, x, dy = load(bridge, layer.w1, 0), load(bridge, layer.w2, 1), draw(2, 2, 256, 256), draw(3, 2, 256, 256)
    leaf = bridge.tensor(x, grad=True)
    y = layer(leaf)
    y.backward(bridge.tensor(dy))

    assert_linear(x, w1, seen.o1, seen.do1, bridge.array(leaf.grad), bridge.array(layer.w1.grad))
    assert_linear(seen.o2, w2, bridge.array(y), dy, seen.do2, bridge.array(layer.w2.grad))
    (gate, up), do2 = np.hsplit(seen.o1.astype(np.float64), 2), seen.do2.astype(np.float64)
    sigmoid = 1 / (1 + np.exp(-gate))
    o2, do1 = gate * sigmoid * up, np.hstack([do2 * up * sigmoid * (1 + gate * (1 - sigmoid)), do2 * gate * sigmoid])
    # One rounding to bfloat16, after a few in float32 on terms of about 1.
    within("swiglu", seen.o2, o2, 2.0**-8 * np.abs(o2) + 2.0**-20)
    within("swiglu's gradient", seen.do1, do1, 2.0**-8 * np.abs(do1) + 2.0**-20)
