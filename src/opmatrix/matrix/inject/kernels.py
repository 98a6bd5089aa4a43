"""The kernels and modules that only a GPU build of Paddle has, and the fakes that supply them."""

from __future__ import annotations

import importlib.util
from collections.abc import Collection
from importlib.machinery import ModuleSpec
from pathlib import Path

from opmatrix.matrix.faults import BUILTIN_DEEP_EP, BUILTIN_DEEP_GEMM

# From a module of opmatrix_fakes to the functions of paddle._C_ops that it has, under the same names.
KERNELS = {
    "attention.builtin": (
        "calc_reduced_attn_scores",
        "flash_attn",
        "flash_attn_grad",
        "flash_attn_qkvpacked",
        "flash_attn_qkvpacked_grad",
        "flash_attn_unpadded",
        "flash_attn_unpadded_grad",
        "flash_attn_v3",
        "flash_attn_v3_grad",
        "flash_attn_v3_varlen",
        "flash_attn_v3_varlen_grad",
        "flash_attn_varlen_qkvpacked",
        "flash_attn_varlen_qkvpacked_grad",
        "flashmask_attention",
        "flashmask_attention_grad",
        "flashmask_attention_v2",
        "flashmask_attention_v2_grad",
    ),
    "fused.cublas": ("fp8_gemm_blockwise_",),
    "fused.permute": ("moe_permute", "moe_unpermute"),
    "fused.quantisers": (
        "fp8_quant_blockwise",
        "fused_act_dequant",
        "fused_stack_quant",
        "fused_stack_transpose_quant",
        "fused_swiglu_weighted_bwd",
        "fused_transpose_split_quant",
        "fused_transpose_wlch_split_quant",
        "fused_weighted_swiglu_act_quant",
    ),
    "norms": ("fused_rms_norm_ext", "fused_rms_norm_ext_grad", "rms_norm"),
}

# Paddle's own modules that call those kernels, and so must hear the simulated host.
FRONT_ENDS = {
    "paddle.incubate.nn.functional.fp8",
    "paddle.nn.functional.flash_attention",
    "paddle.nn.functional.moe_permute",
    "paddle.nn.functional.moe_unpermute",
}

# From a module's name in Paddle to its source in opmatrix_fakes. None is a package that only holds another.
BUILTIN_MODULES = {
    BUILTIN_DEEP_EP: "ep/builtin.py",
    BUILTIN_DEEP_GEMM: "gemm/builtin.py",
    BUILTIN_DEEP_GEMM.rpartition(".")[0]: None,
}


class BuiltinFinder:
    def __init__(self, runtime: Path, retired: Collection[str]) -> None:
        self._runtime = runtime
        gone = {*retired, *(name.rpartition(".")[0] for name in retired)}
        self._sources = {name: source for name, source in BUILTIN_MODULES.items() if name not in gone}

    def find_spec(self, name: str, path: object = None, target: object = None) -> ModuleSpec | None:
        if name not in self._sources:
            return None
        if source := self._sources[name]:
            return importlib.util.spec_from_file_location(name, self._runtime / source)
        return ModuleSpec(name, None, is_package=True)
