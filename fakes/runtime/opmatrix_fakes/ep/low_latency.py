"""Low-latency mode: a row for each pair of token and expert, in no promised order, and a weighted sum back."""

from collections.abc import Callable
from typing import Any

import ml_dtypes
import numpy as np

from ..tensors import Array, poisoned, to_numpy, to_tensor
from . import wire
from .config import Runtime, Tensor, low_latency_bytes, require, survive
from .events import finish
from .layout import check_tensor, read_indices

CHANNELS = 128
FP8_MAX = np.float32(448)
PER_TOKEN_PEAK = np.float32(440)
AMAX_FLOOR = np.float32(1e-4)

# What one rank sends for one expert: the tokens' numbers, their rows and, with FP8, their scales.
Block = list[Array]


def clean(runtime: Runtime, max_tokens: int, hidden: int, experts: int) -> None:
    require(runtime.low_latency, "the Buffer was made with low_latency_mode=True")
    _require_room(runtime, max_tokens, hidden, experts)
    wire.meet(runtime, "clean_low_latency_buffer")
    runtime.dirty = False


def dispatch(
    runtime: Runtime,
    x: Tensor,
    topk_idx: Tensor,
    max_tokens: int,
    experts: int,
    *,
    use_fp8: bool,
    per_token: bool = False,
    round_scale: bool = False,
    use_ue8m0: bool = False,
    running_counts: Tensor | None = None,
    async_finish: bool,
    hooked: bool,
) -> tuple[Any, ...]:
    check_tensor("x", x, (None, None), "bfloat16")
    tokens, hidden = x.shape
    indices = _begin(runtime, topk_idx, tokens, max_tokens, hidden, experts, async_finish and hooked)
    local_experts, capacity = experts // runtime.ranks, runtime.ranks * max_tokens
    require(capacity % 4 == 0, "num_ranks * num_max_dispatch_tokens_per_rank is a multiple of 4")
    require(round_scale or not (use_fp8 and use_ue8m0), "use_ue8m0 comes with round_scale")
    if running_counts is not None:
        check_tensor("cumulative_local_expert_recv_stats", running_counts, (local_experts,), "int32")
    survive(runtime.queue_pairs >= local_experts, f"num_qps_per_rank must be at least {local_experts}")

    payload = quantise(to_numpy(x), per_token, round_scale, use_ue8m0) if use_fp8 else [to_numpy(x)]
    blocks = split_by_expert(payload, indices, experts)
    survive(all(len(block[0]) <= max_tokens for block in blocks), "repeated experts overflow an expert's slots")
    call = f"low_latency_dispatch of at most {max_tokens} {payload[0].dtype} rows of {hidden} to {experts} experts"
    arrived = wire.exchange(runtime, call, _by_rank(blocks, runtime.ranks))
    # A new order at every call, as on a device, but the same in every run, so that a failure can be replayed.
    shuffler = np.random.default_rng([runtime.rank, runtime.low_latency_calls])
    arrays = pack(arrived, capacity, shuffler)
    if use_fp8:
        arrays[-1] = arrays[-1].transpose(0, 2, 1)
    tensors = [to_tensor(poisoned(array.shape, array.dtype) if hooked else array) for array in arrays]

    def receive() -> None:
        if hooked:
            for tensor, array in zip(tensors, arrays, strict=True):
                _write(tensor, array)
        if running_counts is not None:
            _write(running_counts, to_numpy(running_counts) + arrays[0])

    counts, ranges, source, rows = tensors[:4]
    # The scales are column-major in their last two axes.
    received = (rows, tensors[-1].transpose([0, 2, 1])) if use_fp8 else rows
    handle = (source, ranges, max_tokens, hidden, experts)
    event = finish(runtime.flavour, None, async_finish)
    return received, counts, handle, event, _now_or_later(runtime, receive, hooked)


