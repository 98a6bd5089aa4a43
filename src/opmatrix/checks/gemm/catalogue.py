"""The fixed cases. Exact inputs come first: they need no tolerance, and they catch the most.

The real library compiles a kernel for each N and K, so the cases share a few.
"""

from __future__ import annotations

from dataclasses import replace
from functools import partial

from opmatrix.checks.gemm import defects
from opmatrix.checks.gemm.cases import Case
from opmatrix.checks.gemm.contract import LONG, LONG_K
from opmatrix.checks.gemm.helpers import check_row_major_scales
from opmatrix.checks.gemm.numerics import (
    check_each,
    check_every_k,
    check_every_name,
    check_mantissa_shows,
    check_product,
)
from opmatrix.checks.model import fixed

# Three blocks of N and five of K: no scale matrix is square, and packed scales need a second word.
DENSE = Case(m=130, n=384, k=640)
WEIGHT_GRADIENT = Case(m=132, n=192, k=384, add="in-place", output="float32")
CONTIGUOUS = Case("contiguous", n=256, k=384, groups=(130, 1, 128, 65))
MASKED = Case("masked", m=256, n=256, k=384, groups=(129, 1, 256, 64))
K_GROUPED = Case("k-grouped", m=128, n=256, groups=(256, 0, 128, 640), add="in-place", output="float32")
TAILS = Case(m=129, n=136, k=144)
_ONE_OF_EACH = (DENSE, WEIGHT_GRADIENT, CONTIGUOUS, MASKED, K_GROUPED)
_sampled = partial(Case, sampled=True)

