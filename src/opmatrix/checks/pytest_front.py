"""`pytest -m gpu`: one test for each check on each provider, run by the driver.

tests/conftest.py declares the options and registers `GpuRun`. As options of the installed plugin, their short names
would clash with those of other projects.
"""

from __future__ import annotations

import json
import math
import os
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

import pytest

from opmatrix.checks.display import EXPECTED, expected_lines, not_run_lines, tally_lines
from opmatrix.checks.driver import Driver, Plan
from opmatrix.checks.model import Check
from opmatrix.checks.subject import simulated
from opmatrix.checks.suites import SUITES, select, suite_for
from opmatrix.checks.target import Settings, Target
from opmatrix.errors import UsageError, choose
from opmatrix.loader.catalog import PROVIDERS
from opmatrix.masking import known_secrets
from opmatrix.matrix.cells import HOSTS
from opmatrix.matrix.tally import Tally
from opmatrix.report.files import is_stream, write_json
from opmatrix.report.model import Record, Result, verdict_line
from opmatrix.report.redaction import redact_result
from opmatrix.text import one_line

# The fakes of old, new and standalone are the same files, so one of the three shows all that a rehearsal can.
REHEARSED_PROVIDERS = ("new", "paddle")
# Its ranks take every GPU, so its checks stay together on one xdist worker.
SPANS_ALL_GPUS = "deep_ep"


@dataclass(frozen=True)
class Job:
    """A check to run on a target, or the reason why the target has none."""

    target: Target
    work: Check | Result


class GpuRun:
    """The controller asks the host once, and hands the answers to xdist's workers."""

    def __init__(self, config: pytest.Config) -> None:
        self._config = config
        self._from_controller: dict[str, str] | None = getattr(config, "workerinput", None)
        self._writes = not (self._from_controller or config.option.collectonly)
        self._results: dict[str, Result] = {}
        self._record: Record | None = None
        self._tally = Tally()
        config.pluginmanager.register(self._tally)
        try:
            self._driver = Driver(plan := _plan(config.option))
            if plan.first.on_cpu:
                # Imports Paddle once for every fork, and makes missing fakes one error and not one for each target.
                with simulated(plan.first):
                    pass
            self._survey = json.loads(self._from_controller["opmatrix"]) if self._from_controller else self._ask_host()
        except UsageError as error:
            raise pytest.UsageError(str(error)) from None
        # As if --dist loadgroup had been given. A worker has worked out its own flag before this point.
        if self._from_controller:
            config.option.loadgroup = True
            if gpus := self._survey["gpus"]:
                number = int(self._from_controller["workerid"].removeprefix("gw"))
                self._driver = Driver(plan, environment_of_worker(number, gpus))
        elif getattr(config.option, "dist", "no") != "no":
            config.option.dist = "loadgroup"

    @pytest.hookimpl(optionalhook=True)
    def pytest_configure_node(self, node: Any) -> None:
        node.workerinput["opmatrix"] = json.dumps(self._survey)

    def pytest_generate_tests(self, metafunc: pytest.Metafunc) -> None:
        if "perform" not in metafunc.fixturenames:
            return
        plan, jobs = self._driver.plan, []
        together = [pytest.mark.xdist_group(SPANS_ALL_GPUS)] if self._config.pluginmanager.hasplugin("xdist") else []
        for target, checks in plan.checks.items():
            marks = together if target.operator == SPANS_ALL_GPUS else []
            if obstacle := self._survey["obstacles"].get(plan.name(target)):
                jobs.append(pytest.param(Job(target, Result(**obstacle)), id=plan.name(target), marks=marks))
            else:
                jobs += [pytest.param(Job(target, each), id=plan.name(target, each.id), marks=marks) for each in checks]
        metafunc.parametrize("job", jobs)

    @pytest.fixture
    def perform(self, request: pytest.FixtureRequest) -> Callable[[Job], Result]:
        """Runs a job. The result travels in the test's report, which reaches xdist's controller and JUnit."""

        def perform(job: Job) -> Result:
            known = len(self._driver.subjects)
            raw = job.work if isinstance(job.work, Result) else self._driver.run(job.target, job.work)
            result = redact_result(raw, known_secrets())
            request.node.user_properties.append(("opmatrix_result", json.dumps(vars(result))))
            if len(self._driver.subjects) > known:
                request.node.user_properties.append(("opmatrix_subject", json.dumps(self._driver.subjects)))
            return result

        return perform

    def pytest_runtest_logreport(self, report: pytest.TestReport) -> None:
        sent = {name: json.loads(str(text)) for name, text in report.user_properties if name.startswith("opmatrix_")}
        self._driver.subjects.update(sent.get("opmatrix_subject", {}))
        if report.when == "call" and "opmatrix_result" in sent:
            result = Result(**sent["opmatrix_result"])
            self._results[result.name] = result
        elif report.failed:
            self._add_failure(report.nodeid, report.longreprtext)
        if report.when == "call":
            self._save()

    def pytest_collectreport(self, report: pytest.CollectReport) -> None:
        if report.failed:
            self._add_failure(report.nodeid, report.longreprtext)

    def pytest_sessionfinish(self, session: pytest.Session, exitstatus: int) -> None:
        interrupted = exitstatus == pytest.ExitCode.INTERRUPTED
        self._driver.close(at_once=interrupted)
        if not self._writes:
            return
        if interrupted:
            self._add_failure("pytest", "the run was interrupted, so checks are missing")
        results = sorted(self._results.values(), key=lambda result: result.name)
        record = self._driver.conclude(results)
        self._record = self._write(record.so_far() if self._tally.unfinished(session) else record)
        if not self._record.ok and exitstatus in (pytest.ExitCode.OK, pytest.ExitCode.NO_TESTS_COLLECTED):
            session.exitstatus = pytest.ExitCode.TESTS_FAILED

    def pytest_terminal_summary(self, terminalreporter: Any) -> None:
        if (record := self._record) is None:
            return
        if lines := list(not_run_lines(record.results)):
            terminalreporter.section("not run")
            terminalreporter.line("\n".join(lines))
        if lines := list(expected_lines(record.results)):
            terminalreporter.section(EXPECTED)
            terminalreporter.line("\n".join(lines))
        terminalreporter.section("opmatrix")
        for line in [
            *tally_lines(record.results),
            *(each.summary for each in record.results if each.role == "finding"),
        ]:
            terminalreporter.line(line)
        reasons = "; ".join(dict.fromkeys(result.summary for result in record.results))
        facts = (one_line(reasons) or "no check was selected") if record.nothing_ran else ""
        terminalreporter.line(verdict_line(record, facts), green=record.ok, red=not record.ok)

    def _ask_host(self) -> dict[str, Any]:
        self._save()
        if isinstance(gpus := self._driver.count_gpus(), Result):
            record = self._write(self._driver.record([gpus]))
            pytest.exit(verdict_line(record, gpus.summary), returncode=pytest.ExitCode.TESTS_FAILED)
        return {"gpus": gpus, "obstacles": {each.name: vars(each) for each in self._driver.obstacles().values()}}

    def _add_failure(self, name: str, text: str) -> None:
        last_line, backend = text.strip().rpartition("\n")[2], self._driver.plan.first.backend
        self._results[name] = Result(name, "failed", backend, one_line(last_line), text, {"kind": "error"})

    def _save(self) -> None:
        path = self._config.option.record
        if self._writes and path and not is_stream(self._config.invocation_params.dir / path):
            self._write(self._driver.record(list(self._results.values())).so_far())

    def _write(self, record: Record) -> Record:
        if self._config.option.record:
            try:
                write_json(record, self._config.invocation_params.dir / self._config.option.record)
            except UsageError as error:
                pytest.exit(str(error), returncode=pytest.ExitCode.USAGE_ERROR)
        return record


