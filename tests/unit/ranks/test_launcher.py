"""Ranks are contained: whatever one of them does, the run ends, names it, and leaves nothing behind."""

import os
import signal
import socket
import time
from pathlib import Path

import numpy as np
import pytest

from opmatrix.child import process, rank_worker
from opmatrix.child.ranks import LeftEarly, RankError, Ranks, open_ranks, run_ranks
from opmatrix.errors import UsageError


def gather(group, value):
    import paddle.distributed

    values = []
    paddle.distributed.all_gather_object(values, value, group)
    return values


def whereabouts(group):
    return gather(group, os.getpid()), int(os.environ["MASTER_PORT"])


def assert_gone(pids, port):
    """An orphan may stay a zombie for a while, but it is then ended and holds no port."""
    deadline = time.monotonic() + 20
    # A process reads as a zombie while its other threads, which share its sockets, are still ending.
    while (any(is_running(pid) for pid in pids) or is_listening(port)) and time.monotonic() < deadline:
        time.sleep(0.02)
    assert not any(is_running(pid) for pid in pids)
    assert not is_listening(port)


def is_listening(port):
    with socket.socket() as caller:
        return caller.connect_ex(("127.0.0.1", port)) == 0


def is_running(pid):
    try:
        return Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2].split()[0] != "Z"
    except (FileNotFoundError, ProcessLookupError):
        return False


def test_closures_run_on_each_rank_and_arrays_come_back():
    offset = 10
    results = run_ranks(lambda group, step: np.array(gather(group, offset + step * group.rank)), 2, ranks=4)
    assert np.array_equal(results, [[10, 12, 14, 16]] * 4)


def test_ranks_start_once_and_two_runs_do_not_collide():
    with open_ranks(whereabouts) as one, open_ranks(whereabouts) as other:
        first, second = one.call()[0], other.call()[0]
        assert one.call() == [first, first]
    assert first[1] != second[1]
    assert_gone(*first)
    assert_gone(*second)


@pytest.mark.parametrize("culprit", [0, 1])
@pytest.mark.parametrize(
    ("trouble", "summary"),
    [
        (lambda: 1 / 0, "raised ZeroDivisionError"),
        (lambda: pytest.fail("no"), "raised Failed: no"),
        (lambda: os._exit(0), "exited with status 0"),
        (lambda: os.kill(os.getpid(), signal.SIGKILL), "was killed by SIGKILL"),
    ],
)
def test_the_rank_that_fails_is_named_and_not_its_peer(culprit, trouble, summary):
    def rank(group, fail):
        if fail and group.rank == culprit:
            print("last words \x1b[2J")
            trouble()
        return whereabouts(group)

    with open_ranks(rank) as ranks:
        before = ranks.call(False)[0]
        with pytest.raises(RankError, match=f"^rank {culprit} {summary}") as caught:
            ranks.call(True)
        assert_gone(*before)
    assert caught.value.rank == culprit
    assert "last words \\x1b[2J" in caught.value.output


def test_the_rank_that_stalls_is_named_with_its_stack():
    def dawdle(group):
        if group.rank == 1:
            print("last words")
            time.sleep(600)
        gather(group, None)

    with pytest.raises(RankError, match=r"^rank 1 stalled") as caught:
        run_ranks(dawdle, timeout=5)
    assert "last words" in caught.value.output and "in dawdle" in caught.value.output
    assert "pytest" not in caught.value.output


@pytest.mark.parametrize(
    "error",
    [
        "[/paddle/third_party/gloo/gloo/transport/tcp/unbound_buffer.cc:133] TIMEOUT self_rank = -1 pair_rank = none",
        "DeepEP error: CPU recv timeout",
    ],
)
@pytest.mark.parametrize(
    ("late", "summary"),
    [
        (lambda: time.sleep(600), "rank 1 stalled: still running when rank 0 gave up waiting"),
        (lambda: None, "rank 0 stalled: still in a collective when rank 0 gave up waiting, although rank 1 had"),
    ],
)
def test_a_rank_whose_library_gives_up_waiting_is_not_blamed_for_raising(error, late, summary):
    def rank(group):
        gather(group, None)
        if group.rank == 0:
            raise RuntimeError(error)
        late()

    with pytest.raises(RankError, match=f"^{summary}") as caught:
        run_ranks(rank)
    assert caught.value.stalled


def test_a_rank_that_skips_a_collective_is_pointed_out():
    with pytest.raises(RankError, match="although rank 1 had returned"):
        run_ranks(lambda group: group.rank or gather(group, None), timeout=5)


