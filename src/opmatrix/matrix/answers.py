"""What a simulated host says when Paddle is asked about it."""

from __future__ import annotations

import importlib
from collections.abc import Callable, Mapping
from types import SimpleNamespace
from typing import Any

from opmatrix.matrix.faults import Fault
from opmatrix.matrix.hosts import HOSTS, Host
from opmatrix.matrix.inject.kernels import KERNELS

CUDA_VERSION = "12.9"
_DEVICES = 8
_GPU_FLAGS = {"FLAGS_flash_attn_version": 2, "FLAGS_cudnn_deterministic": False}

Real = Callable[..., Any]
# From a function's name in Paddle to the method that stands in for it, which gets the real function first.
ANSWERS: dict[str, Callable[..., Any]] = {}


def _answers(*names: str) -> Callable[[Callable[..., Any]], Callable[..., Any]]:
    def register(method: Callable[..., Any]) -> Callable[..., Any]:
        ANSWERS.update({f"paddle.{name}": method for name in names})
        return method

    return register


def _fake_kernel(module: str, name: str) -> Callable[..., Any]:
    def kernel(self: Answers, real: Real, *args: Any, **kwargs: Any) -> Any:
        if self.host.capability is None:
            return real(*args, **kwargs)
        return getattr(importlib.import_module(f"opmatrix_fakes.{module}"), name)(*args, **kwargs)

    return kernel


for _module, _names in KERNELS.items():
    for _name in _names:
        _answers(f"_C_ops.{_name}")(_fake_kernel(_module, _name))


class Answers:
    def __init__(self, host: Host, fault: Fault) -> None:
        self.host = host
        self._device_trouble = fault.trouble.get("device")
        self._count = _DEVICES if host.capability and not self._device_trouble else 0
        self._flags: dict[str, object] = dict(_GPU_FLAGS) if host.capability else {}
        self._device = "gpu:0" if self._count else "cpu"

    @_answers("is_compiled_with_cuda", "base.core.is_compiled_with_cuda")
    def is_compiled_with_cuda(self, real: Real) -> bool:
        return self.host.capability is not None

    @_answers("cuda.is_available", "device.is_available")
    def is_available(self, real: Real) -> bool:
        return self._count > 0

    @_answers("cuda.device_count", "device.device_count", "device.cuda.device_count")
    def device_count(self, real: Real, *kind: object) -> int:
        return self._count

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
        return SimpleNamespace(name=name, major=major, minor=minor, total_memory=80 << 30, multi_processor_count=132)

    @_answers("cuda.get_device_name", "device.get_device_name", "device.cuda.get_device_name")
    def device_name(self, real: Real, device: object = None) -> str:
        return str(self.properties(real).name)

    @_answers("device.get_device")
    def get_device(self, real: Real, *tensor: object) -> Any:
        return real(*tensor) if tensor else self._device

    @_answers("device.set_device")
    def set_device(self, real: Real, device: object) -> Any:
        kind, _, index = str(device).partition(":")
        if kind in ("gpu", "cuda"):
            self._query(ValueError)
            # Tensors stay where they are; only the answer changes.
            self._device = f"gpu:{index or 0}"
            return self._device
        self._device = str(device)
        return real(device)

    @_answers("device.synchronize", "cuda.synchronize", "device.cuda.synchronize")
    def synchronize(self, real: Real, device: object = None) -> None:
        """Fake kernels finish before they return."""

    @_answers("version.cuda_archs")
    def cuda_archs(self, real: Real) -> list[int]:
        built_for = [host.capability for host in HOSTS.values() if host.capability] if self.host.capability else []
        return [10 * major + minor for major, minor in built_for]

    @_answers("static.cuda_places")
    def cuda_places(self, real: Real, device_ids: list[int] | None = None) -> list[str]:
        if self.host.capability is None:
            raise AssertionError("Not compiled with CUDA")
        return [f"Place(gpu:{index})" for index in (range(self._count) if device_ids is None else device_ids)]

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
