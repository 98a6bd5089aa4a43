"""CUDA helpers for context parallelism."""

from opmatrix_fakes.unmodelled import unmodelled

__opmatrix_fake__ = True
__all__ = ["accum_zero_axis1_kv", "bshd_slice_contiguous_kv"]

accum_zero_axis1_kv = unmodelled("flash_mask.utils.accum_zero_axis1_kv")
bshd_slice_contiguous_kv = unmodelled("flash_mask.utils.bshd_slice_contiguous_kv")
