"""What a case can say: the shapes of the call, the layout of each tensor, and the library's settings."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

from opmatrix.checks.gemm.values import KINDS
from opmatrix.checks.model import fields_to_show
from opmatrix.reference.gemm import refuse_if_too_large
from opmatrix.reference.quantise import BLOCK, NARROW_BLOCK

_MOST_GROUPS = 1024
_MOST_REPEATS = 1000
# In a tensor of a sampled case.
_MOST_ELEMENTS = 2**32
# What each `set_NAME` of the library may be given here. The first is its default, where 0 is every SM.
SETTINGS: dict[str, Sequence[int]] = {
    "num_sms": range(1024),
    "tc_util": range(100, 0, -1),
    "pdl": (False, True),
    "ignore_compile_dims": (False, True),
    "block_size_multiple_of": (1, 16, 32, 64, 128),
    "mk_alignment_for_contiguous_layout": (BLOCK, *range(16, 257, 16)),
}
ALIGNMENT = "mk_alignment_for_contiguous_layout"
_LAYOUTS = ("", "offset", "gaps")
_CHOICES: dict[str, Sequence[object]] = {
    "call": ("dense", "contiguous", "masked", "k-grouped"),
    "values": tuple(KINDS),
    "scales": ("production", "row-major", "column-major", "transposed", "packed", "gaps"),
    "b_scales": ("", "rows", "transposed-rows", "blocks", "transposed-blocks", "packed"),
    "add": ("", "c", "in-place", "bias"),
    "output": ("bfloat16", "float32"),
    "form": ("nt", "nn", "tn", "tt"),
    **dict.fromkeys(("a_layout", "b_layout"), (*_LAYOUTS, "transposed")),
    **dict.fromkeys(("c_layout", "d_layout"), _LAYOUTS),
    "widths": [(a, b) for a in (BLOCK, NARROW_BLOCK) for b in (BLOCK, NARROW_BLOCK)],
    "recipe": ("", "triple", "split"),
    "compiled_dims": (None, "", "m", "n", "k", "mn", "mk", "nk", "mnk"),
    "order": ("", "shuffled", "ends"),
    "again": ("", "refilled", "moved"),
    **dict.fromkeys(("strided", "b_blocks", "no_cast", "cut", "sampled"), (False, True)),
}


@dataclass(frozen=True)
class Case:
    """What the fields mean for each call:

    call        m                          groups
    dense       rows                       (none)
    contiguous  rows of -1 at the end      the rows of each group
    masked      rows that a group can hold the rows of each group
    k-grouped   rows                       the K of each group; k is not used

    `scales` is their layout: "row-major", A's "column-major" or with "gaps", B's "transposed", or both "packed" as
    UE8M0. "production" is what real callers pass: packed on Blackwell, and column-major elsewhere. On Blackwell, B's
    float32 scales come one for each row, or with `b_blocks` one for each block, which some builds cannot pack.
    `add` is a separate "c", a c that is d ("in-place"), or a "bias".
    """

    call: str = "dense"
    m: int = 0
    n: int = 128
    k: int = 128
    groups: tuple[int, ...] = ()
    values: str = "integers"
    scales: str = "production"
    add: str = ""
    output: str = "bfloat16"
    form: str = "nt"
    # a, b and d are the first columns of wider tensors.
    strided: bool = False
    # The calls in all.
    repeats: int = 1
    b_blocks: bool = False
    # In place of what `scales` and `b_blocks` say of B.
    b_scales: str = ""
    # Later rows of a tensor ("offset"), later columns ("gaps"), or on Blackwell stored the other way round.
    a_layout: str = ""
    b_layout: str = ""
    c_layout: str = ""
    d_layout: str = ""
    # The columns that share a scale, in A and in B.
    widths: tuple[int, int] = (BLOCK, BLOCK)
    # Given even where it is the default: as `recipe`, or as `recipe_a` and `recipe_b`.
    recipe: str = ""
    compiled_dims: str | None = None
    # disable_ue8m0_cast
    no_cast: bool = False
    # Pairs of a name in SETTINGS and its value.
    settings: tuple[tuple[str, int], ...] = ()
    # A contiguous call's tiles are "shuffled", or it is given the groups' "ends" in place of each row's group.
    order: str = ""
    # A contiguous call's last group has no padding.
    cut: bool = False
    # expected_m. By default the average in a masked call.
    hint: int | None = None
    # Every other call has new data: in the same tensors ("refilled"), or in other layouts ("moved").
    again: str = ""
    # Only some rows and columns of d are held to the reference.
    sampled: bool = False

    def __post_init__(self) -> None:
        for name, valid in _CHOICES.items():
            _need(getattr(self, name) in valid, f"{name} must be one of {', '.join(map(repr, valid))}")
        sizes = (self.m, self.n, self.k, self.repeats, self.hint or 0, *self.groups)
        _need(all(type(size) is int and size >= 0 for size in sizes), "sizes must be whole numbers, none negative")
        _need(
            1 + bool(self.again) <= self.repeats <= _MOST_REPEATS,
            f"repeats must be from 1 (2 with again) to {_MOST_REPEATS}",
        )
        _need(self.n > 0 and self.n % 8 == 0, "n must be a positive multiple of 8")
        _need(self.k % 16 == 0, "k must be a multiple of 16")
        _need(self.hint != 0, "hint must be positive")
        _need(not self.accumulates or self.output == "float32", "adding to c needs a float32 output")
        for name, value in self.settings:
            _need(
                value in SETTINGS.get(name, ()), f"settings must be pairs of a value and one of {', '.join(SETTINGS)}"
            )
        _need(self.recipe != "triple" or len(set(self.widths)) == 1, "a triple has one width")
        _need(self.call == "contiguous" or not (self.order or self.cut), "order and cut are for contiguous calls")
        self._check_dense() if self.call == "dense" else self._check_grouped()
        self._check_size()

    def __repr__(self) -> str:
        shown = fields_to_show(self, "m", "n", "k")
        return f"Case({', '.join(f'{name}={value!r}' for name, value in shown.items())})"

    @property
    def is_empty(self) -> bool:
        """Whether nothing is multiplied."""
        rows = self.m if self.call in ("dense", "k-grouped") else sum(self.groups)
        return not (rows and (sum(self.groups) if self.call == "k-grouped" else self.k))

    @property
    def accumulates(self) -> bool:
        return self.add in ("c", "in-place")

    @property
    def task(self) -> str:
        """The call, but "accumulate" for a dense one with c: the first generation has another function for that."""
        return "accumulate" if self.call == "dense" and self.accumulates else self.call

    @property
    def scales_of_b(self) -> str:
        """As `b_scales` would say it."""
        unit = "rows" if self.accumulates or not self.b_blocks else "blocks"
        return self.b_scales or {"packed": "packed", "transposed": f"transposed-{unit}"}.get(self.scales, unit)

    @property
    def b_scales_per_row(self) -> bool:
        return not self.scales_of_b.endswith("blocks")

    @property
    def layouts(self) -> tuple[str, ...]:
        return self.a_layout, self.b_layout, self.c_layout, self.d_layout

    @property
    def keywords(self) -> dict[str, Any]:
        """Those that are no tensors, and only where the case needs them, since an implementation may lack the rest."""
        keywords: dict[str, Any] = {}
        (a_width, b_width), height = self.widths, 1 if self.b_scales_per_row else BLOCK
        is_implied = self.call == "k-grouped" or height > 1 or (self.scales_of_b == "packed" and not self.accumulates)
        if self.recipe == "split" or a_width != b_width:
            keywords.update(recipe_a=(1, a_width), recipe_b=(height, b_width))
        elif self.recipe or a_width != BLOCK or not is_implied:
            keywords.update(recipe=(1, height, a_width))
        if self.compiled_dims is not None:
            keywords.update(compiled_dims=self.compiled_dims)
        if self.no_cast:
            keywords.update(disable_ue8m0_cast=True)
        if self.order == "ends":
            keywords.update(use_psum_layout=True, **({"expected_m_for_psum_layout": self.hint} if self.hint else {}))
        return keywords

    def on(self, *, blackwell: bool) -> Case:
        """With the layout of its scales settled."""
        is_fixed = self.form != "nt" or self.call == "k-grouped"
        usual = "row-major" if is_fixed else "packed" if blackwell else "column-major"
        scales = usual if self.scales == "production" else self.scales
        return replace(self, scales=scales, b_blocks=self.b_blocks or not blackwell)

    @property
    def depth(self) -> int:
        """The columns of A and B."""
        return sum(self.groups) if self.call == "k-grouped" else self.k

    @property
    def elements(self) -> tuple[int, int, int]:
        """Of a, b and d, with the usual alignment."""
        count = max(1, len(self.groups))
        rows = (
            self.m + sum(size + -size % BLOCK for size in self.groups) if self.call == "contiguous" else self.m * count
        )
        sharing = count if self.call == "k-grouped" else 1
        return rows // sharing * self.depth, count // sharing * self.n * self.depth, rows * self.n

    def _check_dense(self) -> None:
        _need(not self.groups and self.hint is None, "a dense call has no groups and no hint")
        _need(not self.strided or min(self.m, self.k) > 0, "a strided case cannot be empty")

    def _check_grouped(self) -> None:
        _need(0 < len(self.groups) <= _MOST_GROUPS, f"a grouped call needs 1 to {_MOST_GROUPS} groups")
        _need(not self.strided and self.a_layout != "transposed", "strided and a transposed a are for dense calls")
        _need(self.m > 0 or self.call == "contiguous", "m must be positive")
        if self.call == "contiguous":
            _need(self.form in ("nt", "nn") and self.b_layout != "gaps", "this call is nt or nn, and b has no gaps")
            _need(self.hint is None or (self.order, self.form) == ("ends", "nt"), "hint goes with ends, in the nt form")
        else:
            _need(self.form == "nt" and {*self.layouts} <= {"", "offset"}, "this call takes only contiguous tensors")
        if self.call == "k-grouped":
            is_plain = self.scales in ("production", "row-major") and not (self.b_scales or self.no_cast)
            _need(self.accumulates and is_plain, "k-grouped needs add, and fixes its scales' layout")
            _need(self.recipe != "split" and len(set(self.widths)) == 1, "k-grouped has one width")
            _need(self.m % 16 == self.n % 16 == 0, "m and n go in steps of 16")
            _need(not any(size % self.widths[0] for size in self.groups), f"each K goes in steps of {self.widths[0]}")
        else:
            _need(self.k > 0 and (self.add, self.output) == ("", "bfloat16"), "this call needs k, bfloat16 and no add")
        if self.call == "masked":
            _need(max(self.groups) <= self.m, "no group can have more than m rows")

    def _check_size(self) -> None:
        if self.sampled:
            _need(max(self.elements) <= _MOST_ELEMENTS, f"a tensor has at most {_MOST_ELEMENTS:,} elements")
        else:
            refuse_if_too_large(self.elements[2] * self.depth, max(self.elements))


def _need(holds: bool, rule: str) -> None:
    if not holds:
        raise ValueError(rule)
