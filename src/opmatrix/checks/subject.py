"""The thing under test, and the steps that load it. Each step has its own way of saying why it cannot."""

from __future__ import annotations

import contextlib
import importlib
import inspect
import sys
from collections.abc import Iterator
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import opmatrix
from opmatrix.checks.bridge import BRIDGES, Bridge, Device
from opmatrix.checks.failures import CheckFailed, NotRun, failure_from
from opmatrix.checks.target import Target
from opmatrix.child.entry_points import EntryPoint, attribute_of, locate
from opmatrix.errors import UsageError, headline
from opmatrix.matrix import cells
from opmatrix.matrix.inject import injection
from opmatrix.matrix.marks import is_fake
from opmatrix.report.model import Backend

__all__ = ["Subject", "implementation", "open_subject"]

_INSTALL = {
    "paddle": "Install paddlepaddle-gpu from Paddle's wheel index, or on a CPU opmatrix's \"cpu\" extra",
    "torch": 'Install it, or opmatrix\'s "torch" extra',
}
# The cell, and the fault, in which each provider's fakes can be loaded.
_FAKES = {"old": ("old+flash_mask", None), "standalone": ("neither+flash_mask", "standalone-beside")}


@dataclass(frozen=True)
class Subject:
    """`value` is what opmatrix.load returns: a module, or for attention a function.

    backend  provider               capability     device
    real     old, new, ...          the GPU's      gpu
    fake     old, new, ...          the host's     cpu
    impl     None                   the GPU's      gpu
    impl     None                   None           cpu     (set no flag)
    """

    target: Target
    value: Any
    bridge: Bridge
    capability: tuple[int, int] | None = None

    @property
    def backend(self) -> Backend:
        return self.target.backend

    @property
    def provider(self) -> str | None:
        return self.target.provider

    @property
    def device(self) -> Device:
        """Where the tensors really are."""
        return self.bridge.device

    @property
    def can_fork(self) -> bool:
        """A fork inherits this subject, planted bugs and all. Otherwise spawn, and call `open_subject` there."""
        return self.device == "cpu"

    def function(self, *names: str) -> Any:
        """The first of these attributes that the value has. NotRun if it has none."""
        for name in names:
            if (found := getattr(self.value, name, None)) is not None:
                return found
        raise NotRun(f"it has no {' or '.join(names)}")

    def sibling(self, operator: str) -> Subject:
        """Another operator on the same backend, from the same provider if that has it. NotRun if there is none."""
        if self.backend == "impl":
            raise NotRun(f"needs {operator} too, and --impl gives one operator")
        same = self.provider in ("old", "new", "standalone") and opmatrix.resolve(operator, order=[self.provider])
        provider = self.provider if same and same.provider else None
        target, value = provided(replace(self.target, operator=operator, provider=provider))
        return replace(self, target=target, value=value)


@contextlib.contextmanager
def open_subject(target: Target) -> Iterator[Subject]:
    """Load a target; for fakes, the host is simulated until the block ends.

    Raises NotRun where the host or the install rules the target out, CheckFailed where it is broken or is a fake
    in place of a real one, and UsageError for an `impl` that names nothing.
    """
    with contextlib.ExitStack() as stack:
        bridge = bridge_for(target)
        if target.on_cpu and bridge.name == "paddle":
            # A GPU build would put the subject's own tensors on the GPU, which a forked process cannot use.
            bridge.module.set_device("cpu")
        if target.backend == "fake":
            capability = stack.enter_context(simulated(target))
        else:
            capability = first_gpu(bridge, target) if bridge.device == "gpu" else None
        target, value = (target, imported(target)) if target.backend == "impl" else provided(target)
        yield Subject(target, value, bridge, capability)


def implementation(operator: str, value: Any, *, framework: str = "paddle") -> Subject:
    """A function or module that is already at hand, as `--impl` with `--device cpu` would load it."""
    return Subject(Target(operator, "impl", device="cpu", framework=framework), value, BRIDGES[framework]("cpu"))


def bridge_for(target: Target) -> Bridge:
    try:
        return BRIDGES[target.framework]("cpu" if target.on_cpu else "gpu")
    except Exception as error:
        if isinstance(error, ModuleNotFoundError) and error.name == target.framework:
            raise NotRun(f"{target.framework} is not installed. {_INSTALL[target.framework]}") from None
        raise failure_from(error, f"importing {target.framework} raised", "unavailable") from None


