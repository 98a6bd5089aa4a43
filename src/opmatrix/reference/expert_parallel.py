"""What DeepEP's layout, dispatch and combine must give on each rank, from the inputs of all ranks.

Arguments that differ by rank are sequences with one NumPy array for each rank.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import ArrayLike

from opmatrix.errors import UsageError
from opmatrix.reference.expert_parallel_bounds import Array, Bounded, sum_bound

__all__ = ["RANKS_PER_NODE", "Layout", "Routing"]

RANKS_PER_NODE = 8


class Layout(NamedTuple):
    """The results of get_dispatch_layout, in its order. `tokens_per_node` is None on one node."""

    tokens_per_rank: Array
    tokens_per_node: Array | None
    tokens_per_expert: Array
    token_in_rank: Array


class Routing:
    """Every rank's `topk_idx`. Expert e lives on rank e // local_experts, and -1 selects nothing."""

    def __init__(self, topk_idx: Sequence[ArrayLike], experts: int) -> None:
        self.topk_idx = [np.asarray(indices) for indices in topk_idx]
        self.ranks = len(self.topk_idx)
        self.experts = experts
        if not self.ranks or experts <= 0 or experts % self.ranks:
            raise UsageError(f"{experts} experts do not divide among {self.ranks} ranks. Pass a positive multiple.")
        self.local_experts = experts // self.ranks
        for rank, indices in enumerate(self.topk_idx):
            if indices.ndim != 2 or indices.dtype.kind != "i" or indices.shape[1:] != self.topk_idx[0].shape[1:]:
                raise UsageError(
                    f"topk_idx of rank {rank} is {indices.dtype} {indices.shape}. "
                    "Pass one integer matrix [tokens, top_k] for each rank, all with the same top_k."
                )
            if ((indices < -1) | (indices >= experts)).any():
                raise UsageError(f"topk_idx of rank {rank} names no expert. Pass values from -1 to {experts - 1}.")
        self._slots = np.array([np.bincount(each[each >= 0], minlength=experts) for each in self.topk_idx])
        self._masks: dict[tuple[int, int], Array] = {}

    def layout(self, rank: int) -> Layout:
        in_rank = np.stack([self._sent(self._checked(rank), to) for to in range(self.ranks)], axis=1)
        nodes = [in_rank[:, first : first + RANKS_PER_NODE] for first in range(0, self.ranks, RANKS_PER_NODE)]
        return Layout(
            in_rank.sum(axis=0, dtype=np.int32),
            np.array([node.any(axis=1).sum() for node in nodes], np.int32) if len(nodes) > 1 else None,
            self._slots[rank].astype(np.int32),
            in_rank,
        )

    def dispatch(self, rank: int, rows: Sequence[Array]) -> Array:
        """The rows that `rank` receives, bit for bit: by source rank, then by token. Good for scales too."""
        self._check_rows("rows", rows, [len(indices) for indices in self.topk_idx])
        return np.concatenate([rows[source][self._sent(source, self._checked(rank))] for source in range(self.ranks)])

    def received_topk(self, rank: int, topk_weights: Sequence[Array]) -> tuple[Array, Array]:
        """recv_topk_idx and recv_topk_weights: slots of other ranks' experts hold -1 and 0."""
        owners, local = np.divmod(self.dispatch(rank, self.topk_idx).astype(np.int64), self.local_experts)
        weights = self.dispatch(rank, topk_weights)
        local[owners != rank] = -1
        weights[owners != rank] = 0
        return local, weights

    def received_counts(self, rank: int, alignment: int = 1) -> list[int]:
        """How many slots, on all ranks, chose each expert of `rank`, rounded up to `alignment`."""
        if alignment < 1:
            raise UsageError(f"alignment is {alignment}. Pass 1 or more.")
        counts = self._slots[:, self.experts_of(rank)].sum(axis=0).tolist()
        return [count + -count % alignment for count in counts]

    def combine(self, rank: int, returned: Sequence[Array], biases: Sequence[Array] = ()) -> Bounded:
        """The sum, without weights, of the rows that each rank passes to combine, in the order that it got them."""
        sent = [[self._sent(source, to) for source in range(self.ranks)] for to in range(self.ranks)]
        self._check_rows("returned", returned, [sum(int(mask.sum()) for mask in masks) for masks in sent])
        total = np.zeros((len(self.topk_idx[self._checked(rank)]), returned[0].shape[1]))
        magnitude = np.zeros_like(total)
        for bias in biases:
            if bias.shape != total.shape:
                raise UsageError(f"A bias has shape {bias.shape}. Pass one of shape {total.shape}.")
            total += bias.astype(np.float64)
            magnitude += np.abs(bias.astype(np.float64))
        for masks, rows in zip(sent, returned, strict=True):
            start = sum(int(mask.sum()) for mask in masks[:rank])
            mine = rows[start : start + masks[rank].sum()].astype(np.float64)
            total[masks[rank]] += mine
            magnitude[masks[rank]] += np.abs(mine)
        terms = self.ranks + len(biases)
        return Bounded(total, sum_bound(total, magnitude, terms, returned[0].dtype, self.ranks > RANKS_PER_NODE))

    def low_latency_dispatch(self, rank: int, rows: Sequence[Array]) -> list[Array]:
        """For each expert of `rank`, one row for every slot that chose it. A kernel may give them in any order."""
        self._check_rows("rows", rows, [len(indices) for indices in self.topk_idx])
        return [
            np.concatenate([rows[source][self._choosers(source, expert)] for source in range(self.ranks)])
            if self._slots[:, expert].any()
            else rows[0][:0]
            for expert in self.experts_of(rank)
        ]

    def low_latency_combine(self, rank: int, outputs: Sequence[Array], topk_weights: Array) -> Bounded:
        """The weighted sum for `rank`, whose own `topk_weights` these are.

        `outputs` has the rows of every expert on all ranks, in the order that `low_latency_dispatch` gives.
        """
        indices = self.topk_idx[self._checked(rank)]
        if topk_weights.shape != indices.shape:
            raise UsageError(f"topk_weights has shape {topk_weights.shape}. Pass rank {rank}'s, of {indices.shape}.")
        self._check_rows("outputs", outputs, [n for to in range(self.ranks) for n in self.received_counts(to)])
        total = np.zeros((len(indices), outputs[0].shape[1]))
        magnitude = np.zeros_like(total)
        for expert in np.flatnonzero(self._slots[rank]).tolist():
            rows = outputs[expert][self._slots[:rank, expert].sum() :]
            for row, (token, slot) in zip(rows, np.argwhere(indices == expert), strict=False):
                term = row.astype(np.float64) * float(topk_weights[token, slot])
                total[token] += term
                magnitude[token] += np.abs(term)
        return Bounded(total, sum_bound(total, magnitude, indices.shape[1], outputs[0].dtype))

    def experts_of(self, rank: int) -> range:
        return range(self._checked(rank) * self.local_experts, (rank + 1) * self.local_experts)

    def _sent(self, source: int, to: int) -> Array:
        if (source, to) not in self._masks:
            self._masks[source, to] = (self.topk_idx[source] // self.local_experts == to).any(axis=1)
        return self._masks[source, to]

    def _choosers(self, source: int, expert: int) -> Array:
        return np.argwhere(self.topk_idx[source] == expert)[:, 0]

    def _checked(self, rank: int) -> int:
        if not 0 <= rank < self.ranks:
            raise UsageError(f"There is no rank {rank}. Pass one from 0 to {self.ranks - 1}.")
        return rank

    def _check_rows(self, name: str, arrays: Sequence[Any], lengths: list[int]) -> None:
        if not all(isinstance(array, np.ndarray) and array.ndim == 2 for array in arrays):
            raise UsageError(f"{name} must be a list of NumPy matrices. Convert tensors, and keep their bits.")
        if [len(array) for array in arrays] != lengths:
            raise UsageError(f"{name} has {[len(array) for array in arrays]} rows. This routing needs {lengths}.")
