"""FA4's entry points. What their own kernel does not serve goes to Paddle's built-in attention without a word."""

import contextlib
from collections.abc import Iterator
from typing import TYPE_CHECKING, Any

import paddle

from opmatrix_fakes.unmodelled import NotModelled, unmodelled

from .flashmask_utils import FlashMaskInfoPaddle

if TYPE_CHECKING:
    from opmatrix_fakes.attention.autograd import Call

__opmatrix_fake__ = True

VERSION_FLAG = "FLAGS_flash_attn_version"

flash_attn_combine = unmodelled("flash_mask.cute.interface.flash_attn_combine")
flash_attn_func = unmodelled("flash_mask.cute.interface.flash_attn_func")
flash_attn_varlen_func = unmodelled("flash_mask.cute.interface.flash_attn_varlen_func")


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
    builtin_only = {
        "dropout": dropout,
        "window_size": window_size,
        "return_seed_offset": return_seed_offset,
        "fixed_seed_offset": fixed_seed_offset,
        "rng_name": rng_name,
        "training": training,
        "name": name,
        "block_mask": block_mask,
    }
    if not _serves(query, key, value, startend_row_indices):
        assert learnable_sink is None, "learnable_sink needs the flashmask v4 (cute) kernel"
        with _falling_back(query, key, causal):
            return paddle.nn.functional.flashmask_attention(
                query,
                key,
                value,
                startend_row_indices,
                causal=causal,
                return_softmax_lse=return_softmax_lse,
                softmax_scale=softmax_scale,
                **builtin_only,
            )
    _refuse(builtin_only)
    if startend_row_indices is not None:
        _check_indices(startend_row_indices, key, causal)
    _leave_out("flashmask_attention", group)
    out, lse = _launch(query, key, value, startend_row_indices, causal, softmax_scale, learnable_sink)
    return [out, lse] if return_softmax_lse else out


def flash_attention(
    query: Any,
    key: Any,
    value: Any,
    dropout: float = 0.0,
    causal: bool = False,
    return_softmax: bool = False,
    *,
    fixed_seed_offset: Any = None,
    rng_name: str = "",
    training: bool = True,
    name: str | None = None,
    softmax_scale: float | None = None,
) -> Any:
    builtin_only = {
        "dropout": dropout,
        "return_softmax": return_softmax,
        "fixed_seed_offset": fixed_seed_offset,
        "rng_name": rng_name,
        "training": training,
        "name": name,
    }
    if not _serves(query, key, value, None):
        with _falling_back(query, key, causal):
            return paddle.nn.functional.flash_attention.flash_attention(
                query, key, value, causal=causal, softmax_scale=softmax_scale, **builtin_only
            )
    _refuse(builtin_only)
    return _launch(query, key, value, None, causal, softmax_scale, None)[0], None


def _flash_attn_fwd(
    q: Any,
    k: Any,
    v: Any,
    cu_seqlens_q: Any = None,
    cu_seqlens_k: Any = None,
    seqused_q: Any = None,
    seqused_k: Any = None,
    page_table: Any = None,
    softmax_scale: float | None = None,
    causal: bool = False,
    softcap: float | None = None,
    window_size_left: int | None = None,
    window_size_right: int | None = None,
    learnable_sink: Any = None,
    m_block_size: int = 128,
    n_block_size: int = 128,
    num_threads: int = 384,
    num_splits: int = 1,
    pack_gqa: bool | None = None,
    _compute_capability: int | None = None,
    score_mod: Any = None,
    mask_mod: Any = None,
    block_sparse_tensors: Any = None,
    return_lse: bool = False,
    out: Any = None,
    lse: Any = None,
    aux_tensors: Any = None,
    startend_row_indices: Any = None,
    block_logit: Any = None,
    block_size: int = 64,
    block_bos: Any = None,
    group: Any = None,
) -> tuple[Any, Any]:
    """The kernel alone: no flag, no fallback and no autograd. Options that only tune it are ignored."""
    assert cu_seqlens_q is None and cu_seqlens_k is None, "cu_seqlens must be None: flashmask has no varlen"
    _leave_out(
        "_flash_attn_fwd",
        group,
        seqused_q=seqused_q,
        seqused_k=seqused_k,
        page_table=page_table,
        softcap=softcap or None,
        window_size_left=window_size_left,
        window_size_right=window_size_right,
        _compute_capability=_compute_capability,
        score_mod=score_mod,
        mask_mod=mask_mod,
        block_sparse_tensors=block_sparse_tensors,
        block_logit=block_logit,
        block_bos=block_bos,
    )
    _check_bare_mask(startend_row_indices, q, k, causal)
    new_out, new_lse = _call(q, k, v, startend_row_indices, causal, softmax_scale, learnable_sink).forward()
    has_lse = return_lse or lse is not None or not all(x.stop_gradient for x in (q, k, v))
    return _stored(new_out, out, "out"), _stored(new_lse, lse, "lse") if has_lse else None


