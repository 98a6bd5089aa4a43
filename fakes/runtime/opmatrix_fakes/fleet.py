"""How PaddleFleet's operator package imports: eagerly, behind gates, moving its libraries under its own name."""

import importlib
import logging
import os
import sys
from collections.abc import Callable
from pathlib import Path
from types import ModuleType
from typing import Any, NamedTuple

import paddle

from opmatrix_fakes import machine, names, release
from opmatrix_fakes.release import Library, Release

__opmatrix_fake__ = True


class Manner(NamedTuple):
    """How a release imports. What it holds is in its release.json."""

    # Raised around a library's ImportError; None only logs it.
    wraps_failure_in: type[Exception] | None = ImportError
    uses_old_proxy_names: bool = False
    # Runs nvcc and installs its blocker on a CPU build too.
    assumes_cuda: bool = False


class HardwareIncompatibleBlocker:
    """Raises from the import machinery, so `find_spec` raises as well as `import`."""

    def __init__(self, messages: dict[str, str]) -> None:
        self.messages = messages

    def find_spec(self, name: str, path: object = None, target: object = None) -> None:
        for blocked, message in self.messages.items():
            if f"{name}.".startswith(f"{blocked}."):
                raise RuntimeError(message)


def initialise(root: ModuleType, manner: Manner) -> None:
    """Do what importing the root package does."""
    entry = release.of(root)
    names.open_packages.never.update(library.name for library in entry.libraries if library.operator)
    _unblock_torch()
    capability = paddle.cuda.get_device_capability() if paddle.is_compiled_with_cuda() else None
    gated = capability is not None or manner.assumes_cuda
    cuda = machine.cuda_version() if gated else (0, 0)

    obstacles = [(library, _obstacle(root, library, capability, cuda)) for library in entry.libraries]
    blocked: dict[str, str] = {}
    vars(root).update({library.flag: _constant(not obstacle) for library, obstacle in obstacles})
    vars(root).update(logger=logging.getLogger(root.__name__))
    vars(root).update(cuda_capability=capability, ops_dir=_folder(root), blocked_import_messages=blocked)
    vars(root)["__getattr__"] = _attribute_gate(root.__name__, blocked)
    _add_unmodelled(root, entry)
    if not gated:
        return

    for library, obstacle in obstacles:
        name = f"{root.__name__}.{library.name}"
        if obstacle:
            notice = f"{name} not supported: {obstacle}"
            root.logger.warning(notice)
            blocked[name] = f"{notice}\nAsk {library.flag}() first."
            continue
        if library.proxy_scope:
            _proxy_switch("enable", manner)(scope=set(library.proxy_scope), silent=True)
        if library.operator:
            _load(root, library.name, manner)
        else:
            _load_unmodelled(root, library.name)
    if blocked:
        sys.meta_path.insert(0, HardwareIncompatibleBlocker(blocked))
    # The last step turns the proxy on for triton and off once, which leaves the earlier calls in force.
    _proxy_switch("enable", manner)(scope={"triton"}, silent=True)
    names.declare(vars(root), "rr_attn_estimate_triton_func")
    _proxy_switch("disable", manner)()


def add_package_modules(package: ModuleType) -> None:
    """What the top of a separate operator package has, wherever its root lies."""
    entry = release.of(package)
    vars(package)["__version__"] = entry.version
    names.submodule(vars(package), "version", __version__=entry.version, commit="0" * 40)
    extensions = names.submodule(vars(package), "_extensions")
    names.open_packages.add(f"{extensions['__name__']}.flashmask")
    if paddle.is_compiled_with_cuda():
        names.submodule(extensions, "ops", entry.custom_ops)


