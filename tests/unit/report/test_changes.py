from types import SimpleNamespace

import pytest

from opmatrix.cli import main
from opmatrix.report.changes import compare
from opmatrix.report.files import read_json, write_json
from opmatrix.report.model import Record, Result


def result(status="passed", name="deep_gemm/a", summary="why", backend="real", **data):
    return Result(name, status, backend, summary, data=data)


def record(*results, command="check", **context):
    return Record(command, list(results), context)


@pytest.fixture
def run(tmp_path, capsys):
    def run(old, new):
        files = [str(tmp_path / name) for name in ("old.json", "new.json", "changes.json")]
        write_json(old, files[0])
        write_json(new, files[1])
        status = main(["compare", files[0], files[1], "--json", files[2]])
        return SimpleNamespace(status=status, text="".join(capsys.readouterr()), file=files[2])

    return run


@pytest.mark.parametrize(
    ("old", "new", "summary", "status"),
    [
        (result(), result("failed"), "new failure: why", "failed"),
        (result("not run"), result("failed"), "new failure: why", "failed"),
        (None, result("failed"), "new failure: why", "failed"),
        (result(), result("not run"), "no longer run: why", "failed"),
        (result("failed"), result("not run"), "no longer run: why", "failed"),
        (result(), None, "no longer run: it is not in the new record", "failed"),
        (result(), result(not_run={"dq": "no gradient"}), "no longer run: dq (no gradient)", "failed"),
        (result("failed"), result("failed"), "still failing: why", "passed"),
        (result("failed"), result(), "fixed", "passed"),
        (
            result(winners={"deep_ep": "new"}, raised=None),
            result(winners={"deep_ep": None}, raised="ImportError: no"),
            "ran differently: deep_ep new -> none, raised none -> ImportError",
            "passed",
        ),
        (result(raised="ImportError: in /a"), result(raised="ImportError: in /b"), "unchanged", "passed"),
        (None, result(), "newly run: why", "passed"),
        (result("not run"), None, "run in neither: it is not in the new record", "not run"),
        (
            result(margins={"out": 0.9, "lse": 0.1}),
            result(margins={"out": 0.8, "lse": 0.4}),
            "margin grew: lse 0.100 -> 0.400",
            "passed",
        ),
        (result(margins={"out": 0.5}), result(margins={"out": 0.52}), "unchanged", "passed"),
        (result(margins={"out": 0.001}), result(margins={"out": 0.004}), "unchanged", "passed"),
        (result(margins={"out": "nan"}, notes=7), result(margins={"out": 10**400}, not_run=[]), "unchanged", "passed"),
        (
            result(notes={"kernel": ["FA4"]}),
            result(notes={"kernel": ["FA2"]}),
            "ran differently: kernel FA4 -> FA2",
            "passed",
        ),
    ],
)
def test_each_kind_of_change(old, new, summary, status):
    [change] = compare(record(*filter(None, [old])), record(*filter(None, [new]))).results
    assert (change.summary, change.status) == (summary, status)


def test_an_operator_that_stops_loading_gives_its_checks_the_reason():
    changes = compare(record(result()), record(result("failed", "deep_gemm", "no nvcc"))).results
    assert [change.summary for change in changes] == ["no longer run: no nvcc", "new failure: no nvcc"]


@pytest.mark.parametrize("obstacle", ["deep_gemm", "required/deep_gemm", "host"])
def test_an_operator_that_loads_again_is_no_step_backwards(obstacle):
    changes = compare(record(result("failed", obstacle)), record(result()))
    assert [change.data["change"] for change in changes.results] == ["fixed", "newly run"]


@pytest.mark.parametrize(
    ("command", "gone", "passes", "change"),
    [
        ("doctor", "requirements/nvidia-cutlass-dsl", "requirements", "fixed"),
        ("doctor", "copies/deep_ep", "layout", "fixed"),
        ("doctor", "import/engine", "layout", "no longer run"),
        ("pytest -m gpu", "required/deep_gemm", "deep_gemm[new]/a", "fixed"),
        ("pytest -m gpu", "deep_gemm[old]", "deep_gemm[new]/a", "no longer run"),
        ("nox -s gpu", "new/doctor/paddle/builds", "new/doctor/layout", "fixed"),
        ("nox -s gpu", "old/doctor/paddle/builds", "new/doctor/layout", "no longer run"),
        ("nox -s gpu", "new/checks/deep_ep[new]", "new/checks/deep_ep[new]/a", "fixed"),
        ("nox -s gpu", "new/checks/host", "new/checks/deep_ep[new]/a", "fixed"),
        ("nox -s gpu", "new/imports", "new/imports/deep_ep", "fixed"),
        ("nox -s gpu", "new/checks/deep_ep[new]/b", "new/checks/deep_ep[new]/a", "no longer run"),
    ],
)
def test_a_failure_that_has_no_result_once_it_is_mended(command, gone, passes, change):
    changes = compare(record(result("failed", gone), command=command), record(result(name=passes), command=command))
    assert changes.results[0].data["change"] == change


@pytest.mark.parametrize("option", ["--json", "--markdown"])
def test_the_comparison_is_not_written_over_a_record_that_it_reads(tmp_path, capsys, option):
    file = str(tmp_path / "new.json")
    write_json(record(result()), file)
    assert main(["compare", file, file, option, file]) == 2
    assert "written over" in capsys.readouterr().err
    assert read_json(file).command == "check"


