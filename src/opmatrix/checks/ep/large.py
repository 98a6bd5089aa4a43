"""Normal mode with tensors past 2^31 elements. Only sampled tokens have values, and only their rows are read back."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

import numpy as np

from opmatrix.checks.bridge import Array, Tensor
from opmatrix.checks.ep import inputs, normal
from opmatrix.checks.ep.cases import Normal
from opmatrix.checks.ep.inputs import BF16, FP8
from opmatrix.checks.ep.library import Rank
from opmatrix.reference.expert_parallel import Routing

_RANDOM_SAMPLES = 24


@dataclass(frozen=True, repr=False)
class Large(Normal):
    """Rank 0 has all tokens. The sampled ones go to every rank, and the others stay at home or go nowhere."""

    others_stay: bool = True


def dispatch(rank: Rank, case: Large) -> None:
    size = case.tokens[0] * case.hidden
    rank.need_memory(host=(5.2 if rank.trial.subject.device == "cpu" else 2) * size, device=2 * size)
    traffic = _Traffic(rank, case)
    rows = inputs.random_bits((len(traffic.sampled), case.hidden), FP8, rank.trial.rng)
    x = traffic.spread(rows, traffic.sampled, traffic.tokens)
    received = rank.call(traffic.buffer, "dispatch", x, results=6, **traffic.layout)[0]
    with rank.judging():
        actual = traffic.read("recv_x", received, traffic.places, traffic.arrivals)
        rank.trial.exact("sampled rows of recv_x", actual, rows, bits=True, axes=normal.AXES)


def combine(rank: Rank, case: Large) -> None:
    """The rows are wide in the combine alone: a handle does not know their width."""
    size = case.tokens[0] * case.hidden
    on_a_cpu = 20 if case.others_stay else 4.4
    rank.need_memory(host=(on_a_cpu if rank.trial.subject.device == "cpu" else 4) * size, device=4 * size)
    traffic = _Traffic(rank, case)
    narrow = rank.tensor("x", np.zeros((traffic.tokens, 16), BF16))
    handle = rank.call(traffic.buffer, "dispatch", narrow, results=6, **traffic.layout)[4]
    few = Routing([traffic.routing.topk_idx[0][traffic.sampled], *traffic.routing.topk_idx[1:]], rank.count)
    rows = inputs.along(few, case, case.hidden, rank.trial.rng).x[0]
    returned = [inputs.run_expert(other, rows).astype(BF16) for other in range(rank.count)]
    x = traffic.spread(returned[rank.index], traffic.places, traffic.arrivals)
    combined = rank.call(traffic.buffer, "combine", x, handle, results=3)[0]
    if rank.index == 0:
        with rank.judging():
            actual = traffic.read("combined_x", combined, traffic.sampled, traffic.tokens)
            expected = few.combine(0, returned)
            rank.trial.within("sampled rows of combined_x", actual, *expected, dtype=BF16, axes=("token", "channel"))


def sample(tokens: int, hidden: int, rng: np.random.Generator) -> Array:
    """The ends, some at random, and those around each element whose number is a power of two."""
    around = 2 ** np.arange(24, 34)[:, None] // hidden + [-1, 0, 1]
    chosen = np.concatenate([[0, 1, tokens - 1], around.ravel(), rng.integers(tokens, size=_RANDOM_SAMPLES)])
    return np.unique(chosen[chosen < tokens])


class _Traffic:
    def __init__(self, rank: Rank, case: Large) -> None:
        self.rank, self.hidden, self.buffer = rank, case.hidden, rank.normal_buffer()
        self.sampled = sample(case.tokens[0], case.hidden, rank.trial.rng)
        indices = np.full((case.tokens[0], rank.count), -1, np.int64)
        indices[:, 0] = 0 if case.others_stay else -1
        indices[self.sampled] = np.arange(rank.count)
        self.routing = Routing([indices, *[indices[:0]] * (rank.count - 1)], rank.count)
        self.tokens = len(self.routing.topk_idx[rank.index])
        arrived = np.flatnonzero(indices[:, rank.index] >= 0)
        # Where the sampled tokens are among those that arrive here.
        self.arrivals, self.places = len(arrived), np.searchsorted(arrived, self.sampled)
        topk_idx = rank.tensor("topk_idx", self.routing.topk_idx[rank.index])
        self.layout: dict[str, Any] = normal.laid_out(rank, self.buffer, self.routing, topk_idx)[0]

    def spread(self, rows: Array, places: Array, length: int) -> Tensor:
        # Zeros take no memory until they are written.
        whole = np.zeros((length, self.hidden * rows.itemsize), np.uint8).view(rows.dtype)
        if length:
            whole[places] = rows
        return self.rank.tensor("x", whole, is_input=False)

    def read(self, name: str, tensor: Tensor, places: Array, length: int) -> Array:
        trial, shape = self.rank.trial, list(getattr(tensor, "shape", ()))
        trial.require(shape == [length, self.hidden], f"{name}: shape is {shape}, expected {[length, self.hidden]}")
        return np.concatenate([trial.bridge.array(tensor[row : row + 1], name) for row in places.tolist()])
