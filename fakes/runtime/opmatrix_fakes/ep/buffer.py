"""What the fork's Buffer and the built-in one share."""

import os
from typing import Any, ClassVar

from .config import (
    ALIGNMENT,
    INT_MAX,
    RANKS_PER_NODE,
    Chunks,
    Config,
    Flavour,
    Runtime,
    Tensor,
    low_latency_bytes,
    require,
    require_whole_nodes,
)
from .events import EventOverlap, finish, record


class BaseBuffer:
    """Unlike the real constructor, this one does not wait for the other ranks: they first meet when data moves."""

    flavour: ClassVar[Flavour]
    num_sms: ClassVar[int] = 20

    def __init__(
        self, group: Any, num_nvl_bytes: int, num_rdma_bytes: int, low_latency_mode: bool, num_qps_per_rank: int
    ) -> None:
        self.rank: int = group.rank
        self.group_size: int = group.world_size
        self.group = group
        self.num_nvl_bytes = num_nvl_bytes
        self.num_rdma_bytes = num_rdma_bytes
        self.low_latency_mode = low_latency_mode
        self._uses_nvshmem = low_latency_mode or self.group_size > RANKS_PER_NODE
        for size in (num_nvl_bytes, num_rdma_bytes):
            require(size >= 0 and size % ALIGNMENT == 0, "buffer sizes are multiples of 128 bytes")
        require(num_nvl_bytes <= INT_MAX or num_rdma_bytes == 0, "num_nvl_bytes < 2 GiB beside an RDMA buffer")
        require(num_rdma_bytes <= INT_MAX or low_latency_mode, "num_rdma_bytes < 2 GiB in normal mode")
        require(0 <= self.rank < self.group_size, "0 <= rank < num_ranks")
        require_whole_nodes(self.group_size)
        require(num_rdma_bytes == 0 or self._uses_nvshmem, "on one node, num_rdma_bytes needs low_latency_mode")
        if self._uses_nvshmem:
            assert num_qps_per_rank > 0, "num_qps_per_rank must be positive"
            os.environ["NVSHMEM_IB_ENABLE_IBGDA"] = "1"
            os.environ["NVSHMEM_IBGDA_NUM_RC_PER_PE"] = str(num_qps_per_rank)
        self.runtime: Runtime | None = Runtime(
            group, self.flavour, num_nvl_bytes, num_rdma_bytes, low_latency_mode, num_qps_per_rank
        )

    @classmethod
    def set_num_sms(cls, new_num_sms: int) -> None:
        assert new_num_sms % 2 == 0, "The number of SMs must be even"
        cls.num_sms = new_num_sms

    @classmethod
    def capture(cls) -> EventOverlap:
        return record(cls.flavour)

    @staticmethod
    def get_low_latency_rdma_size_hint(
        num_max_dispatch_tokens_per_rank: int, hidden: int, num_ranks: int, num_experts: int
    ) -> int:
        return (low_latency_bytes(num_max_dispatch_tokens_per_rank, hidden, num_experts) // ALIGNMENT + 1) * ALIGNMENT

    @classmethod
    def get_dispatch_config(cls, num_ranks: int) -> Config:
        return cls._config(cls.flavour.dispatch_chunks, num_ranks)

    @classmethod
    def get_combine_config(cls, num_ranks: int) -> Config:
        return cls._config(cls.flavour.combine_chunks, num_ranks)

    def get_dispatch_layout(
        self,
        topk_idx: Tensor,
        num_experts: int,
        previous_event: EventOverlap | None = None,
        async_finish: bool = False,
        allocate_on_comm_stream: bool = False,
    ) -> tuple[Any, ...]:
        from . import layout

        event = finish(self.flavour, previous_event, async_finish, allocate_on_comm_stream)
        return (*layout.count(topk_idx, num_experts, self._live_runtime().ranks), event)

    def clean_low_latency_buffer(self, num_max_dispatch_tokens_per_rank: int, hidden: int, num_experts: int) -> None:
        from . import low_latency

        low_latency.clean(self._live_runtime(), num_max_dispatch_tokens_per_rank, hidden, num_experts)

    @classmethod
    def _config(cls, chunks: dict[int, Chunks], ranks: int) -> Config:
        assert ranks in chunks, f"Unsupported number of EP ranks: {ranks}"
        return Config(cls.num_sms, *chunks[ranks])

    def _live_runtime(self) -> Runtime:
        if self.runtime is None:
            # The real class calls a method of None.
            raise AttributeError("This Buffer has been destroyed")
        return self.runtime

    def _dispatch(
        self,
        x: Tensor | tuple[Tensor, Tensor],
        handle: tuple[Any, ...] | None,
        layout: tuple[Tensor, Tensor, Tensor],
        topk_idx: Tensor | None,
        topk_weights: Tensor | None,
        alignment: int,
        config: Config | None,
        worst_tokens: int = 0,
    ) -> tuple[Any, ...]:
        from . import normal

        runtime = self._live_runtime()
        config = config or self.get_dispatch_config(self.group_size)
        if handle is not None:
            assert topk_idx is None and topk_weights is None, "A dispatch with a handle takes no top-k arguments"
            return normal.dispatch_again(runtime, x, handle, config), None, None, None, None
        assert all(part is not None for part in layout), "A dispatch needs a handle, or get_dispatch_layout's results"
        return normal.dispatch(runtime, x, layout, topk_idx, topk_weights, alignment, worst_tokens, config)

    def _combine(
        self, x: Tensor, handle: tuple[Any, ...], weights: Tensor | None, biases: list[Tensor], config: Config | None
    ) -> tuple[Tensor, Tensor | None]:
        from . import normal

        config = config or self.get_combine_config(self.group_size)
        return normal.combine(self._live_runtime(), x, handle, weights, biases, config)
