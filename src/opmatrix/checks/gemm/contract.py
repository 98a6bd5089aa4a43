"""What DeepGEMM's four FP8 products accept, from csrc/apis, the heuristics and the kernels' assertions at 2.5.0."""

from __future__ import annotations

import re
from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from opmatrix.checks.contracts import Class, Contract, Row, Rule
from opmatrix.checks.gemm import defects
from opmatrix.checks.gemm.cases import ALIGNMENT, Case
from opmatrix.checks.gemm.library import Library
from opmatrix.checks.subject import Subject
from opmatrix.reference.quantise import BLOCK, NARROW_BLOCK

LONG, LONG_K = 2**16 + 64, 2**16 + 128
# Each class of sizes, and its members. The edges are those of the tiles, of a word of packed scales, of the longest
# pipeline, and of 8 and 16 bits.
_Sizes = Mapping[str, Sequence[int]]


def _sizes(*classes: int | range) -> _Sizes:
    members = [each if isinstance(each, range) else [each] for each in classes]
    return {f"{each[0]}" + f"-{each[-1]}" * (len(each) > 1): each for each in members}


_ROWS = _sizes(128, 1, range(2, 17), range(17, 33), range(33, 65), 127, range(129, 256), range(257, 321), LONG)
_N = _sizes(128, 8, range(16, 49, 16), 64, 120, range(136, 185, 8), range(192, 385, 64), 2176)
_K = _sizes(
    128,
    16,
    range(32, 113, 16),
    range(144, 241, 16),
    range(256, 513, 128),
    range(528, 625, 16),
    range(768, 1537, 128),
    4224,
)
_SIDES = _sizes(128, range(16, 33, 16), range(48, 113, 16), range(144, 241, 16), range(256, 385, 128))
_GROUPED = {"rows": _ROWS, "n": _N, "k": _K, "groups": _sizes(range(3, 6), 1, 2, 257)}
_SIZES: dict[str, dict[str, _Sizes]] = {
    "dense": {"m": {**_ROWS, **_sizes(0)}, "n": {**_N, **_sizes(LONG)}, "k": {**_K, **_sizes(LONG_K, 0)}},
    "contiguous": _GROUPED,
    "masked": _GROUPED,
    "k-grouped": {
        "m": _SIDES,
        "n": _SIDES,
        "k": _sizes(128, range(32, 97, 32), range(256, 385, 128), 512, 640, 4224, LONG_K),
        "groups": _sizes(range(3, 6), 1, 2, 127, 128, 257),
    },
}
# Which of the groups have work.
_BUSY = {
    "all": np.s_[:],
    "not the first": np.s_[1:],
    "not the last": np.s_[:-1],
    "every other": np.s_[::2],
    "only the first": np.s_[:1],
    "only the last": np.s_[-1:],
    "none": np.s_[:0],
}
_VALUES = ("integers", "every-code", "saturated", "wide-scales", "normal", "tiny", "huge", "zeros")
_KNOBS: dict[str, dict[Class, int]] = {
    # With few SMs, a small product gets the wide tiles, the multicast and the many waves of a large one.
    "num_sms": {"2": 2, "7": 7},
    "pdl": {"on": True},
    "tc_util": {"50": 50},
    "ignore_compile_dims": {"on": True},
    "block_size_multiple_of": {"64": 64},
}


class _Work(NamedTuple):
    # Of the largest tensor.
    elements: float
    products: float

    def is_within(self, limit: _Work) -> bool:
        return self.elements <= limit.elements and self.products <= limit.products


_QUICK, _MOST = _Work(2**21, 2**25), _Work(2**27, 2**35)
_SAMPLED_FROM = 2**18
_OUTSIDE = {
    "FP4 operands, and the bfloat16, cuBLASLt, einsum and MQA functions": "only FP8 products are modelled",
    "N that is no multiple of 8, and K that is no multiple of 16": "only padded rows allow them",
    "on Blackwell, scales for other than 1 row of A, or 1 or 128 rows of B": "the reference has no such blocks",
    "the fork's bias in a grouped call, in another form than nt, or beside c": "its source for these was not found",
    "NaN or infinity in a row that has work": "no bound exists",
    "an expert's weights with a side past 2^16, beside other options": "only the cases in long/ have them",
    "more than 257 groups": "no caller has that many experts on one GPU",
}


def contract(call: str, subject: Subject) -> Contract:
    library = Library(subject)
    name = library.names(call)[0]
    classes: dict[str, Sequence[Class]] = {size: list(each) for size, each in _SIZES[call].items()}
    classes |= {"values": _VALUES, **_classes(call, library), "again": ("no", "refilled", "moved")}
    classes |= {knob: ("default", *values) for knob, values in _KNOBS.items()}
    rules = [rule for rule in _rules(call, library) if set(rule.parameters) <= set(classes)]
    costly = {
        size: [name for name, members in each.items() if members[0] > (100 if size == "groups" else 2000)]
        for size, each in _SIZES[call].items()
    } | {"again": ["refilled", "moved"]}
    whole = Contract(name, classes, partial(_case, call, library), rules, outside=_OUTSIDE, costly=costly)
    return whole.without_declined(lambda case: library.fitted(case, library.names(case.task, case.form)[0]))


