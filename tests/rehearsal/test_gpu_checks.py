"""`pytest -m gpu` on fakes: every check passes, and only those are left out that the host or the provider lacks."""

import os
import re
import subprocess
import sys
from pathlib import Path

import pytest

from opmatrix.checks.suites import select, suite_for
from opmatrix.report.files import read_json

ROOT = Path(__file__).parents[2]
BLACKWELL_ONLY = {
    "exact/float32-output",
    "layout/packed-scales",
    "layout/packed-wide-scales",
    "add/bias",
    "contiguous/packed-scales",
    "masked/packed-scales",
    "reports/scales-with-a-mantissa",
}


def rehearse(folder, host, *options, measured=False):
    file = folder / "record.json"
    options = ["--rehearse", host, "-v", "-p", "no:cacheprovider", f"--record={file}", *options]
    coverage = (
        {"COVERAGE_PROCESS_START": str(ROOT / "pyproject.toml")} if measured and "COVERAGE_FILE" in os.environ else {}
    )
    argv = [sys.executable, "-m", "pytest", "-m", "gpu", "tests/gpu", *options]
    done = subprocess.run(argv, cwd=ROOT, env={**os.environ, **coverage}, text=True, capture_output=True)
    assert done.returncode == 0, done.stdout + done.stderr
    record = read_json(file)
    assert {result.backend for result in record.results} == {"fake"}
    return record.results, done.stdout


def not_run(results, operator, provider):
    own = [result for result in results if (result.operator, result.provider) == (operator, provider)]
    assert any(result.status == "passed" for result in own)
    return {result.check for result in own if result.status == "not run"}


def fixed_groups(operator):
    """All but the generated cases and the pairs, which tests/mutants runs on the same fakes."""
    groups = {check.id.partition("/")[0] for check in select([suite_for(operator)], "quick")[operator]}
    return [f"--case={operator}/{group}" for group in sorted(groups - {"generated", "pairs"})]


ATTENTION_AND_GEMM = [*fixed_groups("flashmask_attention"), *fixed_groups("deep_gemm")]


def short_and_whole(*deep_ep):
    short = [*ATTENTION_AND_GEMM, *(f"--case={case}" for case in deep_ep)]
    return pytest.mark.parametrize("cases", [short, pytest.param([], marks=pytest.mark.soak)], ids=["short", "whole"])


@short_and_whole("2-ranks", "4-ranks/*/unequal-ranks")
def test_blackwell_runs_the_fork_and_the_built_ins_with_deep_ep_on_one_worker(tmp_path, cases):
    results, printed = rehearse(tmp_path, "sm100", "-n", "2", *cases, measured=True)
    assert not_run(results, "deep_gemm", "new") == set()
    for provider, lacking in (("new", 14), ("paddle", 19)):
        left_out = not_run(results, "flashmask_attention", provider)
        assert len(left_out) == lacking
        assert "refusals/unsupported-head-dim" in left_out, "only a provider that never falls back refuses it"
    for provider, lacking in (("new", 1), ("paddle", 9)):
        assert sum(check.startswith("2-ranks/") for check in not_run(results, "deep_ep", provider)) == lacking
    assert len(set(re.findall(r"\[(gw\d)\].* PASSED .*\[deep_ep\[", printed))) == 1


# Of deep_ep's checks only the layer, which multiplies, depends on the host.
@short_and_whole("2-ranks/layer")
def test_hopper_runs_all_but_what_is_for_blackwell(tmp_path, cases):
    results, _ = rehearse(tmp_path, "sm90", *cases)
    assert not_run(results, "deep_gemm", "new") == BLACKWELL_ONLY
    expected = {result.check for result in results if result.role == "expected" and result.operator == "deep_gemm"}
    assert expected == {
        "reports/small-m-with-c",
        "reports/odd-m-row-major-scales",
        "reports/dead-channel",
        "reports/strided-operands-with-c",
    }
    for provider in ("new", "paddle"):
        assert "2-ranks/layer/prefill" not in not_run(results, "deep_ep", provider)
    (tails,) = [result for result in results if result.name == "deep_gemm[new]/add/strided-tails"]
    assert "strided a and b" in tails.data["not_run"]
