"""The whole `gpu` session, rehearsed: real environments and the real install code, over a folder of fake wheels."""

import json
import shutil
import zipfile
from types import SimpleNamespace

import pytest

from opmatrix.commands.gpu import main
from opmatrix.matrix.cells import REAL_CELLS
from opmatrix.matrix.install.environments import build_wheels
from opmatrix.qualify.rehearsal import make_index
from opmatrix.report.files import read_json
from opmatrix.report.migration import labelled
from opmatrix.report.model import Record, Result
from staged import nvidia_smi


@pytest.fixture(scope="module")
def index(tmp_path_factory):
    return make_index(tmp_path_factory.mktemp("wheels") / "index")


@pytest.fixture
def session(tmp_path, monkeypatch, capsys):
    monkeypatch.setenv("UV_CACHE_DIR", str(tmp_path / "cache"))
    monkeypatch.setenv("UV_OFFLINE", "1")

    def session(*options):
        files = ["--folder", tmp_path / "cells", "--json", tmp_path / "r.json", "--markdown", tmp_path / "r.md"]
        status, printed = main([*map(str, [*files, *options])]), capsys.readouterr()
        assert (tmp_path / "r.json").exists(), printed.err
        record = json.loads((tmp_path / "r.json").read_text())
        results = {result["name"]: result for result in record["results"]}
        return SimpleNamespace(status=status, output=printed.out, results=results, context=record["context"])

    return session


WINNERS = dict(zip(REAL_CELLS, ["old", "new", "old", None, None], strict=True))


@pytest.mark.parametrize("cells", [["both"], pytest.param([], marks=pytest.mark.soak)], ids=["both", "all"])
def test_a_cell_is_built_and_qualified(session, tmp_path, cells):
    run = session("--rehearse", "sm100", "--require=deep_ep", "--strict", *(f"--cell={cell}" for cell in cells))
    cells = cells or list(REAL_CELLS)
    assert run.status == 0, run.output
    assert {result["backend"] for result in run.results.values()} == {"fake"}
    passed = [name for name, result in run.results.items() if result["status"] == "passed"]
    for cell in cells:
        for step in ("install", "doctor/loader", "imports/", "fakes/observations", "fakes/signatures/", "checks/"):
            assert any(name.startswith(f"{cell}/{step}") for name in passed), f"{cell}/{step}"

    for operator in ("flashmask_attention", "deep_gemm", "deep_ep"):
        winners = [run.results[f"{cell}/imports/{operator}"]["data"]["found"] for cell in cells]
        assert winners == [WINNERS[cell] for cell in cells]
        assert any(name.startswith(f"both/checks/{operator}[new]/") for name in passed)
    standalone = any(name.startswith("neither+flash_mask/checks/flashmask_attention[standalone]/") for name in passed)
    assert standalone == ("neither+flash_mask" in cells)
    assert run.context["cells"]["both"]["packages"]["nvidia-cutlass-dsl"] == "4.4.1+opmatrix.fake"
    assert ", on fakes**" in (tmp_path / "r.md").read_text()
    assert (tmp_path / "cells" / "both" / "checks.xml").exists()
    assert "PASSED" in (tmp_path / "cells" / "both" / "pytest.log").read_text()
    assert "incomplete" not in run.context

    # The labels are the parts of the names, so a record of 0.1.0 compares as a new one does.
    record = read_json(tmp_path / "r.json")
    bare = [Result(each.name, each.status, each.backend) for each in record.results]
    assert [each.labels for each in labelled(Record(record.command, bare)).results] == [
        each.labels for each in record.results
    ]


def test_a_wheel_that_differs_from_its_fake_fails_and_names_what_drifted(session, index, tmp_path):
    (original,) = index.glob("paddlefleet_ops-*.whl")
    edits = {
        "paddlefleet_ops/flash_mask/cute/interface.py": (b"softmax_scale", b"scale"),
        next(name for name in zipfile.ZipFile(original).namelist() if name.endswith("/METADATA")): (
            b"triton",
            b"triton<3.9",
        ),
        # deep_ep is gated, and stays in sys.modules under its own name, where it passes for a standalone one.
        "paddlefleet_ops/__init__.py": (
            b"Manner())",
            b"Manner())\nsys.modules['deep_ep'] = deep_ep\nis_deep_ep_available = lambda: False",
        ),
    }
    with zipfile.ZipFile(original) as source, zipfile.ZipFile(tmp_path / original.name, "w") as changed:
        for name in source.namelist():
            old, new = edits.get(name, (b"", b""))
            assert old in source.read(name)
            changed.writestr(name, source.read(name).replace(old, new))

    run = session("--rehearse", "sm100", "--index", index, "--cell", "new", "--wheel", tmp_path / original.name)
    assert run.status == 1
    assert run.results["new/imports/deep_ep"]["summary"] == "expected new, found standalone"
    drifted = run.results["new/fakes/observations"]["data"]["drift"]
    assert "roots/paddlefleet_ops/deep_ep/flag: real False against fake True" in drifted
    assert "modules/deep_ep: real 'deep_ep' against fake '(missing)'" in drifted
    (line,) = run.results["new/fakes/signatures/flashmask_attention[new]"]["data"]["drift"]
    real, _, fake = line.partition(" against ")
    assert ", scale=None" in real
    assert ", softmax_scale=None" in fake
    assert line in run.output
    newer_pin = "metadata/paddlefleet_ops/requires/triton: real '<3.9' against fake ''"
    assert newer_pin not in drifted
    assert f"note: {newer_pin}" in run.output


@pytest.mark.soak
def test_a_wheel_of_the_flashmask_release_is_held_to_its_own_fake(session, tmp_path):
    (wheel,) = build_wheels(["paddlefleet-ops-flashmask+flash_mask"], tmp_path)
    run = session("--rehearse", "sm90", "--cell", "new", "--wheel", wheel)
    assert run.status == 0, run.output
    assert "paddlefleet-ops-flashmask" in run.results["new/fakes/observations"]["summary"]
    assert run.results["new/imports/flashmask_attention"]["data"]["found"] == "new"


def test_a_real_run_refuses_those_wheels(session, index, tmp_path, monkeypatch):
    nvidia_smi(tmp_path / "bin")
    monkeypatch.setenv("PATH", str(tmp_path / "bin"), prepend=":")
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)
    run = session("--index", index)
    assert run.status == 1
    assert list(run.results) == [f"{cell}/install" for cell in REAL_CELLS]
    for result in run.results.values():
        assert result["status"] == "failed"
        assert "a real run refuses opmatrix's fakes" in result["summary"]


def test_a_cell_that_cannot_exist_fails_the_run_only_if_it_is_required(session, index, tmp_path):
    partial = tmp_path / "partial"
    partial.mkdir()
    for wheel in index.glob("paddlefleet-*.whl"):
        shutil.copy(wheel, partial)
    run = session("--rehearse", "sm90", "--index", partial)
    assert run.status == 1
    assert {result["data"]["kind"] for result in run.results.values()} == {"cannot-exist"}
    assert [name for name, result in run.results.items() if result["status"] == "failed"] == ["new/install"]
    assert "flash-mask was not found" in run.results["neither+flash_mask/install"]["summary"]