def test_the_command_shows_both_what_was_swapped_and_what_came_of_it(run):
    old = record(result(), result(name="deep_gemm/b", margin=0.2), versions={"paddlefleet-ops": "1.0"}, time="then")
    new = record(result("failed"), result(name="deep_gemm/b", margin=0.9), versions={"paddlefleet-ops": "1.1"})
    done = run(old, new)
    assert done.status == 1
    assert done.text.split("\n\n") == [
        "What differs between the runs:\n  versions.paddlefleet-ops: 1.0 -> 1.1",
        "New failure:\n  deep_gemm/a: why",
        "Margin grew:\n  deep_gemm/b: margin 0.200 -> 0.900",
        "FAILED: the new run is worse (new failure: 1, margin grew: 1)\n",
    ]
    assert read_json(done.file).command == "compare"


def test_a_record_is_no_worse_than_itself_unless_nothing_ran(run):
    assert run(record(result()), record(result())).status == 0
    assert "FAILED: nothing ran: run in neither: 1" in run(record(result("not run")), record(result("not run"))).text


def test_a_fake_is_never_passed_off_as_the_real_thing(run):
    done = run(record(result(backend="fake"), backend="fake"), record(result(), backend="real"))
    assert "Caution: The backends differ" in done.text
    assert done.text.endswith(", on fakes\n")


def test_hashes_are_shortened_on_the_terminal_only(run):
    done = run(record(result(), sha256="a" * 64), record(result(), sha256="b" * 64))
    assert f"sha256: {'a' * 12} -> {'b' * 12}\n" in done.text
    assert read_json(done.file).context["differences"] == {"sha256": f"{'a' * 64} -> {'b' * 64}"}


def test_long_lists_are_cut(run):
    assert "and 30 more" in run(record(*(result(name=str(number)) for number in range(50))), record()).text


def test_records_of_different_commands_are_a_wrong_call(run):
    done = run(record(result()), record(result(), command="doctor"))
    assert done.status == 2
    assert "two records of the same command" in done.text


def test_labels_decide_where_a_record_has_them_and_survive_the_file(run):
    obstacle = Result("any name", "failed", "real", operator="deep_ep", role="obstacle")
    for operator, status in (("deep_ep", 0), ("deep_gemm", 1)):
        assert run(record(obstacle), record(Result("b", "passed", "real", operator=operator))).status == status


@pytest.mark.parametrize(
    ("old", "new", "change"),
    [
        (1.0, 0.99999, "arithmetic changed: equal to the hardware model 100% -> 99.99%"),
        (0.5, 0.5, "unchanged"),
        (None, 0.5, "unchanged"),
        ("nan", 0.5, "unchanged"),
    ],
)
def test_a_change_in_the_share_of_modelled_bits_shows_and_fails_nothing(old, new, change):
    records = [Record("check", [Result("a", "passed", "real", data={"model": {"share": each}})]) for each in (old, new)]

    (result,) = compare(*records).results

    assert (result.status, result.summary) == ("passed", change)


def timed(median, spread=0.01, card="NVIDIA H100", digest="same", **more):
    return result(times={"fp8_gemm_nt": {"median": median, "spread": spread, "card": card, "digest": digest}}, **more)


@pytest.mark.parametrize(
    ("new", "change", "status"),
    [
        (timed(1.11), "Slower:\n  deep_gemm/a: fp8_gemm_nt 1 s (spread 0.01) -> 1.11 s (spread 0.01), 1.11 times", 1),
        (timed(1.09), "unchanged: 1; 1 time compared, with a threshold of 10%", 0),
        (timed(1.5, spread=0.25), "unchanged: 1", 0),
        (timed(1.5, spread=0.23), "slower: 1", 1),
        (timed(0.5), "faster: 1", 0),
        (timed(2, margin=0.9), "slower: 1", 1),
        (result(), "was --benchmark given?", 1),
    ],
)
def test_a_kernel_is_slower_beyond_both_the_threshold_and_the_noise(run, new, change, status):
    ran = run(record(timed(1, margin=0.1)), record(new))
    assert (ran.status, change in ran.text) == (status, True), ran.text


@pytest.mark.parametrize(
    ("new", "cause"),
    [
        (timed(2, card="NVIDIA H20"), "taken on NVIDIA H100, and the new on NVIDIA H20"),
        (timed(2, backend="fake"), "A fake's time"),
        (timed(2, digest="other"), "the same --seed"),
        (timed(0), "damaged"),
        (timed("nan"), "damaged"),
        (result(times=[1]), "damaged"),
    ],
)
def test_times_that_would_mislead_are_refused(run, tmp_path, new, cause):
    ran = run(record(timed(1)), record(new))

    assert (ran.status, cause in ran.text, "--no-times" in ran.text) == (2, True, True), ran.text
    assert main(["compare", str(tmp_path / "old.json"), str(tmp_path / "new.json"), "--no-times"]) == 0


def test_the_threshold_can_be_stated_and_other_calls_are_not_compared(run, tmp_path):
    ran = run(record(timed(1), timed(1, name="b")), record(timed(1.3), timed(9, name="b", digest="other")))
    assert ran.status == 1 and "other calls timed: 1" in ran.text

    files = [str(tmp_path / "old.json"), str(tmp_path / "new.json")]
    assert [main(["compare", *files, "--slower-by", percent]) for percent in ("25", "35%")] == [1, 0]
    with pytest.raises(SystemExit):
        main(["compare", *files, "--slower-by", "nan"])
