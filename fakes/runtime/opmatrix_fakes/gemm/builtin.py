"""A fake of paddle.incubate.fp8.deep_gemm, DeepGEMM's first generation. It runs under that name, so its imports are
absolute. Its refusals are Python assertions, and the arithmetic is imported on the first call."""

import sys
from importlib import import_module
from types import ModuleType
from typing import Any

import paddle

from opmatrix_fakes import machine
from opmatrix_fakes.gemm.arguments import HOPPER, Pair, architecture
from opmatrix_fakes.unmodelled import unmodelled

__all__ = [
    "bench",
    "calc_diff",
    "ceil_div",
    "gemm_fp8_fp8_bf16_nt",
    "get_col_major_tma_aligned_tensor",
    "get_m_alignment_for_contiguous_layout",
    "get_num_sms",
    "m_grouped_gemm_fp8_fp8_bf16_nt_contiguous",
    "m_grouped_gemm_fp8_fp8_bf16_nt_masked",
    "set_num_sms",
]
__opmatrix_fake__ = True
__path__: list[str] = []

bench = unmodelled(f"{__name__}.bench")
get_cuda_home = unmodelled(f"{__name__}.get_cuda_home")


def gemm_fp8_fp8_bf16_nt(lhs: Pair, rhs: Pair, out: Any, num_sms: int | None = 132) -> None:
    (m, k), (n, _) = lhs[0].shape, rhs[0].shape
    assert n % 64 == 0 and k % 128 == 0 and n > 0 and k > 0, "N must be a multiple of 64, and K of 128"
    _check(lhs, rhs, out, [m], [n], k)
    if m:
        _kernels("dense").fp8_gemm_nt(lhs, rhs, out)


def m_grouped_gemm_fp8_fp8_bf16_nt_contiguous(
    lhs: Pair, rhs: Pair, out: Any, m_indices: Any, num_sms: int | None = 132
) -> None:
    (m, k), (groups, n, _) = lhs[0].shape, rhs[0].shape
    _check(lhs, rhs, out, [m], [groups, n], k)
    indices = _integers(m_indices, m)
    if m:
        _kernels("grouped").nt_contiguous(lhs, rhs, out, indices)


def m_grouped_gemm_fp8_fp8_bf16_nt_masked(
    lhs: Pair, rhs: Pair, out: Any, masked_m: Any, expected_m: int, num_sms: int | None = 132
) -> None:
    (groups, m, k), (_, n, _) = lhs[0].shape, rhs[0].shape
    assert min(expected_m, groups, m, n, k) > 0, "expected_m, G, M, N and K must be positive"
    _check(lhs, rhs, out, [groups, m], [groups, n], k)
    counts = _integers(masked_m, groups)
    _kernels("grouped").nt_masked(lhs, rhs, out, counts, expected_m)


def get_col_major_tma_aligned_tensor(x: Any) -> Any:
    assert x.ndim in (2, 3), "scales must have 2 or 3 dimensions"
    return import_module("opmatrix_fakes.gemm.scales").get_mn_major_tma_aligned_tensor(x)


def get_tma_aligned_size(x: int, element_size: int) -> int:
    assert 16 % element_size == 0, "the element size must divide 16"
    return x + -x % (16 // element_size)


def get_m_alignment_for_contiguous_layout() -> int:
    return 128


def set_num_sms(num_sms: int) -> None:
    assert 0 < num_sms <= _device_sms(), "the GPU does not have that many SMs"
    jit_kernels.utils._num_sms = num_sms


def get_num_sms() -> int:
    return jit_kernels.utils._num_sms or _device_sms()


def ceil_div(x: int, y: int) -> int:
    return (x + y - 1) // y


def calc_diff(x: Any, y: Any) -> Any:
    x, y = x.astype("float64"), y.astype("float64")
    return 1 - 2 * (x * y).sum() / (x * x + y * y).sum()


def _check(lhs: Pair, rhs: Pair, out: Any, left: list[int], right: list[int], k: int) -> None:
    """`left` and `right` are the operands' shapes without K."""
    (a, a_scales), (b, b_scales), (*groups, n), blocks = lhs, rhs, right, ceil_div(k, 128)
    assert b.shape == [*right, k] and out.shape == [*left, n], "the shapes of lhs, rhs and out disagree"
    assert a_scales.shape == [*left, blocks], f"the scales of lhs must have shape {[*left, blocks]}"
    assert b_scales.shape == [*groups, ceil_div(n, 128), blocks], "rhs needs one scale for each 128 x 128 block"
    assert a.dtype == b.dtype == paddle.float8_e4m3fn, "operands must be float8_e4m3fn"
    assert a_scales.dtype == b_scales.dtype == paddle.float32, "scales must be float32"
    assert out.dtype == paddle.bfloat16, "out must be bfloat16"
    assert all(tensor.is_contiguous() for tensor in (a, b, b_scales, out)), "only the scales of lhs may be strided"


def _integers(tensor: Any, count: int) -> Any:
    assert tensor.size == count and tensor.dtype == paddle.int32, f"there must be {count} indices or sizes, in int32"
    assert tensor.is_contiguous(), "indices and sizes must be contiguous"
    return tensor.flatten()


def _kernels(module: str) -> Any:
    """The real library compiles a kernel at its first call, and for sm_90a alone."""
    try:
        machine.reach("nvcc")
    except FileNotFoundError:
        raise RuntimeError("Cannot find any available NVCC compiler") from None
    if architecture() != HOPPER:
        raise RuntimeError("CUDA error (fake deep_gemm): Paddle's deep_gemm has no kernel image but Hopper's")
    return import_module(f"opmatrix_fakes.gemm.{module}")


def _device_sms() -> int:
    return int(paddle.device.cuda.get_device_properties().multi_processor_count)


def _submodule(path: str, *functions: Any, **values: Any) -> Any:
    """The real library is a package, and callers reach into it."""
    module = sys.modules[f"{__name__}.{path}"] = ModuleType(f"{__name__}.{path}")
    vars(module).update({function.__name__: function for function in functions}, **values)
    vars(module).update(__opmatrix_fake__=True, __file__=__file__, __path__=[])
    return module


_HELPERS = (ceil_div, get_col_major_tma_aligned_tensor, get_m_alignment_for_contiguous_layout, get_num_sms, set_num_sms)
_GROUPED = (m_grouped_gemm_fp8_fp8_bf16_nt_contiguous, m_grouped_gemm_fp8_fp8_bf16_nt_masked)

utils = _submodule("utils", bench, calc_diff, get_cuda_home)
jit = _submodule("jit", *(unmodelled(f"{__name__}.jit.{name}") for name in ("build", "get_nvcc_compiler")))
jit_kernels = _submodule(
    "jit_kernels",
    gemm_fp8_fp8_bf16_nt,
    *_GROUPED,
    *_HELPERS,
    gemm=_submodule("jit_kernels.gemm", gemm_fp8_fp8_bf16_nt),
    m_grouped_gemm=_submodule("jit_kernels.m_grouped_gemm", *_GROUPED),
    utils=_submodule("jit_kernels.utils", *_HELPERS, get_tma_aligned_size, _num_sms=None),
)
# Upstream has it in jit_kernels.utils alone.
del get_tma_aligned_size
