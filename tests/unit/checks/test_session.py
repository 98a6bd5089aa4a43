import contextlib
import json
import shlex
import sys
from dataclasses import replace
from types import ModuleType

import numpy as np
import pytest

import toy
from opmatrix.checks import generation
from opmatrix.checks.display import not_run_lines, tally_lines
from opmatrix.checks.failures import CheckFailed, NotRun
from opmatrix.checks.model import Suite, fixed
from opmatrix.checks.session import Session
from opmatrix.checks.subject import implementation, open_subject
from opmatrix.checks.suites import find, select
from opmatrix.checks.target import Settings, Target
from opmatrix.checks.trial import Trial
from opmatrix.errors import UsageError


def honest(x):
    return 2 * x


def wrong_past_64_rows(x):
    y = 2 * x
    y[64:] = 9
    return y


def raising(error):
    def kernel(x):
        raise error

    return kernel


def run(kernel, check="rows/3", backend="impl", **settings):
    subject = implementation(toy.OPERATOR, kernel)
    subject = replace(subject, target=replace(subject.target, backend=backend))
    check = find(toy.SUITE, check) if isinstance(check, str) else fixed("body", check, None)
    with Session(toy.SUITE, subject, Settings(**settings)) as session:
        return session.run(check)


def cases_seen(**settings):
    seen = []
    run(lambda x: seen.append(x.numpy().tobytes()) or 2 * x, "generated", **settings)
    return seen


def test_a_pass_gives_its_margin():
    result = run(lambda x: 2 * x + 0.005)
    assert (result.name, result.status, result.backend) == ("flashmask_attention/rows/3", "passed", "impl")
    assert result.summary == "margin 0.500 (y)"
    assert result.data["margins"] == {"y": pytest.approx(0.5, abs=1e-3)}


@pytest.mark.parametrize(
    ("kernel", "kind", "words"),
    [
        (lambda x: 3 * x, "mismatch", "out of bounds"),
        (lambda x: x.scale_(2), "mismatch", "input x after the call"),
        (lambda x: (2 * x).astype("float64"), "mismatch", "dtype is float64"),
        (lambda x: None, "mismatch", "y is of type NoneType"),
        (raising(RuntimeError("no luck")), "raised", "kernel raised RuntimeError: no luck"),
        (raising(SystemExit(3)), "raised", "SystemExit: 3"),
    ],
)
def test_failures_have_a_kind_a_case_and_a_replay_line(kernel, kind, words):
    result = run(kernel, seed=5)
    assert (result.status, result.data["kind"]) == ("failed", kind)
    assert words in result.summary
    assert "Case: Shape(rows=3, columns=3)" in result.detail
    assert result.detail.endswith("--device cpu --seed 5 --case rows/3")


def test_not_implemented_excuses_an_implementation_but_not_a_provider():
    kernel = raising(NotImplementedError("no windows"))
    assert run(kernel).status == run(kernel, "generated").status == "not run"
    assert run(kernel, backend="real").status == "failed"


@pytest.mark.parametrize(("backend", "status"), [("fake", "passed"), ("real", "not run"), ("impl", "not run")])
def test_a_trigger_that_traps_a_device_runs_on_fakes_only(backend, status):
    assert run(honest, "trap", backend).status == status


@pytest.mark.parametrize("body", [lambda trial, case: None, lambda trial, case: 1 / 0])
def test_a_check_that_compares_nothing_or_breaks_is_an_error(body):
    assert run(honest, body).data["kind"] == "error"


def test_parts_that_were_left_out_are_listed():
    def body(trial, case):
        trial.leave_out("backward", "no gradient")
        trial.exact("counts", [1, 2], [1, 2])

    result = run(honest, body)
    assert result.summary == "exact, not run: backward (no gradient)"
    assert list(not_run_lines([result])) == ["flashmask_attention/body (backward)", "  no gradient"]
    assert list(tally_lines([result])) == ["flashmask_attention  1 passed, 1 run only in part"]
    assert run(honest, lambda trial, case: trial.leave_out("all", "too old")).status == "not run"


@pytest.mark.parametrize(
    ("kernel", "backend", "status"),
    [
        (raising(ValueError("bad dtype")), "fake", "passed"),
        (raising(ValueError("no such flag")), "fake", "failed"),
        (raising(TypeError("bad dtype")), "fake", "failed"),
        (honest, "fake", "failed"),
        (honest, "impl", "not run"),
    ],
)
def test_a_refusal_must_have_the_right_type_and_words(kernel, backend, status):
    def body(trial, case):
        with trial.refuses("float32 input", ValueError, match="dtype"):
            trial.subject.value(1)

    assert run(kernel, body, backend).status == status


def test_a_generated_failure_is_shrunk_and_its_line_replays_it():
    result = run(wrong_past_64_rows, "generated")
    case = shlex.split(result.data["replay"])[-1]
    assert case == 'generated@{"rows":65}'
    assert run(wrong_past_64_rows, case).detail == result.detail


