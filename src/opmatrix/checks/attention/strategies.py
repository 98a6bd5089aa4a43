"""Cases from Hypothesis. Each choice lists its simplest value first, which is where shrinking ends."""

from __future__ import annotations

import dataclasses
from typing import TYPE_CHECKING, Any

from opmatrix.checks.attention.cases import EDGE, FAMILIES, Case
from opmatrix.checks.attention.contract import contract, newest
from opmatrix.checks.attention.library import routes
from opmatrix.checks.attention.values import KINDS
from opmatrix.checks.subject import Subject
from opmatrix.errors import UsageError

if TYPE_CHECKING:
    from hypothesis.strategies import SearchStrategy

# Three tiles and a tail.
LONGEST = 400
# Scores so large loosen every bound, and a drawn case would show no more than the fixed one.
_KINDS = [kind for kind in KINDS if kind != "sunken"]


def cases(subject: Subject) -> SearchStrategy[Case]:
    from hypothesis import strategies as st

    ways = routes(subject)
    beside_an_edge = st.builds(lambda tiles, step: tiles * EDGE + step, st.integers(1, 6), st.integers(-1, 1))
    lengths = st.integers(1, LONGEST) | beside_an_edge

    def supported(case: Case, **fields: Any) -> bool:
        try:
            wanted = dataclasses.replace(case, **fields)
        except UsageError:
            return False
        # Most builds of FA3 have no float16, so a case that only FA3 could take would be wasted.
        likely = [route for route in ways if (route.kernel, wanted.dtype) != ("FA3", "float16")]
        return any(route.lacks(wanted) is None for route in likely)

    @st.composite
    def case(draw: st.DrawFn) -> Case:
        queries, kv_heads = draw(lengths), draw(st.integers(1, 2))
        heads = kv_heads * draw(st.integers(1, 3))
        drawn = Case(
            queries=queries,
            keys=queries,
            mask=draw(st.sampled_from(list(FAMILIES))),
            values=draw(st.sampled_from(_KINDS)),
            dtype=draw(st.sampled_from(["bfloat16", "float16"])),
            batch=draw(st.integers(1, 2)) if heads <= 2 else 1,
            heads=heads,
            kv_heads=kv_heads,
            # Few dimensions, since a real kernel is compiled anew for each.
            dim=draw(st.sampled_from([64, 128, 32])),
            backward=draw(st.booleans()),
        )
        if supported(drawn, keys=queries + 1) and draw(st.booleans()):
            drawn = dataclasses.replace(drawn, keys=draw(lengths))
        options: dict[str, list[Any]] = {
            "window_size": [None, 0, 1, 63, 64, (5, 70), (128, 0)],
            "mask_heads": sorted({1, kv_heads, heads}) if drawn.family.draw else [1],
            "softmax_scale": [None, 0.25, 0.05],
            "block_mask": [False, True],
            "sink": [False, True],
        }
        for field, values in options.items():
            possible = [value for value in values if supported(drawn, **{field: value})]
            drawn = dataclasses.replace(drawn, **{field: draw(st.sampled_from(possible))})
        return drawn

    return case()


def from_the_contract(subject: Subject) -> SearchStrategy[Case]:
    return contract(newest(subject)).without_costly().strategy()
