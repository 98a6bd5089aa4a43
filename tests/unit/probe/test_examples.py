import json
import subprocess
import sys
from pathlib import Path

import pytest

EXAMPLES = Path(__file__).parents[3] / "examples"


def test_the_buggy_engines_bugs_are_all_found(probe, monkeypatch):
    monkeypatch.chdir(EXAMPLES / "buggy")

    def found(target, scenarios):
        findings = probe({}, target, scenarios).findings
        return {(kind, Path(place.partition(":")[0]).name, name) for kind, place, name in findings}

    assert {
        ("escaped", "attention.py", "new-sm100"),
        ("missed", "attention.py", "both+flash_mask-sm100-old-without-flash-mask"),
    } <= found("engine.layers.attention", "--host sm100 --fault none --fault old-without-flash-mask")
    assert {
        ("swallowed-interrupt", "gemm.py", "old-sm100"),
        ("logging-handlers", "gemm.py", "new-sm100"),
        ("escaped", "platform.py", "old-sm90-no-nvcc"),
    } <= found("engine.layers.gemm:load_deep_gemm", "--host sm90 --host sm100 --fault none --fault no-nvcc")
    assert {("hidden-cause", "moe.py", "old-sm80"), ("swallowed-interrupt", "moe.py", "old-cpu")} <= found(
        "engine.layers.moe:load_deep_ep", "--host cpu --host sm80 --fault none"
    )


@pytest.mark.parametrize("scenarios", ["--host sm100 --fault none", pytest.param("", marks=pytest.mark.soak)])
def test_the_repaired_engine_gets_no_finding(probe, monkeypatch, scenarios):
    monkeypatch.chdir(EXAMPLES / "repaired")
    run = probe({}, scenarios)
    assert (run.status, run.findings) == (0, set())


def test_the_repaired_loaders_are_fully_covered_under_plain_coverage(tmp_path, monkeypatch):
    monkeypatch.setenv("COVERAGE_FILE", str(tmp_path / "data"))
    for words in (["run", "-m", "pytest", "-p", "no:cacheprovider"], ["json", "-o", tmp_path / "coverage.json"]):
        subprocess.run([sys.executable, "-m", "coverage", *words], cwd=EXAMPLES / "repaired", check=True)
    files = json.loads((tmp_path / "coverage.json").read_text())["files"]
    for loader in ("attention", "gemm", "moe"):
        assert files[f"engine/layers/{loader}.py"]["summary"]["percent_covered"] == 100
