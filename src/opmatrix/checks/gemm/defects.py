"""DeepGEMM's known defects, and the rules that keep all cases but their own clear of them."""

from __future__ import annotations

import re
from collections.abc import Callable, Mapping, Sequence
from functools import partial

import numpy as np

from opmatrix.checks.contracts import Rule
from opmatrix.checks.defects import Defect
from opmatrix.checks.gemm.library import Library
from opmatrix.reference.quantise import BLOCK

_DEEP_GEMM, _PADDLE = "https://github.com/deepseek-ai/DeepGEMM", "https://github.com/PaddlePaddle/Paddle"
_AT_2_5 = f"{_DEEP_GEMM}/blob/714dd1a4a980f7937a74343d19a8eba4fe321480"
_FORKS = ("old", "new", "standalone")
SMALL_M = Defect(
    "on Hopper, a product that adds to c does not compile for M of 32 or less",
    f"{_AT_2_5}/deep_gemm/include/deep_gemm/impls/sm90_fp8_gemm_1d1d.cuh#L58",
    ("raised",),
    "NVCC compilation failed|NVRTC",
    gpus=(9,),
    providers=_FORKS,
)
ARANGE = Defect(
    "built on a Paddle before April 2026, deep_gemm cannot pack float32 block scales on Blackwell",
    f"{_PADDLE}/pull/78552",
    ("raised",),
    r"retrieve \(int\d+\) does not match the type of data \(float32\)|Input\(Index\) holds the wrong type",
    gpus=(10,),
    providers=_FORKS,
)
SHORT_STORAGE = Defect(
    "built on a Paddle before July 2026, deep_gemm writes out of bounds for row-major scales unless M is in steps of 4",
    f"{_PADDLE}/pull/79540",
    ("raised", "mismatch"),
    "illegal memory access",
    providers=_FORKS,
)
RACE = Defect(
    "on Hopper, up to DeepGEMM 2.6.1, the K-grouped product has a race when an SM moves to the next group",
    f"{_DEEP_GEMM}/issues/365",
    ("mismatch", "raised"),
    "^d: .* elements|illegal (instruction|memory access)",
    gpus=(9,),
    providers=_FORKS,
)
ROW_STRIDES = Defect(
    "on Hopper, a product that adds to c takes the rows of a and b to be K apart, whatever their strides",
    f"{_AT_2_5}/csrc/jit_kernels/impls/sm90_fp8_gemm_1d1d.hpp#L105-L112",
    sign="^d: .* elements",
    gpus=(9,),
    providers=_FORKS,
)
LAST_TILE = Defect(
    "the masked product stores whole tiles, so a tile that passes a group's end lands in the next group",
    f"{_DEEP_GEMM}/issues/268",
    sign="^d: .* elements",
    providers=_FORKS,
    in_fakes=False,
)
# Up to this many outputs, Hopper's K-grouped kernel gives each SM one tile, with 78, 114 or 132 SMs. More may race.
ONE_WAVE = 3 * 128 * 256


def lays_out_anew(library: Library, scales: str | None) -> bool:
    """Whether the library copies A's scales, in this layout, into memory that may be too short."""
    return library.subject.capability is not None and scales in ("row-major", "gaps")


def rules(call: str, library: Library, sizes: Mapping[str, Mapping[str, Sequence[int]]]) -> list[Rule]:
    def rule(case: str, defect: Defect, allows: Callable[..., object]) -> Rule:
        return Rule(f"{defect.what} (reports/{case})", allows, "defect")

    def is_one_wave(m: str, n: str, groups: str, busy: str, num_sms: str) -> bool:
        outputs = max(BLOCK, *sizes["m"][m]) * max(BLOCK, *sizes["n"][n]) * max(sizes["groups"][groups])
        return groups == "1" or busy.startswith(("only", "none")) or (num_sms == "default" and outputs <= ONE_WAVE)

    short = partial(rule, "odd-m-row-major-scales", SHORT_STORAGE)
    found = [
        short(lambda m, a_scales: not lays_out_anew(library, a_scales) or any(each % 4 == 0 for each in sizes["m"][m])),
        short(lambda end, a_scales: not lays_out_anew(library, a_scales) or end != "cut"),
        rule("masked-last-tile", LAST_TILE, lambda capacity: capacity != "the rows alone"),
    ]
    if library.blackwell:
        no_blocks = rule("float32-block-scales", ARANGE, lambda b_scales: not b_scales.endswith("blocks"))
        return [*found, no_blocks] if _cannot_pack_block_scales(library) else found
    return [
        *found,
        rule("small-m-with-c", SMALL_M, lambda m, add: add == "nothing" or not 0 < min(sizes["m"][m]) <= 32),
        rule("strided-operands-with-c", ROW_STRIDES, lambda add, a, b: add == "nothing" or "gaps" not in (a, b)),
        *([rule("dead-channel", RACE, is_one_wave)] if call == "k-grouped" else []),
    ]


def _cannot_pack_block_scales(library: Library) -> bool:
    """This one defect raises and does no harm, so a build that has lost it can be told."""
    try:
        scales = library.subject.bridge.tensor(np.ones((1, 1), np.float32))
        library.helper("transform_sf_into_required_layout")(scales, BLOCK, BLOCK, (1, BLOCK, BLOCK), None, False)
    except Exception as error:
        return re.search(ARANGE.sign, str(error)) is not None
    return False
