import pytest

from opmatrix.testing import provider_of


@pytest.mark.opmatrix(cells=["old", "new", "both"], hosts="all", reload="engine")
def test_paddlefleet_serves_blackwell_and_our_own_copy_the_rest(opmatrix_cell):
    from engine.layers import gemm

    blackwell = opmatrix_cell.host in ("sm100", "sm103")
    assert provider_of(gemm.deep_gemm) == (opmatrix_cell.expected("deep_gemm") if blackwell else None)
    assert hasattr(gemm.deep_gemm, "BUNDLED") == (opmatrix_cell.host in ("sm80", "sm90", "sm120"))
    assert provider_of(gemm.custom_ops) == opmatrix_cell.expected("ops")
