"""What a case of traffic says: who has which tokens, where they go, and with which options."""

from __future__ import annotations

from dataclasses import dataclass, fields
from typing import ClassVar

from opmatrix.checks.model import fields_to_show

# Of one tensor. A case that needs more memory than the host has is not run.
MAX_ELEMENTS = 2**32
PATTERNS = ("random", "holes", "nowhere", "one-expert", "crowded", "stay-home", "away", "runs", "repeated")
# Which of each rank's experts may be chosen.
BUSY_EXPERTS = {"all": slice(None), "first": slice(1), "last": slice(-1, None), "alternate": slice(None, None, 2)}
# The fork has kernels for all of these, and the built-in for some.
LOW_LATENCY_HIDDEN = (2048, 1536, 2560, 3072, 4096, 5120, 6144, 7168, 8192)
# Normal mode. All but the first four come with scales.
PAYLOADS = (
    "bf16",
    "float16",
    "float32",
    "fp8-alone",
    "fp8",
    "fp8-per-token",
    "fp8-flat-scales",
    "fp8-column-major",
    "fp8-padded-columns",
    "fp8-sliced",
    "fp8-packed",
    "fp8-packed-columns",
)
# The fork's dispatch copies a row in two halves of whole 16 bytes, through a small piece of shared memory.
ROW_STEP, WIDEST_ROW = 32, 16352

Choices = tuple[tuple[tuple[int, ...], ...], ...]


