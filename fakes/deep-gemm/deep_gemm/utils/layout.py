"""Helpers that lay scales out as the kernels read them."""

import deep_gemm_cpp

from opmatrix_fakes import names

__opmatrix_fake__ = True

get_tma_aligned_size = deep_gemm_cpp.get_tma_aligned_size
get_mn_major_tma_aligned_tensor = deep_gemm_cpp.get_mn_major_tma_aligned_tensor
get_mn_major_tma_aligned_packed_ue8m0_tensor = deep_gemm_cpp.get_mn_major_tma_aligned_packed_ue8m0_tensor
set_mk_alignment_for_contiguous_layout = deep_gemm_cpp.set_mk_alignment_for_contiguous_layout
get_mk_alignment_for_contiguous_layout = deep_gemm_cpp.get_mk_alignment_for_contiguous_layout
get_m_alignment_for_contiguous_layout = get_mk_alignment_for_contiguous_layout
get_k_alignment_for_contiguous_layout = get_mk_alignment_for_contiguous_layout

names.declare(
    globals(),
    "get_k_grouped_mn_major_tma_aligned_packed_ue8m0_tensor get_theoretical_mk_alignment_for_contiguous_layout",
    owner="deep_gemm",
)
