"""Paddle's torch proxy, which serves Paddle to libraries that import torch. Only this module reads its state."""

from __future__ import annotations

import importlib
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager

MODULE = "paddle.compat.proxy"
NEW_PROXY_NAMES = ("paddle.enable_compat", "paddle.disable_compat", "paddle.use_compat_guard")
OLD_PROXY_NAMES = (
    "paddle.compat.enable_torch_proxy",
    "paddle.compat.disable_torch_proxy",
    "paddle.compat.use_torch_proxy_guard",
)


@contextmanager
def enabled(scope: str) -> Iterator[None]:
    """Turn the proxy on for `scope`. It stays on for a library that loads, which imports torch at call time too."""
    # Enabling again would add a second finder, and would end a global mode that the application asked for.
    if is_global() or scope in scopes():
        yield
        return
    enable = _switch("enable_compat", "enable_torch_proxy")
    disable = _switch("disable_compat", "disable_torch_proxy")
    _unblock_torch()
    enable(scope={scope}, silent=True)
    try:
        yield
    except BaseException:
        disable()
        raise


def is_finder(finder: object) -> bool:
    return type(finder).__name__ == "TorchProxyMetaFinder"


def is_module(value: object) -> bool:
    """Whether this is what the proxy gives for torch."""
    return type(value).__name__ == "ProxyModule"


def is_on() -> bool:
    return any(map(is_finder, sys.meta_path))


def is_global() -> bool:
    return any(getattr(finder, "_globally_enabled", False) for finder in sys.meta_path)


def scopes() -> set[str]:
    return {scope for finder in sys.meta_path for scope in getattr(finder, "_local_enabled_scope", ())}


def state() -> str:
    """Whether `import torch` gives Paddle: "off", "on for every module" or "on for" some names."""
    if is_global() or is_module(sys.modules.get("torch")):
        return "on for every module"
    return f"on for {', '.join(sorted(scopes())) or 'no module'}" if is_on() else "off"


def _switch(new_name: str, old_name: str) -> Callable[..., None]:
    import paddle

    # Not hasattr: paddle.compat answers None for every unknown name.
    for function in (getattr(paddle, new_name, None), getattr(getattr(paddle, "compat", None), old_name, None)):
        if callable(function):
            return function  # type: ignore[no-any-return]
    raise AttributeError(f"Paddle has neither {new_name} nor compat.{old_name}. Upgrade to Paddle 3.3 or later.")


def _unblock_torch() -> None:
    # PaddleFormers blocks torch with a None entry. PaddleFleet undoes that, but cannot once the proxy has cached it.
    if sys.modules.get("torch", sys) is None:
        del sys.modules["torch"]
        if saved := sys.modules.get("torch_save"):
            sys.modules["torch"] = saved


@contextmanager
def set_aside() -> Iterator[None]:
    """Off inside the block, whatever it was; afterwards as it was, whatever the block did."""
    proxy = importlib.import_module(MODULE)
    finder, parked, blocked = proxy.TORCH_PROXY_FINDER, proxy.TORCH_MODULES_CACHE, proxy.TORCH_PROXY_BLOCKED_MODULES

    def torch_names() -> list[str]:
        return [name for name in list(sys.modules) if name.startswith("torch") and name.partition(".")[0] == "torch"]

    def switch_off() -> None:
        """While the proxy is on, the real torch is parked in its cache."""
        sys.meta_path[:] = [other for other in sys.meta_path if other is not finder]
        for name in torch_names():
            if is_module(sys.modules[name]):
                del sys.modules[name]
        sys.modules.update(parked)
        parked.clear()

    positions = [index for index, other in enumerate(sys.meta_path) if other is finder]
    saved_scope, saved_global = set(finder._local_enabled_scope), finder._globally_enabled
    saved_parked, saved_blocked = dict(parked), set(blocked)
    saved_torch = {name: sys.modules[name] for name in torch_names()}
    if not positions:
        parked.clear()  # stale: Paddle does not empty it when the proxy goes off
    switch_off()
    try:
        yield
    finally:
        switch_off()
        for name in torch_names():
            if name in saved_parked or sys.modules[name] is None:
                del sys.modules[name]
        sys.modules.update(saved_torch)
        parked.update(saved_parked)
        blocked.intersection_update(saved_blocked)
        finder._local_enabled_scope, finder._globally_enabled = saved_scope, saved_global
        for index in positions:
            sys.meta_path.insert(index, finder)
