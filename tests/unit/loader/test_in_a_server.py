"""Forks, import cycles and the exit. Each has a deadline, and events in place of sleeps."""

import subprocess
import sys
import textwrap
import threading

import pytest

import opmatrix
from opmatrix.child import process
from opmatrix.loader import turns
from opmatrix.loader.resolver import empty_cache

STEPS = """
import importlib, os, sys, threading, time

entered, go_on, parent = threading.Event(), threading.Event(), os.getpid()

def until_it_waits(thread):
    while sys._current_frames()[thread.ident].f_code.co_name != "acquire":
        time.sleep(0.01)
    time.sleep(0.05)
"""
SLOW = "import os, steps\nsteps.entered.set()\nos.getpid() == steps.parent and steps.go_on.wait()\nis_whole = True"


@pytest.fixture
def site(tmp_path, monkeypatch):
    def write(provider, **modules):
        (tmp_path / "paddlefleet_ops").mkdir()
        for name, text in {"paddlefleet_ops/__init__": provider, "steps": STEPS, **modules}.items():
            (tmp_path / f"{name}.py").write_text(textwrap.dedent(text))
        monkeypatch.syspath_prepend(tmp_path)
        monkeypatch.chdir(tmp_path)

    yield write
    for name in ("paddlefleet_ops", "steps", "hooks"):
        sys.modules.pop(name, None)


def in_a_fork(work):
    def isolated():
        with empty_cache():
            return work()

    finished = process.fork(isolated, timeout=20).wait()
    assert finished.ok, finished.output
    return finished.messages[0]


def start(function, *arguments):
    thread = threading.Thread(target=function, args=arguments, daemon=True)
    thread.start()
    return thread


def in_a_thread(work):
    """Coverage is not measured in every fork."""
    answers = []
    with empty_cache():
        start(lambda: answers.append(work())).join(20)
    assert answers, "it failed, or is still waiting"
    return answers[0]


def test_a_cached_answer_does_not_wait_for_another_threads_import(site):
    site(SLOW)

    def work():
        import steps

        cached = opmatrix.resolve("ops", "old")
        start(opmatrix.resolve, "ops", "new")
        steps.entered.wait()
        return opmatrix.resolve("ops", "old") is cached

    assert in_a_fork(work)


def test_a_fork_loads_the_provider_that_another_thread_was_importing(site):
    site(SLOW)

    def work():
        import steps

        start(opmatrix.resolve, "ops", "new")
        steps.entered.wait()
        return in_a_fork(lambda: opmatrix.load("ops", "new").is_whole)

    assert in_a_fork(work)


def test_the_imports_of_a_thread_that_is_gone_are_forgotten(site):
    """As after a fork, but here, where coverage is measured."""
    site(SLOW)
    import steps

    with empty_cache():
        thread = start(opmatrix.resolve, "ops", "new")
        steps.entered.wait()
        half = sys.modules["paddlefleet_ops"]
        turns._after_fork()
        forgotten = "paddlefleet_ops" not in sys.modules and not turns.is_importing(["paddlefleet_ops"])
        sys.modules["paddlefleet_ops"] = half
        steps.go_on.set()
        thread.join()
        turns._after_fork()
    assert forgotten


def test_the_thread_that_forks_keeps_its_own_import(site):
    site("from opmatrix.loader import turns\nturns._after_fork()\nis_kept = turns.is_importing([__name__])")
    assert in_a_thread(lambda: opmatrix.load("ops", "new").is_kept)


@pytest.mark.parametrize("waits_first", ["provider", "application"])
def test_an_import_cycle_between_threads_ends_as_it_does_with_plain_imports(site, waits_first):
    site(
        f"""
        import steps
        steps.entered.set()
        steps.go_on.wait()
        if {waits_first == "application"}:
            steps.until_it_waits(steps.application)
        import hooks
        is_whole = True
        """,
        hooks=f"""
        import opmatrix, steps, threading
        steps.application = threading.current_thread()
        steps.go_on.set()
        if {waits_first == "provider"}:
            steps.until_it_waits(steps.provider)
        found = opmatrix.resolve("ops", "new")
        """,
    )

    def work():
        import steps

        steps.provider = start(opmatrix.resolve, "ops", "new")
        steps.entered.wait()
        import hooks

        steps.provider.join()
        return hooks.found.provider, opmatrix.load("ops", "new").is_whole

    assert in_a_thread(work) == ("new", True)


def test_an_answer_from_a_half_imported_provider_is_not_kept(site):
    gate = "def is_deep_ep_available(): return False"
    site(f"import opmatrix\nearly = opmatrix.resolve('deep_ep', 'new')\n{gate}")

    def work():
        import paddlefleet_ops

        return [found.attempts[0].status for found in (paddlefleet_ops.early, opmatrix.resolve("deep_ep", "new"))]

    assert in_a_thread(work) == ["absent", "unsupported"]


def test_at_exit_cached_answers_work_and_others_do_not_wait_for_a_stopped_thread(site):
    site(SLOW)
    script = """
        import opmatrix, os, steps, threading
        opmatrix.resolve("ops", "old")
        threading.Thread(target=opmatrix.resolve, args=("ops", "new"), daemon=True).start()
        steps.entered.wait()

        class Engine:
            def __del__(self):
                for provider in ("old", "new"):
                    try:
                        opmatrix.load("ops", provider)
                    except opmatrix.Unavailable as error:
                        os.write(1, f"{error.attempts[0]}\\n".encode())

        engine = Engine()
    """
    run = subprocess.run([sys.executable, "-c", textwrap.dedent(script)], capture_output=True, text=True, timeout=60)
    cached, late = run.stdout.splitlines()
    assert cached.startswith("old: absent")
    assert late.startswith("new: broken: ImportError: Python is shutting down")


def test_at_exit_the_attention_version_is_the_last_one(monkeypatch):
    from opmatrix.testing import inject

    with inject("new", "sm90"):
        assert opmatrix.flash_attention_version() == 3
        with monkeypatch.context() as at_exit:
            at_exit.setattr(sys, "is_finalizing", lambda: True)
            at_exit.setitem(sys.modules, "paddle", None)
            assert opmatrix.flash_attention_version() == 3
            assert opmatrix.resolve("ops", "new").attempts[0].status == "broken"
