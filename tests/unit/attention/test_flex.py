"""The FlexAttention adapter, and the reference against PyTorch."""

import functools
from dataclasses import replace

import numpy as np
import pytest

from opmatrix.checks.attention import SUITE
from opmatrix.checks.session import Session
from opmatrix.checks.subject import open_subject
from opmatrix.checks.suites import select
from opmatrix.checks.target import Target
from opmatrix.reference import masks
from opmatrix.reference.attention import attention

pytestmark = pytest.mark.torch

FLEX = Target(SUITE.operator, "impl", impl="opmatrix.checks.attention.flex", device="cpu", framework="torch")
CASES = [
    "masks/none",
    "masks/padded",
    "masks/any-causal-2",
    "masks/any-2",
    "masks/any-4",
    "lengths/90x333-causal",
    "heads/grouped",
    "options/softmax-scale",
    "options/window-causal",
    "options/window-both-sides",
    "options/block-mask",
]


def run(case, function=None):
    (check,) = select([SUITE], "quick", [case])[SUITE.operator]
    with open_subject(FLEX) as subject, Session(SUITE, replace(subject, value=function or subject.value)) as session:
        return session.run(check)


@pytest.fixture
def graphs(monkeypatch):
    """The GPU's branch on a CPU: traced as there, and run without Inductor. Gives each graph with its inputs."""
    import torch

    from opmatrix.checks.attention import flex

    traced = []

    def backend(graph, inputs):
        traced.append((graph, inputs))
        return graph.forward

    with monkeypatch.context() as patch:
        patch.setattr(torch, "compile", functools.partial(torch.compile, backend=backend))
        compiled = flex._compiled.__wrapped__()
    monkeypatch.setattr(flex, "_compiled", lambda: compiled)
    monkeypatch.setattr(flex, "_is_fused", lambda query: True)
    monkeypatch.setattr(flex.flex, "_validate_device", lambda *tensors: None)
    torch._dynamo.reset()
    return traced


def test_the_fused_branch_compiles_once_for_each_shape_with_small_tiles(graphs):
    import torch

    for case in ("masks/none", "masks/causal", "masks/any-4", "dims/40", "edges/65"):
        result = run(case)
        assert result.status == "passed" and "dq" in result.data["margins"], result.detail or result.summary
    assert len(graphs) == 3
    for graph, inputs in graphs:
        assert not any(isinstance(value, torch.SymInt) for value in inputs)
        for option in ("'num_stages': 1", "'BLOCK_N': 64", "'BLOCK_N1': 64", "'FORCE_USE_FLEX_ATTENTION': True"):
            assert option in graph.code


@pytest.mark.parametrize(
    ("version", "case", "reason"),
    [("2.6.0+cu124", "edges/2", "needs PyTorch 2.7"), ("2.11.0a0+git", 'generated/calls@{"dim":8}', "16 or more")],
)
def test_what_the_fused_kernel_lacks_is_not_run(graphs, monkeypatch, version, case, reason):
    monkeypatch.setattr("torch.__version__", version)
    result = run(case)
    assert result.status == "not run" and reason in result.summary and not graphs


def test_a_deterministic_case_runs_in_pytorchs_deterministic_mode(graphs):
    import torch

    from opmatrix.checks.attention import flex

    modes = []

    def mode():
        return torch.are_deterministic_algorithms_enabled(), torch.is_deterministic_algorithms_warn_only_enabled()

    def watched(*arguments, **keywords):
        modes.append(mode())
        return flex.flashmask_attention(*arguments, **keywords)

    assert run("backward/deterministic", watched).status == "passed"
    assert modes == [(True, False)] * 3 and mode() == (False, False)


def test_an_operation_without_a_deterministic_mode_is_not_blamed():
    import torch

    def scatters(*arguments, **keywords):
        torch.zeros(2).put_(torch.tensor([0, 0]), torch.ones(2))

    result = run("backward/deterministic", scatters)
    assert result.status == "not run" and "no deterministic mode" in result.summary
    assert not torch.are_deterministic_algorithms_enabled()


@pytest.mark.parametrize("case", CASES)
def test_flex_attention_passes_forward_on_a_cpu(case):
    result = run(case)
    assert result.status == "passed", result.detail
    assert set(result.data["margins"]) == {"out", "lse"} and list(result.data["not_run"]) == ["backward"]


def test_pytorchs_float64_attention_and_its_gradients_agree():
    import torch

    mask, rng = masks.packed_requests([(1, 90), (140, 200)]), np.random.default_rng(0)
    shapes = [(1, 141, 4, 32), (1, 290, 2, 32), (1, 290, 2, 32), (1, 141, 4, 32)]
    arrays = [rng.standard_normal(shape).astype(np.float16) for shape in shapes]
    *leaves, dout = (torch.tensor(x.astype(np.float64), requires_grad=True) for x in arrays)
    out = torch.nn.functional.scaled_dot_product_attention(
        *(x.transpose(1, 2) for x in leaves), attn_mask=torch.tensor(mask.picture(141)), enable_gqa=True
    ).transpose(1, 2)

    expected = attention(*arrays[:3], mask.indices, dout=arrays[3])
    theirs = [out, *torch.autograd.grad(out, leaves, dout)]
    for tensor, ours in zip(theirs, [expected.out, *expected.gradients.values()], strict=True):
        np.testing.assert_allclose(tensor.detach().numpy(), ours.value, atol=1e-12)