def environment_of_worker(number: int, gpus: int) -> dict[str, str]:
    """Each xdist worker gets another GPU as its first. The rest stay visible, because deep_ep needs them all."""
    listed = os.environ.get("CUDA_VISIBLE_DEVICES")
    # CUDA stops reading at the first entry that names no device, so only the first `gpus` entries count.
    devices = [entry.strip() for entry in listed.split(",")][:gpus] if listed else [str(index) for index in range(gpus)]
    first = number % len(devices)
    return {**os.environ, "CUDA_VISIBLE_DEVICES": ",".join(devices[first:] + devices[:first])}


def _plan(options: Any) -> Plan:
    if options.installed_fakes and not options.rehearse:
        raise UsageError("--installed-fakes needs a host to simulate. Add --rehearse sm100.")
    if options.check_seed < 0 or (options.first is not None and options.first < 1):
        raise UsageError("--check-seed must be 0 or more, and --first 1 or more.")
    if not 0 < options.check_timeout < math.inf:
        raise UsageError("--check-timeout must be a positive number of seconds.")
    suites = [suite_for(operator) for operator in SUITES]
    chosen = select(suites, options.check_profile, options.case, on_gpus=not options.rehearse)
    base = Target("")
    if options.rehearse:
        base = Target("", "fake", host=choose("host", options.rehearse, HOSTS), installed=options.installed_fakes)
    usual = REHEARSED_PROVIDERS if options.rehearse and not options.installed_fakes else PROVIDERS
    providers = [choose("provider", name, PROVIDERS) for name in options.provider or usual]
    # pytest owns --strict: an option before version 9, and since then a setting.
    strict = getattr(options, "strict", False) or "strict=true" in (options.override_ini or ())
    if options.check_benchmark and (getattr(options, "numprocesses", 0) or 0) > 1:
        raise UsageError("--check-benchmark needs the GPUs to itself. Leave -n out.")
    settings = Settings.under_deadline(options.check_profile, options.check_seed, options.check_timeout, strict)
    return Plan(
        "pytest -m gpu",
        {
            replace(base, operator=operator, provider=provider): checks[: options.first]
            for operator, checks in chosen.items()
            for provider in providers
        },
        replace(settings, benchmark=options.check_benchmark),
        [choose("operator", name, SUITES) for name in options.require],
        check_timeout=options.check_timeout,
        by_provider=True,
    )
