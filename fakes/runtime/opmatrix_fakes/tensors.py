"""Move bits between Paddle tensors and NumPy. CPU Paddle's own casts are wrong for FP8 and tiny float16 values."""

from typing import Any

import ml_dtypes
import numpy as np
import paddle
from numpy.typing import NDArray

Array = NDArray[Any]

# Paddle hands these types over as integers of the same width.
_DISGUISED: list[tuple[Any, Any, Any]] = [
    (paddle.bfloat16, ml_dtypes.bfloat16, np.int16),
    (paddle.float8_e4m3fn, ml_dtypes.float8_e4m3fn, np.int8),
]


def to_numpy(tensor: Any) -> Array:
    array: Array = tensor.numpy()
    for paddle_type, numpy_type, _ in _DISGUISED:
        if tensor.dtype == paddle_type:
            array = array.view(numpy_type)
    return array


def to_tensor(array: Array) -> Any:
    array = np.ascontiguousarray(array)
    for paddle_type, numpy_type, carrier in _DISGUISED:
        if array.dtype == numpy_type:
            return paddle.to_tensor(array.view(carrier)).view(paddle_type)
    return paddle.to_tensor(array)


def poisoned(shape: tuple[int, ...], dtype: Any) -> Array:
    """Memory that a real kernel leaves unwritten. All bits are set.

    That is NaN in every float type and as a UE8M0 scale, and -1 as an integer.
    """
    array = np.empty(shape, dtype)
    array.view(np.uint8).fill(0xFF)
    return array


def padded(rows: Array, length: int) -> Array:
    return np.concatenate([rows, poisoned((length - len(rows), *rows.shape[1:]), rows.dtype)])
