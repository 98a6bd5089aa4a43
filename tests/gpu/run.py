"""The plugin behind `-m gpu`: turns the plan into tests, runs each in a worker, and holds the run to its rules."""

from __future__ import annotations

import json
from dataclasses import replace

import pytest

from gpu.plan import Job, Plan, environment_of_worker
from opmatrix.checks import provenance
from opmatrix.checks.display import not_run_lines, tally_lines
from opmatrix.checks.driver import unmet
from opmatrix.checks.worker import Worker
from opmatrix.commands.check import toolkit
from opmatrix.errors import UsageError
from opmatrix.matrix.inject.injection import import_paddle
from opmatrix.report.files import write_json
from opmatrix.report.model import Record, Result, verdict
from opmatrix.text import one_line

# Its ranks take every GPU, so its checks stay together on one xdist worker.
SPANS_ALL_GPUS = "deep_ep"


class Run:
    def __init__(self, config):
        self.config = config
        self.from_controller = getattr(config, "workerinput", None)
        self.worker = None
        self.results = {}
        self.described = {}
        self.record = None
        try:
            self.plan = Plan(config.option)
            handed_down = self.from_controller and json.loads(self.from_controller["opmatrix_survey"])
            self.surveyed = handed_down or self.plan.survey()
        except UsageError as error:
            raise pytest.UsageError(str(error)) from None
        if isinstance(self.surveyed, Result):
            self._write([self.surveyed])
            pytest.exit(f"nothing ran: {self.surveyed.summary}", returncode=pytest.ExitCode.TESTS_FAILED)
        # As if --dist loadgroup had been given. A worker has worked out its own flag before this point.
        if self.from_controller:
            config.option.loadgroup = True
        elif getattr(config.option, "dist", "no") != "no":
            config.option.dist = "loadgroup"

    @pytest.hookimpl(optionalhook=True)
    def pytest_configure_node(self, node):
        node.workerinput["opmatrix_survey"] = json.dumps(self.surveyed)

    def pytest_generate_tests(self, metafunc):
        if "perform" not in metafunc.fixturenames:
            return
        grouped = self.config.pluginmanager.hasplugin("xdist")
        together = [pytest.mark.xdist_group(SPANS_ALL_GPUS)] if grouped else []
        jobs = [
            pytest.param(job, id=job.name, marks=together if job.target.operator == SPANS_ALL_GPUS else [])
            for job in self.plan.jobs(self.surveyed)
        ]
        metafunc.parametrize("job", jobs)

    @pytest.fixture
    def perform(self, request):
        """Runs a job. The result travels in the test's report, which reaches xdist's controller and JUnit."""

        def perform(job: Job) -> Result:
            result = job.obstacle or self._worker_for(job.target).run(job.check, self.plan.timeout)
            result = replace(result, name=job.name)
            request.node.user_properties.append(("opmatrix_result", json.dumps(vars(result))))
            if job.check and self.worker.facts and job.subject_name not in self.described:
                self.described[job.subject_name] = self.worker.facts
                request.node.user_properties.append(("opmatrix_subject", json.dumps(self.described)))
            return result

        return perform

    def pytest_runtest_logreport(self, report):
        properties = dict(report.user_properties)
        self.described.update(json.loads(properties.get("opmatrix_subject", "{}")))
        if report.when == "call" and "opmatrix_result" in properties:
            result = Result(**json.loads(properties["opmatrix_result"]))
            self.results[result.name] = result
        elif report.failed:
            self._add_failure(report.nodeid, report.longreprtext)

    def pytest_collectreport(self, report):
        if report.failed:
            self._add_failure(report.nodeid, report.longreprtext)

    def pytest_sessionfinish(self, session, exitstatus):
        interrupted = exitstatus == pytest.ExitCode.INTERRUPTED
        if self.worker:
            self.worker.close(at_once=interrupted)
        if self.from_controller or self.config.option.collectonly:
            return
        if interrupted:
            self._add_failure("pytest", "the run was interrupted, so checks are missing")
        results = sorted(self.results.values(), key=lambda result: result.name)
        results += list(unmet(self.plan.required, results, self.plan.targets[0].backend))
        self._write(results)
        if not self.record.ok and exitstatus in (pytest.ExitCode.OK, pytest.ExitCode.NO_TESTS_COLLECTED):
            session.exitstatus = pytest.ExitCode.TESTS_FAILED

    def pytest_terminal_summary(self, terminalreporter):
        if self.record is None:
            return
        results = self.record.results
        if lines := list(not_run_lines(results)):
            terminalreporter.section("not run")
            terminalreporter.line("\n".join(lines))
        terminalreporter.section("opmatrix")
        for line in [*tally_lines(results), *(r.summary for r in results if r.name.startswith("required/"))]:
            terminalreporter.line(line)
        line = verdict(self.record)
        if all(result.status == "not run" for result in results):
            reasons = "; ".join(dict.fromkeys(result.summary for result in results))
            line = f"FAILED: nothing ran: {one_line(reasons) or 'no check was selected'}"
        terminalreporter.line(line, green=self.record.ok, red=not self.record.ok)

    def _worker_for(self, target):
        """One child at a time, so that a provider's memory and ranks are gone before the next one loads."""
        if self.worker is None or self.worker.target != target:
            if self.worker:
                self.worker.close()
            env = None
            if target.on_cpu:
                import_paddle()
            elif self.from_controller:
                number = int(self.from_controller["workerid"].removeprefix("gw"))
                env = environment_of_worker(number, self.surveyed["gpus"])
            self.worker = Worker(target, self.plan.settings, env)
        return self.worker

    def _add_failure(self, name, text):
        last_line = text.strip().rpartition("\n")[2]
        backend = self.plan.targets[0].backend
        self.results[name] = Result(name, "failed", backend, one_line(last_line), text, {"kind": "error"})

    def _write(self, results):
        context = provenance.context(self.plan.targets[0], self.plan.settings, self.described)
        context["hardware"].update(toolkit(self.plan.targets[0]))
        self.record = Record("pytest -m gpu", results, context)
        if self.config.option.record:
            try:
                write_json(self.record, self.config.invocation_params.dir / self.config.option.record)
            except UsageError as error:
                pytest.exit(str(error), returncode=pytest.ExitCode.USAGE_ERROR)
