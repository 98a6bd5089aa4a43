"""How far a correct FP8 GEMM may be from the truth. docs/explanation/gemm-bounds.md derives each term."""

from __future__ import annotations

from typing import NamedTuple

import numpy as np

from opmatrix.reference.quantise import BLOCK, Array, count_blocks


class Loss(NamedTuple):
    """What a tensor core drops, as shares of |A @ B.T| and of |A| @ |B|.T: in all, and for each instruction of K.

    It aligns its terms as if a subnormal code were the smallest normal one. With `as_aligned`, so does |A| @ |B|.T.
    """

    of_result: float
    of_magnitude: float
    of_each_instruction: float = 0.0
    as_aligned: bool = False


ACCUMULATORS = {
    "float32": Loss(0.0, 0.0),
    # No upper bound: the typical loss of Hopper's 14 bits, on inputs without heavy tails.
    "hopper": Loss(2.0**-8, 2.0**-11),
    # Four steps, in each of which 32 products, the running sum and the new sum lose a last place.
    "hopper-worst-case": Loss(0.0, 4 * 34 * 2.0**-13, as_aligned=True),
    # The 32 terms beside the largest lose 2^-25 each. The cut of the sum is among the float32 roundings.
    "blackwell": Loss(0.0, 0.0, 32 * 2.0**-25, as_aligned=True),
}
ROUNDOFF = {"bfloat16": 2.0**-8, "float32": 2.0**-24}

_INSTRUCTION = 32
# A product of two scales below 2^-126 may be flushed to zero, and it multiplies products of up to 448 * 448.
_FLUSHED = 2.0**-108


def error_bound(product: Array, magnitude: Array, addend: Array | None, k: int, accumulator: str, output: str) -> Array:
    """The bound on product + addend, where `magnitude` is |A| @ |B|.T as float32 arithmetic gave it."""
    loss, roundoff = ACCUMULATORS[accumulator], ROUNDOFF[output]
    # One block in any order, four roundings for scales and addend, and two last places for every 32 of K.
    summation = (min(k, BLOCK) + 4 + k / 8) * ROUNDOFF["float32"]
    # The magnitude may itself be low by its own roundings, and the output rounds the error along with the value.
    growth = (1 + (k + 2) * 2.0**-23) * (1 + roundoff)
    bound: Array = np.abs(product)
    bound *= roundoff + loss.of_result * growth
    tensor_core = loss.of_magnitude + count_blocks(k, _INSTRUCTION) * loss.of_each_instruction
    bound += magnitude * np.float32((tensor_core + summation) * growth)
    bound += (k + 1) * _FLUSHED
    if addend is not None:
        bound += roundoff * (np.abs(product + addend) - np.abs(product)) + summation * growth * np.abs(addend)
    return bound
