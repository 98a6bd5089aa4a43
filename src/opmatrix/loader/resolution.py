"""What came of asking for an operator."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any, Literal

from opmatrix.errors import chain, headline
from opmatrix.loader.catalog import NEWEST

Status = Literal["loaded", "absent", "unsupported", "broken"]

_NEXT_STEPS = {
    "broken": "Repair the broken install: `opmatrix doctor` names the cause and the fix.",
    "unsupported": "Use a GPU that the installed package supports, or fall back to another kernel.",
    "absent": f"Install {NEWEST.distribution} from Paddle's own wheel index: `opmatrix doctor` gives the command.",
}


@dataclass(frozen=True)
class Attempt:
    """One provider's answer. `error` is the original exception, and None once loaded."""

    provider: str
    status: Status
    error: Exception | None = None

    def __str__(self) -> str:
        if self.error is None:
            return f"{self.provider}: {self.status}"
        text = f"{self.provider}: {self.status}: {headline(self.error)}"
        cause = chain(self.error)[-1]
        return text if str(cause) in text else f"{text} (caused by {headline(cause)})"


@dataclass(frozen=True)
class Resolution:
    """The winner and its module or function, or None twice, with every provider tried on the way."""

    operator: str
    provider: str | None
    value: Any
    attempts: tuple[Attempt, ...]


class Unavailable(ImportError):
    """No provider could serve the operator. The text and `attempts` cover every provider tried."""

    def __init__(self, operator: str, attempts: tuple[Attempt, ...]) -> None:
        statuses = {attempt.status for attempt in attempts}
        advice = [step for status, step in _NEXT_STEPS.items() if status in statuses][:1]
        lines = [
            f"{operator} is unavailable from every provider tried.",
            *(f"  {attempt}" for attempt in attempts),
            *advice,
        ]
        super().__init__("\n".join(lines))
        self.operator = operator
        self.attempts = attempts

    def __reduce__(self) -> tuple[Any, ...]:
        # Engines load operators in worker processes, and send the failure home.
        return type(self), (self.operator, self.attempts)
