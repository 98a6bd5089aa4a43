"""Kinds, not single messages: other wordings of each failure, as the libraries behind them print them."""

import pytest

from opmatrix.doctor.diagnosis import diagnose
from opmatrix.doctor.evidence import Failure, Link
from opmatrix.doctor.indexes import index_for, install_advice
from opmatrix.doctor.layout import Layout
from opmatrix.doctor.packages import OURS, by_name, installed
from opmatrix.doctor.situation import Situation
from opmatrix.matrix.machine import Machine
from staged import Site

NOT_FOUND = ": cannot open shared object file: No such file or directory"


def situation(packages=None):
    return Situation(Machine(driver_cuda=(12, 9)), packages or {}, Layout.of_files([]), (12, 9), (9, 0))


@pytest.mark.parametrize(
    ("error", "kind", "next_step"),
    [
        (f"ImportError: libcuda.so.1{NOT_FOUND}", "missing-library", "NVIDIA driver"),
        (f"OSError: libibverbs.so.1{NOT_FOUND}", "missing-library", "ships libibverbs.so.1"),
        (f"ImportError: libcudart.so.12{NOT_FOUND}", "missing-library", "ships libcudart.so.12"),
        (f"ImportError: libcudart.so.13{NOT_FOUND}", "cuda-mismatch", "build for CUDA 12.9"),
        ("FileNotFoundError: Could not locate 'libnvshmem_host.so.*' within x", "missing-library", "nvshmem-cu12"),
        ("ImportError: a.so: undefined symbol: __nvJitLinkComplete_12_4", "cuda-mismatch", "LD_LIBRARY_PATH"),
        ("ImportError: a.so: undefined symbol: ncclCommRegister", "cuda-mismatch", "LD_LIBRARY_PATH"),
        ("OSError: CUDA error(35), CUDA driver version is insufficient", "cuda-mismatch", "Upgrade the driver"),
        ("ImportError: a.so: undefined symbol: _ZN3phi11DenseTensorC1Ev", "abi-mismatch", "installed framework"),
        ("ImportError: libstdc++.so.6: version `GLIBCXX_3.4.32' not found", "abi-mismatch", "libstdc++"),
        ("ValueError: numpy.dtype size changed, may indicate binary incompatibility", "abi-mismatch", "NumPy"),
        ("ImportError: a.so: undefined symbol: _PyThreadState_UncheckedGet", "abi-mismatch", "this Python"),
        ("RuntimeError: no kernel image is available for execution", "unsupported-gpu", "Rebuild it for this GPU"),
        ("RuntimeError: x.flash_mask not supported: needs capability 10", "unsupported-gpu", "10.0 or more"),
        ("CalledProcessError: Command '['nvcc', '--version']' returned 1", "missing-toolkit", "CUDA_HOME"),
        ("OSError: CUDA_HOME environment variable is not set.", "missing-toolkit", "CUDA_HOME"),
        ("AttributeError: module 'paddle.compat' has no attribute 'enable_torch_proxy'", "dependency-too-new", "3.3.*"),
        ("ModuleNotFoundError: No module named 'triton'", "missing-dependency", "pip install triton"),
        ("ModuleNotFoundError: No module named 'paddle'", "missing-dependency", "cu129/ paddlepaddle-gpu"),
        ("ModuleNotFoundError: No module named 'deep_ep'", "missing-dependency", "cu129/ paddlefleet-ops"),
        ("ModuleNotFoundError: No module named 'myap'", "missing-dependency", "Check the spelling"),
        ("ModuleNotFoundError: No module named 'deep_ep_cpp'", "incomplete-install", "Reinstall"),
        ("ModuleNotFoundError: No module named 'torch'", "torch-proxy", "enable_compat"),
        ("ModuleNotFoundError: No module named 'paddlefleet.ops'", "ops-not-installed", "--index-url"),
        ("RuntimeError: Cannot load cudnn shared library.", "missing-library", "ships cudnn"),
        (f"ImportError: libc10_cuda.so{NOT_FOUND}", "abi-mismatch", "build for Paddle"),
        ("ImportError: /lib/libnvshmem_host.so.3: version `NVSHMEM' not found", "cuda-mismatch", "LD_LIBRARY_PATH"),
        ("RuntimeError: forward compatibility was attempted on non supported HW", "cuda-mismatch", "the driver"),
        ("RuntimeError: The detected CUDA version (13.0) mismatches the version", "cuda-mismatch", "toolkit"),
        ("RuntimeError: nvcc fatal   : Unsupported gpu architecture 'compute_100a'", "cuda-mismatch", "toolkit"),
        ("AssertionError: NVCC version should be >= 12.3", "cuda-mismatch", "toolkit"),
        ("RuntimeError: NVCC compilation failed: k.cu(1): error: no such name", "unknown", "innermost frame"),
        ("AssertionError: only supports Blackwell (sm_100), got sm_90", "unsupported-gpu", "10.0 or more"),
        ("RuntimeError: moe requires GPU compute capability >= 10.0", "unsupported-gpu", "10.0 or more"),
        ("RuntimeError: CUDA error: invalid device function", "unsupported-gpu", "Rebuild it for this GPU"),
        ("RuntimeError: flag 'x' was defined more than once", "two-copies", "Keep one copy"),
        (
            "ImportError: tokenizers>=0.21,<0.22 is required, but found 0.19",
            "dependency-version",
            "meets the requirement",
        ),
        ("RuntimeError: this requires triton >= 3.2", "dependency-version", "meets the requirement"),
        ("TypeError: jit() got an unexpected keyword argument 'a'", "dependency-version", "released with"),
        ("ZeroDivisionError: division by zero", "unknown", "innermost frame"),
    ],
)
def test_an_exception(error, kind, next_step):
    diagnosis = diagnose(Failure([Link("ImportError", "a wrapper"), Link(*error.split(": ", 1))]), situation())
    assert diagnosis.kind == kind
    assert next_step in diagnosis.next_step


