"""FA4's lse overflows far below a sink. One case fails for that, by name, and no other case can."""

import dataclasses
import functools

import numpy as np
import paddle
import pytest

from opmatrix.checks.attention import SUITE
from opmatrix.checks.attention.cases import Case
from opmatrix.checks.attention.inputs import Inputs
from opmatrix.checks.attention.values import KINDS
from opmatrix.checks.session import Session
from opmatrix.checks.subject import open_subject
from opmatrix.checks.suites import select
from opmatrix.checks.target import Settings, Target

OWN_CASE = "reports/sink-overflow"


def fake(host="sm100", release="new", provider="new"):
    return open_subject(Target(SUITE.operator, "fake", provider, host=host, release=release))


def run(subject, *cases, seed=0):
    with Session(SUITE, subject, Settings(seed=seed)) as session:
        return [session.run(check) for check in select([SUITE], "quick", cases)[SUITE.operator]]


def changed(subject, change):
    """The subject, with `change(lse, sink)` in place of its lse."""

    @functools.wraps(subject.value)
    def attention(*arguments, **keywords):
        out, lse = subject.value(*arguments, **keywords)
        sink = keywords["learnable_sink"].detach().astype("float32").numpy()[:, None]
        return [out, paddle.to_tensor(change(lse.numpy(), sink))]

    return dataclasses.replace(subject, value=attention)


@pytest.mark.parametrize(
    ("host", "release"), [("sm100", "new"), ("sm90", "late"), ("sm100", "flashmask"), ("sm90", "flashmask")]
)
def test_it_is_expected_of_a_provider_and_is_a_plain_failure_of_an_implementation(host, release):
    with fake(host, release) as subject:
        (known,) = run(subject, OWN_CASE)
        (own,) = run(dataclasses.replace(subject, target=Target(SUITE.operator, "impl")), OWN_CASE)
    assert (known.outcome, own.outcome) == ("expected failure", "failed")


@pytest.mark.parametrize(
    ("change", "outcome"),
    [
        (lambda lse, sink: np.where(np.isinf(lse), sink, lse), "passed"),
        (lambda lse, sink: np.where(np.isinf(lse), sink + 1, lse), "failed"),
        (lambda lse, sink: np.where(np.isinf(lse), -lse, lse), "failed"),
        (lambda lse, sink: np.full_like(lse, np.inf), "failed"),
        (lambda lse, sink: lse + 1, "failed"),
    ],
    ids=["mended", "mended wrongly", "minus infinity", "infinite on all rows", "wrong on the other rows"],
)
def test_it_excuses_nothing_else(change, outcome):
    with fake() as subject:
        assert run(changed(subject, change), OWN_CASE)[0].outcome == outcome


@pytest.mark.parametrize("values", KINDS)
def test_no_kind_of_values_meets_it_at_the_largest_scale_on_rows_of_one_key(values):
    fields = f'"values":"{values}","mask":"powers-of-two","dim":128,"softmax_scale":0.5,"heads":4,"batch":2'
    with fake() as subject:
        (result,) = run(subject, f'generated/calls@{{"queries":15,"keys":15,{fields},"sink":true,"backward":false}}')
    assert result.status == "passed", result.detail


@pytest.mark.parametrize(("values", "lowered"), [("normal", False), ("peaked", True), ("shifted", True)])
def test_the_sink_is_lowered_only_where_it_is_out_of_reach(values, lowered):
    case = Case(60, 60, "none", values, heads=4, dim=128, softmax_scale=0.25, window_size=0, sink=True)
    near, drawn = (
        Inputs(dataclasses.replace(case, distant_sink=distant), np.random.default_rng(1)) for distant in (False, True)
    )
    out_of_reach = drawn.far_below_sink.any(axis=(0, 2))
    assert out_of_reach.any() == lowered and not near.far_below_sink.any()
    assert (near.sink < drawn.sink).tolist() == out_of_reach.tolist()


@pytest.mark.soak
@pytest.mark.parametrize("seed", range(10))
@pytest.mark.parametrize(
    ("host", "release", "provider"),
    [
        ("sm100", "new", "new"),
        # The release "new" keeps flash_mask off Hopper.
        ("sm90", "late", "new"),
        *((host, "flashmask", "new") for host in ("sm90", "sm100")),
        *((host, "new", "paddle") for host in ("sm90", "sm100")),
    ],
)
def test_nothing_else_in_the_quick_profile_fails(host, release, provider, seed):
    with fake(host, release, provider) as subject:
        results = run(subject, seed=seed)
    failed = {result.check: result.outcome for result in results if result.status == "failed"}
    assert failed == ({} if provider == "paddle" else {OWN_CASE: "expected failure"})
    assert {"generated/calls", "backward/deterministic"} <= {r.check for r in results if r.status == "passed"}
