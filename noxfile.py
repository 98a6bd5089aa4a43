# /// script
# dependencies = ["nox>=2026.10.20", "uv>=0.10", "hatchling>=1.27", "rich>=13", "tomli; python_version < '3.11'"]
# ///
"""Every check, as a session. `nox -l` lists them; nox installs what this file needs.

With COVERAGE=1 in the environment, the sessions leave data for `nox -s coverage`.
"""

from __future__ import annotations

import json
import os
import sys
from pathlib import Path

import nox

ROOT = Path(__file__).parent.resolve()
sys.path.insert(0, str(ROOT / "src"))

import opmatrix.nox  # noqa: E402
from opmatrix.matrix.cells import CELLS  # noqa: E402
from opmatrix.matrix.install.environments import uv  # noqa: E402

nox.options.default_venv_backend = "uv"
nox.options.error_on_missing_interpreters = True
nox.options.allow_parallel = True
nox.options.sessions = ["lint", "tests", "matrix"]

PROJECT = nox.project.load_toml("pyproject.toml")
COVERAGE_FOLDER = ROOT / "build" / "coverage"
MEASURING = os.environ.get("COVERAGE") == "1"
# Without bytecode, every import of Paddle takes four times as long.
os.environ.pop("PYTHONDONTWRITEBYTECODE", None)


@nox.session(venv_backend="none")
def matrix(session: nox.Session) -> None:
    """Install each cell's fakes in an environment of its own, and test it. One cell: -- new+flash_mask"""
    measure_coverage(session)
    # Hypothesis is not used there, and its plugin would import it once in every cell.
    arguments = ["tests/matrix", "-q", "--tb=short", "-p", "no:hypothesispytest"]
    opmatrix.nox.matrix(session, *arguments, requirements=["coverage>=7.13"] if MEASURING else [])


@nox.session(venv_backend="none")
def consumers(session: nox.Session) -> None:
    """PaddleFormers, unchanged, in an installed cell and under the probe."""
    install_consumers(session)
    opmatrix.nox.matrix(session, "tests/consumers", "-q", "--tb=short", cells=["new+flash_mask"])


@nox.session
def tests(session: nox.Session) -> None:
    """Everything that runs on a CPU in one environment, injected cells included."""
    measure_coverage(session)
    run_pytest(session, *(session.posargs or ["tests/unit"]))


@nox.session
def lint(session: nox.Session) -> None:
    """ruff, mypy and the direction of imports."""
    install(session, ".[nox]", "pytest", *nox.project.dependency_groups(PROJECT, "lint"))
    session.run("ruff", "check")
    session.run("ruff", "format", "--check")
    session.run("mypy", "src", "noxfile.py", "benchmarks")
    # One at a time, since several fakes install a package of the same name.
    for pyproject in sorted(ROOT.glob("fakes/*/pyproject.toml")):
        session.run("mypy", str(pyproject.parent.relative_to(ROOT)))
    session.run("lint-imports")


@nox.session(venv_backend="micromamba|mamba|conda")
def workflows(session: nox.Session) -> None:
    """actionlint on the GitHub workflows."""
    session.conda_install("actionlint", channel="conda-forge")
    session.run("actionlint")


@nox.session
def rehearse(session: nox.Session) -> None:
    """The bodies of `pytest -m gpu` on fakes, and the gpu session against a folder of fake wheels."""
    measure_coverage(session)
    run_pytest(session, "-m", "gpu", "tests/gpu", "--rehearse=sm90", *session.posargs)
    session.run("pytest", "-n", "auto", "-m", "gpu", "tests/gpu", "--rehearse=sm100", *session.posargs)
    if not session.posargs:
        session.run("pytest", "tests/qualify")


@nox.session
def mutants(session: nox.Session) -> None:
    """Every planted bug is caught, and honest kernels raise no alarm."""
    measure_coverage(session)
    run_pytest(session, "tests/mutants", *session.posargs)


