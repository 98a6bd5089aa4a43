"""What the target did in one scenario."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import NamedTuple

from opmatrix.source import shown_path


class Place(NamedTuple):
    file: str
    line: int


@dataclass(frozen=True)
class Tried:
    """One of the target's imports of a provider. `stack` holds the target's lines, innermost first."""

    module: str
    members: list[str]
    stack: list[Place]
    error: str | None
    dropped_at: Place | None
    # From each operator that it gave to its provider.
    gave: dict[str, str] = field(default_factory=dict)


@dataclass
class Outcome:
    # From operators to providers: what the loader of opmatrix gets, and what the target got.
    available: dict[str, str | None] = field(default_factory=dict)
    returned: dict[str, str] = field(default_factory=dict)
    held: dict[str, str] = field(default_factory=dict)
    imports: list[Tried] = field(default_factory=list)
    defined_at: Place | None = None
    # Why the name after the colon could not be used here.
    name_trouble: str | None = None
    # Each operator with each provider that it was loaded from, other than Paddle.
    copies: list[tuple[str, str]] = field(default_factory=list)
    # An object with no operator in sight, which may load one when it is used.
    gave_an_object: bool = False
    asked_for_the_card: bool = False

    raised: str | None = None
    raised_at: Place | None = None
    # The innermost error behind it, if that is another, with its file and line.
    cause: str | None = None
    cause_at: Place | None = None
    # An ImportError, or another usual way to say that something is not there.
    raised_import_error: bool = False
    # An ImportError or an exit with a failure. It may have begun as a slip in the target's own code, or on purpose.
    gave_up: bool = False
    by_accident: bool = False
    is_a_refusal: bool = False
    raised_by_provider: bool = False
    hidden_cause: str | None = None
    interrupted: bool = False
    swallowed_at: Place | None = None
    handlers_removed_at: Place | None = None
    proxy_left_global_at: Place | None = None

    # What the fakes were asked for and do not model.
    limit: str | None = None
    limit_at: Place | None = None
    # The inferred stubs, what they were asked, the modules left missing, and one that stopped the target all the same.
    stood_in: list[str] = field(default_factory=list)
    guesses: list[str] = field(default_factory=list)
    optional: list[str] = field(default_factory=list)
    missing: str | None = None
    # A module that lacks a name since one of its own imports failed, as the front of unbuilt kernels does.
    hollow: str | None = None

    wrong_call: str | None = None
    # A wrong call only if the target never gets an operator: a module of its own may refuse this host on purpose.
    obstacle: str | None = None
    died: str | None = None
    output: str = ""
    timed_out: bool = False

    @property
    def began_at(self) -> Place | None:
        return self.cause_at or self.raised_at

    @property
    def root_cause(self) -> str:
        """What was raised in the first place, and where."""
        place = self.began_at
        return f"{self.cause or self.raised}" + (f" (at {shown_path(place.file)}:{place.line})" if place else "")

    def winner(self, operator: str) -> str | None:
        return self.returned.get(operator) or self.held.get(operator)
