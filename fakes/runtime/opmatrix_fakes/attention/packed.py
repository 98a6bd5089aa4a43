"""The varlen kernels: sequences that lie end to end in one tensor, each attended to on its own."""

from collections.abc import Iterator
from dataclasses import dataclass, replace

import numpy as np

from .kernel import Kernel
from .problem import Array, Problem


@dataclass(frozen=True)
class Packed:
    """Operands are [token, head, dimension] and lse is [head, token]. What no sequence covers is never written: NaN."""

    kernel: Kernel
    # The query rows and the keys of each sequence.
    sequences: list[tuple[slice, slice]]
    # How far a row sees to the left and to the right of its own key. A negative number sets no limit.
    window: tuple[int, int] = (-1, -1)

    def forward(self, problem: Problem) -> tuple[Array, Array]:
        tokens, heads, _ = problem.q.shape
        out = np.full((tokens, heads, problem.v.shape[2]), np.nan, problem.q.dtype)
        lse = np.full((heads, tokens), np.nan, np.float32)
        for rows, _, part in self.parts(problem):
            out[None, rows], lse[None, :, rows] = self.kernel.forward(part)
        return out, lse

    def backward(self, problem: Problem, out: Array, lse: Array, dout: Array) -> tuple[Array, ...]:
        dq, dk, dv = (np.full_like(x, np.nan) for x in (problem.q, problem.k, problem.v))
        for rows, keys, part in self.parts(problem):
            gradients = self.kernel.backward(part, out[None, rows], lse[None, :, rows], dout[None, rows])
            dq[None, rows], dk[None, keys], dv[None, keys] = gradients[:3]
        return dq, dk, dv

    def parts(self, problem: Problem) -> Iterator[tuple[slice, slice, Problem]]:
        for number, (rows, keys) in enumerate(self.sequences):
            q, k, v = problem.q[None, rows], problem.k[None, keys], problem.v[None, keys]
            part = replace(problem, q=q, k=k, v=v, seed=(*problem.seed, number))
            yield rows, keys, self.windowed(part) if max(self.window) >= 0 else part

    def windowed(self, part: Problem) -> Problem:
        """The window as a column-wise mask, aligned bottom-right."""
        rows, keys = part.q.shape[1], part.k.shape[1]
        left, right = (rows + keys if side < 0 else side for side in self.window)
        own_row = np.arange(keys) + rows - keys
        indices = np.stack([own_row + left + 1, own_row - (0 if part.causal else right)], axis=1)
        return replace(part, causal=False, indices=indices[None, None])
