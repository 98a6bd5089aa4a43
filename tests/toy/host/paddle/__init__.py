"""Just enough of a CUDA build for the toy suite. TOY_GPUS is how many GPUs it sees; TOY_TROUBLE what goes wrong."""

import os
from types import SimpleNamespace

import numpy as np

__version__ = "0.0.toy"
bfloat16 = float8_e4m3fn = object()
trapped = False
_GPUS = int(os.environ["TOY_GPUS"])


class Tensor:
    dtype = None
    offset = 0

    def __init__(self, array):
        self.array, self.size = array, array.size

    def __getitem__(self, index):
        return Tensor(self.array[index])

    def element_size(self):
        return self.array.itemsize

    def _holder_size(self):
        return self.array.nbytes

    def detach(self):
        return self

    def numpy(self):
        return self.array


def to_tensor(array, place):
    return Tensor(array)


def from_dlpack(tensor):
    return tensor


def as_strided(tensor, shape, strides, offset):
    array = tensor.array
    return Tensor(np.ndarray(shape, array.dtype, array, offset, [stride * array.itemsize for stride in strides]))


def is_compiled_with_cuda():
    return True


def is_compiled_with_rocm():
    return False


def _synchronize():
    if trapped:
        raise OSError("CUDA error(719), unspecified launch failure")


cuda = SimpleNamespace(is_available=lambda: _GPUS > 0)
device = SimpleNamespace(
    synchronize=_synchronize,
    cuda=SimpleNamespace(
        device_count=lambda: _GPUS,
        get_device_capability=lambda: (9, 0),
        get_device_properties=lambda index: SimpleNamespace(name="Toy GPU", major=9, minor=0),
    ),
)
