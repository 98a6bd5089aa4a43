"""The entry point for Paddle. A call that its kernels do not serve is refused."""

from typing import Any

import paddle

from opmatrix_fakes.attention import cute
from opmatrix_fakes.unmodelled import unmodelled

from ..cute import flashmask_utils as flashmask_utils

__opmatrix_fake__ = True
__all__ = ["FlashMaskFunc", "flashmask_attention"]

FlashMaskFunc = unmodelled("flashmask.frontend.paddle.FlashMaskFunc")


def flashmask_attention(
    query: Any,
    key: Any,
    value: Any,
    startend_row_indices: Any = None,
    *,
    dropout: float = 0.0,
    causal: bool = False,
    window_size: int | tuple[int, int] | None = None,
    return_softmax_lse: bool = False,
    return_seed_offset: bool = False,
    fixed_seed_offset: Any = None,
    rng_name: str = "",
    training: bool = True,
    name: str | None = None,
    softmax_scale: float | None = None,
    block_mask: Any = None,
    learnable_sink: Any = None,
    group: Any = None,
) -> Any:
    major, dims = paddle.cuda.get_device_capability()[0], (query.shape[-1], key.shape[-1], value.shape[-1])
    assert major in (9, 10), f"flashmask has kernels for SM90 and SM100 only, and this device is {major}.x"
    assert cute.is_usual(dims) or dims in cute.LARGE_DIMS, f"unsupported head_dim combination {dims}"
    cute.refuse(
        {
            "dropout": dropout,
            "window_size": window_size,
            "return_seed_offset": return_seed_offset,
            "fixed_seed_offset": fixed_seed_offset,
            "rng_name": rng_name,
            "training": training,
            "name": name,
            "block_mask": block_mask,
        }
    )
    if startend_row_indices is not None:
        cute.check_indices(startend_row_indices, key, causal)
    cute.leave_out(f"{__name__}.flashmask_attention", group)
    call = cute.call(query, key, value, startend_row_indices, causal, softmax_scale, learnable_sink, any_sink=True)
    # Unlike flash_mask, it gives gradients to any of the inputs alone.
    out, lse = call.attend_natively()
    return [out, lse] if return_softmax_lse else out


flashmask_attention.__opmatrix_fake__ = True  # type: ignore[attr-defined]
