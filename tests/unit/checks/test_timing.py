"""--benchmark, on a clock that only the kernels move."""

import itertools
import json
from types import SimpleNamespace

import pytest

from opmatrix.checks import timing
from opmatrix.checks import trial as trial_module
from opmatrix.checks.model import Suite, fixed
from opmatrix.checks.session import Session
from opmatrix.checks.subject import implementation
from opmatrix.checks.target import Settings
from opmatrix.cli import main

CASES = {"deep_gemm": "exact/one-tile", "flashmask_attention": "dims/32", "deep_ep": "2-ranks/normal/random"}


class Device:
    """Work that was launched takes its time only when someone waits for it."""

    now = queued = 0.0

    def launch(self, seconds):
        self.queued += seconds

    def synchronize(self):
        self.now, self.queued = self.now + self.queued, 0.0


@pytest.fixture
def device(monkeypatch):
    device = Device()
    for module in (timing, trial_module):
        monkeypatch.setattr(module, "time", SimpleNamespace(perf_counter=lambda: device.now))
    return device


def run(device, body, benchmark=True):
    def compared(trial, case):
        trial.require(True, "")
        body(trial)

    subject, check = implementation("toy", None), fixed("body", compared, None)
    subject.bridge.synchronize = device.synchronize
    with Session(Suite("toy", [check]), subject, Settings(benchmark=benchmark)) as session:
        return session.run(check)


def test_the_compile_the_preparation_and_one_stall_are_not_in_the_median(device):
    seconds = itertools.chain([30, 1, 1, 0.5], itertools.cycle([0.009, 0.010, 0.011]))

    def body(trial):
        trial.time("kernel", lambda _: device.launch(next(seconds)), before=lambda: device.launch(5))

    result = run(device, body)

    figures = result.data["times"]["kernel"]
    assert (figures["median"], figures["spread"]) == pytest.approx((0.010, 0.002))
    assert "kernel 10 ms (spread 2)" in result.summary


def test_a_disturbance_of_a_fifth_of_a_second_is_not_in_the_median(device):
    def kernel():
        device.launch(0.003 if device.now < 0.2 else 0.002)

    result = run(device, lambda trial: trial.time("kernel", kernel))

    assert result.data["times"]["kernel"]["median"] == pytest.approx(0.002)


@pytest.mark.parametrize(("seconds", "together", "calls"), [(1, False, 18), (2**-10, False, 515), (1e-6, True, 103)])
def test_a_short_kernel_is_called_more_often_unless_ranks_must_agree(device, seconds, together, calls):
    made = []
    run(device, lambda trial: trial.time("kernel", lambda: made.append(device.launch(seconds)), together=together))
    assert len(made) == calls


def test_nothing_is_repeated_without_the_option(device):
    assert "times" not in run(device, lambda trial: trial.time("kernel", pytest.fail), benchmark=False).data


def test_a_kernel_that_raises_while_it_is_timed_fails(device):
    assert run(device, lambda trial: trial.time("kernel", lambda: 1 / 0)).data["kind"] == "raised"


def test_the_slowest_rank_counts_and_cases_add_up():
    times = {}
    for case, figures in (("a", [1.0, 0.5]), ("a", [3.0, 0.25]), ("a", [2.0, 0.0]), ("b", [4.0, 0.5])):
        timing.merge(times, {case: {"kernel": figures}})

    total = timing.totals(times, 0)["kernel"]

    assert (total["median"], total["spread"], total["cases"]) == (7.0, 0.75, 2)
    assert (
        len(
            {
                total["digest"],
                *(timing.totals(*other)["kernel"]["digest"] for other in ((times, 1), ({"a": times["a"]}, 0))),
            }
        )
        == 3
    )


def test_every_operator_is_timed_and_a_fakes_times_are_not_compared(tmp_path, capsys):
    file = str(tmp_path / "record.json")
    for operator in ("deep_gemm", "flashmask_attention", "deep_ep"):
        case = CASES[operator]
        assert main(["check", operator, "--b", "fake", "--case", case, "--benchmark", "--json", file]) == 0
        [result] = json.loads((tmp_path / "record.json").read_text())["results"]
        assert result["data"]["times"] and "on the fake" in result["summary"]

    assert main(["compare", file, file]) == 2
    assert "A fake's time says nothing" in capsys.readouterr().err
    assert main(["compare", file, file, "--no-times"]) == 0
