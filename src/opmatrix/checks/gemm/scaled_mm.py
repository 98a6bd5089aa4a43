"""PyTorch's block-wise `scaled_mm` (cuBLASLt, Hopper only) under deep_gemm's names, so that the checks run on it:

    opmatrix check deep_gemm --framework torch --impl opmatrix.checks.gemm.scaled_mm

It is here to measure a real tensor core against the bounds. Operands are padded to whole blocks and groups are
looped over, so a pass says nothing about how cuBLASLt treats tails.
"""

from __future__ import annotations

from typing import Any

import torch

__all__ = ["fp8_gemm_nt", "m_grouped_fp8_gemm_nt_contiguous", "m_grouped_fp8_gemm_nt_masked"]

Pair = tuple[Any, Any]

_BLOCK = 128
# PyTorch wants the block scales of B padded to four blocks of K.
_K_STEP = 4 * _BLOCK


def fp8_gemm_nt(a: Pair, b: Pair, d: Any, c: Any = None, recipe: tuple[int, int, int] = (1, 128, 128)) -> None:
    product = _product(a, b, recipe[1], d.dtype)
    d.copy_(product if c is None else c + product)


def m_grouped_fp8_gemm_nt_contiguous(a: Pair, b: Pair, d: Any, m_indices: Any) -> None:
    # Even with no rows, or a host without the kernel would have a pass.
    _kernel(d.device)
    for group in range(len(b[0])):
        if found := (m_indices == group).nonzero().flatten().tolist():
            rows = slice(found[0], found[-1] + 1)
            fp8_gemm_nt((a[0][rows], a[1][rows]), (b[0][group], b[1][group]), d[rows])


def m_grouped_fp8_gemm_nt_masked(a: Pair, b: Pair, d: Any, masked_m: Any, expected_m: int) -> None:
    for group, count in enumerate(masked_m.tolist()):
        fp8_gemm_nt((a[0][group, :count], a[1][group, :count]), (b[0][group], b[1][group]), d[group, :count])


def _product(a: Pair, b: Pair, rows_per_b_scale: int, dtype: Any) -> Any:
    scaled_mm, recipes = _kernel(a[0].device)
    m, n = len(a[0]), len(b[0])
    if m == 0:
        return a[0].new_empty((0, n), dtype=dtype)
    (left, left_scales), (right, right_scales) = _padded(a, 1), _padded(b, rows_per_b_scale)
    if rows_per_b_scale == 1:
        right_scales, right_recipe = _column_major(right_scales), recipes.BlockWise1x128
    else:
        right_scales, right_recipe = right_scales.t(), recipes.BlockWise128x128
    scaling = _column_major(left_scales), recipes.BlockWise1x128, right_scales, right_recipe
    return scaled_mm(left, right.t(), *scaling, output_dtype=dtype)[:m, :n]


def _kernel(device: Any) -> tuple[Any, Any]:
    functional = torch.nn.functional
    if not hasattr(functional, "scaled_mm"):
        raise NotImplementedError(f"PyTorch {torch.__version__} has no torch.nn.functional.scaled_mm")
    if device.type != "cuda" or torch.cuda.get_device_capability(device)[0] != 9:
        raise NotImplementedError("block-wise scaled_mm needs a Hopper GPU")
    return functional.scaled_mm, functional.ScalingType


def _padded(operand: Pair, rows_per_scale: int) -> Pair:
    codes, scales = operand
    rows, k = codes.shape
    shape = rows + -rows % _BLOCK, k + -k % _K_STEP
    # FP8 has few operators of its own, so the codes are moved as bytes.
    padded_codes = codes.new_zeros(shape, dtype=torch.uint8)
    padded_codes[:rows, :k] = codes.view(torch.uint8)
    padded_scales = scales.new_ones((shape[0] // rows_per_scale, shape[1] // _BLOCK))
    padded_scales[: scales.shape[0], : scales.shape[1]] = scales
    return padded_codes.view(codes.dtype), padded_scales


def _column_major(scales: Any) -> Any:
    return scales.t().contiguous().t()
