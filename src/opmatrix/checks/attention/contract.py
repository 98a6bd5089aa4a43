"""Every call that a kernel of flashmask_attention accepts, as classes of values."""

from __future__ import annotations

import functools
import itertools
import math
from collections.abc import Callable
from dataclasses import replace
from typing import Any

from numpy.random import Generator

from opmatrix.checks.attention.cases import EDGE, FAMILIES, TRAINED, Case
from opmatrix.checks.attention.layouts import BROADCASTS, FUSED, LAYOUTS
from opmatrix.checks.attention.library import Route, routes
from opmatrix.checks.attention.numerics import matches_reference
from opmatrix.checks.attention.values import KINDS
from opmatrix.checks.contracts import Class, Contract, Row, Rule
from opmatrix.checks.failures import NotRun
from opmatrix.checks.model import Check, pairwise
from opmatrix.checks.subject import Subject
from opmatrix.reference.attention import SINK_TYPES

# Each size that a kernel is compiled for, and sizes that it pads. With a stroke, of q and k, then of v.
_DIMS = ["64", "128", "8", "96", "120", "192", "256", "192/128"]
_OWN_DIMS = {"FA4": ["128/64", "128/96", "64/128", "512", "576/512"], "FA2": ["32", "160", "224", "248"]}

# Whether it is causal, and its columns.
_FORMS = {
    "causal, 1 column": (True, 1),
    "causal, 2 columns": (True, 2),
    "2 columns": (False, 2),
    "4 columns": (False, 4),
    "none": (False, 0),
    "causal only": (True, 0),
    "window": (False, 0),
    "causal window": (True, 0),
}
_SHORT, _SAME, _SEVERAL = "2 to 62", "as many as queries", "several tiles"
_STEPS = {"just under a tile edge": -1, "on a tile edge": 0, "just over a tile edge": 1}
_LENGTHS = [_SHORT, "1", *_STEPS, _SEVERAL]
_GROUPS = {"1": 1, "2": 2, "no power of two": 3, "4": 4}
_BATCH, _HEADS, _QUERIES, _KEYS = "batch past 255", "heads past 255", "queries past 4,096", "keys past 4,096"
_SCALES: dict[str, list[float | None]] = {
    "default": [None],
    "small": [2.0**-6, 0.03],
    "large": [0.3, 0.5],
    "1 or more": [1.0, 2.0],
}
_SAMPLED_ROWS = 128

# "all-gaps" has the gaps of the first two.
_LAYOUTS = [layout for layout in LAYOUTS if layout not in ("batch-gaps", "row-gaps", "one-number")]
_CLASSES: dict[str, list[Class]] = {
    "mask": [*_FORMS],
    "group": [*_GROUPS],
    "dtype": ["bfloat16", "float16"],
    "sink": ["none", *SINK_TYPES],
    "deterministic": [False, True],
    "queries": [*_LENGTHS],
    "keys": [_SAME, *_LENGTHS],
    "batch": ["1", "several"],
    "kv_heads": ["1", "several"],
    "large": ["nothing", _BATCH, _HEADS, _QUERIES, _KEYS],
    "mask_heads": ["1", "each key head", "each query head"],
    "idle": ["nothing", "batch", "head"],
    "block_mask": [False, True],
    "softmax_scale": [*_SCALES],
    "lse": [True, False],
    "frozen": ["nothing", "q", "k", "q k", "k v", "learnable_sink"],
    # Scores so large as those of "sunken" loosen every bound, and "aligned" shows what "positive" does.
    "values": [kind for kind in KINDS if kind not in ("sunken", "positive")],
    "fused": [*FUSED],
    "q_layout": [*_LAYOUTS],
    "k_layout": [*_LAYOUTS],
    "v_layout": [*_LAYOUTS],
    "dout_layout": [*_LAYOUTS, "one-number"],
    "mask_layout": [*_LAYOUTS],
}

