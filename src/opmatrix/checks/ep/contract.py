"""Every class of call that each mode accepts, from the host checks and the kernels of DeepEP and of Paddle's copy."""

from __future__ import annotations

import functools
import math
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, TypeVar

import numpy as np

from opmatrix.checks.contracts import Contract, Row, Rule
from opmatrix.checks.ep import cases
from opmatrix.checks.ep.cases import ROW_STEP, WIDEST_ROW, LowLatency, Normal
from opmatrix.checks.ep.library import BUILT_IN_HIDDEN, is_built_in
from opmatrix.checks.ep.normal import BUILT_IN_ONLY, FORK_ONLY
from opmatrix.checks.subject import Subject

T = TypeVar("T")
Rng = np.random.Generator
Fields = Mapping[str, Any]

# In most tables a class stands for a range, from which each case draws, or for the fields that it sets.
_FEW_TOKENS = {"10 to 40": range(10, 41), "1": range(1, 2), "2 to 9": range(2, 10), "past 8 bits": range(257, 301)}
TOKENS = {**_FEW_TOKENS, "past the queues": range(2561, 2701), "past 16 bits": range(65537, 65901)}
TOP_K = {"2 to 7": range(2, 8), "1": range(1, 2), "8": range(8, 9), "9 to 31": range(9, 32), "32": range(32, 33)}
LOCAL_EXPERTS = {"4": [4], "1": [1], "3 to 7": [3, 5, 6, 7], "8 to 64": [8, 16, 32, 36, 64], "128": [128]}
ALIGNMENTS = {"1": [1], "a power of two": [2, 8, 64, 128, 256], "no power of two": [3, 6, 24, 100, 1000]}
# Of a bfloat16 row. The last three depend on the payload and on the flavour.
HIDDEN = {
    "256": [256],
    "under 256": [64, 96, 128, 160, 224],
    "an odd multiple of 128": [384, 640, 896, 1152],
    "no multiple of 128": [288, 544, 1056, 1440, 2880],
    "512 to 4096": [512, 768, 1024, 2048, 4096],
    "5120 to 7168": [5120, 6144, 7168],
    "the smallest": [32],
    "the largest": [WIDEST_ROW],
    "16,384 bytes or more": [16384],
}
PAYLOADS = {
    "bf16": ["bf16"],
    "float16 or float32": ["float16", "float32"],
    "fp8": ["fp8"],
    "fp8 without scales": ["fp8-alone"],
    "fp8, one scale a token": ["fp8-per-token", "fp8-flat-scales"],
    "fp8, column-major scales": ["fp8-column-major", "fp8-padded-columns"],
    "fp8, sliced scales": ["fp8-sliced"],
    "fp8, packed scales": ["fp8-packed", "fp8-packed-columns"],
}
BACKWARD = {"none": [0], "same width": [0], "an odd multiple of 8": range(8, 200, 16), "8192 wide": [8192]}
TUNING: dict[str, Fields] = {
    "default": {},
    "set_num_sms, fewer": {"set_num_sms": range(2, 20, 2)},
    "set_num_sms, more": {"set_num_sms": range(22, 66, 2)},
    "config, 2 SMs": {"config": ([2], [6], [256])},
    "config, more SMs": {"config": (range(22, 78, 2), [8], [256])},
    "config, shortest queue": {"config": ([2, 4], [1], [2])},
    "config, short queue": {"config": ([2, 4, 6], range(2, 7), [7, 9, 12])},
    "config, long chunks, over set_num_sms": {
        "set_num_sms": [8, 32],
        "config": ([12, 20], [32, 64, 255], [256, 288, 512]),
    },
}
STREAMS: dict[str, Fields] = {
    "in the call": {},
    "after an event": {"previous_event": "always"},
    "async": {"asynchronous": True, "previous_event": "never"},
    "async after an event": {"asynchronous": True},
    "allocate_on_comm_stream": {"asynchronous": True, "comm_stream": True},
    "skip_x_record_stream": {"asynchronous": True, "skip_x_record_stream": True},
}
TOP_K_ARGUMENTS: dict[str, Fields] = {
    "given": {},
    "left out": {"with_topk": False},
    "num_worst_tokens, ample": {"worst_tokens": True},
    "num_worst_tokens, exact": {"worst_tokens": True, "worst_is_exact": True},
}
BIASES: dict[str, Fields] = {
    "none": {},
    "one": {"biases": 1},
    "two": {"biases": 2},
    "second only": {"biases": 1, "bias_is_second": True},
}
CALLS: dict[str, Fields] = {
    "one": {},
    "the same again": {"repeats": 1},
    "two in turn": {"rounds": 2},
    "two handles alive": {"rounds": 2, "overlap": True},
}

