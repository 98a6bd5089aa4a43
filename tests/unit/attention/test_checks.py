"""How the attention checks treat flags, kernels and someone's own function."""

import dataclasses
import functools
import sys
import types
from importlib.machinery import ModuleSpec

import numpy as np
import paddle
import pytest

from mutants.plain_attention import flashmask_attention as plain
from opmatrix.checks.attention import SUITE
from opmatrix.checks.attention.cases import FAMILIES, Case
from opmatrix.checks.attention.inputs import Inputs
from opmatrix.checks.session import Session
from opmatrix.checks.subject import implementation, open_subject
from opmatrix.checks.suites import select
from opmatrix.checks.target import Target
from opmatrix.errors import UsageError

FLAGS = ["FLAGS_flash_attn_version", "FLAGS_cudnn_deterministic"]


def run(subject, case):
    (check,) = select([SUITE], "quick", [case])[SUITE.operator]
    with Session(SUITE, subject) as session:
        return session.run(check)


def run_impl(function, case):
    return run(implementation(SUITE.operator, function), case)


def fake(provider="new", host="sm100", release=None):
    return open_subject(Target(SUITE.operator, "fake", provider, host=host, release=release))


def changed(change):
    """The plain implementation, with its [out, lse] passed through `change`."""
    return functools.wraps(plain)(lambda *arguments, **keywords: change(*plain(*arguments, **keywords)))


@pytest.mark.parametrize(
    ("provider", "host", "case", "kernels"),
    [
        ("new", "sm100", "edges/65", ["FA4"]),
        ("old", "sm103", "edges/65", ["FA4"]),
        ("standalone", "sm90", "masks/global-window", ["FA4"]),
        ("standalone", "sm90", "dims/160", ["FA3 (fallback)"]),
        ("new", "sm100", "masks/global-window", ["FA2 (fallback)"]),
        ("new", "sm100", "fallback/flag-2", ["FA2 (fallback)"]),
        ("paddle", "sm80", "lengths/90x333-causal", ["FA2"]),
        ("paddle", "sm90", "lengths/90x333-causal", ["FA2", "FA3"]),
    ],
)
def test_a_result_names_the_kernel_that_ran(provider, host, case, kernels):
    with fake(provider, host) as subject:
        result = run(subject, case)
    assert (result.status, result.data["notes"]["kernel"]) == ("passed", kernels)


@pytest.mark.parametrize("case", ["edges/2", "backward/deterministic", "refusals/fallback-with-unequal-lengths"])
def test_flags_and_operators_are_restored(case):
    with fake() as subject:
        paddle.set_flags({FLAGS[0]: 3})
        before = paddle.get_flags(FLAGS), paddle._C_ops.flashmask_attention
        assert run(subject, case).status == "passed"
        assert (paddle.get_flags(FLAGS), paddle._C_ops.flashmask_attention) == before


@pytest.mark.parametrize(
    ("provider", "host", "case", "reason"),
    [
        ("new", "sm100", "options/block-mask", "FA4 has no block_mask"),
        ("paddle", "sm100", "options/softmax-scale", "FA2 has no softmax_scale"),
        ("paddle", "sm90", "dims/192-128", "FA3 has no such head dimensions"),
        ("paddle", "sm90", "backward/one-hot-scale", "FA2 has no softmax_scale; this build of FA3 has no float16"),
    ],
)
def test_what_a_kernel_lacks_is_not_run(provider, host, case, reason):
    with fake(provider, host) as subject:
        result = run(subject, case)
    assert result.status == "not run" and reason in result.summary


@pytest.mark.parametrize("case", ["edges/2", "generated/calls"])
def test_flash_mask_is_not_run_on_a_gpu_that_it_has_no_kernels_for(case):
    with fake("standalone") as subject:
        result = run(dataclasses.replace(subject, capability=(8, 0)), case)
    assert result.status == "not run" and "compute capability 9 and 10" in result.summary