def _classes(call: str, library: Library) -> dict[str, Sequence[Class]]:
    def on_blackwell(*classes: Class) -> tuple[Class, ...]:
        return classes if library.blackwell else ()

    views, whole = ("plain", "offset", "gaps"), ("plain", "offset")
    common: dict[str, Sequence[Class]] = {"compiled_dims": ("default", "none", "mnk")}
    if call != "dense":
        common["busy"] = list(_BUSY)
    if library.blackwell:
        common["widths"] = ("128", "32", *(() if call == "k-grouped" else ("128 and 32", "32 and 128")))
    if call == "k-grouped":
        return common | {"add": ("in-place", "c"), "recipe": ("default", "triple"), **dict.fromkeys("abcd", whole)}
    common |= {
        "a_scales": (*on_blackwell("packed"), "column-major", "row-major", *(() if library.blackwell else ("gaps",))),
        "b_scales": (*on_blackwell("packed"), "blocks", "transposed-blocks"),
        "recipe": ("default", "triple", "split"),
        "disable_ue8m0_cast": (False, True),
    }
    if call == "dense" or library.blackwell:
        common["b_scales"] = (*common["b_scales"], "rows", "transposed-rows")
    if call == "dense":
        return common | {
            "add": ("nothing", "in-place", "c", *on_blackwell("bias")),
            "output": ("bfloat16", "float32"),
            "form": ("nt", "nn", "tn", "tt"),
            **dict.fromkeys("ab", (*views, *on_blackwell("transposed"))),
            **dict.fromkeys("cd", views),
        }
    alignments = ("default", *(("32", "144", "240") if library.blackwell else ("64", "256")))
    if call == "masked":
        return common | {
            "capacity": ("whole tiles", "4 rows more", "a tile more", "the rows alone"),
            "expected_m": ("average", "1", "capacity", "past the capacity"),
            **({"alignment": alignments} if library.blackwell else {}),
            **dict.fromkeys("abd", whole),
        }
    return common | {
        "alignment": alignments,
        "order": ("by group", "shuffled", "ends", "ends and a hint"),
        "end": ("padded", "spare tile", "cut"),
        "form": ("nt", "nn"),
        **dict.fromkeys("ad", views),
        "b": (*whole, *on_blackwell("transposed")),
    }


def _rules(call: str, library: Library) -> list[Rule]:
    """A rule that names a parameter which the call lacks is not for that call."""
    sizes = _SIZES[call]
    rules = [
        Rule("c needs a float32 d", lambda add, output: add in ("nothing", "bias") or output == "float32"),
        Rule("only a separate c has a layout of its own", lambda add, c: add == "c" or c == "plain"),
        Rule("a bias is for the nt form", lambda add, form: add != "bias" or form == "nt"),
        Rule("one group is busy, or none", lambda groups, busy: groups != "1" or busy in ("all", "none")),
        Rule("the nn form takes no hint", lambda order, form: order != "ends and a hint" or form == "nt"),
        Rule("a recipe of three numbers has one width", lambda recipe, widths: recipe != "triple" or " " not in widths),
    ]
    if call == "contiguous":
        in_steps = [name for name, members in _N.items() if any(n % 16 == 0 for n in members)]
        on_16_bytes = Rule(
            "rows start on 16 bytes", lambda n, form, b: n in in_steps or (form == "nn") == (b == "transposed")
        )
        rules += [on_16_bytes] * library.blackwell
    if call == "k-grouped":
        why = "each K is a multiple of the scales' width"
        rules += [Rule(why, lambda k, widths: k != "32-96" or widths == "32")]
        rules += [] if library.blackwell else [Rule(why, lambda k: k != "32-96")]
    rules += _blackwell_rules(call) if library.blackwell else _HOPPER_RULES
    if library.subject.capability:
        rules += defects.rules(call, library, sizes)

    def least(*chosen: str) -> dict[str, int]:
        return {size: sizes[size][each][0] for size, each in zip(sizes, chosen, strict=True)}

    def is_quick(*chosen: str) -> bool:
        """A size that is costly by itself goes with small ones."""
        small = {"groups": 3, "k": BLOCK if call == "k-grouped" else 32, "m": 48}
        is_alone = sum(value > small.get(size, 33) for size, value in least(*chosen).items()) < 2
        return is_alone or _work(call, least(*chosen)).is_within(_QUICK)

    return [
        *rules,
        Rule(
            "the tensors would be too large for any profile",
            lambda *chosen: _work(call, least(*chosen)).is_within(_MOST),
            "size",
            (*sizes,),
        ),
        Rule("two such sizes together are left to the full profile", is_quick, "cost", (*sizes,)),
    ]


_HOPPER_RULES = [
    Rule("Hopper has a float32 d only with c", lambda add, output: add != "nothing" or output == "bfloat16"),
    Rule(
        "Hopper takes B's scales by row with c, and by block without",
        lambda add, b_scales: (add == "nothing") == b_scales.endswith("blocks"),
    ),
]


