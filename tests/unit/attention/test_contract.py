"""The contract's cases are what their classes say, and the kernel gets the layouts and sizes that a case names."""

import re
from dataclasses import replace
from functools import wraps
from pathlib import Path

import numpy as np
import paddle
import pytest

from mutants import plain_attention
from opmatrix.checks.attention import SUITE, numerics
from opmatrix.checks.attention.cases import Case
from opmatrix.checks.attention.contract import contract
from opmatrix.checks.attention.huge import Copies
from opmatrix.checks.attention.library import Route
from opmatrix.checks.planning import plan
from opmatrix.checks.session import Session
from opmatrix.checks.subject import implementation, open_subject
from opmatrix.checks.suites import find, select
from opmatrix.checks.target import Target

SMALL = Case(5, 5, "causal", batch=2, heads=3, kv_heads=3, dim=8)


def run(function, case, like="exact/causal"):
    with Session(SUITE, implementation(SUITE.operator, function)) as session:
        return session.run(replace(find(SUITE, like), case=case))


def spoiling(index, value):
    """A correct kernel, but for these elements of the output."""

    @wraps(plain_attention.flashmask_attention)
    def attention(*arguments, **keywords):
        out, lse = plain_attention.flashmask_attention(*arguments, **keywords)
        error = np.zeros(out.shape, np.float32)
        error[index] = value
        return [(out.astype("float32") + paddle.to_tensor(error)).astype(out.dtype), lse]

    return attention


@pytest.mark.parametrize("route", [Route("FA2", 2), Route("FA3", 3), Route("FA4", 4)], ids=lambda route: route.kernel)
def test_each_row_gives_a_case_of_its_classes_that_the_kernel_takes(route):
    whole, rng = contract(route), np.random.default_rng(0)
    for row in plan(whole, rng):
        case = whole.build(row, rng)
        assert route.lacks(case) is None, row
        counts = {"batch": case.batch, "heads": case.heads, "queries": case.queries, "keys": case.keys}
        if large := re.fullmatch(r"(\w+) past (.+)", row["large"]):
            assert counts[large[1]] > int(large[2].replace(",", "")), row
        for name in ("queries", "keys"):
            beside = {"just under a tile edge": 63, "on a tile edge": 0, "just over a tile edge": 1}.get(row[name])
            assert beside in (None, counts[name] % 64), row


@pytest.mark.parametrize(
    ("fields", "strides"),
    [
        ({}, [120, 24, 8, 1]),
        ({"k_layout": "transposed"}, [120, 8, 40, 1]),
        ({"k_layout": "batch-inside"}, [24, 48, 8, 1]),
        ({"k_layout": "all-gaps"}, [512, 64, 16, 1]),
        ({"k_layout": "same-for-heads"}, [40, 8, 0, 1]),
        ({"fused": "qkv"}, [360, 72, 8, 1]),
        ({"fused": "qkv-by-head"}, [360, 72, 24, 1]),
    ],
)
def test_a_layout_is_what_the_kernel_gets(fields, strides):
    seen = []

    @wraps(plain_attention.flashmask_attention)
    def attention(q, k, *arguments, **keywords):
        seen.append(k.strides)
        return plain_attention.flashmask_attention(q, k, *arguments, **keywords)

    result = run(attention, replace(SMALL, **fields))
    assert (result.status, seen) == ("passed", [strides]), result.detail


@pytest.mark.parametrize(
    ("row", "value", "told"), [(256, 1, "out: "), (699, 1, "out: "), (333, np.nan, "NaN in a row outside the sample")]
)
def test_a_sampled_case_judges_the_rows_at_limits_and_sees_nan_in_any(row, value, told):
    case = Case(700, 8, "full", dim=8, sampled=1, backward=False)
    assert run(spoiling(np.s_[:, row], 0), case).status == "passed"
    assert told in run(spoiling(np.s_[:, row], value), case).summary


@pytest.mark.parametrize(("along", "last"), [("batch", np.s_[-1]), ("head", np.s_[:, :, -1])])
def test_the_last_of_many_copies_is_judged(along, last):
    copies = Copies(SMALL, along, 9)
    assert run(spoiling(last, 0), copies, "huge/keys").status == "passed"
    assert run(spoiling(last, 1), copies, "huge/keys").summary.startswith("copy 8 of 9: out")


def test_a_change_that_the_kernel_declines_is_passed_over_but_not_the_first_call():
    def declines(*arguments, **keywords):
        raise NotImplementedError("not here")

    changes = find(SUITE, "again/options").case
    assert run(plain_attention.flashmask_attention, changes, "again/options").status == "passed"
    assert run(declines, changes, "again/options").status == "not run"


@pytest.mark.soak
@pytest.mark.parametrize(("host", "gpu"), [("sm90", "Hopper"), ("sm100", "Blackwell")])
def test_the_manual_gives_the_number_of_kernels(host, gpu, monkeypatch):
    """By what flash_mask's cache keys hold."""
    kernels, forward = set(), numerics.Run.forward

    def counting(run, **keywords):
        results, case = forward(run, **keywords), run.case
        common = (case.dtype, case.dims, case.heads // case.kv_heads, case.family.causal, case.family.columns)
        if not run.built_in:
            kernels.add(("forward", *common, run.wants_lse or run.trains, case.sink))
            kernels.update([("backward", *common, case.deterministic)] * run.trains)
        return results

    monkeypatch.setattr(numerics.Run, "forward", counting)
    with open_subject(Target(SUITE.operator, "fake", "standalone", host=host)) as fake, Session(SUITE, fake) as session:
        for check in select([SUITE], "quick")[SUITE.operator]:
            session.run(check)

    print(len(kernels))
    manual = (Path(__file__).parents[3] / "docs/reference/performance.md").read_text()
    stated = int(re.search(rf"(\d+) on {gpu}", manual)[1])
    assert abs(len(kernels) - stated) <= 0.1 * stated
