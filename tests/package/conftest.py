import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[2]


@pytest.fixture(scope="session")
def run():
    """Run a command as a user would, and return what it printed."""

    def run(*command, cwd, status=0, env=None):
        variables = {name: value for name, value in (env or os.environ).items() if not name.startswith("PYTEST_")}
        variables.pop("GITHUB_STEP_SUMMARY", None)
        done = subprocess.run(
            command, cwd=cwd, env=variables, text=True, stdout=subprocess.PIPE, stderr=subprocess.STDOUT
        )
        assert done.returncode == status, done.stdout
        return done.stdout

    return run


@pytest.fixture(scope="session")
def copy_checkout():
    def copy(folder):
        listed = ["git", "ls-files", "--cached", "--others", "--exclude-standard"]
        for name in subprocess.check_output(listed, cwd=ROOT, text=True).splitlines():
            if (ROOT / name).exists():
                (folder / name).parent.mkdir(parents=True, exist_ok=True)
                shutil.copy2(ROOT / name, folder / name)
        return folder

    return copy


@pytest.fixture(scope="session")
def commit(run):
    """Make a folder a git repository with one commit."""

    def commit(folder):
        identity = ["-c", "user.name=test", "-c", "user.email=test@example.invalid", "-c", "commit.gpgsign=false"]
        for words in (["init", "--initial-branch=main"], ["add", "."], [*identity, "commit", "-m", "Snapshot"]):
            run("git", *words, cwd=folder)
        return folder

    return commit


@pytest.fixture(scope="session")
def nox(run):
    return lambda *words, **options: run(sys.executable, "-m", "nox", "--script-mode", "none", *words, **options)
