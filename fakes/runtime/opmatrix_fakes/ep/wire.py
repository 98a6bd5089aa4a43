"""How fake ranks talk: through the group's own collectives, whatever its backend."""

import pickle
from collections.abc import Sequence
from typing import Any, TypeVar

import numpy as np
import paddle.distributed

from .config import Runtime, survive

Parcel = TypeVar("Parcel")

# Gloo has no all-to-all in Paddle. Small loads go to everyone in one step; large ones would fill the memory that way.
SMALL_LOAD_BYTES = 2**20
FIRST_STEP_BYTES = 2**16


def exchange(runtime: Runtime, call: str, parcels: Sequence[Parcel]) -> list[Parcel]:
    """Send parcel r to rank r, and return what each rank sent here. All ranks must describe the same `call`."""
    if runtime.ranks == 1:
        return list(parcels)
    if not paddle.distributed.is_initialized():
        raise RuntimeError(
            "Moving tokens needs a process for each rank. Run this code under opmatrix.testing.run_ranks, "
            "or call paddle.distributed.init_parallel_env() in each."
        )
    outgoing = [b"" if rank == runtime.rank else pickle.dumps(parcel) for rank, parcel in enumerate(parcels)]
    load_or_size = outgoing if sum(map(len, outgoing)) <= SMALL_LOAD_BYTES else max(map(len, outgoing))
    gathered = _gather(runtime, (call, load_or_size))
    for rank, (other_call, _) in enumerate(gathered):
        survive(other_call == call, f"rank {runtime.rank} is in {call}, but rank {rank} is in {other_call}")
    arrived = []
    for source, (_, load) in enumerate(gathered):
        data = load[runtime.rank] if isinstance(load, list) else _scatter(runtime, source, outgoing, load)
        arrived.append(parcels[source] if source == runtime.rank else pickle.loads(data))
    return arrived


def meet(runtime: Runtime, call: str) -> None:
    exchange(runtime, call, [None] * runtime.ranks)


def _gather(runtime: Runtime, message: Any) -> list[Any]:
    """As all_gather_object, which takes two steps and many operations even for a few bytes."""
    data = pickle.dumps(message)
    frames = _gather_bytes(runtime, len(data).to_bytes(8, "little") + data[:FIRST_STEP_BYTES], 8 + FIRST_STEP_BYTES)
    longest = max(int.from_bytes(frame[:8], "little") for frame in frames)
    if longest > FIRST_STEP_BYTES:
        return [pickle.loads(frame) for frame in _gather_bytes(runtime, data, longest)]
    return [pickle.loads(frame[8:]) for frame in frames]


def _gather_bytes(runtime: Runtime, data: bytes, size: int) -> list[memoryview]:
    """Each rank's bytes, padded to `size`, which pickle ignores."""
    gathered = paddle.empty([runtime.ranks * size], "uint8")
    mine = paddle.to_tensor(np.frombuffer(data.ljust(size), np.uint8))
    paddle.distributed.stream.all_gather(gathered, mine, runtime.group)
    return [frame.data for frame in gathered.numpy().reshape(runtime.ranks, size)]


def _scatter(runtime: Runtime, source: int, outgoing: list[bytes], size: int) -> bytes:
    """This rank's share of the load of `source`. All shares are padded to `size`, which pickle ignores."""
    shares = None
    if source == runtime.rank:
        shares = [paddle.to_tensor(np.frombuffer(data.ljust(size), np.uint8)) for data in outgoing]
    share = paddle.empty([size], "uint8")
    paddle.distributed.scatter(share, shares, runtime.group.ranks[source], runtime.group)
    return bytes(share.numpy())
