"""Failures of the GPU, the toolkit and shared libraries."""

from __future__ import annotations

import re
from pathlib import Path

from packaging.version import Version

from opmatrix.doctor.evidence import Failure
from opmatrix.doctor.indexes import install_advice
from opmatrix.doctor.packages import PADDLE_BUILDS
from opmatrix.doctor.situation import Diagnosis, Situation
from opmatrix.doctor.symbols import origin
from opmatrix.loader.catalog import DISTRIBUTIONS, NEWEST, OPERATORS
from opmatrix.matrix.machine import dotted

_NO_DEVICE = re.compile(r"CUDA error\(100\)|no CUDA-capable device|No CUDA GPUs are available|Found no NVIDIA driver")
_TWICE = re.compile(
    r"already (?:been )?registered|(?:registered|defined) (?:twice|more than once)|has been registered"
    r"|found \S+\.so\S* already initialized"
)
_WRONG_GPU = re.compile(
    r"__cudaRegisterLinkedBinary|no kernel image is available|[Uu]nsupported (?:gpu )?architecture"
    r"|not supported:.*capability|invalid device function"
)
_NEEDS_GPU = re.compile(
    r"(?:requires?|needs?|only supports?)\b[^.\n]{0,60}?(?:capability\D{1,12}(\d+)|\bsm_?(\d+)\d)", re.IGNORECASE
)
_WRONG_TOOLKIT = re.compile(
    r"nvcc fatal\s*: (?:Unsupported gpu arch|Value 'sm_)|nvcc version (?:should|must)|CUDA version \S+ mismatch",
    re.IGNORECASE,
)
_OLD_DRIVER = re.compile(
    r"driver version is insufficient|driver on your system is too old|unsupported display driver"
    r"|unsupported toolchain|CUDA error\((?:35|222|803|804)\)|forward compatibility was attempted"
)
_UNDEFINED = re.compile(r"undefined symbol: (\w.*)|symbol (\w+),? version \S+ not defined")
_OLD_CUDA_LIBRARY = re.compile(r"\blib(?:cu(?!rl|ps)|nv|nccl)[\w.]+: version .\S+ not found")
_CUDA_SYMBOL = re.compile(r"_*(?:cu[A-Z]|cuda|cublas|cudnn|cusparse|nvJitLink|nvrtc|nccl|nvshmem)")
_OLD_CXX_RUNTIME = Diagnosis(
    "abi-mismatch",
    "The C++ runtime (libstdc++) that was loaded is too old: the library was built with a newer compiler.",
    "Load a newer libstdc++, or build the library on this system. `ldd` on the library shows which copy it gets: "
    "one in a conda environment or on LD_LIBRARY_PATH may hide a newer one.",
)
_OTHER_ABI = {
    r"version .?(?:GLIBCXX|CXXABI|GCC)_\w": _OLD_CXX_RUNTIME,
    r"version .?GLIBC_\d|undefined symbol: (?:__cxa_thread_atexit_impl|__libc_|__isoc\d\d_)": Diagnosis(
        "abi-mismatch",
        "The C runtime (glibc) is too old: the library was built on a newer system.",
        "Use a newer base image, or build the library on this system.",
    ),
    r"numpy\.dtype size changed|compiled using NumPy 1|multiarray failed to import|_ARRAY_API not found": Diagnosis(
        "abi-mismatch",
        "The library was built against another major version of NumPy.",
        "Install the NumPy that it was built for, or rebuild it against the installed one.",
    ),
    r"Python version mismatch|undefined symbol: _?Py|invalid ELF header|wrong ELF class|file too short": Diagnosis(
        "abi-mismatch",
        "The library was built for another Python or platform, or its file is damaged.",
        "Reinstall it from a wheel for this Python; `opmatrix doctor --wheel FILE` checks one first.",
        unsure=True,
    ),
}
_NOT_FOUND = re.compile(
    r"([\w.+-]+\.so(?:\.\d+)*): cannot open shared object file|Could not locate '(lib[\w.*]+)'"
    r"|Cannot load (\w+) shared library"
)
_CUDA_RUNTIME = re.compile(r"lib(?:cudart|cublas|cublasLt|nvrtc|nvJitLink)\.so\.(\d+)")
_TOOLKIT = re.compile(r"\bnvcc\b|cuda_home|CUDA_PATH", re.IGNORECASE)
_COMPILER_RAN = re.compile(r"compil\w+ failed|: error:", re.IGNORECASE)
_TVM_FFI_LIMIT = "0.1.12"


def no_device(failure: Failure, situation: Situation, operator: str) -> Diagnosis | None:
    if not _NO_DEVICE.search(failure.root.message):
        return None
    seen = situation.machine.why_no_gpu or "nvidia-smi does list a GPU"
    return Diagnosis(
        "no-device",
        f"CUDA sees no GPU ({seen}), and PaddleFleet asks for one as it is imported.",
        "Check nvidia-smi and CUDA_VISIBLE_DEVICES; start a container with its GPUs (docker run --gpus all).",
    )


