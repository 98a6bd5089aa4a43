"""Paddle's block-wise casts to FP8 and back, and the SwiGLU kernels that stand beside them."""

from collections.abc import Sequence
from itertools import accumulate
from typing import Any

import ml_dtypes
import numpy as np

from ..gemm.scales import unpack
from ..tensors import Array, padded, poisoned, to_tensor
from . import BLOCK, count_blocks, enforce, read

_FP8_MAX = np.float32(448)
_LARGEST_FACTOR = np.float32(float.fromhex("0x1.FEp127"))
_EXPONENT = np.uint32(0x7F800000)


def fp8_quant_blockwise(
    x: Any,
    epsilon: float,
    using_1x128_vec_quant: bool,
    input_transpose: bool,
    output_scale_transpose: bool,
    return_transpose_only: bool,
    using_e5m2: bool,
    using_pow2_scale: bool,
    using_ue8m0_scale: bool,
) -> tuple[Any, ...]:
    values = read("x", x, 2, "bfloat16", "float16")
    rows, columns = values.shape
    enforce(not using_e5m2, "e5m2 is not supported")
    enforce(columns % 4 == 0, f"the last dimension of x must be divisible by 4, not {columns}")
    if rows % BLOCK or columns % BLOCK:
        plain = using_1x128_vec_quant and not input_transpose and not return_transpose_only
        enforce(plain, f"a shape of [{rows}, {columns}] is not aligned to 128, so it takes only 1x128, untransposed")
    height = 1 if using_1x128_vec_quant else BLOCK

    def cast(matrix: Array) -> tuple[Any, Any]:
        codes, scales = _quantise(matrix, height, using_pow2_scale or using_ue8m0_scale, epsilon)
        if using_ue8m0_scale:
            scales = _pack(scales.repeat(height, axis=0))
        if using_1x128_vec_quant:
            scales = padded(scales, 4 * count_blocks(len(scales), 4))
        return to_tensor(codes), to_tensor(scales.T if output_scale_transpose else scales)

    straight = cast(values) if not return_transpose_only else map(to_tensor, _nothing())
    return *straight, *(cast(values.T) if input_transpose else map(to_tensor, _nothing()))


def fused_stack_quant(x: Sequence[Any]) -> tuple[Any, Any]:
    return _quantise_stacked(_same_matrices(x))


def fused_stack_transpose_quant(x: Sequence[Any]) -> tuple[Any, Any]:
    return _quantise_stacked([matrix.T for matrix in _same_matrices(x)])


def fused_transpose_split_quant(
    x: Any, input_scales: Any, tokens_per_expert: Sequence[int], pow_2_scales: bool = False
) -> tuple[list[Any], list[Any]]:
    values = read("x", x, 2, "bfloat16", "float8_e4m3fn")
    if values.dtype == ml_dtypes.float8_e4m3fn:
        scales = read("input_scales", input_scales, None, "float32").ravel()
        # Through a pointer, so the padding rows that fp8_quant_blockwise adds do no harm.
        needed = len(values) * count_blocks(values.shape[1])
        values = _dequantise(values, padded(scales[:needed], needed))
    return _quantise_experts(values, tokens_per_expert, pow_2_scales)


def fused_transpose_wlch_split_quant(
    x: Any, tokens_per_expert: Sequence[int], pow_2_scales: bool = False
) -> tuple[list[Any], list[Any]]:
    values = read("x", x, 4, "bfloat16").swapaxes(0, 1)
    return _quantise_experts(_rows(values), tokens_per_expert, pow_2_scales)


def fused_act_dequant(x: Any, x_scale: Any) -> Any:
    codes, scales = read("x", x, 2, "float8_e4m3fn"), read("x_scale", x_scale, None, "float32", "int32")
    enforce(codes.size, "x must not be empty")
    packed = scales.dtype == np.int32
    rows, columns = len(codes), count_blocks(codes.shape[1], 4 * BLOCK if packed else BLOCK)
    enforce(scales.shape in ((rows, columns), (rows * columns,)), f"x_scale must have shape [{rows}, {columns}]")
    return to_tensor(_dequantise(codes, unpack(scales) if packed else scales))


def fused_weighted_swiglu_act_quant(x: Any, prob: Any, using_pow2_scaling: bool) -> tuple[Any, Any]:
    gate, up, sigmoid = _swiglu_parts(read("x", x, None, "bfloat16"))
    weights = np.ones(len(gate), np.float32) if prob is None else read("prob", prob, None, "float32")
    enforce(weights.shape[:1] == gate.shape[:1], f"prob must have {len(gate)} rows")
    with np.errstate(all="ignore"):
        activations = gate * sigmoid * up * weights.ravel()[: len(gate), None]
    codes, scales = _quantise(activations, 1, using_pow2_scaling)
    return to_tensor(codes), to_tensor(scales)


