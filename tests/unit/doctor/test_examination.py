"""Healthy cells, every fault, and installs that are wrong before anything is imported."""

import json
import os
import subprocess
import sys
from pathlib import Path

import packaging
import pytest
import rich

from opmatrix import cli
from opmatrix.child import process
from opmatrix.doctor.display import show
from opmatrix.doctor.examination import examine
from opmatrix.loader.catalog import LOADABLE
from opmatrix.matrix.cells import CELLS
from opmatrix.matrix.inject.injection import inject
from opmatrix.matrix.scenarios import Scenario
from opmatrix.report.terminal import console
from staged import Site


def kinds(results):
    return {name: result.data["kind"] for name, result in results.items() if result.status == "failed"}


@pytest.mark.parametrize(
    ("cell", "host"), [("both+flash_mask", "sm100"), ("new", "sm90"), ("old", "sm80"), ("neither+flash_mask", "cpu")]
)
def test_a_healthy_cell_has_no_finding(site, doctor, cell, host):
    site.fakes(*CELLS[cell].distributions)
    results, scenario = doctor(host=host), Scenario(cell, host)
    assert kinds(results) == {}
    assert results["loader"].data["winners"] == {operator: scenario.expected(operator) for operator in LOADABLE}
    assert results["loader"].data["attention_version"] == scenario.attention_version
    assert results["layout"].backend == "fake"


@pytest.mark.parametrize(
    ("cell", "fault", "step", "kind"),
    [
        ("new", "no-nvcc", "ops/new", "missing-toolkit"),
        ("new", "no-device", "paddle", "no-device"),
        ("old", "missing-library", "deep_ep/old", "missing-library"),
        ("both", "stale-old-api", "deep_gemm/old", "abi-mismatch"),
        ("old+flash_mask", "no-cutlass", "flashmask_attention/old", "missing-dependency"),
        ("new+flash_mask", "cutlass-too-new", "flashmask_attention/new", "dependency-version"),
        ("old", "old-proxy-name-only", "ops/old", "dependency-too-old"),
        ("both", "early-old-api", "requirements/nvidia-cutlass-dsl", "pin-clash"),
        ("new", "abort", "ops/new", "crash"),
    ],
)
def test_a_fault_is_named(cell, fault, step, kind):
    with inject(cell, fault=fault):
        record = examine(launch=process.fork)
    assert kinds({result.name: result for result in record.results})[step] == kind
    assert not record.ok


def test_a_segfault_deep_in_a_chatty_import_has_its_innermost_frames(site, doctor):
    dive = "def dive(n): return dive(n - 1) if n else crash()\nprint('chatter\\n' * 50_000)\ndive(80)"
    site.write("deep_ep/__init__.py", f"import ctypes\ndef crash(): ctypes.string_at(0)\n{dive}")
    result = doctor()["deep_ep/standalone"]
    assert (result.data["kind"], result.data["cause"]) == ("crash", "the process was killed by SIGSEGV")
    assert 'deep_ep/__init__.py", line 2' in result.detail


@pytest.mark.parametrize("code", ["raise SystemExit(0)", "import os; os._exit(0)"])
def test_an_import_that_exits_quietly_is_no_pass(site, doctor, code):
    site.write("deep_ep/__init__.py", code)
    assert doctor()["deep_ep/standalone"].status == "failed"


def test_a_swallowed_failure_of_the_custom_ops_is_found(site, doctor):
    site.fakes("paddlefleet-ops")
    site.write(
        "paddlefleet_ops/_extensions/ops.py", "raise OSError('ops_pd_.so: undefined symbol: _ZN6paddle6TensorD1Ev')"
    )
    site.prepend("paddlefleet_ops/__init__.py", "try:\n    from ._extensions import ops\nexcept Exception:\n    pass")
    assert kinds(doctor()) == {"ops/new": "abi-mismatch"}


def test_providers_that_load_alone_but_not_together(site, doctor):
    site.fakes("paddlefleet-old", "paddlefleet-ops+flash_mask")
    clash = "import sys\nif 'paddlefleet.ops' in sys.modules:\n    raise ImportError('Config is already registered')"
    site.prepend("paddlefleet_ops/__init__.py", clash)
    results = doctor()
    assert kinds(results) == {"loader": "two-copies"}
    assert "flashmask_attention/new loads alone" in results["loader"].detail


def test_a_library_is_imported_without_a_gpu(site, doctor):
    site.fakes("deep-gemm")
    assert doctor(host="cpu")["deep_gemm/standalone"].summary.startswith("unsupported: it imports, but")


def test_a_wrong_order_variable_is_a_finding(site, monkeypatch, paddle_imported):
    monkeypatch.setenv("OPMATRIX_DEEP_EP", "nwe")
    (failed,) = [result for result in examine(launch=process.fork).results if result.status == "failed"]
    assert failed.data["kind"] == "bad-setting"
    assert "Did you mean 'new'" in failed.summary


def test_cpu_and_gpu_paddle_together(site, doctor):
    site.distribution("paddlepaddle-gpu", "3.3.1")
    results = doctor()
    assert kinds(results) == {"paddle/builds": "two-paddles"}
    assert "--index-url" in results["paddle/builds"].data["next_step"]


def test_two_copies_of_one_library(site, doctor, tmp_path, monkeypatch):
    site.fakes("deep-gemm", "deep-ep")
    site.distribution("deep_ep", "1.0")
    Site(tmp_path / "checkout").fakes("deep-gemm")
    monkeypatch.syspath_prepend(tmp_path / "checkout")
    results = doctor()
    assert kinds(results) == {"copies/deep_gemm": "two-copies", "installs/deep-ep": "two-copies"}
    assert "checkout/deep_gemm/__init__.py hides" in results["copies/deep_gemm"].summary


