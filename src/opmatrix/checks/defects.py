"""Known faults of the upstream libraries. Each has one case of its own, which is expected to fail."""

from __future__ import annotations

import re
from dataclasses import dataclass

from opmatrix.checks.failures import CheckFailed, Kind
from opmatrix.checks.target import Target

__all__ = ["Defect"]


@dataclass(frozen=True)
class Defect:
    """`what` is one sentence, and `link` leads to the report, the fix or the faulty lines.

    The rest says how the defect shows, so that it excuses no other failure of its case: the `kinds` of failure, a
    regular expression to find in the failure's text, the compute capability majors, and the providers (default: all).
    Where the fakes were not written to show it, `in_fakes` is False, and it excuses no failure of theirs.
    """

    what: str
    link: str
    kinds: tuple[Kind, ...] = ("mismatch",)
    sign: str = ""
    gpus: tuple[int, ...] = (9, 10)
    providers: tuple[str, ...] = ()
    in_fakes: bool = True

    def explains(self, failure: CheckFailed, target: Target, capability: tuple[int, int] | None) -> bool:
        """The providers have the defect, and their fakes. Whoever gives an implementation answers for it."""
        return (
            target.backend != "impl"
            and (self.in_fakes or target.backend != "fake")
            and capability is not None
            and capability[0] in self.gpus
            and (not self.providers or target.provider in self.providers)
            and failure.kind in self.kinds
            and re.search(self.sign, str(failure)) is not None
        )
