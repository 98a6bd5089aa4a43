"""Normal mode: a token goes once to each rank that has any of its experts, and comes back as a plain sum."""

import math
from typing import Any

import numpy as np

from ..tensors import Array, padded, to_numpy, to_tensor
from . import wire
from .config import (
    INT_MAX,
    RANKS_PER_NODE,
    Config,
    Runtime,
    Tensor,
    count_channels,
    queue_bytes,
    require,
    round_up,
    survive,
)
from .layout import check_tensor, read_indices

MAX_LOCAL_EXPERTS = 128
MAX_TOP_K = 32
COMBINE_WARPS = 23
# A TMA copy moves half a row and an 8-byte barrier through 8,192 bytes of shared memory.
TMA_ROW_LIMIT = 2 * (8192 - 8)

# Arrays with one row for each token, by name.
Columns = dict[str, Array]


def dispatch(
    runtime: Runtime,
    x: Tensor | tuple[Tensor, Tensor],
    layout: tuple[Tensor, Tensor, Tensor],
    topk_idx: Tensor | None,
    topk_weights: Tensor | None,
    alignment: int,
    worst_tokens: int,
    config: Config,
) -> tuple[Any, ...]:
    columns = _read_payload(runtime, x)
    tokens = len(columns["x"])
    in_rank, per_expert = _read_layout(runtime, layout, tokens)
    local_experts = per_expert.shape[1]
    require((topk_idx is None) == (topk_weights is None), "topk_idx and topk_weights come together")
    require(worst_tokens <= 0 or topk_idx is not None, "num_worst_tokens needs topk_idx and topk_weights")
    survive(alignment > 0, "expert_alignment must be positive")
    if topk_idx is not None:
        columns["indices"] = read_indices(topk_idx, per_expert.size, tokens)
        check_tensor("topk_weights", topk_weights, columns["indices"].shape, "float32")
        survive(columns["indices"].shape[1] <= MAX_TOP_K, f"top-k must be at most {MAX_TOP_K}")
        columns["weights"] = to_numpy(topk_weights)
    _require_room(runtime, config, columns)

    tallies = wire.exchange(
        runtime, f"dispatch to {per_expert.size} experts", [(in_rank.sum(0), n) for n in per_expert]
    )
    received = send_rows(runtime, "dispatch", {**columns, "source": np.arange(tokens, dtype=np.int32)}, in_rank)
    counts = align_counts(np.sum([counted for _, counted in tallies], axis=0), alignment)
    if topk_idx is not None:
        received["indices"], received["weights"] = localise(
            received["indices"], received["weights"], runtime.rank * local_experts, local_experts
        )
    if worst_tokens > 0:
        survive(len(received["x"]) <= worst_tokens, f"{len(received['x'])} tokens arrived, beyond num_worst_tokens")
        received = {name: padded(rows, worst_tokens) for name, rows in received.items()}
        counts = []
    handle = _make_handle(np.array([sent for sent, _ in tallies]), received["source"], in_rank, config)
    indices, weights = (to_tensor(received[name]) if name in received else None for name in ("indices", "weights"))
    return _as_payload(received), indices, weights, counts, handle


def dispatch_again(runtime: Runtime, x: Tensor | tuple[Tensor, Tensor], handle: tuple[Any, ...], config: Config) -> Any:
    columns = _read_payload(runtime, x)
    _, _, in_rank = _read_handle(runtime, handle, config)
    require(len(in_rank) == len(columns["x"]), "x has as many tokens as the dispatch that made the handle")
    _require_room(runtime, config, columns)
    received = send_rows(runtime, "cached dispatch", columns, in_rank)
    # After num_worst_tokens, the handle has that many rows.
    return _as_payload({name: padded(rows, max(len(rows), handle[3].shape[0])) for name, rows in received.items()})


