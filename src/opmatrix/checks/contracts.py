"""What a function accepts, as classes of values and rules between them, and few calls that hold every legal pair."""

from __future__ import annotations

import functools
import inspect
import itertools
import operator
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import TYPE_CHECKING, Any, Literal

import numpy as np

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

    def holds(self, row: Row) -> bool:
        return bool(self.allows(*map(row.__getitem__, self.parameters)))


@dataclass(frozen=True)
class Contract:
    """`classes` lists each parameter's classes, the simplest first. A row has one class for each parameter.

    `build(row, rng)` makes a case of a row, and may draw the values within each class.
    `compiled` names the parameters that choose a kernel: rows share as few sets of those as will do.
    `rare` names classes that are slow, as (parameter, class): they come last, in no more rows than their pairs need.
    `outside` says what else upstream accepts, and why no case tries it.
    """

    function: str
    classes: Mapping[str, Sequence[Class]]
    build: Callable[[Row, np.random.Generator], Any]
    rules: Sequence[Rule] = ()
    compiled: Sequence[str] = ()
    outside: Mapping[str, str] = field(default_factory=dict)
    rare: Sequence[tuple[str, Class]] = ()

    def __post_init__(self) -> None:
        named = {*self.compiled, *(name for rule in self.rules for name in rule.parameters)}
        if unknown := sorted(named - set(self.classes)):
            raise ValueError(f"the contract of {self.function} has no parameter {', '.join(unknown)}")

    @functools.cached_property
    def simplest(self) -> Row:
        return {name: classes[0] for name, classes in self.classes.items()}

    def with_rules(self, rules: Iterable[Rule]) -> Contract:
        return replace(self, rules=list(rules))

    @property
    def without_rare(self) -> Contract:
        rules = [Rule("rare", functools.partial(operator.ne, each), "cost", (name,)) for name, each in self.rare]
        return replace(self, rules=[*rules, *self.rules], rare=())

    def completed(self, chosen: Row) -> Row | None:
        """A simple row that has these classes and obeys every rule. None if there is none."""
        row = {**self.simplest, **chosen}
        broken = [
            [name for name in names if name not in chosen]
            for names, pick, allows in self._tests
            if not allows(pick(row))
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
        # Each row is filled in this order, which gives the fewest rows.
        names = sorted(self.classes, key=lambda name: (name not in self.compiled, -len(self.classes[name])))
        shuffled = {name: [self.classes[name][i] for i in rng.permutation(len(self.classes[name]))] for name in names}
        rows, usual = list(done), self.without_rare
        if len(self.compiled) > 1:
            kernels = list(usual._more({name: shuffled[name] for name in names if name in self.compiled}, []))
            starts = {tuple(kernel.values())[:size] for kernel in kernels for size in range(len(kernel) + 1)}
            rows += usual._more(shuffled, rows, lambda row: tuple(row.values())[: len(self.compiled)] in starts)
        else:
            rows += usual._more(shuffled, rows)
        # The library is greedy, and stops at the first row that adds nothing.
        covered = {pair for row in rows for pair in self.pairs_of(row)}
        plain = [{name: self.simplest[name]} for name, _ in self.rare]
        left = [pair for pair in self.pairs() if pair not in covered and self.completed(dict(pair))]
        including: dict[str, Class] = {}
        more = self._more(shuffled, rows, including=including)
        while left:
            including.clear()
            kernels = [{name: rows[i][name] for name in self.compiled} for i in rng.permutation(len(rows))]
            including.update(self._packed([*map(dict, left), *plain, *kernels]))
            rows.append(next(more))
            covered.update(self.pairs_of(rows[-1]))
            left = [pair for pair in left if pair not in covered]
        return rows[len(done) :]

    @functools.cached_property
    def _tests(self) -> list[tuple[tuple[str, ...], Callable[[Row], Any], Callable[[Any], bool]]]:
        """Each rule with a memory of its answers, since planning asks a million times."""

        def remembered(rule: Rule) -> Callable[[Any], bool]:
            return functools.cache(lambda classes: bool(rule.allows(*classes[1:])))

        # With one name alone, itemgetter would give no tuple.
        return [
            (rule.parameters, operator.itemgetter(rule.parameters[0], *rule.parameters), remembered(rule))
            for rule in self.rules
        ]

    def _packed(self, parts: Sequence[Row]) -> Row:
        """The first part, and each later one that still fits into the same row."""
        packed: Row = {}
        for part in parts:
            if (more := {**part, **packed}).items() >= part.items() and more != packed and self.completed(more):
                packed = more
        return packed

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
        including: Row | None = None,
    ) -> Iterator[Row]:
        from allpairspy import AllPairs

        earlier = {tuple(row[name] for name in classes) for row in done}
        is_listing = True

        def fits(start: Sequence[Class]) -> bool:
            row = dict(zip(classes, start, strict=False))
            whole = {**row, **(including or {})}
            return is_listing or (row.items() <= whole.items() and is_wanted(row) and bool(self.completed(whole)))

        # The library refuses earlier rows that the filter refuses.
        found = AllPairs(list(classes.values()), fits, list(earlier))
        is_listing = False
        return (dict(zip(classes, row, strict=True)) for row in found)
