"""Cases from the contract and from Hypothesis. Only what the library at hand supports is drawn, simplest first."""

from __future__ import annotations

from dataclasses import replace
from functools import partial
from typing import TYPE_CHECKING, Any

from opmatrix.checks.contracts import Rule
from opmatrix.checks.failures import NotRun
from opmatrix.checks.gemm.cases import Case
from opmatrix.checks.gemm.contract import contract
from opmatrix.checks.gemm.defects import ONE_WAVE
from opmatrix.checks.gemm.library import Library
from opmatrix.checks.gemm.numerics import check_product
from opmatrix.checks.gemm.values import KINDS
from opmatrix.checks.model import generated, pairwise
from opmatrix.checks.subject import Subject
from opmatrix.reference.quantise import BLOCK

if TYPE_CHECKING:
    from hypothesis.strategies import SearchStrategy

_TILE_EDGES = (1, 63, 64, 65, 127, 128, 129, 255, 256)


def cases(task: str, subject: Subject) -> SearchStrategy[Case]:
    from hypothesis import strategies as st

    library = Library(subject)
    old = library.has_only_the_old_name(task)
    rows = st.integers(1, 256) | st.sampled_from(_TILE_EDGES)
    layouts = ["production", "row-major", *(["column-major"] if library.blackwell else [])]
    fields: dict[str, SearchStrategy[Any]] = {
        "n": _multiples(64 if old else 8, 320),
        "k": _multiples(BLOCK if old else 16, 768),
        "values": st.sampled_from(list(KINDS)),
        "scales": st.sampled_from(layouts),
    }
    if task == "dense":
        fields.update(m=rows, strided=st.just(False) if old else st.booleans())
    elif task == "contiguous":
        fields.update(groups=_groups(rows))
    elif task == "masked":
        fields.update(m=st.just(256), groups=_groups(rows))
    else:
        fields.update(
            values=st.sampled_from([name for name, kind in KINDS.items() if kind.takes_addend]),
            add=st.sampled_from(["in-place"] if old else ["in-place", "c"]),
            output=st.just("float32"),
            m=_multiples(8, 256) if old else rows,
        )
    if task == "k-grouped":
        fields.update(m=_multiples(BLOCK, 256), n=_multiples(BLOCK, 256), groups=_groups(_multiples(BLOCK, 384)))
        del fields["k"], fields["scales"]
    drawn = st.builds(partial(Case, "dense" if task == "accumulate" else task), **fields)
    return drawn.map(partial(_clear_of_known_defects, blackwell=library.blackwell))


def from_the_contract(task: str, subject: Subject) -> SearchStrategy[Case]:
    try:
        whole = contract("dense" if task == "accumulate" else task, subject)
    except NotRun:
        return cases(task, subject)
    if task in ("dense", "accumulate"):
        own = Rule("it is the other task's", lambda add: (add in ("c", "in-place")) == (task == "accumulate"))
        whole = whole.with_rules([*whole.rules, own])
    return whole.strategy() if whole.completed({}) else cases(task, subject)


def _clear_of_known_defects(case: Case, *, blackwell: bool) -> Case:
    """Each has a case of its own in the catalogue."""
    if case.call == "k-grouped" and case.m * case.n * len(case.groups) > ONE_WAVE and not blackwell:
        return replace(case, m=BLOCK, n=case.n if len(case.groups) < 4 else BLOCK)
    m = case.m + 32 * (case.task == "accumulate" and case.m <= 32 and not blackwell)
    return replace(case, m=m + -m % 4 * (case.scales == "row-major"))


def _groups(sizes: SearchStrategy[int]) -> SearchStrategy[tuple[int, ...]]:
    """Some groups may be empty, but not all: that would leave nothing to compare."""
    from hypothesis import strategies as st

    return st.lists(sizes | st.just(0), min_size=1, max_size=4).filter(any).map(tuple)


def _multiples(step: int, highest: int) -> SearchStrategy[int]:
    from hypothesis import strategies as st

    return st.integers(1, highest // step).map(lambda count: count * step)


# On a GPU nearly every case compiles a kernel, which is what limits these numbers.
_EXAMPLES = {"dense": 24, "accumulate": 8, "contiguous": 10, "masked": 10, "k-grouped": 4}

CHECKS = [
    *(
        pairwise(f"pairs/{call}", check_product, Case, partial(contract, call))
        for call in ("dense", "contiguous", "masked", "k-grouped")
    ),
    *(
        generated(
            f"generated/{task}",
            check_product,
            Case,
            partial(cases, task),
            quick=count,
            full=4 * count,
            then=partial(from_the_contract, task),
        )
        for task, count in _EXAMPLES.items()
    ),
]
