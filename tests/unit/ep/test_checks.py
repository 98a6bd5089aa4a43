"""The checks as a user meets them. The whole quick profile runs in the rehearsal, and planted bugs in tests/mutants."""

import os
import time
from dataclasses import replace
from types import SimpleNamespace

import numpy as np
import pytest

from mutants.bugs import Bug, planted
from opmatrix.checks.bridge import PaddleBridge
from opmatrix.checks.ep import SUITE, inputs
from opmatrix.checks.ep.cases import LowLatency, Normal
from opmatrix.checks.ep.catalogue import checks_for
from opmatrix.checks.session import Session
from opmatrix.checks.subject import Subject, implementation, open_subject
from opmatrix.checks.suites import select
from opmatrix.checks.target import Settings, Target
from opmatrix.cli import main


def run(subject, *cases, **settings):
    checks = select([SUITE], "quick", [f"2-ranks/{case}" for case in cases])["deep_ep"]
    with Session(SUITE, subject, Settings(**settings)) as session:
        return [session.run(check) for check in checks]


@pytest.fixture
def fork():
    with open_subject(Target("deep_ep", "fake", "new")) as subject:
        yield subject


def changed(subject, method, replacement):
    """Someone's own implementation, in which `replacement(honest, buffer, ...)` stands for one method."""
    honest = getattr(subject.value.Buffer, method)

    def changed_method(*arguments, **options):
        return replacement(honest, *arguments, **options)

    return implementation(
        "deep_ep", SimpleNamespace(Buffer=type("Buffer", (subject.value.Buffer,), {method: changed_method}))
    )


def test_a_rank_that_raises_alone_is_named_and_the_next_check_runs(fork):
    def fails_without_tokens(honest, buffer, x, **options):
        if not isinstance(x, tuple) and x.shape[0] == 0:
            raise ZeroDivisionError("no tokens")
        return honest(buffer, x, **options)

    broken, after = run(changed(fork, "dispatch", fails_without_tokens), "normal/empty-rank", "normal/random")
    assert broken.data["kind"] == "raised"
    assert broken.summary.startswith("rank 0: ") and "ZeroDivisionError: no tokens" in broken.summary
    assert after.status == "passed"


@pytest.mark.parametrize(
    ("trouble", "kind", "summary"),
    [(lambda: os._exit(7), "crash", "rank 1 exited with status 7"), (lambda: time.sleep(60), "hang", "rank 1 stalled")],
)
def test_a_rank_that_dies_or_stalls_is_a_result(fork, trouble, kind, summary):
    def troubled(honest, buffer, *arguments, **options):
        if buffer.rank == 1:
            print("last words")
            trouble()
        return honest(buffer, *arguments, **options)

    [result] = run(changed(fork, "combine", troubled), "normal/random", timeout=6)
    assert (result.data["kind"], result.summary[: len(summary)]) == (kind, summary)
    assert "last words" in result.detail


def test_a_stalled_rank_is_named_when_its_peer_gives_up_first(fork):
    def late(honest, buffer, *arguments, **options):
        time.sleep(600 * buffer.rank)
        raise RuntimeError("DeepEP error: CPU recv timeout")

    [result] = run(changed(fork, "dispatch", late), "normal/random")
    assert (result.data["kind"], result.summary[:14]) == ("hang", "rank 1 stalled")


@pytest.mark.soak
def test_one_buffer_serves_both_modes_across_nodes(fork):
    [check] = [check for check in checks_for(16) if check.id.endswith("/both-modes")]
    with Session(SUITE, fork) as session:
        result = session.run(check)
    assert result.status == "passed", result.detail


