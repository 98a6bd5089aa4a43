"""What the fake Buffer refuses and leaves undefined. The checks, in test_checks.py, judge what it computes."""

import inspect
import os
from types import SimpleNamespace
from unittest import mock

import ml_dtypes
import numpy as np
import pytest

import opmatrix
from opmatrix.checks.bridge import PaddleBridge
from opmatrix.child.ranks import run_ranks
from opmatrix.matrix.inject.injection import inject

BF16 = ml_dtypes.bfloat16
BIG = 2**30


@pytest.fixture(scope="module")
def libraries():
    with inject("new"), mock.patch.dict(os.environ):
        yield {provider: opmatrix.load("deep_ep", order=[provider]) for provider in ("new", "paddle")}


@pytest.fixture
def deep_ep(libraries):
    return libraries["new"]


@pytest.fixture
def alone(deep_ep):
    """Low-latency mode works on one rank, which spares these tests their processes."""
    return deep_ep.Buffer(group(1), 0, BIG, low_latency_mode=True)


def group(ranks, rank=0):
    return SimpleNamespace(rank=rank, world_size=ranks, id=0)


def tensor(values, dtype=None):
    return PaddleBridge().tensor(np.asarray(values, dtype))


def array(value):
    return PaddleBridge().array(value)


def numbered(tokens, hidden=2048):
    return tensor(np.arange(tokens)[:, None] + np.zeros(hidden), BF16)


def routed(buffer, indices, experts=4):
    topk_idx = tensor(indices, np.int64)
    per_rank, _, per_expert, in_rank, _ = buffer.get_dispatch_layout(topk_idx, experts)
    layout = {"num_tokens_per_rank": per_rank, "num_tokens_per_expert": per_expert, "is_token_in_rank": in_rank}
    return {**layout, "topk_idx": topk_idx, "topk_weights": tensor(np.ones(topk_idx.shape), np.float32)}


def test_the_signatures_differ_as_the_real_ones_do(libraries):
    fork, built_in = libraries["new"].Buffer, libraries["paddle"].Buffer
    third = [list(inspect.signature(each.low_latency_dispatch).parameters)[3] for each in (fork, built_in)]
    assert third == ["num_max_dispatch_tokens_per_rank", "expertwise_scale"]
    assert (hasattr(fork, "destroy"), hasattr(built_in, "destroy")) == (True, False)
    with pytest.raises(TypeError, match="expertwise_scale"):
        built_in(group(1), 0, BIG, True).low_latency_dispatch(numbered(1), tensor([[0]]), 4, 2, False)


def test_size_hints_are_only_numbers(deep_ep):
    hint = deep_ep.Buffer.get_low_latency_rdma_size_hint(128, 7168, 8, 256)
    # Four areas of 256 * 128 messages of 14,560 bytes, two of flags, and alignment.
    assert hint == 4 * 256 * 128 * 14_560 + 2 * 1024 + 128
    assert deep_ep.Buffer(group(8), 0, hint * 2**20, low_latency_mode=True).num_rdma_bytes > 2**50
    config = deep_ep.Buffer.get_dispatch_config(8)
    assert config.get_nvl_buffer_size_hint(14_336, 8) == 335_709_824
    assert config.get_rdma_buffer_size_hint(14_336, 8) == 0
    assert config.get_rdma_buffer_size_hint(14_336, 16) > 0


def test_a_layout_across_nodes_counts_nodes(deep_ep):
    layout = deep_ep.Buffer(group(16), BIG, BIG).get_dispatch_layout(tensor([[0, 7], [7, 8]]), 16)
    assert layout[1].tolist() == [2, 1]


@pytest.mark.parametrize(
    ("arguments", "message"),
    [((group(2), 100), "multiples of 128"), ((group(2), 0, 128), "needs low_latency_mode"), ((group(12),), "of 8")],
)
def test_bad_buffers_are_refused(deep_ep, arguments, message):
    with pytest.raises(RuntimeError, match=message):
        deep_ep.Buffer(*arguments)


