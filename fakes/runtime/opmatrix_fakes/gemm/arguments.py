"""What the native module asks of its arguments, and how it refuses: RuntimeError, or TypeError from the binding."""

from typing import Any

import paddle

from ..unmodelled import NotModelled

HOPPER, BLACKWELL = 9, 10
Pair = tuple[Any, Any]


def architecture() -> int:
    return int(paddle.cuda.get_device_capability()[0])


def require(condition: object, rule: str) -> None:
    if not condition:
        raise RuntimeError(f"Assertion error (fake deep_gemm): {rule}")


def require_tensors(*values: Any, optional: tuple[Any, ...] = ()) -> None:
    for value in (*values, *(value for value in optional if value is not None)):
        if not isinstance(value, paddle.Tensor):
            raise TypeError(f"incompatible function arguments: expected a tensor, got {type(value).__name__}")


def require_pairs(*operands: Any) -> None:
    for operand in operands:
        if not isinstance(operand, tuple | list) or len(operand) != 2:
            raise TypeError("incompatible function arguments: an operand is a pair (FP8 tensor, scales)")
        require_tensors(*operand)


def shape(tensor: Any, rank: int) -> tuple[int, ...]:
    require(tensor.ndim == rank, f"a tensor of shape {list(tensor.shape)} must have {rank} dimensions")
    return tuple(tensor.shape)


def is_row_major(tensor: Any) -> bool:
    require(tensor.ndim in (2, 3), "a matrix must have 2 dimensions, or 3 with groups")
    if 0 in tensor.shape:  # Paddle gives an empty tensor meaningless strides.
        return True
    *outer, row_stride, column_stride = tensor.strides
    require(not outer or outer[0] == tensor.shape[1] * tensor.shape[2], "groups must follow each other in memory")
    require(1 in (row_stride, column_stride), "one of the last two strides must be 1")
    return bool(column_stride == 1)


def require_operand(tensor: Any, *, k_major: bool) -> None:
    require(is_row_major(tensor) or not k_major, "this operand must be K-major")
    if tensor.dtype == paddle.int8 and architecture() == BLACKWELL:
        raise NotModelled("deep_gemm's FP4 product")
    require(tensor.dtype == paddle.float8_e4m3fn, "operands must be float8_e4m3fn")


def require_output(tensor: Any, *dtypes: Any) -> None:
    require(is_row_major(tensor), "c and d must have a last stride of 1")
    require(tensor.dtype in dtypes, f"c and d must be {' or '.join(map(str, dtypes))} here")


def require_indices(tensor: Any, count: int) -> None:
    require(tensor.dtype == paddle.int32, "group indices and sizes must be int32")
    require(tensor.is_contiguous(), "group indices and sizes must be contiguous")
    require(shape(tensor, 1) == (count,), f"there must be {count} group indices or sizes")


def require_launchable(*tensors: Any) -> None:
    """The driver refuses to describe a matrix to the copy engine unless its rows start on 16 bytes."""
    for tensor in tensors:
        pitch = max(tensor.strides[-2:]) * tensor.element_size()
        if pitch % 16 or tensor.data_ptr() % 16:
            raise RuntimeError(
                "CUDA driver error (fake deep_gemm): 1 (CUDA_ERROR_INVALID_VALUE, invalid argument): "
                f"the rows of a {list(tensor.shape)} tensor must start on multiples of 16 bytes"
            )
