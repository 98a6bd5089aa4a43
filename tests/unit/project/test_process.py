import os
import signal
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import pytest

from opmatrix.child import process, stacks
from opmatrix.report.model import Result


def is_running(pid):
    try:
        return Path(f"/proc/{pid}/stat").read_text().split()[2] != "Z"
    except OSError:
        return False


def test_messages_arrive_in_order_even_when_the_child_then_crashes():
    def work():
        yield {"step": 1}
        print("last words")
        yield {"step": 2}
        os.kill(os.getpid(), signal.SIGSEGV)

    seen = []
    finished = process.fork(work, timeout=60).wait(seen.append)
    assert seen == finished.messages == [{"step": 1}, {"step": 2}]
    assert finished.ending == "was killed by SIGSEGV"
    assert "last words" in finished.output


def test_a_hang_gives_its_stack_and_takes_its_descendants_along():
    def wait_for_a_lock():
        yield subprocess.Popen(["sleep", "600"]).pid
        time.sleep(600)

    child = process.fork(wait_for_a_lock, timeout=60)
    finished = child.wait(lambda pid: setattr(child, "deadline", 0))
    assert finished.timed_out
    assert "wait_for_a_lock" in finished.output
    deadline = time.monotonic() + 30
    while is_running(finished.messages[0]) and time.monotonic() < deadline:
        time.sleep(0.01)
    assert not is_running(finished.messages[0])


def test_an_exception_is_a_traceback_and_a_status():
    finished = process.fork(lambda: 1 / 0, timeout=60).wait()
    assert finished.ending == "exited with status 1"
    assert "ZeroDivisionError" in finished.output


def test_a_fresh_interpreter_gets_its_arguments_and_its_temporary_files_are_removed():
    finished = process.spawn(tempfile.mkdtemp, "-suffix", timeout=60).wait()
    assert finished.ok
    assert finished.messages[0].endswith("-suffix")
    assert not Path(finished.messages[0]).exists()


def test_only_the_tail_of_a_flood_is_kept():
    finished = process.start([sys.executable, "-c", "print('x' * 5_000_000 + 'end')"], timeout=60).wait()
    assert len(finished.output) == process.OUTPUT_LIMIT
    assert finished.output.endswith("end\n")


def test_leaving_run_all_early_ends_the_other_children():
    children = []

    def starter(seconds):
        def start():
            children.append(process.start(["sleep", seconds], timeout=600))
            return children[-1]

        return start

    endings = process.run_all([starter("600"), starter("0")], jobs=2)
    assert next(endings)[0] == 1
    endings.close()
    with pytest.raises(ProcessLookupError):
        os.kill(children[0].pid, 0)


@pytest.mark.parametrize("start", [process.fork, process.spawn])
def test_a_child_answers_requests_until_it_is_dismissed(start):
    # `requests` is itself a generator, so this child sends back what it gets.
    child = start(process.requests, timeout=60)
    for request in (Result("large", "passed", "fake", "x" * 3_000_000), 0):
        child.send(request)
        assert child.receive() == request
    process.dismiss([child], 60)
    assert child.receive().ok


def test_a_child_that_never_reads_does_not_block_its_parent():
    with process.fork(time.sleep, 600, timeout=0) as child:
        child.send(bytes(10_000_000))
        assert child.receive().timed_out


def test_a_message_that_a_crash_cut_short_is_not_read():
    def work():
        yield "whole"
        os.write(process._to_parent.descriptor, process._LENGTH.pack(10) + b"cut short")
        os._exit(3)

    finished = process.fork(work, timeout=60).wait()
    assert (finished.messages, finished.returncode) == (["whole"], 3)


def test_an_answer_that_arrives_as_the_deadline_passes_is_kept_and_the_next_request_is_harmless():
    child = process.fork(lambda: time.sleep(0.1) or "late", timeout=0.05)
    answer = child.receive()
    child.send("more")
    assert (child.receive() if answer == "late" else answer).timed_out


def test_only_our_own_frames_are_taken_out_of_a_childs_output():
    def work():
        print("terminate: std::vector<string> out of range")
        signal.raise_signal(signal.SIGUSR1)

    lines = stacks.telling_lines(process.fork(work, timeout=60).wait().output)
    assert lines[0].endswith("<string> out of range")
    assert lines[-1].endswith("in work")
