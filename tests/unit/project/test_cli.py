import json
import os
import subprocess
import sys

import pytest

import opmatrix
from opmatrix.cli import main
from opmatrix.matrix.cells import CELLS, HOSTS
from opmatrix.matrix.faults import FAULTS


def test_cells_lists_the_one_definition(tmp_path, capsys):
    assert main(["cells", "--json", str(tmp_path / "cells.json")]) == 0
    first_words = {line.split()[0] for line in capsys.readouterr().out.splitlines() if line.strip()}
    assert {*CELLS, *HOSTS, *FAULTS} <= first_words
    record = json.loads((tmp_path / "cells.json").read_text())
    assert record["schema"] == 1
    assert [result["name"] for result in record["results"]] == list(CELLS)


def test_it_runs_as_a_module():
    assert subprocess.check_output([sys.executable, "-m", "opmatrix", "--version"], text=True).split() == [
        "opmatrix",
        opmatrix.__version__,
    ]


def test_a_mistyped_command_gets_a_suggestion(capsys):
    assert main(["prboe"]) == 2
    assert "Did you mean 'probe'" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("words", "message"),
    [
        (["cells", "--json", "no/such/folder/out.json"], "does not exist"),
        (["cells", "--json", "."], "is a folder"),
        (["cells", "--json", "records/"], "is a folder"),
        (["cells", "--json", "-"], "/dev/stdout"),
        (["cells", "--json", "x" * 300 + "/out.json"], "argument --json"),
        (["cells", "--json", "out", "--markdown", "./out"], "a file of its own"),
        (["probe", "x", "--timeout", "nan"], "seconds above 0"),
        (["probe", "x", "--timeout", "soon"], "seconds above 0"),
        ([], "COMMAND"),
    ],
)
def test_a_wrong_option_is_refused_before_anything_runs(words, message, capsys):
    with pytest.raises(SystemExit) as caught:
        main(words)
    assert caught.value.code == 2
    assert message in capsys.readouterr().err


def test_a_folder_that_cannot_be_written_to_is_refused_before_anything_runs(tmp_path, monkeypatch, capsys):
    # Root may write anywhere, whatever the mode.
    monkeypatch.setattr(os, "access", lambda path, mode: False)
    with pytest.raises(SystemExit, match="2"):
        main(["cells", "--json", str(tmp_path / "cells.json")])
    assert "cannot be written to" in capsys.readouterr().err
