"""`opmatrix vendor`, and its copy under the probe and the scan."""

import subprocess
import sys
from pathlib import Path

import pytest

import opmatrix
from opmatrix.cli import main

COPY = Path("app/_loader")


@pytest.fixture
def copy(probe, capsys):
    Path("app").mkdir()
    Path("app/__init__.py").touch()
    assert main(["vendor", str(COPY)]) == 0
    assert "from app._loader import load" in capsys.readouterr().out


def test_the_copy_needs_the_standard_library_only_and_has_its_version_and_licence(copy):
    script = "import app._loader as it; print(it.__version__, it.resolve('deep_ep').provider)"
    output = subprocess.check_output([sys.executable, "-S", "-E", "-c", script], text=True)
    assert output.split() == [opmatrix.__version__, "None"]
    assert "Apache License" in (COPY / "LICENSE").read_text()


@pytest.mark.parametrize("scenarios", ["--cell both+flash_mask --host sm100", pytest.param("", marks=pytest.mark.soak)])
def test_code_that_calls_the_copy_passes_the_probe(copy, probe, scenarios):
    files = {"app/moe.py": "from ._loader import load\ndef get():\n    return load('deep_ep')"}
    run = probe(files, ". --strict", scenarios)
    assert (run.status, run.findings) == (0, set()), run.out
    assert {result["data"]["target"] for result in run.results} == {"app/moe.py:get"}
    assert run.rows["both+flash_mask-sm100-stale-old-api"]["data"]["winners"] == {"deep_ep": "new"}


@pytest.mark.parametrize("scenarios", ["--host sm100 --fault flashmask", pytest.param("", marks=pytest.mark.soak)])
def test_the_copy_alone_passes_the_probe(copy, probe, scenarios):
    run = probe({}, f"{COPY} --strict", scenarios)
    assert run.status == 0, run.out
    served = {operator for result in run.results for operator, who in result["data"]["winners"].items() if who}
    assert served == {"flashmask_attention", "deep_gemm", "deep_ep"}


def test_the_scan_follows_the_copy_and_does_not_read_it(copy, capsys):
    Path("app/gemm.py").write_text("from . import _loader\ngemm = _loader.load('deep_' + 'gemm')\ngemm.gone()")
    assert main(["scan"]) == 1
    output = capsys.readouterr().out
    assert "app/gemm.py:3: no-such-name" in output
    assert "_loader/" not in output


def test_it_updates_its_own_files_and_keeps_the_users(copy):
    before = (COPY / "catalog.py").read_bytes()
    (COPY / "catalog.py").write_bytes(before.replace(b"\n", b"\r\n"))
    (COPY / "proxy.py").unlink()
    (COPY / "mine.py").write_text("mine")
    assert main(["vendor", str(COPY)]) == 0
    assert ((COPY / "catalog.py").read_bytes(), (COPY / "mine.py").read_text()) == (before, "mine")
    assert (COPY / "proxy.py").exists()


@pytest.mark.parametrize(
    ("file", "folder", "message"),
    [
        ("app/_loader/catalog.py", COPY, "catalog.py in app/_loader changed since"),
        ("app/_loader/opmatrix-vendor.json", COPY, "is damaged"),
        ("app/__init__.py", "app", "Give a new folder, such as app/_loader"),
        ("app/taken", "app/taken", "Cannot write to"),
        ("app/__init__.py", "app/my-loader", "could not import"),
        ("app/__init__.py", "json", "would hide another module"),
    ],
)
def test_nothing_of_the_users_is_written_over(copy, capsys, file, folder, message):
    Path(file).write_text("# mine")
    assert main(["vendor", str(folder)]) == 2
    assert message in capsys.readouterr().err
    assert Path(file).read_text() == "# mine"
