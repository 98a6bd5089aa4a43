"""GEMM bugs from public reports and upstream fixes, each with the trigger that its source gives.

They were written without sight of the checks. Where a source shows only the symptom, the wrong values are a model.
"""

import functools
import re
from types import SimpleNamespace

import numpy as np
import paddle

from mutants.bugs import Bug
from opmatrix.checks.bridge import PaddleBridge

BRIDGE = PaddleBridge("cpu")

DENSE = r"fp8(_fp4)?_gemm_(nt|nn|tn|tt)"
CONTIGUOUS = r"m_grouped_fp8(_fp4)?_gemm_nt_contiguous"
MASKED = r"m_grouped_fp8(_fp4)?_gemm_nt_masked|fp8_m_grouped_gemm_nt_masked"
K_GROUPED = r"k_grouped_fp8_gemm_(nt|tn)_contiguous"


def _fault(names):
    """Make a `wrap` of faulty(gemm, a, b, d, ...), which replaces the functions whose names match."""

    def wrap(faulty, honest):
        module = SimpleNamespace(**vars(honest))
        for name in filter(re.compile(names).fullmatch, vars(honest)):
            found = getattr(honest, name)
            replacement = functools.partial(faulty, found)
            replacement.__name__, replacement.__doc__ = name, found.__doc__
            setattr(module, name, replacement)
        return module

    return lambda faulty: functools.partial(wrap, faulty)


def _write(tensor, values):
    BRIDGE.overwrite(tensor, BRIDGE.tensor(values))


def _laid_out_like(scales, values):
    """A new tensor of these values, with the strides of `scales`."""
    offsets = sum(index * stride for index, stride in zip(np.indices(values.shape), scales.strides, strict=True))
    storage = np.zeros(max(size * stride for size, stride in zip(values.shape, scales.strides, strict=True)) + 1)
    storage = storage.astype(values.dtype)
    storage[offsets] = values
    return paddle.to_tensor(storage).as_strided(list(values.shape), list(scales.strides))


@_fault(MASKED)
def _tile_runs_into_next_group(gemm, a, b, d, masked_m, *args, **kwargs):
    gemm(a, b, d, masked_m, *args, **kwargs)
    groups, m, _ = d.shape
    busy = masked_m.numpy() > 0
    if m >= 64 or not busy[:-1].any():
        return
    # A tile of 64 rows takes in the next group's first rows, and multiplies them by its own group's weights.
    earlier = [np.roll(part.numpy(), 1, axis=0) for part in b]
    codes = paddle.to_tensor(earlier[0].view(np.int8)).view(b[0].dtype)
    values = BRIDGE.array(d)
    gemm(a, (codes, _laid_out_like(b[1], earlier[1])), d, masked_m, *args, **kwargs)
    for group in range(1, groups):
        if busy[group - 1]:
            values[group, : 64 - m] = BRIDGE.array(d)[group, : 64 - m]
    _write(d, values)


@_fault(MASKED)
def _packed_scales_without_group_stride(gemm, a, b, d, *args, **kwargs):
    codes, scales = a
    if scales.dtype == paddle.int32 and scales.ndim == 3 and 0 not in scales.shape:
        groups, m, words = scales.shape
        pitch = m + -m % 4
        memory = np.pad(scales.numpy().swapaxes(1, 2), [(0, 0), (0, 0), (0, pitch - m)], mode="edge").ravel()
        group, row, word = np.indices((groups, m, words))
        scales = _laid_out_like(scales, memory[group * m + row + word * pitch])
    gemm((codes, scales), b, d, *args, **kwargs)


@_fault(CONTIGUOUS)
def _row_scales_of_first_group(gemm, a, b, d, *args, **kwargs):
    codes, scales = b
    if scales.ndim == 3 and 0 not in scales.shape and scales.shape[1] == codes.shape[1] > 1:
        scales = _laid_out_like(scales, np.broadcast_to(scales.numpy()[:1], scales.shape))
    gemm(a, (codes, scales), d, *args, **kwargs)


@_fault(f"{CONTIGUOUS}|{MASKED}")
def _weight_scales_taken_for_dense(gemm, a, b, d, *args, **kwargs):
    codes, scales = b
    if scales.dtype == paddle.float32 and scales.ndim == 3 and scales.strides[1] == 1 and min(scales.shape[1:]) > 1:
        scales = paddle.to_tensor(scales.numpy().swapaxes(1, 2).reshape(scales.shape).copy())
    gemm(a, (codes, scales), d, *args, **kwargs)


