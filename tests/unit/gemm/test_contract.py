"""The cases of the contracts are what their classes say, and the library is left as it was."""

import re
import sys
from dataclasses import replace
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest

from mutants.honest_gemm import Kernel, dequantised_first
from opmatrix.checks.gemm import SUITE
from opmatrix.checks.gemm.cases import Case
from opmatrix.checks.gemm.contract import contract
from opmatrix.checks.gemm.inputs import prepare
from opmatrix.checks.gemm.library import Library
from opmatrix.checks.gemm.problems import draw
from opmatrix.checks.planning import plan
from opmatrix.checks.session import Session
from opmatrix.checks.subject import open_subject
from opmatrix.checks.suites import find, select
from opmatrix.checks.target import Settings, Target
from opmatrix.reference import gemm
from opmatrix.reference.quantise import quantise

CALLS = ("dense", "contiguous", "masked", "k-grouped")


def fake(host, **more):
    return open_subject(Target("deep_gemm", "fake", host=host, **more))


def run(subject, case):
    with Session(SUITE, subject) as session:
        return session.run(replace(find(SUITE, "exact/dense"), case=case))


def is_in(value, name):
    low, _, high = name.partition("-")
    return int(low) <= value <= int(high or low)


def test_a_shuffled_and_cut_case_has_one_shape_so_that_it_can_be_refilled():
    case = Case("contiguous", 0, 8, 16, groups=(130, 0, 294), order="shuffled", cut=True)
    problems = [draw(case, np.random.default_rng(seed), power_of_two=False) for seed in range(10)]
    assert {problem.shape for problem in problems} == {(256 + 294, 8)}
    assert len({problem.layout.tobytes() for problem in problems}) > 1


@pytest.mark.parametrize("host", ["sm90", "sm100"])
def test_each_row_gives_a_case_of_its_classes_that_the_library_takes(host):
    rng = np.random.default_rng(0)
    with fake(host) as subject:
        library = Library(subject)
        for whole, call in ((contract(call, subject), call) for call in CALLS):
            assert not [rule.why for rule in whole.rules if rule.kind == "declined"]
            for row in plan(whole, rng):
                case = whole.build(row, rng)
                library.fitted(case, library.names(case.task, case.form)[0])
                busiest = max(case.groups, default=0)
                sizes = {"m": case.m, "n": case.n, "k": case.k, "groups": len(case.groups)}
                sizes["k" if call == "k-grouped" else "rows"] = busiest
                if row.get("busy") == "none":
                    assert not sizes.pop("k" if call == "k-grouped" else "rows")
                assert all(is_in(size, row[name]) for name, size in sizes.items() if name in row), (row, case)
                assert {name for name, _ in case.settings} >= {
                    name for name in ("num_sms", "pdl") if row[name] != "default"
                }


@pytest.mark.parametrize(
    ("fields", "strides", "start"),
    [
        ({}, (32, 1), 0),
        ({"a_layout": "offset"}, (32, 1), 16),
        ({"a_layout": "gaps"}, (48, 1), 16),
        ({"a_layout": "transposed"}, (1, 16), 0),
        ({"form": "tn"}, (16, 1), 0),
        ({"form": "tn", "a_layout": "transposed"}, (1, 32), 0),
    ],
)
def test_a_layout_is_what_the_kernel_gets(fields, strides, start):
    with fake("sm100") as subject:
        case = Case(m=5, k=32, **fields).on(blackwell=True)
        problem = draw(case, np.random.default_rng(0), power_of_two=True)
        codes = prepare(problem, Library(subject), "fp8_gemm_nt").a[0]

        assert (tuple(codes.strides), codes.offset) == (strides, start)
        wanted = problem.a.codes.T if case.form[0] == "t" else problem.a.codes
        assert subject.bridge.array(codes).tobytes() == np.ascontiguousarray(wanted).tobytes()


