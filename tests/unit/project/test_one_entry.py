"""In a copy of opmatrix, a release and an operator are added as docs/reference/extending.md says."""

import json
import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from opmatrix.matrix.distributions import CHECKOUT
from opmatrix.matrix.install.environments import Environment, create

RELEASE = """
        Release(
            "kernels",
            provider="new",
            root="paddle_kernels",
            distributions=("paddle-kernels", "paddlefleet"),
            version="1.0",
            pins=("triton",),
            libraries=(
                replace(_DEEP_GEMM, name="fleet_gemm", flag="ok", serves="deep_gemm", proxy_scope=("fleet_gemm",)),
                _DEEP_EP,
                _HYBRID_EP,
            ),
            custom_ops=names.CUSTOM_OPS,
            upstream="made up",
        ),
"""
OPERATOR = """
        Operator("hybrid_ep", proxy_scope="hybrid_ep"),
"""
SCRIPT = """
import contextlib, io, json, sys
from pathlib import Path

import opmatrix
from opmatrix import cli
from opmatrix.child import process
from opmatrix.commands import gpu
from opmatrix.doctor.examination import examine
from opmatrix.matrix.expected import NotStated
from opmatrix.matrix.inject.staging import stage
from opmatrix.matrix.install.environments import build_wheels
from opmatrix.report.files import read_json
from opmatrix.testing import inject, provider_of

def said(main, words):
    with contextlib.redirect_stdout(io.StringIO()) as out:
        return main(words.split()), out.getvalue()

seen = {}
with inject("new", fault="kernels") as scenario:
    seen["loaded"] = {name: provider_of(opmatrix.load(name)) for name in ("deep_gemm", "deep_ep", "hybrid_ep", "ops")}
    seen["library"] = opmatrix.load("deep_gemm").__name__
    try:
        seen["expected"] = scenario.expected("deep_gemm")
    except NotStated as error:
        seen["expected"] = str(error)
with inject("both"):
    seen["beside"] = {name: opmatrix.resolve(name).provider for name in ("deep_gemm", "hybrid_ep")}
Path("gemm.py").write_text("from paddlefleet_ops import deep_gemm")
Path("hybrid.py").write_text("from paddlefleet_ops import hybrid_ep")
seen["probe"] = said(cli.main, "probe gemm.py --host sm100 --fault kernels")
seen["probe of the operator"] = said(cli.main, "probe hybrid.py --host sm100 --fault kernels")
seen["scan"] = said(cli.main, "scan gemm.py --supports kernels")
seen["cells"] = said(cli.main, "cells")
(wheel,) = build_wheels(["paddle-kernels-kernels"], Path("wheels"))
seen["gpu"] = said(gpu.main, f"--rehearse sm100 --cell new --wheel {wheel} --json gpu.json")
seen["qualified"] = {each.name: each.status for each in read_json(Path("gpu.json")).results}
sys.path.insert(0, str(stage(scenario.distributions)))
results = examine(60, [], "sm100", process.fork).results
seen["doctor"] = {each.name: [each.status, each.backend] for each in results}
Path("seen.json").write_text(json.dumps(seen))
"""


def add_library(fakes, like, name):
    """A library's fake is a standalone distribution."""
    folder = shutil.copytree(fakes / like.replace("_", "-"), fakes / name.replace("_", "-"))
    for path in sorted(folder.glob(f"{like}*")):
        path.rename(folder / path.name.replace(like, name))
    for file in (*folder.rglob("*.py"), folder / "pyproject.toml"):
        file.write_text(file.read_text().replace(like, name))


@pytest.fixture(scope="module")
def seen(tmp_path_factory):
    copy = tmp_path_factory.mktemp("copy")
    for folder in ("src", "fakes", "tests"):
        shutil.copytree(CHECKOUT / folder, copy / folder)
    shutil.copy(CHECKOUT / "pyproject.toml", copy)
    catalog = copy / "src/opmatrix/loader/catalog.py"
    text = catalog.read_text()
    for entry, before in ((RELEASE, "\n    )\n}\nNEWEST"), (OPERATOR, "\n    )\n}\nLOADABLE")):
        assert text.count(before) == 1
        text = text.replace(before, entry + before)
    catalog.write_text(text)
    fakes = copy / "fakes"
    shutil.copytree(fakes / "paddlefleet-ops/paddlefleet_ops", fakes / "paddle-kernels-kernels/paddle_kernels")
    add_library(fakes, "deep_gemm", "fleet_gemm")
    add_library(fakes, "deep_ep", "hybrid_ep")
    # A cell drops PYTHONPATH, so the copy needs an environment of its own.
    environment = create(copy / ".venv")
    (environment.site_packages / "copy.pth").write_text(str(copy / "src"))
    environment.share(Environment(Path(sys.prefix)))
    variables = {**os.environ, "UV_CACHE_DIR": str(copy / ".cache"), "UV_OFFLINE": "1"}
    done = subprocess.run([environment.python, "-c", SCRIPT], cwd=copy, env=variables, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    return json.loads((copy / "seen.json").read_text())


def test_all_the_tools_follow(seen):
    """One test, so that the copy is made on one worker only."""
    assert (set(seen["loaded"].values()), seen["library"]) == ({"new"}, "fleet_gemm")
    assert seen["beside"] == {"deep_gemm": "old", "hybrid_ep": "new"}
    for step in ("layout", "deep_gemm/new", "hybrid_ep/new", "ops/new", "loader"):
        assert seen["doctor"][step] == ["passed", "fake"], step
    assert seen["doctor"]["flashmask_attention/new"] == ["not run", "fake"]
    for command, status, words in (
        ("probe", 1, "The release kernels has it as paddle_kernels.fleet_gemm."),
        ("probe of the operator", 1, "Also try paddle_kernels,"),
        ("scan", 1, "likely: paddle_kernels.fleet_gemm"),
        ("cells", 0, "paddle-kernels"),
        ("gpu", 0, "paddle-kernels 1.0+opmatrix.fake"),
    ):
        assert seen[command][0] == status, seen[command][1]
        assert words in seen[command][1]
    assert "No winner is stated for the fake paddle-kernels-kernels" in seen["expected"]
    assert seen["qualified"]["new/doctor/hybrid_ep/new"] == "passed"
    assert any(
        name.startswith("new/checks/deep_gemm[new]/") and status == "passed"
        for name, status in seen["qualified"].items()
    )
