"""The life of one rank that the launcher started: join the group, then answer calls until it is ended."""

from __future__ import annotations

import importlib
import importlib.util
import os
import re
import socket
import sys
import time
import traceback
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from opmatrix.child import process
from opmatrix.child.entry_points import attribute_of
from opmatrix.errors import UsageError, headline

LOOPBACK = "127.0.0.1"
# Gloo gives up on a late rank after 30 s, and DeepEP after 100 s. No setting changes either.
_TIRED_OF_WAITING = re.compile(r"/gloo/.*(TIMEOUT|Timed out)|DeepEP error: .*timeout")


@dataclass(frozen=True)
class Reply:
    """A rank's value, which it may have returned `early`; or what it `raised`, and `when`."""

    value: Any = None
    early: bool = False
    raised: str = ""
    when: float = 0.0


class LeftEarly(Exception):
    """Raised in a rank to return `value` from halfway through a call, where other ranks may be waiting for it.

    Unless they all end the call soon, the ranks are restarted, and the results of those that waited are None.
    Launched ranks cannot be restarted: there, a `failure` ends the run, and without one all must leave together.
    """

    def __init__(self, value: object, failure: str = "") -> None:
        super().__init__(failure)
        self.value = value
        self.failure = failure


def store_at(host: str, port: int) -> dict[str, str]:
    # Paddle's Python and its C++ read different ones, and a cluster may have set any of them.
    return {"PADDLE_MASTER": f"{host}:{port}", "MASTER_ADDR": host, "MASTER_PORT": str(port)}


def launched_store_host() -> str:
    """Where launched ranks find rank 0, in the order in which Paddle looks."""
    if os.environ.get("MASTER_ADDR") and os.environ.get("MASTER_PORT"):
        return os.environ["MASTER_ADDR"]
    return (os.environ.get("PADDLE_MASTER") or os.environ["PADDLE_TRAINER_ENDPOINTS"]).partition(":")[0]


def environment(rank: int, ranks: int, port: int, device: str) -> dict[str, str]:
    variables = {
        "PADDLE_TRAINER_ID": str(rank),
        "PADDLE_TRAINERS_NUM": str(ranks),
        # Paddle wants an endpoint for each rank, but dials only the store's.
        "PADDLE_CURRENT_ENDPOINT": f"{LOOPBACK}:{port}",
        "PADDLE_TRAINER_ENDPOINTS": ",".join([f"{LOOPBACK}:{port}"] * ranks),
        **store_at(LOOPBACK, port),
    }
    if device == "gpu":
        return {**variables, "PADDLE_DISTRI_BACKEND": "nccl", "FLAGS_selected_gpus": str(rank)}
    interface = "lo0" if sys.platform == "darwin" else "lo"
    return {**variables, "PADDLE_DISTRI_BACKEND": "gloo", "GLOO_SOCKET_IFNAME": interface}


def reference_to(function: Callable[..., object]) -> list[str]:
    """How a fresh interpreter finds the function: its module, that module's file, and its name."""
    name = getattr(function, "__qualname__", "<unnamed>")
    file = getattr(sys.modules.get(getattr(function, "__module__", "")), "__file__", None)
    if "<" in name or file is None:
        raise UsageError(
            f"Each GPU rank starts a new Python process: define {function!r} at the top level of a module."
        )
    return [function.__module__, file, name]


def serve_fresh(reference: list[str], path: list[str], variables: dict[str, str]) -> None:
    # Paddle reads its flags when it is imported.
    os.environ.update(variables)
    sys.path[:] = path
    serve(_find(*reference), variables)


def serve(function: Callable[..., object], variables: dict[str, str]) -> None:
    os.environ.update(variables)
    try:
        group = _join()
        process.tell_parent(Reply())
        for arguments in process.requests():
            try:
                process.tell_parent(Reply(function(group, *arguments)))
            except LeftEarly as early:
                if gave_up_waiting(early.failure):
                    raise
                process.tell_parent(Reply(early.value, early=True))
    # Not only Exception: pytest.fail, pytest.skip and sys.exit raise outside it.
    except BaseException as error:
        when = time.monotonic()
        traceback.print_exc()
        sys.stdout.flush()
        process.tell_parent(Reply(raised=headline(error), when=when))
        # Leaving would break the other ranks' collectives, and their errors would bury this one.
        while True:
            time.sleep(60)


def gave_up_waiting(error: str) -> bool:
    """Whether a rank's error only says that another rank is late."""
    return bool(_TIRED_OF_WAITING.search(error))


def default_group() -> Any:
    import paddle.distributed

    group = paddle.distributed.init_parallel_env()
    # Paddle makes a rank's GPU the current CUDA device only in an operation, and a Buffer takes the current one.
    paddle.zeros([1])
    return group


def _join() -> Any:
    # Before the wait, so that all ranks import at the same time.
    import paddle.distributed  # noqa: F401

    if os.environ["PADDLE_TRAINER_ID"] != "0":
        _wait_for_store(os.environ["MASTER_ADDR"], int(os.environ["MASTER_PORT"]))
    return default_group()


def _wait_for_store(host: str, port: int) -> None:
    """Paddle would wait too, but it sleeps for seconds between tries."""
    while True:
        with socket.socket() as caller:
            if caller.connect_ex((host, port)) == 0:
                return
        time.sleep(process.POLL_SECONDS)


def _find(module_name: str, file: str, name: str) -> Any:
    try:
        module = None if module_name == "__main__" else importlib.import_module(module_name)
    except ModuleNotFoundError:
        module = None
    if module is None:
        # A script, or a test module that pytest loaded by its path.
        spec = importlib.util.spec_from_file_location("__rank__" if module_name == "__main__" else module_name, file)
        assert spec is not None and spec.loader is not None
        module = sys.modules[module_name] = sys.modules[spec.name] = importlib.util.module_from_spec(spec)
        spec.loader.exec_module(module)
    return attribute_of(module, name)
