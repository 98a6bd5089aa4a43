"""The imports, as run in a child process: the errors that they swallow, and the marks that they leave."""

from __future__ import annotations

import contextlib
import faulthandler
import importlib
import logging
import os
import sys
from collections.abc import Callable, Iterator
from dataclasses import asdict, dataclass
from typing import Any

import opmatrix
from opmatrix.doctor.evidence import links_of, own_root
from opmatrix.doctor.layout import LIBRARIES, ROOTS
from opmatrix.errors import headline
from opmatrix.loader import hardware, proxy
from opmatrix.loader.catalog import LOADABLE, OPERATORS, ROOT
from opmatrix.loader.presence import is_installed
from opmatrix.matrix.marks import is_fake

# Only what a provider cannot do without. Its optional parts, such as flash_mask's FA3 library, fail all the time.
_ESSENTIAL = {
    *ROOTS,
    *LIBRARIES,
    *(operator.library + operator.submodule for operator in OPERATORS.values()),
    *(operator.library + operator.submodule.rpartition(".")[0] for operator in OPERATORS.values()),
    "_extensions.ops",
}

Message = dict[str, Any]
Swallowed = dict[str, BaseException]
# Some libraries say what is missing through sys.exit().
_FAILURES = (Exception, SystemExit)


def unvendored(module: str) -> str:
    """A vendored library is imported under its own name first and under PaddleFleet's later."""
    return next((module.removeprefix(f"{root}.") for root in ROOTS if module.startswith(f"{root}.")), module)


@contextlib.contextmanager
def failed_imports() -> Iterator[dict[str, BaseException]]:
    """The first error of each provider module, even if it is caught.

    The old PaddleFleet, flash_mask and FastDeploy all catch a failed import and fail later for another reason.
    """
    errors: dict[str, BaseException] = {}
    # Both `import` and importlib.import_module go through this function; nothing public sees the two.
    machinery: Any = importlib._bootstrap
    find_and_load = machinery._find_and_load

    def watch(name: str, *arguments: object) -> object:
        try:
            module = find_and_load(name, *arguments)
        except Exception as error:
            absent = isinstance(error, ModuleNotFoundError) and f"{name}.".startswith(f"{error.name}.")
            if not absent and unvendored(name) in _ESSENTIAL:
                errors.setdefault(name, error)
            raise
        if name == "paddle":
            _take_back_signals()
        return module

    _take_back_signals()
    machinery._find_and_load = watch
    try:
        yield errors
    finally:
        machinery._find_and_load = find_and_load


def _take_back_signals() -> None:
    """Paddle's handlers replace Python's as it is imported, and print no Python stack after a crash."""
    if disable_handlers := getattr(sys.modules.get("paddle"), "disable_signal_handler", None):
        disable_handlers()
        faulthandler.disable()
        faulthandler.enable(2)


def proxy_state() -> str:
    """Whether `import torch` gives Paddle's proxy: "off", "on for every module" or "on for" some names."""
    finder = next((entry for entry in sys.meta_path if type(entry).__name__ == "TorchProxyMetaFinder"), None)
    if getattr(finder, "_globally_enabled", False) or type(sys.modules.get("torch")).__name__ == "ProxyModule":
        return "on for every module"
    if finder is None:
        return "off"
    return "on for " + (", ".join(sorted(getattr(finder, "_local_enabled_scope", ()))) or "no module")


@dataclass(frozen=True)
class ProcessState:
    handlers: list[logging.Handler]
    level: int
    variables: dict[str, str]
    path: list[str]
    proxy: str

    @classmethod
    def now(cls) -> ProcessState:
        return cls(list(logging.root.handlers), logging.root.level, dict(os.environ), list(sys.path), proxy_state())

    def changes(self) -> list[str]:
        """What has changed since, in words. Of variables only the names, since values may be secret."""
        now = self.now()
        changes = [
            f"adds a {type(handler).__name__} to the root logger"
            for handler in now.handlers
            if handler not in self.handlers
        ]
        changes += [
            f"removes a {type(handler).__name__} from the root logger"
            for handler in self.handlers
            if handler not in now.handlers
        ]
        if now.level != self.level:
            changes.append(f"sets the root logger's level to {logging.getLevelName(now.level)}")
        if variables := sorted({name for name, _ in now.variables.items() ^ self.variables.items()}):
            changes.append(f"changes the variables {', '.join(variables)}")
        changes += [f"adds {folder} to sys.path" for folder in now.path if folder not in self.path]
        if now.proxy != self.proxy:
            changes.append(f"leaves Paddle's torch proxy {now.proxy}")
        return changes


def run(trial: str, arguments: list[Any], path: list[str], host: str | None) -> Iterator[Message]:
    """The child's entry. It sees the parent's sys.path; `host` simulates a machine over installed fakes."""
    sys.path[:] = path
    logging.getLogger("opmatrix").disabled = True
    with simulated(host), failed_imports() as swallowed:
        yield from _TRIALS[trial](swallowed, *arguments)


