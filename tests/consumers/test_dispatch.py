"""PaddleFormers' fused_dispatch and fused_combine, unchanged, forward and backward on two ranks."""

import ml_dtypes
import numpy as np
import pytest

from opmatrix.checks.bridge import PaddleBridge
from opmatrix.reference.expert_parallel import Routing
from opmatrix.testing import run_ranks

TOKENS, HIDDEN, EXPERTS, TOP_K = (13, 9), 256, 8, 3


def with_autograd(group, x, indices, probs, gain, grad_combined, grad_probs):
    import paddle
    from paddleformers.transformers.fused_a2a import fused_combine, fused_dispatch

    x.stop_gradient = probs.stop_gradient = False
    received, received_probs, states = fused_dispatch(x, indices, probs, EXPERTS, group)
    combined = fused_combine(received * gain, group, states["handle"])
    paddle.autograd.backward([combined, received_probs], [grad_combined, grad_probs])
    return states, received, received_probs, combined, x.grad, probs.grad


def with_async_finish(group, x, indices, probs, gain, grad_combined, grad_probs):
    """As its pipeline schedule calls them: only the nodes take async_finish."""
    from paddleformers.transformers.fused_a2a import CombineNode, DispatchNode, deep_ep

    def overlapped(step, *arguments):
        previous = deep_ep.Buffer.capture()
        result = step(*arguments, previous_event=previous, async_finish=True, allocate_on_comm_stream=True)
        deep_ep.get_event_from_comm_stream(group.id).calc_stream_wait(group.id)
        return result

    dispatch, combine = DispatchNode(), CombineNode()
    received, received_probs, states = overlapped(dispatch.forward, x, indices, probs, EXPERTS, group)
    combined = overlapped(combine.forward, received * gain, group, states["handle"])
    grad_received = overlapped(combine.backward, grad_combined) * gain
    grad_x, _, grad_token_probs = overlapped(dispatch.backward, grad_received, grad_probs)
    return states, received, received_probs, combined, grad_x, grad_token_probs


def on_a_rank(group, layer, inputs):
    bridge = PaddleBridge()
    states, *tensors = layer(group, *(bridge.tensor(each[group.rank]) for each in inputs))
    return states["tokens_per_expert"], *map(bridge.array, (states["dispatched_indices"], *tensors))


def assert_within(found, expected):
    assert found.shape == expected.value.shape
    assert (np.abs(found.astype(np.float64) - expected.value) <= expected.bound).all()


@pytest.mark.opmatrix(cells="new+flash_mask", hosts="sm90")
@pytest.mark.parametrize("layer", [with_autograd, with_async_finish])
def test_dispatch_and_combine_agree_with_the_reference(layer):
    # Once, before the ranks are forked.
    import paddleformers.transformers.fused_a2a  # noqa: F401

    random = np.random.default_rng(0)

    def draw(rows, columns, dtype):
        return [random.standard_normal((count, columns)).astype(dtype) for count in rows]

    indices = [np.argsort(random.random((count, EXPERTS)))[:, :TOP_K].copy() for count in TOKENS]
    # One token goes nowhere, and one leaves a slot empty.
    indices[0][0], indices[1][2, 1] = -1, -1
    routing = Routing(indices, EXPERTS)
    x, grad_combined = draw(TOKENS, HIDDEN, ml_dtypes.bfloat16), draw(TOKENS, HIDDEN, ml_dtypes.bfloat16)
    probs = draw(TOKENS, TOP_K, np.float32)
    received = [routing.dispatch(rank, x) for rank in range(2)]
    # The experts multiply each element by a gain of its own, so that a row out of place shows.
    gain = draw(map(len, received), HIDDEN, ml_dtypes.bfloat16)
    grad_probs = draw(map(len, received), TOP_K, np.float32)

    results = run_ranks(on_a_rank, layer, (x, indices, probs, gain, grad_combined, grad_probs))

    outputs = [received[rank] * gain[rank] for rank in range(2)]
    grad_received = [routing.dispatch(rank, grad_combined) * gain[rank] for rank in range(2)]
    for rank, (counts, local_indices, rows, local_probs, combined, grad_x, grad_token_probs) in enumerate(results):
        assert counts == routing.received_counts(rank)
        np.testing.assert_array_equal(rows.view(np.uint16), received[rank].view(np.uint16))
        np.testing.assert_equal((local_indices, local_probs), routing.received_topk(rank, probs))
        assert_within(combined, routing.combine(rank, outputs))
        assert_within(grad_x, routing.combine(rank, grad_received))
        assert_within(grad_token_probs, routing.combine(rank, grad_probs))
