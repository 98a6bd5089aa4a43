"""Count where one rank's tokens will go. It needs no other rank, and no low-precision type."""

from typing import Any

import numpy as np
import paddle
from numpy.typing import NDArray

from .config import RANKS_PER_NODE, Tensor, require, survive


def check_tensor(name: str, tensor: Tensor, shape: tuple[int | None, ...], *dtypes: str, strided: bool = False) -> None:
    """None in `shape` stands for any size; no `dtypes` for any type."""
    if not isinstance(tensor, paddle.Tensor):
        raise TypeError(f"{name} must be a tensor, not {type(tensor).__name__}")
    fits = tensor.ndim == len(shape) and all(want in (None, got) for want, got in zip(shape, tensor.shape, strict=True))
    wanted = ", ".join("any" if size is None else str(size) for size in shape)
    require(fits, f"{name} has shape [{wanted}], not {list(tensor.shape)}")
    require(strided or tensor.is_contiguous(), f"{name} is contiguous")
    allowed = [getattr(paddle, dtype) for dtype in dtypes]
    require(not allowed or tensor.dtype in allowed, f"{name} is {' or '.join(dtypes)}, not {tensor.dtype}")


def read_indices(topk_idx: Tensor, experts: int, tokens: int | None = None) -> NDArray[np.int64]:
    check_tensor("topk_idx", topk_idx, (tokens, None), "int64")
    indices: NDArray[np.int64] = topk_idx.numpy()
    survive(np.all((indices >= -1) & (indices < experts)), f"topk_idx must lie between -1 and {experts - 1}")
    return indices


def count(topk_idx: Tensor, experts: int, ranks: int) -> tuple[Any, ...]:
    require(experts > 0 and experts % ranks == 0, "num_experts is a positive multiple of num_ranks")
    indices = read_indices(topk_idx, experts)
    tokens, slots = np.nonzero(indices >= 0)
    chosen = indices[tokens, slots]
    in_rank = np.zeros((len(indices), ranks), bool)
    in_rank[tokens, chosen // (experts // ranks)] = True
    per_node = None
    if ranks > RANKS_PER_NODE:
        in_node = in_rank.reshape(len(indices), ranks // RANKS_PER_NODE, RANKS_PER_NODE).any(axis=2)
        per_node = paddle.to_tensor(in_node.sum(axis=0, dtype=np.int32))
    per_rank = in_rank.sum(axis=0, dtype=np.int32)
    per_expert = np.bincount(chosen, minlength=experts).astype(np.int32)
    return paddle.to_tensor(per_rank), per_node, paddle.to_tensor(per_expert), paddle.to_tensor(in_rank)