@pytest.mark.parametrize(
    ("change", "error", "message"),
    [
        (lambda: {"x": numbered(2, 4)}, RuntimeError, "multiple of 16 bytes"),
        (lambda: {"x": numbered(2, 8)}, RuntimeError, "would trap"),
        (lambda: {"x": numbered(256, 2).transpose([1, 0])}, RuntimeError, "contiguous"),
        (lambda: {"x": numbered(3, 256)}, RuntimeError, "is_token_in_rank has shape"),
        (lambda: {"x": [numbered(2), numbered(2)]}, TypeError, "not list"),
        (lambda: {"x": (numbered(2), numbered(2))}, RuntimeError, "x is FP8"),
        (lambda: {"topk_weights": None}, RuntimeError, "come together"),
        (lambda: {"topk_idx": tensor([[0], [3]], np.int32)}, RuntimeError, "int64"),
        (lambda: {"topk_idx": tensor([[0], [4]])}, RuntimeError, "between -1 and 3"),
        (lambda: {"num_tokens_per_rank": tensor([2, 2], np.int32)}, RuntimeError, "disagrees"),
        (lambda: {"num_tokens_per_rank": None}, AssertionError, "get_dispatch_layout"),
        (lambda: {"handle": ()}, AssertionError, "no top-k"),
        (lambda: {"allocate_on_comm_stream": True}, RuntimeError, "previous_event"),
        (lambda: {"x": numbered(2, 7168)}, RuntimeError, "get_nvl_buffer_size_hint"),
        (dict, RuntimeError, "run_ranks"),
    ],
)
def test_bad_dispatches_are_refused(deep_ep, change, error, message):
    buffer = deep_ep.Buffer(group(2), 2**24)
    with pytest.raises(error, match=message):
        buffer.dispatch(**{"x": numbered(2, 256), **routed(buffer, [[0], [3]]), **change()})


@pytest.mark.parametrize(
    ("change", "error", "message"),
    [
        (lambda: {"x": numbered(2, 1024)}, RuntimeError, "hidden is one of"),
        (lambda: {"topk_idx": tensor(np.full((2, 12), -1))}, RuntimeError, "at most 11"),
        (lambda: {"topk_idx": tensor(np.zeros((2, 3), np.int64))}, RuntimeError, "overflow"),
        (lambda: {"num_max_dispatch_tokens_per_rank": 6}, RuntimeError, "multiple of 4"),
        (lambda: {"num_max_dispatch_tokens_per_rank": 512}, AssertionError, "NVSHMEM_QP_DEPTH"),
        (lambda: {"num_experts": 25}, RuntimeError, "num_qps_per_rank"),
        (lambda: {"num_experts": 2**16}, RuntimeError, "get_low_latency_rdma_size_hint"),
        (lambda: {"async_finish": True, "return_recv_hook": True}, RuntimeError, "exclude each other"),
        (lambda: {"use_ue8m0": True}, RuntimeError, "round_scale"),
    ],
)
def test_bad_low_latency_dispatches_are_refused(alone, change, error, message):
    good = {"x": numbered(2), "topk_idx": tensor([[0], [1]]), "num_max_dispatch_tokens_per_rank": 4, "num_experts": 2}
    with pytest.raises(error, match=message):
        alone.low_latency_dispatch(**{**good, **change()})


def test_the_built_in_has_limits_of_its_own_in_low_latency_mode(libraries):
    def dispatch(hidden=1536, top_k=16, queue_pairs=17):
        buffer = libraries["paddle"].Buffer(group(1), 0, BIG, low_latency_mode=True, num_qps_per_rank=queue_pairs)
        return buffer.low_latency_dispatch(numbered(1, hidden), tensor([range(top_k)]), None, 4, 17)[1].tolist()

    assert dispatch() == [1] * 16 + [0]
    for change, message in [
        ({"hidden": 2560}, "hidden is one of"),
        ({"top_k": 17}, "at most 16"),
        ({"queue_pairs": 16}, "would trap.*num_qps_per_rank must be at least 17"),
    ]:
        with pytest.raises(RuntimeError, match=message):
            dispatch(**change)


