"""Build each cell and question it: the doctor, the imports, the fakes' likeness and the kernels."""

from __future__ import annotations

import time
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from pathlib import Path
from typing import Any

from rich.console import Console

from opmatrix.checks.display import EXPECTED, expected_lines
from opmatrix.child import process
from opmatrix.doctor.display import show_context, show_failures
from opmatrix.doctor.evidence import failure_from_ending
from opmatrix.doctor.packages import OURS
from opmatrix.errors import UsageError
from opmatrix.loader.catalog import LOADABLE
from opmatrix.loader.resolver import order_variable
from opmatrix.matrix.cells import Cell
from opmatrix.matrix.install.environments import Environment
from opmatrix.qualify import drift, inside
from opmatrix.qualify.installer import NotBuilt
from opmatrix.qualify.installing import build
from opmatrix.qualify.plan import Plan
from opmatrix.qualify.recipe import unchecked
from opmatrix.report.files import read_json
from opmatrix.report.model import Backend, Record, Result, Status, tally
from opmatrix.report.redaction import redact_record
from opmatrix.report.terminal import print_verdict, result_line
from opmatrix.text import one_line, plain

# The doctor's imports and pytest's checks each have a deadline of their own; this one is only a last resort.
_STEP_SECONDS = 24 * 3600
_WATCH_SECONDS = 0.2

COMMAND = "nox -s gpu"
_NAME_WIDTH = len("neither+flash_mask/imports")


@dataclass
class Steps:
    """`host` names the simulated machine of a rehearsal. `context` collects what the checks say of their providers.

    `so_far` is given the checks' results while they run.
    """

    cell: Cell
    environment: Environment
    checkout: Path
    host: str | None
    timeout: float
    pytest_options: list[str]
    context: dict[str, Any] = field(default_factory=dict)
    so_far: Callable[[list[Result]], None] = lambda results: None

    @property
    def backend(self) -> Backend:
        return "fake" if self.host else "real"

    def doctor(self) -> Iterator[Result]:
        finished = self._call(inside.doctor, self.timeout, self.host, timeout=_STEP_SECONDS)
        if not finished.ok:
            yield self._died("doctor", finished)
            return
        for result in finished.answer:
            # What the cell does not hold is no news.
            if result.data.get("status") != "absent":
                backend = "fake" if self.host else result.backend
                yield replace(result, name=f"doctor/{result.name}", backend=backend, step="doctor")

    def imports(self) -> Iterator[Result]:
        # Twice the deadline, because this imports both APIs and then every other provider.
        installed = self._call(inside.look_at_installed, self.host, timeout=2 * self.timeout)
        if not installed.ok:
            yield self._died("imports", installed)
            return
        real = installed.messages[0]
        if real["capability"] is None:
            yield self._obstacle("imports", "Paddle sees no GPU; the doctor's results say why")
            return
        candidates = drift.candidates(self.cell)
        injected = self._call(inside.look_at_fakes, candidates, real["capability"], timeout=2 * self.timeout)
        fake = drift.closest(real, injected.messages) if injected.ok else None
        yield from drift.import_results(real, fake["distributions"] if fake else candidates[0], self.backend)
        yield from drift.drift_results(real, fake, self.backend) if fake else [self._died("fakes", injected)]

    def checks(self) -> Iterator[Result]:
        record_file, log = self.environment.folder / "checks.json", self.environment.folder / "pytest.log"
        record_file.unlink(missing_ok=True)
        log.write_text("")
        arguments = ["-m", "gpu", "tests/gpu", "-q", "-p", "no:cacheprovider", f"--record={record_file}"]
        arguments += [f"--junitxml={record_file.with_suffix('.xml')}", *self.pytest_options]
        size = None
        try:
            with self._start(inside.become_pytest, arguments, self.checkout, log, timeout=_STEP_SECONDS) as child:
                while (finished := child.poll()) is None:
                    time.sleep(_WATCH_SECONDS)
                    if record_file.exists() and size != (size := record_file.stat().st_size):
                        self._read(record_file)
        finally:
            # Also after Ctrl-C.
            record = self._read(record_file)
        yield from record.results
        # Nothing ran, pytest stopped early, or it failed for a reason that is in no result.
        if record.context.get("incomplete") or not (record.count("failed") or (finished.ok and record.ok)):
            output = finished.output + log.read_text(errors="replace")[-process.OUTPUT_LIMIT :]
            died = self._died("checks", replace(finished, output=output))
            early = "pytest ended before its last check: " if record.context.get("incomplete") else ""
            yield replace(died, summary=early + died.summary)

    def _read(self, record_file: Path) -> Record:
        try:
            record = read_json(record_file)
        except UsageError:
            return Record(COMMAND, [])
        results = [replace(result, name=f"checks/{result.name}", step="checks") for result in record.results]
        self.context.clear()
        self.context.update(record.context)
        self.so_far(results)
        return replace(record, results=results)

    def _call(self, function: Callable[..., object], *arguments: object, timeout: float) -> process.Finished:
        return self._start(function, *arguments, timeout=timeout).wait()

    def _start(self, function: Callable[..., object], *arguments: object, timeout: float) -> process.Child:
        python = self.environment.python
        return process.spawn(function, *arguments, timeout=timeout, env=self._variables(), python=python)

    def _variables(self) -> dict[str, str]:
        """An order chosen for an application would change who wins, and pytest's options what runs."""
        dropped = {"PYTEST_ADDOPTS", *map(order_variable, LOADABLE)}
        return {name: value for name, value in self.environment.variables().items() if name not in dropped}

    def _died(self, step: str, finished: process.Finished) -> Result:
        failure = failure_from_ending(finished)
        return self._obstacle(step, failure.cause, f"{failure.cause}\n{failure.trace}")

    def _obstacle(self, step: str, summary: str, detail: str = "") -> Result:
        return Result(step, "failed", self.backend, summary, detail, step=step, role="obstacle")