_PRODUCTS = {
    "exact/dense": DENSE,
    "exact/one-tile": Case(m=128),
    "exact/one-row": replace(DENSE, m=1),
    "exact/tails": TAILS,
    "exact/just-short-of-a-tile": Case(m=127, n=120, k=112),
    "exact/smallest": Case(m=1, n=8, k=16),
    "exact/many-tiles": Case(m=1100, n=1088, k=128),
    # On Hopper these two get wide tiles and multicast, and each SM gets several tiles, as in production.
    "exact/several-waves": Case(m=2200, n=2176, k=384),
    "contiguous/several-waves": Case("contiguous", n=2304, k=256, groups=(900, 1, 700, 500)),
    "exact/long-k": Case(m=33, n=64, k=7168),
    "exact/long-k-of-one-sign": Case(m=33, n=64, k=7168, values="positive-integers"),
    "exact/every-code": Case(m=254, n=256, k=384, values="every-code"),
    "exact/saturated": replace(DENSE, values="saturated"),
    "exact/no-rows": replace(DENSE, m=0),
    "exact/no-k": replace(DENSE, k=0),
    "exact/float32-output": replace(DENSE, output="float32"),
    "layout/strided": replace(TAILS, strided=True),
    "layout/row-major-scales": replace(DENSE, m=132, scales="row-major"),
    "layout/column-major-scales": replace(DENSE, scales="column-major"),
    "layout/transposed-scales": replace(DENSE, m=132, scales="transposed"),
    "layout/packed-scales": replace(DENSE, scales="packed"),
    "layout/packed-wide-scales": replace(DENSE, scales="packed", values="wide-scales"),
    **{f"layout/{form}": replace(DENSE, m=144, form=form) for form in ("nn", "tn", "tt")},
    "add/in-place": WEIGHT_GRADIENT,
    "add/separate-c": replace(WEIGHT_GRADIENT, add="c"),
    "add/strided-tails": replace(TAILS, add="in-place", output="float32", strided=True),
    "add/no-k": replace(WEIGHT_GRADIENT, add="c", k=0),
    "add/every-code": replace(WEIGHT_GRADIENT, m=254, n=256, values="every-code"),
    "add/bias": replace(DENSE, add="bias", scales="packed"),
    "add/k-grouped": K_GROUPED,
    "contiguous/ragged": CONTIGUOUS,
    "contiguous/no-padding": replace(CONTIGUOUS, groups=(128, 256, 128)),
    "contiguous/empty-groups": replace(CONTIGUOUS, groups=(0, 63, 0, 0, 129, 0)),
    "contiguous/no-rows": replace(CONTIGUOUS, groups=(0, 0)),
    "contiguous/padding-at-the-end": replace(CONTIGUOUS, m=128),
    "contiguous/tails": replace(CONTIGUOUS, n=136, k=144),
    "contiguous/long-k": Case("contiguous", n=64, k=2176, groups=(17, 2)),
    "contiguous/many-groups": Case("contiguous", groups=(3, 0, 1, 17) * 10),
    "contiguous/row-major-scales": replace(CONTIGUOUS, scales="row-major"),
    "contiguous/column-major-scales": replace(CONTIGUOUS, scales="column-major"),
    "contiguous/packed-scales": replace(CONTIGUOUS, scales="packed"),
    "masked/ragged": MASKED,
    "masked/empty-groups": replace(MASKED, groups=(0, 200, 0, 3)),
    "masked/no-rows": replace(MASKED, groups=(0, 0, 0, 0)),
    # Five tiles in one group, where expected_m is less than one.
    "masked/one-large-group": Case("masked", m=640, groups=(0, 0, 600, 0, 1, 0, 0, 0)),
    "masked/tails": replace(MASKED, n=136, k=144),
    "masked/long-k": Case("masked", m=128, n=64, k=2176, groups=(17, 2)),
    "masked/many-groups": Case("masked", m=128, groups=(3, 0, 1, 17) * 10),
    "masked/row-major-scales": replace(MASKED, scales="row-major"),
    "masked/column-major-scales": replace(MASKED, scales="column-major"),
    "masked/packed-scales": replace(MASKED, scales="packed"),
    **{
        f"bounded/{values}": replace(DENSE, values=values)
        for values in ("wide-scales", "normal", "uniform", "tiny", "huge", "heavy-tails")
    },
    "bounded/tails": replace(TAILS, values="normal"),
    "bounded/long-k": Case(m=33, n=64, k=7168, values="normal"),
    # With a float32 output, rounding does not hide the accumulator: these margins calibrate the bounds.
    "bounded/add": replace(WEIGHT_GRADIENT, values="normal"),
    "bounded/add-uniform": replace(WEIGHT_GRADIENT, values="uniform"),
    "bounded/add-long-k": replace(WEIGHT_GRADIENT, m=40, n=64, k=7168, values="uniform"),
    "bounded/add-wide-scales": replace(WEIGHT_GRADIENT, values="wide-scales"),
    "bounded/add-heavy-tails": replace(WEIGHT_GRADIENT, values="heavy-tails"),
    "bounded/k-grouped": replace(K_GROUPED, groups=(256, 128, 128, 256), values="dead-channel", repeats=5),
    "bounded/contiguous": replace(CONTIGUOUS, values="normal"),
    "bounded/masked": replace(MASKED, values="normal"),
    "long/contiguous-n": _sampled("contiguous", n=LONG, k=16, groups=(0, 3)),
    "long/contiguous-k": _sampled("contiguous", n=16, k=LONG_K, groups=(0, 3)),
    "long/masked-n": _sampled("masked", m=128, n=LONG, k=16, groups=(0, 3)),
    "long/masked-k": _sampled("masked", m=128, n=16, k=LONG_K, groups=(0, 3)),
    "long/k-grouped-m": replace(K_GROUPED, m=LONG_K, n=16, groups=(0, 128), sampled=True),
    "long/k-grouped-n": replace(K_GROUPED, m=48, n=LONG_K, groups=(0, 128), sampled=True),
    # A fault that strikes one call in a hundred escapes 700 calls once in a thousand runs.
    "again/decode": Case(m=16, n=64, k=256, again="moved", repeats=700),
    "again/dense": Case(m=68, n=64, k=256, again="refilled", repeats=200),
    "again/accumulate": replace(WEIGHT_GRADIENT, m=36, n=64, k=256, again="refilled", repeats=200),
    "again/contiguous": Case("contiguous", n=64, k=256, groups=(3, 0, 17), again="refilled", repeats=200),
    "again/masked": Case("masked", m=128, n=64, k=256, groups=(3, 0, 17), again="refilled", repeats=200),
    "again/k-grouped": replace(K_GROUPED, m=48, n=16, groups=(128, 0, 128), again="moved", repeats=200),
}

_BLOCK_SCALES = tuple(
    replace(case, scales=scales, b_blocks=True)
    for case, scales in (
        (replace(DENSE, m=132), "row-major"),
        (replace(DENSE, m=132), "transposed"),
        (TAILS, "column-major"),
        (CONTIGUOUS, "column-major"),
        (MASKED, "column-major"),
    )
)
_SHORT_GROUPS = (replace(MASKED, m=32, groups=(32, 17, 0, 32)), replace(MASKED, m=200, groups=(200, 130, 1, 64)))
# Upstream's own regression shape, where nearly every call goes wrong.
_DEAD_CHANNEL = replace(K_GROUPED, m=768, n=2048, groups=(128,) * 8, values="dead-channel")

