"""A scan for people: the findings first, and then every name under the releases that have it."""

from __future__ import annotations

from collections.abc import Iterator

from rich.console import Console

from opmatrix.report.model import Record
from opmatrix.report.terminal import STYLES, annotate, print_verdict
from opmatrix.scan.review import Review
from opmatrix.source import shown_path
from opmatrix.text import counted, one_line

_LONGEST_LINE = 2000


def show(review: Review, record: Record, out: Console) -> None:
    def say(line: str, style: str | None = None) -> None:
        out.print(line[: len(line) - len(line.lstrip(" "))] + one_line(line, _LONGEST_LINE), style=style)

    for finding in sorted(review.findings, key=lambda finding: not finding.fails):
        heading, *rest = finding.lines()
        say(heading, STYLES["failed" if finding.fails else "not run"])
        for line in rest:
            say(line)
    notes = list(_notes(review))
    for note in notes:
        say(note, STYLES["not run"])
    if review.findings or notes:
        out.print()
    for summary, places in _by_summary(record).items():
        say(summary[0].upper() + summary[1:], "bold")
        for file, number, label in sorted(places):
            say(f"  {file}:{number}: {label}")
        out.print()
    for finding in review.findings:
        if not finding.in_baseline:
            text = "\n".join([finding.message, *map(str.strip, finding.lines()[1:])])
            annotate(out, finding.file, finding.line, finding.kind, text, fails=finding.fails)
    for unread in review.project.unread.values():
        annotate(out, str(unread.file), unread.line, "not-read", unread.message, fails=unread.matters)
    if review.uses:
        say(_advice(review, record))
    print_verdict(out, record, _facts(review, record))


def _notes(review: Review) -> Iterator[str]:
    for unread in review.project.unread.values():
        kind = "not-read" if unread.matters else "warning: not-read"
        aside = "" if unread.matters else " It does not mention an operator."
        yield f"{shown_path(str(unread.file))}:{unread.line}: {kind}: {unread.message}{aside}"
    yield from (note for tree in review.trees for note in tree.notes)


def _by_summary(record: Record) -> dict[str, list[tuple[str, int, str]]]:
    groups: dict[str, list[tuple[str, int, str]]] = {}
    for result in record.results:
        for line in result.data.get("lines", ()):
            groups.setdefault(result.summary, []).append((result.data["file"], line, " or ".join(result.data["names"])))
    return groups


def _advice(review: Review, record: Record) -> str:
    if record.nothing_ran:
        return "The scan could not check any name. Give the wheel or the source of the library with --against."
    if not any(review.state(offer, use.choices) for offer in review.supported for use in review.uses):
        return "The code uses standalone libraries only, which belong to no release."
    broken = [offer.label for offer in review.supported if any(review.breaks(offer, use) for use in review.uses)]
    return f"Supported releases on which your code would fail for a missing name: {', '.join(broken) or 'none'}."


def _facts(review: Review, record: Record) -> str:
    files = counted(len(review.project.files), "file")
    if not record.results:
        return f"no operator name is used in {files}. Check the path"
    fresh = [finding for finding in review.findings if not finding.in_baseline]
    untold = {tuple(each.data["names"]) for each in record.results if each.role == "use" and each.status == "not run"}
    others = {
        counted(warnings := sum(not finding.is_fatal for finding in fresh), "warning"): warnings,
        f"{len(review.findings) - len(fresh)} in the baseline": len(review.findings) - len(fresh),
        f"{len(untold)} that could not be checked": len(untold),
        f"{counted(unread := sum(each.role == 'obstacle' for each in record.results), 'file')} not read": unread,
    }
    findings = counted(sum(finding.is_fatal for finding in fresh), "finding")
    names = counted(len({use.label for use in review.uses}), "name")
    aside = ", ".join(words for words, count in others.items() if count)
    return f"{findings} in {names} and {files}{f' ({aside})' if aside else ''}, from reading the source"
