"""A wheel, an sdist and a git URL install the same files, which work outside the checkout."""

import re
import shutil
import sys
import zipfile
from pathlib import Path

import pytest

import opmatrix
from opmatrix.matrix.install import environments

EXAMPLES = Path(__file__).parents[2] / "examples"
DOWNSTREAM_NOXFILE = """
import nox
import opmatrix.nox

@nox.session(venv_backend="none", allow_parallel=True)
@opmatrix.nox.each_cell
def cell(session, cell):
    opmatrix.nox.matrix(session, "tests/test_attention.py", "tests/test_installed.py", cells=[cell])
"""
INSTALLED_TEST = """
import sys

def test_the_cell_is_really_installed(opmatrix_cell):
    import paddlefleet_ops
    assert paddlefleet_ops.__file__.startswith(sys.prefix)
"""


@pytest.fixture(scope="module")
def source(tmp_path_factory, copy_checkout):
    return copy_checkout(tmp_path_factory.mktemp("source"))


@pytest.fixture(scope="module")
def wheel(source):
    environments.uv("build", "--wheel", "--out-dir", source.with_name("dist"), source)
    return next(source.with_name("dist").glob("*.whl"))


@pytest.mark.parametrize("kind", ["sdist", "git"])
def test_an_sdist_and_a_git_url_install_the_files_of_the_wheel(kind, source, wheel, tmp_path, commit):
    if kind == "git":
        address = f"git+{commit(source).as_uri()}"
    else:
        environments.uv("build", "--sdist", "--out-dir", tmp_path / "dist", source)
        address = next((tmp_path / "dist").glob("opmatrix-*")).as_uri()
    site = tmp_path / "site"
    environments.uv(
        "pip", "install", "--python", sys.executable, "--no-deps", "--target", site, f"opmatrix @ {address}"
    )

    with zipfile.ZipFile(wheel) as archive:
        wanted = {name: archive.read(name) for name in archive.namelist() if not name.endswith("/RECORD")}
    assert {name: (site / name).read_bytes() for name in wanted} == wanted
    assert {str(file.relative_to(site)) for file in (site / "opmatrix").rglob("*") if file.is_file()} <= set(wanted)


@pytest.mark.parametrize("numpy", ["1.26.4", pytest.param("2.1.3", marks=pytest.mark.soak)])
def test_the_readmes_command_leaves_the_hosts_numpy_alone(numpy, source, tmp_path, run):
    if numpy < "2" and sys.version_info >= (3, 13):
        pytest.skip("NumPy 1.26 has no wheel for this Python")
    (command,) = re.findall(r"^(pip install .*) && pytest -m gpu", (source / "README.md").read_text(), re.MULTILINE)
    host = environments.create(tmp_path / "host")
    host.install("pip", f"numpy=={numpy}")
    variables = {**host.variables(), "PIP_COMPILE": "0"}
    run("sh", "-ec", command, cwd=source, env=variables)
    script = "import numpy, opmatrix.reference.quantise, pytest; print(numpy.__version__)"
    assert run("python", "-c", script, cwd=tmp_path, env=variables).strip() == numpy


def test_the_wheel_works_outside_the_checkout(wheel, tmp_path, run):
    environment = environments.create(tmp_path / "env")
    environment.install(f"opmatrix[cpu,nox] @ {wheel.as_uri()}")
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

    (project / "noxfile.py").write_text(DOWNSTREAM_NOXFILE)
    (project / "tests" / "test_installed.py").write_text(INSTALLED_TEST)
    # Both at once, from no environments, on one base. The test needs the new layout.
    printed = use("nox", "-j", "2", "-s", "cell(new+flash_mask)", "cell(old)", status=1)
    assert "cell(new+flash_mask): success" in printed
    assert "cell(old): aborted" in printed
    assert "FAILED: 1 failed" in printed
    assert len(list(project.glob(".nox/.cache/opmatrix/base-*/bin"))) == 1
