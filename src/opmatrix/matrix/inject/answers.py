"""What a simulated host says when Paddle is asked about it."""

from __future__ import annotations

import importlib
import os
from collections.abc import Callable, Mapping
from types import SimpleNamespace
from typing import Any

import paddle

from opmatrix.matrix.cells import HOSTS, Host
from opmatrix.matrix.faults import Fault
from opmatrix.matrix.inject.devices import Devices, GpuPlace, Place, Stream
from opmatrix.matrix.inject.kernels import KERNELS
from opmatrix.matrix.inject.precision import compute

CUDA_VERSION = "12.9"
_CUDNN_VERSION = 90900
_DEVICES = 8
_MEMORY = 80 << 30
_GPU_FLAGS = {"FLAGS_flash_attn_version": 2, "FLAGS_cudnn_deterministic": False}
_PROFILER_STEPS = ("start", "stop", "nvtx_push", "nvtx_pop", "enable_record_event", "disable_record_event")
_FAKE_KERNELS = {name: f"opmatrix_fakes.{module}" for module, names in KERNELS.items() for name in names}

Real = Callable[..., Any]
# From a function's name in Paddle to the method that stands in for it, which gets the real function first.
ANSWERS: dict[str, Callable[..., Any]] = {}


def _answers(*names: str) -> Callable[[Callable[..., Any]], Callable[..., Any]]:
    def register(method: Callable[..., Any]) -> Callable[..., Any]:
        ANSWERS.update({f"paddle.{name}": method for name in names})
        return method

    return register


