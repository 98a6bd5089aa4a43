"""FP8 matrix products."""

import logging

import opmatrix

from ..platform import is_cuda, sm_version


def load_deep_gemm():
    if not is_cuda():
        return None
    if not 100 <= sm_version() < 110:
        from ..kernels import deep_gemm

        return deep_gemm
    return opmatrix.load("deep_gemm")


# PaddleFleet's import gives an unconfigured root logger a handler. Take out that one only.
_handlers = list(logging.root.handlers)
custom_ops = opmatrix.resolve("ops").value
logging.root.handlers[:] = _handlers
deep_gemm = load_deep_gemm()