def registered_twice(failure: Failure, situation: Situation, operator: str) -> Diagnosis | None:
    if not _TWICE.search(failure.root.message):
        return None
    tvm_ffi = situation.packages.get("apache-tvm-ffi")
    is_older = tvm_ffi and tvm_ffi.version and tvm_ffi.version < Version(_TVM_FFI_LIMIT)
    if "__ffi_" in failure.root.message and not is_older:
        return Diagnosis(
            "dependency-too-new",
            f"{tvm_ffi or 'apache-tvm-ffi'} registers a type attribute that TileLang's libraries register again.",
            situation.install(f"apache-tvm-ffi<{_TVM_FFI_LIMIT}"),
        )
    copies = situation.layout.holders(*OPERATORS[operator].libraries) if operator in OPERATORS else []
    where = f" It is in {' and '.join(copies)}." if len(copies) > 1 else ""
    return Diagnosis(
        "two-copies",
        f"Two copies of one native library were loaded into one process.{where}",
        "Keep one copy: uninstall the standalone library, one of the two PaddleFleet APIs, "
        "or another package that brings what the cause names.",
    )


def wrong_toolkit(failure: Failure, situation: Situation, operator: str) -> Diagnosis | None:
    if not _WRONG_TOOLKIT.search(failure.root.message):
        return None
    found = f" ({dotted(situation.machine.nvcc)})" if situation.machine.nvcc else ""
    return Diagnosis(
        "cuda-mismatch",
        f"The CUDA toolkit{found} is the wrong version for this library, framework or GPU.",
        "Install a toolkit that fits, set CUDA_HOME to it, and put $CUDA_HOME/bin first on PATH.",
    )


def unsupported_gpu(failure: Failure, situation: Situation, operator: str) -> Diagnosis | None:
    stated = _first_group(_NEEDS_GPU, failure.root.message)
    if not stated and not _WRONG_GPU.search(failure.root.message):
        return None
    # Code that imports a library itself names it only in the message.
    named = (entry for entry in OPERATORS.values() if any(name in failure.root.message for name in entry.libraries))
    wanted = OPERATORS.get(operator) or next(named, OPERATORS["deep_ep"])
    least, capability = int(stated or wanted.kernels[0]), situation.capability
    has = f"this GPU has {dotted(capability)}" if capability else "this host shows no GPU"
    meaning = f"The library holds no code for this GPU. It needs compute capability {least}.0 or more; {has}."
    if capability and capability[0] >= least:
        step = f"Rebuild it for this GPU, with {dotted(capability)} in its list of architectures."
    else:
        step = f"Use a GPU with compute capability {least}.0 or more, or do not use this library."
    return Diagnosis("unsupported-gpu", meaning, step)


def cuda_mismatch(failure: Failure, situation: Situation, operator: str) -> Diagnosis | None:
    message, cuda = failure.root.message, situation.cuda
    if _OLD_DRIVER.search(message):
        limit = situation.machine.driver_cuda
        runs = f"It runs CUDA up to {dotted(limit)}." if limit else "nvidia-smi finds no driver."
        meaning = f"The driver is too old for the CUDA version of this build. {runs}"
        return Diagnosis("cuda-mismatch", meaning, "Upgrade the driver, or install builds for an older CUDA version.")
    runtime = _CUDA_RUNTIME.fullmatch(_first_group(_NOT_FOUND, message))
    if runtime and cuda and int(runtime[1]) != cuda[0]:
        # The other build may have the same version.
        force = NEWEST.distribution in situation.packages
        operators = install_advice(NEWEST.distribution, cuda, situation.capability, force=force)
        return Diagnosis(
            "cuda-mismatch",
            f"The library was built for CUDA {runtime[1]}, and this environment has CUDA {dotted(cuda)}.",
            f"Replace it with a build for CUDA {dotted(cuda)}. For PaddleFleet: {operators}",
        )
    if _CUDA_SYMBOL.match(_first_group(_UNDEFINED, message)) or _OLD_CUDA_LIBRARY.search(message):
        return Diagnosis(
            "cuda-mismatch",
            "The CUDA library that was loaded is older than the one that this was built against.",
            "Take other CUDA folders off LD_LIBRARY_PATH, and install every wheel for the same CUDA version.",
            unsure=True,
        )
    return None


