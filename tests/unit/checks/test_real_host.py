"""The path that real kernels take, through both fronts, on a mock of Paddle that claims GPUs (tests/toy/host)."""

import pytest

from opmatrix.checks.pytest_front import environment_of_worker
from toy.running import CHECK, FRONTS, PYTEST


@FRONTS
def test_with_no_gpu_one_line_says_why(on_host, front):
    run = on_host(front, gpus=0)
    [line] = run.text.strip().splitlines()
    assert (run.status, run.record["ok"]) == (1, False)
    assert "nothing ran: no GPU" in line


@FRONTS
def test_installed_fakes_are_refused_in_one_line(on_host, front, tmp_path):
    (tmp_path / "deep_ep-1.dist-info").mkdir()
    (tmp_path / "deep_ep-1.dist-info" / "METADATA").write_text("Name: deep_ep\nVersion: 1+opmatrix.fake\n")
    run = on_host(front)
    [line] = run.text.strip().splitlines()
    assert run.status == 1
    assert "refuses fakes, and these are installed: deep_ep" in line


@pytest.mark.parametrize(
    ("front", "trouble", "words"),
    [(CHECK, "fake", "a real run refuses"), (CHECK, "broken", "libflashattn.so"), (PYTEST, "abort", "SIGABRT")],
)
def test_a_provider_that_is_fake_or_broken_is_one_failure(on_host, front, trouble, words):
    run = on_host(front, trouble=trouble)
    attention, deep_ep = sorted(run.results.values(), key=lambda result: result["status"])
    assert (run.status, attention["status"], deep_ep["status"]) == (1, "failed", "not run")
    assert words in attention["summary"]


def test_a_trap_fails_its_own_check_and_no_later_one(on_host):
    run = on_host(CHECK, "flashmask_attention", "--case", "rows", trouble="trap")
    assert [result["status"] for result in run.results.values()] == ["passed", "failed", "passed", "passed", "passed"]
    assert {result["backend"] for result in run.results.values()} == {"real"}
    assert {"driver", "nvcc"} <= run.record["context"]["hardware"].keys()
    assert run.record["context"]["hardware"]["gpus"] == ["Toy GPU (capability 9.0)"]


def test_xdist_workers_get_a_gpu_each_and_their_results_reach_the_record(on_host):
    run = on_host(PYTEST, "-n", "2", gpus=2, CUDA_VISIBLE_DEVICES="4,6")
    passed = [result for result in run.results.values() if result["status"] == "passed"]
    assert (run.status, len(passed)) == (0, 6)
    assert {result["data"]["notes"]["devices"][0] for result in passed} == {"4,6", "6,4"}
    assert run.record["context"]["subjects"]["flashmask_attention[paddle]"]["file"].endswith("functional.py")
    assert "deep_ep[paddle]\n  provider paddle is absent" in run.text


@pytest.mark.parametrize(
    ("words", "line"),
    [
        (["--first", "1", "--require", "deep_ep"], "deep_ep is required, and none of its checks ran"),
        (["--case", "flashmask_attention/trap"], "FAILED: nothing ran: runs on fakes only"),
        (["-k", "no_such_test"], "FAILED: nothing ran: no check was selected"),
    ],
)
def test_pytest_is_not_green_unless_it_ran_what_was_asked(on_host, words, line):
    run = on_host(PYTEST, *words)
    assert run.status == 1
    assert line in run.text


@pytest.mark.parametrize(
    ("listed", "gpus", "number", "visible"),
    [(None, 3, 4, "1,2,0"), ("GPU-a, GPU-b", 2, 1, "GPU-b,GPU-a"), ("3,-1,5", 1, 1, "3")],
)
def test_each_worker_sees_another_gpu_first(monkeypatch, listed, gpus, number, visible):
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)
    if listed:
        monkeypatch.setenv("CUDA_VISIBLE_DEVICES", listed)
    assert environment_of_worker(number, gpus)["CUDA_VISIBLE_DEVICES"] == visible


@FRONTS
def test_both_fronts_give_up_on_a_provider_that_keeps_crashing(on_host, front):
    run = on_host(front, "--case", "flashmask_attention/rows", trouble="crash")
    assert sorted(result["data"].get("kind") or result["summary"] for result in run.results.values()) == [
        *["crash"] * 3,
        *["given up after 3 crashes"] * 2,
    ]
