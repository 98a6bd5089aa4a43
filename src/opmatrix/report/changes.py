"""What changed between two records of one command."""

from __future__ import annotations

from typing import Any

from opmatrix.report import speeds
from opmatrix.report.migration import labelled
from opmatrix.report.model import Record, Result, Status
from opmatrix.text import flatten, percent

# Each kind of change, worst first, with its status in the comparison: only a step backwards fails.
CHANGES: dict[str, Status] = {
    "new failure": "failed",
    "no longer run": "failed",
    "slower": "failed",
    "no longer timed": "failed",
    "margin grew": "passed",
    "arithmetic changed": "passed",
    "ran differently": "passed",
    "other calls timed": "passed",
    "faster": "passed",
    "still failing": "passed",
    "fixed": "passed",
    "newly run": "passed",
    "no longer used": "passed",
    "unchanged": "passed",
    "run in neither": "not run",
}
# Less than this is within what another order of summation gives.
GROWTH_FACTOR = 1.1
GROWTH_FLOOR = 0.01


def compare(old: Record, new: Record, slower_by: float | None = speeds.THRESHOLD) -> Record:
    """One result for each name in either record, with its kind of change in `data["change"]`.

    `slower_by` is the share by which a kernel may be slower. With None, times are not looked at.
    """
    old, new = labelled(old), labelled(new)
    timed = 0 if slower_by is None else speeds.require_comparable(old, new)
    before, after = ({result.name: result for result in record.results} for record in (old, new))
    results, is_whole = [], not new.nothing_ran and not new.context.get("incomplete")
    for name in {**before, **after}:
        was, now = before.get(name), after.get(name)
        if was and not now and was.role == "use" and is_whole:
            change, how = "no longer used", ""
        else:
            change, how = _change(was, now or _stand_in(before[name], new), slower_by)
        sides = [side for side in (now, was) if side]
        backend = "fake" if any(side.backend == "fake" for side in sides) else sides[0].backend
        data = {"change": change, "how": how, "old": was and was.status, "new": now and now.status}
        detail = now.detail if now and change == "new failure" else ""
        results.append(Result(name, CHANGES[change], backend, f"{change}: {how}" if how else change, detail, data))
    context = {"compared": old.command, "differences": _differences(old.context, new.context)}
    return Record(
        "compare", results, context | ({"times": {"compared": timed, "slower_by": slower_by}} if timed else {})
    )


def _stand_in(was: Result, new: Record) -> Result:
    """For a name that the new record lacks. An obstacle or a finding is gone only if its place was looked at again."""
    is_looked_at = any(now.status == "passed" and was.covers(now) for now in new.results)
    if was.role in ("obstacle", "finding") and was.status != "passed" and is_looked_at:
        return Result(was.name, "passed", "real")
    causes = (now.summary for now in new.results if now.role == "obstacle" and now.covers(was))
    return Result(was.name, "not run", "real", next(causes, "it is not in the new record"))


def _change(was: Result | None, now: Result, slower_by: float | None) -> tuple[str, str]:
    if was is None or was.status == "not run":
        return {"failed": "new failure", "not run": "run in neither"}.get(now.outcome, "newly run"), now.summary
    if now.status == "not run":
        return "no longer run", now.summary
    if now.status == "failed":
        # A known defect that a wheel gains is new, and so is another fault in that defect's case.
        is_new = was.status == "passed" or ("defect" in was.data and "defect" not in now.data)
        return "new failure" if is_new else "still failing", now.summary
    if was.status == "failed":
        return "fixed", ""
    return _between_passes(was, now, slower_by)


def _between_passes(was: Result, now: Result, slower_by: float | None) -> tuple[str, str]:
    left_out = _mapping(now, "not_run").items()
    if parts := [f"{part} ({reason})" for part, reason in left_out if part not in _mapping(was, "not_run")]:
        return "no longer run", ", ".join(parts)
    pairs: list[Any] = [_mapping(side, "coverage") for side in (was, now)]
    if all(isinstance(side.get("covered"), int) for side in pairs) and _lacks(pairs[1]) > _lacks(pairs[0]):
        return "no longer run", f"some pairs ({pairs[0]['covered']:,} -> {pairs[1]['covered']:,} covered)"
    before, after = _margins(was), _margins(now)
    grown = [
        f"{name} {before[name]:.3f} -> {margin:.3f}"
        for name, margin in after.items()
        if name in before and margin > max(before[name] * GROWTH_FACTOR, before[name] + GROWTH_FLOOR)
    ]
    notes = _differences(_route(was), _route(now))
    noted = [f"{key} {change}" for key, change in notes.items()]
    shares: list[Any] = [_mapping(side, "model").get("share") for side in (was, now)]
    is_moved = all(isinstance(share, int | float) and 0 <= share <= 1 for share in shares) and shares[0] != shares[1]
    moved = [f"equal to the hardware model {' -> '.join(map(percent, shares))}"] if is_moved else []
    changes = {"margin grew": grown, "arithmetic changed": moved, "ran differently": noted}
    for change, how in () if slower_by is None else speeds.changes(was, now, slower_by):
        changes.setdefault(change, []).append(how)
    found = [change for change in CHANGES if changes.get(change)]
    return next(iter(found), "unchanged"), ", ".join(how for change in found for how in changes[change])


def _route(result: Result) -> dict[str, Any]:
    """How it ran, and who won. Of an error only the type, since its message may hold a path."""
    raised = str(result.data.get("raised") or "").partition(":")[0]
    version = result.data.get("attention_version")
    return {**_mapping(result, "notes"), **_mapping(result, "winners"), "raised": raised or None, "attention": version}


def _lacks(coverage: dict[str, Any]) -> int:
    """The kinds of call that the subject declined."""
    gaps = coverage.get("gaps")
    return sum(isinstance(gap, dict) and gap.get("kind") == "declined" for gap in gaps) if isinstance(gaps, list) else 0


def _differences(old: dict[str, Any], new: dict[str, Any]) -> dict[str, str]:
    before, after = dict(flatten(old)), dict(flatten(new))
    keys = [key for key in {**before, **after} if before.get(key) != after.get(key) and key != "time"]
    return {key: f"{before.get(key, 'none')} -> {after.get(key, 'none')}" for key in keys}


def _margins(result: Result) -> dict[str, float]:
    margins = _mapping(result, "margins") or {"margin": result.data.get("margin")}
    return {name: margin for name, margin in margins.items() if isinstance(margin, int | float) and abs(margin) < 1e300}


def _mapping(result: Result, key: str) -> dict[str, Any]:
    value = result.data.get(key)
    return value if isinstance(value, dict) else {}
