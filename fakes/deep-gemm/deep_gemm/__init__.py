"""A fake of PaddleFleet's fork of DeepGEMM. It computes FP8 GEMMs on the CPU."""

# The fork is still written against PyTorch, so it loads only in the scope of Paddle's torch proxy.
import torch  # noqa: F401

# isort: split
import deep_gemm_cpp
from deep_gemm_cpp import *  # noqa: F403

from opmatrix_fakes import machine, names

from . import utils as utils
from .utils import *  # noqa: F403

machine.reach("cuda_home")

fp8_m_grouped_gemm_nt_masked = deep_gemm_cpp.m_grouped_fp8_gemm_nt_masked

__opmatrix_fake__ = True
__version__ = "2.5.0"

globals()["bf16_m_grouped_gemm_nt_masked"] = globals()["m_grouped_bf16_gemm_nt_masked"]
names.submodule(
    globals(),
    "mega",
    exported="SymmBuffer fp8_fp4_mega_moe get_symm_buffer_for_mega_moe transform_weights_for_mega_moe",
)

_testing = names.submodule(globals(), "testing")
names.submodule(_testing, "bench", exported="bench bench_kineto empty_suppress suppress_stdout_stderr")
names.submodule(_testing, "numeric", exported="calc_diff count_bytes")
names.submodule(_testing, "utils", exported="get_arch_major ignore_env test_filter")

_legacy = names.submodule(globals(), "legacy")
for _module, _layouts in ("m", "nt nn"), ("a_fused_m", "nt nn"), ("a_fused_k", "tn"), ("b_fused_k", "tn"):
    _kernels = " ".join(f"{_module}_grouped_bf16_gemm_{layout}_contiguous_tl" for layout in _layouts.split())
    names.submodule(_legacy, f"{_module}_grouped_gemm", exported=_kernels)
