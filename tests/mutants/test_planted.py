import pytest

from mutants.runner import bugs_of, catch
from opmatrix.checks.suites import SUITES, suite_for

PLANTED = [
    pytest.param(operator, bug, id=f"{operator}-{bug.name.replace(' ', '-')}", marks=[pytest.mark.soak] * bug.large)
    for operator in SUITES
    for bug in bugs_of(operator)
]


@pytest.mark.parametrize(("operator", "bug"), PLANTED)
def test_the_quick_profile_catches(operator, bug):
    failure = catch(suite_for(operator), bug)
    print(f"caught by {failure.name}: {failure.summary}")


@pytest.mark.parametrize("operator", SUITES)
def test_every_operator_has_distinct_bugs(operator):
    bugs = bugs_of(operator)
    assert bugs
    assert len({bug.name for bug in bugs}) == len(bugs)
    assert len({(bug.file, bug.old, bug.new, bug.wrap, bug.host, bug.provider) for bug in bugs}) == len(bugs)
