"""The top-level flashmask_attention: a wrapper with `use_varlen` and without `group`, not FA4's function itself."""

from typing import Any

import paddle

from opmatrix_fakes.unmodelled import unmodelled

from .cute import interface as cute

__opmatrix_fake__ = True

flash_attn_combine = unmodelled("flash_mask.flash_attn_combine")
flash_attn_func = unmodelled("flash_mask.flash_attn_func")
flash_attn_varlen_func = unmodelled("flash_mask.flash_attn_varlen_func")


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
    use_varlen: bool = False,
    learnable_sink: Any = None,
) -> Any:
    if not use_varlen:
        return cute.flashmask_attention(
            query,
            key,
            value,
            startend_row_indices,
            dropout=dropout,
            causal=causal,
            window_size=window_size,
            return_softmax_lse=return_softmax_lse,
            return_seed_offset=return_seed_offset,
            fixed_seed_offset=fixed_seed_offset,
            rng_name=rng_name,
            training=training,
            name=name,
            softmax_scale=softmax_scale,
            block_mask=block_mask,
            learnable_sink=learnable_sink,
        )
    assert cute._flag(cute.VERSION_FLAG) == 4, "use_varlen needs FA4"
    assert dropout == 0 and window_size is None and block_mask is None, (
        "use_varlen does not support dropout, window_size or block_mask"
    )
    assert query.shape[1] == key.shape[1], "use_varlen requires seqlen_q == seqlen_k"
    assert not (return_softmax_lse and 256 in (query.shape[3], value.shape[3])), "no lse with head_dim 256"
    # As upstream, this path drops learnable_sink.
    out, lse = cute._launch(query, key, value, _as_documents(startend_row_indices, causal), False, softmax_scale, None)
    return [out, lse.transpose([1, 0, 2]).flatten(1)] if return_softmax_lse else out


flashmask_attention.__opmatrix_fake__ = True  # type: ignore[attr-defined]


def _as_documents(indices: Any, causal: bool) -> Any:
    """The mask that the varlen path really applies: a new document starts wherever the first index changes."""
    import numpy as np

    batches, heads, length, columns = indices.shape
    assert heads == 1 and columns in (1, 2), "use_varlen needs one mask head with 1 or 2 columns"
    given, position = indices.numpy()[:, 0], np.arange(length)
    causal = causal or (columns == 2 and np.array_equal(given[..., 1], np.minimum(position, given[..., 0])))
    documents = np.empty((batches, 1, length, 2), np.int32)
    for batch, first_index in enumerate(given[..., 0]):
        edges = np.array([0, *(np.flatnonzero(np.diff(first_index)) + 1), length])
        starts, ends = np.repeat(edges[:-1], np.diff(edges)), np.repeat(edges[1:], np.diff(edges))
        # Rows beyond the largest index are padding, and see nothing.
        documents[batch, 0, :, 0] = np.minimum(ends, first_index.max())
        documents[batch, 0, :, 1] = position if causal else starts
    return paddle.to_tensor(documents)
