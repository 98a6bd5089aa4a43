"""A fake of flashmask, the successor of flash_mask. It reads no version flag, and never falls back."""

from typing import Any

from opmatrix_fakes import names

__opmatrix_fake__ = True
__all__ = ["flashmask_attention"]

_import_error: ImportError | None = None
try:
    from .cute import interface as _interface
except ImportError as error:
    # As upstream, the package still imports without cutlass, and says so on stdout.
    _import_error = error
    print(f"[WARNING] flashmask: no frontend could be imported. paddle: {error}")

names.submodule(globals(), "utils", "accum_zero_axis1_kv bshd_slice_contiguous_kv")
names.submodule(names.submodule(globals(), "overlap"), "overlap_runtime", "sr_order_mask")
names.submodule(globals(), "backend", exported="framework_of")


def flashmask_attention(query: Any, key: Any, value: Any, *args: Any, **kwargs: Any) -> Any:
    if _import_error:
        raise ImportError("flashmask's paddle frontend did not import") from _import_error
    return _interface.flashmask_attention(query, key, value, *args, **kwargs)
