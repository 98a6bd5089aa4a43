"""Between Paddle and NumPy. What is huge is shared and not copied, so that 2^31 elements fit an ordinary host."""

from typing import Any

import ml_dtypes
import numpy as np
import paddle

from .. import tensors
from .problem import Array

HUGE = 2**28


def to_numpy(tensor: Any) -> Array:
    if tensor.size < HUGE or tensor.dtype != paddle.bfloat16 or not tensor.is_contiguous():
        return tensors.to_numpy(tensor)
    shared: Array = np.from_dlpack(tensor.detach().view(paddle.int16)).view(ml_dtypes.bfloat16)
    return shared


def to_tensor(array: Array) -> Any:
    if array.size < HUGE or array.dtype != ml_dtypes.bfloat16:
        return tensors.to_tensor(array)
    return paddle.from_dlpack(array.view(np.int16)).view(paddle.bfloat16)
