"""The nvcc that DeepGEMM runs at its first call. An import says nothing about it.

From DeepGEMM's csrc/jit/compiler.hpp (deepseek-ai @54e2261, PFCCLab @eeb1edb), and for 2.8 from DeepJIT's
backend/cuda/backend.hpp (deepseek-ai @24eb539).
"""

from __future__ import annotations

import os
import re
import shutil
from dataclasses import dataclass
from pathlib import Path

from opmatrix.doctor.attempts import Answer
from opmatrix.doctor.situation import Diagnosis, Situation
from opmatrix.loader.catalog import OPERATORS, PROVIDERS
from opmatrix.matrix.machine import Release, dotted, nvcc_release
from opmatrix.report.model import Result

_OPERATOR = OPERATORS["deep_gemm"]
_OVERRIDE = "DG_JIT_NVCC_COMPILER"
_DEFAULT_HOME = "/usr/local/cuda"
_RECOMMENDED = (12, 9)
# The first DeepGEMM known to compile through DeepJIT, which has no NVRTC and refuses an older nvcc on every GPU.
_WITH_DEEPJIT = (2, 8)
# nvcc 12.8 knows the first Blackwell GPUs. Later ones need the code for a whole family, which came with 12.9.
_OLDEST_NVCC = {(9, 0): (12, 3), (10, 0): (12, 8), (10, 1): (12, 8)}


@dataclass(frozen=True)
class _Nvcc:
    path: Path
    chosen_by: str

    def __str__(self) -> str:
        return f"{self.path}, from {self.chosen_by}"


def inspect(answers: dict[str, Answer], situation: Situation, timeout: float) -> list[Result]:
    """One result for each DeepGEMM that imports and has kernels for this GPU. A fake compiles nothing."""
    capability, results = situation.capability, []
    if capability is None or capability[0] not in _OPERATOR.kernels:
        return []
    # Paddle's built-in is a much older DeepGEMM, with rules of its own.
    for provider in (name for name in PROVIDERS if name != "paddle"):
        answer = answers.get(f"{_OPERATOR.name}/{provider}")
        if answer and answer.file and not answer.fake:
            package = situation.packages.get("deep-gemm") if provider == "standalone" else None
            version = answer.version or str(package and package.version)
            results.append(
                _judge(f"nvcc/{_OPERATOR.name}/{provider}", version, capability, situation.machine.driver_cuda, timeout)
            )
    return results


def _judge(name: str, version: str, capability: Release, driver: Release | None, timeout: float) -> Result:
    has_deepjit = tuple(map(int, re.findall(r"\d+", version)[:2])) >= _WITH_DEEPJIT
    if not has_deepjit and re.match(r"0*[1-9]", os.environ.get("DG_JIT_USE_NVRTC", "")):
        return Result(name, "not run", "real", "DG_JIT_USE_NVRTC is set, and the doctor does not know NVRTC's version")
    least = _RECOMMENDED if has_deepjit else _OLDEST_NVCC.get(capability, _RECOMMENDED)
    chosen, *others = _candidates()
    release, trouble = nvcc_release(str(chosen.path), timeout)
    if release and release >= least:
        notes = []
        if release < _RECOMMENDED:
            why = "on Blackwell" if capability[0] > 9 else "for its best speed"
            notes.append(f"DeepGEMM accepts nvcc {dotted(release)}, but asks for {dotted(_RECOMMENDED)} {why}.")
        if not _runs(driver, release):
            notes.append(f"DeepGEMM's nvcc {dotted(release)} is newer than the driver, which may refuse its kernels.")
        return Result(name, "passed", "real", f"nvcc {dotted(release)} ({chosen})", data={"notes": notes})
    subject = f"DeepGEMM {version}" if has_deepjit else "DeepGEMM"
    meaning = (
        f"{subject} imports, but it compiles its kernels at their first call, and for that it needs "
        f"nvcc {dotted(least)} or newer on this GPU (capability {dotted(capability)})."
    )
    step = _step(others, least, driver, timeout)
    diagnosis = Diagnosis("cuda-mismatch" if release else "missing-toolkit", meaning, step)
    if release:
        return diagnosis.as_result(name, "real", f"nvcc {dotted(release)} is too old ({chosen})")
    return diagnosis.as_result(name, "real", f"no working nvcc: {trouble} (from {chosen.chosen_by})")


def _candidates() -> list[_Nvcc]:
    """In DeepGEMM's order. It takes the first, and does not go on to the next if that one is missing."""
    homes = {variable: os.environ.get(variable) for variable in ("CUDA_HOME", "CUDA_PATH")}
    on_path = shutil.which("nvcc")
    homes["PATH"] = on_path and str(Path(on_path).parent.parent)
    homes["the default place, as neither CUDA_HOME nor PATH gives one"] = _DEFAULT_HOME
    found = [_Nvcc(Path(home, "bin", "nvcc"), source) for source, home in homes.items() if home]
    return [_Nvcc(Path(os.environ[_OVERRIDE]), _OVERRIDE), *found] if os.environ.get(_OVERRIDE) else found


def _runs(driver: Release | None, toolkit: Release) -> bool:
    """A driver runs the binary kernels of every toolkit of its major version."""
    return driver is None or toolkit[0] <= driver[0]


def _step(others: list[_Nvcc], least: Release, driver: Release | None, timeout: float) -> str:
    unset = f", and unset {_OVERRIDE}" if os.environ.get(_OVERRIDE) else ""
    for other in others:
        release = nvcc_release(str(other.path), timeout)[0]
        if release and release >= least and _runs(driver, release):
            return f"nvcc {dotted(release)} is installed already: set CUDA_HOME to {other.path.parent.parent}{unset}."
    wanted = f"{dotted(least)} or newer" + f" ({dotted(_RECOMMENDED)} is recommended)" * (least < _RECOMMENDED)
    return f"Install a CUDA toolkit {wanted} that the driver runs, and set CUDA_HOME to it{unset}."