def abi_mismatch(failure: Failure, situation: Situation, operator: str) -> Diagnosis | None:
    for pattern, diagnosis in _OTHER_ABI.items():
        if re.search(pattern, failure.root.message):
            return diagnosis
    if _first_group(_NOT_FOUND, failure.root.message).startswith(("libc10", "libtorch")):
        return Diagnosis(
            "abi-mismatch",
            "The library was built against PyTorch, whose own libraries are not loaded.",
            "With Paddle, replace it with a build for Paddle. With PyTorch, install a CUDA build and import it first.",
        )
    return None


def undefined_symbol(failure: Failure, situation: Situation, operator: str) -> Diagnosis | None:
    symbol = _first_group(_UNDEFINED, failure.root.message)
    if not symbol:
        return None
    owner = origin(symbol)
    if owner == "C++ runtime":
        return _OLD_CXX_RUNTIME
    if owner is None:
        return Diagnosis(
            "abi-mismatch",
            "The doctor does not know which library should define this symbol, so the cause is not known.",
            "`c++filt SYMBOL` gives its name, and `ldd -r LIBRARY` the libraries that were searched for it.",
            unsure=True,
        )
    names = PADDLE_BUILDS if owner == "Paddle" else (*PADDLE_BUILDS, "torch")
    present = ", ".join(str(situation.packages[name]) for name in names if name in situation.packages) or "none is"
    return Diagnosis(
        "abi-mismatch",
        f"The library was built against another version of {owner} than is installed ({present}).",
        "Rebuild it against the installed framework, or install the framework version that it was built for.",
        unsure=True,
    )


def library_not_found(failure: Failure) -> str:
    """A pattern for the file name of the shared library that is missed, if one is."""
    return re.escape(_first_group(_NOT_FOUND, failure.root.message)).replace(r"\*", "[^/]*")


def missing_library(failure: Failure, situation: Situation, operator: str) -> Diagnosis | None:
    root = failure.root
    library = _first_group(_NOT_FOUND, root.message)
    # NVIDIA's wheels share the namespace package nvidia, so the error may name only that.
    if root.module in ("nvidia", "nvidia.nvshmem") and "nvidia.nvshmem" in " ".join([root.module, *root.frames[-1:]]):
        return Diagnosis(
            "missing-dependency", "The files of the NVSHMEM wheel are not there.", _nvshmem_advice(situation)
        )
    if not library:
        return None
    wanted = re.compile(f"/{library_not_found(failure)}$")
    if library.startswith(("libcuda.so", "libnvidia-")):
        step = "It comes with the NVIDIA driver. Install that, or start the container with its GPUs."
    elif shipped := next((entry for entry in situation.files if wanted.search(entry.path)), None):
        path = Path(shipped.path)
        there = f"{shipped.package} has it already. Add {path.parent} to LD_LIBRARY_PATH."
        step = there if path.exists() else situation.reinstall(shipped.package)
    elif library.startswith("libnvshmem"):
        step = _nvshmem_advice(situation)
    else:
        step = f"Install the package that ships {library}, or add its folder to LD_LIBRARY_PATH."
    return Diagnosis("missing-library", f"The dynamic loader cannot find {library}.", step)


def missing_toolkit(failure: Failure, situation: Situation, operator: str) -> Diagnosis | None:
    root = failure.root
    # DeepGEMM fails a bare `assert cuda_home is not None`, so only its line tells.
    evidence = root.message if root.message or not root.frames else root.frames[-1].partition(" in ")[2]
    if failure.ending or not _TOOLKIT.search(evidence) or _COMPILER_RAN.search(evidence):
        return None
    nvcc, step = situation.machine.nvcc, "Install the CUDA toolkit (the driver is not enough)"
    if nvcc:
        step = f"Use the toolkit of nvcc {dotted(nvcc)} ({situation.machine.nvcc_note}), which is installed"
    return Diagnosis(
        "missing-toolkit",
        "No working CUDA toolkit was found. PaddleFleet runs nvcc as it is imported, and DeepGEMM compiles with it.",
        f"{step}: set CUDA_HOME to it, and put $CUDA_HOME/bin on PATH.",
    )


def _nvshmem_advice(situation: Situation) -> str:
    """PaddleFleet's own requirement is best: for some CUDA versions it names Paddle's build of NVSHMEM."""
    owners = [situation.packages[name] for name in reversed(DISTRIBUTIONS) if name in situation.packages]
    for requirement in (entry for owner in owners for entry in owner.requires if "nvshmem" in entry.name):
        return situation.install(f"{requirement.name}{requirement.specifier}")
    if situation.cuda:
        return situation.install(f"nvidia-nvshmem-cu{situation.cuda[0]}")
    for name in (name for name in situation.packages if "nvidia-nvshmem" in name):
        return situation.reinstall(situation.packages[name])
    return "pip install nvidia-nvshmem-cu12 (or -cu13)"


def _first_group(pattern: re.Pattern[str], text: str) -> str:
    found = pattern.search(text)
    return next(filter(None, found.groups())) if found else ""
