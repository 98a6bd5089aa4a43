"""Accumulation, rounding and writing in place."""

from collections.abc import Callable
from functools import partial
from typing import Any

import ml_dtypes
import numpy as np
import paddle

from ..tensors import Array, to_numpy, to_tensor
from .arguments import HOPPER, architecture, require, require_output
from .arithmetic import Matrix, is_emulated, multiply


def multiplier(m: int, n: int, k: int) -> Callable[[Matrix, Matrix], Array]:
    """For a call of this size, on this GPU. Of groups, `m` or `k` is the sum."""
    return partial(multiply, hopper=architecture() == HOPPER, emulated=is_emulated(m * n * k, max(m, n, k)))


def starting_values(d: Any, c: Any) -> Array:
    if c is None:
        return np.zeros(d.shape, np.float32)
    require_output(c, paddle.float32)
    require_output(d, paddle.float32)
    require(c.shape == d.shape, "c must have the shape of d")
    require(c.data_ptr() != d.data_ptr() or c.strides == d.strides, "a c that is d must have the strides of d")
    return to_numpy(c)


def poisoned(d: Any) -> Array:
    """What the device leaves undefined reads as NaN, so that code which relies on it fails."""
    return np.full(d.shape, np.nan, ml_dtypes.bfloat16)


def store(d: Any, values: Array) -> None:
    rounded = values.astype(ml_dtypes.bfloat16 if d.dtype == paddle.bfloat16 else np.float32, copy=False)
    # The real kernel writes through a pointer, which autograd does not see.
    d.detach().copy_(to_tensor(rounded))
