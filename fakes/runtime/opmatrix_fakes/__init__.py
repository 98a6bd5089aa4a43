"""What the fake distributions share: the simulated machine, PaddleFleet's import scheme and the CPU kernels."""

from opmatrix.loader.catalog import RELEASES

__opmatrix_fake__ = True


def version_of(release: str) -> str:
    return f"{RELEASES[release].version}+opmatrix.fake"
