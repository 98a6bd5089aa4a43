"""Honest kernels of different tile sizes and accumulators raise no alarm, on fixed cases or on generated ones."""

import zlib

import numpy as np
import pytest

from mutants.honest_gemm import Kernel, dequantised_first, in_blocks, tensor_core, truncating_float32
from opmatrix.checks.gemm import SUITE
from opmatrix.checks.session import Session
from opmatrix.checks.subject import open_subject
from opmatrix.checks.suites import select
from opmatrix.checks.target import Settings, Target

EXAMPLES = {"dense": 70, "accumulate": 45, "contiguous": 20, "masked": 20, "k-grouped": 10}

# name: (the way of summing, the tile, how the library presents itself)
KERNELS = {
    "hopper-cut-toward-zero": (tensor_core(14, 32, np.trunc), (32, 128), {}),
    "hopper-cut-downward": (tensor_core(14, 32, np.floor), (16, 256), {}),
    "hopper-steps-of-16-old-names": (tensor_core(14, 16, np.trunc), (64, 112), {"old_names": True}),
    "hopper-rules-dequantised-first": (dequantised_first, (128, 256), {}),
    "blackwell-truncating": (truncating_float32, (128, 240), {"blackwell": True}),
    "blackwell-flush-to-zero": (in_blocks(128, flush=True), (64, 128), {"blackwell": True}),
    "blackwell-blocks-of-32-backwards": (in_blocks(32, backwards=True), (128, 96), {"blackwell": True}),
}


@pytest.mark.parametrize("name", KERNELS)
@pytest.mark.parametrize("share", [0.1, pytest.param(1, marks=pytest.mark.soak)])
def test_an_honest_kernel_raises_no_alarm(name, share):
    product, tile, presentation = KERNELS[name]
    subject = Kernel(product, tile).subject(**presentation)
    seed = zlib.crc32(name.encode())

    with Session(SUITE, subject, Settings(seed=seed)) as session:
        for check in select([SUITE], "quick", ["exact", "bounded"])["deep_gemm"]:
            result = session.run(check)
            assert result.status != "failed", result.detail

    distinct_cases = 0
    for task, count in EXAMPLES.items():
        [check] = select([SUITE], "quick", [f"generated/{task}"])["deep_gemm"]
        with Session(SUITE, subject, Settings(seed=seed, examples=round(share * count))) as session:
            result = session.run(check)
        assert result.status == "passed", result.detail or result.summary
        distinct_cases += int(result.data["notes"]["cases"][0])
        print(task, result.summary)
    assert distinct_cases * len(KERNELS) >= 1000 * share

    with Session(SUITE, subject, Settings(seed=seed, examples=None if share == 1 else 2)) as session:
        for check in select([SUITE], "quick", ["pairs", *["again", "long"] * (share == 1)])["deep_gemm"]:
            result = session.run(check)
            assert result.status != "failed", result.detail


@pytest.mark.soak
@pytest.mark.parametrize("host", ["sm90", "sm100"])
@pytest.mark.parametrize("seed", range(10))
def test_the_tensor_cores_own_arithmetic_raises_no_alarm(host, seed):
    with (
        open_subject(Target("deep_gemm", "fake", host=host)) as subject,
        Session(SUITE, subject, Settings(seed=seed)) as session,
    ):
        results = [session.run(check) for check in select([SUITE], "quick")["deep_gemm"]]

    assert [result.detail for result in results if result.outcome == "failed"] == []
    passed = [result for result in results if result.status == "passed"]
    assert {result.data["model"]["share"] for result in passed if "model" in result.data} == {1}
    print({result.check: round(result.data["margin"], 3) for result in results if "bounded/add" in result.name})
