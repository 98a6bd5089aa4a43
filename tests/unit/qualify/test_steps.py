"""The session around a cell's pytest: its record so far, --require and expected failures. The cells are stand-ins."""

import os
import signal
import subprocess
import sys
import time
from pathlib import Path

import pytest

from opmatrix.report.files import read_json
from staged import nvidia_smi

# The real command, with empty cells whose `python -m pytest` is the program below.
SESSION = """
import signal, sys
from opmatrix.commands import gpu
from opmatrix.qualify import steps
from opmatrix.report.model import Result

def build(recipe, **options):
    recipe.environment.python.parent.mkdir(parents=True, exist_ok=True)
    recipe.environment.python.write_text(f'#!/bin/sh\\nexec {sys.executable} "$@"\\n')
    recipe.environment.python.chmod(0o755)
    return {}

def imports(self):
    winner = "new" if self.cell.new else "old" if self.cell.old else None
    yield Result("imports/deep_ep", "passed", "real", data={"found": winner}, step="imports")

steps.build, steps.Steps.imports = build, imports
steps.Steps.doctor = lambda self: [Result("doctor/loader", "passed", "real", step="doctor")]
checks = steps.Steps.checks
steps.Steps.checks = lambda self: (setattr(self, "checkout", self.environment.folder.parents[1]), checks(self))[1]
# A shell's background job inherits an ignored SIGINT.
signal.signal(signal.SIGINT, signal.default_int_handler)
sys.exit(gpu.main())
"""
PYTEST = """
import os, sys, time
from pathlib import Path
from opmatrix.report.files import write_json
from opmatrix.report.model import Record, Result

file = Path(next(word for word in sys.argv if word.startswith("--record=")).partition("=")[2])
cell = file.parent.name

def result(operator, provider, status, **more):
    name = f"{operator}[{provider}]/case"
    return Result(name, status, "real", "needs 2 GPUs", operator=operator, provider=provider, check="case", **more)

def write(*results, whole=True):
    record = Record("pytest -m gpu", [result("flashmask_attention", "paddle", "passed"), *results])
    write_json(record if whole else record.so_far(), file)

print("pid", os.getpid(), flush=True)
"""


def until(condition):
    deadline = time.monotonic() + 120
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.05)


@pytest.fixture
def start(tmp_path):
    nvidia_smi(tmp_path / "bin")
    variables = {**os.environ, "PATH": str(tmp_path / "bin")}
    variables.pop("CUDA_VISIBLE_DEVICES", None)
    started = []

    def start(program, words):
        (tmp_path / "pytest.py").write_text(PYTEST + program)
        files = ["--index", tmp_path, "--folder", tmp_path / "cells", "--json", tmp_path / "r.json"]
        command = [sys.executable, "-c", SESSION, *files, "--markdown", tmp_path / "r.md", *words.split()]
        started.append(subprocess.Popen(command, env=variables, text=True, stdout=subprocess.PIPE))
        return started[-1]

    yield start
    for session in started:
        session.kill()
        session.wait()
        session.stdout.close()


@pytest.fixture
def run(start, tmp_path):
    def run(program, words):
        session = start(program, words)
        output = session.communicate()[0]
        record = read_json(tmp_path / "r.json")
        assert session.returncode == (not record.ok)
        return output, {result.name: result.summary for result in record.results if result.outcome == "failed"}

    return run


@pytest.mark.parametrize("number", [signal.SIGKILL, signal.SIGTERM, signal.SIGINT], ids=lambda number: number.name)
def test_a_run_that_is_cut_short_keeps_its_results_and_leaves_no_pytest(start, tmp_path, number):
    program = "write(whole=cell == 'old'); time.sleep(0 if cell == 'old' else 300)"
    session, page = start(program, "--cell old --cell new"), tmp_path / "r.md"
    until(lambda: page.exists() and "new/checks/" in page.read_text())
    session.send_signal(number)
    assert session.wait() != 0

    record = read_json(tmp_path / "r.json")
    assert not record.ok
    assert [result.cell for result in record.results if result.step == "checks"] == ["old", "new"]
    assert "**INCOMPLETE" in page.read_text()
    status = Path("/proc", (tmp_path / "cells" / "new" / "pytest.log").read_text().split()[1], "stat")

    def gone():
        try:
            return ") Z" in status.read_text()
        except OSError:
            return True

    until(gone)


@pytest.mark.parametrize("last", ["passed", "failed"])
def test_a_record_that_pytest_did_not_finish_is_no_whole_run(run, tmp_path, last):
    _, failed = run(f"write(result('deep_ep', 'new', {last!r}), whole=False)", "--cell new")
    assert "ended before its last check" in failed["new/checks"]
    assert "new/checks/flashmask_attention[paddle]/case" in (tmp_path / "r.json").read_text()


def test_the_record_of_an_earlier_run_does_not_count(run):
    assert run("write()", "--cell new")[1] == {}
    assert list(run("pass", "--cell new")[1]) == ["new/checks"]


@pytest.mark.parametrize(
    ("program", "cells", "failing"),
    [
        ("write(result('deep_ep', 'new', 'passed' if cell == 'new' else 'not run'))", "new neither", []),
        ("write(result('deep_ep', 'new', 'not run'))", "new", ["new/checks/required/deep_ep", "required/deep_ep"]),
        ("write(result('deep_ep', 'paddle', 'passed'))", "new", ["new/checks/required/deep_ep"]),
        ("write()", "neither", ["required/deep_ep"]),
    ],
)
def test_a_required_operator_is_checked_wherever_it_is_served(run, program, cells, failing):
    _, failed = run(program, "--require deep_ep " + " ".join(f"--cell {cell}" for cell in cells.split()))
    assert list(failed) == failing
    assert all(("needs 2 GPUs" in summary) == ("not run" in program) for summary in failed.values())


def test_an_expected_failure_is_shown_and_has_run(run):
    data = {"defect": {"what": "drops the bias", "link": "https://upstream.invalid/1"}}
    program = f"write(result('deep_ep', 'new', 'failed', role='expected', data={data}))"
    output, failed = run(program, "--cell new --require deep_ep --pin ops=0.3.0")
    assert failed == {}
    step, verdict = (line for line in output.splitlines() if "1 expected failure" in line)
    assert step.split()[:2] == ["passed", "new/checks"]
    assert verdict.startswith("PASSED")
    assert "drops the bias" in output