_OUTSIDE = {
    "dropout, the seed arguments and training=False": "FA2 only, and random: options/dropout* have one shape each",
    "rng_name, name": "they choose a random stream, and label a static graph",
    "group": "context parallelism needs several GPUs",
    "use_varlen, flash_attention, the facade and its padding of v, _flash_attn_fwd and _flash_attn_bwd": (
        "they belong to other functions than the one that opmatrix loads"
    ),
    "other head dimensions": "FA4 compiles anew for each, so only dims/every-size in the full profile has them",
    "other groups of heads": "FA4 compiles anew for each",
    "no queries, no keys or no batch": "the reference has no empty tensors, and FA4 says nothing of them",
    "softmax_scale below 1/64 or above 2": "gradients would leave float16",
    "indices outside 0 to queries, and spans that overlap or are reversed": "the kernels disagree about them",
    "two large counts at once": "the fixed checks under large/ and huge/ have some",
    "a gradient that arrives through lse": "the kernels drop it",
    "options that only flash_mask's fallback has": "they are the built-in's: check them with --provider paddle",
    "FA3 without a mask": "Paddle sends it to another operator, which picks its kernel where Python cannot see",
}


def _has_indices(mask: str) -> bool:
    return _FORMS[mask][1] > 0


def _is_long(length: str) -> bool:
    return length not in (_SHORT, "1")


# Whether a class is more than the least, and not just the large count itself.
_GROWN: dict[str, Callable[[str, Any], bool]] = {
    "dims": lambda large, dims: max(_dims(dims)) > 128,
    "queries": lambda large, queries: large not in (_QUERIES, _KEYS) and _is_long(queries),
    "keys": lambda large, keys: large in (_QUERIES, _KEYS) if keys == _SAME else large != _KEYS and _is_long(keys),
    "batch": lambda large, batch: large != _BATCH and batch != "1",
    "kv_heads": lambda large, kv_heads: large != _HEADS and kv_heads != "1",
    "group": lambda large, group: large != _HEADS and group != "1",
    "deterministic": lambda large, deterministic: deterministic,
}
# On a CPU, the quick profile has a large count only with these classes of the longest lists.
_BESIDE_LARGE = {
    "dims": ["64", "128", "256"],
    "values": ["normal", "aligned", "aimed"],
    "fused": ["separate", "qkv"],
    **{f"{name}_layout": ["contiguous", "all-gaps", "transposed"] for name in ("q", "k", "v", "dout", "mask")},
}


def _cost_rule(one: str, other: str) -> Rule:
    """Beside a large count, one other size may be more than the least. So these rules shut out no pair."""

    def allows(large: str, first: str, second: str) -> bool:
        return large == "nothing" or not (_GROWN[one](large, first) and _GROWN[other](large, second))

    return Rule(f"a large count, with more than the least of {one} and {other}", allows, "cost", ("large", one, other))


_RULES = [
    Rule("a window needs equal lengths", lambda mask, keys: "window" not in mask or keys == _SAME),
    Rule("a large batch has several entries", lambda large, batch: (large, batch) != (_BATCH, "1")),
    Rule(
        "many heads are several key heads, or one group of 259",
        lambda large, kv_heads, group: large != _HEADS or kv_heads != "1" or group == "no power of two",
    ),
    Rule("the queries cannot be both many and few", lambda large, queries: large != _QUERIES or _is_long(queries)),
    Rule(
        "the keys cannot be both many and few",
        lambda large, queries, keys: large != _KEYS or _is_long(queries if keys == _SAME else keys),
    ),
    Rule(
        "without indices, there is no layout of indices to choose",
        lambda mask, mask_layout: _has_indices(mask) or mask_layout == "contiguous",
    ),
    Rule(
        "without indices there is no mask for a head", lambda mask, mask_heads: _has_indices(mask) or mask_heads == "1"
    ),
    Rule("only indices make a part idle", lambda mask, idle: _has_indices(mask) or idle == "nothing"),
    Rule(
        "a mask for each head needs several heads",
        lambda mask_heads, kv_heads, group: (
            {"each key head": kv_heads, "each query head": group}.get(mask_heads) != "1"
        ),
    ),
    Rule(
        "an idle batch entry or head needs a busy one, with a mask of its own",
        lambda idle, batch, mask_heads, mask_layout: (
            (idle, batch) != ("batch", "1")
            and (idle, mask_heads) != ("head", "1")
            and (idle, mask_layout) not in [("batch", "same-for-batch"), ("head", "same-for-heads")]
        ),
    ),
    Rule(
        "block_mask needs indices and 128 dimensions, and is not deterministic",
        lambda block_mask, mask, dims, deterministic: (
            not block_mask or (_has_indices(mask) and dims == "128" and not deterministic)
        ),
    ),
    Rule("a call without a sink cannot freeze it", lambda frozen, sink: frozen != "learnable_sink" or sink != "none"),
    *(
        Rule(
            f"a fused {name} has no layout of its own",
            lambda fused, layout, name=name: name not in FUSED[fused] or layout == "contiguous",
            parameters=("fused", f"{name}_layout"),
        )
        for name in "qkv"
    ),
    Rule(
        "a v that lies in k is no wider, and is frozen with it",
        lambda fused, dims, frozen: (
            fused != "v-in-k" or (dims != "64/128" and ("k" in frozen.split()) == ("v" in frozen.split()))
        ),
    ),
]
# What some kernel lacks, perhaps only for some head dimensions and masks.
_OPTIONS = ["sink", "softmax_scale", "deterministic", "block_mask", "mask_heads", "frozen", "mask_layout", "keys"]


