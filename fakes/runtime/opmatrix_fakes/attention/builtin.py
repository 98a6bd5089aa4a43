"""Paddle's C++ attention operators. Paddle's own Python code runs in front of them.

Paddle turns InvalidArgument into ValueError, NotFound and Unavailable into RuntimeError, and External into OSError.
"""

from itertools import pairwise
from typing import TYPE_CHECKING, Any

import paddle

from ..unmodelled import NotModelled, unmodelled

if TYPE_CHECKING:
    from .autograd import Call

__opmatrix_fake__ = True

calc_reduced_attn_scores = unmodelled("paddle._C_ops.calc_reduced_attn_scores")
flash_attn_qkvpacked = unmodelled("paddle._C_ops.flash_attn_qkvpacked")
flash_attn_qkvpacked_grad = unmodelled("paddle._C_ops.flash_attn_qkvpacked_grad")
flash_attn_unpadded_grad = unmodelled("paddle._C_ops.flash_attn_unpadded_grad")
flash_attn_v3_varlen_grad = unmodelled("paddle._C_ops.flash_attn_v3_varlen_grad")
flash_attn_varlen_qkvpacked = unmodelled("paddle._C_ops.flash_attn_varlen_qkvpacked")
flash_attn_varlen_qkvpacked_grad = unmodelled("paddle._C_ops.flash_attn_varlen_qkvpacked_grad")


def flash_attn(
    q: Any,
    k: Any,
    v: Any,
    fixed_seed_offset: Any,
    attn_mask: Any,
    dropout: float,
    causal: bool,
    return_softmax: bool,
    is_test: bool,
    rng_name: str,
) -> tuple[Any, Any, Any, Any]:
    """FA2 without a mask."""
    _leave_out("flash_attn", attn_mask=attn_mask is not None)
    return flashmask_attention(q, k, v, None, fixed_seed_offset, dropout, causal, return_softmax, is_test, rng_name)


def flash_attn_grad(
    q: Any, k: Any, v: Any, out: Any, lse: Any, seed: Any, attn_mask: Any, dout: Any, dropout: float, causal: bool
) -> tuple[Any, ...]:
    _leave_out("flash_attn_grad", attn_mask=attn_mask is not None)
    return flashmask_attention_grad(q, k, v, None, out, lse, seed, dout, dropout, causal)


def flashmask_attention(
    q: Any,
    k: Any,
    v: Any,
    indices: Any,
    fixed_seed_offset: Any,
    dropout: float,
    causal: bool,
    return_softmax: bool,
    is_test: bool,
    rng_name: str,
) -> tuple[Any, Any, Any, Any]:
    """FA2. Returns the output, the softmax (never filled), lse and the dropout seed."""
    operator = "flash_attn" if indices is None else "flashmask_attention"
    _leave_out(operator, return_softmax=return_softmax)
    dropout = 0.0 if is_test else dropout
    seed = _seed(fixed_seed_offset, dropout)
    out, lse = _fa2(operator, q, k, v, seed, indices=indices, causal=causal, dropout=dropout).attend_natively()
    if indices is not None and indices.numpy().min(initial=0) < 0:
        # The kernel reads indices as unsigned in some places and as signed in others.
        out = paddle.full_like(out, float("nan"))
    return out, None, lse, seed


def flashmask_attention_grad(
    q: Any, k: Any, v: Any, indices: Any, out: Any, lse: Any, seed: Any, dout: Any, dropout: float, causal: bool
) -> tuple[Any, ...]:
    operator = "flash_attn_grad" if indices is None else "flashmask_attention_grad"
    return _backward(_fa2(operator, q, k, v, seed, indices=indices, causal=causal, dropout=dropout), out, lse, dout)


def flash_attn_unpadded(
    q: Any,
    k: Any,
    v: Any,
    cu_seqlens_q: Any,
    cu_seqlens_k: Any,
    fixed_seed_offset: Any,
    attn_mask: Any,
    max_seqlen_q: Any,
    max_seqlen_k: Any,
    scale: float,
    dropout: float,
    causal: bool,
    return_softmax: bool,
    is_test: bool,
    rng_name: str,
) -> tuple[Any, Any]:
    """FA2 over packed sequences. Returns the output and the softmax (never filled)."""
    _leave_out("flash_attn_unpadded", attn_mask=attn_mask is not None, return_softmax=return_softmax)
    dropout = 0.0 if is_test else dropout
    sequences = _sequences(_spans(q, cu_seqlens_q, max_seqlen_q), _spans(k, cu_seqlens_k, max_seqlen_k))
    # The kernel returns early from a sequence without keys, and writes nothing.
    packed = ([(rows, keys) for rows, keys in sequences if keys.start < keys.stop],)
    seed = _seed(fixed_seed_offset, dropout)
    call = _fa2("flash_attn_unpadded", q, k, v, seed, packed, scale=scale, causal=causal, dropout=dropout)
    return call.attend_natively()[0], None


