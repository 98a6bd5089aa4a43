"""What each generation of PaddleFleet's operator package holds beside the three operators."""

from typing import NamedTuple

__opmatrix_fake__ = True


class Library(NamedTuple):
    """A vendored library, and the gate that `is_<flag>_available` reports."""

    name: str
    # Compute capability majors.
    majors: range = range(1, 100)
    cuda: tuple[int, int] = (0, 0)
    python: tuple[int, int] = (0, 0)
    # Where Paddle's torch proxy is turned on, and left on.
    proxy_scope: tuple[str, ...] = ()
    flag: str = ""


FROM_HOPPER, FROM_BLACKWELL = range(9, 100), range(10, 100)

DEEP_GEMM = Library("deep_gemm", FROM_HOPPER, proxy_scope=("deep_gemm", "triton"))
DEEP_EP = Library("deep_ep", FROM_HOPPER, proxy_scope=("deep_ep",))

_SONICMOE = Library("sonicmoe", FROM_HOPPER, (12, 9), (3, 12), ("sonicmoe", "quack", "triton"), flag="sonic_moe")
_HYBRID_EP = Library("hybrid_ep", FROM_HOPPER, (12, 9), proxy_scope=("hybrid_ep",))
_CUDNN = Library("cudnn", python=(3, 12), proxy_scope=("cudnn",), flag="cudnn_frontend")

_CUSTOM_OPS = """
    count_cumsum filter_scores filter_scores_grad merge_subbatch_cast router_metadata
    fuse_stack_fp8_quant fuse_stack_transpose_fp8_quant fuse_transpose_split_fp8_quant fuse_weighted_swiglu_fp8_quant
    fused_apply_rotary_pos_emb_vision fused_swiglu_bwd fused_swiglu_scale fused_swiglu_scale_bwd
    tokens_unzip_gather tokens_unzip_slice tokens_unzip_stable
    tokens_zip_prob tokens_zip_prob_seq_subbatch tokens_zip_unique_add tokens_zip_unique_add_subbatch
"""
_NEW_CUSTOM_OPS = f"""{_CUSTOM_OPS}
    fuse_weighted_swiglu_fp8_quant_clamp fused_swiglu_scale_clamp fused_swiglu_scale_clamp_bwd
    fused_swiglu_weighted_clamp_bwd fused_swiglu_probs_bwd paddlefleet_fused_swiglu_probs_bwd
"""
_LATE_CUSTOM_OPS = f"""{_NEW_CUSTOM_OPS}
    w4a8_dequantize_1x32 w4a8_quantize_1x32 w4a8_stack_quantize_1x32 w4a8_weighted_swiglu_quantize_1x32
"""

# The root's `utils`, less the two that are modelled. The root has these too.
UTILITIES = "ModuleContext clean_module_namespace get_nvshmem_host_lib_path import_custom_ops patch_module_namespace"


class Contents(NamedTuple):
    libraries: tuple[Library, ...]
    custom_ops: str = _CUSTOM_OPS
    # It later moved to paddlefleet's Python half.
    has_triton_ops: bool = False


EARLY = Contents((_SONICMOE._replace(majors=range(9, 10)),))
OLD = Contents((_SONICMOE,), has_triton_ops=True)
TRANSITIONAL = EARLY._replace(has_triton_ops=True)
NEW = Contents((_HYBRID_EP, _SONICMOE._replace(majors=FROM_BLACKWELL), _CUDNN), _NEW_CUSTOM_OPS)
LATE = Contents(
    (
        _HYBRID_EP,
        _SONICMOE._replace(majors=FROM_BLACKWELL, proxy_scope=()),
        Library("flash_mla", FROM_HOPPER, proxy_scope=("flash_mla",)),
        Library("fast_hadamard_transform"),
        Library("deep_select", FROM_BLACKWELL, (12, 9)),
        _CUDNN,
    ),
    _LATE_CUSTOM_OPS,
)
