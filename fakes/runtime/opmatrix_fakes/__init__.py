"""What the fake distributions share: the simulated machine, PaddleFleet's import scheme and the CPU kernels."""

__opmatrix_fake__ = True
