"""The imports, as run in a child process: the errors that they swallow, and the marks that they leave."""

from __future__ import annotations

import contextlib
import faulthandler
import importlib
import logging
import os
import sys
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field, replace
from typing import Any

import opmatrix
from opmatrix.child.imports import Import, watch_loads
from opmatrix.doctor.evidence import Failure, links_of, own_root
from opmatrix.doctor.layout import ROOTS
from opmatrix.errors import headline
from opmatrix.loader import hardware, proxy
from opmatrix.loader.catalog import LIBRARIES, LOADABLE, OPERATORS, ROOT
from opmatrix.loader.presence import is_installed
from opmatrix.matrix.marks import is_fake, own_attributes

# Only what a provider cannot do without. Its optional parts, such as flash_mask's FA3 library, fail all the time.
_ESSENTIAL = {
    *ROOTS,
    *LIBRARIES,
    *(library.name + library.submodule for library in LIBRARIES.values()),
    *(library.name + library.submodule.rpartition(".")[0] for library in LIBRARIES.values()),
    "_extensions.ops",
}

Swallowed = dict[str, BaseException]
# Some libraries say what is missing through sys.exit().
_FAILURES = (Exception, SystemExit)


@dataclass(frozen=True)
class PaddleBuild:
    version: str
    cuda: str | None
    architectures: list[int]
    capability: tuple[int, int] | None = None


@dataclass(frozen=True)
class Answer:
    """To one step of an attempt. `status` is one of the loader's, or "not tried"."""

    status: str
    failure: Failure | None = None
    reason: str = ""
    effects: list[str] = field(default_factory=list)
    # Of a provider that imported.
    file: str = ""
    version: str = ""
    fake: bool = False
    # Of Paddle, as far as it came.
    build: PaddleBuild | None = None
    # Of the loader. What it passed over is by operator and provider.
    winners: dict[str, str | None] = field(default_factory=dict)
    attention_version: int | None = None
    passed_over: dict[tuple[str, str], Failure] = field(default_factory=dict)


# It yields one answer for each step that it survives.
Attempt = Callable[[Swallowed], Iterator[Answer]]


def unvendored(module: str) -> str:
    """A vendored library is imported under its own name first and under PaddleFleet's later."""
    return next((module.removeprefix(f"{root}.") for root in ROOTS if module.startswith(f"{root}.")), module)


def failed_imports() -> Swallowed:
    """From now on, the first error of each provider module, even if it is caught.

    The old PaddleFleet, flash_mask and FastDeploy all catch a failed import and fail later for another reason.
    """
    errors: Swallowed = {}

    def watch(request: Import, load: Callable[[], Any]) -> Any:
        try:
            module = load()
        except Exception as error:
            absent = isinstance(error, ModuleNotFoundError) and f"{request.module}.".startswith(f"{error.name}.")
            if not absent and unvendored(request.module) in _ESSENTIAL:
                errors.setdefault(request.module, error)
            raise
        if request.module == "paddle":
            _take_back_signals()
        return module

    _take_back_signals()
    watch_loads(watch)
    return errors


def _take_back_signals() -> None:
    """Paddle's handlers replace Python's as it is imported, and print no Python stack after a crash."""
    if disable_handlers := getattr(sys.modules.get("paddle"), "disable_signal_handler", None):
        disable_handlers()
        faulthandler.disable()
        faulthandler.enable(2)


@dataclass(frozen=True)
class ProcessState:
    handlers: list[logging.Handler]
    level: int
    variables: dict[str, str]
    path: list[str]
    proxy: str

    @classmethod
    def now(cls) -> ProcessState:
        return cls(list(logging.root.handlers), logging.root.level, dict(os.environ), list(sys.path), proxy.state())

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


def run(attempt: Attempt, path: list[str], host: str | None) -> Iterator[Answer]:
    """The child's entry. It sees the parent's sys.path; `host` simulates a machine over installed fakes."""
    sys.path[:] = path
    logging.getLogger("opmatrix").disabled = True
    with simulated(host):
        yield from attempt(failed_imports())


def simulated(host: str | None) -> contextlib.AbstractContextManager[object]:
    if host is None:
        return contextlib.nullcontext()
    from opmatrix.matrix.inject.injection import installed

    return installed(host)


