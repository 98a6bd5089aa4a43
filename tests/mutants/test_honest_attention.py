"""Honest kernels raise no alarm: five of them, and in a soak on at least 200 different generated cases each."""

import zlib

import pytest

from mutants import plain_attention
from mutants.bugs import Bug, planted
from opmatrix.checks.attention import SUITE
from opmatrix.checks.session import Session
from opmatrix.checks.subject import implementation
from opmatrix.checks.suites import select
from opmatrix.checks.target import Settings

CASES_EACH = 200
pytestmark = pytest.mark.parametrize("share", [0.1, pytest.param(1, marks=pytest.mark.soak)])


def variant(name, settings, **where):
    """Every fake kernel, with these settings in place of its own."""
    change = f"{{name: Kernel(**vars(kernel) | dict({settings})) for name, kernel in KERNELS.items()}}"
    old = "cubic_exp=True),\n}"
    return Bug(name, file="opmatrix_fakes/attention/kernel.py", old=old, new=f"{old}\nKERNELS = {change}", **where)


KERNELS = [
    Bug("FA4 as it is"),
    variant("FA4 in 64x48 tiles, flushing subnormals", "block_q=64, block_k=48, flush_subnormals=True"),
    variant("FA2 and FA3 in 192x176 tiles", "block_q=192, block_k=176", host="sm90", provider="paddle"),
    variant("FA2 in 256x32 tiles, flushing", "block_q=256, block_k=32, flush_subnormals=True", provider="paddle"),
]


def soak(subject, name, examples, share):
    (check,) = select([SUITE], "quick", ["generated/calls"])[SUITE.operator]
    seed = zlib.crc32(name.encode())
    with Session(SUITE, subject, Settings(seed=seed, examples=round(share * examples))) as session:
        result = session.run(check)
    assert result.status == "passed", result.detail
    assert int(result.data["notes"]["cases"][0]) >= CASES_EACH * (share if share == 1 else share / 2)
    print(result.summary)

    with Session(SUITE, subject, Settings(seed=seed, examples=None if share == 1 else 4)) as session:
        for check in select([SUITE], "quick", ["pairs", *["again", "large"] * (share == 1)])[SUITE.operator]:
            result = session.run(check)
            assert result.status != "failed", result.detail


@pytest.mark.parametrize("kernel", KERNELS, ids=lambda kernel: kernel.name)
def test_a_tiled_kernel_raises_no_alarm(kernel, share):
    with planted(SUITE.operator, kernel) as subject:
        soak(subject, kernel.name, 270, share)


def test_whole_matrices_in_paddles_float32_raise_no_alarm(share):
    # It has no windows or block masks, so more cases are passed over.
    soak(implementation(SUITE.operator, plain_attention.flashmask_attention), "plain", 270, share)
