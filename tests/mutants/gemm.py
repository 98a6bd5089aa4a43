"""Bugs planted in the fake deep_gemm. `first` names the check that is meant to catch each."""

import ctypes
import random
from functools import partial
from types import SimpleNamespace

import numpy as np

from mutants.bugs import Bug
from opmatrix.checks.bridge import PaddleBridge


def edit(file, name, old, new, first, host="sm100", **more):
    return Bug(name, f"opmatrix_fakes/gemm/{file}.py", old, new, host=host, first=first, **more)


arithmetic, casts, dense, grouped, k_grouped, outputs, scales = (
    partial(edit, file) for file in ("arithmetic", "casts", "dense", "grouped", "k_grouped", "outputs", "scales")
)


def replacing(name, faulty):
    """A library in which `faulty(honest library, ...)` stands for one function."""
    return lambda honest: SimpleNamespace(**{**vars(honest), name: partial(faulty, honest)})


def clears_its_scales(honest, a, b, d, **keywords):
    honest.fp8_gemm_nt(a, b, d, **keywords)
    a[1].zero_()


def adds_into_c_too(honest, a, b, d, c=None, **keywords):
    honest.fp8_gemm_nt(a, b, d, c, **keywords)
    if c is not None and c is not d:
        c.copy_(d)


def takes_d_for_contiguous(honest, a, b, d, **keywords):
    honest.fp8_gemm_nt(a, b, d.as_strided(d.shape, [d.shape[1], 1]), **keywords)


def stores_whole_tiles(honest, a, b, d, **keywords):
    honest.fp8_gemm_nt(a, b, d, **keywords)
    rows, columns = d.shape
    if d.strides[0] > columns:
        wider = d.as_strided([rows, columns + 8], d.strides)
        wider[:, columns:].copy_(d[:, :8].clone())


def takes_the_hint_for_the_count(honest, a, b, d, masked_m, expected_m):
    honest.m_grouped_fp8_gemm_nt_masked(a, b, d, masked_m.clip(max=expected_m), expected_m)


def fails_now_and_then(honest):
    calls = []

    def k_grouped(a, b, d, ks, ks_tensor, c):
        calls.append(ks)
        honest.k_grouped_fp8_gemm_nt_contiguous(a, b, d, ks, ks_tensor, c)
        if len(calls) % 3 == 0 and (a[1] < 1e-29).any():
            d[1, :64] = d[2, :64]

    return SimpleNamespace(**{**vars(honest), "k_grouped_fp8_gemm_nt_contiguous": k_grouped})


def takes_a_stale_scale(honest):
    """https://github.com/flashinfer-ai/flashinfer/issues/4396"""
    chance = random.Random(4396)

    def fp8_gemm_nt(a, b, d, *arguments, **keywords):
        (codes, scales), (m, k) = a, a[0].shape
        if 0 < m <= 32 and k > 128 and chance.random() < 0.01:
            stale = BRIDGE.array(scales)
            stale[-1, 1] = stale[-1, 0]
            scales = BRIDGE.column_major(stale, align=4)
        honest.fp8_gemm_nt((codes, scales), b, d, *arguments, **keywords)

    return SimpleNamespace(**{**vars(honest), "fp8_gemm_nt": fp8_gemm_nt})


def beside(tensor, offset):
    """The first bytes at this distance from the tensor's start, as a kernel with a wrong index finds them."""
    return np.frombuffer((ctypes.c_uint8 * 2).from_address(tensor.data_ptr() + offset), np.uint8)


def writes_at(distance):
    def faulty(honest, a, b, d, **keywords):
        honest.fp8_gemm_nt(a, b, d, **keywords)
        beside(d, distance(d))[:] = 0

    return replacing("fp8_gemm_nt", faulty)


def reads_past_b_with_a_weight_of_zero(honest, a, b, d, **keywords):
    honest.fp8_gemm_nt(a, b, d, **keywords)
    stray = beside(b[0], b[0].shape[0] * b[0].shape[1]).view("float8_e4m3fn")[0].astype(np.float32)
    d.copy_(BRIDGE.tensor((BRIDGE.array(d) + 0 * stray).astype(BRIDGE.array(d).dtype)))


