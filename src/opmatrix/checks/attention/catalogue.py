"""The fixed cases, by check id. Lengths sit on and beside tile edges, and most leave a tail."""

from __future__ import annotations

from dataclasses import replace
from typing import Any

from opmatrix.checks.attention import again
from opmatrix.checks.attention.cases import FAMILIES, Case
from opmatrix.checks.attention.huge import Copies
from opmatrix.checks.attention.layouts import BROADCASTS, FUSED, LAYOUTS
from opmatrix.checks.attention.numerics import FAR_LSE
from opmatrix.checks.defects import Defect
from opmatrix.checks.model import fixed

# Grouped queries, with a different mask for each batch entry and key head.
_GROUPED: dict[str, Any] = {"batch": 2, "heads": 4, "kv_heads": 2, "mask_heads": 2}


def _square(tokens: int, mask: str, values: str = "normal", **fields: Any) -> Case:
    return Case(tokens, tokens, mask, values, **fields)


QUICK = {
    "exact/documents": _square(300, "powers-of-two", "exact"),
    "exact/documents-float16": _square(300, "powers-of-two", "exact", dtype="float16"),
    "exact/grouped-heads": _square(141, "powers-of-two", "exact", **_GROUPED),
    "exact/causal": _square(257, "causal", "exact"),
    "exact/long-rows": Case(3, 1500, "full", "exact"),
    # A sound bound on the gradients of dense inputs is loose. These inputs make it tight.
    "backward/one-hot": _square(200, "sliding-window", "one-hot", dim=128),
    "backward/one-hot-float16": _square(260, "band", "one-hot", dim=128, dtype="float16"),
    "backward/one-hot-grouped": _square(130, "causal-document", "one-hot", dtype="float16", **_GROUPED),
    "backward/one-hot-scale": _square(130, "causal", "one-hot", dtype="float16", softmax_scale=0.2),
    "backward/one-hot-unequal": Case(70, 200, "causal", "one-hot", dtype="float16"),
    "backward/one-hot-two-spans": _square(260, "any-causal-2", "one-hot", dtype="float16", batch=2),
    "backward/one-hot-192-128": _square(140, "causal-document", "one-hot", dim=192, value_dim=128),
    "backward/deterministic": _square(260, "causal-document", "one-hot", heads=2, deterministic=True),
    # The order of a sum shows only in its rare ties, so these have many sums, each over many tiles or heads.
    "backward/deterministic-grouped": _square(700, "full", heads=4, deterministic=True),
    "backward/deterministic-grouped-128": _square(900, "causal", heads=6, kv_heads=2, dim=128, deterministic=True),
    "backward/long-rows": Case(24, 5000, "full", "aligned"),
    "backward/long-columns": Case(5000, 24, "full", "aligned"),
    **{f"masks/{name}": _square(391, name, heads=2, kv_heads=2, mask_heads=2) for name in FAMILIES},
    **{f"edges/{tokens}": _square(tokens, "causal") for tokens in (1, 2, 63, 64, 65, 127, 128, 129, 256, 257)},
    **{
        f"lengths/{queries}x{keys}-{mask}": Case(queries, keys, mask)
        for queries, keys in ((1, 300), (127, 128), (128, 127), (130, 1), (90, 333), (333, 90))
        for mask in ("full", "causal")
    },
    "lengths/90x333-none-causal": Case(90, 333, "none-causal"),
    # Neither int16 nor float16 holds this row number.
    "lengths/33001x8-full": Case(33_001, 8, "full", dim=32, backward=False),
    "heads/grouped": _square(150, "causal-document", **_GROUPED),
    "heads/one-key-head": _square(130, "document", heads=7),
    "heads/shared-mask": _square(130, "any-2", batch=3, heads=4, kv_heads=2),
    "heads/four-columns": Case(70, 140, "any-4", **_GROUPED),
    "heads/mask-by-query-head": _square(130, "random-eviction", heads=4, kv_heads=2, mask_heads=4),
    "heads/groups-of-16": Case(3, 140, "requests", heads=32, kv_heads=2, dim=128),
    **{f"dims/{dim}": _square(140, "causal-document", dim=dim) for dim in (32, 40, 72, 96, 128, 160, 256)},
    "dims/192-128": _square(140, "causal-document", dim=192, value_dim=128, backward=False),
    **{
        f"values/{values}-{dtype}": _square(300, "prefix-causal", values, dtype=dtype)
        for values in ("positive", "peaked", "shifted", "sloped", "tiny", "huge")
        for dtype in ("bfloat16", "float16")
    },
    # Some rows see nothing in the first tile that their neighbours do, so their maximum starts late.
    "values/shifted-documents": _square(391, "document", "shifted", batch=2),
    "values/sunken": _square(300, "prefix-causal", "sunken", backward=False),
    "options/softmax-scale": _square(140, "causal-document", softmax_scale=0.3),
    "options/window-causal": _square(200, "none-causal", window_size=64, batch=2),
    "options/window-both-sides": _square(200, "none", window_size=(5, 70)),
    "options/window-causal-pair": _square(140, "none-causal", window_size=(70, 5)),
    "options/window-one-number": _square(140, "none", window_size=33),
    "options/window-zero": _square(70, "none", window_size=0),
    "options/window-wider-than-all": _square(70, "none", window_size=(69, 200)),
    "options/block-mask": Case(260, 390, "full", dim=128, block_mask=True, heads=2, kv_heads=2, mask_heads=2),
    "options/block-mask-grouped": _square(140, "causal", dim=128, block_mask=True, **_GROUPED),
    "options/sink": _square(200, "causal-document", "one-hot", heads=4, kv_heads=2, sink=True),
    "options/without-lse": _square(140, "causal-document", lse=False),
    "options/strided": _square(140, "causal-document", strided=True, backward=False, **_GROUPED),
    "fastdeploy/mixed-batch": Case(200, 700, "requests", heads=8, kv_heads=2, dim=128, backward=False),
    "fastdeploy/decode": Case(1, 1000, "requests", heads=8, dim=128, backward=False),
    "large/causal": _square(4353, "none-causal", "aimed", sampled=256),
    "large/causal-mask": _square(4353, "causal", "aimed", dim=128, sampled=256),
    "large/window": _square(4353, "none-causal", "aimed", window_size=1100, sampled=256),
    "large/documents": _square(33_001, "short-documents", "aligned", dim=32, sampled=128),
    "large/keys": Case(5, 66_001, "causal", "aligned", dim=32),
    "large/decode": Case(1, 33_001, "requests", "aimed", heads=2, dim=128, backward=False),
    "large/queries": Case(66_001, 8, "any-2", dim=32, sampled=256),
    # FA2 read indices beyond the last key: https://github.com/PaddlePaddle/flash-attention/pull/95
    "reports/indices-past-last-key": _square(129, "any-2", **_GROUPED),
    # FA3 misplaced block_mask on long rows: https://github.com/PaddlePaddle/flash-attention/pull/104
    "reports/block-mask-offset": Case(130, 16_600, "full", "exact", dim=128, block_mask=True, backward=False),
}