def first_gpu(bridge: Bridge, target: Target) -> tuple[int, int]:
    if gpus := bridge.gpus():
        return gpus[0][1]
    instead = "Add --device cpu for CPU tensors" if target.impl else "`opmatrix doctor` says why"
    raise NotRun(f"no GPU: {bridge.name} {bridge.module.__version__} sees no CUDA device. {instead}")


@contextlib.contextmanager
def simulated(target: Target) -> Iterator[tuple[int, int] | None]:
    """Simulate the target's host, and give its compute capability."""
    cell, fault = _FAKES.get(target.provider or "", ("new+flash_mask", None))
    fakes = injection.inject(cell, target.host, fault, supports=target.release or ())
    with injection.installed(target.host) if target.installed else fakes:
        yield cells.HOSTS[target.host].capability


def provided(target: Target) -> tuple[Target, Any]:
    """The operator from the loader, and the target with its provider filled in."""
    found = opmatrix.resolve(target.operator, order=[target.provider] if target.provider else None)
    if found.provider is None:
        for attempt in found.attempts:
            if attempt.status == "broken":
                what = f"provider {attempt.provider} is broken (`opmatrix doctor` says more):"
                raise failure_from(attempt.error, what, "unavailable")
        reasons = "; ".join(_why_not(attempt) for attempt in found.attempts)
        builtin = target.provider is None and opmatrix.resolve(target.operator, order=["paddle"]).provider
        raise NotRun(f"{reasons}. --provider paddle checks Paddle's own {target.operator}" if builtin else reasons)
    if target.backend == "real" and is_fake(found.value):
        raise CheckFailed(
            f"provider {found.provider} is one of opmatrix's fakes, which a real run refuses. Install the real package",
            kind="unavailable",
        )
    return replace(target, provider=found.provider), found.value


def _why_not(attempt: Any) -> str:
    if attempt.status == "unsupported":
        return f"provider {attempt.provider} is unsupported ({headline(attempt.error)})"
    return f"provider {attempt.provider} is {attempt.status}"


def imported(target: Target) -> Any:
    """The value that MODULE[:ATTR] or FILE.py[:ATTR] names."""
    entry = locate(target.impl or "", Path.cwd(), as_script=True)
    source, value = (target.impl or "").partition(":")[0], _import(entry)
    if attribute := entry.attribute or (target.operator if target.operator == "flashmask_attention" else None):
        try:
            value = attribute_of(value, attribute)
        except AttributeError:
            public = ", ".join([found for found in dir(value) if not found.startswith("_")][:20]) or "nothing public"
            raise UsageError(f"{source} has no {attribute!r}; it has {public}. Use --impl MODULE:ATTR.") from None
    if target.operator == "flashmask_attention" and not callable(value):
        raise UsageError(f"{target.impl} is not a function. Give one with the signature of flashmask_attention.")
    if target.operator != "flashmask_attention" and inspect.isroutine(value):
        raise UsageError(f"{target.impl} is a function, and {target.operator} is a module. Use --impl {source}.")
    return value


def _import(entry: EntryPoint) -> Any:
    folder, name = entry.root or Path.cwd(), entry.module
    # As `python -m` and `python FILE` do, so that the module finds its neighbours.
    if str(folder) not in sys.path[:1]:
        sys.path.insert(0, str(folder))
    if entry.file and entry.file.name != "__init__.py" and str(entry.file.parent) not in sys.path:
        sys.path.append(str(entry.file.parent))
    try:
        module = importlib.import_module(name)
    except (Exception, SystemExit) as error:
        if isinstance(error, ModuleNotFoundError) and f"{name}.".startswith(f"{error.name}."):
            raise UsageError(f"There is no module {name!r}. Install it, or give --impl the path of its file.") from None
        raise failure_from(error, f"importing {name} raised", "unavailable") from None
    if entry.file and Path(getattr(module, "__file__", None) or "/").resolve() != entry.file:
        raise UsageError(f"{entry.file} has the name of a module that is already imported. Rename the file.")
    return module
