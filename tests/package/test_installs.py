"""A wheel, an sdist and a git URL each install outside the checkout, and work there."""

import shutil
from pathlib import Path

import pytest

import opmatrix
from opmatrix.matrix.install import environments

EXAMPLES = Path(__file__).parents[2] / "examples"
DOWNSTREAM_NOXFILE = """
import nox
import opmatrix.nox

@nox.session(venv_backend="none")
def matrix(session):
    opmatrix.nox.matrix(session, "tests/test_attention.py", "tests/test_installed.py")
"""
INSTALLED_TEST = """
import sys

def test_the_cell_is_really_installed(opmatrix_cell):
    import paddlefleet_ops
    assert paddlefleet_ops.__file__.startswith(sys.prefix)
"""


@pytest.mark.parametrize("kind", ["wheel", "sdist", "git"])
def test_an_installed_package_works(kind, tmp_path, run, copy_checkout):
    source = copy_checkout(tmp_path / "source")
    if kind == "git":
        identity = ["-c", "user.name=test", "-c", "user.email=test@example.invalid", "-c", "commit.gpgsign=false"]
        for words in (["init"], ["add", "."], [*identity, "commit", "-m", "Snapshot"]):
            run("git", *words, cwd=source)
        address = f"git+{source.as_uri()}"
    else:
        environments.uv("build", f"--{kind}", "--out-dir", tmp_path / "dist", source)
        address = next((tmp_path / "dist").glob("opmatrix-*")).as_uri()
    environment = environments.create(tmp_path / "env")
    environment.install(f"opmatrix[cpu,nox] @ {address}")
    shutil.rmtree(source)
    project = shutil.copytree(EXAMPLES / "repaired", tmp_path / "project")

    def use(*command, status=0):
        return run(*command, cwd=project, status=status, env=environment.variables())

    assert use("opmatrix", "--version").split() == ["opmatrix", opmatrix.__version__]
    assert (environment.site_packages / "opmatrix" / "py.typed").exists()
    assert list(environment.site_packages.glob("opmatrix-*.dist-info/licenses/LICENSE"))
    names = "paddlefleet paddlefleet_ops deep_gemm deep_ep flash_mask opmatrix_fakes fakes opmatrix.fakes"
    script = f"import importlib.util; print([name for name in {names.split()} if importlib.util.find_spec(name)])"
    assert use("python", "-c", script).strip() == "[]"

    assert "PASSED" in use("opmatrix", "probe", "engine/layers/attention.py", "--host", "sm100", "--fault", "none")
    assert "fake" in use("opmatrix", "check", "deep_gemm", "--backend", "fake", "--case", "exact/*")
    assert "absent" in use("opmatrix", "doctor")
    assert "6 passed" in use("pytest", "tests/test_moe.py")

    if kind == "wheel":
        (project / "noxfile.py").write_text(DOWNSTREAM_NOXFILE)
        (project / "tests" / "test_installed.py").write_text(INSTALLED_TEST)
        assert "PASSED: 1 of 1 cells" in use("nox", "-s", "matrix", "--", "new+flash_mask")
        assert "FAILED: 1 failed" in use("nox", "-s", "matrix", "--", "old", status=1)
