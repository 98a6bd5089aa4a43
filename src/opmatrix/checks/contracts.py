"""What a function accepts, as classes of values and rules between them, and few calls that hold every legal pair."""

from __future__ import annotations

import functools
import inspect
import itertools
import operator
from collections import Counter
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import TYPE_CHECKING, Any, Literal

import numpy as np

from opmatrix.checks.failures import NotRun

if TYPE_CHECKING:
    from hypothesis.strategies import SearchStrategy

__all__ = ["Contract", "Rule"]

Class = str | int | bool
Row = Mapping[str, Any]
Pair = tuple[tuple[str, Class], tuple[str, Class]]


@dataclass(frozen=True)
class Rule:
    """`allows` takes the classes of the parameters that it names, as in `lambda m, add: m > 32 or not add`.

    What it forbids is "illegal" upstream, or it is legal and reported as not covered: a named upstream "defect"
    that has a check of its own, a "cost" that the quick profile cannot bear, a "size" that no profile can, or
    "declined" by this subject.
    """

    why: str
    allows: Callable[..., object]
    kind: Literal["illegal", "defect", "cost", "size", "declined"] = "illegal"
    # By default, the names of the arguments of `allows`.
    parameters: tuple[str, ...] = ()

    def __post_init__(self) -> None:
        object.__setattr__(self, "parameters", self.parameters or tuple(inspect.signature(self.allows).parameters))

    @functools.cached_property
    def holds(self) -> Callable[[Row], bool]:
        """Planning asks this some hundred thousand times."""
        classes_of, is_alone = operator.itemgetter(*self.parameters), len(self.parameters) == 1
        verdict = functools.cache(lambda classes: bool(self.allows(classes) if is_alone else self.allows(*classes)))
        return lambda row: verdict(classes_of(row))