def remembers(key_of, replace_in):
    """A cache whose key leaves something out."""

    def wrap(honest):
        cache = {}

        def fp8_gemm_nt(a, b, d, **keywords):
            honest.fp8_gemm_nt(
                *replace_in(cache.setdefault(key_of(a), (a[0].strides, a[1].clone())), a), b, d, **keywords
            )

        return SimpleNamespace(**{**vars(honest), "fp8_gemm_nt": fp8_gemm_nt})

    return wrap


BRIDGE = PaddleBridge()
SCALED = "np.outer(a.scales[:, start // a.width], b.scales[:, start // b.width])"
CODES = "to_numpy(codes)"
WIDENED = f"{CODES}.astype(np.float32)"
DONE = "    return total\n\n\ndef _on_hopper"
ADDED = "total = _add_with_one_rounding(total, block * scales)"
BFLOAT16 = '.astype("bfloat16").astype(np.float32)'
ROUNDED = "    rounded = values.astype("

BUGS = [
    scales(
        "one B scale taken from its neighbour",
        "    return scales[..., np.arange(rows) // height, :]",
        "    spread = scales[..., np.arange(rows) // height, :]\n"
        "    if height > 1:\n        spread[..., :height, -1] = spread[..., :height, -2:][..., 0]\n    return spread",
        "exact/dense",
        "sm90",
    ),
    arithmetic(
        "one A scale doubled",
        SCALED,
        f"{SCALED} * (1 + (start == 0) * (np.arange(len(a.codes))[:, None] == 5))",
        "exact/dense",
    ),
    scales(
        "B scales read transposed",
        "_per_row(to_numpy(laid_out), block[0], rows)",
        "_per_row(to_numpy(laid_out).T.reshape(sf.shape) if block[0] > 1 else to_numpy(laid_out), block[0], rows)",
        "exact/dense",
        "sm90",
    ),
    scales("last 16 of K dropped", CODES, f"{WIDENED} * (np.arange(k) < k - 16)", "exact/dense"),
    scales("last 1 of K dropped", CODES, f"{WIDENED} * (np.arange(k) < k - 1)", "exact/dense"),
    arithmetic("last row left zero", DONE, f"    total[-1:] = 0\n{DONE}", "exact/dense"),
    outputs(
        "one 8x8 patch not written",
        ROUNDED,
        f"    values[..., 64:72, 8:16] = to_numpy(d)[..., 64:72, 8:16]\n{ROUNDED}",
        "exact/dense",
    ),
    arithmetic("gain of 1 percent", DONE, f"    total *= np.float32(1.01)\n{DONE}", "exact/dense", "sm90"),
    arithmetic("block sums carried in bfloat16", ADDED, f"{ADDED}{BFLOAT16}", "exact/dense", "sm90"),
    outputs(
        "output truncated",
        ROUNDED,
        f"    values = (values.view(np.int32) & -65536).view(np.float32)\n{ROUNDED}",
        "exact/dense",
        "sm90",
    ),
    # Arithmetic
    outputs(
        "ties rounded away from zero",
        ROUNDED,
        f"    values = (values.view(np.int32) | (d.dtype == paddle.bfloat16)).view(np.float32)\n{ROUNDED}",
        "exact/dense",
    ),
    arithmetic(
        "short accumulator never promoted",
        ADDED,
        f"{ADDED}; total = (total.view(np.int32) & -1024).view(np.float32)",
        "exact/long-k-of-one-sign",
        "sm90",
    ),
    arithmetic("accumulator of 11 bits", "(13, 13), (25, 23)", "(10, 10), (25, 23)", "bounded/add-uniform", "sm90"),
    arithmetic("scales rounded to bfloat16", SCALED, SCALED + BFLOAT16, "bounded/wide-scales", "sm90"),
    arithmetic("scales multiplied in float16", SCALED, f"{SCALED}.astype(np.float16)", "bounded/wide-scales"),
    arithmetic(
        "block sums held in float16",
        "block * scales",
        "block.astype(np.float16).astype(float) * scales",
        "exact/saturated",
        "sm90",
    ),
    arithmetic("Blackwell with Hopper's accumulator", "(13, 13), (25, 23)", "(13, 13), (13, 13)", "bounded/add"),
    dense(
        "subnormal codes flushed when adding to c",
        "        require_launchable(a[0], b[0], d)\n",
        "        left.codes[(abs(left.codes) < 2**-6) & (c is not None)] = 0\n",
        "add/every-code",
        "sm90",
    ),
    grouped(
        "tiles of a second wave skipped",
        "    store(d, total)\n\n\ndef nn",
        "    total[1408:, 2112:] = 0\n    store(d, total)\n\n\ndef nn",
        "contiguous/several-waves",
        "sm90",
    ),
    arithmetic("small scales clamped", SCALED, f"np.maximum({SCALED}, 1e-20)", "bounded/tiny", "sm90"),
    arithmetic("sums clamped", DONE, f"    total = total.clip(-1e25, 1e25)\n{DONE}", "bounded/huge"),
    scales("subnormal codes flushed", CODES, f"{WIDENED} * (abs({WIDENED}) >= 2**-6)", "exact/every-code"),
    scales("codes clamped at 240", CODES, f"{WIDENED}.clip(-240, 240)", "exact/every-code", "sm90"),
    arithmetic(
        "partial block of K skipped",
        "range(0, a.codes.shape[1], width)",
        "range(0, a.codes.shape[1] // width * width, width)",
        "exact/tails",
    ),
    arithmetic(
        "scales reused after 32 blocks",
        "a.scales[:, start // a.width]",
        "a.scales[:, start // a.width % 32]",
        "exact/long-k",
    ),
    arithmetic("second wave of tiles skipped", DONE, f"    total[1024:, 1024:] = 0\n{DONE}", "exact/many-tiles"),
    # Layouts
    scales(
        "last block of N takes the scale before it",
        "np.arange(rows) // height, :]",
        "np.minimum(np.arange(rows) // height, max(rows // height - 1, 0)), :]",
        "reports/float32-block-scales",
    ),
    scales(
        "packed bytes read from the top",
        "np.ascontiguousarray(words).view(np.uint8)",
        "np.ascontiguousarray(words).byteswap().view(np.uint8)",
        "layout/packed-scales",
    ),
    scales(
        "packed scales read without their padding",
        "        _require_column_major(sf)\n",
        "        sf = sf.as_strided(sf.shape, [*sf.strides[:-1], mn])\n",
        "layout/packed-scales",
    ),
    scales(
        "strides of B scales ignored",
        "        _require_dense(sf)\n",
        "        sf = sf.as_strided(sf.shape, [*sf.strides[:-2], sf.shape[-1], 1])\n",
        "layout/transposed-scales",
        "sm90",
    ),
    scales(
        "row stride of the operands ignored",
        "    *groups, rows, k = codes.shape\n",
        "    *groups, rows, k = codes.shape\n"
        "    codes = codes.as_strided([rows, k], [k, 1]) if not groups and codes.strides[1] == 1 else codes\n",
        "layout/strided",
    ),
    Bug("row stride of d ignored", wrap=replacing("fp8_gemm_nt", takes_d_for_contiguous), first="layout/strided"),
    Bug("store past the last column", wrap=replacing("fp8_gemm_nt", stores_whole_tiles), first="layout/strided"),
    Bug("an input overwritten", wrap=replacing("fp8_gemm_nt", clears_its_scales), first="exact/dense"),
    # Accumulation
    outputs("c ignored", "    return to_numpy(c)", "    return 0 * to_numpy(c)", "add/in-place", "sm90"),
    outputs("d taken for c", "    return to_numpy(c)", "    return to_numpy(d)", "add/separate-c"),
    outputs("c rounded to bfloat16", "    return to_numpy(c)", f"    return to_numpy(c){BFLOAT16}", "add/in-place"),
    outputs(
        "d read with a weight of zero", "np.zeros(d.shape, np.float32)", '0 * to_numpy(d).astype("f")', "exact/dense"
    ),
    Bug("a separate c overwritten", wrap=replacing("fp8_gemm_nt", adds_into_c_too), first="add/separate-c"),
    dense(
        "bias added after rounding",
        "total + multiplier(m, n, k)(left, right)",
        f"total + (lambda p: p if bias is None else p{BFLOAT16})(multiplier(m, n, k)(left, right))",
        "add/bias",
    ),
    dense("nothing written for K of zero", "if m == 0 or n == 0:", "if 0 in (m, n, k):", "exact/no-k"),
    k_grouped(
        "empty K group shifts the next",
        "[group for group, k in enumerate(ks) if k]",
        "range(len(lefts))",
        "add/k-grouped",
    ),
    Bug("a race after a dead channel", wrap=fails_now_and_then, host="sm90", first="bounded/k-grouped"),
    # Groups
    grouped(
        "empty group shifts the weights",
        "left.take(rows), right.take(group)",
        "left.take(rows), right.take(len(set(owners[(owners >= 0) & (owners < group)])))",
        "contiguous/empty-groups",
    ),
    grouped(
        "scales of group 0 for every group",
        "left.take(rows), right.take(group)",
        "left.take(rows), Matrix(right.codes[group], right.scales[0], right.width)",
        "contiguous/ragged",
        "sm90",
    ),
    grouped(
        "half tile skipped unless its last row is valid",
        "indices[rows - rows % _WARP_GROUP_ROWS] < 0",
        "indices[rows | 63] < 0",
        "contiguous/ragged",
        "sm90",
    ),
    grouped(
        "padding rows leak into valid ones",
        "    layout = to_numpy(grouped_layout)\n",
        "    layout = to_numpy(grouped_layout)\n    left.codes[:-1] += 0 * left.codes[1:]\n",
        "contiguous/ragged",
    ),
    grouped("only 32 groups served", "enumerate(counts)", "enumerate(counts[:32])", "masked/many-groups"),
    grouped("only two tiles of a group served", "enumerate(counts)", "enumerate(counts.clip(max=256))", "masked"),
    grouped(
        "grouped scales wrap round after 8 blocks",
        "    return left, right\n",
        "    left.scales[..., 8:16] = left.scales[..., : left.scales[..., 8:16].shape[-1]]\n    return left, right\n",
        "*/long-k",
    ),
    grouped("masked count one short", "enumerate(counts)", "enumerate(np.maximum(counts - 1, 0))", "masked/ragged"),
    grouped(
        "masked call stops at an empty group",
        "enumerate(counts)",
        "enumerate(counts * np.cumprod(counts > 0))",
        "masked/empty-groups",
    ),
    Bug(
        "expected_m taken for the count",
        wrap=replacing("m_grouped_fp8_gemm_nt_masked", takes_the_hint_for_the_count),
        first="masked/ragged",
    ),
    Bug(
        "an alias bound to a faulty kernel",
        wrap=replacing("fp8_m_grouped_gemm_nt_masked", takes_the_hint_for_the_count),
        first="names/masked",
    ),
    # Calling again
    Bug("a stale scale in one small call of a hundred", wrap=takes_a_stale_scale, host="sm90", first="again/decode"),
    Bug(
        "strides of a cached by its shape",
        wrap=remembers(
            lambda a: tuple(a[0].shape), lambda old, a: [(a[0].as_strided(a[0].shape, old[0], a[0].offset), a[1])]
        ),
        host="sm90",
        first="again/decode",
    ),
    Bug(
        "scales of a cached by their address",
        wrap=remembers(lambda a: a[1].data_ptr(), lambda old, a: [(a[0], old[1])]),
        host="sm90",
        first="again/dense",
    ),
    # Memory
    Bug("a store before d", wrap=writes_at(lambda d: -2), first="exact/dense"),
    Bug("a store after d", wrap=writes_at(lambda d: 2 * d.shape[0] * d.shape[1]), first="exact/dense"),
    Bug("a load after b", wrap=replacing("fp8_gemm_nt", reads_past_b_with_a_weight_of_zero), first="exact/dense"),
    # Large counts
    grouped("counts kept in 16 bits", "enumerate(counts)", "enumerate(counts % 2**16)", "pairs/masked"),
    grouped(
        "weights found at an offset of 31 bits",
        "left.take(rows), right.take(group)",
        "left.take(rows), right.take(group if group * n * k < 2**31 else 0)",
        "large/contiguous-b",
        large=True,
    ),
    # Helpers
    casts("UE8M0 scale rounded to nearest", "np.uint32(_MANTISSA)) >> 23", "np.uint32(2**22)) >> 23", "helpers"),
    casts(
        "codes not requantised for UE8M0",
        "(np.float32(1) / sf)",
        "(448 / np.maximum(np.abs(blocks).max(axis=(1, 3)), np.float32(1e-4)))",
        "helpers",
    ),
    casts("peak taken without abs", "np.abs(blocks).max", "blocks.max", "helpers"),
    casts("floor on the peak too high", "np.float32(1e-4)", "np.float32(1e-3)", "helpers"),
    scales(
        "scales aligned to 8 rows",
        "return x + -x % (16 // element_size)",
        "return x + -x % (32 // element_size)",
        "helpers",
    ),
]
