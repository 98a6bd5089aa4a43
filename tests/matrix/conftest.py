"""These tests run inside an installed cell, which `nox -s matrix` makes."""

import pytest

from opmatrix.matrix.cells import CELLS
from opmatrix.matrix.inject.selection import installed_cell


@pytest.fixture(autouse=True, scope="session")
def cell():
    if installed_cell() is None:
        pytest.exit("tests/matrix needs an installed cell. Run `nox -s matrix`.", returncode=2)
    return CELLS[installed_cell()]
