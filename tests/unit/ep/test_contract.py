"""The contracts' cases are what their classes say."""

import numpy as np
import pytest

from opmatrix.checks.ep import contract, inputs, large
from opmatrix.checks.planning import plan
from opmatrix.checks.subject import open_subject
from opmatrix.checks.target import Target


@pytest.mark.parametrize(("provider", "ranks"), [("new", 2), ("paddle", 4)])
@pytest.mark.parametrize("mode", [contract.normal, contract.low_latency])
def test_the_ranks_that_a_row_calls_idle_are_idle_while_others_work(mode, provider, ranks):
    rng, with_traffic = np.random.default_rng(0), set()
    with open_subject(Target("deep_ep", "fake", provider)) as subject:
        whole = mode(ranks, subject)
    for row in plan(whole, rng):
        case = whole.build(row, rng)
        if row["tokens"] == "past 16 bits":
            assert case.most_tokens > 2**16
            continue
        chosen = [each[each >= 0] for each in inputs.draw(case, ranks, rng, 0).routing.topk_idx]
        busy = {
            "senders": {rank for rank, each in enumerate(chosen) if each.size},
            "receivers": {*(np.concatenate(chosen) // case.local_experts).tolist()},
        }
        for side, own in busy.items():
            allowed = {
                "only the first": {0},
                "only the last": {ranks - 1},
                **dict.fromkeys(("the first sends nothing", "not the first"), range(1, ranks)),
                **dict.fromkeys(("the last sends nothing", "not the last"), range(ranks - 1)),
            }.get(row[side], range(ranks))
            assert own.issubset(allowed), (row, case)
            with_traffic |= {(side, row[side])} if own else set()
    assert with_traffic == {(side, each) for side in ("senders", "receivers") for each in whole.classes[side]}


def test_a_large_case_samples_rows_on_both_sides_of_element_2_to_the_31():
    rows = large.sample(263_000, 8176, np.random.default_rng(0))
    assert {0, 2**31 // 8176, 2**31 // 8176 + 1, 262_999} <= {*rows.tolist()}
