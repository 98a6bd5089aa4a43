"""The names in upstream's packages, as read in their source. The entries of the catalog choose among them.

A table leads from a module or class, by its path below the package, to its members. `name/` is a module whose own
members are not listed, `name?` is in some builds only, and `*` stands for any other name.
"""

from __future__ import annotations

from collections.abc import Mapping

Names = Mapping[str, str]


def merged(*tables: Names) -> Names:
    return {key: " ".join(table.get(key, "") for table in tables) for table in tables for key in table}


def perhaps(table: Names) -> Names:
    return {key: " ".join(f"{name.rstrip('?')}?" for name in members.split()) for key, members in table.items()}


UTILITIES = """
    HardwareIncompatibleBlocker ModuleContext clean_module_namespace get_cuda_version get_nvshmem_host_lib_path
    import_custom_ops patch_module_namespace
"""
ROOT_PACKAGE = {
    "": f"""{UTILITIES} blocked_import_messages cuda_capability logger ops_dir rr_attn_estimate_triton_func
        deep_ep_cpp/? deep_gemm_cpp/? hybrid_ep_cpp/? quack/?
    """,
    "utils": UTILITIES,
}
# The top of the package, wherever its root lies.
PACKAGE_TOP = {"": "__version__ version/", "_extensions": "flashmask/ ops/"}

CUSTOM_OPS = """
    count_cumsum filter_scores filter_scores_grad merge_subbatch_cast router_metadata
    fuse_stack_fp8_quant fuse_stack_transpose_fp8_quant fuse_transpose_split_fp8_quant fuse_weighted_swiglu_fp8_quant
    fused_apply_rotary_pos_emb_vision fused_swiglu_scale fused_swiglu_scale_bwd
    tokens_unzip_gather tokens_unzip_slice tokens_unzip_stable
    tokens_zip_prob tokens_zip_prob_seq_subbatch tokens_zip_unique_add tokens_zip_unique_add_subbatch
"""
CLAMPED_OPS = """
    fuse_weighted_swiglu_fp8_quant_clamp fused_swiglu_scale_clamp fused_swiglu_scale_clamp_bwd
    fused_swiglu_weighted_clamp_bwd fused_swiglu_probs_bwd paddlefleet_fused_swiglu_probs_bwd
"""
W4A8_OPS = "w4a8_dequantize_1x32 w4a8_quantize_1x32 w4a8_stack_quantize_1x32 w4a8_weighted_swiglu_quantize_1x32"


def _deep_gemm(kernels: str, math: str = "", layout: str = "", utilities: str = "") -> Names:
    """The package passes on all that its utils have."""
    helpers = f"{math} {layout} {utilities}"
    return {"": f"{kernels} {helpers}", "utils": helpers, "utils.math": math, "utils.layout": layout}


