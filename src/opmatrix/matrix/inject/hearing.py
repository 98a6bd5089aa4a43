"""Who hears the simulated host. Paddle's own code must hear the truth, or it would start CUDA."""

from __future__ import annotations

import sys
from types import FrameType
from typing import TYPE_CHECKING

from opmatrix.matrix.inject.kernels import FRONT_ENDS
from opmatrix.matrix.marks import MARK

if TYPE_CHECKING:
    from opmatrix.matrix.inject.answers import Answers

# Modules, and single functions, that ask on their caller's behalf, and hear what the caller would.
_GO_BETWEENS = {
    "contextlib",
    "opmatrix.matrix.inject.answers",
    "opmatrix.matrix.inject.devices",
    "opmatrix.matrix.inject.simulation",
    "paddle:__call__",
    "paddle.amp",
    "paddle.base.dygraph.math_op_patch",
    "paddle.base.dygraph.tensor_patch_methods",
    "paddle.base.framework",
    "paddle.base.wrapped_decorator",
    "paddle.cuda",
    "paddle.device",
    "paddle.device.cuda",
    "paddle.nn.layer.layers",
    "paddle.tensor.creation",
    "paddle.tensor.random",
    "paddle.utils.decorator_utils",
    "paddle.utils.deprecated",
}
_ALWAYS = {
    *FRONT_ENDS,
    # Paddle restores lists of states that its caller saved, so both must count the same generators.
    "paddle.framework.random",
    # Only a user can have named the GPU.
    "paddle.base.framework:_get_paddle_place",
    "paddle.device:_convert_to_place",
}
# These hand a pointer to another library.
_NEVER = {"__cuda_array_interface__", "__dlpack__", "__dlpack_device__"}

# The host of the innermost open cell.
current: Answers | None = None


def heard() -> Answers | None:
    """The host, if the code that is asking may hear it."""
    frame: FrameType | None = sys._getframe(1)
    while current is not None and frame is not None:
        module, function = frame.f_globals.get("__name__", ""), frame.f_code.co_name
        names = (module, f"{module}:{function}")
        if function in _NEVER:
            return None
        if MARK in frame.f_globals or not _ALWAYS.isdisjoint(names):
            break
        if _GO_BETWEENS.isdisjoint(names):
            return None if in_paddle(module) else current
        frame = frame.f_back
    return current


def in_paddle(module_name: str) -> bool:
    return module_name.partition(".")[0] == "paddle"
