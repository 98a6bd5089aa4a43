"""The noxfile's front, over real cells that borrow this environment as their base."""

import sys
from pathlib import Path
from types import SimpleNamespace

import pytest

import opmatrix.nox
from opmatrix.matrix.install import environments
from opmatrix.matrix.install.environments import Environment

TEST = """
import os, opmatrix

def test_it(opmatrix_cell):
    assert opmatrix.resolve("deep_ep").provider == os.environ["WANTED"]
"""


class Quit(Exception):
    pass


@pytest.fixture
def session(tmp_path, monkeypatch):
    def error(message):
        raise Quit(message)

    (tmp_path / "test_it.py").write_text(TEST)
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("GITHUB_STEP_SUMMARY", str(tmp_path / "summary.md"))
    monkeypatch.setattr(environments, "ensure_base", lambda folder, requirements: Environment(Path(sys.prefix)))
    return SimpleNamespace(name="matrix", cache_dir=tmp_path, env={"WANTED": "new"}, log=print, error=error)


def test_one_failing_cell_fails_the_session_and_the_table_shows_both(session, tmp_path, capsys):
    session.posargs = ["New", "old", "--json", "some.json"]
    with pytest.raises(Quit, match=r"Failed cells: old$"):
        opmatrix.nox.matrix(session, "test_it.py")
    assert "assert 'old' == 'new'" in capsys.readouterr().out
    summary = (tmp_path / "summary.md").read_text().replace("`", "")
    assert "| new | unavailable | new | new | FA2 | 1 passed |" in summary
    assert "| old | unavailable | old | old | FA2 | FAILED: 1 failed |" in summary

    with pytest.raises(Quit):
        opmatrix.nox.merged_matrix(session, ["some.json"])
    assert "FAILED: 1 of 8 cells passed" in capsys.readouterr().out


def test_a_wrong_call_ends_the_session_with_the_remedy(session):
    session.posargs = ["nwe"]
    with pytest.raises(Quit, match="Did you mean 'new'"):
        opmatrix.nox.matrix(session)
    with pytest.raises(Quit, match=r"missing\.json"):
        opmatrix.nox.merged_matrix(session, ["missing.json"])
