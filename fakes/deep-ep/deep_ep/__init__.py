"""A fake of Paddle's fork of DeepEP. Its ranks are real processes, and they talk through paddle.distributed."""

# The real library keeps this import, so it loads only in the scope of Paddle's torch proxy.
import torch  # noqa: F401

# isort: split
import deep_ep_cpp
from deep_ep_cpp import Config, topk_idx_t

from opmatrix_fakes import names
from opmatrix_fakes.ep.events import EventOverlap
from opmatrix_fakes.ep.events import capture_stream as get_event_from_comm_stream

from .buffer import Buffer

__all__ = ["Buffer", "Config", "EventOverlap", "get_event_from_comm_stream", "topk_idx_t"]
__opmatrix_fake__ = True

names.submodule(
    globals(),
    "utils",
    "check_nvlink_connections",
    EventHandle=deep_ep_cpp.EventHandle,
    EventOverlap=EventOverlap,
    get_event_from_comm_stream=get_event_from_comm_stream,
)