@pytest.mark.parametrize(("capability", "status"), [((8, 0), "passed"), ((8, 9), "not run")])
def test_fa2s_widest_backward_needs_a_gpu_with_enough_shared_memory(capability, status):
    with fake("paddle", "sm80") as subject:
        assert run(dataclasses.replace(subject, capability=capability), "dims/256").status == status


def test_fa2_is_still_judged_where_fa3_was_built_without_float16():
    with fake("paddle", "sm90") as subject:
        result = run(subject, "exact/documents-float16")
    assert (result.status, result.data["notes"]["kernel"]) == ("passed", ["FA2"])
    assert result.data["not_run"] == {"FA3": "this build of FA3 has no float16"}


def test_an_unmasked_fallback_on_hopper_is_not_judged_as_fa2():
    with fake("standalone", "sm90") as subject:
        own = dataclasses.replace(
            subject, target=Target(SUITE.operator, "impl"), value=paddle.nn.functional.flashmask_attention
        )
        result = run(own, "masks/none-causal")
    assert result.status == "not run" and "unmasked operator" in result.summary


@pytest.mark.parametrize(("provider", "release"), [("standalone", None), ("new", "late")])
@pytest.mark.parametrize(
    "case", ["edges/2", "masks/none", "masks/any-4", "dims/40", "dims/256", "dims/192-128", "exact/documents-float16"]
)
def test_on_hopper_a_silent_fallback_fails_where_flash_mask_has_a_kernel(provider, release, case):
    with fake(provider, "sm90", release) as subject:
        assert run(subject, case).data["notes"]["kernel"] == ["FA4"]
        result = run(dataclasses.replace(subject, value=paddle.nn.functional.flashmask_attention), case)
    assert result.status == "failed" and "=3, FA4's entry point fell back" in result.summary


@pytest.mark.parametrize("case", ["edges/2", "options/sink", "fallback/flag-2", "refusals/indices-rank"])
def test_a_standalone_flash_mask_from_before_its_hopper_kernels_is_neither_passed_nor_blamed(case, monkeypatch):
    with fake("standalone", "sm90") as subject, monkeypatch.context() as patch:
        # The fake has no modules with kernels, so it stands for such a release.
        real = dataclasses.replace(subject, target=dataclasses.replace(subject.target, backend="real"))
        result = run(real, case)
        assert result.status == "not run" and "no kernels for Hopper" in result.summary

        kernels = types.ModuleType("flash_mask.cute.flash_fwd_sm90")
        kernels.__spec__ = ModuleSpec(kernels.__name__, None)
        patch.setitem(sys.modules, kernels.__name__, kernels)
        assert run(real, case).status == "passed"


@pytest.mark.parametrize(
    ("version", "status"), [("3.2.2", "passed"), ("3.3.0.dev20251101", "passed"), ("3.3.0", "failed")]
)
def test_only_a_paddle_before_3_3_may_pad_lse(version, status, monkeypatch):
    def padded(*arguments, **keywords):
        out, lse = paddle.nn.functional.flashmask_attention(*arguments, **keywords)
        return [out, paddle.concat([lse, paddle.zeros([1, 1, 128 - 65])], axis=2)]

    with fake("paddle") as subject:
        monkeypatch.setattr(paddle, "__version__", version)
        assert run(dataclasses.replace(subject, value=padded), "edges/65").status == status


def test_paddle_3_3_0_is_not_blamed_for_refusing_a_mask_by_query_head():
    def refuses(*arguments, **keywords):
        raise AssertionError("startend_row_indices head_num must be equal to 1(broadcast) or head_num_k.")

    with fake("paddle") as subject:
        assert run(subject, "heads/mask-by-query-head").status == "passed"
        older = dataclasses.replace(subject, value=refuses)
        assert run(older, "heads/mask-by-query-head").status == "not run"
        assert run(older, "heads/grouped").status == "failed"


def test_a_deterministic_call_is_repeated_under_the_flag():
    calls = []

    def varies_in_the_third_call(q, *arguments, **keywords):
        calls.append(paddle.get_flags(FLAGS)[FLAGS[1]])
        q = q.astype("float32")
        q.register_hook(lambda dq: dq * (1 + 2.0**-7 * (len(calls) == 3)))
        return subject.value(q.astype("bfloat16"), *arguments, **keywords)

    with fake() as subject:
        result = run(dataclasses.replace(subject, value=varies_in_the_third_call), "backward/deterministic")
    assert calls == [True] * 3 and result.status == "failed"
    assert "dq of a repeated deterministic call" in result.summary


