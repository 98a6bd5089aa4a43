"""Which operators have checks, and which of those checks a run selects."""

from __future__ import annotations

import difflib
import fnmatch
import importlib
from collections.abc import Sequence

from opmatrix.checks import generation
from opmatrix.checks.model import Check, Suite
from opmatrix.checks.target import Profile
from opmatrix.errors import UsageError, choose

# A new operator needs one line here: the package that exposes its SUITE.
SUITES = {
    "flashmask_attention": "opmatrix.checks.attention",
    "deep_gemm": "opmatrix.checks.gemm",
    "deep_ep": "opmatrix.checks.ep",
}
# No provider has it, so it runs only where it is named.
BESIDE_THE_OPERATORS = {"tensor_cores": "opmatrix.checks.tensor_cores"}


def suite_for(operator: str) -> Suite:
    package = BESIDE_THE_OPERATORS.get(operator) or SUITES[choose("operator", operator, SUITES)]
    suite: Suite = importlib.import_module(package).SUITE
    return suite


def select(
    suites: Sequence[Suite], profile: Profile, cases: Sequence[str] = (), *, on_gpus: bool = False
) -> dict[str, list[Check]]:
    """Each operator's checks in `profile`, or only those that `cases` name.

    A case is an id, a group, a glob or ID@JSON, with or without its operator in front. An id needs no profile.
    """
    chosen: dict[str, dict[str, Check]] = {suite.operator: {} for suite in suites}
    for case in cases or ["*"]:
        matches = [
            (suite.operator, check) for suite in suites for check in _matching(suite, profile, case.strip(), on_gpus)
        ]
        if not matches:
            raise UsageError(_no_such_case(suites, case.strip()))
        for operator, check in matches:
            chosen[operator][check.id] = check
    return {operator: list(checks.values()) for operator, checks in chosen.items() if checks}


def find(suite: Suite, id: str) -> Check:
    return select([suite], "full", [id])[suite.operator][0]


def _matching(suite: Suite, profile: Profile, case: str, on_gpus: bool = False) -> list[Check]:
    pattern, at, fields = case.partition("@")
    named = [check for check in suite.checks if pattern in (check.id, f"{suite.operator}/{check.id}")]
    if at:
        return [generation.pinned(check, fields) for check in named]
    return named or [
        check
        for check in suite.checks
        if (profile in ("full", check.profile) or (on_gpus and check.quick_on_gpus))
        and any(
            fnmatch.fnmatchcase(name, glob)
            for name in (check.id, f"{suite.operator}/{check.id}")
            for glob in (pattern, f"{pattern.rstrip('/')}/*")
        )
    ]


def _no_such_case(suites: Sequence[Suite], case: str) -> str:
    if any(_matching(suite, "full", case) for suite in suites):
        return f"The checks that match {case!r} are all in the full profile. Add --profile full."
    ids = [prefix + check.id for suite in suites for check in suite.checks for prefix in ("", f"{suite.operator}/")]
    close = difflib.get_close_matches(case.partition("@")[0], ids, n=1)
    hint = f" Did you mean {close[0]!r}?" if close else ""
    return f"No check matches {case!r}.{hint} `opmatrix check --list` shows them all."
