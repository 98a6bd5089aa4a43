"""The fork's signatures. Those of Paddle's built-in are in opmatrix_fakes/ep/builtin.py."""

import os
from typing import Any

from opmatrix_fakes import names
from opmatrix_fakes.ep.buffer import BaseBuffer
from opmatrix_fakes.ep.config import FORK, Config, Tensor
from opmatrix_fakes.ep.events import EventOverlap, finish
from opmatrix_fakes.unmodelled import NotModelled

__opmatrix_fake__ = True


class Buffer(BaseBuffer):
    flavour = FORK

    def __init__(
        self,
        group: Any,
        num_nvl_bytes: int = 0,
        num_rdma_bytes: int = 0,
        low_latency_mode: bool = False,
        num_qps_per_rank: int = 24,
        allow_nvlink_for_low_latency_mode: bool = True,
        allow_mnnvl: bool = False,
        use_fabric: bool = False,
        explicitly_destroy: bool = False,
        enable_shrink: bool = False,
        comm: Any = None,
    ) -> None:
        if group is None and comm is None:
            raise ValueError("A Buffer needs a group: pass the one that paddle.distributed.init_parallel_env returns.")
        if enable_shrink:
            raise NotModelled("deep_ep's masking of failed ranks", "Pass enable_shrink=False.")
        super().__init__(group, num_nvl_bytes, num_rdma_bytes, low_latency_mode, num_qps_per_rank)
        self.explicitly_destroy = explicitly_destroy
        self.enable_shrink = enable_shrink
        if self._uses_nvshmem:
            os.environ["NVSHMEM_DISABLE_P2P"] = "0" if allow_nvlink_for_low_latency_mode else "1"
            self.nvshmem_qp_depth = int(os.environ.setdefault("NVSHMEM_QP_DEPTH", "1024"))

    def destroy(self) -> None:
        assert self.explicitly_destroy, "destroy() needs a Buffer made with explicitly_destroy=True"
        self._live_runtime()
        self.runtime = None

    @staticmethod
    def is_sm90_compiled() -> bool:
        return True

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
        num_worst_tokens: int = 0,
        config: Config | None = None,
        previous_event: EventOverlap | None = None,
        async_finish: bool = False,
        allocate_on_comm_stream: bool = False,
        skip_x_record_stream: bool = False,
    ) -> tuple[Any, ...]:
        event = finish(self.flavour, previous_event, async_finish, allocate_on_comm_stream)
        layout = (num_tokens_per_rank, is_token_in_rank, num_tokens_per_expert)
        received = self._dispatch(x, handle, layout, topk_idx, topk_weights, expert_alignment, config, num_worst_tokens)
        return (*received, event)

    def combine(
        self,
        x: Tensor,
        handle: tuple[Any, ...],
        topk_weights: Tensor | None = None,
        bias: Tensor | tuple[Tensor, Tensor] | None = None,
        config: Config | None = None,
        previous_event: EventOverlap | None = None,
        async_finish: bool = False,
        allocate_on_comm_stream: bool = False,
        skip_x_record_stream: bool = False,
    ) -> tuple[Any, ...]:
        event = finish(self.flavour, previous_event, async_finish, allocate_on_comm_stream)
        assert not isinstance(bias, tuple) or len(bias) == 2, "bias is one tensor or a pair"
        biases = [each for each in (bias if isinstance(bias, tuple) else [bias]) if each is not None]
        return (*self._combine(x, handle, topk_weights, biases, config), event)

    def low_latency_dispatch(
        self,
        x: Tensor,
        topk_idx: Tensor,
        num_max_dispatch_tokens_per_rank: int,
        num_experts: int,
        cumulative_local_expert_recv_stats: Tensor | None = None,
        dispatch_wait_recv_cost_stats: Tensor | None = None,
        use_fp8: bool = True,
        round_scale: bool = False,
        use_ue8m0: bool = False,
        async_finish: bool = False,
        return_recv_hook: bool = False,
    ) -> tuple[Any, ...]:
        from opmatrix_fakes.ep import low_latency

        self._check_queue_depth(num_max_dispatch_tokens_per_rank)
        low_latency.add_waits(self._live_runtime(), "dispatch_wait_recv_cost_stats", dispatch_wait_recv_cost_stats)
        return low_latency.dispatch(
            self._live_runtime(),
            x,
            topk_idx,
            num_max_dispatch_tokens_per_rank,
            num_experts,
            use_fp8=use_fp8,
            round_scale=round_scale,
            use_ue8m0=use_ue8m0,
            running_counts=cumulative_local_expert_recv_stats,
            async_finish=async_finish,
            hooked=return_recv_hook,
        )

    def low_latency_combine(
        self,
        x: Tensor,
        topk_idx: Tensor,
        topk_weights: Tensor,
        handle: tuple[Any, ...],
        use_logfmt: bool = False,
        zero_copy: bool = False,
        async_finish: bool = False,
        return_recv_hook: bool = False,
        out: Tensor | None = None,
        combine_wait_recv_cost_stats: Tensor | None = None,
    ) -> tuple[Any, ...]:
        from opmatrix_fakes.ep import low_latency

        if use_logfmt:
            raise NotModelled("deep_ep's LogFMT compression", "Pass use_logfmt=False.")
        self._check_queue_depth(handle[2])
        low_latency.add_waits(self._live_runtime(), "combine_wait_recv_cost_stats", combine_wait_recv_cost_stats)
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

    def get_next_low_latency_combine_buffer(self, handle: tuple[Any, ...]) -> Tensor:
        from opmatrix_fakes.ep import low_latency

        return low_latency.next_combine_buffer(self._live_runtime(), handle)

    def _check_queue_depth(self, max_tokens: int) -> None:
        # As in the real class, a buffer that never started NVSHMEM lacks the attribute.
        assert self.nvshmem_qp_depth >= 2 * (max_tokens + 1), (
            f"{max_tokens} tokens for each rank need NVSHMEM_QP_DEPTH >= {2 * (max_tokens + 1)}"
        )


names.declare_methods(
    Buffer,
    globals(),
    """
    get_comm_stream get_local_buffer_tensor internode_dispatch internode_combine
    low_latency_update_mask_buffer low_latency_query_mask_buffer low_latency_clean_mask_buffer
    """,
    owner="deep_ep",
)
