"""Make Paddle answer as it would on another host, under every alias."""

from __future__ import annotations

import functools
import importlib
import inspect
import pkgutil
import sys
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any

from opmatrix.matrix.answers import ANSWERS, CUDA_VERSION, Answers
from opmatrix.matrix.faults import NEW_PROXY_NAMES, OLD_PROXY_NAMES, Fault
from opmatrix.matrix.hosts import Host
from opmatrix.matrix.inject.kernels import BUILTIN_MODULES, FRONT_ENDS, BuiltinFinder
from opmatrix.matrix.marks import MARK, is_fake

_ATTENTION_MODULE = "paddle.nn.functional.flash_attention"
_MISSING = object()
_current: Answers | None = None
_table: dict[tuple[Any, str], Any] = {}
_table_saw_a_mock = False


@contextmanager
def simulate(host: Host, fault: Fault) -> Iterator[None]:
    """The fakes' runtime must be importable, and the caller restores sys.modules and sys.meta_path."""
    global _current
    import paddle

    patches = {**_stand_ins(), **_proxy_names(), **_memoised_proxy_test()}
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

    earlier, _current = _current, Answers(host, fault)
    try:
        with ExitStack() as undo:
            # On a GPU build, tensors would otherwise be made on the real device.
            undo.enter_context(_tensors_on_the_cpu())
            for (owner, name), value in patches.items():
                undo.callback(_assign, owner, name, vars(owner).get(name, _MISSING))
                _assign(owner, name, value)
            yield
    finally:
        _current = earlier


@contextmanager
def _tensors_on_the_cpu() -> Iterator[None]:
    import paddle

    framework = paddle.base.framework
    place = framework._current_expected_place_()
    framework._set_expected_place(paddle.CPUPlace())
    try:
        yield
    finally:
        framework._set_expected_place(place)


def _stand_ins() -> dict[tuple[Any, str], Any]:
    """A stand-in for each simulated function, at every place in Paddle that holds the function."""
    global _table, _table_saw_a_mock
    import paddle

    # The search is too slow to repeat for every cell, but what it finds beside a test's mock must not last.
    if _table and (_current is not None or not _table_saw_a_mock):
        return _table
    places = {_place(dotted): method for dotted, method in ANSWERS.items()}
    reals: list[Any] = [getattr(owner, name, None) for owner, name in places]
    pairs = zip(reals, places.values(), strict=True)
    by_identity = {id(real): _stand_in(real, method) for real, method in pairs if _is_paddles(real)}
    natives = {name: real for name, real in vars(paddle._C_ops).items() if inspect.isbuiltin(real)}
    by_identity = {**{id(real): _operation(name, real) for name, real in natives.items()}, **by_identity}
    names = {name for _, name in places}
    modules = [module for name, module in list(sys.modules.items()) if module and _in_paddle(name)]
    members = [(module, name, value) for module in modules for name, value in list(vars(module).items())]
    _table = {(module, name): by_identity[id(value)] for module, name, value in members if id(value) in by_identity}
    for name, real in vars(paddle.Tensor).items():
        if inspect.ismethoddescriptor(real) and name.endswith(("__", "item_dygraph")) and callable(real):
            _table[paddle.Tensor, name] = _operation(name, real)
    _table_saw_a_mock = any(name in names and callable(value) and not _is_paddles(value) for _, name, value in members)
    return _table


def _is_paddles(function: object) -> bool:
    return inspect.isroutine(function) and _in_paddle(function.__module__ or "")


def _stand_in(real: Callable[..., Any], method: Callable[..., Any]) -> Callable[..., Any]:
    @functools.wraps(real)
    def stand_in(*args: Any, **kwargs: Any) -> Any:
        caller = sys._getframe(1).f_globals
        name = caller.get("__name__", "")
        # Paddle's own code must hear the truth, or it would start CUDA. The kernels' front ends are the exception.
        if _current is None or (_in_paddle(name) and name not in FRONT_ENDS and MARK not in caller):
            return real(*args, **kwargs)
        return method(_current, real, *args, **kwargs)

    return stand_in


def _operation(name: str, real: Callable[..., Any]) -> Callable[..., Any]:
    from opmatrix.matrix.inject.precision import compute

    @functools.wraps(real)
    def operation(*args: Any, **kwargs: Any) -> Any:
        if _current is None or _current.host.capability is None:
            return real(*args, **kwargs)
        return compute(name, real, args, kwargs)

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


def _attention_backends(host: Host) -> dict[tuple[Any, str], Any]:
    """A GPU build enables them all, so that `flash_attention` reaches its kernels and not Paddle's plain arithmetic."""
    backends = sys.modules.get("paddle.nn.attention.sdpa")
    if host.capability is None or backends is None:
        return {}
    return {
        (backends, "_backend_enabled"): dict.fromkeys(backends._backend_enabled, True),
        # There is no fake of the memory-efficient kernel, which serves the larger heads.
        (sys.modules[_ATTENTION_MODULE], "_select_sdp_cuda"): lambda dim: "flash_attn" if dim <= 256 else "math",
    }


def _proxy_names() -> dict[tuple[Any, str], Any]:
    """A healthy host has the proxy under both names, whichever this Paddle has."""
    defined = vars(sys.modules["paddle.compat.proxy"])
    patches = {}
    for names in zip(NEW_PROXY_NAMES, OLD_PROXY_NAMES, strict=True):
        places = [_place(name) for name in names]
        function = next(defined[name] for _, name in places if name in defined)
        patches.update({(owner, name): vars(owner).get(name, function) for owner, name in places})
    return patches


@functools.cache
def _memoised_proxy_test() -> dict[tuple[Any, str], Any]:
    """The proxy puts this test of a name to all of sys.modules, seven times for each module imported in its scope."""
    proxy, name = sys.modules["paddle.compat.proxy"], "_is_torch_module"
    return {(proxy, name): functools.cache(vars(proxy)[name])} if name in vars(proxy) else {}


@functools.cache
def _place(dotted: str) -> tuple[Any, str]:
    owner, _, name = dotted.rpartition(".")
    return pkgutil.resolve_name(owner), name


def _assign(owner: object, name: str, value: object) -> None:
    if isinstance(owner, type):
        setattr(owner, name, value)
    elif value is _MISSING:
        vars(owner).pop(name, None)
    else:
        vars(owner)[name] = value


def _in_paddle(module_name: str) -> bool:
    return module_name.partition(".")[0] == "paddle"