@pytest.mark.parametrize(("provider", "host", "dim"), [("standalone", "sm90", 160), ("new", "sm100", 512)])
def test_determinism_is_not_asked_where_upstream_does_not_promise_it(provider, host, dim):
    with fake(provider, host) as subject:
        result = run(subject, f'generated/calls@{{"mask":"causal","dim":{dim},"deterministic":true}}')
    assert result.status == "not run" and "no deterministic mode above" in result.summary


def test_an_older_flash_mask_is_not_blamed_for_a_later_head_dimension():
    def older(*arguments, **keywords):
        paddle.set_flags({FLAGS[0]: 2})
        return paddle.nn.functional.flashmask_attention(*arguments, **keywords)

    with fake() as subject:
        result = run(dataclasses.replace(subject, value=older), "dims/192-128")
    assert result.status == "not run" and "predates" in result.summary


@pytest.mark.parametrize("case", ["masks/padded", "lengths/90x333-causal", "values/peaked-float16", "exact/documents"])
def test_a_plain_implementation_passes_on_cpu_paddle_which_has_no_flag(case):
    result = run_impl(plain, case)
    assert result.status == "passed" and set(result.data["margins"]) == {"out", "lse", "dq", "dk", "dv"}


def test_either_infinity_marks_an_empty_row():
    positive = changed(lambda out, lse: [out, paddle.where(lse.isinf(), -lse, lse)])
    assert run_impl(positive, "masks/padded").status == "passed"


@pytest.mark.parametrize(
    ("change", "words"),
    [
        (lambda out, lse: [out, paddle.full_like(lse, float("inf"))], "lse"),
        (lambda out, lse: [out, paddle.concat([lse, lse], axis=2)], "shape"),
        (lambda out, lse: [out.astype("float32"), lse], "float32"),
        (lambda out, lse: out, "expected [out, lse]"),
        (lambda out, lse: [out, None], "[Tensor, NoneType]"),
    ],
)
def test_a_wrong_result_fails_as_a_mismatch(change, words):
    result = run_impl(changed(change), "edges/65")
    assert (result.status, result.data["kind"]) == ("failed", "mismatch") and words in result.summary


def test_backward_is_listed_as_not_run_without_a_gradient():
    result = run_impl(changed(lambda out, lse: [out.detach(), lse]), "edges/65")
    assert result.status == "passed" and list(result.data["not_run"]) == ["backward"]


def test_the_output_is_still_checked_where_lse_is_not_implemented():
    def without_lse(*arguments, return_softmax_lse=False, **keywords):
        if return_softmax_lse:
            raise NotImplementedError("no lse")
        return plain(*arguments, **keywords)

    result = run_impl(without_lse, "edges/65")
    assert result.status == "passed" and list(result.data["not_run"]) == ["lse"] and "out" in result.data["margins"]


def test_an_error_without_lse_is_shown_alone():
    result = run_impl(lambda q, k, v, indices: 1 / 0, "masks/full")
    assert "ZeroDivisionError" in result.detail and "NotRun" not in result.detail


@pytest.mark.parametrize(("scratch", "words"), [("dout", "input dout after"), ("out", "input out after")])
def test_backward_must_leave_its_inputs_alone(scratch, words):
    class Careless(paddle.autograd.PyLayer):
        @staticmethod
        def forward(ctx, out):
            result = out.clone()
            ctx.out = result.detach()
            return result

        @staticmethod
        def backward(ctx, dout):
            passed_on = dout.clone()
            (dout if scratch == "dout" else ctx.out).copy_(paddle.zeros_like(dout))
            return passed_on

    result = run_impl(changed(lambda out, lse: [Careless.apply(out), lse]), "edges/65")
    assert (result.status, result.data["kind"]) == ("failed", "mismatch") and words in result.summary


