"""Paddle's RMS norms, which only a GPU build has. Made of Paddle's float32 operations, which supply the gradient."""

import math
from collections.abc import Sequence
from typing import Any

import paddle

__opmatrix_fake__ = True


def rms_norm(x: Any, scale: Any, normalized_shape: Sequence[int], epsilon: float) -> tuple[Any, Any]:
    shape = list(normalized_shape)
    if list(x.shape[-len(shape) :]) != shape or (scale is not None and list(scale.shape) != shape):
        raise ValueError(f"(InvalidArgument) The scale, and the last axes of x, must have the shape {shape}.")
    y, inverse = _normalised(x, scale, math.prod(shape), epsilon)
    return y.astype(x.dtype), inverse


def fused_rms_norm_ext(x: Any, scale: Any, epsilon: float) -> tuple[Any, Any]:
    """The result has the scale's type, not that of x."""
    _check(x, scale)
    y, inverse = _normalised(x, scale, x.shape[-1], epsilon)
    return y.astype(scale.dtype), inverse


def fused_rms_norm_ext_grad(x: Any, scale: Any, invvar: Any, y_grad: Any, epsilon: float) -> tuple[Any, Any]:
    _check(x, scale)
    with paddle.no_grad():
        columns, inverse = x.shape[-1], invvar.reshape([-1, 1])
        unit, upstream = _rows(x, columns) * inverse, _rows(y_grad, columns)
        scaled = upstream * _rows(scale, columns)
        x_grad = (scaled - unit * (scaled * unit).mean(-1, keepdim=True)) * inverse
        return x_grad.reshape(x.shape).astype(x.dtype), (upstream * unit).sum(0).astype(scale.dtype)


def _check(x: Any, scale: Any) -> None:
    if scale.dtype not in (paddle.bfloat16, paddle.float32) or list(scale.shape) != [x.shape[-1]]:
        raise ValueError("(InvalidArgument) The scale must be float32 or bfloat16, and as long as a row of x.")


def _normalised(x: Any, scale: Any, columns: int, epsilon: float) -> tuple[Any, Any]:
    rows = _rows(x, columns)
    inverse = (rows.square().mean(-1, keepdim=True) + epsilon).rsqrt()
    y = rows * inverse if scale is None else rows * inverse * _rows(scale, columns)
    return y.reshape(x.shape), inverse.detach().flatten()


def _rows(tensor: Any, columns: int) -> Any:
    wide = tensor if tensor.dtype == paddle.float64 else tensor.astype("float32")
    return wide.reshape([-1, columns])