def simulated(host: str | None) -> contextlib.AbstractContextManager[object]:
    if host is None:
        return contextlib.nullcontext()
    from opmatrix.matrix.inject.injection import installed

    return installed(host)


def _paddle(swallowed: Swallowed) -> Iterator[Message]:
    facts: Message = {}
    before = ProcessState.now()
    try:
        paddle = importlib.import_module("paddle")
        cuda = str(paddle.version.cuda()) if paddle.is_compiled_with_cuda() else None
        facts.update(version=paddle.__version__, cuda=cuda, architectures=list(paddle.version.cuda_archs()))
        facts["capability"] = hardware.query_capability()
    except _FAILURES as error:
        yield {**facts, **_broken(error, swallowed)}
        return
    yield {**facts, "status": "loaded", "effects": before.changes()}
    for operator in OPERATORS:
        yield _attempt(operator, "paddle", swallowed)


def _provider(swallowed: Swallowed, provider: str, operators: list[str]) -> Iterator[Message]:
    # Paddle's own side effects and failures belong to its own trial.
    with contextlib.suppress(*_FAILURES):
        importlib.import_module("paddle")
    for operator in operators:
        before = ProcessState.now()
        outcome = (
            _standalone(operator, swallowed) if provider == "standalone" else _attempt(operator, provider, swallowed)
        )
        yield {**outcome, "effects": before.changes()}


def _loader(swallowed: Swallowed) -> Iterator[Message]:
    """Every operator in its own order and in one process, as an application would load them."""
    try:
        found = {operator: opmatrix.resolve(operator) for operator in LOADABLE}
        version = opmatrix.flash_attention_version()
    except _FAILURES as error:
        yield _broken(error, swallowed)
        return
    passed_over = {
        f"{operator}/{attempt.provider}": _broken(attempt.error, swallowed)
        for operator, resolution in found.items()
        for attempt in resolution.attempts
        if attempt.error and attempt.status == "broken"
    }
    winners = {operator: resolution.provider for operator, resolution in found.items()}
    yield {"status": "loaded", "winners": winners, "attention_version": version, "passed_over": passed_over}


def _modules(swallowed: Swallowed, names: list[str]) -> Iterator[Message]:
    """The user's own modules, in the order given, with nothing imported before them."""
    before = ProcessState.now()
    try:
        for name in names:
            importlib.import_module(name)
    except _FAILURES as error:
        yield {**_broken(error, swallowed), "effects": before.changes()}
    else:
        caught = [f"catches a failed import of {name}: {own_root(error).headline}" for name, error in swallowed.items()]
        yield {"status": "loaded", "effects": [*before.changes(), *caught]}


def _attempt(operator: str, provider: str, swallowed: Swallowed) -> Message:
    try:
        found = opmatrix.resolve(operator, order=[provider])
    except SystemExit as ending:
        return _broken(ending, swallowed)
    attempt = found.attempts[0]
    if attempt.error is not None:
        if attempt.status == "broken":
            return _broken(attempt.error, swallowed)
        return {"status": attempt.status, "reason": headline(attempt.error).partition(": ")[2]}
    # PaddleFleet turns a failure of its custom ops into a warning without the cause.
    if operator == ROOT and hardware.capability():
        for name, error in swallowed.items():
            if name.endswith("._extensions.ops"):
                return _broken(error, swallowed)
    file = getattr(found.value, "__globals__", {}).get("__file__") or getattr(found.value, "__file__", None)
    return {"status": "loaded", "file": file, "fake": is_fake(found.value)}


def _standalone(name: str, swallowed: Swallowed) -> Message:
    """The loader leaves a library alone on the wrong GPU, or with none. Here it is imported all the same."""
    operator = OPERATORS[name]
    if has_paddle := is_installed("paddle"):
        outcome = _attempt(name, "standalone", swallowed)
        if outcome["status"] != "unsupported":
            return outcome
    try:
        with proxy.enabled(operator.proxy_scope) if has_paddle else contextlib.nullcontext():
            module = importlib.import_module(operator.library + operator.submodule)
    except _FAILURES as error:
        return _broken(error, swallowed)
    reason = outcome["reason"] if has_paddle else "the loader needs Paddle"
    return {"status": "unsupported", "reason": f"it imports, but {reason}", "fake": is_fake(module)}


def _broken(error: BaseException, swallowed: Swallowed) -> Message:
    failure = {
        "links": [asdict(link) for link in links_of(error)],
        "swallowed": {name: asdict(own_root(earlier)) for name, earlier in swallowed.items()},
        "proxy": proxy_state(),
    }
    return {"status": "broken", "failure": failure}


_TRIALS: dict[str, Callable[..., Iterator[Message]]] = {
    "paddle": _paddle,
    "provider": _provider,
    "loader": _loader,
    "modules": _modules,
}
