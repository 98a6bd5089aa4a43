"""What a case of traffic says: who has which tokens, where they go, and with which options."""

from __future__ import annotations

import math
from dataclasses import dataclass, fields
from typing import ClassVar

# Small enough for a buffer's size hint and a rank's references to fit in a few GiB.
MAX_ELEMENTS = 2**25
PATTERNS = ("random", "holes", "nowhere", "one-expert", "crowded", "stay-home", "repeated")
# The fork has kernels for these, and so have some versions of the built-in.
LOW_LATENCY_HIDDEN = (2048, 4096, 5120, 6144, 7168)

Choices = tuple[tuple[tuple[int, ...], ...], ...]


@dataclass(frozen=True)
class Traffic:
    """`tokens` and `choices` have an entry for each rank, and start again if there are more ranks.

    `choices` spells out each token's experts, and replaces `tokens` and `pattern`. An expert beyond the last
    counts on from the first.
    """

    tokens: tuple[int, ...] = (19,)
    pattern: str = "random"
    choices: Choices = ()
    local_experts: int = 4
    top_k: int = 4
    hidden: int = 256
    # Dispatches and combines on one buffer, one after another, with different tokens and routes.
    rounds: int = 1
    asynchronous: bool = False

    def __post_init__(self) -> None:
        for field in fields(self):
            if type(getattr(self, field.name)) is not type(field.default):
                raise ValueError(f"{field.name} must be like {field.default!r}")
        self._check_one_of("pattern", PATTERNS)
        self._check_range("local_experts", 1, 128)
        self._check_range("top_k", 1, 32)
        self._check_range("rounds", 1, 1000)
        if not self.tokens or any(type(count) is not int or count < 0 for count in self.tokens):
            raise ValueError("tokens must hold a count, 0 or more, for each rank")
        for token in (token for rank in self.choices for token in rank):
            if len(token) != self.top_k or any(type(expert) is not int or not -1 <= expert < 2**31 for expert in token):
                raise ValueError(f"each token in choices must hold top_k = {self.top_k} experts, or -1 for none")
        if self.most_tokens * self.hidden > MAX_ELEMENTS:
            raise ValueError(f"tokens times hidden must be at most {MAX_ELEMENTS:,}")

    @property
    def most_tokens(self) -> int:
        return max(map(len, self.choices)) if self.choices else max(self.tokens)

    def _check_range(self, name: str, lowest: int, highest: int) -> None:
        if not lowest <= getattr(self, name) <= highest:
            raise ValueError(f"{name} must be from {lowest} to {highest}")

    def _check_one_of(self, name: str, valid: tuple[object, ...]) -> None:
        if getattr(self, name) not in valid:
            raise ValueError(f"{name} must be one of {', '.join(map(repr, valid))}")


@dataclass(frozen=True)
class Normal(Traffic):
    fp8: bool = False
    alignment: int = 1
    with_topk: bool = True
    biases: int = 0
    worst_tokens: bool = False
    # Make every round's dispatch before the first combine, so that several handles are alive.
    overlap: bool = False
    # allocate_on_comm_stream, which PaddleFleet passes when it overlaps a transfer with computation.
    comm_stream: bool = False

    hidden_limit: ClassVar[int] = 8192

    def __post_init__(self) -> None:
        super().__post_init__()
        self._check_range("alignment", 1, 4096)
        self._check_range("biases", 0, 2)
        if self.hidden % 256 or not 0 < self.hidden < self.hidden_limit:
            raise ValueError("hidden must be a multiple of 256, and under 8192, where a real kernel traps")
        if self.worst_tokens and not self.with_topk:
            raise ValueError("worst_tokens needs with_topk")
        if self.comm_stream and not self.asynchronous:
            raise ValueError("comm_stream needs asynchronous")


class Oversized(Normal):
    """For the one case that is meant to trap."""

    hidden_limit = 8193


@dataclass(frozen=True)
class LowLatency(Traffic):
    hidden: int = 2048
    tokens: tuple[int, ...] = (7,)
    # Slots for each rank beyond the most tokens that any has, before rounding up to a multiple of 4.
    spare: int = 0
    payload: str = "bf16"
    hook: bool = False
    output: str = "new"
    running_counts: bool = False

    def __post_init__(self) -> None:
        super().__post_init__()
        self._check_one_of("hidden", LOW_LATENCY_HIDDEN)
        self._check_one_of("payload", ("bf16", "fp8", "rounded-fp8", "ue8m0", "per-token-fp8"))
        self._check_one_of("output", ("new", "out", "zero-copy"))
        self._check_range("top_k", 1, 8)
        self._check_range("spare", 0, 508)
        if self.max_tokens > 508:
            raise ValueError("a rank has room for at most 508 tokens, as NVSHMEM's default queues allow")
        if self.local_experts * self.max_tokens * self.hidden > MAX_ELEMENTS:
            raise ValueError(f"local_experts times tokens times hidden must be at most {MAX_ELEMENTS:,}")
        if self.hook and self.asynchronous:
            raise ValueError("hook and asynchronous exclude each other")
        if self.pattern == "repeated":
            raise ValueError("a repeated expert can overflow a real kernel's slots")

    @property
    def max_tokens(self) -> int:
        return 4 * max(1, math.ceil((self.most_tokens + self.spare) / 4))
