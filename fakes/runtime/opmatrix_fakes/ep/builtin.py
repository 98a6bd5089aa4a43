"""A fake of paddle.distributed.communication.deep_ep. It runs under that name, so its imports are absolute."""

import os
from typing import Any

from opmatrix_fakes import names
from opmatrix_fakes.ep import config as _config
from opmatrix_fakes.ep.buffer import BaseBuffer
from opmatrix_fakes.ep.config import BUILT_IN, Tensor, require
from opmatrix_fakes.ep.events import EventOverlap, capture_custom_stream, capture_stream, finish
from opmatrix_fakes.unmodelled import NotModelled

__all__ = [
    "Buffer",
    "EventOverlap",
    "get_event_from_calc_stream",
    "get_event_from_comm_stream",
    "get_event_from_custom_stream",
]
__opmatrix_fake__ = True

get_event_from_calc_stream = get_event_from_comm_stream = capture_stream
get_event_from_custom_stream = capture_custom_stream
__all__ += names.declare(globals(), "M2NBuffer")


class Buffer(BaseBuffer):
    flavour = BUILT_IN

    def __init__(
        self,
        group: Any,
        num_nvl_bytes: int = 0,
        num_rdma_bytes: int = 0,
        low_latency_mode: bool = False,
        num_qps_per_rank: int = 12,
    ) -> None:
        super().__init__(group, num_nvl_bytes, num_rdma_bytes, low_latency_mode, num_qps_per_rank)
        if self._uses_nvshmem:
            os.environ["NVSHMEM_DISABLE_P2P"] = os.environ.get("NVSHMEM_DISABLE_P2P") or "1"
            os.environ["NVSHMEM_QP_DEPTH"] = "1024"

    def barrier_all(self) -> None:
        from opmatrix_fakes.ep import wire

        wire.meet(self._live_runtime(), "barrier_all")

    def dispatch(
        self,
        x: Tensor | tuple[Tensor, Tensor],
        handle: tuple[Any, ...] | None = None,
        num_tokens_per_rank: Tensor | None = None,
        num_tokens_per_rdma_rank: Tensor | None = None,
        is_token_in_rank: Tensor | None = None,
        num_tokens_per_expert: Tensor | None = None,
        topk_idx: Tensor | None = None,
        topk_weights: Tensor | None = None,
        expert_alignment: int = 1,
        config: _config.Config | None = None,
        previous_event: EventOverlap | None = None,
        async_finish: bool = False,
        allocate_on_comm_stream: bool = False,
    ) -> tuple[Any, ...]:
        event = finish(self.flavour, previous_event, async_finish, allocate_on_comm_stream)
        layout = (num_tokens_per_rank, is_token_in_rank, num_tokens_per_expert)
        return (*self._dispatch(x, handle, layout, topk_idx, topk_weights, expert_alignment, config), event)

    def combine(
        self,
        x: Tensor,
        handle: tuple[Any, ...],
        topk_weights: Tensor | None = None,
        config: _config.Config | None = None,
        previous_event: EventOverlap | None = None,
        async_finish: bool = False,
        allocate_on_comm_stream: bool = False,
    ) -> tuple[Any, ...]:
        event = finish(self.flavour, previous_event, async_finish, allocate_on_comm_stream)
        return (*self._combine(x, handle, topk_weights, [], config), event)

    def low_latency_dispatch(
        self,
        x: Tensor,
        topk_idx: Tensor,
        expertwise_scale: Tensor | None,
        num_max_dispatch_tokens_per_rank: int,
        num_experts: int,
        use_fp8: bool = True,
        async_finish: bool = False,
        return_recv_hook: bool = False,
        num_per_channel: int = 128,
    ) -> tuple[Any, ...]:
        from opmatrix_fakes.ep import low_latency

        if isinstance(expertwise_scale, int):
            raise TypeError("The third argument of the built-in low_latency_dispatch is expertwise_scale. Pass None.")
        if expertwise_scale is not None:
            raise NotModelled("deep_ep's int8 quantisation", "Pass expertwise_scale=None.")
        require(num_per_channel in (128, -1), "num_per_channel is 128, or -1 for one scale in each token")
        return low_latency.dispatch(
            self._live_runtime(),
            x,
            topk_idx,
            num_max_dispatch_tokens_per_rank,
            num_experts,
            use_fp8=use_fp8,
            per_token=num_per_channel == -1,
            async_finish=async_finish,
            hooked=return_recv_hook,
        )

    def low_latency_combine(
        self,
        x: Tensor,
        topk_idx: Tensor,
        topk_weights: Tensor,
        handle: tuple[Any, ...],
        zero_copy: bool = False,
        async_finish: bool = False,
        return_recv_hook: bool = False,
        out: Tensor | None = None,
    ) -> tuple[Any, ...]:
        from opmatrix_fakes.ep import low_latency

        return low_latency.combine(
            self._live_runtime(),
            x,
            topk_idx,
            topk_weights,
            handle,
            zero_copy=zero_copy,
            out=out,
            async_finish=async_finish,
            hooked=return_recv_hook,
        )


names.declare_methods(
    Buffer,
    globals(),
    """
    internode_dispatch internode_combine
    get_low_latency_nvl_size_hint_two_stage get_low_latency_rdma_size_hint_two_stage
    low_latency_dispatch_two_stage low_latency_combine_two_stage clean_low_latency_two_stage_buffer
    """,
    owner=__name__,
)

# The real one is a package of two modules. It does not export Config, which `buffer` takes from paddle.base.core.
_exported = {name: globals()[name] for name in __all__}
names.submodule(globals(), "buffer", Config=_config.Config, **_exported)
names.submodule(globals(), "utils", **_exported)
