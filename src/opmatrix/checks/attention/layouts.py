"""Where a tensor's elements lie in memory. Every stride and start is a multiple of 16 bytes, as FA4 needs."""

from __future__ import annotations

from collections.abc import Sequence

from opmatrix.checks.bridge import Array
from opmatrix.checks.guards import Placed

ALIGNMENT = 16

# Of [batch, token, head, dimension]: the axes from the outermost to the innermost, and the spare length of each.
# For a mask, the two middle axes are its heads and its keys.
_STORED = {
    "contiguous": ((0, 1, 2, 3), (0, 0, 0, 0)),
    "offset": ((0, 1, 2, 3), (0, 0, 0, 0)),
    "batch-gaps": ((0, 1, 2, 3), (0, 3, 0, 0)),
    "row-gaps": ((0, 1, 2, 3), (0, 0, 2, 0)),
    "all-gaps": ((0, 1, 2, 3), (0, 3, 1, 8)),
    "transposed": ((0, 2, 1, 3), (0, 0, 0, 0)),
    "batch-inside": ((1, 0, 2, 3), (0, 0, 0, 0)),
    "last-axis-strided": ((0, 2, 3, 1), (0, 1, 0, 0)),
}
# The axes whose stride is 0.
_SHARED = {"same-for-batch": (0,), "same-for-heads": (2,), "one-number": (0, 1, 2, 3)}
LAYOUTS = [*_STORED, *_SHARED]
# A kernel never sees the strides of "one-number": its last stride is not 1, so it is copied first.
BROADCASTS = ["same-for-batch", "same-for-heads"]

# The tensors that are views of one.
FUSED = {"separate": "", "qkv": "qkv", "qkv-by-head": "qkv", "kv": "kv", "v-in-k": "kv"}


def shared_axes(layout: str, *, is_mask: bool = False) -> tuple[int, ...]:
    return (1,) if is_mask and layout == "same-for-heads" else _SHARED.get(layout, ())


def placed(array: Array, layout: str, *, is_mask: bool = False) -> Placed:
    order, spare = _STORED.get(layout, _STORED["contiguous"])
    shared, strides, step = shared_axes(layout, is_mask=is_mask), [0, 0, 0, 0], 1
    for axis in reversed(order):
        if axis not in shared:
            strides[axis] = step
            step *= array.shape[axis] + spare[axis]
    return Placed(array, strides, ALIGNMENT // array.itemsize * (layout in ("offset", "all-gaps")))


def fused(arrays: Sequence[Array], how: str) -> list[Placed]:
    """Views of one projection, which is as long as the longest of them."""
    tokens = max(array.shape[1] for array in arrays)
    if how == "v-in-k":
        return [Placed(array, placed(arrays[0], "contiguous").strides) for array in arrays]
    by_head = how == "qkv-by-head"
    widths = [array.shape[3] * (1 if by_head else array.shape[2]) for array in arrays]
    row = sum(widths) * (arrays[0].shape[2] if by_head else 1)
    return [
        Placed(array, [tokens * row, row, sum(widths) if by_head else array.shape[3], 1], sum(widths[:index]))
        for index, array in enumerate(arrays)
    ]
