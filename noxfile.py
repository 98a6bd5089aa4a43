# /// script
# dependencies = ["nox>=2026.10.20", "uv>=0.10", "hatchling>=1.27", "rich>=13", "tomli; python_version < '3.11'"]
# ///
"""Every check, as a session. `nox -l` lists them; nox installs what this file needs.

With COVERAGE=1 in the environment, the sessions leave data for `nox -s coverage`.
"""

from __future__ import annotations

import contextlib
import functools
import json
import os
import sys
from pathlib import Path

import nox

ROOT = Path(__file__).parent.resolve()
sys.path.insert(0, str(ROOT / "src"))

import opmatrix.nox  # noqa: E402
from opmatrix.child.endings import sigterm_as_ctrl_c  # noqa: E402
from opmatrix.matrix.cells import CELLS  # noqa: E402
from opmatrix.matrix.install.environments import Environment, shared_base, uv  # noqa: E402

nox.options.default_venv_backend = "none"
nox.options.error_on_missing_interpreters = True
nox.options.allow_parallel = True

PROJECT = nox.project.load_toml("pyproject.toml")
# Version 0.1.0.
LAST_RELEASE = "95dc9d977177b9adca2d79733233bad0c099b6bb"
COVERAGE_FOLDER = ROOT / "build" / "coverage"
# Hypothesis is not used there, and its plugin would import it once in every cell.
IN_A_CELL = ("-q", "--tb=short", "-p", "no:hypothesispytest")
# Until nox ends.
IN_USE = contextlib.ExitStack()
# nox ends what it has started after Ctrl-C, but CI cancels a job with SIGTERM.
IN_USE.enter_context(sigterm_as_ctrl_c())
# Without bytecode, every import of Paddle takes four times as long.
os.environ.pop("PYTHONDONTWRITEBYTECODE", None)


@nox.session
def matrix(session: nox.Session) -> None:
    """Install each cell's fakes in an environment of its own, and test it. One cell: -- new+flash_mask"""
    opmatrix.nox.matrix(session, "tests/matrix", *IN_A_CELL)


@nox.session(default=False, tags=["cell"])
@opmatrix.nox.each_cell
def cell(session: nox.Session, cell: str) -> None:
    """One cell of the matrix."""
    opmatrix.nox.matrix(session, "tests/matrix", *IN_A_CELL, cells=[cell])


@nox.session
def tests(session: nox.Session) -> None:
    """Everything that runs on a CPU in one environment, injected cells included."""
    measure_coverage(session)
    run(session, "pytest", "-n", "auto", "-rfEs", *(session.posargs or ["tests/unit"]))


@nox.session
def lint(session: nox.Session) -> None:
    """ruff, mypy and the direction of imports."""
    run(session, "ruff", "check")
    run(session, "ruff", "format", "--check")
    run(session, "mypy", "src", "noxfile.py", "benchmarks")
    # One at a time, since several fakes install a package of the same name.
    for folder in sorted(ROOT.glob("fakes/*")):
        run(session, "mypy", str(folder.relative_to(ROOT)))
    run(session, "lint-imports", "--no-logo")


@nox.session(default=False, venv_backend="micromamba|mamba|conda")
def workflows(session: nox.Session) -> None:
    """actionlint on the GitHub workflows."""
    session.conda_install("actionlint", channel="conda-forge")
    session.run("actionlint")


@nox.session(default=False)
def consumers(session: nox.Session) -> None:
    """PaddleFormers, unchanged, in an installed cell and under the probe."""
    run_consumers(session)


@nox.session(default=False)
def rehearse(session: nox.Session) -> None:
    """A dry run of `pytest -m gpu` and of the gpu session, on fakes. Only the first, with options: -- --case ID"""
    measure_coverage(session)
    for host in ("sm90", "sm100") if session.posargs else ():
        run(session, "pytest", "-n", "auto", "-m", "gpu", "tests/gpu", f"--rehearse={host}", *session.posargs)
    if not session.posargs:
        run(session, "pytest", "tests/rehearsal")


@nox.session(default=False)
def mutants(session: nox.Session) -> None:
    """Every mutant is caught, and correct kernels raise no alarm."""
    run(session, "pytest", "tests/mutants", *session.posargs)


@nox.session(default=False, venv_backend="venv")
def torch(session: nox.Session) -> None:
    """The tensor bridge and the adapters on PyTorch, in an environment without Paddle."""
    # pip rather than uv, so that a CPU build offered by the machine's pip configuration is taken.
    session.install("--no-compile", "torch==2.13.0", "--editable", ".[torch]", "pytest")
    # By file, since other test modules import Paddle when they are collected.
    files = [str(path) for path in sorted(ROOT.glob("tests/unit/*/test_*.py")) if "mark.torch" in path.read_text()]
    session.run("pytest", "-m", "torch", *files, *session.posargs)


@nox.session(default=False)
def package(session: nox.Session) -> None:
    """Test an install from a wheel, and run the manual's examples."""
    run(session, "pytest", *(session.posargs or ["tests/package"]))