QUICK = [
    *(fixed(id, check_product, case) for id, case in _PRODUCTS.items()),
    *(fixed(f"names/{case.task}", check_every_name, case) for case in _ONE_OF_EACH),
    fixed("exact/every-k", check_every_k, Case(m=17, n=64)),
    fixed("reports/masked-last-tile", check_each, _SHORT_GROUPS, defect=defects.LAST_TILE),
    fixed("reports/small-m-with-c", check_product, replace(WEIGHT_GRADIENT, m=32), defect=defects.SMALL_M),
    fixed("reports/float32-block-scales", check_each, _BLOCK_SCALES, defect=defects.ARANGE),
    fixed(
        "reports/odd-m-row-major-scales",
        check_row_major_scales,
        Case(m=9, n=64, k=7168, scales="row-major"),
        defect=defects.SHORT_STORAGE,
    ),
    fixed(
        "reports/strided-operands-with-c",
        check_product,
        replace(WEIGHT_GRADIENT, a_layout="gaps", b_layout="gaps"),
        defect=defects.ROW_STRIDES,
    ),
    fixed("reports/dead-channel", check_product, _DEAD_CHANNEL, defect=defects.RACE),
    fixed(
        "reports/scales-with-a-mantissa",
        check_mantissa_shows,
        replace(DENSE, m=132, values="normal", scales="row-major"),
        fakes_only="recent releases trap on the device (https://github.com/deepseek-ai/DeepGEMM/pull/112)",
    ),
]

# The (N, K) of the linear layers that upstream tests and tunes for.
_LAYERS = [(2112, 7168), (576, 7168), (24576, 1536), (32768, 512), (7168, 16384), (4096, 7168), (7168, 2048)]
_PREFILL = Case("contiguous", n=4096, k=7168, groups=(1203, 0, 877, 1024))
_DECODE = Case("masked", m=1024, n=7168, k=2048, groups=(20, 0, 1024, 193))
_PRODUCTION = {
    **{f"dense-128x{n}x{k}": Case(m=128, n=n, k=k) for n, k in _LAYERS},
    "dense-1x4096x7168": Case(m=1, n=4096, k=7168),
    "dense-4096x7168x2048": Case(m=4096, n=7168, k=2048),
    "dense-4096x4096x7168-normal": Case(m=4096, n=4096, k=7168, values="normal"),
    "dense-packed": Case(m=4096, n=2112, k=7168, scales="packed"),
    "weight-gradient": replace(WEIGHT_GRADIENT, m=2112, n=7168, k=4096),
    "contiguous": _PREFILL,
    "contiguous-normal": replace(_PREFILL, values="normal"),
    "masked": _DECODE,
    "masked-normal": replace(_DECODE, values="normal"),
}

# In each, one tensor passes 2^31 elements, and the work lies on both sides of that line.
_FEW_BUSY = (17, *[0] * 71, 130, 1, 64)
_LARGE = {
    "a": _sampled(m=2**18 + 130, n=64, k=8192),
    "b": _sampled(m=17, n=2**18 + 128, k=8192),
    "d": _sampled(m=2**16 + 130, n=2**15),
    "contiguous-b": _sampled("contiguous", n=4096, k=7168, groups=_FEW_BUSY),
    "masked-a": _sampled("masked", m=4096, k=7168, groups=_FEW_BUSY),
    "masked-b": _sampled("masked", m=256, n=4096, k=7168, groups=_FEW_BUSY),
    "masked-d": _sampled("masked", m=4096, n=7168, groups=_FEW_BUSY),
    # One group has work, so that the race is left to its own case.
    "k-grouped-a": replace(K_GROUPED, m=2**13, n=64, groups=(0, 2**18 + 128), values="normal", sampled=True),
}

FULL = [
    *(fixed(f"large/{id}", check_product, case, profile="full") for id, case in _LARGE.items()),
    *(fixed(f"production/{id}", check_product, case, profile="full") for id, case in _PRODUCTION.items()),
    # One group has work, so that the race is left to its own case.
    fixed(
        "reports/dead-channel-2048",
        check_product,
        replace(_DEAD_CHANNEL, m=2048, groups=(0, 768, 0), repeats=5),
        profile="full",
    ),
]