def test_settings_hold_during_the_call_and_are_put_back_after_a_failure():
    with fake("sm90") as subject:
        seen, library = [], subject.value

        def fp8_gemm_nt(*arguments):
            seen.append((library.get_num_sms(), library.get_pdl()))

        broken = replace(subject, value=SimpleNamespace(**{**vars(library), "fp8_gemm_nt": fp8_gemm_nt}))
        assert run(broken, Case(m=4, settings=(("num_sms", 7), ("pdl", True)))).status == "failed"
        assert (seen, library.get_num_sms(), library.get_pdl()) == ([(7, True)], 132, False)


def test_block_scales_are_left_out_only_on_a_build_that_cannot_pack_them():
    def narrowed(**release):
        with fake("sm100", **release) as subject:
            return any("float32-block-scales" in rule.why for rule in contract("dense", subject).rules)

    assert (narrowed(provider="old", release="early"), narrowed()) == (True, False)


def test_scales_for_32_columns_are_the_references_too():
    values = np.random.default_rng(0).standard_normal((2, 8, 160)) * np.exp2(np.arange(160) // 32 * 4)
    a, b = quantise(values[0], (1, 32)), quantise(values[1])
    left, right = (
        a.codes.astype(float) * a.scales.repeat(32, 1),
        b.codes.astype(float) * b.scales.repeat(128, 1)[:, :160],
    )

    np.testing.assert_allclose(gemm.dense(a, b).value, left @ right.T, rtol=1e-12)


@pytest.mark.parametrize(
    ("place", "wrong", "told"), [((4096, 7), 1, "at [4096, 7] in d"), ((3001, 5), np.nan, "NaN in the rows")]
)
def test_a_sampled_case_says_where_in_d_it_went_wrong(place, wrong, told):
    kernel = Kernel(dequantised_first, (8192, 128))

    def product(*operands):
        total = dequantised_first(*operands)
        total[place] += wrong
        return total

    case = Case(m=5000, n=8, k=16, sampled=True)
    assert run(kernel.subject(), case).status == "passed"
    assert told in run(replace(kernel, product=product).subject(), case).detail


def test_other_bits_on_a_repeat_fail_a_provider_but_not_an_implementation():
    calls = []

    def product(*operands):
        calls.append(None)
        return dequantised_first(*operands) * np.float32(1 + len(calls) * 2.0**-22)

    subject = Kernel(product).subject()
    case = Case(m=36, n=8, values="normal", add="c", output="float32", repeats=2)

    assert run(subject, case).status == "passed"
    assert "d of call 2, compared with the first" in run(replace(subject, target=Target("deep_gemm")), case).summary


@pytest.mark.soak
@pytest.mark.parametrize("host", ["sm90", "sm100"])
def test_the_manual_gives_the_number_of_kernels(host):
    """Calls that agree in all of these get the same kernel. Others may too, where the heuristic picks one tile."""
    keys = set()

    def counting(name, function):
        def call(a, b, d, *more, **keywords):
            settings = vars(sys.modules["opmatrix_fakes.gemm"])["settings"]
            shapes = [(*each.shape, each.strides[-1] == 1, each.dtype) for each in (a[0], b[0], d) if each.ndim]
            options = {key: value if isinstance(value, tuple | str | int) else None for key, value in keywords.items()}
            keys.add(repr((name.replace("_fp4", ""), shapes, options, [*filter(np.isscalar, more)], settings)))
            return function(a, b, d, *more, **keywords)

        call.__doc__ = function.__doc__
        return call

    with fake(host) as subject:
        products = {
            name: counting(name, each) for name, each in vars(subject.value).items() if "fp8" in name and "gemm" in name
        }
        counted = replace(subject, value=SimpleNamespace(**{**vars(subject.value), **products}))
        with Session(SUITE, counted, Settings()) as session:
            for check in select([SUITE], "quick")["deep_gemm"]:
                session.run(check)

    print(len(keys))
    manual = (Path(__file__).parents[3] / "docs/reference/performance.md").read_text()
    stated = int(re.search(r"At most (\d+) product kernels", manual)[1])
    assert 0.8 * stated <= len(keys) <= stated
