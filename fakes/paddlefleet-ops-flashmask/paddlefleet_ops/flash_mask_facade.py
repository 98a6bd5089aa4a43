"""Fake of the attention facade over flashmask. The fallback that flashmask lacks is here. Never gated."""

import importlib
import sys
from typing import Any

import paddle

from opmatrix_fakes.attention import cute

__opmatrix_fake__ = True
__all__ = ["flash_attention", "flashmask_attention", "get_fa_version", "needs_value_padding", "uses_cutedsl_backend"]

_root: Any = sys.modules[__name__.rpartition(".")[0]]
_builtin = importlib.import_module("paddle.nn.functional.flash_attention")
is_flash_mask_available = _root.is_flash_mask_available
# opmatrix reads here which provider is behind the facade.
_flashmask_attention = (_root.flashmask if is_flash_mask_available() else _builtin).flashmask_attention


def get_fa_version(head_dim: int, head_dim_v: int | None = None, startend_row_indices: Any = None) -> int:
    """The flag's version, or 2 where flashmask has no kernel."""
    version: int = paddle.get_flags(["FLAGS_flash_attn_version"])["FLAGS_flash_attn_version"]
    if version not in (2, 3, 4):
        raise ValueError(f"Invalid flash attention version: {version}")
    dims = (head_dim, head_dim, head_dim if head_dim_v is None else head_dim_v)
    return version if is_flash_mask_available() and (cute.is_usual(dims) or dims in cute.LARGE_DIMS) else 2


def uses_cutedsl_backend(fa_version: int) -> bool:
    return fa_version in (3, 4)


def needs_value_padding(fa_version: int, head_dim: int, head_dim_v: int) -> bool:
    native = [(192, 128), (576, 512)] * uses_cutedsl_backend(fa_version)
    return head_dim != head_dim_v and (head_dim, head_dim_v) not in native


def flashmask_attention(query: Any, key: Any, value: Any, startend_row_indices: Any = None, **options: Any) -> Any:
    version = get_fa_version(query.shape[-1], value.shape[-1])
    if not uses_cutedsl_backend(version) and options.pop("learnable_sink", None) is not None:
        # Upstream's own refusal, and no limit of the fake.
        raise NotImplementedError("learnable_sink needs flashmask, which does not serve this call.")
    function = _flashmask_attention if uses_cutedsl_backend(version) else _builtin.flashmask_attention
    result = function(query, key, _padded(value, query, version), startend_row_indices, **options)
    if not options.get("return_softmax_lse"):
        return result[..., : value.shape[-1]]
    # As upstream, this fails with more than one head.
    return [result[0][..., : value.shape[-1]], result[1].reshape(query.shape[:2])]


def flash_attention(
    query: Any,
    key: Any,
    value: Any,
    dropout: float = 0.0,
    causal: bool = False,
    return_softmax: bool = False,
    **options: Any,
) -> tuple[Any, Any]:
    version = get_fa_version(query.shape[-1], value.shape[-1])
    if not uses_cutedsl_backend(version):
        padded = _padded(value, query, version)
        out, softmax = _builtin.flash_attention(query, key, padded, dropout, causal, return_softmax, **options)
        return out[..., : value.shape[-1]], softmax
    if return_softmax or (dropout and options.get("training", True)):
        raise NotImplementedError("flashmask has no dropout, and does not return the softmax.")
    return flashmask_attention(query, key, value, causal=causal, softmax_scale=options.get("softmax_scale")), None


def _padded(value: Any, query: Any, version: int) -> Any:
    if not needs_value_padding(version, query.shape[-1], value.shape[-1]):
        return value
    return paddle.concat([value, paddle.zeros([*value.shape[:3], query.shape[-1] - value.shape[-1]], value.dtype)], -1)
