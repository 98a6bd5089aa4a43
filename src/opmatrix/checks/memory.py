"""Whether a large case fits, asked beforehand: a process that Linux ends for its memory looks like a crash."""

from __future__ import annotations

import gc
import os
import re
from pathlib import Path

from opmatrix.checks.bridge import Bridge
from opmatrix.checks.failures import NotRun

GIB = 2**30
_MEMINFO = Path("/proc/meminfo")
# A container's limit, under each version of control groups.
_LIMITS = (Path("/sys/fs/cgroup/memory.max"), Path("/sys/fs/cgroup/memory/memory.limit_in_bytes"))


def require(bridge: Bridge, host: float, device: float) -> None:
    if host + device > GIB:
        # The traceback of a case that failed keeps its tensors in a cycle.
        gc.collect()
    needs = [("memory", host + device * (bridge.device == "cpu"), free_on_the_host())]
    if bridge.device == "gpu":
        needs.append(("GPU memory", device, bridge.free_bytes()))
    for what, needed, free in needs:
        if needed > free:
            raise NotRun(f"needs {needed / GIB:.1f} GiB of {what}; {free / GIB:.1f} GiB is free")


def free_on_the_host() -> int:
    limits = [os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")]
    limits += [1024 * int(found) for found in re.findall(r"MemAvailable: +(\d+)", _text(_MEMINFO))]
    return min(limits + [int(text) for text in map(_text, _LIMITS) if text.isdigit()])


def _text(path: Path) -> str:
    return path.read_text().strip() if path.exists() else ""
