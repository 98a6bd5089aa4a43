"""Wrong calls that must be refused. Those that trap or hang a device run on fakes only."""

from __future__ import annotations

from typing import Any

import numpy as np

from opmatrix.checks.ep import low_latency, normal
from opmatrix.checks.ep.cases import LowLatency, Normal
from opmatrix.checks.ep.inputs import BF16
from opmatrix.checks.ep.library import Rank


def refuses_bad_sizes(rank: Rank, case: None) -> None:
    trial, buffer_class = rank.trial, rank.buffer_class
    with trial.refuses("an odd number of SMs", AssertionError):
        buffer_class.set_num_sms(21)
    with trial.refuses("a config for 3 ranks", AssertionError, match="Unsupported number of EP ranks"):
        buffer_class.get_dispatch_config(3)


def refuses_too_many_tokens(rank: Rank, case: LowLatency) -> None:
    buffer = low_latency.buffer_for(rank, case)
    arguments = _idle_tokens(rank, case, case.max_tokens + 1, case.max_tokens)
    with rank.trial.refuses("more tokens than num_max_dispatch_tokens_per_rank", RuntimeError):
        buffer.low_latency_dispatch(*arguments)


def hidden_8192(rank: Rank, case: Normal) -> None:
    """The fork's copy through TMA cannot hold such a row. The built-in has no such copy, and must get it right."""
    if rank.is_built_in:
        normal.round_trips(rank, case)
        return
    buffer, tensor = rank.normal_buffer(), rank.trial.bridge.tensor
    per_rank, _, per_expert, in_rank, _ = buffer.get_dispatch_layout(tensor(np.zeros((1, 1), np.int64)), rank.count)
    layout = {"num_tokens_per_rank": per_rank, "num_tokens_per_expert": per_expert, "is_token_in_rank": in_rank}
    with rank.trial.refuses(f"a bfloat16 row of {case.hidden}", RuntimeError, match="would trap"):
        buffer.dispatch(tensor(np.zeros((1, case.hidden), BF16)), **layout)


def unequal_capacities(rank: Rank, case: LowLatency) -> None:
    buffer = low_latency.buffer_for(rank, case)
    arguments = _idle_tokens(rank, case, 1, 4 * (1 + rank.index % 2))
    with rank.trial.refuses("a num_max_dispatch_tokens_per_rank that differs by rank", RuntimeError, match="hang"):
        buffer.low_latency_dispatch(*arguments)


def _idle_tokens(rank: Rank, case: LowLatency, tokens: int, max_tokens: int) -> list[Any]:
    x, topk_idx = map(rank.trial.bridge.tensor, (np.zeros((tokens, case.hidden), BF16), np.full((tokens, 1), -1)))
    return low_latency.dispatch_arguments(rank, x, topk_idx, max_tokens, rank.count * case.local_experts)
