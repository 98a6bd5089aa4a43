"""A fake of flashmask's CuTe DSL kernels."""

from typing import Any

from opmatrix_fakes import machine

machine.reach("cutlass")

__opmatrix_fake__ = True
__version__ = "4.0.0"
# The frontend imports this package, so its function is looked up late.
__all__ = ["flashmask_attention"]


def __getattr__(name: str) -> Any:
    if name in __all__ and "interface" in globals():
        return getattr(globals()["interface"], name)
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