def try_paddle(swallowed: Swallowed) -> Iterator[Answer]:
    before, build = ProcessState.now(), None
    try:
        paddle = importlib.import_module("paddle")
        cuda = str(paddle.version.cuda()) if paddle.is_compiled_with_cuda() else None
        build = PaddleBuild(str(paddle.__version__), cuda, list(paddle.version.cuda_archs()))
        build = replace(build, capability=hardware.query_capability())
    except _FAILURES as error:
        yield replace(_broken(error, swallowed), build=build)
        return
    yield Answer("loaded", effects=before.changes(), build=build)
    for operator in OPERATORS:
        yield _resolved(operator, "paddle", swallowed)


def try_provider(provider: str, operators: list[str], swallowed: Swallowed) -> Iterator[Answer]:
    # Paddle's own side effects and failures belong to its own attempt.
    with contextlib.suppress(*_FAILURES):
        importlib.import_module("paddle")
    for operator in operators:
        before = ProcessState.now()
        answer = (
            _standalone(operator, swallowed) if provider == "standalone" else _resolved(operator, provider, swallowed)
        )
        yield replace(answer, effects=before.changes())


def try_loader(swallowed: Swallowed) -> Iterator[Answer]:
    """Every operator in its own order and in one process, as an application would load them."""
    try:
        found = {operator: opmatrix.resolve(operator) for operator in LOADABLE}
        version = opmatrix.flash_attention_version()
    except _FAILURES as error:
        yield _broken(error, swallowed)
        return
    passed_over = {
        (operator, attempt.provider): _failure(attempt.error, swallowed)
        for operator, resolution in found.items()
        for attempt in resolution.attempts
        if attempt.error and attempt.status == "broken"
    }
    winners = {operator: resolution.provider for operator, resolution in found.items()}
    yield Answer("loaded", winners=winners, attention_version=version, passed_over=passed_over)


def try_modules(names: list[str], swallowed: Swallowed) -> Iterator[Answer]:
    """The user's own modules, in the order given, with nothing imported before them."""
    before = ProcessState.now()
    try:
        for name in names:
            importlib.import_module(name)
    except _FAILURES as error:
        yield replace(_broken(error, swallowed), effects=before.changes())
    else:
        caught = [f"catches a failed import of {name}: {own_root(error).headline}" for name, error in swallowed.items()]
        yield Answer("loaded", effects=[*before.changes(), *caught])


def _resolved(operator: str, provider: str, swallowed: Swallowed) -> Answer:
    try:
        found = opmatrix.resolve(operator, order=[provider])
    except SystemExit as ending:
        return _broken(ending, swallowed)
    attempt = found.attempts[0]
    if attempt.error is not None:
        if attempt.status == "broken":
            return _broken(attempt.error, swallowed)
        return Answer(attempt.status, reason=headline(attempt.error).partition(": ")[2])
    # PaddleFleet turns a failure of its custom ops into a warning without the cause.
    if operator == ROOT and hardware.capability():
        for name, error in swallowed.items():
            if name.endswith("._extensions.ops"):
                return _broken(error, swallowed)
    file = getattr(found.value, "__globals__", {}).get("__file__") or getattr(found.value, "__file__", None)
    return Answer("loaded", file=str(file), version=_version(found.value), fake=is_fake(found.value))


def _standalone(name: str, swallowed: Swallowed) -> Answer:
    """The loader leaves a library alone on the wrong GPU, or with none. Here it is imported all the same."""
    operator, reason = OPERATORS[name], "the loader needs Paddle"
    if has_paddle := is_installed("paddle"):
        answer = _resolved(name, "standalone", swallowed)
        if answer.status != "unsupported":
            return answer
        reason = answer.reason
    library = operator.libraries[next(filter(is_installed, operator.libraries))]
    try:
        with proxy.enabled(operator.scope_for(library)) if has_paddle else contextlib.nullcontext():
            module = importlib.import_module(library.name + library.submodule)
    except _FAILURES as error:
        return _broken(error, swallowed)
    reason, file = f"it imports, but {reason}", str(own_attributes(module).get("__file__"))
    return Answer("unsupported", reason=reason, file=file, version=_version(module), fake=is_fake(module))


def _version(module: object) -> str:
    return str(own_attributes(module).get("__version__", ""))


def _broken(error: BaseException, swallowed: Swallowed) -> Answer:
    return Answer("broken", _failure(error, swallowed))


def _failure(error: BaseException, swallowed: Swallowed) -> Failure:
    roots = {name: own_root(earlier) for name, earlier in swallowed.items()}
    return Failure(links_of(error), swallowed=roots, proxy=proxy.state())