def test_leaving_early_restarts_ranks_that_were_left_waiting():
    def rank(group, leave):
        if leave and group.rank:
            raise LeftEarly("gone")
        return gather(group, group.rank)

    with open_ranks(rank) as ranks:
        assert ranks.call(True) == [None, "gone"]
        assert ranks.call(False) == [[0, 1], [0, 1]]


@pytest.mark.parametrize("ending", [signal.SIGINT, signal.SIGKILL])
def test_nothing_outlives_an_interrupted_parent(ending):
    def rank(group, stall):
        return time.sleep(600) if stall else whereabouts(group)

    def parent():
        signal.signal(signal.SIGINT, signal.default_int_handler)
        with open_ranks(rank) as ranks:
            yield ranks.call(False)[0]
            ranks.call(True)

    child = process.fork(parent, timeout=120)
    finished = child.wait(on_message=lambda _: os.kill(child.pid, ending))
    assert not finished.ok and not finished.timed_out
    assert_gone(*finished.messages[0])


def test_ranks_know_their_numbers_although_the_parent_asked_first():
    import paddle.distributed

    assert paddle.distributed.get_world_size() == 1
    results = run_ranks(lambda group: (paddle.distributed.get_rank(), paddle.distributed.get_world_size()))
    assert results == [(0, 2), (1, 2)]


def test_a_clusters_own_addresses_are_not_used(monkeypatch):
    monkeypatch.setenv("MASTER_PORT", "not a port")
    monkeypatch.setenv("PADDLE_MASTER", "not an address")
    assert run_ranks(lambda group: gather(group, group.rank)) == [[0, 1], [0, 1]]


def test_fresh_interpreters_find_a_function_in_a_test_module():
    with Ranks(whereabouts, 2, "cpu", 120, fresh=True) as ranks:
        pids, port = ranks.call()[0]
    assert len({*pids, os.getpid()}) == 3
    assert_gone(pids, port)


def test_launched_ranks_are_joined_and_none_is_started():
    def launched(group):
        # The outer call stands for paddle.distributed.launch: it has set the same variables.
        from opmatrix.checks.ep import checks_for_this_run

        pids = run_ranks(lambda group: os.getpid(), ranks=8)
        with pytest.raises(RankError, match=f"rank {group.rank} raised ZeroDivisionError"):
            run_ranks(lambda group: 1 / 0)
        with pytest.raises(RankError, match="out of sync"):
            run_ranks(lambda group: None)
        return os.getpid(), pids, {check.id.partition("/")[0] for check in checks_for_this_run()}

    (first, seen, sizes), (second, *_) = run_ranks(launched)
    assert (seen, sizes) == ([first, second], {"2-ranks"})


def test_a_launched_rank_that_stalls_prints_its_stack_and_exits():
    def launched(group):
        run_ranks(lambda group: time.sleep(600), timeout=600 if group.rank == 0 else 0.2)

    with pytest.raises(RankError, match=r"(?s)^rank 1 exited with status 1.*Timeout.*<lambda>"):
        run_ranks(launched)


def test_gpu_ranks_each_get_a_device_and_nccl():
    variables = rank_worker.environment(3, 4, 1234, "gpu")
    assert (variables["FLAGS_selected_gpus"], variables["PADDLE_DISTRI_BACKEND"]) == ("3", "nccl")


def test_a_rank_runs_an_operation_first_because_only_that_selects_its_gpu(monkeypatch):
    import paddle

    joined_at_each_operation = []
    monkeypatch.setattr(
        paddle, "zeros", lambda shape: joined_at_each_operation.append(paddle.distributed.is_initialized())
    )

    def started(group):
        return joined_at_each_operation.copy(), run_ranks(lambda launched: joined_at_each_operation)[0]

    assert run_ranks(started)[1] == ([True], [True, True])


@pytest.mark.parametrize(
    ("arguments", "options", "message"),
    [
        ((whereabouts,), {"ranks": 1}, "from 2 to 64"),
        ((whereabouts,), {"timeout": float("nan")}, "positive number"),
        ((whereabouts,), {"device": "cuda"}, "Valid names: cpu, gpu"),
        (("whereabouts",), {}, "Pass the function"),
        ((whereabouts, lambda: None), {}, "picklable"),
        ((lambda group: None,), {"device": "gpu"}, "top level of a module"),
    ],
)
def test_a_wrong_call_is_explained(arguments, options, message):
    with pytest.raises(UsageError, match=message):
        run_ranks(*arguments, **options)


class Unreadable(Exception):
    def __init__(self, first, second):
        super().__init__(first)


def test_a_value_that_cannot_be_read_back_fails_its_own_call_only():
    with open_ranks(lambda group, readable: readable or Unreadable(1, 2)) as ranks:
        with pytest.raises(TypeError, match="second"):
            ranks.call(False)
        assert ranks.call(True) == [True, True]
