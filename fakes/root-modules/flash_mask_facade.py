"""Fake of PaddleFleet's attention facade: flash_mask where the package has it, else Paddle's built-in. Never gated."""

import importlib
import inspect
import sys
from collections.abc import Callable
from typing import Any

import paddle

__opmatrix_fake__ = True
__all__ = ["flash_attention", "flashmask_attention", "get_fa_version"]

_root: Any = sys.modules[__name__.rpartition(".")[0]]
# From 0.4 on the facade picks a library at each call, and flash_mask serves FA3 unless told otherwise.
_IS_LATE = not _root.__version__.startswith("0.3.")
_fa3_backend: str | None = None
is_flash_mask_available = _root.is_flash_mask_available


def _function(name: str, from_flash_mask: bool) -> Callable[..., Any]:
    module = importlib.import_module(
        f"{_root.__name__}.flash_mask" if from_flash_mask else "paddle.nn.functional.flash_attention"
    )
    if not hasattr(module, name):
        # flash_mask has swallowed the error of its kernels' import, which this brings out.
        module = importlib.import_module(f"{_root.__name__}.flash_mask.cute.interface")
    function: Callable[..., Any] = getattr(module, name)
    return function


# opmatrix reads here which provider is behind the facade.
_flashmask_attention = _function("flashmask_attention", from_flash_mask=False)
try:
    _flashmask_attention = _function("flashmask_attention", is_flash_mask_available())
    _flash_attention = _function("flash_attention", is_flash_mask_available())
except ImportError:
    if not _IS_LATE:
        raise


def get_fa_version(head_dim: int, head_dim_v: int | None = None, startend_row_indices: Any = None) -> int:
    """The flag's version, or 2 where that version has no kernel. The flag itself stays as it is."""
    flags = paddle.get_flags(["FLAGS_flash_attn_version", "FLAGS_cudnn_deterministic"])
    version: int = flags["FLAGS_flash_attn_version"]
    deterministic = flags["FLAGS_cudnn_deterministic"]
    if _IS_LATE and version not in (2, 3, 4):
        raise ValueError(f"Invalid flash attention version: {version}")
    if not _uses_cutedsl_backend(version):
        return 2 if version == 3 and deterministic and head_dim > 128 else version

    dims = (head_dim, head_dim if head_dim_v is None else head_dim_v)
    served = max(dims) <= 128 or dims in [(192, 128), (256, 256)]
    if version == 4:
        four_columns = startend_row_indices is not None and startend_row_indices.shape[-1] == 4
        served = (served or (dims in [(512, 512), (576, 512)] and not deterministic)) and not four_columns
    return version if served and (not _IS_LATE or is_flash_mask_available()) else 2


def flashmask_attention(
    query: Any,
    key: Any,
    value: Any,
    startend_row_indices: Any = None,
    *,
    dropout: float = 0.0,
    causal: bool = False,
    window_size: int | tuple[int, int] | None = None,
    return_softmax_lse: bool = False,
    return_seed_offset: bool = False,
    fixed_seed_offset: Any = None,
    rng_name: str = "",
    training: bool = True,
    name: str | None = None,
    softmax_scale: float | None = None,
    block_mask: Any = None,
    use_varlen: bool = False,
    learnable_sink: Any = None,
) -> Any:
    version = get_fa_version(query.shape[-1], value.shape[-1], startend_row_indices)
    function = _function("flashmask_attention", _uses_cutedsl_backend(version)) if _IS_LATE else _flashmask_attention
    extras: dict[str, Any] = {}
    if use_varlen:
        assert "use_varlen" in inspect.signature(function).parameters, "this flash_mask does not support use_varlen"
        extras["use_varlen"] = True
    if learnable_sink is not None:
        if "learnable_sink" not in inspect.signature(function).parameters:
            # Upstream's own refusal, and no limit of the fake.
            raise NotImplementedError("learnable_sink needs FA4, which this device or this flash_mask lacks.")
        extras["learnable_sink"] = learnable_sink
    result = function(
        query=query,
        key=key,
        value=_padded(value, query, version),
        # As upstream, this fails on None.
        startend_row_indices=startend_row_indices.clone(),
        dropout=dropout,
        causal=causal,
        window_size=window_size,
        return_softmax_lse=return_softmax_lse,
        return_seed_offset=return_seed_offset,
        fixed_seed_offset=fixed_seed_offset,
        rng_name=rng_name,
        training=training,
        name=name,
        softmax_scale=softmax_scale,
        block_mask=block_mask,
        **extras,
    )
    if not return_softmax_lse:
        return _trimmed(result, value)
    out, lse = result
    # As upstream, this fails with more than one head.
    return [_trimmed(out, value), lse.reshape(query.shape[:2])]


def flash_attention(
    query: Any,
    key: Any,
    value: Any,
    dropout: float = 0.0,
    causal: bool = False,
    return_softmax: bool = False,
    *,
    fixed_seed_offset: Any = None,
    rng_name: str = "",
    training: bool = True,
    name: str | None = None,
    softmax_scale: float | None = None,
) -> tuple[Any, Any]:
    version = get_fa_version(query.shape[-1], value.shape[-1])
    function = _function("flash_attention", _uses_cutedsl_backend(version)) if _IS_LATE else _flash_attention
    out, softmax = function(
        query=query,
        key=key,
        value=_padded(value, query, version),
        dropout=dropout,
        causal=causal,
        return_softmax=return_softmax,
        fixed_seed_offset=fixed_seed_offset,
        rng_name=rng_name,
        training=training,
        name=name,
        softmax_scale=softmax_scale,
    )
    return _trimmed(out, value), softmax


def _uses_cutedsl_backend(fa_version: int) -> bool:
    return fa_version == 4 or (fa_version == 3 and _IS_LATE and _fa3_backend != "cpp")


def _needs_value_padding(fa_version: int, head_dim: int, head_dim_v: int) -> bool:
    native = [(192, 128)] * _uses_cutedsl_backend(fa_version) + [(576, 512)] * (fa_version == 4)
    return head_dim != head_dim_v and (head_dim, head_dim_v) not in native


def _padded(value: Any, query: Any, version: int) -> Any:
    batches, keys, heads, dim = value.shape
    if not _needs_value_padding(version, query.shape[-1], dim):
        return value
    # As upstream before 0.4, the padding has a row for each query, which fails unless there are as many keys.
    zeros = paddle.zeros([batches, keys if _IS_LATE else query.shape[1], heads, query.shape[-1] - dim], value.dtype)
    return paddle.concat([value, zeros], axis=-1)


def _trimmed(out: Any, value: Any) -> Any:
    return out if out.shape[-1] == value.shape[-1] else out[..., : value.shape[-1]].contiguous()


if _IS_LATE:
    __all__ += ["FA3_BACKEND_CHOICES", "needs_value_padding", "set_fa3_backend", "uses_cutedsl_backend"]
    FA3_BACKEND_CHOICES = ("cutedsl", "cpp")
    needs_value_padding, uses_cutedsl_backend = _needs_value_padding, _uses_cutedsl_backend

    def set_fa3_backend(backend: str) -> None:
        global _fa3_backend
        if backend not in FA3_BACKEND_CHOICES:
            raise ValueError(f"unknown FA3 backend {backend!r}: choose from {FA3_BACKEND_CHOICES}")
        if _fa3_backend not in (None, backend):
            raise ValueError(f"the FA3 backend cannot change within a process, and is {_fa3_backend!r} already")
        _fa3_backend = backend
