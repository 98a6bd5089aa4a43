"""The two models of the tensor cores against GPU recordings and each other, and the bounds against the model."""

import os
from fractions import Fraction
from pathlib import Path

import ml_dtypes
import numpy as np
import pytest
from hypothesis import given, settings, target
from hypothesis import strategies as st

from opmatrix.checks.subject import open_subject
from opmatrix.checks.target import Target
from opmatrix.errors import UsageError
from opmatrix.reference import gemm, tensor_core
from opmatrix.reference.quantise import FP8, count_blocks

HOSTS = {"hopper": "sm90", "blackwell": "sm100"}
BOUNDS = {"hopper": "hopper-worst-case", "blackwell": "blackwell"}
TYPES = {"E4M3": FP8, "bf16": ml_dtypes.bfloat16, "fp16": np.float16}


def recorded(card, kind):
    """Dot products that Faizan A. Khattak and Mantas Mikaitis measured, in the format of their model_validation/."""
    if not (root := os.environ.get("OPMATRIX_RECORDINGS")):
        pytest.skip("not run: OPMATRIX_RECORDINGS names no folder of GPU recordings; see docs/reference/hardware.md")

    def floats(name, base):
        lines = Path(root, card, kind, name).read_text(encoding="utf-8-sig").strip().splitlines()
        return np.array([[int(word, base) for word in line.split()] for line in lines], np.uint32).view(np.float32)

    a, b = (floats(f"{name}_{card}_{kind}.txt", 16) for name in "ab")
    c, d = (floats(f"{name}_{card}_fp32.txt", 2)[:, 0] for name in "cd")
    assert len(a) == len(b) == len(d) > 0
    assert (a.astype(TYPES[kind]).astype(np.float32) == a).all()
    # The FP8 instruction was run with a zero accumulator.
    return a.astype(TYPES[kind]), b.astype(TYPES[kind]), 0 if kind == "E4M3" else c, d


def differing(actual, expected):
    return int(((actual.view(np.int32) != expected.view(np.int32)) & ~(np.isnan(actual) & np.isnan(expected))).sum())


def on_the_fake(subject, a, b, c=None):
    bridge, d = subject.bridge, np.zeros((len(a[0]), len(b[0])), np.float32) if c is None else c
    a, b = ((bridge.tensor(codes), bridge.column_major(scales, align=4)) for codes, scales in (a, b))
    subject.value.fp8_gemm_nt(a, b, d := bridge.tensor(d), c=d, recipe=(1, 1, 128))
    return bridge.array(d)


def fake(gpu):
    return open_subject(Target("deep_gemm", "fake", host=HOSTS[gpu]))


def unscaled(codes):
    codes = np.atleast_2d(codes).astype(FP8)
    return codes, np.ones((len(codes), count_blocks(codes.shape[1])), np.float32)


@pytest.mark.parametrize("folder", ["H100/E4M3", "H100/bf16", "H100/fp16", "B200/bf16", "B200/fp16"])
def test_the_reference_equals_every_recording(folder):
    a, b, c, d = recorded(*folder.split("/"))

    assert differing(tensor_core.dot(a, b, c, gpu="hopper" if "H100" in folder else "blackwell"), d) == 0


def test_the_fake_gemm_equals_every_recording_of_an_h100():
    a, b, _, d = recorded("H100", "E4M3")

    with fake("hopper") as subject:
        parts = np.array_split(np.arange(len(d)), count_blocks(len(d), 200))
        # N goes in steps of 8.
        columns = [np.resize(rows, 200) for rows in parts]
        sums = [on_the_fake(subject, unscaled(a[rows]), unscaled(b[rows])).diagonal() for rows in columns]

    assert differing(np.concatenate([each[: len(rows)] for each, rows in zip(sums, parts, strict=True)]), d) == 0


