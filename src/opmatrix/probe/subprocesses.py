"""Let the cell reach a fresh interpreter that the target starts, as when it tries an import in a child first."""

from __future__ import annotations

import os
import sys
import tempfile
from pathlib import Path

from opmatrix.matrix.scenarios import Scenario

_SITECUSTOMIZE = """\
import sys

# Another environment's Python has no opmatrix, and no cell.
if sys.prefix == {prefix!a}:
    from opmatrix.matrix.inject.injection import inject

    open({used!a}, "w").close()
    cell = inject(*{names!a}, stub={stubs!a}, supports={supports!a})
    cell.__enter__()
"""


def pass_on(scenario: Scenario, stubs: list[str]) -> None:
    """For a child of the probe, whose temporary folder is its own and is removed after it."""
    _folder().mkdir()
    names, used = (scenario.cell, scenario.host, scenario.fault), str(_folder() / "used")
    text = _SITECUSTOMIZE.format(prefix=sys.prefix, used=used, names=names, stubs=stubs, supports=scenario.supports)
    (_folder() / "sitecustomize.py").write_text(text)
    os.environ["PYTHONPATH"] = os.pathsep.join(filter(None, [str(_folder()), os.environ.get("PYTHONPATH")]))
    os.environ["TMPDIR"] = tempfile.gettempdir()


def any_entered_the_cell() -> bool:
    return (_folder() / "used").exists()


def _folder() -> Path:
    return Path(tempfile.gettempdir(), "cell")
