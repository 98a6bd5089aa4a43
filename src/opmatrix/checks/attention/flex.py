"""PyTorch's FlexAttention behind the signature of flashmask_attention, as a real kernel to check without Paddle.

opmatrix check flashmask_attention --framework torch --impl opmatrix.checks.attention.flex
"""

from __future__ import annotations

import functools
import warnings
from collections.abc import Callable
from typing import Any

import torch
from packaging.version import Version
from torch.nn.attention import flex_attention as flex

__all__ = ["BLOCK_MASK_TILE", "RECOMPILE_LIMIT", "flashmask_attention"]

Tensor = Any

BLOCK_MASK_TILE = 128
# Each new shape compiles again, and PyTorch's own limit is 8.
RECOMPILE_LIMIT = 4096
# The first release that takes all of _KERNEL_OPTIONS, and pads a head dimension to a power of two.
_OLDEST_FUSED = "2.7"
_MOST_PAIRS = 2**30
_KERNEL_OPTIONS = {
    # PyTorch's own tiles and stages, with this mask's tensors beside them, exceed an H100's shared memory at 64 and
    # at 160 dimensions. These also compile faster.
    **dict.fromkeys(("BLOCK_M", "BLOCK_N", "BLOCK_M1", "BLOCK_N1", "BLOCK_M2", "BLOCK_N2"), 64),
    "num_stages": 1,
    "num_warps": 4,
    # Below 128 queries PyTorch would take its decoding kernel, which the same options do not suit.
    "FORCE_USE_FLEX_ATTENTION": True,
}


def flashmask_attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    startend_row_indices: Tensor | None = None,
    *,
    causal: bool = False,
    window_size: int | tuple[int, int] | None = None,
    return_softmax_lse: bool = False,
    softmax_scale: float | None = None,
    block_mask: Tensor | None = None,
) -> Any:
    """Fused on a GPU. On a CPU it is PyTorch's unfused path, which has no backward: the output has no gradient."""
    batch, queries, heads, _ = query.shape
    keys, fused = key.shape[1], _is_fused(query)
    if fused and Version(torch.__version__).release < Version(_OLDEST_FUSED).release:
        raise NotImplementedError(f"the fused kernel needs PyTorch {_OLDEST_FUSED}. Upgrade it, or add --device cpu")
    if fused and min(query.shape[3], value.shape[3]) < 16:
        raise NotImplementedError("FlexAttention's fused kernel needs head dimensions of 16 or more")
    if batch * heads * queries * keys > _MOST_PAIRS:
        raise NotImplementedError("create_block_mask would hold more than 2^30 query-key pairs at once")
    spans = _hidden_spans(query, keys, startend_row_indices, causal, window_size)
    tiles = (batch, 1, -(-queries // BLOCK_MASK_TILE), -(-keys // BLOCK_MASK_TILE))
    blocks = torch.ones(tiles, dtype=torch.int32, device=query.device) if block_mask is None else block_mask
    mask_mod = _mask_mod(*(x.repeat_interleave(heads // x.shape[1], 1) for x in (*spans, blocks)))
    mask = flex.create_block_mask(mask_mod, batch, heads, queries, keys, device=query.device)

    q, k, v = ((x if fused else x.detach()).transpose(1, 2) for x in (query, key, value))
    out, lse = _attend(q, k, v, fused, block_mask=mask, scale=softmax_scale, enable_gqa=heads != key.shape[2])
    return [out.transpose(1, 2), lse] if return_softmax_lse else out.transpose(1, 2)


def _is_fused(query: Tensor) -> bool:
    return bool(query.is_cuda)


def _hidden_spans(
    query: Tensor, keys: int, indices: Tensor | None, causal: bool, window: int | tuple[int, int] | None
) -> list[Tensor]:
    """Every mask as two spans of hidden rows for each key: start, end, start, end, each [batch, head, key]."""
    batch, queries = query.shape[:2]
    j = torch.arange(keys, dtype=torch.int32, device=query.device).expand(batch, 1, keys)
    top, bottom = torch.zeros_like(j), torch.full_like(j, queries)
    if window is not None:
        left, right = (window, window) if isinstance(window, int) else window
        columns = [j + left + 1] if causal else [j + left + 1, j - right]
    elif indices is None:
        columns = [bottom] if causal else [bottom, top]
    else:
        columns = list(indices.unbind(3))
    if causal:
        return [columns[0], columns[1] if len(columns) == 2 else bottom, top, j - (keys - queries)]
    return [columns[0], bottom, top, columns[1]] if len(columns) == 2 else columns


def _mask_mod(start: Tensor, end: Tensor, start_2: Tensor, end_2: Tensor, blocks: Tensor) -> Callable[..., Tensor]:
    def visible(b: Tensor, h: Tensor, i: Tensor, j: Tensor) -> Tensor:
        hidden = ((i >= start[b, h, j]) & (i < end[b, h, j])) | ((i >= start_2[b, h, j]) & (i < end_2[b, h, j]))
        return ~hidden & (blocks[b, h, i // BLOCK_MASK_TILE, j // BLOCK_MASK_TILE] != 0)

    return visible


def _attend(q: Tensor, k: Tensor, v: Tensor, fused: bool, **options: Any) -> tuple[Tensor, Tensor]:
    attend = functools.partial(_compiled(), kernel_options=_KERNEL_OPTIONS) if fused else flex.flex_attention
    limits = {"cache_size_limit": RECOMPILE_LIMIT, "accumulated_cache_size_limit": RECOMPILE_LIMIT}
    # One kernel takes nearly all of a compile, so a pool of workers in each checking process would gain nothing.
    one_thread = torch._inductor.config.patch(compile_threads=1)
    with torch._dynamo.config.patch(**limits), one_thread, warnings.catch_warnings():
        warnings.filterwarnings("ignore", "flex_attention called without torch.compile")
        # PyTorch 2.9 replaced return_lse.
        if not hasattr(flex, "AuxRequest"):
            out, lse = attend(q, k, v, return_lse=True, **options)
            return out, lse
        out, extras = attend(q, k, v, return_aux=flex.AuxRequest(lse=True), **options)
        return out, extras.lse


@functools.cache
def _compiled() -> Any:
    """For static shapes: with symbolic ones, the sizes of the mask's tensors would enter the kernel too."""
    return torch.compile(flex.flex_attention, fullgraph=True, dynamic=False)