@pytest.mark.parametrize(
    ("failure", "kind"),
    [
        (Failure(ending="was killed by SIGKILL"), "killed"),
        (Failure(ending="was killed by SIGILL"), "unsupported-cpu"),
        (Failure(ending="was killed by SIGSEGV", output="nvcc is fine"), "crash"),
        (Failure(ending="was killed by SIGSEGV", output=f"WARNING: no FA3: libfa3.so{NOT_FOUND}"), "crash"),
        (Failure(ending="exited with status 127", output="symbol lookup error: undefined symbol: f"), "abi-mismatch"),
        (Failure(ending="hung", hung=True, stack='File "/lib/filelock/_api.py", line 3 in acquire'), "stale-lock"),
        (Failure(ending="hung", hung=True, stack='File "/sherlock/blocker.py", line 3 in unblock'), "hang"),
    ],
)
def test_an_ending(failure, kind):
    assert diagnose(failure, situation()).kind == kind


@pytest.mark.parametrize(
    ("version", "kind"),
    [("4.2.1", "dependency-too-old"), ("4.6.0", "dependency-too-new")],
)
def test_the_pins_tell_too_old_from_too_new(tmp_path, version, kind):
    site = Site(tmp_path)
    site.distribution("flash_mask", "4.0", "nvidia-cutlass-dsl==4.4.1")
    site.distribution("nvidia-cutlass-dsl", version)
    failure = Failure([Link("AttributeError", "module 'cutlass.cute.core' has no attribute 'ThrMma'")])
    diagnosis = diagnose(failure, situation(by_name(installed([str(tmp_path)]))))
    assert diagnosis.kind == kind
    assert "nvidia-cutlass-dsl==4.4.1" in diagnosis.next_step


@pytest.mark.parametrize("cuda", [None, (11, 8), (12, 9)])
@pytest.mark.parametrize("name", sorted({*OURS, "paddle-nvidia-nvshmem-cu12", "flash_mask>=4"} - {"paddlepaddle"}))
def test_no_real_name_is_advised_bare(name, cuda):
    advice = install_advice(name, cuda)
    assert "pip install" not in advice or "--index-url https://www.paddlepaddle.org.cn/" in advice


@pytest.mark.parametrize(
    ("cuda", "capability", "nightly", "ending"),
    [
        ((12, 8), (9, 0), False, "stable/cu126/"),
        ((12, 8), (10, 0), False, "stable/cu129/"),
        ((13, 2), (9, 0), False, "stable/cu130/"),
        ((13, 2), (9, 0), True, "nightly/cu132/"),
    ],
)
def test_the_index_follows_cuda(cuda, capability, nightly, ending):
    assert index_for(cuda, capability, nightly=nightly).endswith(ending)
