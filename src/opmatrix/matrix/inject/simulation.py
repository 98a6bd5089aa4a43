"""Make Paddle answer as it would on another host, under every alias."""

from __future__ import annotations

import functools
import importlib
import inspect
import pkgutil
import sys
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path
from types import MethodDescriptorType
from typing import TYPE_CHECKING, Any

from opmatrix.loader import proxy
from opmatrix.matrix.cells import Host
from opmatrix.matrix.faults import Fault
from opmatrix.matrix.inject import hearing
from opmatrix.matrix.inject.hearing import in_paddle
from opmatrix.matrix.inject.kernels import BUILTIN_MODULES, BuiltinFinder
from opmatrix.matrix.marks import MARK, is_fake

if TYPE_CHECKING:
    from opmatrix.matrix.inject.answers import Answers

Patches = dict[tuple[Any, str], Any]

_ATTENTION_MODULE = "paddle.nn.functional.flash_attention"
_MISSING = object()
# Beside its operators, the native methods of a tensor that compute or copy.
_TENSOR_METHODS = ("_getitem_dygraph", "_setitem_dygraph", "_copy_to", "clone", "contiguous", "detach")
# What paddle.device takes from paddle.device.cuda in a GPU build.
_FROM_CUDA = {
    "_create_event_base": "create_event",
    "_create_stream_base": "create_stream",
    "empty_cache": "empty_cache",
    **{
        name: name
        for prefix in ("", "max_", "reset_max_")
        for name in (f"{prefix}memory_allocated", f"{prefix}memory_reserved")
    },
}
_table: Patches = {}
_table_saw_a_mock = False


@contextmanager
def simulate(host: Host, fault: Fault) -> Iterator[None]:
    """The fakes' runtime must be importable, and the caller restores sys.modules and sys.meta_path."""
    import paddle

    from opmatrix.matrix.inject.answers import CUDA_VERSION, Answers

    patches = {**_build(gpu=host.capability is not None), **_stand_ins(), **_proxy_names(), **_memoised_proxy_test()}
    patches.update({_place(name): _MISSING for name in fault.paddle_lacks if name not in BUILTIN_MODULES})
    patches[paddle.version, "cuda"] = type(paddle.version.cuda)(CUDA_VERSION if host.capability else "False")
    attention = _builtin_attention(host)
    for owner in (sys.modules[_ATTENTION_MODULE], paddle.nn.functional):
        patches[owner, "flashmask_attention"] = attention
    patches.update(_attention_backends(host))

    machine = importlib.import_module("opmatrix_fakes.machine")
    machine.trouble.update(fault.trouble)
    if host.capability:
        sys.meta_path.insert(0, BuiltinFinder(Path(str(machine.__file__)).parent, fault.paddle_lacks))

    with _hearing(Answers(host, fault)), _patched(patches):
        yield


@contextmanager
def _hearing(answers: Answers) -> Iterator[None]:
    import paddle

    framework = paddle.base.framework
    earlier, hearing.current = hearing.current, None
    place = framework._current_expected_place_()
    # On a GPU build, tensors would otherwise be made on the real device.
    framework._set_expected_place(paddle.CPUPlace())
    hearing.current = answers
    try:
        yield
    finally:
        hearing.current = None
        framework._set_expected_place(place)
        hearing.current = earlier


@contextmanager
def _patched(patches: Patches) -> Iterator[None]:
    saved = [vars(owner).get(name, _MISSING) for owner, name in patches]
    try:
        _assign(patches.items())
        yield
    finally:
        _assign(zip(patches, saved, strict=True))


def _build(gpu: bool) -> Patches:
    """The names that differ between builds: as a GPU build has them, or else as this one does."""
    return {place: there if gpu else here for place, (here, there) in _differences().items()}


@functools.cache
def _differences() -> Patches:
    import paddle

    from opmatrix.matrix.inject.answers import ANSWERS

    absent = {_place(dotted): method for dotted, method in ANSWERS.items() if not hasattr(*_place(dotted))}
    # Paddle's own code can find these too, and is told that there is no GPU.
    gpu_build = {place: _stand_in(lambda *args: 0, method) for place, method in absent.items()}
    for module in _device_modules():
        gpu_build.update({(module, name): getattr(paddle.device.cuda, source) for name, source in _FROM_CUDA.items()})
    return {(owner, name): (vars(owner).get(name, _MISSING), value) for (owner, name), value in gpu_build.items()}


def _device_modules() -> list[Any]:
    """paddle.device is a callable copy of the module in which its functions look their names up."""
    module = sys.modules["paddle.device"]
    return [module, vars(module).get("_self", module)]