@functools.cache
def contract(route: Route, on_cpu: bool = False) -> Contract:
    classes: dict[str, list[Class]] = {"dims": [*_DIMS, *_OWN_DIMS.get(route.kernel, ["160", "248"])], **_CLASSES}
    rules = [*_RULES, *(_kernel_rule(route, option) for option in _OPTIONS)]
    whole = Contract("flashmask_attention", classes, build, rules)
    classes = {name: [each for each in own if whole.completed({name: each})] for name, own in classes.items()}
    if route.kernel == "FA4":
        why = "FA4 may run a kernel that was compiled for other strides of 0: see reports/broadcast-strides"
        names = [name for name in classes if name.endswith("_layout")]
        rules += [Rule(why, lambda layout: layout not in BROADCASTS, "defect", (name,)) for name in names]
    rules += [*(_rules_for_a_cpu() if on_cpu else []), *(_cost_rule(*two) for two in itertools.combinations(_GROWN, 2))]
    return replace(
        whole,
        classes=classes,
        rules=rules,
        compiled=["dims", "mask", "group", "dtype", "sink", "deterministic"],
        outside=_OUTSIDE,
        # One query or one key leaves so little to get wrong that no other pair should depend on such a row.
        costly={"large": classes["large"][1:], "queries": ["1"], "keys": ["1"]},
    )


def _rules_for_a_cpu() -> list[Rule]:
    why = "a CPU is slow at large counts"
    just_over = "just over a tile edge"
    lengths = {_QUERIES: ([just_over], [_SHORT]), _KEYS: ([_SHORT, "1"], [just_over])}
    short = ([_SHORT], [_SHORT, _SAME])
    return [
        Rule(why, lambda large, group: large != _BATCH or _GROUPS[group] <= 2, "cost"),
        Rule(why, lambda large, queries: large == "nothing" or queries in lengths.get(large, short)[0], "cost"),
        Rule(why, lambda large, keys: large == "nothing" or keys in lengths.get(large, short)[1], "cost"),
        *(
            Rule(why, lambda large, each, kept=kept: large == "nothing" or each in kept, "cost", ("large", name))
            for name, kept in _BESIDE_LARGE.items()
        ),
    ]


def _kernel_rule(route: Route, option: str) -> Rule:
    """From what the route says that it lacks, so that this is written down once."""

    @functools.cache
    def allows(dims: str, mask: str, value: Any) -> bool:
        (dim, value_dim), has_indices = _dims(dims), _has_indices(mask)
        fields: dict[str, Any] = {
            "sink": {"sink": True, "sink_dtype": value} if value != "none" else {},
            "softmax_scale": {"softmax_scale": None if value == "default" else 0.5},
            "block_mask": {"block_mask": value and has_indices and dims == "128"},
            "mask_heads": {"heads": 2, "mask_heads": 2} if value == "each query head" else {},
            "frozen": {"frozen": () if value == "nothing" else ("q",)},
            "keys": {} if value == _SAME or "window" in mask else {"keys": 1},
        }.get(option, {option: value})
        window = 1 if "window" in mask else None
        return not route.lacks(
            Case(mask=_families(mask)[0], dim=dim, value_dim=value_dim, window_size=window, **fields)
        )

    why = f"{route.kernel} has not every {option} for every head dimension and mask"
    return Rule(why, allows, parameters=("dims", "mask", option))


