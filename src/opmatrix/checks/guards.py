"""Poison around a tensor's elements. A kernel that reads it gives a wrong answer, and one that writes it changes it."""

from __future__ import annotations

import weakref
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
from numpy.typing import NDArray

from opmatrix.checks.failures import CheckFailed
from opmatrix.text import counted

Array = NDArray[Any]

# On each side. A multiple of every alignment that a kernel may count on.
BAND_BYTES = 4096
# Fixed, and no part of a case's data. The length is prime, so that the pattern does not line up with rows.
_SIGNS = np.random.default_rng(0).integers(2, size=8191, dtype=np.uint8)


def poison(count: int, dtype: np.dtype[Any], phase: int) -> Array:
    """NaN, which shows even where it is multiplied by zero, or a huge integer.

    One bit varies with the place and the `phase`, so that poison which is copied over poison shows too.
    """
    signs = np.resize(np.roll(_SIGNS, -phase)[:count], count).astype(f"u{dtype.itemsize}")
    ones = signs.dtype.type(2 ** (8 * dtype.itemsize - 1) - 1)
    return np.asarray(ones ^ signs if dtype.kind in "biu" else ones | signs << 8 * dtype.itemsize - 1).view(dtype)


@dataclass(frozen=True)
class Placed:
    """An array's values at `strides` from `start` on, both counted in elements."""

    array: Array
    strides: Sequence[int]
    start: int = 0

    @property
    def end(self) -> int:
        """With the gap after the last row, which belongs to the tensor that this is a part of."""
        steps = list(zip(self.array.shape, self.strides, strict=True))
        last = sum((size - 1) * stride for size, stride in steps)
        return self.start + max([last + 1, *(size * stride for size, stride in steps if size > 1)])

    def within(self, memory: Array) -> Array:
        strides = [stride * memory.itemsize for stride in self.strides]
        return np.ndarray(self.array.shape, memory.dtype, memory[self.start :].view(np.uint8), strides=strides)


@dataclass
class _Watched:
    name: str
    # From where to where, and the bytes that belong there. With gaps, the tensor's own elements are passed over.
    spans: list[tuple[int, Array, Array | None]]
    read: Callable[[int, int], Array]
    views: list[weakref.ref[Any]]
    band: int


@dataclass
class Guards:
    """The tensors of one trial. Each is examined once: when it is no longer in use, or at the end."""

    breach: CheckFailed | None = None
    _watched: list[_Watched] = field(default_factory=list)
    _made: int = 0

    def laid_out(self, parts: Sequence[Placed]) -> tuple[Array, int]:
        """Memory that holds the parts, with poison before, between and after them, and the length of a band."""
        dtype, extent = parts[0].array.dtype, max(part.end for part in parts)
        band = BAND_BYTES // dtype.itemsize
        self._made += 1
        if _has_gaps(parts):
            memory = poison(extent + 2 * band, dtype, self._made)
        else:
            memory = np.empty(extent + 2 * band, dtype)
            memory[:band], memory[-band:] = np.split(poison(2 * band, dtype, self._made), 2)
        for part in parts:
            part.within(memory[band:])[...] = part.array
        return memory, band

    def watch(
        self, name: str, parts: Sequence[Placed], memory: Array, read: Callable[[int, int], Array], views: Sequence[Any]
    ) -> None:
        """`read(start, stop)` gives those elements of the device's copy of `memory`."""
        band = BAND_BYTES // memory.itemsize
        spans: list[tuple[int, Array, Array | None]]
        if _has_gaps(parts):
            unused = np.ones(len(memory), bool)
            for part in parts:
                part.within(unused[band:])[...] = False
            spans = [(0, memory, unused)]
        else:
            spans = [(0, memory[:band].copy(), None), (len(memory) - band, memory[-band:].copy(), None)]
        shapes = " and ".join(str(list(part.array.shape)) for part in parts)
        name = f"{name or 'a tensor'} ({memory.dtype} {shapes})"
        self._watched.append(_Watched(name, spans, read, [weakref.ref(view) for view in views], band))

    def examine(self, *, in_use_too: bool = False) -> None:
        """Keep the first breach. It is not raised here, since other ranks may be waiting for this one."""
        watched, self._watched = self._watched, []
        for each in watched:
            if not in_use_too and any(view() is not None for view in each.views):
                self._watched.append(each)
            else:
                self.breach = self.breach or _breach(each)


def _has_gaps(parts: Sequence[Placed]) -> bool:
    return sum(part.array.size for part in parts) != max(part.end for part in parts) or any(
        0 in part.strides for part in parts
    )


def _breach(watched: _Watched) -> CheckFailed | None:
    for start, before, unused in watched.spans:
        bits = f"u{before.itemsize}"
        changed = watched.read(start, start + len(before)).view(bits) != before.view(bits)
        if len(places := np.flatnonzero(changed if unused is None else changed & unused) + start - watched.band):
            return CheckFailed(
                f"a stray write changed {counted(len(places), 'element')} of the memory around {watched.name}",
                f"They lie from {places[0]:,} to {places[-1]:,} elements after the start of the tensor's memory.",
            )
    return None
