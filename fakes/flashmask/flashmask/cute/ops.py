"""The two passes alone, without autograd. Options that only tune them are ignored."""

from typing import Any

from opmatrix_fakes import names
from opmatrix_fakes.attention import cute

__opmatrix_fake__ = True
__path__: list[str] = []


def _flash_attn_fwd(
    q: Any,
    k: Any,
    v: Any,
    softmax_scale: float | None = None,
    causal: bool = False,
    window_size_left: int | None = None,
    window_size_right: int | None = None,
    learnable_sink: Any = None,
    m_block_size: int = 128,
    n_block_size: int = 128,
    num_threads: int = 384,
    num_splits: int | None = None,
    pack_gqa: bool | None = None,
    _compute_capability: int | None = None,
    block_sparse_tensors: Any = None,
    return_lse: bool = False,
    out: Any = None,
    lse: Any = None,
    startend_row_indices: Any = None,
    block_logit: Any = None,
    block_size: int = 64,
    block_bos: Any = None,
    group: Any = None,
    seqlen_meta: Any = None,
    workspace: Any = None,
    block_list: Any = None,
) -> tuple[Any, Any]:
    cute.leave_out(
        f"{__name__}._flash_attn_fwd",
        group,
        window_size_left=window_size_left,
        window_size_right=window_size_right,
        _compute_capability=_compute_capability,
        block_sparse_tensors=block_sparse_tensors,
        block_logit=block_logit,
        block_bos=block_bos,
        seqlen_meta=seqlen_meta,
        workspace=workspace,
        block_list=block_list,
    )
    cute.check_bare_mask(startend_row_indices, q, k, causal, four_columns=True)
    return cute.forward(
        cute.call(q, k, v, startend_row_indices, causal, softmax_scale, learnable_sink, any_sink=True),
        return_lse,
        out,
        lse,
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
    learnable_sink: Any = None,
    deterministic: bool = False,
    kv_postprocess_start: int | None = None,
    kv_postprocess_end: int | None = None,
    group: Any = None,
) -> tuple[Any, Any, Any, Any]:
    name = f"{__name__}._flash_attn_bwd"
    cute.leave_out(name, group, kv_postprocess_start=kv_postprocess_start, kv_postprocess_end=kv_postprocess_end)
    indices = cute.indices_of(flashmask_info, causal, name)
    cute.check_bare_mask(indices, q, k, causal, four_columns=True)
    return cute.backward(
        cute.call(q, k, v, indices, causal, softmax_scale, learnable_sink, any_sink=True), out, dout, lse
    )


names.submodule(globals(), "fwd", _flash_attn_fwd=_flash_attn_fwd)
names.submodule(globals(), "bwd", _flash_attn_bwd=_flash_attn_bwd)
