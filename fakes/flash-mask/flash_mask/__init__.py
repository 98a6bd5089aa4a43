"""A fake of flash_mask as PaddleFleet builds it: FA4 only."""

import contextlib

__opmatrix_fake__ = True
__all__: list[str] = []

# The real package says this on stdout whenever it was built without its FA3 extension.
print("[WARNING] flash_mask.so not found, FA3 custom ops not available")

# Without cutlass the package still imports, and merely lacks its functions.
with contextlib.suppress(ImportError):
    from .cute import flash_attention
    from .interface import flash_attn_combine, flash_attn_func, flash_attn_varlen_func, flashmask_attention

    __all__ += ["flash_attention", "flashmask_attention"]
    __all__ += ["flash_attn_combine", "flash_attn_func", "flash_attn_varlen_func"]

if not __all__:
    print("[WARNING] flash_mask: neither FA3 nor FA4 is available. Check your installation.")
