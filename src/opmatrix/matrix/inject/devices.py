"""The places, streams and events of a simulated GPU. Paddle's own Python classes run unchanged on top of them."""

from __future__ import annotations

import itertools
import time
import weakref
from collections.abc import Sequence
from typing import Any

import paddle

from opmatrix.matrix.inject import hearing
from opmatrix.matrix.inject.precision import tensors_in

_core = paddle.base.core
_REAL = {name: getattr(_core, name) for name in ("CPUPlace", "CUDAPlace", "CUDAPinnedPlace", "CUDAStream", "CUDAEvent")}
_KINDS = {"CPUPlace": "cpu", "CUDAPlace": "gpu", "CUDAPinnedPlace": "gpu_pinned"}
_CpuPlace: Any = _REAL["CPUPlace"]
_NativeType: Any = type(_CpuPlace)
_real_place_of = vars(paddle.Tensor)["place"].__get__


class Place(_CpuPlace):  # type: ignore[misc]
    """To Paddle's native code this is the CPU, so whatever takes a place takes it."""

    def __init__(self, kind: str, index: int = 0, of_a_tensor: bool = False) -> None:
        super().__init__()
        self.kind, self.index = kind, index
        # A tensor's place is of the base class: it equals a CUDAPlace, but is not one.
        self.of_a_tensor = of_a_tensor

    def is_cpu_place(self) -> bool:
        return self.kind == "cpu"

    def is_gpu_place(self) -> bool:
        return self.kind == "gpu"

    def is_cuda_pinned_place(self) -> bool:
        return self.kind == "gpu_pinned"

    def gpu_device_id(self) -> int:
        return self.index

    def _equals(self, other: object) -> bool:
        return isinstance(other, _core.Place) and str(self) == str(other)

    __eq__ = _equals

    def __ne__(self, other: object) -> bool:
        return not self._equals(other)

    def __hash__(self) -> int:
        return int(super().__hash__()) if self.is_cpu_place() else hash(str(self))

    def __repr__(self) -> str:
        return f"Place(gpu:{self.index})" if self.is_gpu_place() else f"Place({self.kind})"

    __str__ = __repr__


class GpuPlace(Place):
    def __init__(self, index: int) -> None:
        super().__init__("gpu", index)

    def get_device_id(self) -> int:
        return self.index


class Stream:
    """Work is done before the call that queues it returns, so there is never anything to wait for."""

    _handles = itertools.count(0x1000, 0x10)

    def __init__(self, device: Any = None, priority: int = 2) -> None:
        if priority not in (1, 2):
            raise ValueError("(InvalidArgument) Priority should be 1 (high) or 2 (normal).")
        self.place = GpuPlace(_devices().index(device))
        self.cuda_stream = self.raw_stream = next(self._handles)

    def wait_event(self, event: Event) -> None:
        _require(event, Event)

    def wait_stream(self, stream: Stream) -> None:
        _require(stream, Stream)

    def record_event(self, event: Event | None = None) -> Event:
        event = event or Event()
        event.record(self)
        return event

    def query(self) -> bool:
        return True

    def synchronize(self) -> None:
        pass


class Event:
    def __init__(self, enable_timing: bool = False, blocking: bool = False, interprocess: bool = False) -> None:
        self._timed = enable_timing
        self._time: float | None = None

    def record(self, stream: Stream | None = None) -> None:
        if stream is not None:
            _require(stream, Stream)
        self._time = time.perf_counter() if self._timed else None

    def elapsed_time(self, end_event: Event) -> float:
        """Milliseconds of the CPU's time, which say nothing about a GPU."""
        if self._time is None or end_event._time is None:
            raise OSError("(External) CUDA error: both events must be made with enable_timing, and recorded.")
        return 1000 * (end_event._time - self._time)

    def query(self) -> bool:
        return True

    def synchronize(self) -> None:
        pass


def _require(value: object, kind: type) -> None:
    if not isinstance(value, kind):
        raise TypeError(f"Expected a CUDA{kind.__name__}, not {type(value).__name__}.")