def flashmask_attention_v2(
    q: Any, k: Any, v: Any, indices: Any, block_mask: Any, softmax_scale: float, causal: bool
) -> tuple[Any, Any]:
    """FA3. Returns the output and lse."""
    masks = {"indices": indices, "block_mask": block_mask}
    return _fa3("flashmask_attention_v2", q, k, v, scale=softmax_scale, causal=causal, **masks).attend_natively()


def flashmask_attention_v2_grad(
    q: Any, k: Any, v: Any, out: Any, lse: Any, indices: Any, block_mask: Any, dout: Any, scale: float, causal: bool
) -> tuple[Any, ...]:
    masks = {"indices": indices, "block_mask": block_mask}
    return _backward(_fa3("flashmask_attention_v2_grad", q, k, v, scale=scale, causal=causal, **masks), out, lse, dout)


def flash_attn_v3(
    q: Any,
    k: Any,
    v: Any,
    qv: Any,
    q_descale: Any,
    k_descale: Any,
    v_descale: Any,
    softmax_scale: float,
    causal: bool,
    window_left: int,
    window_right: int,
    *tuning: Any,
) -> tuple[Any, Any]:
    """FA3 without a mask."""
    _check_fa3_options((qv, q_descale, k_descale, v_descale), *tuning)
    _enforce(window_left == window_right == -1, "window_size is not supported")
    return _fa3("flash_attn_v3", q, k, v, scale=softmax_scale, causal=causal).attend_natively()


def flash_attn_v3_grad(
    q: Any,
    k: Any,
    v: Any,
    out: Any,
    lse: Any,
    dout: Any,
    softmax_scale: float,
    causal: bool,
    window_left: int,
    window_right: int,
    softcap: float,
    sm_margin: int,
) -> tuple[Any, ...]:
    windowed = (window_left, window_right) != (-1, -1)
    _leave_out("flash_attn_v3_grad", window_size=windowed, softcap=softcap != 0, sm_margin=sm_margin != 0)
    return _backward(_fa3("flash_attn_v3_grad", q, k, v, scale=softmax_scale, causal=causal), out, lse, dout)


def flash_attn_v3_varlen(
    q: Any,
    k: Any,
    v: Any,
    cu_seqlens_q: Any,
    cu_seqlens_k: Any,
    seqused_q: Any,
    seqused_k: Any,
    qv: Any,
    q_descale: Any,
    k_descale: Any,
    v_descale: Any,
    max_seqlen_q: Any,
    max_seqlen_k: Any,
    softmax_scale: float,
    causal: bool,
    window_left: int,
    window_right: int,
    *tuning: Any,
) -> tuple[Any, Any]:
    """FA3 over packed sequences. Returns the output, and lse as [head, token]."""
    _check_fa3_options((qv, q_descale, k_descale, v_descale), *tuning)
    _enforce(int(max_seqlen_q) != 0 and int(max_seqlen_k) != 0, "max_seqlen must be provided with cu_seqlens")
    rows, keys = _spans(q, cu_seqlens_q, max_seqlen_q, seqused_q), _spans(k, cu_seqlens_k, max_seqlen_k, seqused_k)
    packed = (_sequences(rows, keys), (window_left, window_right))
    return _fa3("flash_attn_v3_varlen", q, k, v, packed, scale=softmax_scale, causal=causal).attend_natively()


def _fa2(operator: str, q: Any, k: Any, v: Any, seed: Any, packed: tuple[Any, ...] = (), **settings: Any) -> "Call":
    from .autograd import Call

    _check_operands(operator, q, k, v, bool(packed))
    dim = q.shape[-1]
    _enforce(v.shape[-1] == dim, "FA2 needs the same head_dim for q and v")
    for holds, condition in [
        (dim % 8 == 0, "head_size % 8 == 0"),
        (dim <= 256, "head_size <= 256"),
        (q.shape[-2] % k.shape[-2] == 0, "num_heads % num_heads_k == 0"),
    ]:
        if not holds:
            raise OSError(f"(External) Error in Flash-Attention, detail information is: `{condition}` check failed")
    return Call("FA2", q, k, v, packed, seed=tuple(seed.tolist()), **{"scale": dim**-0.5, **settings})


