"""Every check of deep_ep, for one number of ranks."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import partial
from typing import Any

from opmatrix.checks.contracts import Contract
from opmatrix.checks.defects import Defect
from opmatrix.checks.ep import contract, large, low_latency, normal, numerics, refusals, strategies
from opmatrix.checks.ep.cases import LowLatency, Normal, Oversized
from opmatrix.checks.ep.library import RANKS_ON_A_NODE, Body, on_ranks
from opmatrix.checks.model import Check, fixed, generated, pairwise
from opmatrix.checks.subject import Subject
from opmatrix.checks.target import Profile

ISSUES = "https://github.com/deepseek-ai/DeepEP/issues"

NORMAL = {
    "random": Normal(tokens=(45,)),
    "minus-one": Normal(pattern="holes"),
    "sent-nowhere": Normal(pattern="nowhere"),
    "empty-rank": Normal(tokens=(0, 11)),
    "all-ranks-empty": Normal(tokens=(0,)),
    "unequal-ranks": Normal(tokens=(1, 70, 33, 9), pattern="holes"),
    "one-expert": Normal(tokens=(40,), pattern="one-expert"),
    "stay-home": Normal(pattern="stay-home"),
    "repeated-expert": Normal(pattern="repeated"),
    "one-expert-per-rank": Normal(local_experts=1, top_k=1),
    "top-32": Normal(local_experts=32, top_k=32, tokens=(9,)),
    "alignment-128": Normal(alignment=128, pattern="crowded", top_k=2, tokens=(64, 65)),
    "alignment-3": Normal(alignment=3),
    "fp8": Normal(fp8=True, hidden=7168, tokens=(9,)),
    "without-topk": Normal(with_topk=False),
    "asynchronous": Normal(asynchronous=True),
    "comm-stream": Normal(asynchronous=True, comm_stream=True, rounds=2),
    "repeats": Normal(rounds=4, tokens=(30, 3, 0)),
    "several-handles": Normal(rounds=3, overlap=True, tokens=(12, 7)),
    "bias": Normal(biases=1, pattern="holes"),
    "two-biases": Normal(biases=2),
    "worst-tokens": Normal(worst_tokens=True, pattern="holes"),
}
LOW_LATENCY = {
    "bf16": LowLatency(spare=4),
    "fp8": LowLatency(payload="fp8"),
    "minus-one": LowLatency(pattern="holes", payload="fp8"),
    "sent-nowhere": LowLatency(pattern="nowhere"),
    "all-ranks-empty": LowLatency(tokens=(0,), payload="fp8"),
    "unequal-ranks": LowLatency(tokens=(1, 12, 5)),
    "one-expert": LowLatency(tokens=(8,), pattern="one-expert"),
    "top-8": LowLatency(top_k=8, tokens=(3,), hidden=7168),
    "hook": LowLatency(hook=True, payload="fp8", rounds=2),
    "asynchronous": LowLatency(asynchronous=True),
    "repeats": LowLatency(rounds=4, tokens=(8, 2, 5), pattern="holes"),
    "out": LowLatency(output="out", pattern="holes"),
    "zero-copy": LowLatency(output="zero-copy", rounds=2),
    "rounded-scales": LowLatency(payload="rounded-fp8"),
    "ue8m0": LowLatency(payload="ue8m0"),
    "running-counts": LowLatency(running_counts=True, rounds=2),
}
# Across nodes, other kernels run, with other limits.
ON_ONE_NODE = {
    "training": Normal(
        tokens=(0, 30, 11),
        unchosen=(-1,),
        local_experts=128,
        top_k=8,
        hidden=384,
        payload="fp8",
        backward_hidden=384,
        set_num_sms=24,
    ),
    "column-major-scales": Normal(payload="fp8-column-major", cached="fp8-packed-columns", hidden=1024),
    "short-queues": Normal(tokens=(90, 41), config=(4, 3, 7)),
}
OTHERS: dict[str, tuple[Body, Any]] = {
    "buffer/both-modes": (numerics.both_modes, LowLatency()),
    "buffer/destroy": (numerics.destroy, Normal()),
    "refusals/sizes": (refusals.refuses_bad_sizes, None),
    "refusals/too-many-tokens": (refusals.refuses_too_many_tokens, LowLatency()),
    "reports/313-new-shapes": (numerics.new_shapes_without_cleaning, LowLatency()),
    "reports/374-empty-rank": (low_latency.round_trips, LowLatency(tokens=(5, 0), rounds=2)),
    "reports/paddle-76686-per-token-fp8": (low_latency.round_trips, LowLatency(payload="per-token-fp8")),
    "layer/prefill": (numerics.prefill, Normal(tokens=(21, 8), pattern="holes", hidden=512)),
}
# Each takes seconds on a CPU, so the quick profile has them for two ranks only.
HEAVY: dict[str, tuple[Body, Any]] = {
    "normal/queues-wrap": (normal.round_trips, Normal(tokens=(3000,), pattern="crowded", top_k=2)),
    "again/normal": (normal.round_trips, Normal(tokens=(23, 4), pattern="holes", rounds=3, repeats=200)),
    "again/low-latency-bf16": (low_latency.round_trips, LowLatency(tokens=(4, 1), top_k=3, rounds=3, repeats=100)),
    "again/low-latency-fp8": (
        low_latency.round_trips,
        LowLatency(tokens=(2, 3), top_k=2, payload="fp8", hook=True, rounds=3, repeats=100),
    ),
    "layer/decode": (numerics.decode, LowLatency(tokens=(5, 3), pattern="holes", hook=True)),
    # With more experts for each of so many tokens, the combine could meet the race of report 700.
    "reports/427-crowded-experts": (low_latency.round_trips, LowLatency(tokens=(508, 60), pattern="crowded", top_k=1)),
    "reports/700-full-buffer": (numerics.rare_corruption, LowLatency(tokens=(256,), top_k=8, rounds=10)),
}
FULL: dict[str, tuple[Body, Any]] = {
    "reports/700-soak": (numerics.rare_corruption, LowLatency(tokens=(256,), top_k=8, hidden=7168, rounds=100)),
    "production/prefill": (normal.round_trips, Normal(tokens=(1024,), local_experts=32, top_k=8, hidden=7168)),
    "production/decode": (
        low_latency.round_trips,
        LowLatency(tokens=(128,), local_experts=32, top_k=8, hidden=7168, payload="fp8", hook=True),
    ),
}
# Each has a tensor of more than 2^31 elements. More ranks would add nothing but memory.
LARGE: dict[str, tuple[Body, Any]] = {
    "large/dispatch": (large.dispatch, large.Large(tokens=(131_500,), hidden=16352, payload="fp8-alone")),
    "large/combine": (large.combine, large.Large(tokens=(263_000,), hidden=8176)),
    "large/combine-few-rows": (large.combine, large.Large(tokens=(263_000,), hidden=8176, others_stay=False)),
    "large/low-latency": (
        low_latency.round_trips,
        LowLatency(tokens=(24,), capacity=508, local_experts=272, top_k=8, hidden=8192, payload="fp8"),
    ),
}
WIDE_ROWS = Oversized(hidden=8192, tokens=(3,))
# Paddle's built-in has had the faulty copy in some versions, so no provider is left out.
WIDE_ROWS_TRAP = Defect(
    "normal mode traps on a bfloat16 row of 8192 channels",
    f"{ISSUES}/722",
    kinds=("raised", "crash"),
    sign=r"(?i)under 16,384|illegal instruction|launch failure|kNumTMABytesPerWarp",
)
COMBINE_RACE = Defect(
    "the low-latency combine lacks a fence, and now and then returns a wrong row at 256 tokens or more",
    f"{ISSUES}/700",
    # A few tokens, not a combine that is wrong throughout.
    sign=r"(?s)combined_x: .*\n  token: [^\n]*\([1-8] of 256\)",
    gpus=(10,),
    providers=("old", "new", "standalone"),
)
# Eight ranks are slow on a laptop, so there the quick profile has only these for them.
QUICK_ON_A_FULL_NODE = {
    "normal/random",
    "normal/unequal-ranks",
    "normal/fp8",
    "normal/training",
    "low-latency/minus-one",
}


def checks_for(ranks: int, *, sample: bool = False, again: bool = False) -> Iterator[Check]:
    """With `sample`, a CPU leaves all but a few to the full profile. With `again`, fewer ranks have met the trap."""
    prefix = f"{ranks}-ranks"

    def check(name: str, body: Body, case: Any, quick: bool = True, **options: Any) -> Check:
        profile: Profile = "quick" if quick and (not sample or name in QUICK_ON_A_FULL_NODE) else "full"
        if body is numerics.rare_corruption:
            options["defect"] = COMBINE_RACE
        made = fixed(f"{prefix}/{name}", on_ranks(ranks, body), case, profile=profile, **options)
        return replace(made, quick_on_gpus=quick and not made.fakes_only)

    def explored(name: str, body: Body, kind: type, cases: Callable[..., Any], later: Callable[..., Any]) -> Check:
        id, examples = f"{prefix}/generated/{name}", max(10, 60 // ranks)
        then = partial(later, ranks) if ranks <= RANKS_ON_A_NODE else None
        made = generated(id, on_ranks(ranks, body), kind, lambda _: cases(ranks), quick=examples, full=200, then=then)
        return replace(made, profile="full" if sample else "quick", quick_on_gpus=True)

    def paired(name: str, body: Body, kind: type, of: Callable[[int, Subject], Contract]) -> Check:
        def narrowed(subject: Subject) -> Contract:
            return contract.for_pairs(of(ranks, subject), ranks, subject)

        made = pairwise(f"{prefix}/pairs/{name}", on_ranks(ranks, body), kind, narrowed)
        return replace(made, profile="full" if sample else "quick", quick_on_gpus=True)

    yield from (check(f"normal/{name}", normal.round_trips, case) for name, case in NORMAL.items())
    yield from (check(f"low-latency/{name}", low_latency.round_trips, case) for name, case in LOW_LATENCY.items())
    yield from (check(name, body, case) for name, (body, case) in OTHERS.items())
    hangs = f"it hangs ({ISSUES}/208)"
    yield check("reports/208-unequal-capacities", refusals.unequal_capacities, LowLatency(), fakes_only=hangs)
    yield explored("normal", normal.round_trips, Normal, strategies.normal_cases, strategies.normal_from_the_contract)
    yield explored(
        "low-latency",
        low_latency.round_trips,
        LowLatency,
        strategies.low_latency_cases,
        strategies.low_latency_from_the_contract,
    )
    yield from (check(name, body, case, quick=ranks == 2) for name, (body, case) in HEAVY.items())
    if ranks <= RANKS_ON_A_NODE:
        yield from (check(f"normal/{name}", normal.round_trips, case) for name, case in ON_ONE_NODE.items())
        yield paired("normal", normal.round_trips, Normal, contract.normal)
        # After the others that share one low-latency buffer.
        yield paired("low-latency", low_latency.round_trips, LowLatency, contract.low_latency)
    yield from (check(name, body, case, quick=False) for name, (body, case) in FULL.items())
    if ranks == 2:
        yield from (check(name, body, case, quick=False) for name, (body, case) in LARGE.items())
    if again:
        yield check("reports/722-hidden-8192", refusals.hidden_8192, WIDE_ROWS, fakes_only=f"it traps ({ISSUES}/722)")
    else:
        yield check("reports/722-hidden-8192", normal.round_trips, WIDE_ROWS, defect=WIDE_ROWS_TRAP)
