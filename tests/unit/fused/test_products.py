"""Paddle's own FP8 products on a simulated host: fp8_gemm_blockwise, and paddle.incubate.fp8.deep_gemm."""

import importlib
import sys

import ml_dtypes
import numpy as np
import pytest

import opmatrix
from opmatrix.checks.compare import within
from opmatrix.cli import main
from opmatrix.reference import gemm
from opmatrix.reference.quantise import FP8, PER_BLOCK, PER_TOKEN, quantise
from opmatrix.testing import inject, provider_of

BUILTIN = "paddle.incubate.fp8.deep_gemm"


def operand(rows, k, block):
    rng = np.random.default_rng(rows)
    return quantise(rng.standard_normal((rows, k)) * np.exp2(np.arange(rows)[:, None] % 5 + np.arange(k) // 128), block)


def cublas(bridge, a, b, dtype="float32", **options):
    """Scales for rows go column by column; those for blocks go row by row, in rows padded to four."""
    arguments = []
    for name, (codes, scales) in (("a", a), ("b", b)):
        options[f"is_{name}_1d_scaled"] = per_row = len(scales) == len(codes)
        laid_out = scales.T if per_row else np.pad(scales, [(0, 0), (0, -scales.shape[1] % 4)])
        arguments += [bridge.tensor(codes), bridge.tensor(laid_out)]
    return bridge.module.incubate.nn.functional.fp8_gemm_blockwise(*arguments, dtype, **options)


@pytest.mark.parametrize("blocks", [(PER_TOKEN, PER_TOKEN), (PER_TOKEN, PER_BLOCK), (PER_BLOCK, PER_TOKEN)])
@pytest.mark.parametrize(("host", "accumulator"), [("sm90", "hopper"), ("sm100", "float32")])
def test_the_blockwise_product_is_within_the_bound(bridge, blocks, host, accumulator):
    a, b = operand(132, 272, blocks[0]), operand(136, 272, blocks[1])
    with inject("neither", host):
        found = bridge.array(cublas(bridge, a, b, "bfloat16"))
    assert found.dtype == ml_dtypes.bfloat16
    within("d", found, *gemm.dense(a, b, accumulator=accumulator)[:2])


@pytest.mark.parametrize("accumulate", [False, True])
def test_the_blockwise_product_writes_or_adds_in_place(bridge, accumulate):
    a, b, c = operand(8, 256, PER_TOKEN), operand(12, 256, PER_TOKEN), np.full((8, 12), 1000, np.float32)
    out = bridge.tensor(c)
    assert cublas(bridge, a, b, out=out, accumulate=accumulate) is out
    within("d", bridge.array(out), *gemm.dense(a, b, c if accumulate else None, output="float32")[:2])


def test_block_scales_without_their_padding_are_misread(bridge):
    (a, a_scales), b = operand(4, 256, PER_TOKEN), operand(256, 256, PER_BLOCK)
    tensors = map(bridge.tensor, (a, a_scales.T, *b))
    found = bridge.module.incubate.nn.functional.fp8_gemm_blockwise(*tensors, "float32", is_b_1d_scaled=False).numpy()
    assert np.isfinite(found[:, :128]).all() and np.isnan(found[:, 128:]).all()


@pytest.mark.parametrize(
    ("host", "a", "b", "error"),
    [
        ("sm90", (128, 128, PER_BLOCK), (128, 128, PER_BLOCK), "2Dx2D"),
        ("sm90", (4, 128, PER_TOKEN), (4, 256, PER_TOKEN), "inner dimensions"),
        ("sm90", (6, 128, PER_TOKEN), (4, 128, PER_TOKEN), "cuBLAS error"),
        ("sm90", (4, 136, PER_TOKEN), (4, 136, PER_TOKEN), "cuBLAS error"),
        ("sm80", (4, 128, PER_TOKEN), (4, 128, PER_TOKEN), "cuBLAS error"),
    ],
)
def test_the_blockwise_product_refuses(bridge, host, a, b, error):
    with inject("neither", host), pytest.raises(OSError if "cuBLAS" in error else ValueError, match=error):
        cublas(bridge, operand(*a), operand(*b))


def test_the_built_in_is_paddles_and_leaves_with_the_cell():
    with inject("neither", "sm90"):
        from paddle.incubate.fp8 import deep_gemm
        from paddle.incubate.fp8.deep_gemm.jit_kernels.utils import get_tma_aligned_size

        assert opmatrix.load("deep_gemm", "paddle") is deep_gemm
        members = (deep_gemm, deep_gemm.gemm_fp8_fp8_bf16_nt, deep_gemm.jit_kernels.utils, get_tma_aligned_size)
        assert {provider_of(member) for member in members} == {"paddle"}
        assert not hasattr(deep_gemm, "fp8_gemm_nt")
        deep_gemm.jit_kernels.utils._num_sms = 112
        assert deep_gemm.get_num_sms() == 112
    assert not [name for name in sys.modules if name.startswith("paddle.incubate.fp8")]
    assert not hasattr(sys.modules["paddle.incubate"], "fp8")
    with inject("neither", "sm90"):
        assert importlib.import_module(BUILTIN).get_num_sms() == 132


@pytest.mark.parametrize(("host", "fault"), [("cpu", None), ("sm90", "no-builtin-deep-gemm")])
def test_the_built_in_is_missing_with_its_parent(host, fault):
    with inject("new", "sm90"):
        importlib.import_module(BUILTIN)
        with inject("new", host, fault):
            assert opmatrix.resolve("deep_gemm", order=["paddle"]).attempts[0].status == "absent"
            with pytest.raises(ModuleNotFoundError, match=r"'paddle\.incubate\.fp8'"):
                importlib.import_module(BUILTIN)


def test_the_built_in_passes_the_checks_of_its_generation(capsys):
    cases = ["exact/one-tile", "exact/no-rows", "contiguous/no-rows", "names/*", "helpers/column-major"]
    argv = ["check", "deep_gemm", "--backend", "fake", "--provider", "paddle", *(f"--case={case}" for case in cases)]
    assert main([*argv, "--host", "sm90"]) == 0
    assert "7 passed, 0 failed" in capsys.readouterr().out
    assert main([*argv, "--host", "sm100"]) == 1
    assert "compute capability 9 only" in capsys.readouterr().out


def multiply_ones(bridge, n=64, k=128, scale_type=np.float32):
    a, b = (np.ones((4, k), FP8), np.ones((4, 1), scale_type)), (np.ones((n, k), FP8), np.ones((1, 1), scale_type))
    out = bridge.tensor(np.zeros((4, n), ml_dtypes.bfloat16))
    importlib.import_module(BUILTIN).gemm_fp8_fp8_bf16_nt(*([*map(bridge.tensor, x)] for x in (a, b)), out, num_sms=8)
    return bridge.array(out)


@pytest.mark.parametrize("mistake", [{"n": 32}, {"k": 64}, {"k": 256}, {"scale_type": np.int32}])
def test_the_built_in_refuses_with_assertions(bridge, mistake):
    assert (multiply_ones(bridge) == 128).all()
    with pytest.raises(AssertionError):
        multiply_ones(bridge, **mistake)


@pytest.mark.parametrize(("host", "fault", "words"), [("sm100", None, "Hopper"), ("sm90", "no-nvcc", "NVCC")])
def test_the_built_in_imports_where_it_cannot_compile(bridge, host, fault, words):
    with inject("neither", host, fault):
        assert provider_of(opmatrix.load("deep_gemm", "paddle")) == "paddle"
        with pytest.raises(RuntimeError, match=words):
            multiply_ones(bridge)
