"""Run a kernel on Paddle tensors: with its backward pass registered in Paddle's autograd, or one pass at a time."""

from typing import Any

import numpy as np
import paddle

from .kernel import KERNELS, Kernel
from .packed import Packed
from .problem import Array, Problem
from .transfer import to_numpy, to_tensor


class Call:
    """A kernel and its operands. `packed` holds the fields of `Packed`, and `settings` the rest of the `Problem`."""

    def __init__(self, kernel: str, q: Any, k: Any, v: Any, packed: tuple[Any, ...] = (), **settings: Any) -> None:
        self.kernel: Kernel | Packed = Packed(KERNELS[kernel], *packed) if packed else KERNELS[kernel]
        self.inputs = [x for x in (q, k, v, settings.get("sink")) if x is not None]
        fields: dict[str, Any] = {
            name: to_numpy(x) if isinstance(x, paddle.Tensor) else x
            for name, x in {"q": q, "k": k, "v": v, **settings}.items()
        }
        self.problem = Problem(**fields)

    def attend(self) -> tuple[Any, Any]:
        """The output and lse, as flash_mask gives them: its PyLayer needs a gradient for all inputs, or for none."""
        out, lse = Attention.apply(self, *self.inputs)
        return out, lse

    def attend_natively(self) -> tuple[Any, Any]:
        """As a C++ operator gives them. It serves any subset of gradients, which a PyLayer can only with one input."""
        # CPU Paddle differentiates concat in float32 only. Both casts are exact, as the gradients are rounded already.
        out, lse = Attention.apply(self, paddle.concat([x.astype("float32").flatten() for x in self.inputs]))
        return out, lse.detach()

    def forward(self) -> tuple[Any, Any]:
        """The output and lse, unknown to autograd."""
        out, lse = self.kernel.forward(self.problem)
        return to_tensor(out), to_tensor(lse)

    def backward(self, out: Any, lse: Any, dout: Any) -> tuple[Any, ...]:
        """A gradient for each input, from the `out` and `lse` given. They need not be the ones that forward gave."""
        gradients = _gradients(self.kernel, self.problem, to_numpy(out), to_numpy(lse), to_numpy(dout))
        return tuple(to_tensor(x) for x in gradients)


class Attention(paddle.autograd.PyLayer):  # type: ignore[misc]
    @staticmethod
    def forward(ctx: Any, call: Call, *inputs: Any) -> tuple[Any, Any]:
        out, lse = call.kernel.forward(call.problem)
        ctx.call = call.kernel, call.problem, out, lse
        ctx.joined = len(inputs) == 1
        return to_tensor(out), to_tensor(lse)

    @staticmethod
    def backward(ctx: Any, dout: Any, _dlse: Any) -> tuple[Any, ...]:
        """A gradient that arrives through lse is dropped, as the real kernels drop it."""
        kernel, problem, out, lse = ctx.call
        gradients = _gradients(kernel, problem, out, lse, to_numpy(dout))
        if ctx.joined:
            gradients = [np.concatenate([x.ravel().astype(np.float32) for x in gradients])]
        return tuple(to_tensor(x) for x in gradients)


def _gradients(kernel: Kernel | Packed, problem: Problem, out: Array, lse: Array, dout: Array) -> list[Array]:
    """dq, dk, dv and, with a sink, dsink in the sink's type."""
    dq, dk, dv, *dsink = kernel.backward(problem, out, lse, dout)
    return [dq, dk, dv] if problem.sink is None else [dq, dk, dv, dsink[0].astype(problem.sink.dtype)]
