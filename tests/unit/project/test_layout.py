"""The marked API, the old paths, and the shape that the suites share."""

import importlib
import re
import subprocess
import sys
from pathlib import Path

import pytest

import manual
import offered
from opmatrix.aliases import MOVED
from opmatrix.checks.suites import SUITES


def test_the_api_page_lists_what_the_modules_mark():
    rows = re.findall(
        r"^\| `(opmatrix\S*)` \| (.*) \|$",
        manual.prose(manual.DOCS / "reference/api.md"),
        re.MULTILINE,
    )
    marked = {name: getattr(offered.imported(name), "__all__", None) for name in offered.modules()}
    assert {module: set(re.findall(r"\w+", names)) for module, names in rows} == {
        module: set(names) for module, names in marked.items() if names
    }


def test_an_old_path_gives_the_very_objects_of_the_new_one():
    script = """
from opmatrix import process
from opmatrix.matrix.probe.runner import Probed
import opmatrix.child.process, opmatrix.matrix.hosts, opmatrix.matrix.cells, opmatrix.probe.runner
assert process.Child is opmatrix.child.process.Child and Probed is opmatrix.probe.runner.Probed
assert opmatrix.matrix.hosts.HOSTS is opmatrix.matrix.cells.HOSTS
"""
    subprocess.run([sys.executable, "-c", script], check=True)
    with pytest.raises(ModuleNotFoundError, match="never_there"):
        importlib.import_module("opmatrix.matrix.probe.never_there")


def test_no_file_hides_an_alias():
    assert {f"opmatrix.{old}" for paths in MOVED.values() for old in paths}.isdisjoint(offered.modules())


@pytest.mark.parametrize("package", SUITES.values())
def test_every_suite_has_the_same_files(package):
    files = {file.stem for file in Path(importlib.import_module(package).__file__).parent.glob("*.py")}
    assert files >= {"cases", "catalogue", "inputs", "library", "numerics", "refusals", "strategies"}