def build(row: Row, rng: Generator) -> Case:
    """Every case runs both passes, with every gradient, and then forward alone. So each pair meets each pass."""
    (dim, value_dim), large, group = _dims(row["dims"]), row["large"], _GROUPS[row["group"]]
    several = [row["batch"], row["kv_heads"]].count("several")
    roomy = large == "nothing" and 2**several * group * dim <= 256
    batch, kv_heads = (
        1 if row[name] == "1" else 2 + int(roomy and rng.random() < 0.5) for name in ("batch", "kv_heads")
    )
    if large == _BATCH:
        batch = int(rng.integers(257, 261))
    elif large == _HEADS:
        kv_heads, group = (1, 259) if kv_heads == 1 else (math.ceil(257 / group), group)
    has_long_queries = large == _QUERIES or (large == _KEYS and row["keys"] == _SAME)
    queries = _length(row["queries"], rng, roomy, has_long_queries, large != "nothing")
    keys = queries if row["keys"] == _SAME else _length(row["keys"], rng, roomy, large == _KEYS, large != "nothing")
    sink, scales = row["sink"] != "none", _SCALES[row["softmax_scale"]]
    can_sample = not (sink or row["block_mask"] or row["dout_layout"] == "one-number")
    return Case(
        queries,
        keys,
        str(rng.choice(_families(row["mask"], is_oblong=max(queries, keys) > 4 * min(queries, keys)))),
        batch=batch,
        heads=kv_heads * group,
        kv_heads=kv_heads,
        mask_heads={"1": 1, "each key head": kv_heads, "each query head": kv_heads * group}[row["mask_heads"]],
        dim=dim,
        value_dim=None if value_dim == dim else value_dim,
        softmax_scale=scales[rng.integers(len(scales))],
        window_size=_window(keys, rng) if "window" in row["mask"] else None,
        sink=sink,
        sink_dtype=row["sink"] if sink else "bfloat16",
        frozen=tuple(name for name in TRAINED if name in row["frozen"].split()),
        inference=large not in (_BATCH, _HEADS),
        sampled=_SAMPLED_ROWS if can_sample and min(queries, keys) > 4096 else 0,
        **{name: row[name] for name in ("values", "dtype", "deterministic", "idle", "block_mask", "lse", "fused")},
        **{name: each for name, each in row.items() if name.endswith("_layout")},
    )


def _dims(name: str) -> tuple[int, int]:
    dim, _, value_dim = name.partition("/")
    return int(dim), int(value_dim or dim)


def _families(form: str, *, is_oblong: bool = False) -> list[str]:
    """The paper's families are square, and would hide nearly all of an oblong matrix."""
    alike = [name for name, family in FAMILIES.items() if (family.causal, family.columns) == _FORMS[form]]
    fitting = [name for name in alike if name.startswith(("any", "none")) or name in ("full", "causal", "requests")]
    return fitting if is_oblong else [name for name in alike if name != "all-hidden"]


def _length(name: str, rng: Generator, roomy: bool, is_large: bool, beside_large: bool) -> int:
    if name in _STEPS:
        tiles = 66 if is_large else 1 if beside_large else int(rng.choice([2, 3, 4] if roomy else [1, 1, 2]))
        return tiles * EDGE + _STEPS[name]
    if name == _SEVERAL:
        tiles = 64 if is_large else int(rng.integers(4, 7)) if roomy else 2
        return tiles * EDGE + int(rng.integers(2, 8 if beside_large else EDGE - 1))
    return 1 if name == "1" else int(rng.integers(2, 9 if beside_large else EDGE - 1))


def _window(keys: int, rng: Generator) -> int | tuple[int, int]:
    left, right = (int(side) for side in rng.choice([0, 1, EDGE - 1, EDGE, keys // 3, keys - 1, keys + 5], 2))
    return left if rng.random() < 0.5 else (left, right)


def newest(subject: Subject) -> Route:
    return routes(subject)[-1]


def _fa2_beside_fa3(subject: Subject) -> Route:
    if len(ways := routes(subject)) == 1:
        raise NotRun("only Paddle's built-in on Hopper has a second kernel")
    return ways[0]


def _pairs(id: str, route: Callable[[Subject], Route]) -> Check:
    """Each kernel has rows of its own: of shared ones, it could take only a part."""
    return pairwise(
        id,
        lambda trial, case: matches_reference(trial, case, [route(trial.subject)]),
        Case,
        lambda subject: contract(route(subject), subject.device == "cpu"),
    )


CHECKS = [
    _pairs("pairs/flashmask_attention", newest),
    replace(_pairs("pairs/fa2-on-hopper", _fa2_beside_fa3), profile="full", quick_on_gpus=True),
]