def combine(
    runtime: Runtime,
    x: Tensor,
    topk_idx: Tensor,
    topk_weights: Tensor,
    handle: tuple[Any, ...],
    *,
    zero_copy: bool,
    out: Tensor | None,
    async_finish: bool,
    hooked: bool,
) -> tuple[Any, ...]:
    source, ranges, max_tokens, _, experts = handle
    check_tensor("x", x, (experts // runtime.ranks, runtime.ranks * max_tokens, None), "bfloat16")
    check_tensor("topk_weights", topk_weights, (None, None), "float32")
    tokens, hidden = topk_weights.shape[0], x.shape[2]
    indices = _begin(runtime, topk_idx, tokens, max_tokens, hidden, experts, async_finish and hooked)
    require(topk_idx.shape == topk_weights.shape, "topk_idx and topk_weights have the same shape")
    if out is not None:
        check_tensor("out", out, (tokens, hidden), "bfloat16")
    survive(np.all(to_numpy(ranges) >= 0), "the dispatch's hook must be called before the combine")
    survive(not zero_copy or runtime.combine_buffer is not None, "zero_copy needs get_next_low_latency_combine_buffer")

    blocks = unpack(to_numpy(runtime.combine_buffer if zero_copy else x), to_numpy(source), to_numpy(ranges))
    call = f"low_latency_combine of at most {max_tokens} rows of {hidden} from {experts} experts"
    by_expert = [block for parcel in wire.exchange(runtime, call, blocks) for block in parcel]
    total = weigh(by_expert, indices, to_numpy(topk_weights))
    combined = to_tensor(total) if out is None else out
    _write(combined, poisoned(total.shape, total.dtype))
    event = finish(runtime.flavour, None, async_finish)
    return combined, event, _now_or_later(runtime, lambda: _write(combined, total), hooked)


def next_combine_buffer(runtime: Runtime, handle: tuple[Any, ...]) -> Tensor:
    _, _, max_tokens, hidden, experts = handle
    if runtime.combine_buffer is None:
        shape = (experts // runtime.ranks, runtime.ranks * max_tokens, hidden)
        runtime.combine_buffer = to_tensor(poisoned(shape, ml_dtypes.bfloat16))
    return runtime.combine_buffer


def add_waits(runtime: Runtime, name: str, waits: Tensor | None) -> None:
    """A real kernel adds the clock cycles that it waited for each rank. The fake counts one."""
    if waits is not None:
        check_tensor(name, waits, (runtime.ranks,), "int64")
        _write(waits, to_numpy(waits) + 1)


def quantise(x: Array, per_token: bool, round_scale: bool, use_ue8m0: bool) -> list[Array]:
    """E4M3 codes, and a scale for each group of channels, in the kernel's float32 steps."""
    channels = x.shape[1] if per_token else CHANNELS
    groups = x.astype(np.float32).reshape(len(x), x.shape[1] // channels, channels)
    amax = np.fmax.reduce(np.abs(groups), axis=2, initial=AMAX_FLOOR)
    scales, factors = amax * (np.float32(1) / FP8_MAX), FP8_MAX / amax
    if per_token:
        # What travels is the token's peak itself, and no factor that restores the values.
        scales, factors = amax, PER_TOKEN_PEAK / amax
    if round_scale:
        scales = ((scales.view(np.uint32) + 0x7FFFFF) & 0x7F800000).view(np.float32)
        factors = np.float32(1) / scales
    codes = np.clip(groups * factors[..., None], -FP8_MAX, FP8_MAX).astype(ml_dtypes.float8_e4m3fn)
    if use_ue8m0:
        scales = (scales.view(np.uint32) >> 23).astype(np.uint8).view(np.int32)
    return [codes.reshape(x.shape), scales]


def split_by_expert(payload: list[Array], indices: Array, experts: int) -> list[Block]:
    chosen = [np.nonzero(indices == expert)[0] for expert in range(experts)]
    return [[tokens.astype(np.int32), *(part[tokens] for part in payload)] for tokens in chosen]


def pack(arrived: list[list[Block]], capacity: int, shuffler: np.random.Generator) -> list[Array]:
    """Counts, ranges, then a block's arrays as [expert, row, ...]. Ranks and their rows land in any order."""
    local_experts = len(arrived[0])
    counts = np.zeros(local_experts, np.int32)
    ranges = np.zeros((local_experts, len(arrived)), np.int64)
    packed = [poisoned((local_experts, capacity, *part.shape[1:]), part.dtype) for part in arrived[0][0]]
    for expert in range(local_experts):
        for rank in shuffler.permutation(len(arrived)):
            block = arrived[rank][expert]
            start, length = int(counts[expert]), len(block[0])
            order = shuffler.permutation(length)
            for target, part in zip(packed, block, strict=True):
                target[expert, start : start + length] = part[order]
            ranges[expert, rank] = start << 32 | length
            counts[expert] += length
    return [counts, ranges, *packed]


def unpack(x: Array, source: Array, ranges: Array) -> list[list[Block]]:
    """For each rank, and each local expert, the rows that came from that rank."""

    def block(expert: int, packed_range: int) -> Block:
        start, length = divmod(packed_range, 1 << 32)
        return [source[expert, start : start + length], x[expert, start : start + length]]

    return [[block(expert, int(packed)) for expert, packed in enumerate(column)] for column in ranges.T]


def weigh(by_expert: list[Block], indices: Array, weights: Array) -> Array:
    """Sum weight times row in float32, slot by slot, and round once. A row that was never sent is poison."""
    rows = {
        (expert, token): row
        for expert, (tokens, block) in enumerate(by_expert)
        for token, row in zip(tokens.tolist(), block, strict=True)
    }
    total = np.zeros((len(indices), by_expert[0][1].shape[1]), np.float32)
    for token, slot in np.argwhere(indices >= 0).tolist():
        row = rows.get((int(indices[token, slot]), token))
        total[token] += np.nan if row is None else weights[token, slot] * row.astype(np.float32)
    return total.astype(ml_dtypes.bfloat16)


def _begin(
    runtime: Runtime, topk_idx: Tensor, tokens: int, max_tokens: int, hidden: int, experts: int, waits_twice: bool
) -> Array:
    """The checks that dispatch and combine share."""
    require(runtime.low_latency, "the Buffer was made with low_latency_mode=True")
    sizes, most = runtime.flavour.low_latency_hidden, runtime.flavour.low_latency_top_k
    require(hidden in sizes, f"Unsupported hidden: hidden is one of {sizes}")
    require(tokens <= max_tokens, f"the {tokens} tokens fit num_max_dispatch_tokens_per_rank")
    require(experts > 0 and experts % runtime.ranks == 0, "num_experts is a positive multiple of num_ranks")
    require(not waits_twice, "async_finish and return_recv_hook exclude each other")
    _require_room(runtime, max_tokens, hidden, experts)
    indices = read_indices(topk_idx, experts, tokens)
    require(indices.shape[1] <= most, f"num_topk <= kNumMaxTopK: top-k is at most {most}")
    survive(not runtime.dirty, "after normal-mode traffic, call clean_low_latency_buffer first")
    return indices


def _require_room(runtime: Runtime, max_tokens: int, hidden: int, experts: int) -> None:
    needed = low_latency_bytes(max_tokens, hidden, experts)
    require(needed <= runtime.rdma_bytes, f"num_rdma_bytes is at least {needed}; see get_low_latency_rdma_size_hint")


def _now_or_later(runtime: Runtime, receive: Callable[[], None], hooked: bool) -> Callable[[], None] | None:
    """End a call: it has used one of the buffer's two halves."""
    runtime.combine_buffer = None
    runtime.low_latency_calls += 1
    this_call = runtime.low_latency_calls

    def hook() -> None:
        survive(runtime.low_latency_calls - this_call < 2, "later calls reused this hook's half of the buffer")
        receive()

    if hooked:
        return hook
    receive()
    return None


def _by_rank(blocks: list[Block], ranks: int) -> list[list[Block]]:
    local_experts = len(blocks) // ranks
    return [blocks[start : start + local_experts] for start in range(0, len(blocks), local_experts)]


def _write(tensor: Tensor, array: Array) -> None:
    if array.size:
        tensor.copy_(to_tensor(array), True)