@_fault(K_GROUPED)
def _empty_group_stores_old_sums(gemm, a, b, d, ks, ks_tensor, c=None, *args, **kwargs):
    start = None if c is None else c.numpy().copy()
    gemm(a, b, d, ks, ks_tensor, c, *args, **kwargs)
    if all(ks) or 0 in d.shape:
        return
    values, accumulator = d.numpy().copy(), 0
    for group, k in enumerate(ks):
        if k:
            accumulator = values[group] - start[group]
        else:
            values[group] += accumulator
    _write(d, values)


@_fault(r"fp8(_fp4)?_gemm_nt")
def _split_starts_inside_a_scale_word(gemm, a, b, d, *args, **kwargs):
    def misread(operand, length):
        # Each part of K counts its scales from the first byte of the word in which it starts.
        packed, values = operand[1].dtype == paddle.int32, np.ascontiguousarray(operand[1].numpy())
        values = values.view(np.uint8) if packed else values
        columns = np.arange(values.shape[1])
        values = np.ascontiguousarray(values[:, columns - columns // length * length % 4])
        return operand[0], _laid_out_like(operand[1], values.view(np.int32) if packed else values)

    if d.ndim == 2 and 0 not in d.shape:
        k, tiles = a[0].shape[-1], -(-d.shape[0] // 128) * -(-d.shape[1] // 128)
        per_128 = all(x[1].shape[-1] == -(-k // (512 if x[1].dtype == paddle.int32 else 128)) for x in (a, b))
        # Few tiles are spread over the SMs by splitting K, in steps of 64. A word spans 8 steps, but is taken for 4.
        steps = -(-k // 64)
        parts = max((n for n in range(1, -(-99 // tiles) + 1) if steps % (4 * n) == 0), default=1)
        parts = min(parts, steps // 8)
        if per_128 and tiles < 66 and parts > 1 and steps // parts % 8:
            a, b = (misread(x, steps // parts // 2) for x in (a, b))
    gemm(a, b, d, *args, **kwargs)


@_fault(DENSE)
def _rows_of_d_taken_for_adjacent(gemm, a, b, d, *args, **kwargs):
    if d.ndim != 2 or 0 in d.shape or d.shape[0] == 1 or d.strides[0] <= d.shape[1]:
        return gemm(a, b, d, *args, **kwargs)
    before = BRIDGE.array(d)
    gemm(a, b, d, *args, **kwargs)
    values = BRIDGE.array(d)
    _write(d, before)
    # Paddle counts this offset in bytes from the start of the storage.
    return _write(d.detach().as_strided(d.shape, [d.shape[1], 1], d.offset), values)


BUGS = [
    # deepseek-ai/DeepGEMM 268
    Bug(
        "a masked group of under 64 rows overwrites the next group",
        wrap=_tile_runs_into_next_group,
        host="sm90",
        first="reports/masked-last-tile",
    ),
    # deepseek-ai/DeepGEMM a5ef613
    Bug(
        "the masked GEMM ignores the group stride of A's packed scales",
        wrap=_packed_scales_without_group_stride,
        first="masked/long-k",
    ),
    # deepseek-ai/DeepGEMM 65871a5
    Bug(
        "the contiguous GEMM takes B's per-row scales from the first group",
        wrap=_row_scales_of_first_group,
        first="contiguous/ragged",
    ),
    # uxlfoundation/oneDNN 5908
    Bug(
        "grouped GEMMs read transposed weight scales as if they were contiguous",
        wrap=_weight_scales_taken_for_dense,
        first="pairs/contiguous",
    ),
    # NVIDIA/cutlass 2674
    Bug(
        "a group with no K stores what the accumulator last held",
        wrap=_empty_group_stores_old_sums,
        first="add/k-grouped",
    ),
    # deepseek-ai/DeepGEMM c8094d8
    Bug(
        "a split of K that starts inside a word of scales reads the wrong ones",
        wrap=_split_starts_inside_a_scale_word,
        first="exact/every-k",
    ),
    # deepseek-ai/DeepGEMM d0a56e3
    Bug("the dense GEMM takes the rows of d to be N apart", wrap=_rows_of_d_taken_for_adjacent, first="layout/strided"),
]