def test_what_an_implementation_lacks_is_not_run(fork):
    def plain_only(honest, buffer, x, handle=None, **options):
        if handle is not None or (not isinstance(x, tuple) and x.shape[0] == 0):
            raise NotImplementedError("not yet")
        return honest(buffer, x, **options)

    cases = ["normal/empty-rank", "normal/random", "layer/prefill", "reports/208-unequal-capacities"]
    empty, partly, layer, trap = run(changed(fork, "dispatch", plain_only), *cases)
    assert (empty.status, partly.status, layer.status, trap.status) == ("not run", "passed", "not run", "not run")
    assert "cached dispatch" in partly.data["not_run"]
    assert "https://github.com/deepseek-ai/DeepEP/issues/208" in trap.summary


def test_normal_mode_passes_on_a_build_without_nvshmem(fork, monkeypatch):
    def refuse(*arguments):
        raise RuntimeError("NVSHMEM is disable during compilation")

    monkeypatch.setattr(fork.value.Config, "get_rdma_buffer_size_hint", refuse)
    assert [result.status for result in run(fork, "normal/random", "buffer/destroy")] == ["passed", "passed"]


def test_wide_rows_are_one_expected_failure_of_the_fork_and_a_plain_one_of_an_implementation(fork):
    case = "reports/722-hidden-8192"
    known, after = run(fork, case, "normal/random")
    assert (known.outcome, after.outcome) == ("expected failure", "passed")
    assert run(implementation("deep_ep", fork.value), case)[0].outcome == "failed"
    assert [check.id for check in SUITE.checks if check.defect and case in check.id] == [SUITE.checks[-1].id]


@pytest.mark.parametrize(
    ("rows", "host", "outcome"),
    [("255:", "sm100", "expected failure"), ("255:", "sm90", "failed"), ("128:", "sm100", "failed")],
)
def test_only_a_few_wrong_rows_on_blackwell_are_the_known_race(rows, host, outcome):
    line = "    return total.astype("
    bug = Bug("", "opmatrix_fakes/ep/low_latency.py", line, f"    total[{rows}, :512] += 1\n{line}", host=host)
    with planted("deep_ep", bug) as subject:
        assert run(subject, "reports/700-full-buffer")[0].outcome == outcome


@pytest.mark.parametrize("profile", ["quick", pytest.param("full", marks=pytest.mark.soak)])
def test_default_cases_suit_the_narrowest_real_built_in(profile):
    """It compiles two hidden sizes, takes a top-k of 9, and wants exactly one queue pair for each local expert."""
    old = "(1536, 2048, 4096, 5120, 6144, 7168, 8192),\n    low_latency_top_k=16"
    narrow = Bug("", "opmatrix_fakes/ep/config.py", old, "(7168, 8192), low_latency_top_k=9", provider="paddle")
    cases = ["low-latency/top-8", "low-latency/fp8", "buffer/both-modes", "refusals", "reports/374-*", "reports/pad*"]
    with planted("deep_ep", narrow) as fake:
        honest = fake.value.Buffer.clean_low_latency_buffer

        def clean(buffer, max_tokens, hidden, experts):
            assert buffer.runtime.queue_pairs == experts // buffer.group_size
            honest(buffer, max_tokens, hidden, experts)

        fake.value.Buffer.clean_low_latency_buffer = clean
        real = replace(fake, target=replace(fake.target, backend="real"))
        results = run(real, *(cases if profile == "quick" else ["*low-latency*", "reports/427-*"]), examples=5)
    assert {result.status for result in results} - {"not run"} == {"passed"}
    assert sum(result.status == "passed" for result in results) >= len(cases)


def test_a_generated_failure_shrinks_to_one_token_and_replays(fork):
    def doubles(honest, *arguments, **options):
        combined, *rest = honest(*arguments, **options)
        return (combined.astype("float32") * 2).astype("bfloat16"), *rest

    subject = changed(fork, "combine", doubles)
    [found] = run(subject, "generated/normal")
    case = found.data["replay"].partition("2-ranks/")[2].rstrip("'")
    assert '"choices":[[],[[0]]]' in case or '"choices":[[[0]],[]]' in case
    assert run(subject, case)[0].summary == found.summary


