"""CPU kernels behind the fake deep_gemm. Light to import: NumPy comes in with the submodules."""

from typing import Any

__opmatrix_fake__ = True

# What the library's setters change. Only the alignment, and in a race the SMs, affect a result.
settings: dict[str, Any] = {"num_sms": 132, "tc_util": 100, "pdl": False, "alignment": 128}
