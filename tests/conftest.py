"""Leaves out the tests that are run on request, declares the options of tests/gpu, and keeps coverage cheap.

tests/matrix runs under this file in minimal environments, so it imports pytest alone.
"""

import os
import posix
import sys

import pytest
from _pytest.mark.expression import Expression

OPT_IN_MARKERS = ("gpu", "torch", "soak")
# A probe forks for each scenario. Tracing makes each three times slower, and the later ones reach few other lines.
MEASURED_FORKS = 1
forks = 0


def measuring():
    return "coverage" in sys.modules and sys.modules["coverage"].Coverage.current()


def before_fork():
    global forks
    forks += 1
    # Or the fork would write again all that its parent has measured.
    if forks <= MEASURED_FORKS and measuring():
        measuring().save()


def in_fork():
    if forks > MEASURED_FORKS and measuring():
        sys.settrace(None)
        os._exit = posix._exit


os.register_at_fork(before=before_fork, after_in_child=in_fork)


def pytest_runtest_setup():
    """A program that a test starts is not measured, unless the test sets this variable again."""
    global forks
    forks = 0
    os.environ.pop("COVERAGE_PROCESS_START", None)


def pytest_addoption(parser):
    group = parser.getgroup("gpu", "the checks in tests/gpu, selected with -m gpu")
    option = group.addoption
    option("--rehearse", metavar="HOST", help="run on fakes that simulate HOST, such as sm90 or sm100")
    option("--installed-fakes", action="store_true", help="rehearse on the fakes installed here, not on injected ones")
    option("--provider", action="append", default=[], help="only this provider (default: every one installed)")
    option("--require", action="append", default=[], metavar="OPERATOR", help="fail if none of its checks can run")
    option("--record", metavar="FILE", help="write the JSON record; spell it --record=FILE")
    option("--case", action="append", default=[], metavar="ID", help="only this check, group or glob")
    option("--first", type=int, metavar="N", help="only the first N checks of each operator")
    option("--check-profile", choices=["quick", "full"], default="quick", help="full adds production shapes")
    option("--check-seed", type=int, default=0, metavar="N", help="the seed for all data and cases (default: 0)")
    option("--check-benchmark", action="store_true", help="time each kernel's call too, for `opmatrix compare`")
    option("--check-timeout", type=float, default=900.0, metavar="S", help="deadline for each case (default: 900)")


def pytest_configure(config):
    if config.option.help:
        return
    if asked_for(config, "gpu"):
        from opmatrix.checks.pytest_front import GpuRun

        config.pluginmanager.register(GpuRun(config), "gpu-run")
    elif given := [name for name in ("rehearse", "require", "record") if config.getoption(name)]:
        raise pytest.UsageError(f"--{given[0]} belongs to the GPU checks. Add -m gpu.")


def pytest_ignore_collect(collection_path, config):
    # A GPU host need not have what the unit tests import, and must not start Paddle before the checks do.
    if config.option.markexpr.strip() == "gpu" and collection_path.is_relative_to(config.rootpath / "tests" / "unit"):
        return True
    return None


def pytest_collection_modifyitems(config, items):
    unwanted = [marker for marker in OPT_IN_MARKERS if not asked_for(config, marker)]
    left_out = {item for item in items if any(item.get_closest_marker(marker) for marker in unwanted)}
    if left_out:
        config.hook.pytest_deselected(items=list(left_out))
        items[:] = [item for item in items if item not in left_out]


def asked_for(config, marker):
    """Whether -m selects a test because of this marker. `-m "not torch"` does not ask for the GPU tests."""
    if marker not in config.option.markexpr:
        return False
    try:
        selects = Expression.compile(config.option.markexpr).evaluate
    except Exception:
        # pytest reports a malformed expression itself.
        return False
    return selects(lambda name, **_: name == marker) and not selects(lambda name, **_: False)
