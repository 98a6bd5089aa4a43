"""Judge each use against the releases and the given trees, and make the record."""

from __future__ import annotations

import os
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cache, partial
from pathlib import Path
from typing import Any

from opmatrix import __version__, source
from opmatrix.errors import UsageError
from opmatrix.loader.catalog import RELEASES
from opmatrix.report.files import read_json
from opmatrix.report.model import Record, Result, Status
from opmatrix.scan.offers import Answer, Catalogued, Offer, State, best, is_alike
from opmatrix.scan.project import Project
from opmatrix.scan.tracing import find_uses
from opmatrix.scan.trees import Tree
from opmatrix.scan.uses import Choices, Condition, Name, Use


@dataclass(frozen=True)
class Finding:
    kind: str
    file: str
    line: int
    name: str
    message: str
    suggestion: str | None
    # If not, it is a warning.
    is_fatal: bool
    fingerprint: str = ""
    in_baseline: bool = False

    @property
    def fails(self) -> bool:
        return self.is_fatal and not self.in_baseline

    @property
    def place(self) -> source.Place:
        return f"{self.kind} {self.name} {self.is_fatal}", self.file, self.line

    def lines(self) -> list[str]:
        kind = self.kind if self.is_fatal else f"warning: {self.kind}"
        if self.in_baseline:
            return [f"{self.file}:{self.line}: {kind}: {self.name} is in the baseline"]
        fix = [f"  likely: {self.suggestion}"] if self.suggestion else []
        return [f"{self.file}:{self.line}: {kind}: {self.message}", *fix]