@nox.session(venv_backend="venv")
def torch(session: nox.Session) -> None:
    """The tensor bridge and the adapters on PyTorch, in an environment without Paddle."""
    measure_coverage(session)
    # pip rather than uv, so that a CPU build offered by the machine's pip configuration is taken.
    session.install("torch==2.13.0", "--editable", ".[torch]", *nox.project.dependency_groups(PROJECT, "test"))
    # By file, since other test modules import Paddle when they are collected.
    files = [str(path) for path in sorted(ROOT.glob("tests/unit/*/test_*.py")) if "mark.torch" in path.read_text()]
    session.run("pytest", "-m", "torch", *files, *session.posargs)


@nox.session
def package(session: nox.Session) -> None:
    """As a user meets it: installed from a wheel, an sdist and git, and by the manual's own commands."""
    run_pytest(session, *(session.posargs or ["tests/package"]))


@nox.session(allow_parallel=False)
def coverage(session: nox.Session) -> None:
    """Combine what the other sessions measured; hold changed lines to 80%. Compare with: -- REVISION"""
    install(session, ".", "coverage>=7.13", "diff-cover>=9")
    session.env["COVERAGE_FILE"] = str(COVERAGE_FOLDER / ".coverage")
    # Lists the files that nothing imported, which diff-cover would otherwise pass over.
    session.run("coverage", "run", "--source=src,fakes", os.devnull)
    session.run("coverage", "combine", "--quiet", str(COVERAGE_FOLDER))
    session.run("coverage", "report")
    session.run("coverage", "report", "--include=src/opmatrix/loader/*", "--fail-under=100")
    session.run("coverage", "xml", "-o", "build/coverage.xml")
    base = session.posargs[0] if session.posargs else "origin/main"
    session.run("diff-cover", "build/coverage.xml", f"--compare-branch={base}", "--fail-under=80")


@nox.session(allow_parallel=False)
def gpu(session: nox.Session) -> None:
    """On a CUDA host: build the five real cells and check the real kernels. Options: -- --help"""
    install(session, ".[nox]")
    session.run("python", "-m", "opmatrix.qualify", *session.posargs)


@nox.session(allow_parallel=False)
def bench(session: nox.Session) -> None:
    """Each speed target beside its baseline. Some rows only: -- probe inject"""
    install(session, ".[cpu,nox]")
    install_consumers(session)
    session.run("python", "-m", "benchmarks", *session.posargs)


@nox.session(venv_backend="none")
def cells(session: nox.Session) -> None:
    """Print the cells for a workflow's matrix."""
    print(f"cells={json.dumps(list(CELLS))}")


@nox.session(venv_backend="none")
def table(session: nox.Session) -> None:
    """One table and one verdict from the JSON records of single cells: -- FILE..."""
    opmatrix.nox.merged_matrix(session, session.posargs)


def install(session: nox.Session, project: str, *others: str) -> None:
    # --exact, because a reused environment would keep what is no longer listed.
    session.install("--exact", "--editable", project, *others)


def install_consumers(session: nox.Session) -> None:
    """In a folder of their own, since an environment would take in their heavy dependencies too."""
    folder = (session.cache_dir / "consumers").absolute()
    requirements = nox.project.dependency_groups(PROJECT, "consumers")
    uv("pip", "install", "--python", sys.executable, "--no-deps", "--target", folder, *requirements)
    session.env["PYTHONPATH"] = str(folder)


def run_pytest(session: nox.Session, *arguments: str) -> None:
    install(session, ".[cpu,nox]", *nox.project.dependency_groups(PROJECT, "test"))
    session.run("pytest", "-n", "auto", *arguments)


def measure_coverage(session: nox.Session) -> None:
    """Coverage then starts by itself in every Python process of an environment that holds it."""
    if MEASURING:
        COVERAGE_FOLDER.mkdir(parents=True, exist_ok=True)
        session.env["COVERAGE_PROCESS_START"] = str(ROOT / "pyproject.toml")
        session.env["COVERAGE_FILE"] = str(COVERAGE_FOLDER / ".coverage")