DEFECTS = {
    "reports/sink-overflow": (
        _square(200, "causal-document", "shifted", heads=4, kv_heads=2, sink=True, distant_sink=True),
        Defect(
            "FA4 gives +inf for lse where all of a row's scores lie about 89 or more below the sink.",
            "https://github.com/PaddlePaddle/flash-attention/blob/9985af538d20bd7a56c7a5f5ea13294d454a011a"
            "/flashmask/flash_mask/cute/flash_fwd_sm100.py#L4129-L4131",
            sign=rf"^{FAR_LSE}: .* such as inf in place of",
        ),
    ),
}

_PLAIN = Case(70, 70, "causal-document", batch=2, heads=2, kv_heads=2, dim=128)
_OPTIONS: tuple[dict[str, Any], ...] = (
    *({"mask": mask} for mask in ("none", "none-causal", "any-causal-2", "document", "any-4")),
    *({"mask": "none-causal", "window_size": window} for window in (5, 30)),
    {"dtype": "float16"},
    {"softmax_scale": 0.2},
    {"mask_heads": 2},
    {"kv_heads": 1},
    {"value_dim": 64},
    {"batch": 1},
    {"queries": 9},
    {"keys": 140},
    *({option: True} for option in ("sink", "block_mask", "deterministic")),
    *({option: False} for option in ("lse", "backward")),
)
_LAYOUTS: tuple[dict[str, Any], ...] = (
    *({f"{name}_layout": "all-gaps"} for name in _PLAIN.layouts),
    *(
        {f"{name}_layout": layout for name in _PLAIN.layouts}
        for layout in LAYOUTS
        if layout not in ("contiguous", "all-gaps", "last-axis-strided", "one-number", *BROADCASTS)
    ),
    *({"fused": fused} for fused in FUSED if fused != "separate"),
)
_SMALL = replace(_PLAIN, queries=20, keys=20)
_LAYER = _square(140, "causal-document", **_GROUPED)