class Review:
    def __init__(self, project: Project, supports: Sequence[str], trees: Sequence[Tree]) -> None:
        self.project, self.trees = project, trees
        self.releases = [Catalogued(release) for release in RELEASES.values()]
        self.supported = [offer for offer in self.releases if offer.label in (supports or RELEASES)]
        self._answer = cache(lambda offer, name: offer.answer(name))
        self.uses = find_uses(project)
        self.findings = list(dict.fromkeys(finding for use in self.uses for finding in self._findings(use)))

    def _answers(self, offer: Offer, choices: Choices) -> dict[Name, Answer]:
        return {name: answer for name in choices if (answer := self._answer(offer, name))}

    def state(self, offer: Offer, choices: Choices) -> State | None:
        """None for a name of some other package."""
        answers = self._answers(offer, choices)
        return best(list(answers.values())).state if answers else None

    def states(self, use: Use, offers: Sequence[Offer]) -> dict[str, State]:
        return {offer.label: self.state(offer, use.choices) or "cannot tell" for offer in offers}

    def _lacks(self, offer: Offer, use: Use) -> list[tuple[Name, Answer]]:
        """What this very line is the first to miss. A use of what an import missed is no second finding."""
        if self.state(offer, use.choices) != "missing":
            return []
        return [
            (name, found) for name, found in self._answers(offer, use.choices).items() if found.depth >= name.reached
        ]

    def _is_skipped(self, offer: Offer, use: Use) -> bool:
        return not all(self._may_hold(offer, condition) for condition in use.conditions)

    def _may_hold(self, offer: Offer, condition: Condition) -> bool:
        """What comes from another package may be missing. What cannot be told gets the benefit of the doubt."""
        states = {self.state(offer, choices) for choices in condition.wanted}
        return "missing" not in states if condition.present else not states.isdisjoint(["missing", None])

    def breaks(self, offer: Offer, use: Use) -> bool:
        survived = (use.survives[found.depth >= name.modules] for name, found in self._lacks(offer, use))
        return not (all(survived) or self._is_skipped(offer, use))

    def _is_replaced(self, offer: Offer, use: Use) -> bool:
        """Whether the code goes on to a name like this one, and that one is there."""
        paths, last = {name.path for name in use.choices}, use.choices[0].parts[-1]
        return any(
            self.state(offer, other.choices) == "there" and is_alike(last, other.choices[0].parts[-1])
            for other in self.uses
            for condition in (other.conditions if other.file == use.file else ())
            if not condition.present and any(name.path in paths for choices in condition.wanted for name in choices)
        )

    def _findings(self, use: Use) -> Iterator[Finding]:
        finding = partial(Finding, file=source.shown_path(str(use.file)), line=use.line, name=use.label)
        holders = [offer for offer in (*self.releases, *self.trees) if self.state(offer, use.choices) == "there"]
        # Then it may well be a name of the rival's, on a line that runs only for the rival.
        is_ours = bool(holders) or not use.has_rival
        if self._has_no_release(use, bool(holders)):
            message = f"No supported release has {use.label}."
            if holders:
                message += f" It is in: {', '.join(offer.label for offer in holders)}."
            elif not is_ours:
                message += " The code may have another module there."
            likely = self._likely(self.supported[::-1], use)
            yield finding("no-such-name", message=message, suggestion=likely, is_fatal=is_ours)
        for tree in self.trees:
            if is_ours and self._lacks(tree, use) and not self._is_skipped(tree, use):
                is_fatal = self.breaks(tree, use)
                message = f"{tree.label} lacks {use.label}, and the code has {'no' if is_fatal else 'a'} fallback."
                yield finding("not-in-wheel", message=message, suggestion=self._likely([tree], use), is_fatal=is_fatal)

    def _has_no_release(self, use: Use, is_elsewhere: bool) -> bool:
        lacking = [offer for offer in self.supported if self._lacks(offer, use)]
        if not lacking or any(self.state(offer, use.choices) != "missing" for offer in self.supported):
            return False
        # Code for several releases must name some that the project does not support.
        copes = is_elsewhere or all(self._is_skipped(offer, use) or self._is_replaced(offer, use) for offer in lacking)
        return not copes or any(self.breaks(offer, use) for offer in self.supported)

    def _likely(self, offers: Sequence[Offer], use: Use) -> str | None:
        for offer in offers:
            for name, _ in sorted(self._answers(offer, use.choices).items(), key=lambda lack: -lack[1].depth):
                if likely := offer.likely_name(name):
                    return likely
        return None

    def record(self, folder: Path, baseline: Path | None) -> Record:
        """Names in the record start from `folder`, so that it does not matter where the command was typed."""
        known = _fingerprints_in(baseline) if baseline else set()
        named = source.fingerprints((finding.place for finding in self.findings), folder)
        self.findings = [
            replace(finding, fingerprint=named[finding.place], in_baseline=named[finding.place] in known)
            for finding in self.findings
        ]
        alike: dict[tuple[Path, str], list[Use]] = {}
        for use in self.uses:
            alike.setdefault((use.file, use.label), []).append(use)
        results = [
            self._result(f"{os.path.relpath(file, folder)} {label}", uses) for (file, label), uses in alike.items()
        ]
        for unread in self.project.unread.values():
            if unread.matters:
                data = {"file": source.shown_path(str(unread.file)), "line": unread.line}
                name = os.path.relpath(unread.file, folder)
                results.append(Result(name, "not run", "impl", unread.message, data=data, role="obstacle"))
        context = {
            "opmatrix": __version__,
            "supports": [offer.label for offer in self.supported],
            "against": [tree.label for tree in self.trees],
            "incomplete": any(result.role == "obstacle" for result in results),
        }
        return Record("scan", results, context)

    def _result(self, name: str, uses: list[Use]) -> Result:
        file, label = source.shown_path(str(uses[0].file)), uses[0].label
        findings = [finding for finding in self.findings if (finding.file, finding.name) == (file, label)]
        releases, against = self.states(uses[0], self.releases), self.states(uses[0], self.trees)
        asked = [self.state(offer, uses[0].choices) for offer in self.trees] or [None]
        # The given trees are the question, wherever they have an answer.
        states = set(filter(None, asked)) or set(self.states(uses[0], self.supported).values())
        is_told = "cannot tell" not in states or (not any(asked) and "there" in states)
        status: Status = "failed" if any(each.fails for each in findings) else "passed" if is_told else "not run"
        data: dict[str, Any] = {
            "file": file,
            "lines": sorted({use.line for use in uses}),
            "names": label.split(" or "),
            "releases": releases,
            "against": against,
            "findings": [vars(finding) for finding in findings],
        }
        detail = "\n".join(line for finding in findings for line in finding.lines())
        return Result(name, status, "impl", in_words({**releases, **against}), detail, data, role="use")


def in_words(states: dict[str, State]) -> str:
    words = {"there": "there in", "missing": "missing in", "cannot tell": "cannot tell for"}
    holders = {state: [label for label in states if states[label] == state] for state in words}
    return "; ".join(f"{words[state]} {', '.join(labels)}" for state, labels in holders.items() if labels)


def _fingerprints_in(path: Path) -> set[str]:
    record = read_json(path)
    if record.command != "scan":
        raise UsageError(f"{path} is a record of `{record.command}`. Write one with `opmatrix scan --json FILE`.")
    try:
        return {finding["fingerprint"] for result in record.results for finding in result.data.get("findings", ())}
    except (KeyError, TypeError):
        raise UsageError(f"{path} has damaged findings. Write it again with `opmatrix scan --json FILE`.") from None
