"""A kernel that computes nothing must not pass on the cases that need nothing computed."""

import pytest

from opmatrix.checks.ep.cases import Normal
from opmatrix.cli import main
from opmatrix.report.files import read_json

ONLY_EMPTY = """
def fp8_gemm_nt(a, b, d, **options):
    if 0 not in a[0].shape:
        raise NotImplementedError
"""


@pytest.fixture
def check(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "kernel.py").write_text(ONLY_EMPTY)

    def check(*words):
        cases = [f"--case=exact/{name}" for name in ("no-rows", "no-k", "tails")]
        status = main(["check", "deep_gemm", *words, *cases, "--json", "out.json"])
        return status, {each.name.rpartition("/")[2]: each for each in read_json("out.json").results}

    return check


def test_empty_cases_alone_are_no_pass_and_meet_no_requirement(check):
    status, results = check("--impl", "kernel.py", "--device", "cpu", "--require", "deep_gemm")
    assert (status, results["deep_gemm"].status) == (1, "failed")
    assert results["no-rows"].status == "not run"
    assert results["no-rows"].summary.startswith("only empty cases ran")


def test_beside_a_case_with_elements_they_count(check):
    status, results = check("--backend", "fake")
    assert (status, {each.status for each in results.values()}) == (0, {"passed"})
    assert {name for name, each in results.items() if each.data.get("empty")} == {"no-rows", "no-k"}


def test_traffic_is_empty_only_if_no_rank_has_a_token():
    assert [Normal(tokens=tokens).is_empty for tokens in ((0,), (0, 11))] == [True, False]
