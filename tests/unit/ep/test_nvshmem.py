"""A host where NVSHMEM cannot start gives one failure, and keeps its results of normal mode."""

import os
import subprocess
import sys
from pathlib import Path
from types import SimpleNamespace

import pytest

from mutants.bugs import Bug, planted
from opmatrix.checks.driver import Driver, Plan
from opmatrix.checks.ep import SUITE, nvshmem
from opmatrix.checks.session import Session
from opmatrix.checks.subject import implementation, open_subject
from opmatrix.checks.suites import select
from opmatrix.checks.target import Settings, Target
from opmatrix.child.ranks import run_ranks
from opmatrix.report.files import read_json

ROOT = Path(__file__).parents[3]
STAND_IN = str(Path(__file__).with_name("no_nvshmem.py"))
TARGET = Target("deep_ep", "impl", impl=STAND_IN, device="cpu")
HANG_SECONDS = 2
SIGNS = {
    "raises": "NVSHMEM is disabled",
    "exits": "exited with status 255",
    "aborts": "killed by SIGABRT",
    "hangs": f"stalled: still running after {HANG_SECONDS} s",
}
DEPENDANTS = ["2-ranks/generated/low-latency", "2-ranks/buffer/both-modes", "4-ranks/low-latency/fp8"]


@pytest.fixture
def host(monkeypatch, tmp_path):
    """Sets the trouble, and gives a function that tells on how many ranks it was met each time."""
    log = tmp_path / "attempts"
    monkeypatch.setenv("NO_NVSHMEM_LOG", str(log))
    monkeypatch.setattr(sys, "path", sys.path.copy())

    def having(where, how, who, fewest=2):
        monkeypatch.setenv("NO_NVSHMEM", f"{where} {how} {who} {fewest}")
        if how == "hangs":
            monkeypatch.setattr(nvshmem, "START_SECONDS", HANG_SECONDS)
            monkeypatch.setattr(nvshmem, "_START_SHARE_OF_TIMEOUT", 0)
        return lambda: [int(line) for line in log.read_text().split()]

    before = set(sys.modules)
    yield having
    for name in set(sys.modules) - before:
        if name.startswith(("no_nvshmem", "opmatrix_fakes")):
            del sys.modules[name]


def run(*cases):
    with open_subject(TARGET) as subject:
        return run_on(subject, *cases)


def run_on(subject, *cases):
    with Session(SUITE, subject, Settings()) as session:
        return [session.run(check) for check in select([SUITE], "full", cases)["deep_ep"]]


def statuses(results):
    return [result.status for result in results]


def ways():
    """Each place meets each kind of trouble, on one rank and on all. A third of that is enough for every run."""
    for place, where in enumerate(["hint", "buffer", "use"]):
        for kind, how in enumerate(SIGNS):
            for party, who in enumerate(["1", "all"]):
                yield pytest.param(where, how, who, marks=[pytest.mark.soak] if (place + kind + party) % 3 else [])


@pytest.mark.parametrize(("where", "how", "who"), list(ways()))
def test_one_failure_names_the_cause_and_normal_mode_goes_on(host, where, how, who):
    attempts = host(where, how, who)
    failure, *dependants, normal = run("2-ranks/low-latency/hook", *DEPENDANTS, "2-ranks/normal/fp8")
    assert (failure.status, failure.data["kind"], normal.status) == ("failed", "unavailable", "passed")
    assert all(words in failure.summary for words in ("NVSHMEM", "RDMA card", "NVSHMEM_DEBUG=INFO", SIGNS[how]))
    assert how == "raises" or "init failed for transport" in failure.detail
    assert statuses(dependants) == ["not run"] * 3
    assert all("NVSHMEM" in each.summary and "see 2-ranks/low-latency/hook" in each.summary for each in dependants)
    assert attempts() == [2]


def test_a_generated_check_that_comes_first_tries_once(host):
    attempts = host("buffer", "raises", "all")
    assert statuses(run(*DEPENDANTS)) == ["failed", "not run", "not run"]
    assert attempts() == [2]


def test_what_started_on_fewer_ranks_goes_on(host):
    attempts = host("buffer", "exits", "3", fewest=4)
    results = run(*(f"{ranks}-ranks/low-latency/{case}" for case in ("bf16", "out") for ranks in (2, 4, 8)))
    assert statuses(results) == ["passed", "failed", "not run", "passed", "not run", "not run"]
    assert "on 4 ranks" in results[1].summary and "NVSHMEM_HCA_PE_MAPPING" in results[1].detail
    assert attempts() == [4]


def test_ranks_that_cannot_meet_are_not_blamed_on_nvshmem(host, monkeypatch):
    host("nowhere", "raises", "all")
    monkeypatch.setattr("paddle.distributed.all_gather_object", lambda *arguments: os._exit(3))
    [result] = run("2-ranks/low-latency/bf16")
    assert result.data["kind"] == "crash" and "NVSHMEM" not in result.detail


def test_across_nodes_normal_mode_needs_it_too(monkeypatch):
    class Buffer:
        @staticmethod
        def get_dispatch_config(ranks):
            raise RuntimeError("NVSHMEM is disabled")

    monkeypatch.setattr(nvshmem, "RANKS_ON_A_NODE", 1)
    cases = ["2-ranks/normal/random", "2-ranks/normal/fp8", "2-ranks/low-latency/fp8"]
    results = run_on(implementation("deep_ep", SimpleNamespace(Buffer=Buffer)), *cases)
    assert statuses(results) == ["failed", "not run", "not run"]
    assert results[0].summary.startswith("normal mode across nodes cannot start")


