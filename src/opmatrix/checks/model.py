"""Checks are values, so one list serves pytest, `opmatrix check` and the planted bugs alike."""

from __future__ import annotations

import contextlib
import re
from collections import Counter
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, TypeVar

from opmatrix.checks.contracts import Contract
from opmatrix.checks.defects import Defect
from opmatrix.checks.subject import Subject
from opmatrix.checks.target import Profile, Settings
from opmatrix.checks.trial import Trial

if TYPE_CHECKING:
    from hypothesis.strategies import SearchStrategy

__all__ = ["Check", "Generator", "Suite", "fixed", "generated", "pairwise"]

Case = TypeVar("Case")
_ID = re.compile(r"[A-Za-z0-9][\w.+=-]*(/[\w.+=-]+)*(@\{.*\})?", re.ASCII)


@dataclass(frozen=True)
class Generator:
    case_type: type
    strategy: Callable[[Subject], SearchStrategy[Any]]
    examples: dict[Profile, int]
    # With one, its rows run in place of drawn cases.
    contract: Callable[[Subject], Contract] | None = None
    then: Callable[[Subject], SearchStrategy[Any]] | None = None


@dataclass(frozen=True)
class Check:
    """Make one with `fixed`, `generated` or `pairwise`.

    `id` reads "group/name" and never changes: records are compared by it. A "full" check is left out of the quick
    profile. `fakes_only` says why the check would trap or hang a device; it is listed as not run on other backends.
    `defect` is the known upstream fault that this check, and no other, is there to meet.
    """

    id: str
    body: Callable[[Trial, Any], object]
    case: Any = None
    generator: Generator | None = None
    profile: Profile = "quick"
    fakes_only: str = ""
    defect: Defect | None = None
    # A "full" check that is slow on a CPU only, so that the quick profile has it on GPUs.
    quick_on_gpus: bool = False

    def __post_init__(self) -> None:
        if not _ID.fullmatch(self.id):
            raise ValueError(f"{self.id!r} is not a check id: use letters, digits and ._+=- between slashes")


def fixed(
    id: str,
    body: Callable[[Trial, Case], object],
    case: Case,
    *,
    profile: Profile = "quick",
    fakes_only: str = "",
    defect: Defect | None = None,
) -> Check:
    """A check that runs `body(trial, case)` once. `case` is any value, or None; a failure prints its repr."""
    return Check(id, body, case, profile=profile, fakes_only=fakes_only, defect=defect)


def generated(
    id: str,
    body: Callable[[Trial, Case], object],
    case_type: type[Case],
    strategy: Callable[[Subject], SearchStrategy[Case]],
    *,
    quick: int,
    full: int,
    fakes_only: str = "",
    then: Callable[[Subject], SearchStrategy[Case]] | None = None,
) -> Check:
    """A check that runs `body(trial, case)` on `quick` or `full` cases from Hypothesis, and shrinks a failure.

    `case_type` is a dataclass whose fields are JSON values or tuples of them, because a failure is replayed as
    `--case 'ID@{"rows":3}'`. Let it raise ValueError for a case that is invalid or too large. Draw shapes and
    options with Hypothesis, and the data from `trial.rng`. A case that raises NotRun is passed over.

    With `then`, the second half of the cases comes from that strategy. Give it the one that shrinks less far.
    """
    generator = Generator(case_type, strategy, {"quick": quick, "full": full}, then=then)
    return Check(id, body, None, generator, "quick" if quick else "full", fakes_only)


def pairwise(
    id: str,
    body: Callable[[Trial, Case], object],
    case_type: type[Case],
    contract: Callable[[Subject], Contract],
    *,
    profile: Profile = "quick",
) -> Check:
    """A check that runs `body(trial, case)` on cases that hold every legal pair of the contract's classes.

    `case_type` is as for `generated`. Where a case raises NotRun, other cases are found for its remaining pairs.
    """
    generator = Generator(case_type, lambda subject: contract(subject).strategy(), {"quick": 0, "full": 0}, contract)
    return Check(id, body, None, generator, profile)


def _nothing_shared(subject: Subject, settings: Settings) -> AbstractContextManager[Any]:
    return contextlib.nullcontext()


@dataclass(frozen=True)
class Suite:
    """One operator's checks, cheapest and sharpest first. Its package exposes it as `SUITE`, importing no framework.

    `start` is entered once, before the first check, and left after the last, after Ctrl-C too. Its value is
    `trial.shared`: the place for ranks. If it raises NotRun or CheckFailed, that is every check's result.
    """

    operator: str
    checks: Sequence[Check]
    start: Callable[[Subject, Settings], AbstractContextManager[Any]] = _nothing_shared
    frameworks: tuple[str, ...] = ("paddle", "torch")

    def __post_init__(self) -> None:
        if repeated := [id for id, times in Counter(check.id for check in self.checks).items() if times > 1]:
            raise ValueError(f"{self.operator} has more than one check named {', '.join(repeated)}")


def fields_to_show(case: object, *always: str) -> dict[str, Any]:
    """Those named, and those that differ from their default: a case has too many fields to show all."""
    return {name: value for name, value in vars(case).items() if name in always or value != getattr(type(case), name)}
