"""The matrix's baseline: the same tests under plain nox with uv, with a full install in each cell."""

import os
from pathlib import Path

import nox

from opmatrix.matrix.cells import CELLS
from opmatrix.matrix.install.environments import build_wheels

# As in the real noxfile, or the baseline would lose by compiling Paddle on every import.
os.environ.pop("PYTHONDONTWRITEBYTECODE", None)


@nox.session(venv_backend="uv", allow_parallel=True)
@nox.parametrize("cell", list(CELLS))
def plain(session: nox.Session, cell: str) -> None:
    session.chdir(Path(__file__).parents[1])
    session.install("--editable", ".[cpu]")
    session.install("--no-deps", *map(str, build_wheels(CELLS[cell].distributions, Path(session.create_tmp()))))
    session.run("pytest", "tests/matrix", "-q", "--tb=short", "-p", "no:hypothesispytest", env={"OPMATRIX_CELL": cell})
