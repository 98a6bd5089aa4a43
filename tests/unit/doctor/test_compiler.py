"""The nvcc that DeepGEMM needs at its first call."""

import pytest

from opmatrix.child import process
from opmatrix.doctor import compiler
from opmatrix.doctor.attempts import Answer, simulated
from opmatrix.doctor.examination import examine
from opmatrix.doctor.layout import Layout
from opmatrix.doctor.situation import Situation
from opmatrix.matrix.machine import Machine
from staged import nvcc

HOPPER, B200, B300 = (9, 0), (10, 0), (10, 3)


@pytest.fixture(autouse=True)
def toolkit(tmp_path, monkeypatch):
    """Installs an nvcc where one of DeepGEMM's sources will find it. The host's own are out of sight."""
    for variable in ("CUDA_HOME", "CUDA_PATH", "DG_JIT_NVCC_COMPILER", "DG_JIT_USE_NVRTC"):
        monkeypatch.delenv(variable, raising=False)
    monkeypatch.setenv("PATH", str(tmp_path / "PATH/bin"))
    monkeypatch.setattr(compiler, "_DEFAULT_HOME", str(tmp_path / "default"))

    def toolkit(source, release):
        home = tmp_path / source
        home.mkdir()
        if release:
            nvcc(home / "bin", release)
        if source not in ("PATH", "default"):
            monkeypatch.setenv(source, str(home / "bin/nvcc" if source.startswith("DG") else home))
        return home

    return toolkit


def judged(capability=HOPPER, version="2.5.0", driver=None, **answer):
    answers = {"deep_gemm/new": Answer("loaded", file="deep_gemm.py", version=version, **answer)}
    situation = Situation(Machine(driver_cuda=driver), {}, Layout.of_files([]), capability=capability)
    return next(iter(compiler.inspect(answers, situation, 10)), None)


def test_a_deep_gemm_that_imports_may_still_lack_its_compiler(site, paddle_imported, toolkit):
    """https://github.com/vllm-project/vllm/issues/49051"""
    toolkit("PATH", "12.6")
    site.fakes("runtime")
    site.write("deep_gemm/__init__.py", "__version__ = '2.8.2'")
    site.write("paddlefleet_ops/__init__.py", "from . import deep_gemm\nis_deep_gemm_available = lambda: True")
    site.write("paddlefleet_ops/deep_gemm/__init__.py", "__version__ = '2.5.0'")
    with simulated("sm90"):
        results = {result.name: result for result in examine(launch=process.fork).results}
    assert results["deep_gemm/standalone"].status == results["nvcc/deep_gemm/new"].status == "passed"
    assert "nvcc 12.6 is too old" in results["nvcc/deep_gemm/standalone"].data["cause"]


@pytest.mark.parametrize(
    ("capability", "version", "too_old", "enough"),
    [
        (HOPPER, "2.5.0", "12.2", "12.3"),
        (HOPPER, "", "11.8", "12.3"),
        (B200, "2.6.1", "12.6", "12.8"),
        (B300, "2.5.0", "12.8", "12.9"),
        (HOPPER, "2.8.2", "12.8", "12.9"),
    ],
)
def test_the_oldest_nvcc_depends_on_the_gpu_and_the_release(toolkit, capability, version, too_old, enough):
    toolkit("PATH", too_old)
    result = judged(capability, version)
    assert result.data["kind"] == "cuda-mismatch"
    assert f"needs nvcc {enough} or newer" in result.detail
    toolkit("CUDA_HOME", enough)
    result = judged(capability, version)
    assert (result.status, bool(result.data["notes"])) == ("passed", enough != "12.9")


@pytest.mark.parametrize(
    ("first", "second"),
    [("DG_JIT_NVCC_COMPILER", "CUDA_HOME"), ("CUDA_HOME", "CUDA_PATH"), ("CUDA_PATH", "PATH"), ("PATH", "default")],
)
def test_the_first_nvcc_counts_and_a_good_one_behind_it_is_advised(toolkit, first, second):
    toolkit(first, "12.1")
    good = toolkit(second, "13.0")
    result = judged()
    assert f"from {first}" in result.data["cause"]
    assert f"installed already: set CUDA_HOME to {good}" in result.data["next_step"]
    assert judged(driver=(12, 9)).data["next_step"].startswith("Install a CUDA toolkit 12.3 or newer")


def test_no_nvcc_at_all_or_none_in_cuda_home(toolkit):
    assert judged().data["kind"] == "missing-toolkit"
    toolkit("PATH", "13.0")
    assert "newer than the driver" in judged(driver=(12, 9)).data["notes"][0]
    toolkit("CUDA_HOME", None)
    assert "CUDA_HOME/bin/nvcc is missing" in judged().data["cause"]


def test_where_no_nvcc_will_run(monkeypatch):
    assert [judged(None), judged((8, 0)), judged(fake=True)] == [None] * 3
    monkeypatch.setenv("DG_JIT_USE_NVRTC", "1")
    assert (judged().status, judged(version="2.8.2").status) == ("not run", "failed")