def fused_swiglu_weighted_bwd(o1: Any, do2_s: Any, unzipped_probs: Any) -> tuple[Any, Any, Any]:
    gate, up, sigmoid = _swiglu_parts(read("o1", o1, None, "bfloat16"))
    gradient = _rows(read("do2_s", do2_s, o1.ndim, "bfloat16")).astype(np.float32)
    weights = _rows(read("unzipped_probs", unzipped_probs, o1.ndim, "float32"))
    enforce(gradient.shape == gate.shape, "do2_s must have the rows of o1 and half its columns")
    enforce(weights.shape == (len(gate), 1), "unzipped_probs must have one number for each row of o1")
    with np.errstate(all="ignore"):
        silu, weighted = gate * sigmoid, gradient * weights
        do1 = np.hstack([weighted * up * sigmoid * (1 + gate - silu), weighted * silu])
        return (
            to_tensor(do1.astype(ml_dtypes.bfloat16).reshape(o1.shape)),
            to_tensor((gradient * (silu * up)).sum(axis=1).reshape(unzipped_probs.shape)),
            to_tensor((silu * up * weights).astype(ml_dtypes.bfloat16).reshape(do2_s.shape)),
        )


def _quantise(matrix: Array, height: int, power_of_two: bool, epsilon: float = 0.0) -> tuple[Array, Array]:
    """Unlike deep_gemm's casts, these round the factor and not the scale, and give a block of zeros the scale 1."""
    rows, columns = matrix.shape
    whole = np.pad(matrix.astype(np.float32), [(0, 0), (0, -columns % BLOCK)])
    blocks = whole.reshape(rows // height, height, count_blocks(columns), BLOCK)
    with np.errstate(all="ignore"):
        peaks = np.fmax.reduce(np.abs(blocks), axis=(1, 3), initial=max(epsilon, 0.0))
        factors = np.where(peaks == 0, np.float32(1), _FP8_MAX / peaks)
        factors[np.isinf(factors)] = _LARGEST_FACTOR
        if power_of_two:
            factors = (factors.view(np.uint32) & _EXPONENT).view(np.float32)
        codes = np.clip(blocks * factors[:, None, :, None], -_FP8_MAX, _FP8_MAX).astype(ml_dtypes.float8_e4m3fn)
        return codes.reshape(whole.shape)[:, :columns], 1 / factors


def _dequantise(codes: Array, scales: Array) -> Array:
    with np.errstate(all="ignore"):
        factors = scales.reshape(len(codes), -1).repeat(BLOCK, axis=1)[:, : codes.shape[1]]
        values: Array = (codes.astype(np.float32) * factors).astype(ml_dtypes.bfloat16)
    return values


def _pack(scales: Array) -> Array:
    rows, columns = scales.shape
    exponents = poisoned((rows, 4 * count_blocks(columns, 4)), np.uint8)
    exponents[:, :columns] = np.ascontiguousarray(scales).view(np.uint32) >> 23
    return exponents.view(np.int32)


def _nothing() -> tuple[Array, Array]:
    return np.empty(0, ml_dtypes.float8_e4m3fn), np.empty(0, np.float32)


def _same_matrices(tensors: Sequence[Any]) -> list[Array]:
    matrices = [read("each of x", tensor, 2, "bfloat16") for tensor in tensors]
    enforce(len({matrix.shape for matrix in matrices}) == 1, "x must hold one or more matrices of one shape")
    enforce(not any(size % BLOCK for size in matrices[0].shape), "both dimensions must be multiples of 128")
    return matrices


def _quantise_stacked(matrices: list[Array]) -> tuple[Any, Any]:
    codes, scales = _quantise(np.concatenate(matrices), BLOCK, power_of_two=False)
    return to_tensor(codes), to_tensor(scales)


def _quantise_experts(tokens: Array, counts: Sequence[int], power_of_two: bool) -> tuple[list[Any], list[Any]]:
    """For each expert, codes [hidden, tokens] and scales [tokens / 128, hidden]."""
    enforce(len(counts), "tokens_per_expert must not be empty")
    enforce(all(count >= 0 and count % BLOCK == 0 for count in counts), "tokens_per_expert must be divisible by 128")
    enforce(sum(counts) == len(tokens), f"tokens_per_expert must sum to {len(tokens)}, not {sum(counts)}")
    parts = [_quantise(part.T, 1, power_of_two) for part in np.split(tokens, list(accumulate(counts))[:-1])]
    return [to_tensor(codes) for codes, _ in parts], [to_tensor(scales.T) for _, scales in parts]


def _swiglu_parts(values: Array) -> tuple[Array, Array, Array]:
    """The two halves of each row in float32, and the sigmoid of the first."""
    enforce(values.ndim and values.shape[-1] % 2 == 0, "the last dimension must be even")
    gate, up = np.hsplit(_rows(values).astype(np.float32), 2)
    with np.errstate(over="ignore"):
        return gate, up, 1 / (1 + np.exp(-gate))


def _rows(values: Array) -> Array:
    return values.reshape(int(np.prod(values.shape[:-1])), values.shape[-1])
