"""The mask as FA4's backward takes it."""

from dataclasses import dataclass
from typing import Any

from opmatrix_fakes.unmodelled import unmodelled

__opmatrix_fake__ = True
__all__ = ["FlashMaskInfoPaddle", "prepare_block_maxmin"]


@dataclass
class FlashMaskInfoPaddle:
    is_causal: bool
    startend_row_indices: Any
    # The real kernels keep each tile's extreme indices here. The fakes find them anew.
    LTS_nblock_max: Any = None
    LTS_nblock_min: Any = None
    LTE_nblock_max: Any = None
    LTE_nblock_min: Any = None
    UTS_nblock_max: Any = None
    UTS_nblock_min: Any = None
    UTE_nblock_max: Any = None
    UTE_nblock_min: Any = None
    valid_block_count: Any = None


build_flashmask_block_lists = unmodelled(f"{__name__}.build_flashmask_block_lists")
compute_flashmask_block_lists = unmodelled(f"{__name__}.compute_flashmask_block_lists")
is_flashmask_enabled = unmodelled(f"{__name__}.is_flashmask_enabled")
prepare_block_maxmin = unmodelled(f"{__name__}.prepare_block_maxmin")
reduce_block_count = unmodelled(f"{__name__}.reduce_block_count")
to_cute_flashmask_info = unmodelled(f"{__name__}.to_cute_flashmask_info")
