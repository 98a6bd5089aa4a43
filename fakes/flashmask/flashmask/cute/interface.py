"""The old import path. It only passes names on."""

from opmatrix_fakes import names

from ..frontend.paddle import FlashMaskFunc, flashmask_attention
from .ops import _flash_attn_bwd, _flash_attn_fwd

__opmatrix_fake__ = True
__all__ = ["FlashMaskFunc", "_flash_attn_bwd", "_flash_attn_fwd", "flashmask_attention"]
__all__ += names.declare(globals(), "BwdConfig maybe_contiguous num_splits_heuristic")
