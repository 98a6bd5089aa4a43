"""Scales: which layouts each GPU takes, and the helpers that produce them."""

from typing import Any

import numpy as np
import paddle

from ..tensors import Array, to_numpy, to_tensor
from . import defects
from .arguments import BLACKWELL, HOPPER, Pair, architecture, require, require_tensors
from .arithmetic import Matrix

Block = tuple[int, int]


def get_tma_aligned_size(x: int, element_size: int) -> int:
    require(element_size > 0 and 16 % element_size == 0, "the element size must divide 16")
    return x + -x % (16 // element_size)


def get_mn_major_tma_aligned_tensor(sf: Any) -> Any:
    scales = _float_scales(sf)
    return sf if tuple(sf.strides) == _aligned_strides(scales) else _column_major(scales)


def get_mn_major_tma_aligned_packed_ue8m0_tensor(sf: Any) -> Any:
    words = _pack(_float_scales(sf))
    # Upstream packs these with tensor operations, into an output that has its padding.
    is_slow = not sf.is_contiguous() or (sf.ndim == 3 and len(words) > 1 and sf.shape[1] * sf.shape[2] % 4 != 0)
    if not sf.is_contiguous() and sf.shape[-2] % 4 == 0 and (sf.ndim == 2 or len(words) == 1):
        require(sf.strides[-2:] == [1, sf.shape[-2]], "float32 scales must be contiguous or transposed")
    return _column_major(words, padded=is_slow)


def transform_sf_into_required_layout(
    sf: Any,
    mn: int,
    k: int,
    recipe: tuple[int, ...],
    num_groups: int | None = None,
    is_sfa: bool | None = None,
    disable_ue8m0_cast: bool = False,
) -> Any:
    require_tensors(sf)
    require((len(recipe) == 3) == (is_sfa is not None), "is_sfa goes with a recipe of three numbers, and only with it")
    height, width = recipe[1 if is_sfa is False else 0], recipe[-1]
    groups = () if num_groups is None else (num_groups,)
    packed, blackwell = sf.dtype == paddle.int32, architecture() == BLACKWELL
    require(packed or sf.dtype == paddle.float32, "scales must be float32 or int32")
    expected = (*groups, -(-mn // height), -(-k // (4 * width if packed else width)))
    require(tuple(sf.shape) == expected, f"scales must have shape {list(expected)}, not {list(sf.shape)}")

    if not packed and (architecture() == HOPPER or disable_ue8m0_cast) and (height, width) == (1, 128):
        return get_mn_major_tma_aligned_tensor(sf)
    if not packed and (architecture() == HOPPER or disable_ue8m0_cast) and (height, width) == (128, 128):
        _require_dense(sf)
        return sf
    require(blackwell and width in (32, 128) and (height == 1 or not packed), "Unknown SF transformation")
    if packed:
        _require_column_major(sf)
        return sf
    require(not disable_ue8m0_cast, "this recipe needs the cast to UE8M0")
    if height > 1:
        defects.spread_block_scales()
        sf = to_tensor(_per_row(to_numpy(sf), height, mn))
    return get_mn_major_tma_aligned_packed_ue8m0_tensor(sf)


def choose_blocks(
    a: Pair, b: Pair, recipe: tuple[int, int, int] | None, recipe_a: Block | None, recipe_b: Block | None
) -> tuple[Block, Block]:
    """The rows and columns that share a scale, in A and in B."""
    require((recipe_a is None) == (recipe_b is None), "recipe_a and recipe_b must come together")
    if recipe_a is not None and recipe_b is not None:
        require(recipe is None, "recipe excludes recipe_a and recipe_b")
        return recipe_a, recipe_b
    if recipe is None:
        require(architecture() in (HOPPER, BLACKWELL), "Unknown recipe")
        if architecture() == HOPPER:
            require(a[1].dtype == b[1].dtype == paddle.float32, "SM90 takes float32 scales only")
        recipe = (1, 128, 128) if b[1].dtype == paddle.float32 else (1, 1, 128)
    return (recipe[0], recipe[2]), (recipe[1], recipe[2])


def read(operand: Pair, block: Block, disable_ue8m0_cast: bool = False) -> Matrix:
    """The operand as the kernel sees it. Blackwell sees only what survives packing."""
    codes, sf = operand
    *groups, rows, k = codes.shape
    num_groups = groups[0] if groups else None
    laid_out = transform_sf_into_required_layout(sf, rows, k, block, num_groups, None, disable_ue8m0_cast)
    if architecture() == HOPPER:
        scales = _per_row(to_numpy(laid_out), block[0], rows)
    else:
        require(laid_out.dtype == paddle.int32, "Unsupported architecture or scaling factor types")
        scales = unpack(to_numpy(laid_out))
    return Matrix(to_numpy(codes), scales, block[1])


def unpack(words: Array) -> Array:
    exponents = np.ascontiguousarray(words).view(np.uint8).astype(np.uint32)
    return (exponents << 23).view(np.float32)


def _pack(scales: Array) -> Array:
    """As in upstream's source, nothing masks the mantissa: unless it is zero, it spills into the bytes below."""
    bits = np.pad(scales.view(np.uint32), [(0, 0)] * (scales.ndim - 1) + [(0, -scales.shape[-1] % 4)])
    words: Array = bits[..., 0::4] >> 23 | bits[..., 1::4] >> 15 | bits[..., 2::4] >> 7 | bits[..., 3::4] << 1
    return words.view(np.int32)


def _per_row(scales: Array, height: int, rows: int) -> Array:
    return scales[..., np.arange(rows) // height, :]


def _float_scales(sf: Any) -> Array:
    require_tensors(sf)
    require(sf.ndim in (2, 3) and sf.dtype == paddle.float32, "scales must be float32, with 2 or 3 dimensions")
    return to_numpy(sf)


def _aligned_strides(values: Array) -> tuple[int, ...]:
    *groups, rows, columns = values.shape
    pitch = get_tma_aligned_size(rows, 4)
    return (*[columns * pitch] * len(groups), 1, pitch)


def _column_major(values: Array, *, padded: bool = False) -> Any:
    *groups, rows, columns = values.shape
    pitch = get_tma_aligned_size(rows, 4)
    if not padded:
        defects.allocate_column_major(values, pitch)
    storage = np.full((*groups, columns, pitch), -1, np.int32).view(values.dtype)  # The gap is uninitialised.
    storage[..., :rows] = values.swapaxes(-1, -2)
    if values.size == 0:
        return to_tensor(values)
    return to_tensor(storage).as_strided(list(values.shape), list(_aligned_strides(values)))


def _require_column_major(sf: Any) -> None:
    *outer, row_stride, column_stride = sf.strides
    rows, columns = sf.shape[-2:]
    pitch = get_tma_aligned_size(rows, 4)
    require((row_stride == 1 or rows == 1) and column_stride == pitch, f"packed scales need strides (1, {pitch})")
    require(not outer or outer[0] == pitch * columns, "the scales of groups must follow each other in memory")


def _require_dense(sf: Any) -> None:
    rows, columns = sf.shape[-2:]
    *outer, row_stride, column_stride = sf.strides
    require((row_stride, column_stride) in ((columns, 1), (1, rows)), "block scales must be contiguous or transposed")
    require(not outer or outer[0] == rows * columns, "the scales of groups must follow each other in memory")