@pytest.mark.parametrize(
    ("case", "reason"),
    [
        ("options/window-zero", "takes no window_size"),
        ("refusals/indices-rank", "not tested"),
        ("options/sink", "sink"),
    ],
)
def test_what_an_implementation_is_not_held_to(case, reason):
    result = run_impl(plain, case)
    assert result.status == "not run" and reason in result.summary


def test_a_failing_generated_case_is_shrunk_and_replays():
    def wrong_beyond_64_rows(out, lse):
        return [out, lse + float(lse.shape[2] > 64)]

    found = run_impl(changed(wrong_beyond_64_rows), "generated/calls")
    case = found.data["replay"].split("--case ")[1].strip("'")
    assert '"queries":65' in case
    assert run_impl(changed(wrong_beyond_64_rows), case).summary == found.summary


def test_padding_holds_finite_garbage():
    inputs = Inputs(Case(mask="padded"), np.random.default_rng(0))
    used = int(inputs.indices.max())
    for array in (inputs.q, inputs.k, inputs.v, inputs.dout):
        sizes = np.abs(array.astype(np.float32))
        assert sizes[:, :used].max() < 10 and 100 < sizes[:, used:].mean() < np.inf


@pytest.mark.parametrize("name", [name for name, family in FAMILIES.items() if family.draw])
def test_a_family_draws_the_form_that_it_declares_at_any_lengths(name):
    family, rng = FAMILIES[name], np.random.default_rng(0)
    for queries, keys in [(1, 1), (1, 2), (2, 1), (3, 3), (64, 200), (200, 64)] * 5:
        mask = family.draw(rng, queries, keys)
        assert (mask.causal, mask.indices.shape) == (family.causal, (1, 1, keys, family.columns))
        assert mask.indices.dtype == np.int32 and mask.indices.min() >= 0


@pytest.mark.parametrize(
    ("fields", "words"),
    [
        ('{"queries":200000}', "at most 131,072 tokens"),
        ('{"queries":100000,"keys":100000}', "query-key pairs"),
        ('{"queries":0}', "at least 1"),
        ('{"queries":true}', "whole number"),
        ('{"mask":"diagonal"}', "must be one of none"),
        ('{"dim":12}', "multiples of 8"),
        ('{"heads":3,"kv_heads":2}', "must divide"),
        ('{"softmax_scale":"1"}', "must lie between"),
        ('{"window_size":[1,2,3]}', "pair"),
        ('{"window_size":3,"mask":"band"}', "window_size needs"),
        ('{"block_mask":true}', "block_mask needs"),
        ('{"distant_sink":true}', "distant_sink needs"),
    ],
)
def test_a_typed_case_is_refused_with_its_rule(fields, words):
    with pytest.raises(UsageError, match=words):
        select([SUITE], "quick", [f"generated/calls@{fields}"])


@pytest.mark.parametrize("host", ["sm90", "sm100"])
def test_flashmask_is_checked_as_a_library_that_never_falls_back(host):
    with open_subject(Target(SUITE.operator, "fake", "new", host=host, release="flashmask")) as subject:
        for case in ("heads/four-columns", "fallback/flag-2", "options/sink"):
            result = run(subject, case)
            assert (result.status, result.data["notes"]["kernel"]) == ("passed", ["FA4"]), case
        assert run(subject, 'generated/calls@{"queries":9,"keys":9,"dim":512}').status == "passed"
        assert run(subject, 'generated/calls@{"queries":1,"keys":1,"dtype":"float16","sink":true}').status == "passed"
        for case in ("refusals/unsupported-head-dim", "refusals/float32"):
            assert run(subject, case).status == "passed"
        for case in ("dims/160", "refusals/fallback-with-unequal-lengths"):
            assert run(subject, case).status == "not run"

        @functools.wraps(subject.value)
        def falls_back(*arguments, **keywords):
            paddle.set_flags({FLAGS[0]: 2})
            return paddle.nn.functional.flashmask_attention(*arguments, **keywords)

        assert "which this library never does" in run(dataclasses.replace(subject, value=falls_back), "edges/2").summary
