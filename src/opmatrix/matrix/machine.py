"""The real machine as its own tools describe it. Nothing here imports Paddle or starts CUDA."""

from __future__ import annotations

import os
import platform
import re
import shutil
import sys
from dataclasses import dataclass, field
from typing import Any

from opmatrix.child import process

Release = tuple[int, int]
# nvidia-smi can take seconds on a large host, and for ever on a wedged one.
TOOL_SECONDS = 30.0
_GPU_FIELDS = "index,uuid,compute_cap,memory.total,driver_version,name"
_GPU_LINE = re.compile(r"^(\d+), (\S+), (\d+)\.(\d+), ([^,]+), ([^,]+), (.+)$", re.MULTILINE)
_VARIABLES = ("CUDA_VISIBLE_DEVICES", "CUDA_HOME", "CUDA_PATH", "LD_LIBRARY_PATH", "LD_PRELOAD", "PYTHONPATH")
_PREFIXES = ("OPMATRIX_", "FLAGS_", "DG_JIT_")


@dataclass(frozen=True)
class Gpu:
    name: str
    capability: Release
    memory: str = ""


@dataclass(frozen=True)
class Machine:
    """`gpus` are those that CUDA_VISIBLE_DEVICES leaves visible. `driver_cuda` is the newest CUDA the driver runs."""

    gpus: list[Gpu] = field(default_factory=list)
    why_no_gpu: str = ""
    driver: str | None = None
    driver_cuda: Release | None = None
    nvcc: Release | None = None
    nvcc_note: str = "not on PATH"

    @property
    def capability(self) -> Release | None:
        return self.gpus[0].capability if self.gpus else None

    @property
    def cuda(self) -> Release | None:
        """The toolkit compiles kernels at run time and the driver runs them, so the older of the two counts."""
        return min(filter(None, [self.nvcc, self.driver_cuda]), default=None)

    def as_context(self) -> dict[str, Any]:
        gpus = [f"{gpu.name} (capability {dotted(gpu.capability)}, {gpu.memory})" for gpu in self.gpus]
        variables = [name for name in os.environ if name in _VARIABLES or name.startswith(_PREFIXES)]
        driver_cuda = f", for CUDA up to {dotted(self.driver_cuda)}" if self.driver_cuda else ""
        return {
            "gpus": "; ".join(f"{gpus.count(gpu)} x {gpu}" for gpu in dict.fromkeys(gpus))
            or f"none: {self.why_no_gpu}",
            "driver": f"{self.driver}{driver_cuda}" if self.driver else "none",
            "nvcc": f"{dotted(self.nvcc)} ({self.nvcc_note})" if self.nvcc else self.nvcc_note,
            "python": f"{platform.python_version()} ({sys.executable})",
            "system": platform.platform(),
            "variables": {name: os.environ[name] for name in sorted(variables)},
        }


def dotted(release: Release) -> str:
    return f"{release[0]}.{release[1]}"


def survey(timeout: float = TOOL_SECONDS) -> Machine:
    nvcc, nvcc_note = _toolkit(timeout)
    listing, trouble = _ask(["nvidia-smi", f"--query-gpu={_GPU_FIELDS}", "--format=csv,noheader"], timeout)
    rows = _GPU_LINE.findall(listing)
    if not rows:
        return Machine(why_no_gpu=trouble or "nvidia-smi lists no GPU", nvcc=nvcc, nvcc_note=nvcc_note)
    gpus = [
        Gpu(name.strip(), (int(major), int(minor)), memory) for _, _, major, minor, memory, _, name in _visible(rows)
    ]
    return Machine(
        gpus=gpus,
        why_no_gpu="" if gpus else f"CUDA_VISIBLE_DEVICES={os.environ['CUDA_VISIBLE_DEVICES']!r} hides every GPU",
        driver=rows[0][5],
        driver_cuda=_release(r"CUDA (?:UMD )?Version\s*:", _ask(["nvidia-smi"], timeout)[0]),
        nvcc=nvcc,
        nvcc_note=nvcc_note,
    )


def _visible(rows: list[tuple[str, ...]]) -> list[tuple[str, ...]]:
    """As CUDA reads the variable: numbers or UUID prefixes, up to the first that names no device."""
    setting = os.environ.get("CUDA_VISIBLE_DEVICES")
    if setting is None:
        return rows
    if setting.startswith("MIG-"):
        # The listing does not say which GPU a slice belongs to.
        return rows[:1]
    visible = []
    for entry in map(str.strip, setting.split(",")):
        named = [row for row in rows if entry == row[0] or (entry.startswith("GPU-") and row[1].startswith(entry))]
        if not named:
            break
        visible.append(named[0])
    return visible


def nvcc_release(program: str, timeout: float) -> tuple[Release | None, str]:
    """Its release, or why it gives none."""
    output, trouble = _ask([program, "--version"], timeout)
    release = _release("release", output)
    return release, "" if release else trouble or f"{program} --version names no release"


def _toolkit(timeout: float) -> tuple[Release | None, str]:
    """PaddleFleet runs the nvcc on PATH, so that is the one that counts."""
    release, trouble = nvcc_release("nvcc", timeout)
    return release, trouble or str(shutil.which("nvcc"))


def _ask(argv: list[str], timeout: float) -> tuple[str, str]:
    """A tool's output, or why there is none."""
    if shutil.which(argv[0]) is None:
        return "", f"{argv[0]} is {'missing or not executable' if os.sep in argv[0] else 'not on PATH'}"
    try:
        finished = process.start(argv, timeout=timeout).wait()
    except OSError as error:
        return "", f"{argv[0]} does not start: {error.strerror}"
    if finished.ok:
        return finished.output, ""
    return "", ": ".join([f"{argv[0]} {finished.ending}", *finished.output.strip().splitlines()[:1]])


def _release(label: str, text: str) -> Release | None:
    found = re.search(rf"{label}\s*(\d+)\.(\d+)", text)
    return (int(found[1]), int(found[2])) if found else None