def _flash_attn_bwd(
    q: Any,
    k: Any,
    v: Any,
    out: Any,
    dout: Any,
    lse: Any,
    flashmask_info: Any = None,
    softmax_scale: float | None = None,
    causal: bool = False,
    softcap: float = 0.0,
    m_block_size: int = 64,
    n_block_size: int = 128,
    num_threads: int = 256,
    pack_gqa: bool = False,
    num_stages_Q: int = 2,
    num_stages_dO: int = 2,
    SdP_swapAB: bool = False,
    dKV_swapAB: bool = False,
    dQ_swapAB: bool = False,
    AtomLayoutMSdP: int = 2,
    AtomLayoutNdKV: int = 2,
    AtomLayoutMdQ: int = 2,
    V_in_regs: bool = False,
    cu_seqlens_q: Any = None,
    cu_seqlens_k: Any = None,
    seqused_q: Any = None,
    seqused_k: Any = None,
    learnable_sink: Any = None,
    deterministic: bool = False,
    kv_postprocess_start: int | None = None,
    kv_postprocess_end: int | None = None,
    group: Any = None,
) -> tuple[Any, Any, Any, Any]:
    """dq, dk, dv and dsink, which is None without a sink. `flashmask_info` may be the bare indices."""
    for lengths in (cu_seqlens_q, cu_seqlens_k, seqused_q, seqused_k):
        assert lengths is None, "cu_seqlens and seqused must be None: flashmask has no varlen"
    _leave_out(
        "_flash_attn_bwd",
        group,
        softcap=softcap or None,
        kv_postprocess_start=kv_postprocess_start,
        kv_postprocess_end=kv_postprocess_end,
    )
    indices = flashmask_info
    if indices is not None and not isinstance(indices, paddle.Tensor):
        assert isinstance(flashmask_info, FlashMaskInfoPaddle)
        if flashmask_info.is_causal != causal:
            raise NotModelled(f"{__name__}._flash_attn_bwd with is_causal unlike causal", "Give both the same value.")
        indices = flashmask_info.startend_row_indices
    _check_bare_mask(indices, q, k, causal)
    call = _call(q, k, v, indices, causal, softmax_scale, learnable_sink)
    batch, rows, heads, dim = q.shape
    assert not deterministic or max(dim, v.shape[3]) <= 256, "backward is not deterministic for head_dim above 256"
    assert list(out.shape) == list(dout.shape) == [batch, rows, heads, v.shape[3]], "out and dout must fit q and v"
    assert list(lse.shape) == [batch, heads, rows], "lse must have shape (batch_size, num_head, seqlen_q)"
    assert q.dtype == out.dtype == dout.dtype, "inputs must have the same dtype"
    assert lse.dtype == paddle.float32, "lse must be float32"
    dq, dk, dv, *dsink = call.backward(out, lse, dout)
    return dq, dk, dv, dsink[0] if dsink else None


flashmask_attention.__opmatrix_fake__ = True  # type: ignore[attr-defined]
flash_attention.__opmatrix_fake__ = True  # type: ignore[attr-defined]


def _flag(name: str) -> Any:
    return paddle.get_flags([name])[name]


def _serves(query: Any, key: Any, value: Any, indices: Any) -> bool:
    version = _flag(VERSION_FLAG)
    dims = (query.shape[-1], key.shape[-1], value.shape[-1])
    common = max(dims) <= 128 or dims in [(192, 192, 128), (256, 256, 256)]
    if version == 4:
        four_columns = indices is not None and indices.shape[-1] == 4
        return (common or dims in [(512, 512, 512), (576, 576, 512)]) and not four_columns
    return bool(version == 3 and common)


@contextlib.contextmanager
def _falling_back(query: Any, key: Any, causal: bool) -> Iterator[None]:
    if _flag(VERSION_FLAG) != 4:
        yield
        return
    paddle.set_flags({VERSION_FLAG: 2})
    # As upstream, this refusal comes after the flag has changed and outside the `try`: it leaves the flag at 2.
    assert not causal or query.shape[1] == key.shape[1], (
        f"Fallback to flashmask v1 is not supported for a causal mask with "
        f"seqlen_q={query.shape[1]} and seqlen_k={key.shape[1]}"
    )
    try:
        yield
    finally:
        paddle.set_flags({VERSION_FLAG: 4})


def _refuse(options: dict[str, Any]) -> None:
    defaults = {"dropout": 0.0, "return_seed_offset": False, "return_softmax": False, "rng_name": "", "training": True}
    for option, value in options.items():
        untouched = value == defaults[option] if option in defaults else value is None
        assert untouched, f"flashmask v4 does not support setting {option}"