# Each row is worked out by hand from one rule: the factors, and what Hopper and Blackwell give.
RULES = {
    "a product is not renormalised": ([1.5, 2**-6], [1.5, 2**-7], 2.25, 2.25 + 2**-13),
    "so a bit survives that 2.25 would have cut": ([1.5, -1, -1, 2**-6], [1.5, 1, 1, 2**-7], *[0.25 + 2**-13] * 2),
    "terms are cut toward zero": ([1, -(2**-6) * 1.75], [1, 2**-7], 1 - 2**-13, 1 - 1.75 * 2**-13),
    "a subnormal factor counts as 2^-6": ([2**-9, 2**-6], [256, 2**-6], 0.5, 0.5 + 2**-12),
    "a zero has no say": ([0, 2**-9], [448, 2**-9], 2**-18, 2**-18),
    "the accumulator has a say": ([256, *[0] * 31, 2], [256, *[0] * 31, 2], 65536, 65540),
    "Blackwell keeps two bits more of a term than of the sum": (
        [256, *[2**-4] * 4],
        [256, *[2**-5] * 4],
        65536,
        65536 + 2**-7,
    ),
    "and no third": ([256, *[2**-5] * 8], [256, *[2**-5] * 8], 65536, 65536),
}


@pytest.mark.parametrize("gpu", HOSTS)
def test_each_rule_holds_in_the_reference_and_in_the_fake(gpu):
    with fake(gpu) as subject:
        for rule, (a, b, *results) in RULES.items():
            a, b = (unscaled(np.tile(np.pad(each, (0, 64 - len(each))), (40, 1))) for each in (a, b))
            expected = results[gpu == "blackwell"]
            assert tensor_core.product(a, b, gpu=gpu)[0, 0] == on_the_fake(subject, a, b)[0, 0] == expected, rule


@pytest.mark.parametrize("gpu", HOSTS)
def test_the_fake_equals_the_reference_on_hostile_codes_and_scales(gpu):
    rng = np.random.default_rng(0)

    def operand(rows, bits, lowest, highest):
        codes = rng.integers(256, size=(rows, 400), dtype=np.uint8) & np.uint8(bits)
        codes[codes % 128 == 127] = 0
        codes[rng.random(codes.shape) < 0.01] = 0x76
        codes[0, 200], codes[1] = 0xFF, 0
        scales = np.exp2(rng.integers(lowest, highest, (rows, 4))) * (1 + rng.random((rows, 4)) * (gpu == "hopper"))
        return codes.view(FP8), scales.astype(np.float32)

    with fake(gpu) as subject:
        for bits in (0xFF, 0x7F, 0x87, 0xF8):
            for exponents in ((-2, 2), (-30, 30), (-80, -60), (50, 63)):
                a, b = operand(36, bits, *exponents), operand(16, 0xFF, *exponents)
                c = rng.standard_normal((36, 16), np.float32) * np.float32(2.0 ** min(exponents[0] * 2, 100))
                assert differing(on_the_fake(subject, a, b, c), tensor_core.product(a, b, c, gpu=gpu)) == 0


def test_hopper_scales_and_adds_a_block_with_one_rounding():
    """The second block comes to 2^-24 and a trifle more, which float64 would round to a tie, and so to 1."""
    scale = float.fromhex("0x1.f81f82p-25")
    assert Fraction(scale) * Fraction(65, 64) == Fraction(2**-24) + Fraction(2**-54)
    a, b = np.zeros((2, 40, 256))
    a[:, [0, 128, 129]], b[:, [0, 128, 129]] = [1, 1, 2**-6], 1
    a, b = unscaled(a), unscaled(b)
    a[1][:, 1] = scale

    with fake("hopper") as subject:
        assert on_the_fake(subject, a, b)[0, 0] == tensor_core.product(a, b, gpu="hopper")[0, 0] == 1 + 2**-23


def margin(a, b, gpu, accumulator, c=None, output="float32"):
    value, bound, _ = gemm.dense(a, b, c, accumulator=accumulator, output=output)
    d = tensor_core.product(a, b, 0 if c is None else c, gpu=gpu).astype(output)
    return float((np.abs(d.astype(float) - value) / bound).max())


