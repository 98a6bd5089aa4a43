"""PaddleFormers imports in a cell, and the probe finds in it what a reader of its source finds."""

import importlib
import importlib.metadata
import json
import re
import subprocess
import sys
from pathlib import Path

import pytest

FOLDER = Path(importlib.metadata.distribution("paddleformers").locate_file(""))
TRAIN, TRANSFORMERS = "paddleformers/cli/train", "paddleformers/transformers"

# Each was read against the source of 1.2.0.
FINDINGS = {
    # Both import paddlefleet_ops only, so the old layout and the transitional one lose the operator.
    ("missed", f"{TRANSFORMERS}/fused_a2a.py:17"),
    ("missed", f"{TRANSFORMERS}/fp8_utils.py:35"),
    # Two bare except clauses. The first also drops the error of a broken paddlefleet_ops.
    ("swallowed-interrupt", f"{TRANSFORMERS}/fp8_utils.py:36"),
    ("swallowed-interrupt", f"{TRANSFORMERS}/fp8_utils.py:39"),
    ("dropped-cause", f"{TRANSFORMERS}/fp8_utils.py:36"),
    # An unguarded import of paddle.incubate.fp8.
    ("retired-builtin", f"{TRAIN}/ernie_pretrain/models/fp8_linear.py:33"),
}


def files_with(pattern):
    files = sorted((FOLDER / "paddleformers").rglob("*.py"))
    return [file.relative_to(FOLDER) for file in files if re.search(pattern, file.read_bytes(), re.MULTILINE)]


@pytest.mark.opmatrix(cells="new+flash_mask", hosts=["sm90", "sm100"])
def test_every_module_that_names_paddlefleet_or_an_operator_imports():
    files = files_with(rb"paddlefleet|deep_gemm|deep_ep|flash_?mask")
    assert len(files) >= 24
    for file in files:
        module = importlib.import_module(".".join(file.with_suffix("").parts).removesuffix(".__init__"))
        assert Path(module.__file__) == FOLDER / file


WHERE_THEY_SHOW = "--host sm100 --fault none --fault undefined-symbol --fault no-builtin-deep-gemm"


@pytest.mark.parametrize("scenarios", [WHERE_THEY_SHOW, pytest.param("", marks=pytest.mark.soak)], ids=["some", "all"])
def test_the_probe_judges_every_module_that_imports_an_operator(tmp_path, scenarios):
    command = [sys.executable, "-m", "opmatrix", "probe", "./paddleformers", "--json", tmp_path / "probe.json"]
    done = subprocess.run([*command, *scenarios.split()], cwd=FOLDER, capture_output=True, text=True)
    assert done.returncode == 1, done.stdout + done.stderr
    results = json.loads((tmp_path / "probe.json").read_text())["results"]
    assert [result["name"] for result in results if result["status"] == "not run"] == []

    importers = files_with(rb"^\s*from paddle(fleet_ops|\.\S+) import \w*(deep_gemm|deep_ep|flashmask_attention)")
    served = {result["data"]["target"] for result in results if any(result["data"]["winners"].values())}
    assert served == set(map(str, importers))
    findings = [finding for result in results for finding in result["data"]["findings"]]
    assert {(each["kind"], f"{each['file']}:{each['line']}") for each in findings} == FINDINGS, done.stdout


def test_the_scan_finds_the_names_that_no_release_has(tmp_path):
    command = [sys.executable, "-m", "opmatrix", "scan", "paddleformers", "--json", tmp_path / "scan.json"]
    assert subprocess.run(command, cwd=FOLDER, capture_output=True).returncode == 1
    results = json.loads((tmp_path / "scan.json").read_text())["results"]
    found = {(each["file"], each["line"]) for result in results for each in result["data"]["findings"]}

    def lines_with(pattern):
        return {
            (str(file), number)
            for file in files_with(pattern)
            for number, line in enumerate((FOLDER / file).read_bytes().splitlines(), 1)
            if re.search(pattern, line)
        }

    moved = lines_with(rb"paddlefleet\.extensions\.ops\.")
    # Paddle's built-in deep_ep has these two, and PaddleFleet's has not.
    builtin_only = lines_with(rb"^[^#]*deep_ep\.get_event_from_(calc|custom)_stream")
    assert len(moved) == 6
    assert found == moved | {(file, line) for file, line in builtin_only if "deepseek_v3_pretrain" in file}