LOW_LATENCY_TOKENS = {
    "2 to 6": range(2, 7),
    "1": range(1, 2),
    "7 to 20": range(7, 21),
    "past 8 bits": range(257, 271),
    "the most": range(511, 512),
}
CAPACITIES = {"the least": range(1), "a few more": range(1, 5), "far more": range(32, 49)}
WAITS: dict[str, Fields] = {"in the call": {}, "hook": {"hook": True}, "async": {"asynchronous": True}}
STATISTICS: dict[str, Fields] = {
    "none": {},
    "running counts": {"running_counts": True},
    "waiting times": {"waiting_times": True},
    "both": {"running_counts": True, "waiting_times": True},
}

# The most elements that a row of the quick profile may move, roughly.
_NORMAL_BUDGET = 1_000_000
_UNEVEN = ["unequal", "only the first", "only the last"]
# So many tokens are past that budget whatever else the row has, so the quick profile has few such rows.
_BESIDE_16_BITS = {
    "hidden": ["the smallest"],
    "top_k": ["2 to 7", "1"],
    "calls": ["one"],
    "backward": ["none"],
    "senders": _UNEVEN,
    "routing": ["random", "holes", "one-expert", "runs"],
    "payload": ["bf16", "fp8", "fp8, column-major scales"],
    "cached_payload": ["bf16", "fp8", "fp8, column-major scales"],
    "local_experts": ["4", "1", "128"],
    "tuning": ["default", "set_num_sms, more", "config, 2 SMs", "config, short queue"],
    "stream": ["in the call", "async after an event"],
}
_SLOW = "the case would take seconds on a CPU"
_OUTSIDE = {
    "more than 8 ranks": "across nodes, only the fixed and generated cases run",
    "no traffic at all": "it would hide every other class, so fixed cases have it",
    "NaN or infinity in a sum": "upstream promises no result",
    "32-bit topk_idx": "it needs a special build",
    "CUDA graphs": "the checks capture none",
}


def normal(ranks: int, subject: Subject) -> Contract:
    built_in = is_built_in(subject)
    payloads = [name for name in PAYLOADS if _payloads(name, built_in)]
    classes = {
        **_shared(ranks),
        "tokens": list(TOKENS),
        "routing": [each for each in cases.PATTERNS if each != "nowhere"],
        "local_experts": list(LOCAL_EXPERTS),
        "top_k": list(TOP_K),
        "hidden": list(HIDDEN),
        "payload": payloads,
        "cached_payload": ["fp8", *(each for each in payloads if each != "fp8")],
        "topk_arguments": list(TOP_K_ARGUMENTS)[: 2 if built_in else None],
        "alignment": list(ALIGNMENTS),
        "combine_weights": ["as-dispatched", "none", "dense"],
        **({"combine_dtype": ["bfloat16", "float32"]} if built_in else {"bias": list(BIASES)}),
        "backward": list(BACKWARD),
        "tuning": list(TUNING),
        "stream": list(STREAMS)[: -1 if built_in else None],
        "buffer": ["any", "just large enough"],
    }
    rules = [
        Rule(
            "a dispatch traps on such a row (reports/722-hidden-8192)",
            lambda hidden: hidden != "16,384 bytes or more",
            "defect",
        ),
        Rule(_SLOW, _normal_is_cheap, "cost"),
        *_only_beside("tokens", ["past 16 bits"], _BESIDE_16_BITS),
    ]
    outside = {
        **_OUTSIDE,
        "a combine whose queue is under 32 slots longer than a chunk": "it can wait forever",
        "more than 76 SMs": "some GPUs have only 78",
        "other payload types": "a dispatch copies bytes, and each size of element up to 4 is tried",
    }
    return Contract("dispatch and combine", classes, functools.partial(_normal, ranks, built_in), rules, (), outside)


