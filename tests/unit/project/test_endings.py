"""A cancelled job leaves nothing behind, and a full disk or a closed pipe gets one line."""

import errno
import os
import resource
import signal
import subprocess
import sys
import time
from pathlib import Path

import pytest

from opmatrix.child import janitor, process
from opmatrix.cli import main
from opmatrix.report import files

OPMATRIX = [sys.executable, "-m", "opmatrix"]
STARTS_A_TOOL = """
import os, pathlib, subprocess, time
tool = subprocess.Popen(["sleep", "600"])
pathlib.Path("draft").write_text(f"{os.getpid()} {tool.pid}")
os.rename("draft", "started")
time.sleep(600)
"""


def eventually(holds):
    deadline = time.monotonic() + 60
    while not holds() and time.monotonic() < deadline:
        time.sleep(0.02)
    return holds()


def is_running(pid):
    try:
        return Path(f"/proc/{pid}/stat").read_text().split()[2] != "Z"
    except OSError:
        return False


def cancelled(folder, command, number):
    (folder / "slow.py").write_text(STARTS_A_TOOL)
    (temporary := folder / "tmp").mkdir()
    env = {**os.environ, "TMPDIR": str(temporary)}
    with subprocess.Popen(command, cwd=folder, env=env, stderr=subprocess.PIPE, text=True) as parent:
        assert eventually((folder / "started").exists)
        parent.send_signal(number)
        said = parent.stderr.read()
    assert eventually(lambda: not any(map(is_running, (folder / "started").read_text().split())))
    assert eventually(lambda: not list(temporary.glob("opmatrix-*")))
    return parent.returncode, said


def test_sigterm_is_like_ctrl_c_although_paddle_is_imported(tmp_path):
    command = [*OPMATRIX, "probe", "slow.py", "--cell", "old", "--host", "sm100", "--fault", "none"]
    assert cancelled(tmp_path, command, signal.SIGTERM) == (143, "opmatrix: interrupted\n")


@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGKILL])
@pytest.mark.parametrize(
    "child",
    [
        "start([sys.executable, 'slow.py'], timeout=600)",
        "fork(lambda: spawn(exec, 'exec(open(\"slow.py\").read())', {}, timeout=600).wait(), timeout=600)",
    ],
    ids=["a command", "a child's child"],
)
def test_no_child_outlives_a_killed_parent(tmp_path, child, number):
    script = f"import sys\nfrom opmatrix.child.process import fork, spawn, start\n{child}.wait()"
    assert cancelled(tmp_path, [sys.executable, "-c", script], number) == (-number, "")


def test_the_janitor_leaves_alone_what_it_was_told_to_forget(tmp_path):
    kept, removed = tmp_path / "kept", tmp_path / "removed"
    kept.mkdir(), removed.mkdir()
    janitor._clean_up(b"\0".join([b"+" + bytes(kept), b"+" + bytes(removed), b"-" + bytes(kept)]))
    assert list(tmp_path.iterdir()) == [kept]


def test_a_flood_of_output_needs_no_room_on_the_disk():
    def flood():
        resource.setrlimit(resource.RLIMIT_FSIZE, (100_000, 100_000))
        print("x" * 5_000_000)
        return "done"

    assert process.fork(flood, timeout=60).wait().messages == ["done"]


def test_a_disk_that_fills_under_a_child_is_not_the_targets_fault(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "loader.py").write_text(f"raise OSError({errno.ENOSPC}, 'No space left on device')")
    assert main(["probe", "loader.py", "--cell", "new", "--host", "sm100", "--fault", "none"]) == 2
    (line,) = capsys.readouterr().err.splitlines()
    assert "No space left on device. Free some space, or set TMPDIR" in line


@pytest.mark.parametrize("output", [">&-", ">/dev/full", "| true"])
def test_a_report_that_cannot_be_printed_gets_one_line_and_its_record(tmp_path, output):
    script = f'{{ sleep 0.1; "$0" -m opmatrix cells --json cells.json; echo $? >status; }} {output}'
    run = subprocess.run(["sh", "-c", script, sys.executable], cwd=tmp_path, capture_output=True, text=True)
    (line,) = run.stderr.splitlines()
    assert line.startswith("opmatrix: error: Cannot print the report")
    assert (tmp_path / "status").read_text() == "1\n"
    assert files.read_json(tmp_path / "cells.json").results


def test_one_record_is_written_although_the_other_cannot_be(tmp_path, capsys):
    assert main(["cells", "--json", "/dev/full", "--markdown", str(tmp_path / "cells.md")]) == 2
    assert "Cannot write /dev/full: No space left on device. Free some space" in capsys.readouterr().err
    assert (tmp_path / "cells.md").read_text().startswith("# ")


def test_an_endless_record_is_refused(monkeypatch, capsys):
    monkeypatch.setattr(files, "MOST_MEBIBYTES", 2)
    assert main(["compare", "/dev/zero", "/dev/zero"]) == 2
    assert "is too large. A record has at most 2 MiB" in capsys.readouterr().err


def test_a_terminal_without_a_width_still_gets_the_report(monkeypatch, capsys):
    monkeypatch.setenv("COLUMNS", "0")
    assert main(["cells"]) == 0
    assert "sm100" in capsys.readouterr().out
