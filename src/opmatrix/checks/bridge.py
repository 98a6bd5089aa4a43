"""Moves bits between NumPy and a framework's tensors. No value passes through a framework's own casts.

In NumPy, bfloat16 and float8_e4m3fn are the types of ml_dtypes. Both directions copy.
"""

from __future__ import annotations

import abc
import contextlib
import functools
import importlib
import math
import platform
from collections.abc import Callable, Iterator, Sequence
from typing import Any, ClassVar, Literal

import numpy as np
from numpy.typing import NDArray

from opmatrix.checks import compare
from opmatrix.checks.failures import CheckFailed, NotRun
from opmatrix.checks.guards import Guards, Placed

__all__ = ["BRIDGES", "Bridge", "Device", "PaddleBridge", "TorchBridge"]

Array = NDArray[Any]
Tensor = Any
Device = Literal["cpu", "gpu"]

# Neither framework exchanges these with NumPy, so they travel as integers of the same width.
_CARRIERS = {"bfloat16": "int16", "float8_e4m3fn": "int8"}


class Bridge(abc.ABC):
    """`module` is the framework itself. With device "gpu", tensors go to the framework's current GPU."""

    name: ClassVar[str]

    def __init__(self, device: Device = "cpu") -> None:
        self.device = device
        self.module: Any = importlib.import_module(self.name)
        self._guards: Guards | None = None

    @contextlib.contextmanager
    def guarding(self) -> Iterator[Guards]:
        """Every tensor that is made in the block lies between bands of poison, which the guards watch."""
        outer, self._guards = self._guards, Guards()
        try:
            yield self._guards
        finally:
            self._guards = outer

    def tensor(self, array: Array, *, grad: bool = False, name: str = "") -> Tensor:
        """A contiguous tensor with the array's bits. With `grad`, a leaf that takes a gradient."""
        array = np.asarray(array)
        if self._guards and array.size and array.ndim:
            strides = [math.prod(array.shape[axis + 1 :]) for axis in range(array.ndim)]
            return self.strided(array, strides, grad=grad, name=name)
        tensor = self._carried(np.array(array, order="C"))
        tensor = tensor.view(self.dtype(array.dtype)) if array.dtype.name in _CARRIERS else tensor
        return self._with_gradient(tensor) if grad else tensor

    def strided(
        self, array: Array, strides: Sequence[int], *, start: int = 0, grad: bool = False, name: str = ""
    ) -> Tensor:
        """A view with the array's values at `strides` from `start` on, counted in elements. The gaps hold poison."""
        if array.size == 0:
            return self.tensor(array, grad=grad)
        return self.together([Placed(array, strides, start)], grad=grad, name=name)[0]

    def together(self, parts: Sequence[Placed], *, grad: bool = False, name: str = "") -> list[Tensor]:
        """Views of one tensor, as q, k and v are of a fused projection. They have one dtype, and none is empty."""
        guards = self._guards or Guards()
        memory, band = guards.laid_out(parts)
        whole = self._carried(memory)
        inner = self._as_its_own(whole[band:])
        inner = inner.view(self.dtype(memory.dtype)) if memory.dtype.name in _CARRIERS else inner
        views = [self.view(inner, part.array.shape, part.strides, part.start) for part in parts]
        views = [self._with_gradient(view.detach()) for view in views] if grad else views
        guards.watch(name, parts, memory, lambda start, stop: self._to_numpy(whole[start:stop]), views)
        return views

    def column_major(self, array: Array, *, align: int = 1, name: str = "") -> Tensor:
        """The last two axes stored column by column, each column padded to a multiple of `align` elements."""
        rows, columns = array.shape[-2:]
        pitch = -(-rows // align) * align
        leading = [int(np.prod(array.shape[axis + 1 : -2])) * pitch * columns for axis in range(array.ndim - 2)]
        return self.strided(array, [*leading, 1, pitch], name=name)

    def view(self, tensor: Tensor, shape: Sequence[int], strides: Sequence[int], start: int = 0) -> Tensor:
        """Another view of a contiguous tensor's storage. Keep `tensor` to see what was written outside the view."""
        return self.module.as_strided(tensor, list(shape), list(strides), self._offset(tensor, start))

    def overwrite(self, tensor: Tensor, source: Tensor) -> None:
        """Put the bits of a tensor of the same shape and strides into this one's memory."""
        if 0 not in tensor.shape:
            tensor.detach().copy_(source.detach())

    def array(self, tensor: Tensor, name: str = "the result") -> Array:
        """The tensor's bits. What is no tensor fails the check, under `name`."""
        if not self.is_tensor(tensor):
            raise CheckFailed(f"{name} is of type {type(tensor).__name__}, expected a {self.name} tensor")
        array = self._to_numpy(tensor.detach())
        for disguised in _CARRIERS:
            if tensor.dtype == getattr(self.module, disguised):
                array = array.view(getattr(importlib.import_module("ml_dtypes"), disguised))
        return array

    def gradients(
        self, output: Tensor, inputs: Sequence[Tensor], cotangent: Array | Tensor, *, keep: bool = False
    ) -> list[Tensor | None]:
        """Run backward once; an input that the output does not depend on gets None. NotRun without a gradient.

        Backward must leave the cotangent alone: in a model, a residual branch may hold the same tensor. That is
        checked for an array. A tensor reaches backward as it is, strides and all, and its caller checks it.
        With `keep`, backward can run again.
        """
        if not self.has_gradient(output):
            raise NotRun("the output has no gradient")
        handed = cotangent if self.is_tensor(cotangent) else self.tensor(cotangent, name="the output's gradient")
        gradients = list(self._grad(output, list(inputs), handed, allow_unused=True, retain_graph=keep))
        if handed is not cotangent:
            compare.exact("the output's gradient after backward", self.array(handed), cotangent)
        return gradients

    def soil(self, *sizes: int) -> None:
        """Free blocks of NaN with these sizes in bytes, so that what a kernel allocates next is likely NaN."""
        held = [self._from_numpy(np.full(size, 0xFF, np.uint8)) for size in sizes]
        held.clear()

    def storage_bytes(self, tensor: Tensor) -> int:
        """The size of the memory that the tensor is a view of."""
        return int(tensor.untyped_storage().nbytes())

    def card(self) -> str:
        """What the kernels run on. Times from two of these cannot be compared."""
        return self.gpus()[0][0] if self.device == "gpu" else f"the CPU of {platform.node()}"

    def free_bytes(self) -> int:
        """Of the current GPU, after the framework has given back what it caches."""
        self.module.cuda.empty_cache()
        return int(self.module.cuda.mem_get_info()[0])

    def is_tensor(self, value: object) -> bool:
        return isinstance(value, self.module.Tensor)

    def dtype(self, numpy_dtype: Any) -> Any:
        return getattr(self.module, np.dtype(numpy_dtype).name)

    @abc.abstractmethod
    def strides(self, tensor: Tensor) -> tuple[int, ...]: ...

    @abc.abstractmethod
    def has_gradient(self, tensor: Tensor) -> bool: ...

    @abc.abstractmethod
    def synchronize(self) -> None:
        """Wait for the GPU, so that a kernel's error is raised now."""

    @abc.abstractmethod
    def gpus(self) -> list[tuple[str, tuple[int, int]]]:
        """The name and compute capability of each visible GPU."""

    @abc.abstractmethod
    def _from_numpy(self, array: Array) -> Tensor: ...

    @abc.abstractmethod
    def _to_numpy(self, tensor: Tensor) -> Array: ...

    @abc.abstractmethod
    def _with_gradient(self, tensor: Tensor) -> Tensor: ...

    def _grad(self, output: Tensor, inputs: list[Tensor], cotangent: Tensor, **options: Any) -> Any:
        return self.module.autograd.grad([output], inputs, [cotangent], **options)

    def _carried(self, array: Array) -> Tensor:
        return self._from_numpy(array.view(_CARRIERS.get(array.dtype.name, array.dtype)))

    def _offset(self, tensor: Tensor, elements: int) -> int:
        return int(tensor.storage_offset()) + elements

    def _as_its_own(self, view: Tensor) -> Tensor:
        return view


class PaddleBridge(Bridge):
    name = "paddle"

    def strides(self, tensor: Tensor) -> tuple[int, ...]:
        return tuple(tensor.strides)

    def storage_bytes(self, tensor: Tensor) -> int:
        return int(tensor._holder_size())

    def has_gradient(self, tensor: Tensor) -> bool:
        return not tensor.stop_gradient

    def synchronize(self) -> None:
        if self.device == "gpu":
            self.module.device.synchronize()

    def gpus(self) -> list[tuple[str, tuple[int, int]]]:
        if not (self.module.is_compiled_with_cuda() and self.module.cuda.is_available()):
            return []
        cuda = self.module.device.cuda
        found = [cuda.get_device_properties(index) for index in range(cuda.device_count())]
        return [(gpu.name, (gpu.major, gpu.minor)) for gpu in found]

    def _from_numpy(self, array: Array) -> Tensor:
        if array.dtype == np.uint16:
            raise TypeError("Paddle would read a uint16 array as bfloat16; view it as ml_dtypes.bfloat16 or int16")
        return self.module.to_tensor(array, place=self.module.CPUPlace() if self.device == "cpu" else None)

    def _to_numpy(self, tensor: Tensor) -> Array:
        # numpy() copies all the memory that the tensor is a view of.
        is_sliver = tensor.size and tensor._holder_size() > 2**26 + 16 * tensor.size
        return np.array((tensor.contiguous().clone() if is_sliver else tensor).numpy(), order="C")

    def _with_gradient(self, tensor: Tensor) -> Tensor:
        tensor.stop_gradient = False
        return tensor

    def _grad(self, output: Tensor, inputs: list[Tensor], cotangent: Tensor, **options: Any) -> Any:
        return self.module.grad([self._handing_over.apply(output, lambda: cotangent)], inputs, **options)

    @functools.cached_property
    def _handing_over(self) -> Any:
        """`paddle.grad` would hand backward a contiguous copy. What a layer returns is passed on as it is."""
        paddle = self.module

        def forward(context: Any, output: Tensor, cotangent: Callable[[], Tensor]) -> Tensor:
            context.cotangent = cotangent
            return paddle.zeros([1])

        passes = {"forward": staticmethod(forward), "backward": staticmethod(lambda context, _: context.cotangent())}
        return type("HandOver", (paddle.autograd.PyLayer,), passes)

    def _offset(self, tensor: Tensor, elements: int) -> int:
        return int(tensor.offset + elements * tensor.element_size())

    def _as_its_own(self, view: Tensor) -> Tensor:
        """The same memory with no offset. Paddle 3.3 moves a tensor with one when it is viewed as a narrower type."""
        return self.module.from_dlpack(view)


class TorchBridge(Bridge):
    name = "torch"

    def strides(self, tensor: Tensor) -> tuple[int, ...]:
        return tuple(tensor.stride())

    def has_gradient(self, tensor: Tensor) -> bool:
        return bool(tensor.requires_grad)

    def synchronize(self) -> None:
        if self.device == "gpu":
            self.module.cuda.synchronize()

    def gpus(self) -> list[tuple[str, tuple[int, int]]]:
        cuda = self.module.cuda
        found = [cuda.get_device_properties(index) for index in range(cuda.device_count())]
        return [(gpu.name, (gpu.major, gpu.minor)) for gpu in found]

    def _from_numpy(self, array: Array) -> Tensor:
        # NumPy gives an empty array strides that PyTorch cannot view as another type.
        place = "cuda" if self.device == "gpu" else "cpu"
        if array.size == 0:
            return self.module.empty(array.shape, dtype=self.dtype(array.dtype), device=place)
        return self.module.from_numpy(array).to(place, copy=True)

    def _to_numpy(self, tensor: Tensor) -> Array:
        carrier = _CARRIERS.get(str(tensor.dtype).removeprefix("torch."))
        return np.array((tensor.view(self.dtype(carrier)) if carrier else tensor).cpu().numpy(), order="C")

    def _with_gradient(self, tensor: Tensor) -> Tensor:
        return tensor.requires_grad_()


BRIDGES: dict[str, type[Bridge]] = {"paddle": PaddleBridge, "torch": TorchBridge}