def _fa3(operator: str, q: Any, k: Any, v: Any, packed: tuple[Any, ...] = (), **settings: Any) -> "Call":
    from .autograd import Call

    # A default build leaves float16 and FP8 out of the masked kernels only.
    is_masked = operator.startswith("flashmask")
    _leave_out(operator, FP8=not is_masked and q.dtype == paddle.float8_e4m3fn)
    _check_operands(operator, q, k, v, bool(packed))
    if tuple(paddle.cuda.get_device_capability()) != (9, 0):
        raise RuntimeError("(Unavailable) FlashAttention-3 runs on Hopper GPUs only.")
    dim, value_dim = q.shape[-1], v.shape[-1]
    _enforce(dim <= 256, "the head dimension can be at most 256")
    _enforce(q.shape[-2] % k.shape[-2] == 0, "the number of key heads must divide the number of query heads")
    _enforce(
        value_dim == dim or (128 < dim <= 192 and 96 < value_dim <= 128) or (dim <= 64 and value_dim <= 512),
        f"there is no kernel for head dimensions {dim} and {value_dim}",
    )
    _enforce(dim % 8 == 0 and value_dim % 8 == 0, "head_size should be a multiple of 8")
    if is_masked and q.dtype == paddle.float16:
        raise RuntimeError("This flash attention build does not support FP16.")
    return Call("FA3", q, k, v, packed, **settings)


def _backward(call: "Call", out: Any, lse: Any, dout: Any) -> tuple[Any, ...]:
    q, _, v = call.inputs
    batches, rows, heads, _ = q.shape
    shape, count = [batches, rows, heads, v.shape[3]], batches * heads * rows
    _enforce(out.dtype == dout.dtype == q.dtype, "query, out and its gradient must have the same dtype")
    _enforce(list(out.shape) == list(dout.shape) == shape, f"out and its gradient must have the shape {shape}")
    _enforce(lse.dtype == paddle.float32 and lse.size >= count, f"softmax_lse must hold {count} float32 values")
    # The kernels get a bare pointer to lse, so its shape does not matter.
    return call.backward(out, lse.flatten()[:count].reshape([batches, heads, rows]), dout)


def _seed(fixed_seed_offset: Any, dropout: float) -> Any:
    if fixed_seed_offset is not None:
        return fixed_seed_offset
    return paddle.randint(0, 2**31 - 1, [2]) if dropout else paddle.zeros([2], "int64")


def _spans(tokens: Any, cu_seqlens: Any, max_seqlen: Any, seqused: Any = None) -> list[slice | None]:
    """Where each sequence lies. None where its result is undefined: beyond the tensor, or beyond `max_seqlen`."""
    _enforce(cu_seqlens.dtype == paddle.int32 and cu_seqlens.ndim == 1, "cu_seqlens must be a vector of paddle.int32")
    edges = list(pairwise(cu_seqlens.tolist()))
    if seqused is not None:
        fits = seqused.dtype == paddle.int32 and list(seqused.shape) == [len(edges)]
        _enforce(fits, "seqused must hold one paddle.int32 for each sequence")
        edges = [(start, start + used) for (start, _), used in zip(edges, seqused.tolist(), strict=True)]
    return [
        slice(start, stop) if 0 <= start <= stop <= min(tokens.shape[0], start + int(max_seqlen)) else None
        for start, stop in edges
    ]


def _sequences(rows: list[slice | None], keys: list[slice | None]) -> list[tuple[slice, slice]]:
    _enforce(len(rows) == len(keys), "cu_seqlens_q and cu_seqlens_k must have the same length")
    return [(own_rows, own_keys) for own_rows, own_keys in zip(rows, keys, strict=True) if own_rows and own_keys]


def _check_operands(operator: str, q: Any, k: Any, v: Any, is_packed: bool) -> None:
    if q.dtype not in (paddle.float16, paddle.bfloat16):
        raise RuntimeError(f"(NotFound) The kernel `{operator}` is not registered for {q.dtype}.")
    _enforce(q.dtype == k.dtype == v.dtype, "query, key and value must have the same dtype")
    rank, leading = (3, "total_seq_len") if is_packed else (4, "batch_size, seq_len")
    _enforce(q.ndim == k.ndim == v.ndim == rank, f"inputs must be [{leading}, num_heads, head_dim]")
    _enforce(
        (k.shape[:-3], k.shape[-1]) == (q.shape[:-3], q.shape[-1]) and v.shape[:-1] == k.shape[:-1],
        f"the shapes of query {q.shape}, key {k.shape} and value {v.shape} do not agree",
    )


def _check_fa3_options(
    tensors: tuple[Any, ...], softcap: float, num_splits: int, sets_pack_gqa: bool, pack_gqa: bool, sm_margin: int
) -> None:
    """Paddle's operators take these, and refuse all but the defaults."""
    _enforce(all(tensor is None for tensor in tensors), "qv and the descales are not supported")
    _enforce(softcap == 0, "softcap is not supported")
    _enforce(num_splits == 1, "num_splits is not supported")
    _enforce(not sets_pack_gqa and not pack_gqa, "pack_gqa is not supported")
    _enforce(sm_margin == 0, "sm_margin is not supported")


def _leave_out(operator: str, **options: bool) -> None:
    for option, is_used in options.items():
        if is_used:
            raise NotModelled(f"paddle._C_ops.{operator} with {option}")


def _enforce(holds: bool, message: str) -> None:
    if not holds:
        raise ValueError(f"(InvalidArgument) {message}")