def _check_indices(indices: Any, key: Any, causal: bool) -> None:
    assert indices.dtype == paddle.int32, f"startend_row_indices.dtype must be paddle.int32, but got {indices.dtype}"
    assert indices.ndim == 4, f"startend_row_indices rank must be 4, but got {indices.shape}"
    batch, heads, keys, columns = indices.shape
    assert batch == key.shape[0], f"startend_row_indices.shape[0] must be equal to batch_size, but got {batch}"
    assert keys == key.shape[1], f"startend_row_indices.shape[2] must be equal to seqlen_k, but got {keys}"
    assert heads in (1, key.shape[2]), f"startend_row_indices head_num must be equal to 1 or head_num_k, not {heads}"
    if columns not in ((1, 2) if causal else (2, 4)):
        raise ValueError(f"Invalid shape of startend_row_indices, when causal is {causal}: {columns} columns")


def _check_bare_mask(indices: Any, q: Any, k: Any, causal: bool) -> None:
    """The kernel trusts its mask, so what it makes of one that does not fit is unknown."""
    if indices is None:
        return
    batch, heads, keys, columns = indices.shape
    if columns not in (1, 2, 4):
        raise ValueError(f"Unsupported num_vecs={columns} in flashmask_info")
    on_hopper = paddle.cuda.get_device_capability()[0] == 9
    fits = indices.dtype == paddle.int32 and [batch, keys] == list(k.shape[:2]) and q.shape[2] % heads == 0
    if not fits or columns not in ((1, 2) if causal else (2, 4) if on_hopper else (2,)):
        mask = f"a {indices.dtype} mask of shape {list(indices.shape)} and causal={causal}"
        raise NotModelled(f"flash_mask's kernel with {mask}", "Check the mask against the operands.")


def _leave_out(function: str, group: Any, **options: Any) -> None:
    if group is not None and group.world_size > 1:
        raise NotModelled(f"{__name__}.{function} with context parallelism", "Pass group=None.")
    for option, value in options.items():
        if value is not None:
            raise NotModelled(f"{__name__}.{function} with {option}")


def _stored(result: Any, buffer: Any, name: str) -> Any:
    if buffer is None:
        return result
    assert (buffer.shape, buffer.dtype) == (result.shape, result.dtype), (
        f"{name} must be {result.dtype} of shape {result.shape}"
    )
    buffer.copy_(result, True)
    return buffer


def _call(q: Any, k: Any, v: Any, indices: Any, causal: bool, scale: float | None, sink: Any) -> "Call":
    from opmatrix_fakes.attention.autograd import Call

    major = paddle.cuda.get_device_capability()[0]
    assert major in (9, 10), "Unsupported compute capability. Supported: 9.x, 10.x"
    assert q.ndim == k.ndim == v.ndim == 4, "inputs must be [batch_size, seqlen, num_head, head_dim]"
    batch, _, heads, dim = q.shape
    assert (k.shape[0], k.shape[3]) == (batch, dim), f"k of shape {k.shape} does not fit q of shape {q.shape}"
    assert v.shape[:3] == k.shape[:3], f"v of shape {v.shape} does not fit k of shape {k.shape}"
    assert q.dtype in (paddle.float16, paddle.bfloat16), "inputs must be float16 or bfloat16"
    assert q.dtype == k.dtype == v.dtype, "inputs must have the same dtype"
    if sink is not None:
        assert list(sink.shape) == [heads], "learnable_sink needs one value for each query head"
        assert sink.dtype == paddle.bfloat16, "learnable_sink must be bfloat16"
    assert heads % k.shape[2] == 0, "num_head must be divisible by num_head_kv"
    assert dim <= 256 or major == 10, "head_dim above 256 needs compute capability 10.x"
    assert dim % 8 == 0 and v.shape[3] % 8 == 0, "head_dim must be divisible by 8"

    kernel = "FA4" if major == 10 else "FA3"
    return Call(kernel, q, k, v, indices=indices, sink=sink, scale=dim**-0.5 if scale is None else scale, causal=causal)


def _launch(q: Any, k: Any, v: Any, indices: Any, causal: bool, scale: float | None, sink: Any) -> tuple[Any, Any]:
    out, lse = _call(q, k, v, indices, causal, scale, sink).attend()
    dim = q.shape[3]
    if dim > 256 and not out.stop_gradient:
        out.register_hook(_refuse_deterministic_backward)
    return out, lse


def _refuse_deterministic_backward(_gradient: Any) -> None:
    assert not _flag("FLAGS_cudnn_deterministic"), "backward is not deterministic for head_dim above 256"