def low_latency(ranks: int, subject: Subject) -> Contract:
    built_in = is_built_in(subject)
    hidden = [size for size in cases.LOW_LATENCY_HIDDEN if not (built_in and size in (2560, 3072))]
    if built_in and subject.backend != "fake":
        # The default size stands for this one there.
        hidden = [BUILT_IN_HIDDEN, *(size for size in hidden if size not in (BUILT_IN_HIDDEN, LowLatency.hidden))]
    classes: dict[str, Sequence[Any]] = {
        **_shared(ranks),
        "tokens": list(LOW_LATENCY_TOKENS),
        "capacity": list(CAPACITIES),
        "routing": [each for each in cases.PATTERNS if each not in ("nowhere", "repeated")],
        "experts": list(_experts(ranks))[: -1 if built_in else None],
        "top_k": list(_low_latency_top_k(built_in)),
        "hidden": hidden,
        "payload": ["bf16", "fp8", *(["per-token-fp8"] if built_in else ["rounded-fp8", "ue8m0"])],
        "wait": list(WAITS),
        "output": ["new", "out", *([] if built_in else ["zero-copy", "zero-copy-and-out"])],
        "combines": [1, 2],
        **({} if built_in else {"statistics": list(STATISTICS)}),
    }
    rules = [
        Rule(
            "an RDMA buffer is under 32 GiB",
            lambda experts, tokens, hidden: (experts, tokens, hidden) != ("1024 in all", "the most", 8192),
        ),
        *_low_latency_costs(hidden),
    ]
    if not built_in and subject.backend != "impl" and (subject.capability or (0,))[0] == 10:
        why = "the combine has a race on Blackwell at 256 tokens or more (reports/700-full-buffer)"
        rules.insert(1, Rule(why, lambda tokens, top_k: LOW_LATENCY_TOKENS[tokens][0] < 256 or top_k == "1", "defect"))
    outside = {
        **_OUTSIDE,
        "more than 511 tokens": "it needs a larger NVSHMEM_QP_DEPTH",
        "more experts": "the limit follows the GPU's SMs, and in the built-in its version",
        "one expert twice in a token": "it can overflow the expert's slots",
        "a combine with other indices than its dispatch": "upstream does not describe it",
        "LogFMT, int8, quant_group_size, two-stage calls, masked ranks": "there is no reference for them",
    }
    function = "low_latency_dispatch and low_latency_combine"
    build = functools.partial(_low_latency, ranks, built_in)
    # Another number of experts needs another buffer, and on a GPU that starts NVSHMEM again.
    return Contract(function, classes, build, rules, outside=outside, in_order="experts")


def for_pairs(contract: Contract, ranks: int, subject: Subject) -> Contract:
    """Many ranks are slow on a CPU. There the quick profile varies only what two ranks cannot show."""
    if ranks == 2 or subject.device == "gpu":
        return contract
    kept: dict[str, Sequence[Any]] = {
        "senders": ["equal", "only the first", "only the last", "one inside has no tokens"],
        "receivers": ["all", "only the first", "only the last", "not one inside"],
        "local_experts": ["4", "128"],
        "payload": ["bf16", "fp8"],
        "routing": ["random", "holes"],
        "backward": ["none", "same width"],
        "tuning": ["default", "config, short queue"],
        "wait": ["in the call", "hook"],
        "offset": [False, True],
        "combine_weights": ["as-dispatched", "dense"],
    }

    def narrowing() -> Iterator[Rule]:
        for name, simplest in contract.simplest.items():
            yield Rule(f"{ranks} ranks are slow on a CPU", kept.get(name, [simplest]).__contains__, "cost", (name,))

    return contract.with_rules([*narrowing(), *contract.rules])


