"""A case of a contract, or one in which Hypothesis chooses every token's experts and can shrink to a token or two."""

from __future__ import annotations

from dataclasses import replace
from typing import Any

from hypothesis import strategies as st

from opmatrix.checks.contracts import Contract
from opmatrix.checks.ep import contract
from opmatrix.checks.ep.cases import LowLatency, Normal
from opmatrix.checks.subject import Subject


def normal_from_the_contract(ranks: int, subject: Subject) -> st.SearchStrategy[Normal]:
    return _beginning(contract.normal(ranks, subject), tokens=3, calls=1, backward=3)


def low_latency_from_the_contract(ranks: int, subject: Subject) -> st.SearchStrategy[LowLatency]:
    # Another number of experts would need another buffer, which restarts NVSHMEM.
    return _beginning(contract.low_latency(ranks, subject), tokens=3, calls=1, experts=1)


def _beginning(whole: Contract, **counts: int) -> st.SearchStrategy[Any]:
    """Only the first classes of these parameters. The slow ones are left to the pairs."""
    classes = {name: each[: counts.get(name)] for name, each in whole.classes.items()}
    return replace(whole, classes=classes).strategy()


@st.composite
def normal_cases(draw: st.DrawFn, ranks: int) -> Normal:
    local_experts = draw(st.integers(1, 6))
    return Normal(
        **draw(_routings(ranks, local_experts, most_tokens=12)),
        local_experts=local_experts,
        hidden=draw(st.sampled_from([256, 512, 1280])),
        fp8=draw(st.booleans()),
        alignment=draw(st.sampled_from([1, 2, 3, 8, 128])),
        asynchronous=draw(st.booleans()),
    )


@st.composite
def low_latency_cases(draw: st.DrawFn, ranks: int) -> LowLatency:
    routing = draw(_routings(ranks, LowLatency.local_experts, most_tokens=8))
    waits = draw(st.sampled_from(["in the call", "hook", "event"]))
    return LowLatency(
        **routing,
        payload=draw(st.sampled_from(["bf16", "fp8"])),
        spare=draw(st.sampled_from([0, 4])),
        hook=waits == "hook",
        asynchronous=waits == "event",
    )


@st.composite
def _routings(draw: st.DrawFn, ranks: int, local_experts: int, most_tokens: int) -> dict[str, Any]:
    top_k = draw(st.integers(1, 8))
    token = st.tuples(*[st.integers(-1, ranks * local_experts - 1)] * top_k)
    tokens = st.lists(token, max_size=most_tokens).map(tuple)
    # Beyond a node's worth, the ranks repeat: Hypothesis bounds how much one case may draw.
    return {"top_k": top_k, "choices": draw(st.tuples(*[tokens] * min(ranks, 8)))}
