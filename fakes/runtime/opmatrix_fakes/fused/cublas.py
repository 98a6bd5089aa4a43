"""Paddle's block-wise FP8 GEMM, which hands pointers to cuBLASLt."""

from typing import Any

import numpy as np
import paddle

from ..gemm.arguments import HOPPER, architecture
from ..gemm.arithmetic import Matrix, is_emulated, multiply
from ..gemm.outputs import store
from ..tensors import padded
from ..unmodelled import NotModelled
from . import BLOCK, count_blocks, enforce, read

_NOT_SUPPORTED = 15


def fp8_gemm_blockwise_(
    a: Any,
    a_scale: Any,
    b: Any,
    b_scale: Any,
    out: Any,
    bias: Any,
    pre_gelu: Any,
    workspace: Any,
    transa: bool,
    transb: bool,
    grad: bool,
    accumulate: bool,
    use_split_accumulator: bool,
    math_sm_count: int,
    is_a_1d_scaled: bool,
    is_b_1d_scaled: bool,
) -> tuple[Any, Any, Any]:
    """B @ A.T, since cuBLAS is column-major. As in Paddle's source, bias and use_split_accumulator change nothing."""
    enforce(transa and not transb, "only transa=True with transb=False is supported")
    enforce(is_a_1d_scaled or is_b_1d_scaled, "2Dx2D scaling is not supported")
    left, right = _operand("B", b, b_scale, is_b_1d_scaled), _operand("A", a, a_scale, is_a_1d_scaled)
    start = read("the output", out, 2, "bfloat16", "float32")
    (m, k), n = b.shape, a.shape[0]
    enforce(a.shape[1] == k, f"the inner dimensions must match, but are {a.shape[1]} and {k}")
    enforce(start.shape == (m, n), f"the output must have shape [{m}, {n}]")
    if architecture() < HOPPER or k % 16 or m % 4 or n * start.itemsize % 16:
        raise OSError(
            f"(External) cuBLAS error: {_NOT_SUPPORTED} (opmatrix's fake kernel). It needs Hopper or later, "
            "M in steps of 4, and rows of 16 bytes or a multiple in each matrix."
        )
    # Blackwell's tensor cores take no float32 scales, and how cuBLAS applies them there is unknown.
    total = multiply(left, right, hopper=True, emulated=architecture() == HOPPER and is_emulated(m * n * k))
    store(out, total + start.astype(np.float32) if accumulate else total)
    return out, pre_gelu, workspace


def _operand(name: str, tensor: Any, scale_tensor: Any, per_row: bool) -> Matrix:
    """Nothing checks the scales' shape: they are read in cuBLAS's layout, and what lies beyond them is NaN."""
    if getattr(tensor, "dtype", None) == paddle.float8_e5m2:
        raise NotModelled("fp8_gemm_blockwise with float8_e5m2")
    codes = read(name, tensor, 2, "float8_e4m3fn")
    memory = read(f"the scales of {name}", scale_tensor, None, "float32").ravel()
    rows, blocks = len(codes), count_blocks(codes.shape[1])
    shape = (blocks, rows) if per_row else (count_blocks(rows), 4 * count_blocks(blocks, 4))
    size = shape[0] * shape[1]
    scales = padded(memory[:size], size).reshape(shape)
    return Matrix(codes.astype(np.float32), scales.T if per_row else scales.repeat(BLOCK, axis=0)[:rows], BLOCK)
