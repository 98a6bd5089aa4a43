"""A fake of the native module of PaddleFleet's DeepGEMM. The arithmetic is imported on the first call."""

import inspect
from contextvars import copy_context
from importlib import import_module
from typing import Any, NoReturn

from opmatrix_fakes import gemm, machine, names, release

machine.reach("deep_gemm_cpp")

__opmatrix_fake__ = True

_DEFECTS = release.defects_of("deep_gemm", __file__, alone="small-m-with-c short-strided-storage race-between-k-groups")


# Like a pybind11 function, it has no signature but the one in its docstring. Callers that probe for a keyword differ.
class _Native:
    __opmatrix_fake__ = True

    def __init__(self, module: str, name: str) -> None:
        self.__name__ = name
        self._module = f"opmatrix_fakes.gemm.{module}"

    def __call__(self, *arguments: Any, **keywords: Any) -> Any:
        context = copy_context()
        context.run(import_module("opmatrix_fakes.gemm.defects").present.set, _DEFECTS)
        return context.run(self._kernel(), *arguments, **keywords)

    def __repr__(self) -> str:
        return f"<fake built-in method {self.__name__}>"

    @property
    def __signature__(self) -> NoReturn:
        raise ValueError(f"no signature found for builtin {self!r}")

    @property
    def __doc__(self) -> str:  # type: ignore[override]
        return f"{self.__name__}{inspect.signature(self._kernel())}"

    def _kernel(self) -> Any:
        return getattr(import_module(self._module), self.__name__)


fp8_gemm_nt = fp8_fp4_gemm_nt = _Native("dense", "fp8_gemm_nt")
fp8_gemm_nn = fp8_fp4_gemm_nn = _Native("dense", "fp8_gemm_nn")
fp8_gemm_tn = fp8_fp4_gemm_tn = _Native("dense", "fp8_gemm_tn")
fp8_gemm_tt = fp8_fp4_gemm_tt = _Native("dense", "fp8_gemm_tt")
m_grouped_fp8_gemm_nt_contiguous = m_grouped_fp8_fp4_gemm_nt_contiguous = _Native("grouped", "nt_contiguous")
m_grouped_fp8_gemm_nn_contiguous = m_grouped_fp8_fp4_gemm_nn_contiguous = _Native("grouped", "nn_contiguous")
m_grouped_fp8_gemm_nt_masked = m_grouped_fp8_fp4_gemm_nt_masked = _Native("grouped", "nt_masked")
k_grouped_fp8_gemm_nt_contiguous = _Native("k_grouped", "nt_contiguous")
k_grouped_fp8_gemm_tn_contiguous = _Native("k_grouped", "tn_contiguous")

transform_sf_into_required_layout = _Native("scales", "transform_sf_into_required_layout")
get_tma_aligned_size = _Native("scales", "get_tma_aligned_size")
get_mn_major_tma_aligned_tensor = _Native("scales", "get_mn_major_tma_aligned_tensor")
get_mn_major_tma_aligned_packed_ue8m0_tensor = _Native("scales", "get_mn_major_tma_aligned_packed_ue8m0_tensor")

names.declare(
    globals(),
    """
    bf16_gemm_nt bf16_gemm_nn bf16_gemm_tn bf16_gemm_tt k_grouped_bf16_gemm_tn_contiguous
    m_grouped_bf16_gemm_nt_contiguous m_grouped_bf16_gemm_nn_contiguous m_grouped_bf16_gemm_nt_masked
    cublaslt_gemm_nt cublaslt_gemm_nn cublaslt_gemm_tn cublaslt_gemm_tt
    einsum fp8_einsum fp8_gemm_nt_skip_head_mid tf32_hc_prenorm_gemm
    fp8_mqa_logits fp8_paged_mqa_logits fp8_fp4_mqa_logits fp8_fp4_paged_mqa_logits get_paged_mqa_logits_metadata
    """,
    owner="deep_gemm",
)


def set_num_sms(new_num_sms: int) -> None:
    gemm.settings["num_sms"] = new_num_sms


def get_num_sms() -> int:
    return int(gemm.settings["num_sms"])


def set_tc_util(new_tc_util: int) -> None:
    gemm.settings["tc_util"] = new_tc_util


def get_tc_util() -> int:
    return int(gemm.settings["tc_util"])


def set_pdl(new_enable_pdl: bool) -> None:
    gemm.settings["pdl"] = new_enable_pdl


def get_pdl() -> bool:
    return bool(gemm.settings["pdl"])


def set_ignore_compile_dims(new_value: bool) -> None:
    gemm.settings["ignore_compile_dims"] = new_value


def set_block_size_multiple_of(new_value: int | tuple[int, int]) -> None:
    gemm.settings["block_size_multiple_of"] = new_value


def set_mk_alignment_for_contiguous_layout(new_value: int) -> None:
    gemm.settings["alignment"] = new_value


def get_mk_alignment_for_contiguous_layout() -> int:
    return int(gemm.settings["alignment"])
