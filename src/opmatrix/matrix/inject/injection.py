"""Put a cell into the running process, and take it out again."""

from __future__ import annotations

import importlib
import importlib.util
import inspect
import os
import warnings
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import ContextDecorator, ExitStack, contextmanager
from dataclasses import replace
from pathlib import Path
from typing import Any, TypeVar

from opmatrix.child.endings import sigterm_handler_kept
from opmatrix.errors import UsageError
from opmatrix.loader import proxy
from opmatrix.matrix.cells import DEFAULT_HOST, HOSTS
from opmatrix.matrix.inject import simulation, stubs
from opmatrix.matrix.inject.isolation import isolated
from opmatrix.matrix.inject.own_fleet import project_folders, use_own_fleet
from opmatrix.matrix.inject.staging import show_only, stage
from opmatrix.matrix.scenarios import Scenario

Function = TypeVar("Function", bound=Callable[..., Any])


class Injection(ContextDecorator):
    """A context manager, or a decorator for one function."""

    def __init__(self, scenario: Scenario, reload: list[str], stub: Sequence[str] = (), infer: bool = False) -> None:
        self._scenario = scenario
        self._reload, self._stub, self._infer = reload, stub, infer
        self._entered: list[ExitStack] = []

    def __call__(self, function: Function) -> Function:
        # The class would become a function, and its tests would vanish from the run.
        if isinstance(function, type):
            raise UsageError("inject cannot decorate a class. Decorate each test, or enter the cell in setUp.")
        if inspect.iscoroutinefunction(function) or inspect.isgeneratorfunction(function):
            raise UsageError(f"{function.__name__} would run after the cell was left. Use `with inject(...)` in it.")
        return super().__call__(function)

    def __enter__(self) -> Scenario:
        import_paddle()
        fault = self._scenario.departure
        site = stage(self._scenario.distributions, fault.empty_folders)
        with ExitStack() as stack:
            stack.enter_context(isolated([*self._reload, *self._stub], self._scenario.id))
            show_only(site)
            use_own_fleet(project_folders(), site)
            stubs.install(self._stub, self._infer)
            stack.enter_context(simulation.simulate(HOSTS[self._scenario.host], fault))
            self._entered.append(stack.pop_all())
        return self._scenario

    def __exit__(self, *exception: object) -> None:
        self._entered.pop().close()


def inject(
    cell: str,
    host: str = DEFAULT_HOST,
    fault: str | None = None,
    reload: str | Iterable[str] = (),
    *,
    stub: str | Iterable[str] = (),
    infer_stubs: bool = False,
    supports: str | Iterable[str] = (),
) -> Injection:
    """Inside the block, the cell's fakes are all that is installed and Paddle answers as `host`.

    Packages named in `reload` are imported afresh inside, and put back after. Those in `stub` are stood in for,
    and with `infer_stubs` so is any other whose absence would stop an import. With `supports`, the cell holds
    those releases in place of its own. The whole process is affected, so other threads must not import meanwhile.
    """
    return Injection(
        Scenario.named(cell, host, fault, supports), _package_prefixes(reload), stubs.checked("stub", stub), infer_stubs
    )


@contextmanager
def installed(
    host: str = DEFAULT_HOST,
    fault: str | None = None,
    reload: str | Iterable[str] = (),
    *,
    stub: str | Iterable[str] = (),
    infer_stubs: bool = False,
) -> Iterator[None]:
    """As `inject`, but over the fakes that are really installed in this environment."""
    scenario = Scenario.named("neither", host, fault)
    if scenario.departure.changes_the_install:
        raise UsageError(f"The fault {scenario.fault} changes what is installed. Use inject() for it.")
    runtime = importlib.util.find_spec("opmatrix_fakes")
    if runtime is None:
        raise UsageError("No fakes are installed in this environment. Run under `nox -s matrix`, or use inject().")
    prefixes, stubbed = _package_prefixes(reload), stubs.checked("stub", stub)
    import_paddle()
    with isolated([*prefixes, *stubbed], replace(scenario, cell=os.environ.get("OPMATRIX_CELL", "installed")).id):
        show_only(None)
        use_own_fleet(project_folders(), Path(str(runtime.origin)).parents[1])
        stubs.install(stubbed, infer_stubs)
        with simulation.simulate(HOSTS[scenario.host], scenario.departure):
            yield


def prepare(scenarios: Iterable[Scenario]) -> None:
    """Do once what every injection of these scenarios needs, so that forks need not repeat it."""
    import_paddle()
    for scenario in scenarios:
        stage(scenario.distributions, scenario.departure.empty_folders)
    with inject("neither"):
        # The proxy's first start walks all of paddle.compat.
        importlib.import_module("paddle").enable_compat(scope={"deep_ep"}, silent=True)


def import_paddle() -> None:
    try:
        with sigterm_handler_kept(), warnings.catch_warnings():
            warnings.filterwarnings("ignore", "No ccache found")
            importlib.import_module(proxy.MODULE)
    except ImportError as error:
        raise UsageError(
            f"The fakes run on Paddle 3.3.1 or later, which did not import ({error}). "
            'Install opmatrix with its "cpu" extra: pip install ".[cpu]" in its checkout.'
        ) from error


def _package_prefixes(reload: str | Iterable[str]) -> list[str]:
    prefixes = [reload] if isinstance(reload, str) else list(reload)
    for prefix in prefixes:
        if not isinstance(prefix, str) or not all(part.isidentifier() for part in prefix.split(".")):
            raise UsageError(f'reload takes dotted package names, such as "myapp.moe", not {prefix!r}.')
        if prefix.partition(".")[0] in ("paddle", "opmatrix"):
            raise UsageError(f"{prefix} cannot be imported twice. Name only your own packages in reload.")
    return prefixes
