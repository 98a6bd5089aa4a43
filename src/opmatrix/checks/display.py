"""A check run on a terminal: a line for each result, and a summary that `pytest -m gpu` shares."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterable, Iterator

from rich.console import Console
from rich.live import Live
from rich.text import Text

from opmatrix.report import terminal
from opmatrix.report.model import Record, Result, tally
from opmatrix.report.terminal import result_line
from opmatrix.text import counted, one_line, percent

EXPECTED = "Expected failures, from known upstream defects (with --strict they fail the run)"
_MOST_NAMES = 4
_MOST_EXPLAINED = 5


class Progress:
    def __init__(self, out: Console, name_width: int = 0) -> None:
        self._out = out
        self._name_width = name_width
        self._done = self._total = 0
        # No refresh thread and no redirection: this process forks its workers.
        self._live = Live(console=out, auto_refresh=False, transient=True, redirect_stdout=False, redirect_stderr=False)

    def __enter__(self) -> Progress:
        if self._out.is_terminal:
            self._live.start()
        return self

    def __exit__(self, *exception: object) -> None:
        self._live.stop()

    def waiting_for(self, what: str) -> None:
        if self._live.is_started:
            self._live.update(Text(f"waiting for {one_line(what)}", style="dim", overflow="ellipsis"), refresh=True)

    def loaded(self, introduction: str, checks: int) -> None:
        self._done, self._total = 0, checks
        self._out.print(f"{one_line(introduction)}; {counted(checks, 'check')}", style="bold")

    def finished(self, result: Result) -> None:
        self._done += 1
        # What was not run is listed at the end, where one reason serves many checks.
        if result.status != "not run":
            count = f"{self._done:>{len(str(self._total))}}/{self._total} " if self._done <= self._total else ""
            self._out.print(Text.assemble((count, "dim"), result_line(result, self._name_width)))


def print_summary(out: Console, record: Record) -> None:
    if [result.labels for result in record.results] == [{"role": "obstacle"}]:
        _print_obstacle(out, record)
        return
    failures = [result for result in record.results if result.outcome == "failed"]
    for result in failures[:_MOST_EXPLAINED]:
        terminal.print_detail(out, result)
    if len(failures) > _MOST_EXPLAINED:
        rest = counted(len(failures) - _MOST_EXPLAINED, "more failure")
        out.print(f"\n{rest}: --case NAME explains one, and --markdown FILE or --json FILE all.")
    if lines := list(not_run_lines(record.results)):
        out.print("\nNot run:", style=terminal.STYLES["not run"])
        out.print("\n".join(f"  {line}" for line in lines))
    if lines := list(expected_lines(record.results)):
        out.print(f"\n{EXPECTED}:", style=terminal.STYLES["expected failure"])
        out.print("\n".join(f"  {line}" for line in lines))
    out.print("\n" + "\n".join(tally_lines(record.results)))
    terminal.print_verdict(out, record)


def _print_obstacle(out: Console, record: Record) -> None:
    """The host allows no run at all."""
    (result,) = record.results
    if "\n" in result.detail:
        terminal.print_detail(out, result)
    instead = "; --backend fake tries the checks on a CPU" if result.status == "not run" else ""
    terminal.print_verdict(out, record, f"{one_line(result.summary)}{instead}.")


def not_run_lines(results: Iterable[Result]) -> Iterator[str]:
    """What was not run, whole checks and parts of checks, with each reason given once."""
    names: dict[str, list[str]] = defaultdict(list)
    for result in results:
        if result.status == "not run":
            names[result.summary].append(result.name)
        for part, reason in result.data.get("not_run", {}).items():
            names[reason].append(f"{result.name} ({part})")
    for reason, affected in names.items():
        more = f" and {len(affected) - _MOST_NAMES} more" if len(affected) > _MOST_NAMES else ""
        yield f"{', '.join(map(one_line, affected[:_MOST_NAMES]))}{more}"
        yield f"  {one_line(reason)}"


def expected_lines(results: Iterable[Result]) -> Iterator[str]:
    for result in results:
        if result.outcome == "expected failure":
            yield one_line(result.name)
            yield from (f"  {one_line(result.data['defect'][key])}" for key in ("what", "link"))


def tally_lines(results: Iterable[Result]) -> Iterator[str]:
    """One line for each operator: its counts, and the margin that came closest to its bound."""
    groups: dict[str, list[Result]] = defaultdict(list)
    for result in results:
        if result.operator and result.role != "finding":
            groups[f"{result.operator}[{result.provider}]" if result.provider else result.operator].append(result)
    width = max(map(len, groups), default=0)
    for name, group in groups.items():
        words = [tally(Record("", group), zeros=False)]
        if partial := sum("not_run" in result.data for result in group):
            words.append(f"{partial} run only in part")
        if bounded := [result for result in group if result.status == "passed" and "margin" in result.data]:
            tightest = max(bounded, key=lambda result: result.data["margin"])
            words.append(f"largest margin {tightest.data['margin']:.3f} in {tightest.check}")
        # A known defect's wrong numbers say nothing about how the hardware adds.
        if models := [each.data["model"] for each in group if "model" in each.data and each.role != "expected"]:
            lowest = min(model["share"] for model in models)
            words.append(f"{'at least ' if lowest < 1 else ''}{percent(lowest)} equal to the hardware model")
        yield f"{name:<{width}}  {one_line(', '.join(words))}"
