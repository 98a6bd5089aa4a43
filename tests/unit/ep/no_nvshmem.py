"""A stand-in for a host where NVSHMEM cannot start: the built-in's fake, for --impl, with the trouble that
NO_NVSHMEM names as "METHOD HOW RANK FEWEST_RANKS". Each time, it adds a line to the file NO_NVSHMEM_LOG.
"""

import functools
import os
import sys
import time
from pathlib import Path

sys.path.append(str(Path(__file__).parents[3] / "fakes" / "runtime"))

from opmatrix_fakes.ep import builtin


def trouble(method):
    where, how, who, fewest = os.environ["NO_NVSHMEM"].split()
    rank, ranks = os.environ["PADDLE_TRAINER_ID"], int(os.environ["PADDLE_TRAINERS_NUM"])
    if where != method or who not in (rank, "all") or ranks < int(fewest):
        return
    if rank == who.replace("all", "0"):
        with Path(os.environ["NO_NVSHMEM_LOG"]).open("a") as log:
            print(ranks, file=log)
    print("init failed for transport: IBGDA", flush=True)
    if how == "raises":
        raise RuntimeError("NVSHMEM is disabled")
    {"exits": lambda: os._exit(255), "aborts": os.abort, "hangs": lambda: time.sleep(600)}[how]()


class Buffer(builtin.Buffer):
    def __init__(self, group, num_nvl_bytes=0, num_rdma_bytes=0, low_latency_mode=False, num_qps_per_rank=12):
        if low_latency_mode:
            trouble("buffer")
        super().__init__(group, num_nvl_bytes, num_rdma_bytes, low_latency_mode, num_qps_per_rank)

    @staticmethod
    def get_low_latency_rdma_size_hint(*sizes):
        trouble("hint")
        return builtin.Buffer.get_low_latency_rdma_size_hint(*sizes)

    @functools.wraps(builtin.Buffer.low_latency_dispatch)
    def low_latency_dispatch(self, *arguments, **options):
        trouble("use")
        return super().low_latency_dispatch(*arguments, **options)