def _shared(ranks: int) -> dict[str, Sequence[Any]]:
    return {
        "senders": list(_senders(ranks)),
        "receivers": list(_receivers(ranks)),
        "busy_experts": list(cases.BUSY_EXPERTS),
        "values": ["usual", "wide"],
        "weights": ["signed", "zeros", "wide", "ones"],
        "offset": [False, True],
        "calls": list(CALLS),
    }


def _senders(ranks: int) -> dict[str, tuple[Sequence[int], Sequence[int]]]:
    """The ranks without tokens, and those whose tokens choose nothing."""
    last = ranks - 1
    two: dict[str, tuple[Sequence[int], Sequence[int]]] = {
        "equal": ([], []),
        "unequal": ([], []),
        "only the first": (range(1, ranks), []),
        "only the last": (range(last), []),
        "the first sends nothing": ([], [0]),
        "the last sends nothing": ([], [last]),
    }
    more = {"the first has no tokens": [0], "the last has no tokens": [last], "one inside has no tokens": [ranks // 2]}
    return {**two, **{name: (empty, []) for name, empty in more.items() if ranks > 2}}


def _receivers(ranks: int) -> dict[str, Sequence[int]]:
    """The ranks that no token chooses."""
    two: dict[str, Sequence[int]] = {"all": [], "only the first": range(1, ranks), "only the last": range(ranks - 1)}
    return {**two, "not the first": [0], "not the last": [ranks - 1], "not one inside": [1]} if ranks > 2 else two


def _experts(ranks: int) -> dict[str, int]:
    """288 are more than a GPU has SMs, and what upstream's own test takes."""
    each = {f"{count} on a rank": count for count in (4, 1, 3, 16)}
    return {**each, "288 in all": -(-288 // ranks), "1024 in all": 1024 // ranks}


def _low_latency_top_k(built_in: bool) -> dict[str, Sequence[int]]:
    most = {"9 to 15": range(9, 16), "16": [16]} if built_in else {"9 or 10": [9, 10], "11": [11]}
    return {"2": [2], "1": [1], "3 to 7": range(3, 8), "8": [8], **most}


def _traffic(ranks: int, row: Row, most: int, rng: Rng) -> dict[str, Any]:
    empty, silent = _senders(ranks)[row["senders"]]
    working = [rank for rank in range(ranks) if rank not in (*empty, *silent)]
    tokens = [0 if rank in empty else min(most, 40) for rank in range(ranks)]
    if row["senders"] == "equal":
        tokens = [most] * ranks
    if row["senders"] == "unequal":
        tokens = [int(rng.integers(most > 1, min(most, 41))) for _ in range(ranks)]
    tokens[_one_of(working, rng)] = most
    return {
        "tokens": tuple(tokens),
        "silent": tuple(silent),
        "unchosen": tuple(_receivers(ranks)[row["receivers"]]),
        "pattern": row["routing"],
        **{name: row[name] for name in ("busy_experts", "values", "weights", "offset")},
        **CALLS[row["calls"]],
    }


def _normal(ranks: int, built_in: bool, row: Row, rng: Rng) -> Normal:
    payload, cached = (_one_of(_payloads(row[name], built_in), rng) for name in ("payload", "cached_payload"))
    size = cases.element_bytes(payload)
    if row["hidden"] in ("the smallest", "the largest"):
        smallest, largest = (16, Normal.widest_row) if built_in else (ROW_STEP, WIDEST_ROW)
        hidden = (smallest if row["hidden"] == "the smallest" else largest) // size
    else:
        hidden = _one_of(HIDDEN[row["hidden"]], rng)
        # A row of float32 may have only half as many.
        hidden //= 2 if hidden * size > WIDEST_ROW else 1
    tuning = {
        name: tuple(_one_of(each, rng) for each in values) if name == "config" else _one_of(values, rng)
        for name, values in TUNING[row["tuning"]].items()
    }
    backward = cases.round_up(hidden, 8) if row["backward"] == "same width" else _one_of(BACKWARD[row["backward"]], rng)
    fields: dict[str, Any] = {
        **_traffic(ranks, row, _one_of(TOKENS[row["tokens"]], rng), rng),
        **tuning,
        **TOP_K_ARGUMENTS[row["topk_arguments"]],
        **BIASES[row.get("bias", "none")],
        **STREAMS[row["stream"]],
    }
    return Normal(
        **fields,
        local_experts=_one_of(LOCAL_EXPERTS[row["local_experts"]], rng),
        top_k=_one_of(TOP_K[row["top_k"]], rng),
        hidden=hidden,
        payload=payload,
        cached=cached,
        alignment=_one_of(ALIGNMENTS[row["alignment"]], rng),
        combine_weights=row["combine_weights"],
        combine_dtype=row.get("combine_dtype", "bfloat16"),
        backward_hidden=backward,
        own_buffer=row["buffer"] != "any",
    )


def _low_latency(ranks: int, built_in: bool, row: Row, rng: Rng) -> LowLatency:
    # The ranks times the capacity must be a multiple of 4.
    step = 4 // math.gcd(4, ranks)
    limit = 511 // step * step
    most = min(_one_of(LOW_LATENCY_TOKENS[row["tokens"]], rng), limit)
    fields: dict[str, Any] = {
        **_traffic(ranks, row, most, rng),
        **WAITS[row["wait"]],
        **STATISTICS[row.get("statistics", "none")],
    }
    return LowLatency(
        **fields,
        capacity=min(cases.round_up(most + _one_of(CAPACITIES[row["capacity"]], rng), step), limit),
        local_experts=_experts(ranks)[row["experts"]],
        top_k=_one_of(_low_latency_top_k(built_in)[row["top_k"]], rng),
        hidden=row["hidden"],
        payload=row["payload"],
        output=row["output"],
        twice=row["combines"] == 2,
    )


def _normal_is_cheap(tokens: str, hidden: str, top_k: str, backward: str, calls: str) -> bool:
    width = max(HIDDEN[hidden]) + TOP_K[top_k][-1] * 2
    width += 0 if backward == "none" else max(BACKWARD[backward]) or width
    return tokens == "past 16 bits" or TOKENS[tokens][-1] * width * (1 if calls == "one" else 2) <= _NORMAL_BUDGET


def _only_beside(name: str, slow: Sequence[str], kept: Mapping[str, Sequence[Any]]) -> Iterator[Rule]:
    """In the quick profile, slow classes meet only some classes of these parameters, and so need few rows."""

    def allows(others: Sequence[Any], own: str, other: Any) -> bool:
        return own not in slow or other in others

    return (Rule(_SLOW, functools.partial(allows, each), "cost", (name, other)) for other, each in kept.items())


def _low_latency_costs(hidden: Sequence[int]) -> Iterator[Rule]:
    """A dispatch returns experts times capacity times hidden elements, however few tokens there are."""
    few = ["2 to 6", "1"]
    narrow = {"hidden": hidden[:2], "routing": ["random", "holes", "one-expert", "runs"], "senders": _UNEVEN}
    yield from _only_beside("tokens", ["past 8 bits", "the most"], {**narrow, "top_k": ["2", "1"], "calls": ["one"]})
    yield from _only_beside("experts", ["16 on a rank"], {"tokens": few, "capacity": ["the least", "a few more"]})
    yield from _only_beside("experts", ["288 in all", "1024 in all"], {"tokens": few, "hidden": hidden[:2]})
    yield from _only_beside("experts", ["288 in all"], {"capacity": ["the least", "a few more"]})
    yield from _only_beside("experts", ["1024 in all"], {**narrow, "capacity": ["the least"], "calls": ["one"]})
    yield Rule(_SLOW, lambda tokens, top_k, hidden: tokens in few or top_k in ("2", "1") or hidden <= 4096, "cost")


def _payloads(name: str, built_in: bool) -> list[str]:
    return [each for each in PAYLOADS[name] if each not in (FORK_ONLY if built_in else BUILT_IN_ONLY)]


def _one_of(values: Sequence[T], rng: Rng) -> T:
    return values[int(rng.integers(len(values)))]
