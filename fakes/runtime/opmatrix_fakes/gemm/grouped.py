"""GEMMs grouped along M, one weight matrix for each expert: the contiguous layout and the masked one."""

import operator
from typing import Any

import numpy as np
import paddle

from ..tensors import Array, to_numpy
from . import settings
from .arguments import (
    HOPPER,
    Pair,
    architecture,
    require,
    require_indices,
    require_launchable,
    require_operand,
    require_output,
    require_pairs,
    require_tensors,
    shape,
)
from .arithmetic import Matrix
from .dense import transposed
from .outputs import multiplier, poisoned, store
from .scales import Block, choose_blocks, read

_WARP_GROUP_ROWS = 64


def nt_contiguous(
    a: Pair,
    b: Pair,
    d: Any,
    grouped_layout: Any,
    recipe: tuple[int, int, int] | None = None,
    recipe_a: Block | None = None,
    recipe_b: Block | None = None,
    compiled_dims: str = "nk",
    disable_ue8m0_cast: bool = False,
    use_psum_layout: bool = False,
    expected_m_for_psum_layout: int | None = None,
) -> None:
    require_pairs(a, b)
    require_tensors(d, grouped_layout)
    require_operand(a[0], k_major=True)
    require_operand(b[0], k_major=architecture() == HOPPER)
    require_output(d, paddle.bfloat16)
    (m, k), (groups, n, b_columns) = shape(a[0], 2), shape(b[0], 3)
    require(k == b_columns and shape(d, 2) == (m, n), "shapes must be a [M, K], b [G, N, K] and d [M, N]")
    require(min(groups, n, k) > 0, "G, N and K must be positive")
    require_indices(grouped_layout, groups if use_psum_layout else m)
    require(use_psum_layout or expected_m_for_psum_layout is None, "expected_m_for_psum_layout needs that layout")
    if m == 0:
        return

    left, right = _read_operands(a, b, d, choose_blocks(a, b, recipe, recipe_a, recipe_b), disable_ue8m0_cast)
    layout = to_numpy(grouped_layout)
    owners = _owners_from_ends(layout, m) if use_psum_layout else _owners_from_indices(layout)
    multiply = multiplier(int((owners >= 0).sum()), n, k)
    total = poisoned(d)
    # The device multiplies padding or stores zeros for it, so rows of zeros give zeros. Upstream's tests rely on it.
    if not use_psum_layout:
        total[~(left.codes.view(np.uint8) << 1).any(axis=1)] = 0
    for group in range(groups):
        rows = owners == group
        total[rows] = multiply(left.take(rows), right.take(group))
    store(d, total)


def nn_contiguous(a: Pair, b: Pair, *arguments: Any, **keywords: Any) -> None:
    nt_contiguous(a, transposed(b), *arguments, **keywords)


def nt_masked(
    a: Pair,
    b: Pair,
    d: Any,
    masked_m: Any,
    expected_m: int,
    recipe: tuple[int, int, int] | None = None,
    recipe_a: Block | None = None,
    recipe_b: Block | None = None,
    compiled_dims: str = "nk",
    disable_ue8m0_cast: bool = False,
) -> None:
    require_pairs(a, b)
    require_tensors(d, masked_m)
    require_operand(a[0], k_major=True)
    require_operand(b[0], k_major=True)
    require_output(d, paddle.bfloat16)
    (groups, m, k), n = shape(a[0], 3), shape(b[0], 3)[1]
    agree = shape(b[0], 3) == (groups, n, k) and shape(d, 3) == (groups, m, n)
    require(agree, "shapes must be a [G, M, K], b [G, N, K] and d [G, M, N]")
    require(min(operator.index(expected_m), groups, m, n, k) > 0, "expected_m, G, M, N and K must be positive")
    require_indices(masked_m, groups)

    left, right = _read_operands(a, b, d, choose_blocks(a, b, recipe, recipe_a, recipe_b), disable_ue8m0_cast)
    counts = to_numpy(masked_m)
    multiply = multiplier(int(counts.sum()), n, k)
    total = poisoned(d)
    # A count out of range makes the device write into the other groups, so then nothing is defined.
    if counts.min() >= 0 and counts.max() <= m:
        for group, count in enumerate(counts):
            total[group, :count] = multiply(left.take((group, slice(count))), right.take(group))
    store(d, total)


def _read_operands(
    a: Pair, b: Pair, d: Any, blocks: tuple[Block, Block], disable_ue8m0_cast: bool
) -> tuple[Matrix, Matrix]:
    left, right = read(a, blocks[0], disable_ue8m0_cast), read(b, blocks[1], disable_ue8m0_cast)
    require(architecture() != HOPPER or (blocks[0][0], blocks[1][0]) == (1, 128), "SM90 needs the recipe (1, 128, 128)")
    require_launchable(a[0], b[0], d)
    return left, right


def _owners_from_indices(indices: Array) -> Array:
    """A tile takes its group from its first row alone, so a misaligned group gets another's weights."""
    rows = np.arange(len(indices))
    owners = np.maximum(indices[rows - rows % settings["alignment"]], 0)
    skipped = indices < 0
    if architecture() == HOPPER:
        skipped |= indices[rows - rows % _WARP_GROUP_ROWS] < 0
    return np.where(skipped, -1, owners)


def _owners_from_ends(ends: Array, m: int) -> Array:
    owners, start = np.full(m, -1), 0
    for group, end in enumerate(ends.tolist()):
        owners[start:end] = group
        start = end + -end % settings["alignment"]
    return owners