def _stand_ins() -> Patches:
    """A stand-in for each simulated function and class, at every place in Paddle that holds it."""
    global _table, _table_saw_a_mock
    # The search is too slow to repeat for every cell, but what it finds beside a test's mock must not last.
    if _table and (hearing.current is not None or not _table_saw_a_mock):
        return _table
    import paddle

    from opmatrix.matrix.inject.answers import ANSWERS
    from opmatrix.matrix.inject.devices import CLASSES, MEMBERS
    from opmatrix.matrix.inject.precision import BACKWARD_PASSES

    natives = {name: real for name, real in vars(paddle._C_ops).items() if inspect.isbuiltin(real)}
    natives.update({name: getattr(paddle.base.core.eager, name) for name in BACKWARD_PASSES})
    by_identity = {**CLASSES, **{id(real): _operation(name, real) for name, real in natives.items()}}
    places = {_place(dotted): method for dotted, method in ANSWERS.items()}
    reals: list[Any] = [getattr(owner, name, None) for owner, name in places]
    pairs = zip(reals, places.values(), strict=True)
    by_identity.update({id(real): _stand_in(real, method) for real, method in pairs if _is_paddles(real)})

    modules = [module for name, module in list(sys.modules.items()) if module and _is_searched(name)]
    owners = {*modules, *_device_modules(), *(owner for owner, _ in places)}
    names = {name for _, name in places}
    members = [
        (owner, name, value)
        for owner in owners
        for name, value in vars(owner).copy().items()
        if id(value) in by_identity or name in names
    ]
    _table = {(owner, name): by_identity[id(value)] for owner, name, value in members if id(value) in by_identity}
    _table.update(MEMBERS)
    for name, real in vars(paddle.Tensor).items():
        if isinstance(real, MethodDescriptorType) and (name.endswith("__") or name in _TENSOR_METHODS):
            _table[paddle.Tensor, name] = _operation(name, real)
    _table_saw_a_mock = any(name in names and callable(value) and not _is_paddles(value) for _, name, value in members)
    return _table


def _is_searched(module_name: str) -> bool:
    """Not the two other lists of every operation, which eager code does not call."""
    return in_paddle(module_name) and not module_name.endswith(("._pir_ops", ".pir.ops"))


def _is_paddles(function: object) -> bool:
    # A native method has no module of its own.
    return inspect.isroutine(function) and in_paddle(getattr(function, "__objclass__", function).__module__ or "")


def _stand_in(real: Callable[..., Any], method: Callable[..., Any]) -> Callable[..., Any]:
    @functools.wraps(real)
    def stand_in(*args: Any, **kwargs: Any) -> Any:
        answers = hearing.heard()
        return real(*args, **kwargs) if answers is None else method(answers, real, *args, **kwargs)

    return stand_in


def _operation(name: str, real: Callable[..., Any]) -> Callable[..., Any]:
    """Whoever calls it, Paddle included, an operation behaves as on the GPU."""

    @functools.wraps(real)
    def operation(*args: Any, **kwargs: Any) -> Any:
        answers = hearing.current
        return real(*args, **kwargs) if answers is None else answers.operate(name, real, args, kwargs)

    return operation


def _builtin_attention(host: Host) -> Callable[..., Any]:
    """Paddle's own front end, marked on a GPU host because the kernels behind it are fakes."""
    real: Callable[..., Any] = sys.modules[_ATTENTION_MODULE].flashmask_attention
    if is_fake(real):
        real = vars(real)["__wrapped__"]
    if host.capability is None:
        return real

    @functools.wraps(real)
    def flashmask_attention(*args: Any, **kwargs: Any) -> Any:
        return real(*args, **kwargs)

    vars(flashmask_attention).update({MARK: True, "__opmatrix_builtin__": "flashmask_attention"})
    return flashmask_attention


def _attention_backends(host: Host) -> Patches:
    """A GPU build enables them all, so that `flash_attention` reaches its kernels and not Paddle's plain arithmetic."""
    backends = sys.modules.get("paddle.nn.attention.sdpa")
    if host.capability is None or backends is None:
        return {}
    return {
        (backends, "_backend_enabled"): dict.fromkeys(backends._backend_enabled, True),
        # There is no fake of the memory-efficient kernel, which serves the larger heads.
        (sys.modules[_ATTENTION_MODULE], "_select_sdp_cuda"): lambda dim: "flash_attn" if dim <= 256 else "math",
    }


def _proxy_names() -> Patches:
    """A healthy host has the proxy under both names, whichever this Paddle has."""
    defined = vars(sys.modules[proxy.MODULE])
    patches = {}
    for names in zip(proxy.NEW_PROXY_NAMES, proxy.OLD_PROXY_NAMES, strict=True):
        places = [_place(name) for name in names]
        function = next(defined[name] for _, name in places if name in defined)
        patches.update({(owner, name): vars(owner).get(name, function) for owner, name in places})
    return patches


@functools.cache
def _memoised_proxy_test() -> Patches:
    """The proxy puts this test of a name to all of sys.modules, seven times for each module imported in its scope."""
    module, name = sys.modules[proxy.MODULE], "_is_torch_module"
    return {(module, name): functools.cache(vars(module)[name])} if name in vars(module) else {}


@functools.cache
def _place(dotted: str) -> tuple[Any, str]:
    owner, _, name = dotted.rpartition(".")
    return pkgutil.resolve_name(owner), name


def _assign(values: Iterable[tuple[tuple[Any, str], Any]]) -> None:
    for (owner, name), value in values:
        if value is not _MISSING:
            setattr(owner, name, value)
        elif name in vars(owner):
            delattr(owner, name)