def test_per_token_fp8_sends_the_peak_and_codes_that_reach_440(libraries):
    x = np.zeros((1, 2048))
    x[0, :3] = [-55, 8, 29.25]
    buffer = libraries["paddle"].Buffer(group(1), 0, BIG, low_latency_mode=True)
    codes, scales = buffer.low_latency_dispatch(tensor(x, BF16), tensor([[0]]), None, 4, 2, num_per_channel=-1)[0]
    # -440, 64 and 234, each rounded to E4M3.
    assert (array(codes)[0, 0, :3].tolist(), array(scales)[0, 0].tolist()) == ([-448, 64, 240], [55])


def test_the_built_in_keeps_config_in_its_buffer_module(libraries):
    built_in = libraries["paddle"]
    assert not hasattr(built_in, "Config") and "Config" not in built_in.__all__
    assert isinstance(built_in.Buffer.get_dispatch_config(2), built_in.buffer.Config)


def test_masking_failed_ranks_is_refused_at_once(deep_ep):
    with pytest.raises(NotImplementedError, match="enable_shrink=False"):
        deep_ep.Buffer(group(2), 0, BIG, low_latency_mode=True, enable_shrink=True)


@pytest.mark.parametrize(
    ("provider", "rdma_bytes", "queue_pairs", "message"),
    [
        ("new", BIG, 12, "num_qps_per_rank=20"),
        ("paddle", BIG, 4, "num_qps_per_rank=20"),
        ("new", 2 * BIG, 24, "2 GiB"),
        ("new", BIG, 10, "run_ranks"),
        ("paddle", BIG, 12, "run_ranks"),
    ],
)
def test_normal_mode_across_nodes_has_limits_of_its_own(libraries, provider, rdma_bytes, queue_pairs, message):
    buffer = libraries[provider].Buffer(group(16), BIG, rdma_bytes, True, queue_pairs)
    with pytest.raises(RuntimeError, match=message):
        buffer.dispatch(numbered(1), **routed(buffer, [[0]], experts=16))


def test_large_loads_reach_only_the_ranks_that_they_are_for(deep_ep):
    def rank(group):
        # Rank 0 has a large load, most of it for rank 1; the others have small ones.
        indices = [[1]] * 4096 + [[2], [3]] if group.rank == 0 else [[3]]
        buffer = deep_ep.Buffer(group, BIG)
        with mock.patch("paddle.distributed.stream.all_gather", wraps=paddle.distributed.stream.all_gather) as shared:
            rows = buffer.dispatch(numbered(len(indices)), **routed(buffer, indices))[0]
        return array(rows)[:, -1].tolist(), max(call.args[0].size for call in shared.call_args_list)

    import paddle.distributed

    received, seen_by_all = zip(*run_ranks(rank, ranks=4), strict=True)
    assert received == ([], np.arange(4096).astype(BF16).tolist(), [4096], [4096, 0, 0, 0])
    assert max(seen_by_all) < 2**20


def test_rows_are_shuffled_and_unused_ones_poisoned(alone):
    orders = []
    for _ in range(2):
        rows, counts, *_ = alone.low_latency_dispatch(numbered(12), tensor([[1]] * 12), 16, 2, use_fp8=False)
        rows = array(rows).astype(np.float32)
        assert counts.tolist() == [0, 12]
        assert np.isnan(rows[0]).all() and np.isnan(rows[1, 12:]).all()
        orders.append(rows[1, :12, 0].tolist())
    assert list(range(12)) == sorted(orders[0]) != orders[0] != orders[1]