def test_shrinking_is_bounded_and_can_be_turned_off(monkeypatch):
    calls = []

    def kernel(x):
        calls.append(len(x))
        return wrong_past_64_rows(x)

    run(kernel, "generated", shrink=False)
    until_found = len(calls)
    assert [rows > 64 for rows in calls].count(True) == 1
    monkeypatch.setattr(generation, "SHRINK_STEPS", 2)
    assert run(kernel, "generated").status == "failed"
    assert len(calls) == 2 * until_found + 2


def test_a_kernel_that_fails_only_once_still_fails():
    factors = iter([2, 2, 3])
    assert run(lambda x: next(factors, 2) * x, "generated").data["kind"] == "mismatch"


def test_cases_that_are_not_run_are_counted():
    result = run(lambda x: 2 * x if len(x) < 100 else raising(NotImplementedError("too tall"))(x), "generated")
    [(part, reason)] = result.data["not_run"].items()
    assert (result.status, reason) == ("passed", "it raised NotImplementedError: too tall")
    assert int(part.split()[0]) + int(result.data["notes"]["cases"][0]) == 15


def test_the_seed_alone_decides_the_cases(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    first = cases_seen(seed=1, examples=150)
    (tmp_path / "constants.py").write_text(f"SIZES = {list(range(101, 200))}")
    module = ModuleType("constants")
    module.__file__ = str(tmp_path / "constants.py")
    monkeypatch.setitem(sys.modules, "constants", module)
    assert cases_seen(seed=1, examples=150) == first != cases_seen(seed=2, examples=150)
    assert [path.name for path in tmp_path.iterdir()] == ["constants.py"]


def test_the_profile_decides_how_many_cases():
    assert (len(cases_seen()), len(cases_seen(profile="full"))) == (15, 30)


def test_what_a_suite_starts_is_shared_and_stopped():
    events = []

    @contextlib.contextmanager
    def start(subject, settings):
        events.append("start")
        yield "ranks"
        events.append("stop")

    check = fixed("shared", lambda trial, case: trial.require(trial.shared == "ranks", "no ranks"), None)
    with Session(Suite("deep_ep", [check], start), implementation("deep_ep", None)) as session:
        assert [session.run(check).status for _ in range(2)] == ["passed", "passed"]
    assert events == ["start", "stop"]


def test_a_suite_that_cannot_start_gives_every_check_its_reason():
    suite = replace(toy.SUITE, start=lambda subject, settings: raising(NotRun("needs 2 GPUs"))(0))
    with Session(suite, implementation(toy.OPERATOR, honest)) as session:
        assert [session.run(check).summary for check in suite.checks[:2]] == ["needs 2 GPUs"] * 2


def test_a_report_carries_a_ranks_failure_through_json():
    parent, rank = (Trial(implementation("deep_ep", None), Settings(), "case") for _ in range(2))
    report = json.loads(json.dumps(rank.report(lambda trial: trial.within("y", np.array([np.nan]), [0.0], 1))))
    with pytest.raises(CheckFailed, match=r"^rank 1: y: 1 of 1 elements"):
        parent.absorb(report, "rank 1")


@pytest.mark.parametrize("provider", ["old", "new", "standalone"])
def test_a_fake_subject_is_rebuilt_from_json(provider):
    described = json.dumps(vars(Target("deep_ep", "fake", provider, host="sm90")))
    with open_subject(Target(**json.loads(described))) as subject:
        assert (subject.provider, subject.capability, subject.device) == (provider, (9, 0), "cpu")
        assert subject.sibling("deep_gemm").provider == provider
        assert subject.function("NoSuchBuffer", "Buffer") is subject.value.Buffer
        with pytest.raises(NotRun, match="has no NoSuchBuffer"):
            subject.function("NoSuchBuffer")


@pytest.mark.parametrize(
    ("cases", "profile", "ids"),
    [
        (["rows"], "quick", ["rows/1", "rows/2", "rows/3", "rows/4", "rows/100"]),
        (["rows/1", " flashmask_attention/rows/1 "], "quick", ["rows/1"]),
        (["*/1*"], "quick", ["rows/1", "rows/100"]),
        (["production/large"], "quick", ["production/large"]),
        (["production/"], "full", ["production/large"]),
        (['generated@{"columns": 1, "rows": 2}'], "quick", ['generated@{"rows":2}']),
    ],
)
def test_selection(cases, profile, ids):
    assert [check.id for check in select([toy.SUITE], profile, cases)[toy.OPERATOR]] == ids


@pytest.mark.parametrize(
    ("case", "words"),
    [
        ("row/100", "Did you mean 'rows/100'"),
        ("production", "Add --profile full"),
        ("rows/1@{}", "is a fixed case"),
        ("generated@{rows:2}", "quoted for the shell"),
        ("generated@[2]", "not a JSON object"),
        ('generated@{"row":2}', "fields from: rows, columns"),
        ('generated@{"rows":2000000}', "1,000,000 elements"),
    ],
)
def test_a_case_that_cannot_be_selected(case, words):
    with pytest.raises(UsageError, match=words):
        select([toy.SUITE], "quick", [case])


def test_ids_are_unique_and_fit_a_command_line():
    with pytest.raises(ValueError, match="more than one check named trap"):
        Suite("deep_ep", [find(toy.SUITE, "trap")] * 2)
    with pytest.raises(ValueError, match="not a check id"):
        fixed("two words", toy.doubles, None)
