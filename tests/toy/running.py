"""Runs either front in a fresh interpreter, on the mock of Paddle in host/."""

import json
import os
import subprocess
import sys
from pathlib import Path
from types import SimpleNamespace

import pytest

TESTS = Path(__file__).parents[1]
CHECK = ["opmatrix", "check", "--provider", "paddle"]
PYTEST = ["pytest", "-m", "gpu", "tests/gpu", "-q", "-p", "no:cacheprovider", "--provider", "paddle"]
FRONTS = pytest.mark.parametrize("front", [CHECK, PYTEST], ids=["check", "pytest"])


def command(front, *words, file, gpus=1, trouble="", **variables):
    env = {
        **os.environ,
        "PYTHONPATH": os.pathsep.join(map(str, [TESTS / "toy" / "host", TESTS, file.parent])),
        "TOY_GPUS": str(gpus),
        "TOY_TROUBLE": trouble,
        **variables,
    }
    option = "--record" if front is PYTEST else "--json"
    return [sys.executable, "-m", *front, *words, f"{option}={file}"], {"env": env, "cwd": TESTS.parent}


def run_on_host(file, *words, **host):
    argv, options = command(*words, file=file, **host)
    done = subprocess.run(argv, **options, text=True, capture_output=True, timeout=300)
    record = json.loads(file.read_text()) if file.exists() else {"results": []}
    results = {result["name"]: result for result in record["results"]}
    return SimpleNamespace(status=done.returncode, text=done.stdout + done.stderr, record=record, results=results)
