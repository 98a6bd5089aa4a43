"""The checks of deep_gemm. docs/reference/gemm.md says what they cover and how they judge."""

from opmatrix.checks.gemm import catalogue, helpers, refusals, strategies
from opmatrix.checks.gemm.library import on_a_known_gpu
from opmatrix.checks.model import Suite

SUITE = Suite(
    "deep_gemm",
    [*catalogue.QUICK, *helpers.CHECKS, *refusals.CHECKS, *strategies.CHECKS, *catalogue.FULL],
    start=on_a_known_gpu,
)
