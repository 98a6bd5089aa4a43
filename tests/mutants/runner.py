"""Runs the quick profile on a planted bug, as far as the first failure."""

from __future__ import annotations

import importlib.util

import pytest

from mutants.bugs import Bug, planted
from opmatrix.checks.model import Check, Suite
from opmatrix.checks.session import Session
from opmatrix.checks.suites import SUITES, select
from opmatrix.checks.target import Settings
from opmatrix.report.model import Result

SETTINGS = Settings(shrink=False, timeout=120)
_controls: dict[tuple[int, str, str, str], tuple[Suite, Result]] = {}


def bugs_of(operator: str) -> list[Bug]:
    """BUGS from the modules that are named after the operator's package of checks."""
    names = [f"mutants.{kind}{SUITES[operator].rpartition('.')[2]}" for kind in ("", "reported_")]
    return [bug for name in filter(importlib.util.find_spec, names) for bug in importlib.import_module(name).BUGS]


def catch(suite: Suite, bug: Bug) -> Result:
    """The failure that exposes the bug. Asserts that it is a wrong answer, and that the bug is its cause."""
    with planted(suite.operator, bug) as subject, Session(suite, subject, SETTINGS) as session:
        outcomes = ((check, session.run(check)) for check in _profile(suite, bug))
        check, result = next((pair for pair in outcomes if pair[1].outcome == "failed" or bug.large), (None, None))
    if result and result.status == "not run" and "GiB of memory" in result.summary:
        pytest.skip(result.summary)
    assert check and result, f"{bug.name} passed every check of the quick profile on {bug.host}"
    assert result.data["kind"] == "mismatch", f"{bug.name} is not caught: this is no wrong answer.\n{result.detail}"
    control = _without_the_bug(suite, check, bug.host, bug.provider)
    assert control.status == "passed", f"{control.name} does not pass without the bug:\n{control.detail}"
    return result


def _profile(suite: Suite, bug: Bug) -> list[Check]:
    likely = select([suite], "quick", [bug.first])[suite.operator] if bug.first else []
    assert bug.large or all(check.profile == "quick" for check in likely), f"{bug.first} is in the full profile"
    return [*likely, *(check for check in select([suite], "quick")[suite.operator] if check not in likely)]


def _without_the_bug(suite: Suite, check: Check, host: str, provider: str) -> Result:
    """Once for all the bugs that one check catches."""
    key = (id(suite), check.id, host, provider)
    if key not in _controls:
        with (
            planted(suite.operator, Bug("honest", host=host, provider=provider)) as subject,
            Session(suite, subject, SETTINGS) as session,
        ):
            # With the suite, so that no other takes its id.
            _controls[key] = suite, session.run(check)
    return _controls[key][1]
