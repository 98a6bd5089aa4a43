"""The kernels and modules that only a GPU build of Paddle has, and the fakes that supply them."""

from __future__ import annotations

import importlib.util
from collections.abc import Collection
from importlib.machinery import ModuleSpec
from pathlib import Path

from opmatrix.matrix.faults import BUILTIN_DEEP_EP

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
}

# From a module's name in Paddle to its source in opmatrix_fakes.
BUILTIN_MODULES = {
    BUILTIN_DEEP_EP: "ep/builtin.py",
}


class BuiltinFinder:
    def __init__(self, runtime: Path, retired: Collection[str]) -> None:
        self._sources = {name: runtime / source for name, source in BUILTIN_MODULES.items() if name not in retired}

    def find_spec(self, name: str, path: object = None, target: object = None) -> ModuleSpec | None:
        return importlib.util.spec_from_file_location(name, self._sources[name]) if name in self._sources else None