def test_one_folder_under_two_names_is_one_copy(site, doctor, tmp_path, monkeypatch):
    site.fakes("deep-gemm")
    (tmp_path / "lib64").symlink_to(site.folder)
    monkeypatch.syspath_prepend(tmp_path / "lib64")
    assert kinds(doctor()) == {}


def test_a_leftover_folder_is_not_an_api(site, doctor):
    site.fakes("paddlefleet", "paddlefleet-ops")
    (site.folder / "paddlefleet" / "ops").mkdir()
    layout = doctor()["layout"]
    assert layout.data["roots"] == {"new": "paddlefleet_ops"}
    assert "paddlefleet/ops has no __init__.py" in layout.data["notes"][0]


def test_metadata_without_files(site, doctor):
    site.distribution("paddlefleet-ops", "0.3.0")
    assert kinds(doctor()) == {"layout": "incomplete-install"}


def test_damaged_metadata_fails_only_for_our_packages(site, doctor):
    (site.folder / "flash_mask-4.0.dist-info").mkdir()
    site.distribution("sloppy", "one", "numpy >>> 1")
    site.write("binary-1.dist-info/METADATA")
    (site.folder / "binary-1.dist-info/METADATA").write_bytes(b"\xff\xfe\x00")
    results = doctor()
    assert kinds(results) == {"metadata/flash-mask": "damaged-metadata"}
    assert results["metadata/binary"].status == "not run"
    assert "invalid requirement 'numpy >>> 1'" in results["metadata/sloppy"].summary


def test_hostile_text_stays_bounded_text_and_is_shown_once(site, paddle_imported, capsys):
    site.write("paddlefleet_ops/__init__.py", r"raise RuntimeError('[red]x[/red]\x1b[2J' + 'y' * 3_000_000)")
    show(examine(launch=process.fork), console())
    output = capsys.readouterr().out
    assert r"[red]x[/red]\x1b[2J" in output
    assert len(output) < 10_000
    assert output.count("Next step:") == 1


def test_the_command_works_without_paddle_and_keeps_secrets(tmp_path):
    """A fresh interpreter that sees only opmatrix's own needs and one broken library."""
    site = Site(tmp_path / "site")
    for module in (packaging, rich, sys.modules["opmatrix"], __import__("pygments")):
        (site.folder / module.__name__).symlink_to(Path(module.__file__).parent)
    variables = {"PYTHONPATH": str(site.folder), "HUB_TOKEN": "hunter2hunter2", "PATH": os.defpath}
    command = [sys.executable, "-S", "-m", "opmatrix", "doctor", "--json", "r.json", "--markdown", "r.md"]

    healthy = subprocess.run(command, env=variables, cwd=tmp_path, capture_output=True, text=True)
    assert healthy.returncode == 0, healthy.stderr
    assert json.loads((tmp_path / "r.json").read_text())["context"]["paddle"] == "not installed"

    site.write(
        "deep_ep.py", "import os\nraise OSError('https://me:pa55word@host.invalid/x ' + os.environ['HUB_TOKEN'])"
    )
    broken = subprocess.run(command, env=variables, cwd=tmp_path, capture_output=True, text=True)
    assert broken.returncode == 1
    for text in (broken.stdout, (tmp_path / "r.json").read_text(), (tmp_path / "r.md").read_text()):
        assert "https://***@host.invalid/x ***" in text
        assert "pa55word" not in text
        assert "hunter2" not in text


def test_a_paddle_that_is_gone_or_broken(site, monkeypatch):
    for name in [name for name in sys.modules if name.partition(".")[0] == "paddle"]:
        monkeypatch.delitem(sys.modules, name)
    site.write("paddle/__init__.py", "raise ImportError('libcuda.so.1: cannot open shared object file')")
    results = {result.name: result for result in examine().results}
    assert kinds(results) == {"paddle": "missing-library", "copies/paddle": "two-copies"}
    assert results["deep_ep/paddle"].summary == "not tried: paddle failed first"

    monkeypatch.setitem(sys.modules, "paddle", None)
    results = {result.name: result for result in examine(launch=process.fork).results}
    assert kinds(results) == {"paddle/builds": "incomplete-install", "copies/paddle": "two-copies"}


def test_the_command_says_that_it_sees_fakes(site, capsys):
    site.fakes(*CELLS["new"].distributions)
    assert cli.main(["doctor"]) == 0
    output = capsys.readouterr().out
    assert "FAKE packages" in output
    assert "new API at paddlefleet_ops (deep_gemm, deep_ep)" in output
    assert "side effects of paddle: adds a StreamHandler to the root logger" in output


@pytest.mark.parametrize("typed", ["app/moe.py", "moe.py", ""])
def test_import_takes_module_names(typed, capsys):
    with pytest.raises(SystemExit, match="2"):
        cli.main(["doctor", "--import", typed])
    assert "dotted module names" in capsys.readouterr().err


def test_the_flashmask_release_is_named_and_so_is_the_new_name_of_its_library(site, doctor):
    site.fakes("paddlefleet", "paddlefleet-ops-flashmask+flash_mask")
    site.write("by_path.py", "from paddlefleet_ops.flash_mask.cute.interface import flashmask_attention")
    site.write("by_name.py", "from paddlefleet_ops import flash_mask")
    results = doctor("by_path", "by_name", host="sm90")
    assert kinds(results) == {"import/by_path": "wrong-layout", "import/by_name": "wrong-layout"}
    assert "Import paddlefleet_ops.flashmask" in results["import/by_path"].data["next_step"]
    assert results["layout"].data["releases"] == {"new": ["flashmask"]}
    assert (results["flashmask_attention/new"].status, results["flashmask_attention/new"].backend) == ("passed", "fake")