class Devices:
    """One cell's GPUs: which device and streams are current, and where its tensors are said to be."""

    def __init__(self, count: int) -> None:
        self.count = count
        self.gpu = 0
        self.place: Place = GpuPlace(0) if count else Place("cpu")
        self.streams: dict[int, Stream] = {}
        # By identity, since tensors compare by element.
        self._places: dict[int, tuple[Place, weakref.ref[Any]]] = {}

    def index(self, device: Any) -> int:
        """Of a device as Paddle's native functions name it: a place, a number, or None or -1 for the current one."""
        if isinstance(device, Place):
            return device.index
        return self.gpu if device in (None, -1) else self.existing(device)

    def existing(self, index: int) -> int:
        if not 0 <= index < self.count:
            raise ValueError(f"Invalid CUDAPlace({index}): this simulated host has {self.count} GPUs.")
        return index

    def select(self, place: Place) -> None:
        self.place = GpuPlace(place.index) if place.is_gpu_place() else Place(place.kind)
        self.gpu = place.index if place.is_gpu_place() else self.gpu

    def stream(self, device: int) -> Stream:
        index = self.index(device)
        return self.streams.get(index) or self.streams.setdefault(index, Stream(index))

    def where(self, tensor: object) -> Place:
        """A tensor that nobody was seen to put anywhere is on the current device."""
        return self._places.get(id(tensor), (self.place,))[0]

    def put(self, tensor: object, place: Place) -> None:
        key, places = id(tensor), self._places
        places[key] = place, weakref.ref(tensor, lambda _: places.pop(key, None))

    def follow(self, operands: Sequence[Any], result: Any) -> None:
        """An operation's results are at the place that it was given, or else where its operands all are."""
        place = next((value for value in operands if type(value) in (Place, GpuPlace)), None)
        if place is None:
            places = [self.where(tensor) for tensor in tensors_in(operands)]
            # Kernels on pinned memory run on the GPU.
            if not places or any(each.kind != places[0].kind or each.is_cuda_pinned_place() for each in places):
                return
            place = places[0]
        for tensor in tensors_in([result]):
            self.put(tensor, place)


def _devices() -> Devices:
    if hearing.current is None:
        raise RuntimeError("The cell that this came from has ended.")
    return hearing.current.gpus()


def _place_of(tensor: Any) -> Any:
    host = hearing.heard()
    if host is None or not host.devices.count:
        return _real_place_of(tensor)
    place = host.devices.where(tensor)
    return Place(place.kind, place.index, of_a_tensor=True)


class _StandIn(_NativeType):  # type: ignore[misc]
    """The type of a class that stands in for a native one, and is that class to whoever keeps it beyond the cell."""

    def __call__(cls, *args: Any, **kwargs: Any) -> Any:
        name, host = cls.__name__, hearing.current
        if name == "CPUPlace":
            return Place("cpu") if host and host.devices.count else _CpuPlace()
        if host is None:
            # Asked for a CUDAPlace, a CPU build ends the process.
            if name == "CUDAPlace" and not _core.is_compiled_with_cuda():
                raise RuntimeError("Cannot use CUDAPlace in a CPU build of Paddle.")
            return _REAL[name](*args, **kwargs)
        # Naming pinned memory takes a GPU build, but no device.
        if name == "CUDAPinnedPlace" and host.host.capability:
            return Place("gpu_pinned")
        devices = host.gpus()
        return GpuPlace(devices.existing(*args)) if name == "CUDAPlace" else _MADE[name](*args, **kwargs)

    def __instancecheck__(cls, value: object) -> bool:
        if isinstance(value, Place) and hearing.heard():
            return value.kind == _KINDS.get(cls.__name__) and not value.of_a_tensor
        return isinstance(value, (_REAL[cls.__name__], _MADE.get(cls.__name__, ())))


_MADE = {"CUDAStream": Stream, "CUDAEvent": Event}
# From the identity of each native class to its stand-in.
CLASSES = {id(real): _StandIn(name, (real,), {"__module__": real.__module__}) for name, real in _REAL.items()}


def _refuse(place: object, *args: object) -> None:
    raise RuntimeError("This CUDAPlace was imported before the cell began. Write paddle.CUDAPlace instead.")


MEMBERS = {(paddle.Tensor, "place"): property(_place_of), (_REAL["CUDAPlace"], "__init__"): _refuse}