@dataclass(frozen=True)
class Traffic:
    """`tokens` and `choices` have an entry for each rank, and start again if there are more ranks.

    `choices` spells out each token's experts, and replaces `tokens`, `pattern` and who is idle. An expert or a
    rank beyond the last counts on from the first.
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
    # Ranks whose tokens choose nothing, and ranks that no token chooses. Like the loads, they move on each round.
    silent: tuple[int, ...] = ()
    unchosen: tuple[int, ...] = ()
    busy_experts: str = "all"
    values: str = "usual"
    weights: str = "signed"
    # Whether each tensor starts inside its storage, as a slice does.
    offset: bool = False
    # Dispatch several rounds before the first combine: all of them, or in low-latency mode two.
    overlap: bool = False
    # Round trips after the last round, which go through the rounds' inputs again and must give the same bits.
    repeats: int = 0

    most_local_experts: ClassVar[int] = 128

    def __post_init__(self) -> None:
        for field in fields(self):
            if type(getattr(self, field.name)) is not type(field.default):
                raise ValueError(f"{field.name} must be like {field.default!r}")
        self._check_one_of("pattern", PATTERNS)
        self._check_one_of("busy_experts", tuple(BUSY_EXPERTS))
        self._check_one_of("values", ("usual", "wide"))
        self._check_one_of("weights", ("signed", "zeros", "wide", "ones"))
        self._check_range("local_experts", 1, self.most_local_experts)
        self._check_range("top_k", 1, 32)
        self._check_range("rounds", 1, 1000)
        self._check_range("repeats", 0, 100_000)
        if any(type(rank) is not int for rank in (*self.silent, *self.unchosen)):
            raise ValueError("silent and unchosen must hold the numbers of ranks")
        if not self.tokens or any(type(count) is not int or count < 0 for count in self.tokens):
            raise ValueError("tokens must hold a count, 0 or more, for each rank")
        for token in (token for rank in self.choices for token in rank):
            if len(token) != self.top_k or any(type(expert) is not int or not -1 <= expert < 2**31 for expert in token):
                raise ValueError(f"each token in choices must hold top_k = {self.top_k} experts, or -1 for none")
        if self.most_tokens * self.hidden > MAX_ELEMENTS:
            raise ValueError(f"tokens times hidden must be at most {MAX_ELEMENTS:,}")

    def __repr__(self) -> str:
        shown = fields_to_show(self, "tokens", "local_experts", "top_k", "hidden")
        return f"{type(self).__name__}({', '.join(f'{name}={value!r}' for name, value in shown.items())})"

    @property
    def is_empty(self) -> bool:
        return not any(self.choices or self.tokens)

    @property
    def most_tokens(self) -> int:
        return max(map(len, self.choices)) if self.choices else max(self.tokens)

    def all_tokens(self, ranks: int) -> int:
        loads = tuple(map(len, self.choices)) or self.tokens
        return sum(loads[rank % len(loads)] for rank in range(ranks))

    def _check_range(self, name: str, lowest: int, highest: int) -> None:
        if not lowest <= getattr(self, name) <= highest:
            raise ValueError(f"{name} must be from {lowest} to {highest}")

    def _check_one_of(self, name: str, valid: tuple[object, ...]) -> None:
        if getattr(self, name) not in valid:
            raise ValueError(f"{name} must be one of {', '.join(map(repr, valid))}")


@dataclass(frozen=True, repr=False)
class Normal(Traffic):
    # Short for payload="fp8".
    fp8: bool = False
    alignment: int = 1
    with_topk: bool = True
    biases: int = 0
    worst_tokens: bool = False
    # allocate_on_comm_stream, which PaddleFleet passes when it overlaps a transfer with computation.
    comm_stream: bool = False
    payload: str = "bf16"
    # Of the dispatch that reuses the handle. "other" is bf16 after FP8, and otherwise FP8.
    cached: str = "other"
    # Beyond what arrives: room for every token of every rank, or none.
    worst_is_exact: bool = False
    # Pass a single bias as (None, bias).
    bias_is_second: bool = False
    combine_dtype: str = "bfloat16"
    combine_weights: str = "as-dispatched"
    # As training does: after all rounds, a cached dispatch and a second combine on each handle, at this width.
    backward_hidden: int = 0
    previous_event: str = "if-asynchronous"
    skip_x_record_stream: bool = False
    set_num_sms: int = 0
    # For config=: the SMs, the tokens in a chunk, and the slots in a queue.
    config: tuple[int, ...] = ()
    # A new buffer, no larger than the size hints ask for this case.
    own_buffer: bool = False

    widest_row: ClassVar[int] = 16368

    def __post_init__(self) -> None:
        super().__post_init__()
        self._check_range("alignment", 1, 4096)
        self._check_range("biases", 0, 2)
        self._check_range("backward_hidden", 0, 16384)
        self._check_one_of("payload", ("bf16", "fp8") if self.fp8 else PAYLOADS)
        self._check_one_of("cached", ("other", *PAYLOADS))
        self._check_one_of("combine_dtype", ("bfloat16", "float32"))
        self._check_one_of("combine_weights", ("as-dispatched", "none", "dense"))
        self._check_one_of("previous_event", ("if-asynchronous", "always", "never"))
        if self.row_bytes % 16 or not 0 < self.row_bytes <= self.widest_row:
            raise ValueError("a row must be a multiple of 16 bytes, and under 16,384, where a real kernel traps")
        if self.backward_hidden % 8:
            raise ValueError("backward_hidden must be a multiple of 8")
        if self.worst_tokens and not self.with_topk:
            raise ValueError("worst_tokens needs with_topk")
        if self.comm_stream and not (self.asynchronous and self.previous_event != "never"):
            raise ValueError("comm_stream needs asynchronous and a previous event")
        if self.config and not ([*map(type, self.config)] == [int] * 3 and 0 < self.config[1] < self.config[2] <= 1024):
            raise ValueError("config must hold the SMs, a chunk and a longer queue of at most 1024")
        if any(sms % 2 or not 2 <= sms <= 132 for sms in (self.set_num_sms or 2, *self.config[:1])):
            raise ValueError("the number of SMs must be even, from 2 to 132")

    @property
    def first_payload(self) -> str:
        return "fp8" if self.fp8 else self.payload

    @property
    def cached_payload(self) -> str:
        other = "bf16" if self.first_payload.startswith("fp8") else "fp8"
        return other if self.cached == "other" else self.cached

    @property
    def row_bytes(self) -> int:
        return self.hidden * element_bytes(self.first_payload)


class Oversized(Normal):
    """For the one case that is meant to trap."""

    widest_row = 16384


@dataclass(frozen=True, repr=False)
class LowLatency(Traffic):
    hidden: int = 2048
    tokens: tuple[int, ...] = (7,)
    # Slots for each rank beyond the most tokens that any has, before rounding up to a multiple of 4.
    spare: int = 0
    payload: str = "bf16"
    hook: bool = False
    output: str = "new"
    running_counts: bool = False
    # num_max_dispatch_tokens_per_rank, in place of `spare` and the rounding.
    capacity: int = 0
    waiting_times: bool = False
    # Combine each handle again, with other outputs and weights.
    twice: bool = False

    most_local_experts: ClassVar[int] = 512

    def __post_init__(self) -> None:
        super().__post_init__()
        self._check_one_of("hidden", LOW_LATENCY_HIDDEN)
        self._check_one_of("payload", ("bf16", "fp8", "rounded-fp8", "ue8m0", "per-token-fp8"))
        self._check_one_of("output", ("new", "out", "zero-copy", "zero-copy-and-out"))
        self._check_range("top_k", 1, 16)
        self._check_range("spare", 0, 508)
        if not max(self.most_tokens, 1) <= self.max_tokens <= 511:
            raise ValueError(
                "a rank needs room for its tokens, and NVSHMEM's default queues allow 508, or a capacity of 511"
            )
        if self.hook and self.asynchronous:
            raise ValueError("hook and asynchronous exclude each other")
        if self.pattern == "repeated":
            raise ValueError("a repeated expert can overflow a real kernel's slots")

    @property
    def max_tokens(self) -> int:
        return self.capacity or round_up(max(1, self.most_tokens + self.spare), 4)


def element_bytes(payload: str) -> int:
    return 1 if payload.startswith("fp8") else 4 if payload == "float32" else 2


def nearest_width(hidden: int, payload: str) -> int:
    """The next width at which every flavour dispatches this payload, or else the largest."""
    size = element_bytes(payload)
    return min(round_up(hidden * size, ROW_STEP), WIDEST_ROW) // size


def round_up(value: int, step: int) -> int:
    return value + -value % step