def test_nothing_arrives_before_the_hook(alone):
    indices, weights = tensor([[0], [1]]), tensor([[2], [3]], np.float32)
    rows, counts, handle, _, hook = alone.low_latency_dispatch(
        numbered(2), indices, 4, 2, use_fp8=False, return_recv_hook=True
    )
    assert counts.tolist() == [-1, -1] and np.isnan(array(rows)).all()
    with pytest.raises(RuntimeError, match="hook must be called"):
        alone.low_latency_combine(rows, indices, weights, handle)
    hook()
    combined, event, hook = alone.low_latency_combine(rows, indices, weights, handle, return_recv_hook=True)
    assert np.isnan(array(combined)).all()
    hook()
    assert array(combined)[:, 0].tolist() == [0, 3]
    with pytest.raises(AssertionError, match="async_finish"):
        event.current_stream_wait()


def test_a_third_call_overtakes_the_first_hook(alone):
    hooks = [alone.low_latency_dispatch(numbered(1), tensor([[0]]), 4, 2, return_recv_hook=True)[-1] for _ in range(3)]
    with pytest.raises(RuntimeError, match="reused"):
        hooks[0]()


def test_destroy_needs_its_flag_and_works_once(deep_ep):
    with pytest.raises(AssertionError, match="explicitly_destroy"):
        deep_ep.Buffer(group(2)).destroy()
    buffer = deep_ep.Buffer(group(2), explicitly_destroy=True)
    buffer.destroy()
    for call in (buffer.destroy, lambda: routed(buffer, [[0]])):
        with pytest.raises(AttributeError, match="destroyed"):
            call()


def test_mistakes_that_take_two_ranks(libraries):
    def rank(group):
        deep_ep = libraries["new"]
        buffer = deep_ep.Buffer(group, BIG, BIG, low_latency_mode=True)
        rows, *_, handle, _ = buffer.dispatch(numbered(2), **routed(buffer, [[0], [3]]))
        with pytest.raises(RuntimeError, match="clean_low_latency_buffer first"):
            buffer.low_latency_dispatch(numbered(1), tensor([[0]]), 4, 4)
        with pytest.raises(RuntimeError, match="number of SMs"):
            buffer.combine(rows, handle, config=deep_ep.Config(24, 6, 256))
        with pytest.raises(RuntimeError, match="x is bfloat16"):
            buffer.combine(rows.astype("float32"), handle)
        with pytest.raises(RuntimeError, match=r"is in (combine|cached dispatch) of .*, but rank \d is in"):
            buffer.combine(rows, handle) if group.rank else buffer.dispatch(numbered(2), handle)
        built_in = libraries["paddle"].Buffer(group, BIG)
        built_in.barrier_all()
        return built_in.combine(rows.astype("float32"), handle)[0].numpy()[:, 0].tolist()

    assert run_ranks(rank) == [[0, 1], [0, 1]]


WAITS = pytest.mark.parametrize("wait", ["calc_stream_wait", "comm_stream_wait"])


@WAITS
def test_a_groups_stream_waits_for_an_event_taken_from_a_stream(libraries, wait):
    fork, built_in = libraries["new"], libraries["paddle"]
    for event in (
        fork.get_event_from_comm_stream(0),
        built_in.get_event_from_calc_stream(0),
        built_in.get_event_from_custom_stream(object()),
    ):
        assert getattr(event, wait)(0) is None
        with pytest.raises(TypeError, match="integer"):
            getattr(event, wait)(group(2))


@WAITS
def test_of_a_buffers_events_it_waits_only_for_the_built_ins(libraries, wait):
    def events(provider, async_finish=True):
        buffer = libraries[provider].Buffer(group(2), BIG)
        return buffer.get_dispatch_layout(tensor([[0]], np.int64), 2, async_finish=async_finish)[-1], buffer.capture()

    assert [getattr(event, wait)(0) for event in events("paddle")] == [None, None]
    for event in (*events("new"), events("paddle", async_finish=False)[0]):
        with pytest.raises(AttributeError, match=wait):
            getattr(event, wait)(0)
