"""The low-precision kernels that a GPU build of Paddle has and a CPU build lacks: compute in float32, round once.

No operation is written here. Paddle names the kernel and the type that it misses, and the same call is made again.
"""

from __future__ import annotations

import functools
import importlib
import re
from collections.abc import Callable, Iterator
from typing import Any

import paddle

Tensor = paddle.Tensor
_cast, _assign_out = paddle.base.core.eager.ops.cast, paddle.base.core.eager.ops.assign_out_

_HALVES = {"bfloat16": paddle.bfloat16, "float16": paddle.float16}
_FP8 = {"float8_e4m3fn": paddle.float8_e4m3fn, "float8_e5m2": paddle.float8_e5m2}
_NARROW = {**_HALVES, **_FP8}
_NAMES = {dtype: name for name, dtype in _NARROW.items()}
_WIDE = (paddle.float32, paddle.float64)

# In paddle.base.core.eager. They call kernels natively, and cannot be run twice.
BACKWARD_PASSES = ("run_backward", "run_partial_grad")

_NO_TYPE = re.compile(r"kernel with key \(CPU, [^,]*, (\w+)\) of kernel `(\w+)` is not registered")
_NO_KERNEL = re.compile(r"The kernel `(\w+)` is not registered")
# A GPU has nearly every kernel in 16 bits. In FP8 it moves values about, and has next to no arithmetic.
_NOT_IN_HALVES = re.compile(r"cholesky|determinant|eig|fft|inverse|lstsq|lu($|_)|matrix_|qr|slogdet|svd|(\w+_)?solve")
_IN_FP8 = re.compile(
    r"(empty_like|expand|full_like|gather|gather_nd|index_elementwise_\w+|index_put|index_select|mean|numel|scale"
    r"|set_value\w*|shape\w*|split\w*|stack|tile|uniform|unstack)(_grad)?$"
)
# The CPU has these in 16 bits, but rounds a Python number or a partial sum on the way, which a GPU does not.
_ROUNDS_EARLY = re.compile(r"(add_n|expand|mean_all|multiply|scale|subtract)_?$|__r?(add|sub|mul|div|truediv)__")