# Which commit of its DeepGEMM fork a release carries is not on record. So its dates give a range of versions.
_GEMM_2_1 = _deep_gemm(
    """__version__? testing/ get_num_sms set_num_sms get_tc_util set_tc_util einsum transform_sf_into_required_layout
    fp8_gemm_nt fp8_gemm_nn fp8_gemm_tn fp8_gemm_tt bf16_gemm_nt bf16_gemm_nn bf16_gemm_tn bf16_gemm_tt
    cublaslt_gemm_nt cublaslt_gemm_nn cublaslt_gemm_tn cublaslt_gemm_tt get_paged_mqa_logits_metadata
    m_grouped_fp8_gemm_nt_contiguous m_grouped_fp8_gemm_nn_contiguous m_grouped_fp8_gemm_nt_masked
    k_grouped_fp8_gemm_nt_contiguous k_grouped_fp8_gemm_tn_contiguous
    m_grouped_bf16_gemm_nt_contiguous m_grouped_bf16_gemm_nt_masked deep_gemm_cpp/? envs/? math/ layout/
    """,
    math="""align ceil_div ceil_to_ue8m0
    per_block_cast_to_fp8 per_channel_cast_to_fp8 per_custom_dims_cast_to_fp8 per_token_cast_to_fp8
    """,
    layout="""get_tma_aligned_size get_mn_major_tma_aligned_tensor get_mn_major_tma_aligned_packed_ue8m0_tensor
    get_k_grouped_mn_major_tma_aligned_packed_ue8m0_tensor
    get_mk_alignment_for_contiguous_layout get_m_alignment_for_contiguous_layout get_k_alignment_for_contiguous_layout
    """,
)
_GEMM_UNTIL_2_6 = _deep_gemm("""
    fp8_gemm_nt_skip_head_mid fp8_mqa_logits fp8_paged_mqa_logits
    fp8_m_grouped_gemm_nt_masked bf16_m_grouped_gemm_nt_masked
""")
_GEMM_2_2 = _deep_gemm("legacy/ fp8_einsum k_grouped_bf16_gemm_tn_contiguous m_grouped_bf16_gemm_nn_contiguous")
_GEMM_2_5 = _deep_gemm(
    """fp8_fp4_gemm_nt fp8_fp4_gemm_nn fp8_fp4_gemm_tn fp8_fp4_gemm_tt fp8_fp4_mqa_logits fp8_fp4_paged_mqa_logits
    m_grouped_fp8_fp4_gemm_nt_contiguous m_grouped_fp8_fp4_gemm_nn_contiguous m_grouped_fp8_fp4_gemm_nt_masked
    mega/ SymmBuffer fp8_fp4_mega_moe get_symm_buffer_for_mega_moe transform_weights_for_mega_moe
    tf32_hc_prenorm_gemm get_pdl set_pdl set_block_size_multiple_of set_ignore_compile_dims
    """,
    math="cast_back_from_fp4 pack_ue8m0_to_int per_token_cast_to_fp4 transpose_packed_fp4 unpack_ue8m0_from_int",
    layout="get_theoretical_mk_alignment_for_contiguous_layout set_mk_alignment_for_contiguous_layout",
    utilities="dist/ init_dist uneven_all_gather",
)
_GEMM_2_6 = _deep_gemm("bf16_mega_moe get_block_m_for_mega_moe")
_GEMM_2_8 = _deep_gemm("""
    shutdown use_deterministic_algorithms cublaslt_nvfp4_gemm_nt batched_syrk batched_symm bf16_mega_gate mega_mhc
    fp4_gemm_nt m_grouped_fp4_gemm_nt_contiguous m_grouped_fp4_gemm_nt_masked k_grouped_fp4_gemm_nt_contiguous
    get_mqa_logits_metadata get_sparse_mqa_logits_metadata get_paged_sparse_mqa_logits_metadata
    fp8_fp4_sparse_mqa_logits fp8_fp4_paged_sparse_mqa_logits epilogue/ locality_domain/
    get_num_locality_domains is_localization_available localize is_localized destroy_localizer
""")
DEEP_GEMM_EARLY = merged(_GEMM_2_1, _GEMM_UNTIL_2_6, perhaps(_GEMM_2_2), perhaps(_GEMM_2_5))
DEEP_GEMM = merged(DEEP_GEMM_EARLY, _GEMM_2_2)
DEEP_GEMM_LATE = merged(DEEP_GEMM, _GEMM_2_5, perhaps(_GEMM_2_6))
DEEP_GEMM_LATEST = merged(_GEMM_2_1, _GEMM_2_2, _GEMM_2_5, perhaps(merged(_GEMM_UNTIL_2_6, _GEMM_2_6, _GEMM_2_8)))