def dry_run(plan: Plan, out: Console) -> Record:
    results = []
    for cell in plan.cells:
        script = "\n".join(plan.recipe(cell).script())
        out.print(f"### {cell.name}, in a new environment", style="bold")
        out.print(script, end="\n\n")
        results.append(
            Result(
                f"{cell.name}/install", "not run", _backend(plan), "a dry run", script, cell=cell.name, step="install"
            )
        )
    return redact_record(Record(COMMAND, results, _context(plan)))


def run(plan: Plan, out: Console, save: Callable[[Record], None] = lambda record: None) -> Record:
    """`save` is given the record so far: at the start, after each step, and as the checks go."""
    if not plan.machine.gpus:
        summary = f"no GPU, so nothing was downloaded: {plan.machine.why_no_gpu}. Try --dry-run or --rehearse sm100."
        record = redact_record(
            Record(COMMAND, [Result("host", "failed", "real", summary, role="obstacle")], plan.machine.as_context())
        )
        out.print(result_line(record.results[0]))
        return record
    context = _context(plan)
    show_context(redact_record(Record(COMMAND, [], context)).context, out)
    out.print()
    results: list[Result] = []
    context["cells"] = {cell.name: {} for cell in plan.cells}

    def so_far(cell: Cell, found: list[Result]) -> None:
        save(Record(COMMAND, [*results, *_within(cell, found)], context))

    save(Record(COMMAND, [], context))
    base = _prepare_rehearsal(plan) if plan.host else None
    for cell in plan.cells:
        for step, found in _qualify(cell, plan, base, context["cells"][cell.name], out, partial(so_far, cell)):
            so_far(cell, found)
            results += _within(cell, found)
            out.print(result_line(_outcome_of_step(f"{cell.name}/{step}", found), _NAME_WIDTH))
            for note in (note for result in found if result.step == "fakes" for note in result.data.get("notes", [])):
                out.print(f"  note: {plain(note, 2000)}")
    for operator in plan.required:
        results += _unless_checked(operator, None, results, _backend(plan))
    for entry in unchecked(plan.wanted, results):
        summary = f"no kernel of {entry.argument} was checked. It needs a cell that builds, and a GPU that it supports."
        results.append(Result(f"qualified/{entry.name}", "failed", _backend(plan), summary, role="finding"))
    record = redact_record(Record(COMMAND, results, context))
    show_failures([result for result in record.results if result.outcome == "failed"], out)
    if lines := list(expected_lines(record.results)):
        out.print("\n  ".join([f"\n{EXPECTED}:", *lines]))
    out.print()
    print_verdict(out, record)
    return record