AGAIN = [
    fixed("again/options", again.one_change_at_a_time, again.Changes(_PLAIN, _OPTIONS)),
    *(
        fixed(f"again/layouts-{dim}", again.one_change_at_a_time, again.Changes(replace(_SMALL, dim=dim), _LAYOUTS))
        for dim in (128, 256)
    ),
    fixed("again/refilled", again.refilled, _square(390, "causal-document")),
    fixed("again/refilled-sink", again.refilled, replace(_PLAIN, sink=True)),
    fixed("again/refilled-block-mask", again.refilled, Case(260, 260, "document", dim=128, block_mask=True)),
    fixed("again/overlapping", again.overlapping, (_LAYER, _LAYER, _square(70, "document"))),
    fixed("again/overlapping-scales", again.overlapping, (replace(_PLAIN, softmax_scale=0.2), _PLAIN)),
    fixed("again/backward-twice", again.backward_twice, _LAYER),
    fixed("again/many-decodes", again.many_times, Case(1, 260, "requests", heads=2, dim=128, backward=False)),
    fixed("again/many-steps", again.many_times, _square(130, "causal-document")),
    fixed("again/many-deterministic", again.many_times, Case(20, 130, "document", heads=2, deterministic=True)),
]

EVERY_SIZE = fixed(
    "dims/every-size",
    again.one_change_at_a_time,
    again.Changes(
        _square(140, "causal-document", "one-hot", heads=2),
        (
            # 48 is left to reports/broadcast-strides.
            *({"dim": dim} for dim in range(8, 257, 8) if dim != 48),
            *({"dim": 128, "value_dim": dim} for dim in range(8, 128, 8)),
            *({"dim": dim, "value_dim": 128} for dim in range(8, 128, 8)),
        ),
    ),
    profile="full",
)

# No other check has this head dimension, so the first call here compiles the kernel that the later ones get.
_BROADCAST = Case(70, 70, "causal-document", dim=48, k_layout="same-for-batch", **_GROUPED)
BROADCAST = fixed(
    "reports/broadcast-strides",
    again.one_change_at_a_time,
    again.Changes(
        _BROADCAST,
        tuple({f"{name}_layout": layout for name in _BROADCAST.layouts} for layout in ("contiguous", *BROADCASTS)),
    ),
    defect=Defect(
        "FA4 compiles a stride of 0 into its kernel, and then uses that kernel for other strides.",
        "https://github.com/Dao-AILab/flash-attention/pull/2298",
        kinds=("mismatch", "raised", "crash"),
        providers=("old", "new", "standalone"),
        in_fakes=False,
    ),
)

FULL = {
    "production/fastdeploy-prefill": Case(4096, 8192, "requests", heads=16, kv_heads=2, dim=128, backward=False),
    # Over so many equal weights the output would be smaller than its bound.
    "production/fastdeploy-decode": Case(1, 65_536, "requests", "peaked", heads=8, dim=128, backward=False),
    "production/packed-training": _square(8192, "causal-document", heads=4, dim=128),
    "production/packed-training-one-hot": _square(8192, "document", "one-hot", dim=128),
    "production/shared-question": _square(4096, "shared-question", dim=128, **_GROUPED),
    "production/global-window": _square(8192, "global-window", dim=128),
    "production/float16": _square(2048, "causal", heads=4, kv_heads=2, dim=128, dtype="float16"),
    "production/causal-16385": _square(16_385, "causal", dim=128, backward=False),
    "production/window-32768": _square(32_768, "sliding-window", dim=128),
    "production/block-mask": Case(1024, 33_000, "full", dim=128, block_mask=True),
    "production/dims-192-128": _square(2048, "causal-document", heads=2, kv_heads=2, dim=192, value_dim=128),
    "production/causal-32769": _square(32_769, "none-causal", "aimed", dim=128, sampled=512),
    "production/documents-131072": _square(131_072, "short-causal-documents", "aligned", sampled=1024),
    "production/long-rows": Case(130, 131_072, "full", "aligned", dim=128),
    "production/heads-past-16-bits": Case(2, 3, "any-2", batch=257, heads=256, kv_heads=64, mask_heads=64),
    "production/dims-512": _square(1024, "causal-document", heads=2, dim=512),
    "production/dims-576-512": _square(1024, "causal-document", heads=2, dim=576, value_dim=512),
}

# Each has about 1.03 x 2^31 elements: in q and the output, in k and v, and in all of them with their gradients.
HUGE = {
    "huge/queries": Copies(Case(4100, 40, "any-2", batch=3, heads=4, dim=128, backward=False), "batch", 352),
    "huge/keys": Copies(
        Case(8, 131_072, "causal", "aimed", heads=3, kv_heads=3, dim=128, fused="v-in-k", backward=False), "head", 44
    ),
    "huge/training": Copies(
        _square(32_768, "short-causal-documents", "aligned", heads=3, kv_heads=3, dim=128, sampled=256), "head", 176
    ),
}