def _blackwell_rules(call: str) -> list[Rule]:
    long = str(LONG_K)
    rules = [
        Rule(
            "without the cast, Blackwell needs packed scales",
            lambda disable_ue8m0_cast, a_scales, b_scales: not disable_ue8m0_cast or a_scales == b_scales == "packed",
        ),
        Rule(
            "a row of float32 scales must fit in shared memory to be packed",
            lambda k, widths, a_scales, b_scales: k != long or widths == "128" or a_scales == b_scales == "packed",
        ),
    ]
    if call == "k-grouped":
        rules.append(Rule("the scales of at most 128 groups can be packed", lambda groups: groups != "257"))
    return rules


def _work(call: str, size: Mapping[str, int]) -> _Work:
    """Roughly, where one group has the size of its class and the others are small."""
    n, k, groups = size["n"], size["k"], size.get("groups", 1)
    if call == "k-grouped":
        depth = k + BLOCK * (groups - 1)
        return _Work(max(groups * size["m"] * n, max(size["m"], n) * depth), size["m"] * n * depth)
    busy = size["m"] if call == "dense" else size["rows"]
    rows = busy if call == "dense" else _whole_tiles(busy, {})
    rows = rows * groups if call == "masked" else rows + BLOCK * (groups - 1)
    return _Work(max(rows * max(n, k), groups * n * k), (busy + 8 * (groups - 1)) * n * k)


def _case(call: str, library: Library, row: Row, rng: np.random.Generator) -> Case:
    members = {name: _members(call, library, name, row) for name in _SIZES[call]}
    is_costly = not _work(call, {name: each[-1] for name, each in members.items()}).is_within(_QUICK)
    size = {name: each[0] if is_costly else int(rng.choice(each)) for name, each in members.items()}
    widths = [int(width) for width in re.findall(r"\d+", row.get("widths", "128"))]
    settings = {knob: values[row[knob]] for knob, values in _KNOBS.items() if row[knob] != "default"}
    if row.get("alignment", "default") != "default":
        settings[ALIGNMENT] = int(row["alignment"])
    if call == "k-grouped" and widths == [NARROW_BLOCK]:
        settings[ALIGNMENT] = NARROW_BLOCK
    fields: dict[str, Any] = {
        "n": size["n"],
        "values": row["values"],
        "widths": (widths[0], widths[-1]),
        "settings": tuple(settings.items()),
        "compiled_dims": {"default": None, "none": ""}.get(row["compiled_dims"], row["compiled_dims"]),
        "no_cast": row.get("disable_ue8m0_cast", False),
        "repeats": 1 + (row["again"] != "no"),
        "sampled": _work(call, size).elements > _SAMPLED_FROM,
    }
    names = {"a_scales": "scales", **{tensor: f"{tensor}_layout" for tensor in "abcd"}}
    for name in ("add", "output", "form", "recipe", "again", "b_scales", *names):
        if row.get(name, "no") not in ("no", "nothing", "default", "plain"):
            fields[names.get(name, name)] = row[name]
    if call == "dense":
        return Case(call, size["m"], k=size["k"], **fields)

    # One busy group has the size of the class, and the others any that is small.
    busy = np.arange(size["groups"])[_BUSY[row["busy"]]]
    wanted, step = (size["k"], widths[0]) if call == "k-grouped" else (size["rows"], 1)
    groups = np.zeros(size["groups"], int)
    groups[busy] = step * rng.integers(1, min(wanted, 3 * BLOCK if len(busy) < 8 else step + 16) // step + 1, len(busy))
    groups[rng.permutation(busy)[:1]] = wanted
    fields["groups"] = tuple(groups.tolist())
    if call == "k-grouped":
        return Case(call, size["m"], output="float32", **fields)
    if call == "masked":
        m = _whole_tiles(wanted, settings) + {"4 rows more": 4, "a tile more": BLOCK}.get(row["capacity"], 0)
        m = wanted if row["capacity"] == "the rows alone" else m
        hint = {"1": 1, "capacity": m, "past the capacity": 2 * m + 1}.get(row["expected_m"])
        return Case(call, m, k=size["k"], hint=hint, **fields)
    order = row["order"].removeprefix("by group").removesuffix(" and a hint")
    case = Case(call, BLOCK * (row["end"] == "spare tile"), k=size["k"], order=order, cut=row["end"] == "cut", **fields)
    return replace(case, hint=wanted) if row["order"] == "ends and a hint" else case


def _whole_tiles(rows: int, settings: Mapping[str, int]) -> int:
    """Tiles have at most 128 rows on Hopper, and on Blackwell as many as the alignment."""
    return max(rows + -rows % tile for tile in (BLOCK, settings.get(ALIGNMENT, BLOCK)))


def _members(call: str, library: Library, name: str, row: Row) -> Sequence[int]:
    """Those that the row's layouts allow."""
    members = _SIZES[call][name][row[name]]
    is_turned = call == "contiguous" and (row["form"] == "nn" or row["b"] == "transposed")
    step = {"n": 16 if is_turned else 1, "m": 4 if defects.lays_out_anew(library, row.get("a_scales")) else 1}
    return [member for member in members if member % step.get(name, 1) == 0] or members
