"""Upstream's known defects. The native module says, for each call, which of them its release has."""

from collections.abc import Collection
from contextvars import ContextVar
from typing import Any

import numpy as np

from ..tensors import Array
from . import settings
from .arguments import require

# Paddle's own GEMMs share these kernels, and have none.
present: ContextVar[Collection[str]] = ContextVar("present", default=())

# Paddle's GPU allocator rounds every size up to this.
_ALLOCATION_BYTES = 256
# The largest tile of Hopper's kernel for weight gradients.
_TILE_ROWS, _TILE_COLUMNS = 128, 152


def compile_weight_gradient(m: int) -> None:
    """Hopper's heuristic picks tiles of 16 or 32 rows, and the kernel demands 64."""
    if "small-m-with-c" in present.get():
        require(m > 32, "NVCC compilation failed. A defect of the real library: with c, Hopper needs M of 33 or more")


def spread_block_scales() -> None:
    if "float32-arange" in present.get():
        raise ValueError(
            "(InvalidArgument) The type of data we are trying to retrieve (int32) does not match the type of data "
            "(float32) (fake deep_gemm). A defect of the real library, when built on Paddle 3.3: it cannot pack "
            "float32 block scales on Blackwell. Pass packed UE8M0 scales"
        )


def allocate_column_major(scales: Array, pitch: int) -> None:
    """A real device seldom stops at the stray write: it damages whichever tensor lies next."""
    allocated = scales.nbytes + -scales.nbytes % _ALLOCATION_BYTES
    rows = scales.shape[-2]
    written = scales.nbytes // max(1, rows) * pitch - (pitch - rows) * scales.itemsize
    if "short-strided-storage" in present.get() and written > allocated:
        raise RuntimeError(
            f"CUDA error (fake deep_gemm): an illegal memory access: {written:,} bytes of scales go into "
            f"{allocated:,}. A defect of the real library, when built on a Paddle before July 2026. Pass scales that "
            "are column-major already, or have rows in steps of 4"
        )


def race_between_groups(total: Array, groups: list[Any]) -> None:
    """An SM that moves on to another group changes the addresses of loads that are still on their way."""
    tiles = -(-total.shape[1] // _TILE_ROWS) * -(-total.shape[2] // _TILE_COLUMNS)
    if "race-between-k-groups" in present.get() and tiles * len(groups) > settings["num_sms"]:
        total[groups[:-1], -_TILE_ROWS:, -_TILE_COLUMNS:] = np.nan