def combine(
    runtime: Runtime, x: Tensor, handle: tuple[Any, ...], weights: Tensor | None, biases: list[Tensor], config: Config
) -> tuple[Tensor, Tensor | None]:
    ends, source, in_rank = _read_handle(runtime, handle, config)
    check_tensor("x", x, (None, None), *runtime.flavour.combine_types)
    require(x.shape[0] == len(source), f"x has one row for each of the {len(source)} that the dispatch returned")
    columns = {"x": to_numpy(x)}
    require(_row_bytes(columns["x"]) % 16 == 0, "a row of x is a multiple of 16 bytes")
    if weights is not None:
        check_tensor("topk_weights", weights, (len(source), None), "float32")
        survive(weights.shape[1] <= MAX_TOP_K, f"top-k must be at most {MAX_TOP_K}")
        columns["weights"] = to_numpy(weights)
    for bias in biases:
        check_tensor("bias", bias, (len(in_rank), x.shape[1]), "bfloat16")
    _require_room(runtime, config, columns)
    if runtime.flavour.copies_with_tma:
        _require_moving_queues(config, in_rank)

    spans = zip([0, *ends[:-1]], ends, strict=True)
    parcels = [{name: rows[start:end] for name, rows in columns.items()} for start, end in spans]
    returned = wire.exchange(runtime, _describe("combine", columns), parcels)
    runtime.dirty = True
    for rank, parcel in enumerate(returned):
        survive(len(parcel["x"]) == in_rank[:, rank].sum(), f"rank {rank} passed the handle of another dispatch")
    combined = add_up([parcel["x"] for parcel in returned], in_rank, [to_numpy(bias) for bias in biases])
    if weights is None:
        return to_tensor(combined), None
    return to_tensor(combined), to_tensor(add_up([parcel["weights"] for parcel in returned], in_rank, []))


def send_rows(runtime: Runtime, call: str, columns: Columns, in_rank: Array) -> Columns:
    """Rows arrive by source rank, and within one in the order of its tokens."""
    parcels = [{name: rows[wanted] for name, rows in columns.items()} for wanted in in_rank.T]
    arrived = wire.exchange(runtime, _describe(call, columns), parcels)
    runtime.dirty = True
    return {name: np.concatenate([parcel[name] for parcel in arrived]) for name in columns}


def localise(indices: Array, weights: Array, first_expert: int, local_experts: int) -> tuple[Array, Array]:
    here = (indices >= first_expert) & (indices < first_expert + local_experts)
    return np.where(here, indices - first_expert, -1), np.where(here, weights, np.float32(0))


def align_counts(counts: Array, alignment: int) -> list[int]:
    return [round_up(int(count), alignment) for count in counts]


def add_up(returned: list[Array], in_rank: Array, biases: list[Array]) -> Array:
    """Sum in float32, biases first and then by rank, and round once."""
    total = np.zeros((len(in_rank), returned[0].shape[1]), np.float32)
    for bias in biases:
        total += bias.astype(np.float32)
    for rank, rows in enumerate(returned):
        total[in_rank[:, rank]] += rows.astype(np.float32)
    return total.astype(returned[0].dtype)


def _read_payload(runtime: Runtime, x: Tensor | tuple[Tensor, Tensor]) -> Columns:
    data, scales = x if isinstance(x, tuple) else (x, None)
    check_tensor("x", data, (None, None))
    columns = {"x": to_numpy(data)}
    row_bytes = _row_bytes(columns["x"])
    require(row_bytes % 16 == 0, "a row of x is a multiple of 16 bytes")
    if runtime.flavour.copies_with_tma:
        survive(
            row_bytes % 32 == 0 and row_bytes <= TMA_ROW_LIMIT,
            f"a row of x must be a multiple of 32 bytes, and under 16,384; it has {row_bytes:,}",
        )
    if scales is not None:
        require(columns["x"].itemsize == 1, "x is FP8 when it comes with scales")
        lenient = runtime.flavour.any_scales
        types = ("float32", "int32") if lenient else ("float32",)
        is_flat = not lenient and getattr(scales, "ndim", 2) == 1
        check_tensor("the scales of x", scales, (data.shape[0], None)[: 2 - is_flat], *types, strided=lenient)
        columns["scales"] = to_numpy(scales)
    return columns


