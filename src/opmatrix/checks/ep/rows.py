"""How the rows of deep_ep's contracts, which have some twenty parameters, are chosen and ordered."""

from __future__ import annotations

import functools
from collections.abc import Sequence

import numpy as np

from opmatrix.checks.contracts import Class, Contract, Row

_LONGEST = 5


class WideContract(Contract):
    """The covering library is slow with so many parameters, and gives most rows the same class of each short list.

    So it pairs only the longest lists. The other classes are dealt out, and it then adds whatever is still missing.
    """

    def rows(self, rng: np.random.Generator, done: Sequence[Row] = ()) -> list[Row]:
        dealt = [] if done else self._dealt(rng)
        rows = [*dealt, *super().rows(rng, done or dealt)]
        # Another number of experts needs another low-latency buffer, and on a GPU that starts NVSHMEM again.
        order = self.classes.get("experts")
        return sorted(rows, key=lambda row: order.index(row["experts"])) if order else rows

    def completed(self, chosen: Row) -> Row | None:
        """Most parameters are in no rule, so the same question comes thousands of times."""
        ruled = tuple((name, chosen[name]) for name in self._ruled if name in chosen)
        if ruled not in self._answers:
            self._answers[ruled] = super().completed(dict(ruled))
        row = self._answers[ruled]
        return row and {**row, **chosen}

    @functools.cached_property
    def _ruled(self) -> list[str]:
        return [name for name in self.classes if any(name in rule.parameters for rule in self.rules)]

    @functools.cached_property
    def _answers(self) -> dict[tuple[tuple[str, Class], ...], Row | None]:
        return {}

    def _dealt(self, rng: np.random.Generator) -> list[Row]:
        usable = {name: [each for each in all if self.completed({name: each})] for name, all in self.classes.items()}
        names = sorted(usable, key=lambda name: -len(usable[name]))
        longest = {name: [usable[name][i] for i in rng.permutation(len(usable[name]))] for name in names[:_LONGEST]}
        rows = [dict(row) for row in self._more(longest, [])]
        for name in names[_LONGEST:]:
            self._deal(name, rows, rng)
        covered = {pair for row in rows for pair in self.pairs_of(row)}
        more: list[dict[str, Class]] = []
        for pair in (dict(pair) for pair in self.pairs() if pair not in covered and self.completed(dict(pair))):
            roomy = (row for row in more if {**pair, **row} == {**row, **pair} and self.completed({**row, **pair}))
            if row := next(roomy, None):
                row.update(pair)
            else:
                more.append(pair)
        for name in names:
            self._deal(name, [row for row in more if name not in row], rng)
        return [*rows, *more]

    def _deal(self, name: str, rows: list[dict[str, Class]], rng: np.random.Generator) -> None:
        """Give each row the class that makes most new pairs. Among equals, the simplest has the best chance."""
        met: dict[Class, set[tuple[str, Class]]] = {each: set() for each in self.classes[name]}
        for row in (rows[index] for index in rng.permutation(len(rows))):
            scores = {
                each: len(row.items() - pairs) + rng.random() ** (0.5 if each == self.simplest[name] else 1)
                for each, pairs in met.items()
            }
            best = sorted(scores, key=lambda each: -scores[each])
            chosen = next(each for each in best if self.completed({**row, name: each}))
            met[chosen].update(row.items())
            row[name] = chosen
