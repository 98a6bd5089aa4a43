"""Follow each page as a reader would: in a new clone, in one shell. tests/manual.py lists the comments on blocks."""

import os
import re
import shutil
import sys
from pathlib import Path

import pytest

import manual

ENVIRONMENT = {**os.environ, "PATH": f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"}
# Each block gets the folder and the variables that the last one left.
SHELL = """source "$1"; cd "$PWD"; trap 'export -p > "$1"' EXIT\n"""


def shows(sample, printed):
    # A longer run of dots is part of a picture.
    parts = map(re.escape, re.split(r"(?<!\.)\.{3}(?=\)|$)", sample, flags=re.MULTILINE))
    return re.search(".*?".join(parts), re.sub(r" +\n", "\n", printed), re.DOTALL)


def runs():
    for page in manual.PAGES:
        blocks = manual.blocks(page)
        if any(block.kind in ("sh", "python") for block in blocks):
            yield pytest.param(page, False, id=manual.name(page))
        if any(block.note == "slow" for block in blocks):
            yield pytest.param(page, True, id=f"{manual.name(page)}-whole", marks=pytest.mark.soak)


@pytest.fixture(scope="module")
def repository(tmp_path_factory, copy_checkout, commit):
    return commit(copy_checkout(tmp_path_factory.mktemp("repository")))


@pytest.mark.parametrize(("page", "whole"), list(runs()))
def test_the_examples_run_and_print_what_the_page_shows(page, whole, repository, tmp_path, run):
    run("git", "clone", "--quiet", repository.as_uri(), "opmatrix", cwd=tmp_path)
    state = tmp_path / "state.sh"
    state.write_text(run("bash", "-c", "export -p", cwd=tmp_path / "opmatrix", env=ENVIRONMENT))

    def shell(code, status=0):
        return run("bash", "-euc", SHELL + code, "bash", state, cwd=tmp_path, env=ENVIRONMENT, status=status)

    script, printed = "", None
    for block in manual.blocks(page):
        if block.kind == "file":
            file = Path(shell("pwd").strip(), block.note.removeprefix("file: "))
            file.parent.mkdir(parents=True, exist_ok=True)
            file.write_text(block.code)
        elif block.kind == "output":
            assert printed is not None, f"Nothing was run for this sample:\n{block.code}"
            assert shows(block.code, printed), f"The page shows:\n{block.code}\nThe command prints:\n{printed}"
        elif block.kind == "python":
            # A page's Python blocks build on each other.
            script += block.code
            (tmp_path / "page.py").write_text(script)
            printed = shell(f"python '{tmp_path}/page.py'")
        elif block.kind == "sh" and (whole or block.note != "slow"):
            printed = shell(block.code, status=int(block.note == "exit 1"))
        else:
            printed = None


@pytest.mark.soak
def test_the_coverage_gate_passes_the_repair_with_its_tests(tmp_path, commit, run):
    (gate,) = (block for block in manual.blocks(manual.DOCS / "how-to/test-with-pytest.md") if block.note == "slow")
    project = commit(shutil.copytree(manual.ROOT / "examples/buggy", tmp_path / "project"))
    run("git", "update-ref", "refs/remotes/origin/main", "HEAD", cwd=project)
    shutil.copytree(manual.ROOT / "examples/repaired", project, dirs_exist_ok=True)
    run("git", "add", ".", cwd=project)
    assert "Coverage: 100%" in run("bash", "-euc", gate.code, cwd=project, env=ENVIRONMENT)


@pytest.mark.parametrize(
    ("sample", "is_shown"),
    [("a: 1\n...\nc: 3\n", True), ("a: ...\n", True), ("a: 1\nc: 3\n", False), ("c: 3\n...\na: 1\n", False)],
)
def test_a_sample_may_leave_out_only_what_it_marks(sample, is_shown):
    assert bool(shows(sample, "a: 1\nb: 2  \nc: 3\n")) == is_shown
