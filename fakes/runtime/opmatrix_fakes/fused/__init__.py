"""CPU kernels for the FP8 and MoE functions of paddle._C_ops, under the same names and with the same arguments."""

from typing import Any

import paddle

from ..tensors import Array, to_numpy

BLOCK = 128


def enforce(condition: object, rule: str) -> None:
    if not condition:
        raise ValueError(f"(InvalidArgument) {rule} (opmatrix's fake kernel)")


def read(name: str, tensor: Any, rank: int | None, *dtypes: str) -> Array:
    """The argument's values, once its rank and its type are as the kernel needs."""
    enforce(isinstance(tensor, paddle.Tensor), f"{name} must be a tensor, not {type(tensor).__name__}")
    enforce(rank in (None, tensor.ndim), f"{name} must have {rank} dimensions, not shape {list(tensor.shape)}")
    allowed = [getattr(paddle, dtype) for dtype in dtypes]
    enforce(tensor.dtype in allowed, f"{name} must be {' or '.join(dtypes)}, not {tensor.dtype}")
    return to_numpy(tensor)


def count_blocks(length: int, size: int = BLOCK) -> int:
    return -(-length // size)