@pytest.mark.parametrize("name", ["m_grouped_fp8_gemm_nt_contiguous", "m_grouped_fp8_gemm_nt_masked"])
def test_the_layer_notices_experts_with_each_others_matrices(fork, monkeypatch, name):
    deep_gemm = fork.sibling("deep_gemm").value
    honest = getattr(deep_gemm, name)
    tensor, array = fork.bridge.tensor, fork.bridge.array
    monkeypatch.setattr(deep_gemm, name, lambda a, b, *rest: honest(a, (tensor(array(b[0])[::-1]), b[1]), *rest))
    [result] = run(fork, "layer/prefill" if "contiguous" in name else "layer/decode")
    assert result.data["kind"] == "mismatch" and "the layer's output" in result.summary


def test_the_layer_avoids_the_defects_of_the_earliest_deep_gemm():
    with open_subject(Target("deep_ep", "fake", host="sm100", release="early")) as subject:
        assert [result.status for result in run(subject, "layer")] == ["passed", "passed"]


def test_the_quick_profile_fills_a_node_of_gpus_and_samples_it_on_a_cpu(capsys):
    def listed(ranks, *options):
        with pytest.raises(SystemExit):
            main(["check", "deep_ep", "--list", "--case", f"{ranks}-ranks", *options])
        return {name.split("/", 2)[2] for name in capsys.readouterr().out.split()}

    assert listed(4) - listed(8) == {"reports/208-unequal-capacities", "reports/722-hidden-8192"}
    assert len(listed(8, "--backend", "fake")) == 5


def test_one_gpu_is_not_enough():
    bridge = PaddleBridge("gpu")
    bridge.gpus = lambda: [("H100", (9, 0))]
    [result] = run(Subject(Target("deep_ep"), None, bridge, (9, 0)), "normal/random")
    assert (result.status, result.summary) == ("not run", "needs 2 GPUs, one for each rank; this process sees 1")


def test_ranks_that_cannot_be_forked_load_the_subject_themselves(fork, monkeypatch):
    monkeypatch.setattr(Subject, "can_fork", False)
    results = run(replace(fork, value=None), "normal/fp8", "low-latency/hook")
    assert [result.status for result in results] == ["passed", "passed"]


@pytest.mark.parametrize(
    ("pattern", "holds"),
    [
        ("holes", lambda indices: (indices == -1).all(axis=1).any() and (indices >= 0).any()),
        ("nowhere", lambda indices: (indices == -1).all()),
        ("one-expert", lambda indices: (np.sort(indices) == [-1, -1, -1, 7]).all()),
        ("crowded", lambda indices: (indices < 4).mean() > 0.9),
        ("stay-home", lambda indices: (indices >= 4).all()),
        ("repeated", lambda indices: all(len(set(row)) <= 2 for row in indices)),
    ],
)
def test_patterns_are_what_they_say(pattern, holds):
    assert holds(inputs.draw(Normal(tokens=(50,), pattern=pattern), 2, np.random.default_rng(0)).routing.topk_idx[1])


@pytest.mark.parametrize(
    ("kind", "fields", "message"),
    [
        (Normal, {"hidden": 100}, "multiple of 16 bytes"),
        (Normal, {"hidden": 8192}, "traps"),
        (Normal, {"tokens": (10**9,)}, "at most"),
        (Normal, {"tokens": (-1,)}, "0 or more"),
        (Normal, {"tokens": 3}, "must be like"),
        (Normal, {"choices": (((0,),),)}, "top_k = 4"),
        (Normal, {"pattern": "odd"}, "one of"),
        (Normal, {"comm_stream": True}, "needs asynchronous"),
        (LowLatency, {"tokens": (509,)}, "508"),
        (LowLatency, {"hook": True, "asynchronous": True}, "exclude"),
        (LowLatency, {"pattern": "repeated"}, "overflow"),
    ],
)
def test_a_typed_case_that_is_unsound_is_refused(kind, fields, message):
    with pytest.raises(ValueError, match=message):
        kind(**fields)