def _within(cell: Cell, results: list[Result]) -> list[Result]:
    return [replace(result, name=f"{cell.name}/{result.name}", cell=cell.name) for result in results]


def _qualify(
    cell: Cell,
    plan: Plan,
    base: Environment | None,
    facts: dict[str, Any],
    out: Console,
    so_far: Callable[[list[Result]], None],
) -> Iterator[tuple[str, list[Result]]]:
    recipe, backend = plan.recipe(cell), _backend(plan)
    notes: list[str] = []
    try:
        with out.status(f"{cell.name}: install"):
            packages = build(recipe, fakes=bool(plan.host), note=notes.append)
    except NotBuilt as obstacle:
        status: Status = "not run" if obstacle.impossible and not plan.requires(cell) else "failed"
        summary = f"{obstacle.kind}: {obstacle.summary}"
        detail = f"{summary}\n{obstacle.detail}".strip()
        yield "install", [Result("install", status, backend, summary, detail, {"kind": obstacle.kind}, step="install")]
        return
    if base:
        recipe.environment.share(base)
    facts["packages"] = {name: str(package.version) for name, package in sorted(packages.items())}
    held = ", ".join(str(packages[name]) for name in OURS if name in packages)
    summary, data = "; ".join([held, *notes]), {"commands": recipe.script()}
    yield "install", [Result("install", "passed", backend, summary, "\n".join(notes), data, step="install")]

    facts["checks"], timeout = {}, plan.options.timeout
    steps = Steps(
        cell, recipe.environment, plan.checkout, plan.host, timeout, plan.pytest_options, facts["checks"], so_far
    )
    winners: dict[str, str | None] = {}
    for step, ask in {"doctor": steps.doctor, "imports": steps.imports, "checks": steps.checks}.items():
        with out.status(f"{cell.name}: {step}"):
            found = list(ask())
        if step == "imports":
            winners = {result.name.removeprefix("imports/"): result.data.get("found") for result in found}
        for operator in plan.required if step == "checks" else ():
            if provider := winners.get(operator):
                unmet = _unless_checked(operator, provider, found, backend)
                found += [replace(result, name=f"checks/{result.name}", step="checks") for result in unmet]
        yield step, found


def _unless_checked(operator: str, provider: str | None, results: Sequence[Result], backend: Backend) -> list[Result]:
    """A failure if no check of a required operator ran: on this provider, or without one on any."""
    own = [
        result
        for result in results
        if (result.step, result.operator) == ("checks", operator) and provider in (None, result.provider)
        if result.role != "finding"
    ]
    if any(result.check and result.status != "not run" for result in own):
        return []
    where = f"on the provider {provider}" if provider else "in any cell"
    reasons = "; ".join(dict.fromkeys(result.summary for result in own))
    summary = one_line(f"{operator} is required, and none of its checks ran {where}{reasons and ': '}{reasons}")
    data = {"kind": "unavailable"}
    return [Result(f"required/{operator}", "failed", backend, summary, data=data, operator=operator, role="finding")]


def _outcome_of_step(name: str, results: list[Result]) -> Result:
    if len(results) == 1:
        return replace(results[0], name=name, summary=plain(results[0].summary))
    step = Record(COMMAND, results)
    return Result(name, "passed" if step.ok else "failed", results[0].backend, tally(step, zeros=False))


def _prepare_rehearsal(plan: Plan) -> Environment:
    # Only a rehearsal builds wheels.
    from opmatrix.qualify import rehearsal

    base = rehearsal.shared_paddle(plan.folder / "base")
    if not plan.options.index:
        rehearsal.make_index(plan.fake_index)
    wheels = [*Path(plan.source.location).glob("*.whl"), *plan.options.wheel]
    rehearsal.make_default_index(plan.fake_default_index, wheels, base)
    return base


def _backend(plan: Plan) -> Backend:
    return "fake" if plan.host else "real"


def _context(plan: Plan) -> dict[str, Any]:
    context = {**plan.machine.as_context(), "source": str(plan.source), "backend": _backend(plan)}
    context.update(profile=plan.options.profile, seed=plan.options.seed)
    if plan.host:
        context["fakes"] = "A dry run on FAKE wheels. It tests the session, and says nothing about real kernels."
    return context