class Answers:
    def __init__(self, host: Host, fault: Fault) -> None:
        self.host = host
        self._device_trouble = fault.trouble.get("device")
        self.devices = Devices(_DEVICES if host.capability and not self._device_trouble else 0)
        self._flags: dict[str, object] = dict(_GPU_FLAGS) if host.capability else {}

    def gpus(self) -> Devices:
        """For whatever fails without a GPU."""
        self._query(RuntimeError)
        return self.devices

    def operate(self, name: str, real: Real, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        """Run one of Paddle's native operations."""
        if self.host.capability is None:
            return real(*args, **kwargs)
        if name in _FAKE_KERNELS:
            return getattr(importlib.import_module(_FAKE_KERNELS[name]), name)(*args, **kwargs)
        result = compute(name, real, args, kwargs)
        self.devices.follow(args, result)
        return result

    @_answers("is_compiled_with_cuda", "base.core.is_compiled_with_cuda")
    def is_compiled_with_cuda(self, real: Real) -> bool:
        return self.host.capability is not None

    @_answers("cuda.is_available", "device.is_available")
    def is_available(self, real: Real) -> bool:
        return self.devices.count > 0

    @_answers("cuda.device_count", "device.device_count", "device.cuda.device_count", "base.core.get_cuda_device_count")
    def device_count(self, real: Real, *kind: object) -> int:
        return self.devices.count

    @_answers("cuda.get_device_capability", "device.get_device_capability")
    def capability(self, real: Real, device: object = None) -> tuple[int, int]:
        return self._query(NameError)

    @_answers("device.cuda.get_device_capability")
    def cuda_capability(self, real: Real, device: object = None) -> tuple[int, int]:
        return self._query(ValueError)

    @_answers("cuda.get_device_properties", "device.get_device_properties", "device.cuda.get_device_properties")
    def properties(self, real: Real, device: object = None) -> SimpleNamespace:
        major, minor = self._query(ValueError)
        name = f"Simulated {self.host.gpu} (opmatrix fake)"
        return SimpleNamespace(name=name, major=major, minor=minor, total_memory=_MEMORY, multi_processor_count=132)

    @_answers("cuda.get_device_name", "device.get_device_name", "device.cuda.get_device_name")
    def device_name(self, real: Real, device: object = None) -> str:
        return str(self.properties(real).name)

    @_answers("base.core.is_bfloat16_supported", "base.core.is_float16_supported")
    def supports_halves(self, real: Real, place: Any) -> bool:
        return bool(place.is_gpu_place() or real(place))

    @_answers("base.framework._current_expected_place_")
    def current_place(self, real: Real) -> Any:
        return self.devices.place if self.devices.count else real()

    @_answers("base.framework._set_expected_place")
    def set_place(self, real: Real, place: Any) -> None:
        """Tensors are still made on the CPU; only the answers change."""
        if self.devices.count and (isinstance(place, Place) or place.is_cpu_place()):
            self.devices.select(place if isinstance(place, Place) else Place("cpu"))
        else:
            real(place)

    @_answers("distributed.ParallelEnv.__init__")
    def read_environment(self, real: Real, environment: Any) -> None:
        """Paddle asks this class which GPU a bare "gpu" means."""
        real(environment)
        if self.host.capability:
            environment._device_id = int(os.environ.get("FLAGS_selected_gpus", "0").split(",")[0])  # noqa: SIM112

    @_answers("base.core.get_cuda_current_device_id")
    def current_gpu(self, real: Real) -> int:
        return self.gpus().gpu

    @_answers("base.core.set_cuda_current_device_id")
    def set_gpu(self, real: Real, index: int) -> None:
        self.devices.gpu = self.gpus().index(index)

    @_answers("tensor.creation._to_tensor_non_static")
    def to_tensor(self, real: Real, data: Any, dtype: Any = None, place: Any = None, stop_gradient: bool = True) -> Any:
        if not isinstance(place, Place):
            return real(data, dtype, place, stop_gradient)
        tensor = real(data, dtype, paddle.CPUPlace(), stop_gradient)
        self.devices.put(tensor, place)
        return tensor

    @_answers("base.framework.EagerParamBase._copy_to")
    def copy_parameter(self, real: Real, parameter: Any, device: Any, blocking: bool) -> Any:
        copy = real(parameter, device, blocking)
        self.devices.follow([device], copy)
        return copy

    @_answers("nn.Layer._transform")
    def move_parameter(self, real: Real, layer: Any, tensor: Any, device: Any, dtype: Any, blocking: Any) -> Any:
        if isinstance(device, Place):
            self.devices.put(tensor, device)
        return real(layer, tensor, device, dtype, blocking)

    @_answers("base.core._get_current_stream", "base.core._get_legacy_default_stream")
    def current_stream(self, real: Real, device: int) -> Stream:
        return self.gpus().stream(device)

    @_answers("base.core._set_current_stream")
    def set_stream(self, real: Real, stream: Stream) -> Stream:
        earlier = self.gpus().stream(stream.place.index)
        self.devices.streams[stream.place.index] = stream
        return earlier

    @_answers("base.core._get_stream_from_external")
    def external_stream(self, real: Real, handle: int, device: int) -> Stream:
        stream = Stream(device)
        stream.cuda_stream = stream.raw_stream = handle
        return stream

    @_answers("device.synchronize", "cuda.synchronize", "device.cuda.synchronize", "base.core._cuda_synchronize")
    @_answers("Tensor._record_stream", "base.core.cuda_empty_cache", "device.ipc_collect")
    @_answers(*(f"base.core.nvprof_{step}" for step in _PROFILER_STEPS))
    def nothing_to_do(self, real: Real, *args: object, **kwargs: object) -> None:
        """Fake kernels finish before they return, and there is no allocator or profiler to tell."""

    @_answers("base.core.gpu_memory_available")
    def free_memory(self, real: Real) -> int:
        return _MEMORY

    @_answers("cuda.mem_get_info")
    def memory(self, real: Real, device: object = None) -> tuple[int, int]:
        self._query(ValueError)
        return _MEMORY, _MEMORY

    @_answers("base.core.default_cuda_generator")
    def generator(self, real: Real, index: int) -> Any:
        """The CPU draws every number, so saving and restoring a GPU's state must reach its generator."""
        self.gpus().index(index)
        return paddle.base.core.default_cpu_generator()

    @_answers("device.get_cudnn_version")
    def cudnn_version(self, real: Real) -> int | None:
        return _CUDNN_VERSION if self.host.capability else None

    @_answers("device.get_available_device")
    def available_devices(self, real: Real) -> list[str]:
        return [f"gpu:{index}" for index in range(self.devices.count)]

    @_answers("version.cuda_archs")
    def cuda_archs(self, real: Real) -> list[int]:
        built_for = [host.capability for host in HOSTS.values() if host.capability] if self.host.capability else []
        return [10 * major + minor for major, minor in built_for]

    @_answers("static.cuda_places")
    def cuda_places(self, real: Real, device_ids: list[int] | None = None) -> list[Place]:
        if self.host.capability is None:
            raise AssertionError("Not compiled with CUDA")
        return [GpuPlace(index) for index in (range(self.devices.count) if device_ids is None else device_ids)]

    @_answers("get_flags")
    def get_flags(self, real: Real, flags: Any) -> Any:
        if not isinstance(flags, (str, list, tuple)):
            return real(flags)
        values: dict[str, object] = {}
        for name in [flags] if isinstance(flags, str) else flags:
            values.update({name: self._flags[name]} if self._is_gpu_flag(name, "get") else real([name]))
        return values

    @_answers("set_flags")
    def set_flags(self, real: Real, flags: Mapping[str, object]) -> None:
        for name, value in flags.items():
            if self._is_gpu_flag(name, "set"):
                self._flags[name] = value
            else:
                real({name: value})

    def _is_gpu_flag(self, name: str, verb: str) -> bool:
        if name in _GPU_FLAGS and name not in self._flags:
            raise ValueError(f"Flag {name} cannot {verb} its value through this function.")
        return name in self._flags

    def _query(self, cpu_error: type[Exception]) -> tuple[int, int]:
        # Which error a CPU build raises depends on the alias.
        if self.host.capability is None:
            raise cpu_error("This simulated host has a CPU build of Paddle, which cannot query a GPU.")
        if self._device_trouble:
            self._device_trouble()
        return self.host.capability
