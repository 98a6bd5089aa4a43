"""`opmatrix calibrate`, as far as a CPU allows."""

import json
import time
from dataclasses import replace
from types import SimpleNamespace

import numpy as np
import pytest

import toy
from opmatrix.checks import lanes, tensor_cores
from opmatrix.checks.driver import Driver, Plan
from opmatrix.checks.session import Session
from opmatrix.checks.subject import implementation
from opmatrix.checks.suites import select
from opmatrix.checks.target import Settings, Target
from opmatrix.cli import main
from opmatrix.reference import tensor_core


def on_a_card(product, capability):
    subject = implementation("tensor_cores", None)
    bridge = subject.bridge

    def matmul(a, b):
        return bridge.tensor(product(bridge.array(a), bridge.array(b)))

    with Session(
        tensor_cores.SUITE, replace(subject, value=SimpleNamespace(matmul=matmul), capability=capability)
    ) as run:
        return {check.id: run.run(check) for check in tensor_cores.SUITE.checks}


@pytest.fixture
def small(monkeypatch):
    monkeypatch.setattr(tensor_cores, "_SIDE", 32)


@pytest.mark.parametrize(("gpu", "capability"), [("hopper", (9, 0)), ("blackwell", (10, 3))])
def test_a_card_that_follows_the_model_and_a_correct_one_that_does_not(small, gpu, capability):
    following = on_a_card(lambda a, b: tensor_core.dot(a[:, None], b, gpu=gpu), capability)
    rounding = on_a_card(lambda a, b: (a.astype(float) @ b.astype(float).T).astype(np.float32), capability)

    assert {(result.status, result.data["model"]["share"]) for result in following.values()} == {("passed", 1)}
    assert {result.status for result in rounding.values()} == {"passed"}
    assert rounding["float16/four-instructions"].data["model"]["share"] < 0.7


def test_a_wrong_card_fails_and_an_unknown_one_is_not_run(small):
    def drops_a_product(a, b):
        return a[:, 1:].astype(np.float32) @ b[:, 1:].astype(np.float32).T

    assert {result.status for result in on_a_card(drops_a_product, (9, 0)).values()} == {"failed"}
    assert {result.status for result in on_a_card(drops_a_product, (8, 0)).values()} == {"not run"}


@pytest.mark.usefixtures("toy_suites")
@pytest.mark.parametrize(
    ("body", "statuses"),
    [
        ("pass", ["passed"] * 5),
        ("len(x) == 2 and os.abort()", ["passed", "failed", "passed", "passed", "passed"]),
        (
            "len(x) == 2 and os.kill(os.getppid(), 9) or time.sleep(len(x) == 2)",
            ["passed", "failed", "passed", "passed", "passed"],
        ),
        ("len(x) == 2 and time.sleep(600)", ["passed", "not run", "passed", "passed", "passed"]),
    ],
    ids=["healthy", "crash", "lane killed", "out of time"],
)
def test_checks_run_side_by_side_and_each_gets_one_result(tmp_path, monkeypatch, body, statuses):
    (tmp_path / "slow.py").write_text(f"import os, time\ndef flashmask_attention(x):\n    {body}\n    return 2 * x\n")
    target = Target(toy.OPERATOR, "impl", impl=str(tmp_path / "slow.py"), device="cpu")
    checks = select([toy.SUITE], "quick", ["rows"])[toy.OPERATOR]
    driver, results = Driver(Plan("calibrate", {target: checks}, Settings())), {}
    # The clock passes the deadline once the four other checks are done.
    clock = SimpleNamespace(sleep=time.sleep, monotonic=lambda: 1000 * ("not run" in statuses and len(results) == 4))
    monkeypatch.setattr(lanes, "time", clock)

    for result in lanes.run(driver, [(target, check) for check in checks], 2, end=1):
        results[result.check] = result

    assert [results[check.id].status for check in checks] == statuses
    assert driver.record(list(results.values())).ok == (set(statuses) == {"passed"})
    assert driver.subjects[toy.OPERATOR]["subject"]["file"].endswith("slow.py")


@pytest.mark.torch
def test_one_record_holds_all_three_subjects(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    cases = ["tensor_cores/e4m3/one-instruction", "deep_gemm/exact/dense", "flashmask_attention/exact/causal"]

    assert main(["calibrate", "--device", "cpu", *(f"--case={case}" for case in cases)]) == 0

    record = json.loads((tmp_path / "calibration.json").read_text())
    assert {result["name"]: result["status"] for result in record["results"]} == dict(
        zip(cases, ["not run", "not run", "passed"], strict=True)
    )
    assert len(record["context"]["subjects"]) == 3 and "torch" in record["context"]["versions"]
    assert "On no GPU" in capsys.readouterr().out


def test_without_a_gpu_nothing_runs_and_that_fails(tmp_path, capsys):
    assert main(["calibrate", "--case", "tensor_cores", "--json", str(tmp_path / "record.json")]) == 1
    assert "FAILED: nothing ran" in capsys.readouterr().out


@pytest.mark.torch
def test_pytorch_takes_the_adapters_calls():
    """On a CPU, PyTorch has the FP8 product, and for the others only its check of the arguments."""
    import torch

    from opmatrix.checks.tensor_cores import cublas

    a = torch.arange(-4.0, 4.0).repeat(16, 4)
    assert torch.equal(cublas.matmul(*[a.to(torch.float8_e4m3fn)] * 2), a @ a.T)
    with torch._subclasses.FakeTensorMode():
        d = cublas.matmul(*[torch.empty(16, 32, dtype=torch.bfloat16, device="cuda")] * 2)
    assert (d.dtype, d.shape) == (torch.float32, (16, 16))
