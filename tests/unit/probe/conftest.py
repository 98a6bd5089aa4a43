import json
import os
import posix
import sys
import textwrap
from types import SimpleNamespace

import pytest

from opmatrix.cli import main
from opmatrix.probe import runner


@pytest.fixture(autouse=True)
def _measure_coverage_in_the_first_job_only(monkeypatch):
    """Tracing makes a scenario three times slower, and the baselines reach no other lines."""
    run_jobs, run_trial = runner.run_jobs, runner.run_trial

    def run_jobs_sparingly(target, jobs):
        def trial(target_fields, scenario_fields, interrupt_at):
            if (scenario_fields, interrupt_at) != (vars(jobs[0][0]), jobs[0][1]):
                sys.settrace(None)
                os._exit = posix._exit
            return run_trial(target_fields, scenario_fields, interrupt_at)

        with monkeypatch.context() as patch:
            patch.setattr(runner, "run_trial", trial if sys.gettrace() and runner._can_fork() else run_trial)
            return run_jobs(target, jobs)

    monkeypatch.setattr(runner, "run_jobs", run_jobs_sparingly)


@pytest.fixture
def probe(tmp_path, monkeypatch, capsys):
    """Write files into an empty project, and run `opmatrix probe` there."""
    monkeypatch.chdir(tmp_path)

    def run(files, *words):
        for name, text in ({"loader.py": files} if isinstance(files, str) else files).items():
            (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
            (tmp_path / name).write_text(textwrap.dedent(text).lstrip("\n"))
        record = tmp_path / "record.json"
        record.unlink(missing_ok=True)
        status = main(["probe", *" ".join(words).split(), "--json", str(record)])
        results = json.loads(record.read_text())["results"] if record.exists() else []
        rows = {result["name"].split()[-1]: result for result in results}
        findings = {
            (finding["kind"], f"{finding['file']}:{finding['line']}", result["name"].split()[-1])
            for result in results
            for finding in result["data"].get("findings", [])
            if not finding["accepted"]
        }
        out, err = capsys.readouterr()
        return SimpleNamespace(status=status, results=results, rows=rows, findings=findings, out=out, err=err)

    return run
