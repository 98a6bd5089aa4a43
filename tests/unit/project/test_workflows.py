import json
import re
import shlex
import shutil
import subprocess
from pathlib import Path

import pytest
import yaml

import offered
from opmatrix.commands import gpu
from opmatrix.loader.catalog import OPERATORS

ROOT = Path(__file__).parents[3]


def workflow(name):
    return yaml.safe_load((ROOT / ".github" / "workflows" / name).read_text())


def test_the_required_job_always_runs_and_needs_every_other():
    jobs = workflow("ci.yml")["jobs"]
    assert jobs["required"]["if"] == "always()"
    assert set(jobs["required"]["needs"]) == set(jobs) - {"required"}


@pytest.mark.skipif(not shutil.which("jq"), reason="needs jq, which GitHub's runners have")
@pytest.mark.parametrize("result", ["success", "failure", "cancelled", "skipped"])
def test_the_required_job_passes_on_success_alone(result, monkeypatch):
    (step,) = workflow("ci.yml")["jobs"]["required"]["steps"]
    monkeypatch.setenv("NEEDS", json.dumps({"matrix": {"result": "success"}, "coverage": {"result": result}}))
    assert (subprocess.run(["bash", "-ec", step["run"]]).returncode == 0) == (result == "success")


def test_every_session_that_checks_something_runs_in_a_workflow():
    assert {"run": ".ci/run"}.items() <= workflow("ci.yml")["jobs"]["checks"]["steps"][-1].items()
    in_script = " ".join(re.findall(r"^nox .*?-s ([a-z ]+)", (ROOT / ".ci" / "run").read_text(), re.MULTILINE)).split()
    scheduled = [
        job["session"] for job in workflow("scheduled.yml")["jobs"]["session"]["strategy"]["matrix"]["include"]
    ]
    # The matrix runs every cell, gpu.yml runs gpu, and timings decide nothing in CI.
    sessions = {name for name in offered.sessions() if not name.startswith("cell")} - {"table", "gpu", "bench"}
    assert {*in_script, *scheduled} == sessions


def test_the_job_that_runs_actionlint_installs_a_conda_first():
    assert any(
        "setup-micromamba" in step.get("uses", "") for step in workflow("ci.yml")["jobs"]["checks"]["steps"][:-1]
    )


def test_the_gpu_job_requires_every_operator_and_keeps_its_logs():
    job = workflow("gpu.yml")["jobs"]["gpu"]
    _, setup, session, upload = job["steps"]
    assert setup["with"]["python"] == "3.12"
    options = gpu.parser().parse_args(shlex.split(session["run"].partition(" -- ")[2]))
    assert options.require == list(OPERATORS)
    assert session["timeout-minutes"] < job["timeout-minutes"]
    assert (upload["if"], upload["with"]["include-hidden-files"]) == ("always()", True)
    logs = [f".nox/gpu-cells/*/{name}" for name in ("pytest.log", "checks.xml")]
    assert upload["with"]["path"].split() == [str(options.json), *logs]


def test_no_pull_request_reaches_the_gpu_runner():
    assert set(workflow("gpu.yml")[True]) == {"schedule", "workflow_dispatch"}  # YAML reads the key `on` as True
    assert "self-hosted" not in (ROOT / ".github" / "workflows" / "ci.yml").read_text()
