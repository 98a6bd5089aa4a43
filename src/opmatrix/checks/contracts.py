"""What a function accepts, as classes of values and rules between them."""

from __future__ import annotations

import functools
import inspect
import itertools
import operator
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
    `costly` lists, for some parameters, classes that are slow or tell little: the other pairs do without them.
    `in_order` names a parameter that is slow to change from one case to the next.
    `outside` says what else upstream accepts, and why no case tries it.
    """

    function: str
    classes: Mapping[str, Sequence[Class]]
    build: Callable[[Row, np.random.Generator], Any]
    rules: Sequence[Rule] = ()
    compiled: Sequence[str] = ()
    outside: Mapping[str, str] = field(default_factory=dict)
    costly: Mapping[str, Collection[Class]] = field(default_factory=dict)
    in_order: str = ""

    def __post_init__(self) -> None:
        named = {*self.compiled, *self.costly, *(name for rule in self.rules for name in rule.parameters)}
        if unknown := sorted(named - set(self.classes)):
            raise ValueError(f"the contract of {self.function} has no parameter {', '.join(unknown)}")

    @functools.cached_property
    def simplest(self) -> Row:
        return {name: classes[0] for name, classes in self.classes.items()}

    def with_rules(self, rules: Iterable[Rule]) -> Contract:
        return replace(self, rules=list(rules))

    def without_costly(self) -> Contract:
        rules = [Rule("", lambda each, own=own: each not in own, "cost", (name,)) for name, own in self.costly.items()]
        return self.with_rules([*rules, *self.rules])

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
        # Most parameters are in no rule, so the same question comes thousands of times.
        ruled = tuple((name, chosen[name]) for name in self._ruled if name in chosen)
        if ruled not in self._answers:
            self._answers[ruled] = self._search(dict(ruled))
        row = self._answers[ruled]
        return row and {**row, **chosen}

    @functools.cached_property
    def _ruled(self) -> list[str]:
        return [name for name in self.classes if any(name in rule.parameters for rule in self.rules)]

    @functools.cached_property
    def _answers(self) -> dict[tuple[tuple[str, Class], ...], Row | None]:
        return {}

    def _search(self, chosen: Row) -> Row | None:
        row = {**self.simplest, **chosen}
        broken = [
            [name for name in rule.parameters if name not in chosen] for rule in self.rules if not rule.holds(row)
        ]
        if not broken:
            return row
        if not (free := min(broken, key=len)):
            return None
        return next(filter(None, (self._search({**chosen, free[0]: each}) for each in self.classes[free[0]])), None)

    def pairs_of(self, row: Row) -> Iterator[Pair]:
        return itertools.combinations([(name, row[name]) for name in self.classes], 2)

    def pairs(self) -> Iterator[Pair]:
        """All, legal or not."""
        for one, other in itertools.combinations(self.classes, 2):
            for first, second in itertools.product(self.classes[one], self.classes[other]):
                yield (one, first), (other, second)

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
