"""The mask as the backward pass takes it."""

from opmatrix_fakes import names
from opmatrix_fakes.attention import cute
from opmatrix_fakes.attention.cute import FlashMaskInfoPaddle

__opmatrix_fake__ = True
__all__ = ["FlashMaskInfoPaddle"]
__all__ += names.declare(globals(), cute.MASK_HELPERS)
