"""The checks of deep_gemm: what they run on each kind of subject, and what they leave out."""

from dataclasses import replace
from types import SimpleNamespace

import numpy as np
import pytest

from mutants.honest_gemm import Kernel, dequantised_first
from opmatrix.checks.gemm import SUITE
from opmatrix.checks.gemm.cases import Case
from opmatrix.checks.gemm.problems import draw
from opmatrix.checks.session import Session
from opmatrix.checks.subject import implementation, open_subject
from opmatrix.checks.suites import select
from opmatrix.checks.target import Target
from opmatrix.errors import UsageError


def run(subject, *cases):
    with Session(SUITE, subject) as session:
        return {check.id: session.run(check) for check in select([SUITE], "quick", cases)["deep_gemm"]}


def having(status, results):
    return {id for id, result in results.items() if result.status == status}


def only(**functions):
    return implementation("deep_gemm", SimpleNamespace(**functions))


@pytest.fixture
def kernel():
    return Kernel(dequantised_first)


def test_a_gpu_without_kernels_runs_nothing_not_even_the_helpers():
    with open_subject(Target("deep_gemm", "fake")) as subject:
        results = run(replace(subject, capability=(12, 0)), "exact/dense", "helpers/per-token")

    assert {result.summary for result in results.values()} == {
        "deep_gemm has kernels for compute capability 9 and 10, not 12"
    }


@pytest.mark.parametrize("alignment", [0, None, 2**40])
def test_a_senseless_alignment_is_the_implementations_failure(alignment):
    subject = only(m_grouped_fp8_gemm_nt_contiguous=print, get_mk_alignment_for_contiguous_layout=lambda: alignment)

    (result,) = run(subject, "contiguous/ragged").values()

    assert result.data["kind"] == "mismatch" and f"alignment is {alignment}" in result.summary


def test_the_first_generation_gets_only_what_it_can_take(kernel):
    results = run(kernel.subject(old_names=True), "names", "add", "exact/tails", "refuses/unequal-k")

    assert results["names/dense"].data["notes"]["called"] == ["gemm_fp8_fp8_bf16_nt"]
    assert having("passed", results) == {
        *(f"names/{task}" for task in ("dense", "accumulate", "contiguous", "masked", "k-grouped")),
        "add/in-place",
        "add/every-code",
        "add/k-grouped",
    }
    assert not having("failed", results)
    assert "N in steps of 64" in results["exact/tails"].summary
    assert "checks taken out" in results["refuses/unequal-k"].summary


def test_a_wrong_old_name_fails_beside_a_right_new_one(kernel):
    result = run(only(fp8_gemm_nt=kernel.dense, gemm_fp8_fp8_bf16_nt=lambda *_: None), "names/dense")["names/dense"]

    assert result.status == "failed"
    assert "gemm_fp8_fp8_bf16_nt" in result.detail


def test_an_implementation_on_a_cpu_gets_float32_scales_and_the_hopper_bound(kernel):
    seen = set()

    def fp8_gemm_nt(a, b, d):
        seen.update(kernel.bridge.array(scales).dtype.name for _, scales in (a, b))
        kernel.dense(a, b, d)

    results = run(only(fp8_gemm_nt=fp8_gemm_nt), "bounded/normal", "layout/packed-scales", "generated/dense")

    assert seen == {"float32"}
    assert results["bounded/normal"].data["notes"]["bound"] == ["hopper"]
    assert having("not run", results) == {"layout/packed-scales"}


def test_what_an_implementation_lacks_or_declines_is_not_run(kernel):
    def declines(*arguments):
        raise NotImplementedError("no groups yet")

    subject = only(fp8_gemm_nt=lambda a, b, d: kernel.dense(a, b, d), m_grouped_fp8_gemm_nt_masked=declines)
    reasons = {
        "contiguous/ragged": "it has no m_grouped_fp8_gemm_nt_contiguous",
        "masked/ragged": "no groups yet",
        "add/in-place": "does not take c and recipe",
        "helpers/per-token": "it has no per_token_cast_to_fp8",
        "refuses/unequal-k": "not tested",
        "reports/scales-with-a-mantissa": "fakes only",
    }

    for id, result in run(subject, *reasons).items():
        assert (result.status, reasons[id] in result.summary) == ("not run", True), result


