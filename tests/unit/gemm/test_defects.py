"""DeepGEMM's known defects: the releases that have them, and that one case meets each."""

from dataclasses import replace
from types import SimpleNamespace

import numpy as np
import pytest
from hypothesis import given, settings

from mutants.honest_gemm import Kernel, dequantised_first
from opmatrix.checks.gemm import SUITE, strategies
from opmatrix.checks.gemm.cases import Case
from opmatrix.checks.session import Session
from opmatrix.checks.subject import open_subject
from opmatrix.checks.suites import find
from opmatrix.checks.target import Settings, Target
from opmatrix.cli import main

SMALL_M, ARANGE, STORAGE, RACE = "small-m-with-c", "float32-block-scales", "odd-m-row-major-scales", "dead-channel"
STRIDES = "strided-operands-with-c"
WITH_A_DEFECT = {check.id.removeprefix("reports/"): check for check in SUITE.checks if check.defect}
# The race needs many tiles, and they are as many with fewer SMs.
SMALL_RACE = replace(WITH_A_DEFECT[RACE], case=replace(WITH_A_DEFECT[RACE].case, m=128, n=128))


def fake(host, release="new"):
    provider = {"early": "old", "old": "old", "standalone": "standalone", "paddle": "paddle"}.get(release, "new")
    return open_subject(
        Target("deep_gemm", "fake", provider, host=host, release=None if release == provider else release)
    )


def run(subject, check, **settings):
    with Session(SUITE, subject, Settings(**settings)) as session:
        return session.run(check)


@pytest.mark.parametrize(
    ("release", "host", "defects"),
    [
        ("early", "sm90", {STORAGE, RACE, STRIDES}),
        ("early", "sm100", {ARANGE, STORAGE}),
        ("old", "sm100", {STORAGE}),
        ("new", "sm90", {SMALL_M, STORAGE, RACE, STRIDES}),
        ("standalone", "sm90", {SMALL_M, STORAGE, RACE, STRIDES}),
        ("late", "sm90", {SMALL_M, RACE, STRIDES}),
        ("flashmask", "sm90", {SMALL_M, STRIDES}),
        ("flashmask", "sm100", set()),
        ("paddle", "sm90", set()),
    ],
)
def test_each_fake_has_the_defects_of_its_release(release, host, defects):
    with fake(host, release) as subject:
        subject.value.set_num_sms(4)
        results = {name: run(subject, check) for name, check in {**WITH_A_DEFECT, RACE: SMALL_RACE}.items()}

    assert {name: result.outcome for name, result in results.items() if result.status == "failed"} == dict.fromkeys(
        defects, "expected failure"
    )
    assert all(results[name].data["defect"]["link"] in results[name].summary for name in defects)


def test_on_a_build_that_cannot_pack_block_scales_every_other_layout_works():
    checks = [
        check for check in SUITE.checks if check.id.endswith(("-scales", "/nn", "/tn", "/tt")) and not check.defect
    ]
    with fake("sm100", "early") as subject:
        assert {run(subject, check).status for check in checks} == {"passed"}


@pytest.mark.parametrize("task", ["dense", "accumulate", "k-grouped"])
def test_no_generated_case_meets_a_defect_on_hopper(task):
    @settings(max_examples=200, derandomize=True, database=None, deadline=None)
    @given(strategies.cases(task, SimpleNamespace(value=None, capability=(9, 0))))
    def check(case):
        assert case.m % 4 == 0 or case.scales != "row-major"
        assert case.m > 32 or task == "dense"
        # Upstream's heuristic gives 256 x 256 x 4 groups two waves on an H100, and 128 x 256 x 4 on an H20.
        assert case.m * case.n * len(case.groups) < 128 * 256 * 4

    check()


def test_memory_that_is_too_short_is_found_though_the_product_is_right():
    """As on a device, where the stray write lands in some other tensor."""
    with fake("sm90", "flashmask") as subject:
        bridge = SimpleNamespace(
            **{name: getattr(subject.bridge, name) for name in dir(subject.bridge) if name[0] != "_"}
        )
        bridge.storage_bytes = lambda tensor: 2048
        result = run(replace(subject, bridge=bridge), WITH_A_DEFECT[STORAGE])

    assert result.outcome == "expected failure"
    assert "2,676 bytes of scales were written into 2,048" in result.detail


def test_a_defect_excuses_no_other_failure_of_its_case():
    with fake("sm90") as subject:
        idle = replace(subject, value=SimpleNamespace(fp8_gemm_nt=lambda *arguments, **keywords: None))
        assert {run(idle, WITH_A_DEFECT[name]).outcome for name in (SMALL_M, STORAGE)} == {"failed"}


@pytest.mark.parametrize(
    ("message", "status"),
    [
        ("Assertion error (csrc/apis/gemm.hpp:82): m == m_ and n == n_ and k == k_", "passed"),
        ('Assertion error (csrc/apis/../jit/compiler.hpp:228): false and "NVCC compilation failed"', "failed"),
        ("Assertion error (csrc/apis/../jit_kernels/impls/../../jit/compiler.hpp:180): return_code == 0", "failed"),
        ("Assertion error (csrc/apis/../jit_kernels/impls/smxx_layout.hpp:105): dim == 2 or dim == 3", "passed"),
    ],
)
def test_a_failing_compiler_is_no_refusal(message, status):
    def fp8_gemm_nt(*arguments):
        raise RuntimeError(message)

    with fake("sm90") as subject:
        subject = replace(subject, value=SimpleNamespace(fp8_gemm_nt=fp8_gemm_nt))
        assert run(subject, find(SUITE, "refuses/unequal-k")).status == status


@pytest.mark.parametrize(("blackwell", "expected"), [(False, ("float32", (1, 132))), (True, ("int32", (1, 132)))])
def test_scales_come_as_production_passes_them(blackwell, expected):
    kernel, seen = Kernel(dequantised_first), set()

    def fp8_gemm_nt(a, b, d):
        seen.add((kernel.bridge.array(a[1]).dtype.name, kernel.bridge.strides(a[1])))
        kernel.dense(a, b, d)

    subject = replace(kernel.subject(blackwell=blackwell), value=SimpleNamespace(fp8_gemm_nt=fp8_gemm_nt))
    assert run(subject, find(SUITE, "exact/dense")).status == "passed"
    assert seen == {expected}


def test_another_correct_arithmetic_passes_with_a_lower_share_of_equal_bits():
    check = find(SUITE, "bounded/add")
    with fake("sm90") as subject:
        same = run(subject, check)
        approximated = run(subject, replace(check, case=Case(m=1024, n=1024, k=384, add="c", output="float32")))
    other = run(Kernel(dequantised_first).subject(), check)

    assert (same.status, same.data["model"]["share"], other.status) == ("passed", 1, "passed")
    assert other.data["model"]["share"] < 0.05 and np.isclose(
        other.data["model"]["compared"], same.data["model"]["compared"]
    )
    assert "100% equal to the hardware model" in same.summary
    assert "approximated" in approximated.summary and "model" not in approximated.data


def test_a_known_defect_does_not_lower_the_share_that_equals_the_hardware_model(capsys):
    cases = ["--case", "reports/strided-operands-with-c", "--case", "bounded/add"]
    assert main(["check", "deep_gemm", "--backend", "fake", "--host", "sm90", *cases]) == 0
    summary = capsys.readouterr().out.splitlines()[-2]
    assert "1 expected failure" in summary and summary.endswith(", 100% equal to the hardware model")