def test_a_subnormal_factor_cannot_take_hopper_past_its_worst_case():
    a, b = unscaled(np.tile([256] + [15 / 512] * 31, 4)), unscaled(np.tile([2**-9] + [2**-6] * 31, 4))
    lost = gemm.dense(a, b).value - tensor_core.product(a, b, gpu="hopper")

    assert lost > 1.6 * 136 * 2**-13 * gemm.dense(a, b).value
    assert 0.2 < margin(a, b, "hopper", "hopper-worst-case") <= 1


def test_blackwell_cuts_every_product_so_float32_is_no_bound_there():
    a, b = unscaled([256] + [15 / 128] * 7167), unscaled([256] + [2**-6] * 7167)

    assert margin(a, b, "blackwell", "float32") > 3
    assert 0.7 < margin(a, b, "blackwell", "blackwell") <= 1


CODES = st.integers(0, 126) | st.integers(128, 254)


@st.composite
def hostile_operands(draw, gpu):
    """Runs of one pair of codes, repeated: the worst cases are a few large products among many equal small ones."""
    runs = draw(st.lists(st.tuples(CODES, CODES, st.sampled_from([1, 1, 15, 31, 127])), min_size=2, max_size=4))
    pairs = np.repeat(np.array(runs, np.uint8)[:, :2], [count for *_, count in runs], axis=0)
    k = draw(st.sampled_from([16, 32, 128, 144, 512]))
    is_cyclic = draw(st.booleans())
    pairs = np.resize(pairs, (k, 2)) if is_cyclic else np.pad(pairs, [(0, k), (0, 0)], "edge")[:k]
    mantissas = st.floats(1, 2, width=32) if gpu == "hopper" else st.just(1)
    scale = st.builds(np.ldexp, mantissas, st.integers(-2, 2) | st.integers(-75, 40))
    scales = st.lists(scale, min_size=count_blocks(k), max_size=count_blocks(k))
    return [(codes[None].copy().view(FP8), np.float32([draw(scales)])) for codes in pairs.T]


@pytest.mark.parametrize("gpu", HOSTS)
@pytest.mark.parametrize("examples", [300, pytest.param(20_000, marks=pytest.mark.soak)])
def test_no_input_takes_the_model_past_its_bound(gpu, examples):
    margins = []

    @settings(max_examples=examples, derandomize=True, database=None, deadline=None)
    @given(hostile_operands(gpu), st.none() | st.floats(-1e6, 1e6, width=32), st.booleans())
    def hunt(operands, c, is_rounded):
        addend = None if c is None else np.float32([[c]])
        margins.append(margin(*operands, gpu, BOUNDS[gpu], addend))
        target(margins[-1])
        assert margins[-1] <= 1
        assert not is_rounded or margin(*operands, gpu, BOUNDS[gpu], addend, "bfloat16") <= 1

    hunt()
    print(f"largest margin {max(margins):.3f}")
    assert max(margins) > 0.1, "the hunt came nowhere near the bound"


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: tensor_core.dot(np.ones(4), np.ones(4), gpu="hopper"), "one of these types"),
        (lambda: tensor_core.dot(np.ones(4, FP8), np.ones(5, FP8), gpu="hopper"), "same last axis"),
        (lambda: tensor_core.dot(np.ones(4, FP8), np.ones(4, FP8), gpu="h100"), "Unknown gpu"),
        (lambda: tensor_core.product(unscaled([1]), unscaled([1, 1]), gpu="hopper"), r"b \[N, K\]"),
        (
            lambda: tensor_core.product(unscaled([1]), (np.ones((1, 1), FP8), np.float32([[3]])), gpu="blackwell"),
            "powers of two",
        ),
    ],
)
def test_a_wrong_call_says_what_to_pass(call, message):
    with pytest.raises(UsageError, match=message):
        call()