@nox.session(default=False, allow_parallel=False)
def coverage(session: nox.Session) -> None:
    """Combine what was measured; require 80% of the lines changed since the last release. Or since: -- REVISION"""
    session.env["COVERAGE_FILE"] = str(COVERAGE_FOLDER / ".coverage")
    # Lists the files that nothing imported, which diff-cover would otherwise pass over.
    run(session, "coverage", "run", "--source=src,fakes", os.devnull)
    run(session, "coverage", "combine", "--quiet", str(COVERAGE_FOLDER))
    run(session, "coverage", "report")
    run(session, "coverage", "report", "--include=src/opmatrix/loader/*", "--fail-under=100")
    run(session, "coverage", "xml", "-o", "build/coverage.xml")
    base = session.posargs[0] if session.posargs else LAST_RELEASE
    run(session, "diff-cover", "build/coverage.xml", f"--compare-branch={base}", "--fail-under=80")


@nox.session(default=False)
def soak(session: nox.Session) -> None:
    """Long tests, and the long forms of those that the other sessions run in short."""
    folders = ("tests/unit", "tests/mutants", "tests/rehearsal", "tests/package")
    planted = "tests/mutants/test_planted.py"
    run(session, "pytest", "-n", "auto", "-m", "soak", f"--ignore={planted}", *folders)
    # Alone, since each of these takes up to 13 GiB.
    run(session, "pytest", "-m", "soak", "-rs", planted)
    run_consumers(session, "-m", "soak")


@nox.session(default=False, venv_backend="uv")
@nox.parametrize("resolution", ["lowest-direct", "highest"], ids=["lowest", "highest"])
def versions(session: nox.Session, resolution: str) -> None:
    """The unit tests on the lowest or the highest versions that our requirements allow."""
    tools = nox.project.dependency_groups(PROJECT, "test")
    session.install("--exact", "--upgrade", f"--resolution={resolution}", "--editable", ".[cpu,nox]", *tools)
    session.run("pytest", "-n", "auto", *(session.posargs or ["tests/unit"]))


@nox.session(default=False, venv_backend="uv", allow_parallel=False, tags=["gpu"])
def gpu(session: nox.Session) -> None:
    """On a CUDA host: build the five real cells and check the real kernels. Options: -- --help"""
    # --exact, because a reused environment would keep what is no longer listed.
    session.install("--exact", "--editable", ".[nox]")
    session.run("python", "-m", "opmatrix.qualify", *session.posargs)


@nox.session(default=False, venv_backend="uv", allow_parallel=False)
def bench(session: nox.Session) -> None:
    """Measure each speed target against its baseline. Some rows only: -- probe inject"""
    session.install("--exact", "--editable", ".[cpu,nox]")
    install_consumers(session)
    session.run("python", "-m", "benchmarks", *session.posargs)


@nox.session(default=False)
def cells(session: nox.Session) -> None:
    """Print the cells, for a workflow with one job for each."""
    print(f"cells={json.dumps(list(CELLS))}")


@nox.session(default=False)
def table(session: nox.Session) -> None:
    """One table and one verdict from the JSON records of single cells: -- FILE..."""
    opmatrix.nox.merged_matrix(session, session.posargs)


def run(session: nox.Session, tool: str, *arguments: str) -> None:
    base = development_environment(session.cache_dir.absolute())
    variables = {name: base.variables()[name] for name in ("PATH", "VIRTUAL_ENV")}
    session.run(base.python.with_name(tool), *arguments, env=variables, external=True)


@functools.cache
def development_environment(cache: Path) -> Environment:
    """Paddle and our tools, installed and compiled once for all sessions."""
    tools = nox.project.dependency_groups(PROJECT, "test", "lint")
    # That version takes seconds to import, in each of a hundred processes. The cells and `versions` still get it.
    tools += ("ml_dtypes!=0.7.0",)
    return IN_USE.enter_context(
        shared_base(cache / "opmatrix", [*PROJECT["project"]["optional-dependencies"]["nox"], *tools])
    )


def run_consumers(session: nox.Session, *arguments: str) -> None:
    install_consumers(session)
    opmatrix.nox.matrix(session, "tests/consumers", *IN_A_CELL, *arguments, cells=["new+flash_mask"])


def install_consumers(session: nox.Session) -> None:
    """In a folder of their own, since an environment would take in their heavy dependencies too."""
    folder = (session.cache_dir / "consumers").absolute()
    requirements = nox.project.dependency_groups(PROJECT, "consumers")
    uv("pip", "install", "--python", sys.executable, "--no-deps", "--target", folder, *requirements)
    session.env["PYTHONPATH"] = str(folder)


def measure_coverage(session: nox.Session) -> None:
    """Coverage then starts by itself in pytest and its workers. tests/conftest.py says how far it follows them."""
    if os.environ.get("COVERAGE") == "1":
        COVERAGE_FOLDER.mkdir(parents=True, exist_ok=True)
        session.env["COVERAGE_PROCESS_START"] = str(ROOT / "pyproject.toml")
        session.env["COVERAGE_FILE"] = str(COVERAGE_FOLDER / ".coverage")
