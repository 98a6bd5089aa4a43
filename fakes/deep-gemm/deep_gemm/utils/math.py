"""Quantisation helpers. The real ones are Python, so they have signatures and refuse with AssertionError."""

from importlib import import_module
from typing import Any

from opmatrix_fakes import names

__opmatrix_fake__ = True
__all__ = [
    "align",
    "ceil_div",
    "ceil_to_ue8m0",
    "pack_ue8m0_to_int",
    "per_block_cast_to_fp8",
    "per_channel_cast_to_fp8",
    "per_token_cast_to_fp8",
    "unpack_ue8m0_from_int",
]
__all__ += names.declare(
    globals(), "cast_back_from_fp4 per_custom_dims_cast_to_fp8 per_token_cast_to_fp4 transpose_packed_fp4", "deep_gemm"
)


def _casts() -> Any:
    return import_module("opmatrix_fakes.gemm.casts")


def ceil_div(x: int, y: int) -> int:
    return -(-x // y)


def align(x: int, y: int) -> int:
    return x + -x % y


def ceil_to_ue8m0(x: Any) -> Any:
    return _casts().round_scales_up(x)


def pack_ue8m0_to_int(x: Any) -> Any:
    return _casts().pack(x)


def unpack_ue8m0_from_int(packed_sf: Any) -> Any:
    return _casts().unpack(packed_sf)


def per_token_cast_to_fp8(x: Any, use_ue8m0: bool, gran_k: int = 128, use_packed_ue8m0: bool = False) -> Any:
    codes, scales = _casts().cast(x, 1, gran_k, use_ue8m0)
    return codes, pack_ue8m0_to_int(scales) if use_packed_ue8m0 else scales


def per_block_cast_to_fp8(x: Any, use_ue8m0: bool, gran_k: int = 128) -> Any:
    return _casts().cast(x, gran_k, gran_k, use_ue8m0)


def per_channel_cast_to_fp8(x: Any, use_ue8m0: bool, gran_k: int = 128) -> Any:
    assert x.shape[0] % gran_k == 0
    return _casts().cast(x, gran_k, 1, use_ue8m0)