def _obstacle(root: ModuleType, library: Library, capability: tuple[int, int] | None, cuda: tuple[int, int]) -> str:
    """Why the library's flag is False; empty if it is True."""
    major, least = capability[0] if capability else 0, library.gpus[0]
    wanted = f"{least}.x" if major > library.gpus[-1] else f">= {least}.0"
    current = f"{capability[0]}.{capability[1]}" if capability else "unavailable"
    wrong_device = f"needs compute capability {wanted}. Current capability: {current}."
    if not least <= major <= library.gpus[-1]:
        return wrong_device
    if library.operator and not (_folder(root) / library.name).is_dir():
        return f"{wrong_device} This fake was built without it."
    for what, needed, found in ("CUDA", library.cuda, cuda), ("Python", library.python, sys.version_info[:2]):
        if list(found) < needed:
            return f"needs {what} >= {needed[0]}.{needed[1]}. Current version: {found[0]}.{found[1]}."
    return ""


def _add_unmodelled(root: ModuleType, entry: Release) -> None:
    modelled = {"HardwareIncompatibleBlocker": HardwareIncompatibleBlocker, "get_cuda_version": machine.cuda_version}
    names.submodule(vars(root), "utils", exported=entry.utilities).update(modelled)
    vars(root).update(modelled)
    for module in entry.open_modules:
        names.open_packages.add(f"{root.__name__}.{module}")
    # As in the real package, logging through the module gives an unconfigured root logger a handler.
    logging.debug("Looking for the custom ops of %s", root.__name__)
    # Their native module cannot load beside a CPU build of Paddle, and the package goes on without them.
    if paddle.is_compiled_with_cuda():
        names.declare(vars(root), entry.custom_ops)


def _load_unmodelled(root: ModuleType, library: str) -> None:
    if library == "hybrid_ep":
        os.environ["HYBRID_EP_SKIP_DEEP_EP"] = "1"
    names.open_packages.add(f"{root.__name__}.{library}")
    module = importlib.import_module(f"{root.__name__}.{library}")
    # As if it had been moved, like the others.
    module.__name__ = library
    setattr(root, library, module)


def _load(root: ModuleType, library: str, manner: Manner) -> None:
    """Import a vendored library under its top-level name, then move it under the root."""
    set_aside = _take_modules(library)
    folder = str(_folder(root))
    sys.path.insert(0, folder)
    try:
        machine.reach(f"{root.__name__}.{library}")
        module = importlib.import_module(library)
        sys.modules.update({f"{root.__name__}.{name}": moved for name, moved in _take_modules(library).items()})
        setattr(root, library, module)
    except ImportError as error:
        if manner.wraps_failure_in is ImportError:
            raise ImportError(f"Could not import the vendored library '{library}': {error}") from error
        root.logger.warning("The vendored library '%s' did not import: %s", library, error)
        if manner.wraps_failure_in is not None:
            raise manner.wraps_failure_in(f"Could not load the required library '{library}'.") from error
    finally:
        sys.path.remove(folder)
        sys.modules.update(set_aside)


def _take_modules(package: str) -> dict[str, ModuleType]:
    return {name: sys.modules.pop(name) for name in list(sys.modules) if name.partition(".")[0] == package}


def _folder(root: ModuleType) -> Path:
    return Path(root.__path__[0])


def _proxy_switch(verb: str, manner: Manner) -> Any:
    if not manner.uses_old_proxy_names:
        return getattr(paddle, f"{verb}_compat")
    return getattr(paddle.compat, f"{verb}_torch_proxy")


def _unblock_torch() -> None:
    if "torch" in sys.modules and not sys.modules["torch"]:
        sys.modules.pop("torch")
        if sys.modules.get("torch_save"):
            sys.modules["torch"] = sys.modules["torch_save"]


def _constant(flag: bool) -> Callable[[], bool]:
    return lambda: flag


def _attribute_gate(root_name: str, blocked: dict[str, str]) -> Callable[[str], Any]:
    def __getattr__(name: str) -> Any:
        if message := blocked.get(f"{root_name}.{name}"):
            raise RuntimeError(message)
        raise AttributeError(f"module {root_name!r} has no attribute {name!r}")

    return __getattr__
