"""The dense FP8 GEMM: D = C + A @ B.T."""

from typing import Any

import numpy as np
import paddle

from ..tensors import to_numpy
from . import defects
from .arguments import (
    BLACKWELL,
    HOPPER,
    Pair,
    architecture,
    require,
    require_launchable,
    require_operand,
    require_output,
    require_pairs,
    require_tensors,
    shape,
)
from .outputs import multiplier, starting_values, store
from .scales import Block, choose_blocks, read


def fp8_gemm_nt(
    a: Pair,
    b: Pair,
    d: Any,
    c: Any = None,
    recipe: tuple[int, int, int] | None = None,
    recipe_a: Block | None = None,
    recipe_b: Block | None = None,
    compiled_dims: str = "nk",
    disable_ue8m0_cast: bool = False,
    bias: Any = None,
) -> None:
    require_pairs(a, b)
    require_tensors(d, optional=(c, bias))
    require_operand(a[0], k_major=architecture() == HOPPER)
    require_operand(b[0], k_major=architecture() == HOPPER)
    require_output(d, paddle.bfloat16, paddle.float32)
    (m, k), (n, b_columns) = shape(a[0], 2), shape(b[0], 2)
    require(k == b_columns and shape(d, 2) == (m, n), "shapes must be a [M, K], b [N, K] and d [M, N]")
    require(bias is None or architecture() == BLACKWELL, "only SM100 takes a bias")
    if m == 0 or n == 0:
        return

    total = starting_values(d, c)
    if bias is not None:
        require(shape(bias, 1) == (n,) and bias.strides[0] == 1, "bias must be contiguous, of shape [N]")
        require(bias.dtype == d.dtype, "bias must have the dtype of d")
        total = total + to_numpy(bias).astype(np.float32)
    if k > 0:
        block_a, block_b = choose_blocks(a, b, recipe, recipe_a, recipe_b)
        if architecture() == HOPPER and block_b[0] == 1:
            a, b = _without_row_stride(a), _without_row_stride(b)
        left, right = read(a, block_a, disable_ue8m0_cast), read(b, block_b, disable_ue8m0_cast)
        if architecture() == HOPPER:
            _require_hopper_kernel(block_a, block_b, d, c)
        require_launchable(a[0], b[0], d)
        total = total + multiplier(m, n, k)(left, right)
    store(d, total)


def fp8_gemm_nn(a: Pair, b: Pair, *arguments: Any, **keywords: Any) -> None:
    fp8_gemm_nt(a, transposed(b), *arguments, **keywords)


def fp8_gemm_tn(a: Pair, b: Pair, *arguments: Any, **keywords: Any) -> None:
    fp8_gemm_nt(transposed(a), transposed(b), *arguments, **keywords)


def fp8_gemm_tt(a: Pair, b: Pair, *arguments: Any, **keywords: Any) -> None:
    fp8_gemm_nt(transposed(a), b, *arguments, **keywords)


def transposed(operand: Pair) -> Pair:
    require_pairs(operand)
    require(min(operand[0].ndim, operand[1].ndim) >= 2, "an operand and its scales must be matrices")
    return operand[0].mT, operand[1].mT


def _without_row_stride(operand: Pair) -> Pair:
    """Hopper's kernel for weight gradients takes rows to be K apart, so a view with gaps gives wrong sums."""
    codes, scales = operand
    return codes.as_strided(codes.shape, [codes.shape[1], 1], codes.offset), scales


def _require_hopper_kernel(block_a: Block, block_b: Block, d: Any, c: Any) -> None:
    """Hopper has one kernel for the forward pass and one for weight gradients."""
    require(block_a[0] == 1, "A needs scales for each row")
    if block_b[0] == 1:
        require(c is not None, "on SM90 the recipe (1, 1, 128) needs c, and a float32 d")
        defects.compile_weight_gradient(len(d))
    else:
        require(c is None and d.dtype == paddle.bfloat16, "on SM90 the recipe (1, 128, 128) needs a bfloat16 d, no c")