def test_returning_the_product_in_place_of_writing_it_is_explained(kernel):
    result = run(only(fp8_gemm_nt=lambda a, b, d: d.clone()), "exact/one-tile")["exact/one-tile"]

    assert result.status == "failed"
    assert "write into d" in result.summary


@pytest.mark.parametrize("call", ["contiguous", "masked"])
def test_a_grouped_call_must_survive_having_no_rows_at_all(kernel, call):
    def careless(a, b, d, layout, *hint):
        assert layout.numpy().any()
        getattr(kernel, call)(a, b, d, layout, *hint)

    name = f"m_grouped_fp8_gemm_nt_{call}"
    assert having("failed", run(only(**{name: careless}), f"{call}/*-groups", f"{call}/no-rows")) == {f"{call}/no-rows"}
    assert having("passed", run(kernel.subject(), f"{call}/no-rows")) == {f"{call}/no-rows"}


def test_a_failure_against_a_bound_calls_it_uncalibrated():
    high = Kernel(lambda *operands: 1.05 * dequantised_first(*operands))

    for subject in (high.subject(), high.subject(blackwell=True)):
        results = run(subject, "bounded/normal", "exact/dense")
        assert "uncalibrated" in results["bounded/normal"].detail
        assert results["exact/dense"].status == "failed"
        assert "uncalibrated" not in results["exact/dense"].detail


def test_a_generated_failure_shrinks_and_replays():
    def drops_a_second_block(a, a_scales, b, b_scales):
        return dequantised_first(a[:, :128], a_scales[:, :128], b[:, :128], b_scales[:, :128])

    subject = Kernel(drops_a_second_block).subject()

    replay = run(subject, "generated/dense")["generated/dense"].data["replay"]

    case = replay.split("--case ")[1].strip("'")
    assert case == 'generated/dense@{"m":1,"n":8,"k":144}'
    assert having("failed", run(subject, case)) == {case}


def test_a_library_that_accepts_a_wrong_call_fails():
    with open_subject(Target("deep_gemm", "fake")) as subject:
        lax = replace(subject, value=SimpleNamespace(fp8_gemm_nt=lambda *_: None))
        assert "was accepted" in run(lax, "refuses/float16-output")["refuses/float16-output"].summary


def test_a_fake_that_honours_a_scales_mantissa_on_blackwell_fails(kernel):
    too_kind = replace(kernel.subject(blackwell=True), target=Target("deep_gemm", "fake"))

    [result] = run(too_kind, "reports/scales-with-a-mantissa").values()

    assert (result.status, "gave the right answer" in result.summary) == ("failed", True)


def test_groups_start_on_the_alignment_that_the_library_asks_for():
    with open_subject(Target("deep_gemm", "fake")) as subject:
        subject.value.set_mk_alignment_for_contiguous_layout(192)
        assert run(subject, "contiguous/ragged")["contiguous/ragged"].status == "passed"


def test_padding_holds_any_codes_but_valid_scales():
    problem = draw(Case("masked", m=128, groups=(1, 0)), np.random.default_rng(0), power_of_two=True)

    assert len(np.unique(problem.a.codes[1].view(np.uint8))) == 256
    assert set(np.unique(problem.a.scales)) == {0.5, 1, 2}


@pytest.mark.parametrize(
    ("fields", "message"),
    [
        ('{"m":1,"k":100}', "multiple of 16"),
        ('{"m":-1}', "none negative"),
        ('{"m":1.5}', "whole numbers"),
        ('{"values":"cauchy"}', "must be one of"),
        ('{"m":100000,"n":100000}', "at most"),
        ('{"settings":[["num_sms",-1]]}', "settings must be"),
        ('{"call":"masked","m":128,"groups":[129]}', "more than m rows"),
        ('{"call":"contiguous"}', "1 to 1024 groups"),
        ('{"m":1,"add":"c"}', "float32 output"),
    ],
)
def test_a_case_typed_wrongly_is_refused_at_once(fields, message):
    with pytest.raises(UsageError, match=message):
        select([SUITE], "quick", [f"generated/dense@{fields}"])
