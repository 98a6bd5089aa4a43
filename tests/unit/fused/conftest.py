import pytest

from opmatrix.checks.bridge import PaddleBridge
from opmatrix.testing import inject


@pytest.fixture
def bridge():
    """Between NumPy and Paddle, on a simulated Hopper host with nothing but Paddle installed."""
    with inject("neither", "sm90"):
        yield PaddleBridge("cpu")
