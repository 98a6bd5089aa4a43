"""Stream events. The fake has no streams: its work is over when a call returns, so waiting takes no time."""

from __future__ import annotations

import operator
from typing import Any

from .config import Flavour, require


class EventHandle:
    """The fork's own. It knows nothing of a group's streams."""

    def current_stream_wait(self) -> None:
        return None


class PaddleEventHandle(EventHandle):
    def calc_stream_wait(self, group_id: int, /) -> None:
        # The native call takes the id, and refuses the group itself.
        operator.index(group_id)

    comm_stream_wait = calc_stream_wait


class EventOverlap:
    def __init__(self, event: EventHandle | None = None, extra_tensors: tuple[Any, ...] | None = None) -> None:
        self.event: Any = event
        self.extra_tensors = extra_tensors

    def current_stream_wait(self) -> None:
        assert self.event is not None, "There is an event to wait for only after a call with async_finish=True"
        self.event.current_stream_wait()

    def calc_stream_wait(self, group_idx: int) -> None:
        self.event.calc_stream_wait(group_idx)

    def comm_stream_wait(self, group_idx: int) -> None:
        self.event.comm_stream_wait(group_idx)

    def __enter__(self) -> EventOverlap:
        return self

    def __exit__(self, *exception: object) -> None:
        if self.event is not None:
            self.event.current_stream_wait()


def capture_stream(group_id: int) -> EventOverlap:
    operator.index(group_id)
    return EventOverlap(PaddleEventHandle())


def capture_custom_stream(stream: Any) -> EventOverlap:
    return EventOverlap(PaddleEventHandle())


def record(flavour: Flavour) -> EventOverlap:
    return EventOverlap(PaddleEventHandle() if flavour.paddle_events else EventHandle())


def finish(
    flavour: Flavour, previous: EventOverlap | None, async_finish: bool, allocate_on_comm_stream: bool = False
) -> EventOverlap:
    """Check a call's stream options, and make the event that it returns."""
    if allocate_on_comm_stream:
        require(
            async_finish and getattr(previous, "event", None) is not None,
            "allocate_on_comm_stream needs previous_event and async_finish",
        )
    return record(flavour) if async_finish else EventOverlap()
