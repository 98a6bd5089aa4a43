"""The tensor cores through PyTorch and cuBLAS, with as little as possible done to their sums."""

from __future__ import annotations

from typing import Any

import torch


def matmul(a: Any, b: Any) -> Any:
    """A @ B.T in float32."""
    if a.dtype == torch.float8_e4m3fn:
        one = torch.ones((), device=a.device)
        # Fast accumulation keeps the sum in the tensor core for all of K.
        return torch._scaled_mm(a, b.t(), one, one, out_dtype=torch.float32, use_fast_accum=True)
    if torch.__version__ < (2, 8):
        raise NotImplementedError(f"PyTorch {torch.__version__} cannot give a 16-bit product in float32; 2.8 can")
    return torch.mm(a, b.t(), out_dtype=torch.float32)
