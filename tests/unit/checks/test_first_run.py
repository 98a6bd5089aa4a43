"""What a first run on a real host meets: known defects, slow compiles and being cut short. On tests/toy/host."""

import json
import subprocess
import sys
import time

import pytest

from opmatrix.cli import main
from toy.running import CHECK, FRONTS, PYTEST, command

ROWS = ["--case", "flashmask_attention/rows"]


def by_check(run):
    return {result["check"]: result for result in run.results.values() if "check" in result}


@FRONTS
@pytest.mark.parametrize("trouble", ["wrong-on-two-rows", "segfault-on-two-rows"])
def test_a_known_defect_is_shown_and_fatal_only_under_strict(on_host, front, trouble):
    run = on_host(front, *ROWS, trouble=trouble, TOY_DEFECT="1")
    result = by_check(run)["rows/2"]
    assert (run.status, run.record["ok"], result["status"], result["role"]) == (0, True, "failed", "expected")
    assert result["data"]["defect"]["link"] in run.text
    assert "PASSED: 4 passed, 0 failed, 0 not run, 1 expected failure" in run.text

    strict = on_host(front, *ROWS, "--strict", trouble=trouble, TOY_DEFECT="1")
    assert (strict.status, strict.record["ok"]) == (1, False)
    assert "FAILED: 4 passed, 1 failed" in strict.text
    assert "--strict" in by_check(strict)["rows/2"]["data"]["replay"]


def test_a_defect_that_quietly_damages_memory_takes_no_other_check_with_it(on_host):
    assert on_host(CHECK, *ROWS, trouble="spoils-after-two-rows").status == 1
    assert on_host(CHECK, *ROWS, trouble="spoils-after-two-rows", TOY_DEFECT="1").status == 0


@pytest.mark.parametrize(
    ("front", "trouble"),
    [(CHECK, "trap"), ([*CHECK[:2], "--impl", "paddle.nn.functional"], "wrong-on-two-rows")],
    ids=["another symptom", "impl"],
)
def test_what_a_defect_does_not_excuse(on_host, front, trouble):
    run = on_host(front, *ROWS, trouble=trouble, TOY_DEFECT="1")
    assert (run.status, by_check(run)["rows/2"].get("role")) == (1, None)
    assert "This case looks for an upstream defect" in run.text


def test_compare_fails_a_wheel_that_gains_a_defect_and_not_one_that_keeps_it(on_host, tmp_path):
    for name, trouble in ("sound", ""), ("defective", "wrong-on-two-rows"), ("worse", "trap"):
        (tmp_path / name).write_text(json.dumps(on_host(CHECK, *ROWS, trouble=trouble, TOY_DEFECT="1").record))
    pairs = ["sound defective", "defective defective", "defective sound", "defective worse"]
    assert [main(["compare", *(str(tmp_path / name) for name in pair.split())]) for pair in pairs] == [1, 0, 0, 1]


def test_many_slow_compiles_in_one_check_are_no_hang(on_host):
    run = on_host(PYTEST, "--case", "flashmask_attention/generated", "--check-timeout", "5", trouble="slow")
    assert run.status == 0
    assert int(by_check(run)["generated"]["data"]["notes"]["cases"][0]) * 0.5 > 5


def test_a_run_that_uses_up_its_time_is_incomplete_and_no_hang(on_host):
    run = on_host(CHECK, *ROWS, "--case", "flashmask_attention/generated", "--timeout", "6", trouble="slow")
    assert (run.status, run.record["ok"]) == (1, False)
    assert {result["status"] for result in run.results.values()} == {"passed", "not run"}
    assert "INCOMPLETE: " in run.text


@FRONTS
def test_a_run_that_is_killed_keeps_its_results_and_is_no_pass(tmp_path, front):
    file = tmp_path / "record.json"
    file.write_text('{"ok": true, "results": []}')
    argv, options = command(front, *ROWS, file=file, trouble="hang-on-three-rows")
    with subprocess.Popen(argv, **options, stdout=subprocess.DEVNULL) as running:
        while running.poll() is None and len(json.loads(file.read_text())["results"]) < 2:
            time.sleep(0.05)
        running.kill()
    record = json.loads(file.read_text())
    assert (record["ok"], [result["status"] for result in record["results"]]) == (False, ["passed"] * 2)
    assert record["context"]["incomplete"]


def test_a_wrong_call_leaves_an_earlier_record_alone(tmp_path):
    (file := tmp_path / "record.json").write_text("earlier")
    words = ["check", "deep_gemm", "--impl", "no_such_module", "--device", "cpu", "--json", str(file)]
    assert subprocess.run([sys.executable, "-m", "opmatrix", *words], capture_output=True).returncode == 2
    assert file.read_text() == "earlier"