@pytest.mark.parametrize(
    ("where", "how", "who"),
    [
        ("buffer", "aborts", "1"),
        *(
            pytest.param(*way, marks=pytest.mark.soak)
            for way in [("hint", "raises", "all"), ("use", "raises", "0"), ("use", "hangs", "1"), ("-", "exits", "0")]
        ),
    ],
)
def test_launched_ranks_outlive_it(host, where, how, who):
    def launched(group):
        # The outer call stands for paddle.distributed.launch: it has set the same variables.
        return run("2-ranks/normal/random", "2-ranks/low-latency/bf16", "2-ranks/low-latency/out", "2-ranks/normal/fp8")

    host(where, how, who)
    for results in run_ranks(launched, timeout=300):
        if where == "-":
            assert statuses(results) == ["passed"] * 4
        else:
            assert statuses(results) == ["passed", "failed", "not run", "passed"]
            assert "NVSHMEM" in results[1].summary and SIGNS[how] in results[1].summary


def assert_one_failure_and_all_of_normal_mode(record, attempts):
    assert [result.check for result in record.results if result.outcome == "failed"] == ["2-ranks/low-latency/bf16"]
    by_id = {result.check: result for result in record.results}
    assert {by_id[f"{ranks}-ranks/normal/random"].status for ranks in (2, 4, 8)} == {"passed"}
    dependants = [result for id, result in by_id.items() if "low-latency" in id or "/700" in id]
    assert len(dependants) > 30 and all("NVSHMEM" in result.summary for result in dependants)
    assert attempts == [2]


SOME = [f"--case={case}" for case in ("*/normal/random", "*low-latency*", "*/700-*")]


@pytest.mark.parametrize("cases", [SOME, pytest.param([], marks=pytest.mark.soak)], ids=["some", "all"])
def test_the_command(host, tmp_path, cases):
    attempts = host("buffer", "exits", "all")
    options = ["--impl", STAND_IN, "--device", "cpu", "--json", tmp_path / "run.json", *cases]
    done = subprocess.run([sys.executable, "-m", "opmatrix", "check", "deep_ep", *options], capture_output=True)
    assert done.returncode == 1, done.stderr
    assert_one_failure_and_all_of_normal_mode(read_json(tmp_path / "run.json"), attempts())


def test_a_new_process_knows_what_failed_and_what_started(host):
    attempts = host("buffer", "exits", "all", fewest=4)
    cases = [f"{ranks}-ranks/low-latency/{case}" for case in ("bf16", "out") for ranks in (2, 4)]
    checks, results = select([SUITE], "quick", cases)["deep_ep"], []
    # A fork would otherwise import Paddle anew each time.
    import paddle  # noqa: F401

    with Driver(Plan("check", {TARGET: checks}, Settings())) as driver:
        for check in checks:
            results.append(driver.run(TARGET, check))
            if "failed" in statuses(results):
                driver.close()
    assert (statuses(results), attempts()) == (["passed", "failed", "passed", "not run"], [4])


@pytest.mark.soak
def test_pytest(tmp_path):
    log = tmp_path / "attempts"
    first = "        if self._uses_nvshmem:\n"
    dies = f"{first}            self.rank or print(self.group_size, file=open({str(log)!r}, 'a'), flush=True)\n"
    dies += "            self.rank or os.abort()\n"
    (tmp_path / "broken_host.py").write_text(
        "from mutants.bugs import Bug, _edited\n"
        f"_edited(Bug('no NVSHMEM', 'opmatrix_fakes/ep/buffer.py', {first!r}, {dies!r})).start()\n"
    )
    options = ["--rehearse", "sm100", "--provider", "new", "-p", "broken_host", f"--record={tmp_path / 'run.json'}"]
    argv = [sys.executable, "-m", "pytest", "-m", "gpu", "tests/gpu", "-p", "no:cacheprovider", *options, *SOME]
    env = {**os.environ, "PYTHONPATH": os.pathsep.join([str(tmp_path), str(ROOT / "tests")])}
    done = subprocess.run(argv, cwd=ROOT, env=env, capture_output=True, text=True)
    assert done.returncode == 1, done.stdout
    assert_one_failure_and_all_of_normal_mode(read_json(tmp_path / "run.json"), list(map(int, log.read_text().split())))


@pytest.mark.parametrize("provider", ["new", "paddle"])
@pytest.mark.parametrize(("given", "used"), [(None, "0"), ("1", "1")])
def test_one_node_uses_nvlink_unless_the_user_forbids_it(monkeypatch, provider, given, used):
    monkeypatch.delenv("NVSHMEM_DISABLE_P2P", raising=False)
    if given:
        monkeypatch.setenv("NVSHMEM_DISABLE_P2P", given)
    line = "    runtime.dirty = False\n"
    insists = f"{line}    import os; assert os.environ['NVSHMEM_DISABLE_P2P'] == {used!r}\n"
    with planted("deep_ep", Bug("", "opmatrix_fakes/ep/low_latency.py", line, insists, provider=provider)) as subject:
        assert statuses(run_on(subject, "2-ranks/low-latency/bf16")) == ["passed"]
    assert os.environ.get("NVSHMEM_DISABLE_P2P") == given