@dataclass(frozen=True)
class Contract:
    """`classes` lists each parameter's classes, the simplest first. A row has one class for each parameter.

    `build(row, rng)` makes a case of a row, and may draw the values within each class.
    `compiled` names the parameters that choose a kernel: rows share as few sets of those as will do.
    `costly` lists, for some parameters, the classes that take long: rows have them no more often than they must.
    `rare` lists classes whose rows are slow or tell little: all other pairs are covered without them.
    `outside` says what else upstream accepts, and why no case tries it.
    """

    function: str
    classes: Mapping[str, Sequence[Class]]
    build: Callable[[Row, np.random.Generator], Any]
    rules: Sequence[Rule] = ()
    compiled: Sequence[str] = ()
    outside: Mapping[str, str] = field(default_factory=dict)
    costly: Mapping[str, Collection[Class]] = field(default_factory=dict)
    rare: Mapping[str, Collection[Class]] = field(default_factory=dict)

    def __post_init__(self) -> None:
        named = {*self.compiled, *self.costly, *self.rare, *(name for rule in self.rules for name in rule.parameters)}
        if unknown := sorted(named - set(self.classes)):
            raise ValueError(f"the contract of {self.function} has no parameter {', '.join(unknown)}")

    @functools.cached_property
    def simplest(self) -> Row:
        return {name: classes[0] for name, classes in self.classes.items()}

    def with_rules(self, rules: Iterable[Rule]) -> Contract:
        return replace(self, rules=list(rules))

    def without_rare(self) -> Contract:
        rules = [
            Rule("rare", lambda each, own=own: each not in own, "cost", (name,)) for name, own in self.rare.items()
        ]
        return replace(self, rules=[*rules, *self.rules], rare={})

    def without_declined(self, attempt: Callable[[Any], object]) -> Contract:
        """With a rule against each class for which `attempt(case)`, which must be cheap, raises NotRun."""
        contract, rng = self, np.random.default_rng(0)
        attempt(self.build(self.completed({}) or {}, rng))
        for name, each in ((name, each) for name, classes in self.classes.items() for each in classes):
            try:
                if row := contract.completed({name: each}):
                    attempt(self.build(row, rng))
            except NotRun as reason:
                contract = contract.declining({name: each}, str(reason))
        return contract

    def declining(self, classes: Row, why: str) -> Contract:
        rule = Rule(why, lambda *given: given != tuple(classes.values()), "declined", tuple(classes))
        return self.with_rules([*self.rules, rule])

    def completed(self, chosen: Row) -> Row | None:
        """A simple row that has these classes and obeys every rule. None if there is none."""
        row = {**self.simplest, **chosen}
        broken = [
            [name for name in rule.parameters if name not in chosen] for rule in self.rules if not rule.holds(row)
        ]
        if not broken:
            return row
        if not (free := min(broken, key=len)):
            return None
        return next(filter(None, (self.completed({**chosen, free[0]: each}) for each in self.classes[free[0]])), None)

    def pairs_of(self, row: Row) -> Iterator[Pair]:
        return itertools.combinations([(name, row[name]) for name in self.classes], 2)

    def pairs(self) -> Iterator[Pair]:
        """All, legal or not."""
        for one, other in itertools.combinations(self.classes, 2):
            for first, second in itertools.product(self.classes[one], self.classes[other]):
                yield (one, first), (other, second)

    def rows(self, rng: np.random.Generator, done: Sequence[Row] = ()) -> list[Row]:
        """Rows that, with those `done`, hold every pair that the rules allow. Another `rng` gives other triples."""
        if self.rare:
            rows = [*done, *self.without_rare().rows(rng, done)]
            rows += self._for_the_rest(rows, [rows[i] for i in rng.permutation(len(rows))])
            return rows[len(done) :]
        # Each row is filled in this order, which gives the fewest rows.
        names = sorted(self.classes, key=lambda name: (name not in self.compiled, -len(self.classes[name])))
        shuffled = {name: [self.classes[name][i] for i in rng.permutation(len(self.classes[name]))] for name in names}
        rows = list(done)
        if len(self.compiled) > 1:
            kernels = list(self._more({name: shuffled[name] for name in names if name in self.compiled}, []))
            starts = {tuple(kernel.values())[:size] for kernel in kernels for size in range(len(kernel) + 1)}
            rows += self._more(shuffled, rows, lambda row: tuple(row.values())[: len(self.compiled)] in starts)
        else:
            rows += self._more(shuffled, rows)
        rows += self._for_the_rest(rows)
        return self._cheapened(rows, len(done))

    def strategy(self) -> SearchStrategy[Any]:
        """Any case of the contract, for Hypothesis. It shrinks toward the first classes."""
        from hypothesis import strategies as st

        @st.composite
        def case(draw: st.DrawFn) -> Any:
            row: dict[str, Class] = {}
            for name, classes in self.classes.items():
                row[name] = draw(st.sampled_from([each for each in classes if self.completed({**row, name: each})]))
            return self.build(row, np.random.default_rng(draw(st.integers(0, 255))))

        return case()

    def _more(
        self,
        classes: Mapping[str, Sequence[Class]],
        done: Sequence[Row],
        is_wanted: Callable[[Row], bool] = lambda row: True,
    ) -> Iterator[Row]:
        from allpairspy import AllPairs

        is_listing = True

        def fits(start: Sequence[Class]) -> bool:
            row = dict(zip(classes, start, strict=False))
            return is_listing or (is_wanted(row) and bool(self.completed(row)))

        # The library refuses earlier rows that the filter refuses.
        found = AllPairs(list(classes.values()), fits, list({tuple(row[name] for name in classes) for row in done}))
        is_listing = False
        return (dict(zip(classes, row, strict=True)) for row in found)

    def _for_the_rest(self, rows: Sequence[Row], models: Sequence[Row] = ()) -> Iterator[Row]:
        """The library stops at its first row that adds nothing, which may be early where rules leave little room.

        What the missing pairs leave open is taken from one of the `models`, whose kernel is compiled already.
        """
        covered = {pair for row in rows for pair in self.pairs_of(row)}
        missing = [dict(pair) for pair in self.pairs() if pair not in covered and self.completed(dict(pair))]
        while missing:
            chosen: Row = {}
            kernels = [{name: model[name] for name in self.compiled} for model in models]
            for part in [*missing, *kernels]:
                if part.items() <= (both := {**part, **chosen}).items() and both != chosen and self.completed(both):
                    chosen = both
            yield (row := self.completed(chosen) or {})
            missing = [pair for pair in missing if not pair.items() <= row.items()]

    def _cheapened(self, rows: list[Row], done: int) -> list[Row]:
        """A costly class stays only where some pair needs it."""
        holders = Counter(pair for row in rows for pair in self.pairs_of(row))
        for index, name in itertools.product(range(done, len(rows)), self.costly):
            row, cheaper = rows[index], {**rows[index], name: self.simplest[name]}
            lost = set(self.pairs_of(row)) - set(self.pairs_of(cheaper)) if row[name] in self.costly[name] else ()
            if lost and all(holders[pair] > 1 for pair in lost) and self.completed(cheaper):
                holders.subtract(self.pairs_of(row))
                holders.update(self.pairs_of(cheaper))
                rows[index] = cheaper
        return rows[done:]