_BUFFER = """
    capture clean_low_latency_buffer combine destroy dispatch get_combine_config get_comm_stream get_dispatch_config
    get_dispatch_layout get_local_buffer_tensor get_low_latency_rdma_size_hint get_next_low_latency_combine_buffer
    internode_combine internode_dispatch is_sm90_compiled low_latency_combine low_latency_dispatch set_num_sms
    low_latency_clean_mask_buffer? low_latency_query_mask_buffer? low_latency_update_mask_buffer?
    enable_shrink? explicitly_destroy group group_size low_latency_mode num_nvl_bytes num_rdma_bytes num_sms
    nvshmem_qp_depth? rank runtime
"""
_EVENT = "calc_stream_wait comm_stream_wait current_stream_wait event extra_tensors"
DEEP_EP = {
    "": "get_event_from_comm_stream topk_idx_t",
    "Buffer": _BUFFER,
    "Config": "get_nvl_buffer_size_hint get_rdma_buffer_size_hint *",
    "EventOverlap": _EVENT,
    "buffer": "*",
    "buffer.Buffer": _BUFFER,
    "utils": "EventHandle check_nvlink_connections get_event_from_comm_stream",
    "utils.EventOverlap": _EVENT,
}

_PASSES = "_flash_attn_bwd _flash_attn_fwd"
_CUTE_UTILITIES = {"cute.flashmask_utils": "FlashMaskInfoPaddle prepare_block_maxmin *"}
_CONTEXT_PARALLEL = {"utils": "accum_zero_axis1_kv bshd_slice_contiguous_kv"}
_CUTE_MODULES = """
    barrier/ blackwell_helpers/ block_info/ block_sparse_utils/ block_sparsity/ copy_utils/ cute_dsl_utils/
    flash_bwd_postprocess/ flash_bwd_preprocess/ flash_bwd_sm100/ flash_bwd_sm90/ flash_fwd/ flash_fwd_combine/
    flash_fwd_sm100/ mask/ named_barrier/ pack_gqa/ pipeline/ seqlen_info/ softmax/ tile_scheduler/ utils/
    ampere_helpers/? fast_math/? hopper_helpers/? mma_sm100_desc/? paged_kv/?
    flash_bwd_sink/? flash_bwd_sm100_bigd/? flash_fwd_sm90/? layout_utils/? cute_compile_patched __version__
"""
_VARLEN = "flash_attn_combine flash_attn_func flash_attn_varlen_func"
FLASH_MASK = merged(
    {
        "": "flash_attention flashmask_attention",
        "cute": f"{_CUTE_MODULES} compute_block_sparsity/ flash_bwd/ flash_attention flashmask_attention",
        "cute.interface": f"""{_PASSES} {_VARLEN} flash_attention flashmask_attention BwdConfig?
            FlashAttnFunc FlashAttnVarlenFunc FlashMaskFunc FlashMaskInfoPaddle maybe_contiguous num_splits_heuristic
            paddle2cute_dtype_map
        """,
    },
    _CUTE_UTILITIES,
    perhaps({"": f"{_VARLEN} flash_attn_v4/ interface/ utils/"}),
)
FLASH_MASK_LATE = merged(FLASH_MASK, _CONTEXT_PARALLEL, {"": f"{_VARLEN} flash_attn_v4/ interface/"})
FLASHMASK = merged(
    {
        "": "flashmask_attention framework_of backend/ distributed/ overlap/?",
        "cute": f"{_CUTE_MODULES} flashmask_attention flash_fwd_decode_sm100/? tensormap_utils/?",
        "cute.interface": f"""{_PASSES} flashmask_attention BwdConfig FlashMaskFunc maybe_contiguous
            num_splits_heuristic
        """,
        "cute.ops": f"{_PASSES} FwdWorkspace? _common/ bwd/ combine/ fwd/ decode/? workspace/?",
        "frontend": "torch/",
        "frontend.paddle": "FlashMaskFunc flashmask_attention autograd/",
    },
    _CUTE_UTILITIES,
    _CONTEXT_PARALLEL,
)

_FACADE = "flash_attention flashmask_attention is_flash_mask_available"
FACADE = {"flash_mask_facade": f"{_FACADE} get_fa_version?"}
FACADE_LATEST = {"flash_mask_facade": f"{_FACADE} get_fa_version needs_value_padding uses_cutedsl_backend"}
FACADE_LATE = merged(
    FACADE_LATEST, {"flash_mask_facade": "FA3_BACKEND_CHOICES FLASHMASK_FA3_USE_CUTEDSL? set_fa3_backend"}
)
