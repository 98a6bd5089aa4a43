"""GEMMs grouped along K, for the weight gradients of experts. Hopper has the nt form and Blackwell the tn form."""

from collections.abc import Sequence
from itertools import accumulate
from typing import Any

import paddle

from . import defects
from .arguments import (
    BLACKWELL,
    HOPPER,
    Pair,
    architecture,
    require,
    require_indices,
    require_launchable,
    require_pairs,
    require_tensors,
    shape,
)
from .outputs import multiplier, starting_values, store
from .scales import read

_MOST_PACKED_GROUPS = 128


def nt_contiguous(
    a: Pair,
    b: Pair,
    d: Any,
    ks: Sequence[int],
    ks_tensor: Any,
    c: Any = None,
    recipe: tuple[int, int, int] = (1, 1, 128),
    compiled_dims: str = "mn",
) -> None:
    """Each operand is flat: the K-major matrices of the groups, one after another. Scales are [rows, K / 128]."""
    m, n = _check(a, b, d, ks, ks_tensor, c, recipe, widths=(128,))
    require((a[0].size, b[0].size) == (m * sum(ks), n * sum(ks)), "a and b must hold M and N rows of every group")
    require(architecture() == HOPPER, "Unsupported architecture")

    def split(operand: Pair, rows: int) -> list[Pair]:
        codes, scales = operand[0].flatten(), operand[1]
        return [
            (codes[start * rows : end * rows].reshape([rows, end - start]), scales[:, start // 128 : end // 128])
            for start, end in _spans(ks)
        ]

    _accumulate(split(a, m), split(b, n), d, c, ks, 128)


def tn_contiguous(
    a: Pair,
    b: Pair,
    d: Any,
    ks: Sequence[int],
    ks_tensor: Any,
    c: Any = None,
    recipe: tuple[int, int, int] = (1, 1, 128),
    compiled_dims: str = "mn",
) -> None:
    """Each operand is [K, rows], with the groups joined along K. Scales are [K / 128, rows]."""
    m, n = _check(a, b, d, ks, ks_tensor, c, recipe, widths=(32, 128))
    require((shape(a[0], 2), shape(b[0], 2)) == ((sum(ks), m), (sum(ks), n)), "a must be [K, M] and b [K, N]")
    require(architecture() == BLACKWELL, "Unsupported architecture")
    require(a[1].is_contiguous() and b[1].is_contiguous(), "scales must be contiguous")
    width = recipe[2]
    if sum(ks):
        require(len(ks) <= _MOST_PACKED_GROUPS, f"the scales of at most {_MOST_PACKED_GROUPS} groups can be packed")
        require_launchable(a[0], b[0])

    def split(operand: Pair) -> list[Pair]:
        return [(operand[0][start:end].mT, operand[1][start // width : end // width].mT) for start, end in _spans(ks)]

    _accumulate(split(a), split(b), d, c, ks, width)


def _check(
    a: Pair, b: Pair, d: Any, ks: Sequence[int], ks_tensor: Any, c: Any, recipe: Sequence[int], widths: tuple[int, ...]
) -> tuple[int, int]:
    require_pairs(a, b)
    require_tensors(d, ks_tensor, optional=(c,))
    require(tuple(recipe[:2]) == (1, 1) and recipe[2] in widths, "the recipe must be (1, 1, 128)")
    groups, m, n = shape(d, 3)
    require(c is not None, "a K-grouped GEMM needs c")
    require(all(tensor.is_contiguous() for tensor in (a[0], b[0], c, d)), "a, b, c and d must be contiguous")
    require(a[0].dtype == b[0].dtype == paddle.float8_e4m3fn, "operands must be float8_e4m3fn")
    require(all(sf.ndim == 2 and sf.dtype == paddle.float32 for sf in (a[1], b[1])), "scales must be float32 matrices")
    require_indices(ks_tensor, groups)
    require(ks_tensor.tolist() == list(ks), "ks_tensor must hold ks")
    require(all(k >= 0 and k % recipe[2] == 0 for k in ks), f"each k must be a multiple of {recipe[2]}")
    return m, n


def _spans(ks: Sequence[int]) -> list[tuple[int, int]]:
    """Where each group that is not empty starts and ends."""
    return [(end - k, end) for k, end in zip(ks, accumulate(ks), strict=True) if k]


def _accumulate(lefts: list[Pair], rights: list[Pair], d: Any, c: Any, ks: Sequence[int], width: int) -> None:
    if 0 in d.shape:
        return
    total = starting_values(d, c)
    require_launchable(d)
    if architecture() == HOPPER and any(ks):
        defects.compile_weight_gradient(d.shape[1])
    multiply = multiplier(d.shape[1], d.shape[2], sum(ks))
    groups = [group for group, k in enumerate(ks) if k]
    for group, left, right in zip(groups, lefts, rights, strict=True):
        total[group] += multiply(read(left, (1, width)), read(right, (1, width)))
    if architecture() == HOPPER:
        defects.race_between_groups(total, groups)
    store(d, total)
