"""Stands for DeepEP's native module, which fails to load when a library such as NVSHMEM is missing."""

import paddle

from opmatrix_fakes import machine

machine.reach("deep_ep_cpp")

from opmatrix_fakes.ep.config import Config  # noqa: E402
from opmatrix_fakes.ep.events import EventHandle  # noqa: E402

__all__ = ["Config", "EventHandle", "topk_idx_t"]
__opmatrix_fake__ = True

topk_idx_t = paddle.int64