def compute(name: str, real: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    """Call the native operation or Tensor method `name` as a GPU would run it."""
    if name == "cast":
        return _exact_cast(*args, **kwargs) if isinstance(args[0], Tensor) else real(*args, **kwargs)
    tensors = list(tensors_in((*args, *kwargs.values())))
    if tensors and _NAMES.get(tensors[0].dtype) in _HALVES:
        named = dict(zip(_optimisers().get(name, ()), args, strict=False))
        if isinstance(named.get("master_param"), Tensor):
            return _step_master(real, named)
        if _is_unfit(name, tensors):
            return _in_float32(name, real, tensors[0].dtype, args, kwargs)
    try:
        return real(*args, **kwargs)
    except RuntimeError as error:
        if absent := _NO_KERNEL.search(str(error)):
            raise _not_modelled(absent[1]) from None
        missing = _NO_TYPE.search(str(error))
        if missing is None or not _on_a_gpu(kernel=missing[2], dtype=missing[1]):
            raise
    if name in BACKWARD_PASSES:
        raise _not_modelled(f"{missing[2]} in {missing[1]}, within a backward pass,")
    return _in_float32(name, real, _NARROW[missing[1]], args, kwargs)


def _on_a_gpu(kernel: str, dtype: str) -> bool:
    return not _NOT_IN_HALVES.match(kernel) if dtype in _HALVES else dtype in _FP8 and bool(_IN_FP8.match(kernel))


def _not_modelled(kernel: str) -> Exception:
    error: Exception = importlib.import_module("opmatrix_fakes.unmodelled").NotModelled(f"paddle._C_ops.{kernel}")
    return error


def _is_unfit(name: str, tensors: list[Any]) -> bool:
    """Whether the CPU would take these 16-bit operands without complaint, and then be wrong or lack the gradient."""
    if _ROUNDS_EARLY.match(name):
        return all(tensor.dtype == tensors[0].dtype for tensor in tensors)
    if all(tensor.stop_gradient for tensor in tensors) or not paddle.is_grad_enabled():
        return False
    gradients = _cpu_types(f"{name.removesuffix('_')}_grad")
    # The CPU's gradient of an assignment through a tensor index corrupts the heap in bfloat16.
    return name == "_setitem_dygraph" or (bool(gradients) and _NAMES[tensors[0].dtype] not in gradients)


@functools.cache
def _cpu_types(kernel: str) -> set[str]:
    return {key[:-1].rpartition(" ")[2] for key in _registry().get(kernel, ()) if key.startswith("(CPU")}


@functools.cache
def _registry() -> dict[str, list[str]]:
    return dict(paddle.base.core._get_registered_phi_kernels("all"))


@functools.cache
def _optimisers() -> dict[str, list[str]]:
    """With the names of their arguments."""
    return {name: names for name, names in paddle._C_ops.get_core_ops_args_info().items() if "master_param" in names}


def _step_master(real: Callable[..., Any], named: dict[str, Any]) -> Any:
    """The CPU's optimisers ignore a parameter's float32 master copy, so small steps would all be rounded away."""
    parameter, master = named["param"], named["master_param"]
    plain = {"param": master, "grad": _widened(named["grad"]), "master_param": None, "multi_precision": False}
    result = real(*(plain.get(name, value) for name, value in named.items()))
    _assign_out(_exact_cast(master, parameter.dtype), parameter)
    return (parameter, *result[1:])


def tensors_in(values: Any) -> Iterator[Any]:
    for value in values:
        if isinstance(value, Tensor):
            yield value
        elif isinstance(value, (list, tuple)):
            yield from tensors_in(value)


def _in_float32(name: str, real: Callable[..., Any], dtype: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    """The casts are Paddle's own operations, so the gradient is computed in float32 as well."""
    out = kwargs.pop("out", None)
    operands = (*args, *kwargs.values())
    wide = {id(tensor): _widened(tensor) for tensor in tensors_in(operands) if tensor.dtype == dtype}
    originals = {id(wide[id(tensor)]): tensor for tensor in tensors_in(operands) if id(tensor) in wide}

    def widen(value: Any) -> Any:
        if type(value) in (list, tuple):
            return type(value)(map(widen, value))
        return paddle.float32 if _as_dtype(value) == dtype else wide.get(id(value), value)

    def narrow(value: Any) -> Any:
        if type(value) in (list, tuple):
            return type(value)(map(narrow, value))
        if not _holds_float32(value):
            return value
        rounded = _exact_cast(value, dtype)
        return _store(rounded, originals[id(value)]) if id(value) in originals else rounded

    result = real(*widen(args), **{key: widen(value) for key, value in kwargs.items()})
    if name == "_setitem_dygraph":
        narrow(wide[id(args[0])])
    elif isinstance(result, tuple) and any(tensor.dtype == paddle.float32 for tensor in tensors_in(operands)):
        # Beside float32 weights, as in a norm, only the first result is narrow.
        result = (narrow(result[0]), *result[1:])
    elif not any(_as_dtype(value) in _WIDE for value in operands):
        result = narrow(result)
    return result if out is None else _store(result, out)


def _holds_float32(value: Any) -> bool:
    """A result that was not asked for is a tensor without storage, and a cast of it crashes."""
    exists = isinstance(value, Tensor) and value.is_dense() and value._is_dense_tensor_hold_allocation()
    return exists and value.dtype == paddle.float32


def _as_dtype(value: object) -> Any:
    """Paddle's native functions take a type in several spellings."""
    if isinstance(value, str):
        return getattr(paddle, value) if value in (*_NARROW, "float32", "float64") else None
    if isinstance(value, paddle.base.core.VarDesc.VarType):
        return paddle.pir.core.vartype_to_datatype.get(value)
    return value if isinstance(value, paddle.base.core.DataType) else None


def _widened(tensor: Any) -> Any:
    wide = _cast(tensor, paddle.float32)
    if tensor.dtype == paddle.float16 and not wide.stop_gradient:
        # On the way back Paddle casts by itself, so hand it values that need no rounding.
        wide.register_hook(lambda gradient: _cast(_exact_cast(gradient, paddle.float16), paddle.float32))
    return wide


def _store(result: Any, target: Any) -> Any:
    """Write in place: through views, and with the result's history."""
    if isinstance(target, (list, tuple)):
        return tuple(map(_store, result, target))
    if target.is_leaf and not target.stop_gradient and paddle.is_grad_enabled():
        raise ValueError("(InvalidArgument) A leaf Tensor that doesn't stop gradient can't use inplace strategy.")
    _assign_out(result, target)
    return target


def _exact_cast(tensor: Any, dtype: Any) -> Any:
    """The CPU's cast to float16 is wrong for tiny values. Its cast to FP8 loses NaN, and makes one of 465 to 479."""
    result = _cast(tensor, dtype)
    if result.dtype not in (paddle.float16, *_FP8.values()) or result.dtype == tensor.dtype or not result.size:
        return result
    import ml_dtypes
    import numpy as np

    values = _cast(tensor.detach(), paddle.float32).numpy().ravel()
    with np.errstate(over="ignore", invalid="ignore"):
        if result.dtype == paddle.float16:
            bits = values.astype(np.float16)
        else:
            fp8 = getattr(ml_dtypes, _NAMES[result.dtype])
            largest = paddle.finfo(result.dtype).max
            bits = values.clip(-largest, largest).astype(fp8).view(np.int8)
    # Only the storage is exchanged, which keeps the history.
    Tensor(bits).view(result.dtype)._share_buffer_to(result)
    return result
