"""FA4's entry points. What their own kernel does not serve goes to Paddle's built-in attention without a word."""

import contextlib
from collections.abc import Iterator
from typing import TYPE_CHECKING, Any

import paddle

from opmatrix_fakes import names
from opmatrix_fakes.attention import cute
from opmatrix_fakes.unmodelled import unmodelled

from .flashmask_utils import FlashMaskInfoPaddle as FlashMaskInfoPaddle

if TYPE_CHECKING:
    from opmatrix_fakes.attention.autograd import Call

__opmatrix_fake__ = True

VERSION_FLAG = "FLAGS_flash_attn_version"

flash_attn_combine = unmodelled("flash_mask.cute.interface.flash_attn_combine")
flash_attn_func = unmodelled("flash_mask.cute.interface.flash_attn_func")
flash_attn_varlen_func = unmodelled("flash_mask.cute.interface.flash_attn_varlen_func")
names.declare(globals(), "FlashAttnFunc FlashAttnVarlenFunc FlashMaskFunc maybe_contiguous num_splits_heuristic")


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
    cute.refuse(builtin_only)
    if startend_row_indices is not None:
        cute.check_indices(startend_row_indices, key, causal)
    cute.leave_out(f"{__name__}.flashmask_attention", group)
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
    cute.refuse(builtin_only)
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
    cute.leave_out(
        f"{__name__}._flash_attn_fwd",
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
    return cute.forward(
        _call(q, k, v, startend_row_indices, causal, softmax_scale, learnable_sink), return_lse, out, lse
    )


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
    cute.leave_out(
        f"{__name__}._flash_attn_bwd",
        group,
        softcap=softcap or None,
        kv_postprocess_start=kv_postprocess_start,
        kv_postprocess_end=kv_postprocess_end,
    )
    indices = cute.indices_of(flashmask_info, causal, f"{__name__}._flash_attn_bwd")
    _check_bare_mask(indices, q, k, causal)
    call = _call(q, k, v, indices, causal, softmax_scale, learnable_sink)
    largest = max(q.shape[3], v.shape[3])
    assert not deterministic or largest <= 256, "backward is not deterministic for head_dim above 256"
    return cute.backward(call, out, dout, lse)


flashmask_attention.__opmatrix_fake__ = True  # type: ignore[attr-defined]
flash_attention.__opmatrix_fake__ = True  # type: ignore[attr-defined]


def _flag(name: str) -> Any:
    return paddle.get_flags([name])[name]


def _serves(query: Any, key: Any, value: Any, indices: Any) -> bool:
    version = _flag(VERSION_FLAG)
    dims = (query.shape[-1], key.shape[-1], value.shape[-1])
    common = cute.is_usual(dims)
    if version == 4:
        four_columns = indices is not None and indices.shape[-1] == 4
        return (common or dims in cute.LARGE_DIMS) and not four_columns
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


def _check_bare_mask(indices: Any, q: Any, k: Any, causal: bool) -> None:
    cute.check_bare_mask(indices, q, k, causal, four_columns=paddle.cuda.get_device_capability()[0] == 9)


def _call(q: Any, k: Any, v: Any, indices: Any, causal: bool, scale: float | None, sink: Any) -> "Call":
    call = cute.call(q, k, v, indices, causal, scale, sink)
    major = paddle.cuda.get_device_capability()[0]
    assert q.shape[3] <= 256 or major == 10, "head_dim above 256 needs compute capability 10.x"
    return call


def _launch(q: Any, k: Any, v: Any, indices: Any, causal: bool, scale: float | None, sink: Any) -> tuple[Any, Any]:
    out, lse = _call(q, k, v, indices, causal, scale, sink).attend()
    dim = q.shape[3]
    if dim > 256 and not out.stop_gradient:
        out.register_hook(_refuse_deterministic_backward)
    return out, lse


def _refuse_deterministic_backward(_gradient: Any) -> None:
    assert not _flag("FLAGS_cudnn_deterministic"), "backward is not deterministic for head_dim above 256"