def _as_payload(columns: Columns) -> Any:
    data = to_tensor(columns["x"])
    return (data, to_tensor(columns["scales"])) if "scales" in columns else data


def _read_layout(runtime: Runtime, layout: tuple[Tensor, Tensor, Tensor], tokens: int) -> tuple[Array, Array]:
    per_rank, in_rank, per_expert = layout
    check_tensor("is_token_in_rank", in_rank, (tokens, runtime.ranks), "bool")
    check_tensor("num_tokens_per_rank", per_rank, (runtime.ranks,), "int32")
    check_tensor("num_tokens_per_expert", per_expert, (None,), "int32")
    experts = per_expert.shape[0]
    require(experts % runtime.ranks == 0, "num_experts is a multiple of num_ranks")
    require(experts // runtime.ranks <= MAX_LOCAL_EXPERTS, f"a rank has at most {MAX_LOCAL_EXPERTS} experts")
    agree = np.array_equal(to_numpy(in_rank).sum(axis=0), to_numpy(per_rank))
    survive(agree, "num_tokens_per_rank disagrees with is_token_in_rank")
    return to_numpy(in_rank), to_numpy(per_expert).reshape(runtime.ranks, -1)


def _make_handle(sent: Array, source: Array, in_rank: Array, config: Config) -> tuple[Any, ...]:
    """The real handle's six parts. Those that describe a GPU's queues have the real shapes, but hold poison."""
    queues = np.full((len(sent), count_channels(config)), -1, np.int32)
    heads = np.full(in_rank.shape, -1, np.int32)
    return tuple(map(to_tensor, (sent.cumsum(axis=0, dtype=np.int32), queues, queues, source, in_rank, heads)))


def _read_handle(runtime: Runtime, handle: tuple[Any, ...], config: Config) -> tuple[Array, Array, Array]:
    prefixes, queues, _, source, in_rank, _ = handle
    require(queues.shape[1] == count_channels(config), "the number of SMs is that of the dispatch that made the handle")
    return to_numpy(prefixes)[:, runtime.rank], to_numpy(source), to_numpy(in_rank)


def _require_room(runtime: Runtime, config: Config, columns: Columns) -> None:
    require(runtime.ranks in runtime.flavour.dispatch_chunks, f"Unsupported ranks: {runtime.ranks}")
    needed = queue_bytes(config, runtime.ranks, sum(_row_bytes(rows) for rows in columns.values()))
    require(needed <= runtime.nvl_bytes, f"num_nvl_bytes is at least {needed}; see Config.get_nvl_buffer_size_hint")
    if runtime.ranks > RANKS_PER_NODE:
        require(runtime.rdma_bytes < INT_MAX, "num_rdma_bytes < 2 GiB for normal-mode traffic across nodes")
        pairs, channels = runtime.queue_pairs, count_channels(config)
        survive(
            pairs >= channels if runtime.flavour.spare_queue_pairs else pairs == channels or pairs >= 2 * channels,
            f"normal-mode traffic across nodes needs more queue pairs. Pass num_qps_per_rank={2 * channels} or more",
        )


def _require_moving_queues(config: Config, in_rank: Array) -> None:
    """No slot is freed until each receiving warp has had its first token, so all of those must fit at once."""
    length = max(1, -(-len(in_rank) // count_channels(config)))
    firsts = (in_rank[start : start + min(length, COMBINE_WARPS)] for start in range(0, len(in_rank), length))
    needed = max((int(first.sum(axis=0).max()) for first in firsts), default=0)
    survive(needed <= config._nvl_slots, f"this combine needs num_max_nvl_chunked_recv_tokens >= {needed}")


def _row_bytes(rows: Array) -> int:
    return math.prod(rows.shape[1:]) * rows.itemsize


def _describe(call: str, columns: Columns) -> str:
    return f"{call} of " + ", ".join(f"{name} {rows.dtype}{list(rows.shape[1:])}" for name, rows in columns.items())
