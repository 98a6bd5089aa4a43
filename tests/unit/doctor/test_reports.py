"""Failures that people have reported, each staged as a small broken install."""

import shutil
import subprocess
import sys
import sysconfig

import pytest

NEW = ("paddlefleet", "paddlefleet-ops+flash_mask")
OLD = ("paddlefleet-old+flash_mask",)
INDEX = "--index-url https://www.paddlepaddle.org.cn/packages/stable/cu129/"


@pytest.fixture
def native(site, tmp_path):
    """Builds a real shared library, so that the error is the dynamic loader's own."""
    if shutil.which("cc") is None or not sysconfig.get_platform().startswith("linux"):
        pytest.skip("needs Linux and a C compiler")

    def compile_(target, source, *options):
        subprocess.run(
            ["cc", "-shared", "-fPIC", "-xc", "-", "-xnone", "-o", target, *options],
            input=source,
            text=True,
            check=True,
        )

    def native(module, symbol, library=None):
        options = []
        if library:
            options = [tmp_path / "elsewhere.so", "-Wl,--no-as-needed"]
            compile_(options[0], f"void {symbol}(void) {{}}", f"-Wl,-soname,{library}")
        (site.folder / f"{module}.py").unlink()
        compile_(site.folder / f"{module}.so", f"void {symbol}(void); void use(void) {{ {symbol}(); }}", *options)

    return native


def says(result, kind, cause, next_step):
    assert (result.status, result.data.get("kind")) == ("failed", kind), result.detail
    assert cause in result.data["cause"]
    assert next_step in result.data["next_step"]


def test_unbound_name_after_a_failed_fa4_import(site, doctor):
    """https://github.com/PaddlePaddle/FastDeploy/pull/7819"""
    site.fakes(*NEW)
    site.prepend("paddlefleet_ops/flash_mask/cute/__init__.py", "import cutlass")
    site.write(
        "engine.py",
        """
        def choose():
            try:
                from paddlefleet_ops.flash_mask.cute.interface import flashmask_attention as fa4
            except ImportError:
                pass
            return fa4
        choose()
        """,
    )
    results = doctor("engine")
    says(results["import/engine"], "hidden-error", "No module named 'cutlass'", "nvidia-cutlass-dsl==4.4.1")
    assert "UnboundLocalError" in results["import/engine"].detail
    assert "flash_mask.cute: ModuleNotFoundError" in results["import/engine"].detail
    says(results["flashmask_attention/new"], "missing-dependency", "'cutlass'", "nvidia-cutlass-dsl==4.4.1")
    assert results["deep_gemm/new"].status == "passed"


@pytest.mark.parametrize(
    ("installed", "code", "asked", "there"),
    [
        (OLD, "import paddlefleet_ops.deep_ep", "paddlefleet_ops (the new API)", "old API at paddlefleet.ops"),
        (NEW, "import paddlefleet.ops.deep_ep", "paddlefleet.ops (the old API)", "new API at paddlefleet_ops"),
        (NEW, "from paddlefleet import ops", "paddlefleet.ops (the old API)", "new API at paddlefleet_ops"),
    ],
)
def test_code_asks_for_the_other_layout(site, doctor, installed, code, asked, there):
    """https://github.com/PaddlePaddle/FastDeploy/pull/7873"""
    site.fakes(*installed)
    site.write("engine.py", code)
    result = doctor("engine")["import/engine"]
    says(result, "wrong-layout", "paddlefleet", "opmatrix.load")
    assert asked in result.detail
    assert there in result.detail


def test_missing_ops_wheel_behind_a_lazy_import(site, doctor):
    """https://github.com/PaddlePaddle/PaddleFormers/issues/4778"""
    site.fakes("paddlefleet")
    site.write(
        "formers.py",
        """
        try:
            import paddlefleet_ops
        except ImportError as error:
            raise ModuleNotFoundError("Could not import module 'AutoConfig'.") from error
        """,
    )
    results = doctor("formers")
    says(results["import/formers"], "ops-not-installed", "'paddlefleet_ops'", f"{INDEX} paddlefleet-ops")
    assert "AutoConfig" in results["import/formers"].detail
    says(results["layout"], "ops-not-installed", "paddlefleet is installed", f"{INDEX} paddlefleet-ops")


def test_abort_on_a_type_attribute_registered_twice(site, doctor):
    """https://github.com/PaddlePaddle/PaddleFleet/pull/1184"""
    site.fakes(*NEW)
    site.distribution("apache-tvm-ffi", "0.1.12")
    site.write(
        "tilelang.py",
        r"""
        import os
        os.write(2, b"terminate called after throwing an instance of 'tvm::ffi::Error'\n")
        os.write(2, b"  what():  TypeAttr `__ffi_repr__` is already registered for type index 130.\n")
        os.abort()
        """,
    )
    site.prepend("paddlefleet_ops/__init__.py", "import tilelang")
    results = doctor()
    says(results["ops/new"], "dependency-too-new", "SIGABRT", "apache-tvm-ffi<0.1.12")
    assert "`__ffi_repr__` is already registered" in results["ops/new"].data["cause"]
    assert 'tilelang.py", line 5' in results["ops/new"].detail
    assert results["deep_ep/new"].summary == "not tried: ops/new failed first"


def test_transformers_takes_the_proxy_for_torch(site, doctor):
    """https://github.com/PaddlePaddle/PaddleFleet/pull/1737"""
    site.fakes(*NEW)
    site.write(
        "transformers/__init__.py",
        """
        import sys
        if "torch" in sys.modules:
            def shard(model: Module): ...
        """,
    )
    site.write("trainer.py", "import paddle\npaddle.enable_compat()\nimport torch")
    results = doctor("trainer,transformers", "transformers,trainer")
    says(results["import/trainer,transformers"], "torch-proxy", "'Module' is not defined", "Import transformers before")
    assert "on for every module" in results["import/trainer,transformers"].detail
    assert results["import/transformers,trainer"].status == "passed"


def test_a_root_handler_leaks_logs(site, doctor):
    """https://github.com/PaddlePaddle/FastDeploy/pull/6528"""
    site.fakes(*OLD)
    # The root logger has a handler by now, so the fake's own logging call adds none.
    site.prepend("paddlefleet/ops/__init__.py", "import logging\nlogging.root.addHandler(logging.StreamHandler())")
    result = doctor()["ops/old"]
    assert result.status == "passed"
    sonicmoe = "quack, sonicmoe, " if sys.version_info >= (3, 12) else ""
    assert result.data["effects"] == [
        "adds a StreamHandler to the root logger",
        f"leaves Paddle's torch proxy on for deep_ep, deep_gemm, {sonicmoe}triton",
    ]


@pytest.mark.parametrize("host", ["sm90", "cpu"])
def test_undefined_c10_symbol(site, doctor, native, host):
    """https://github.com/deepseek-ai/DeepGEMM/issues/142"""
    site.fakes("deep-gemm")
    native("deep_gemm_cpp", "_ZN3c104cuda20getCurrentCUDAStreamEa")
    says(doctor(host=host)["deep_gemm/standalone"], "abi-mismatch", "undefined symbol: _ZN3c10", "Rebuild it against")


def test_built_for_an_unsupported_gpu(site, doctor, native):
    """https://github.com/deepseek-ai/DeepEP/issues/429"""
    site.fakes("deep-ep")
    native("deep_ep_cpp", "__cudaRegisterLinkedBinary_1a2b3c4d_9_layout_cu")
    result = doctor(host="sm80")["deep_ep/standalone"]
    says(result, "unsupported-gpu", "__cudaRegisterLinkedBinary", "compute capability 9.0 or more")
    assert "this GPU has 8.0" in result.detail


@pytest.mark.parametrize(
    ("installed", "folder", "step", "advice"),
    [
        (NEW, "paddlefleet_ops/", "ops/new", "nvidia-nvshmem-cu12<3.5,>=3.3.9"),
        # This one only logs the error, and later fails for want of torch.
        (("paddlefleet-early",), "paddlefleet/ops/", "deep_ep/old", "nvidia-nvshmem-cu12"),
        (("deep-ep",), "", "deep_ep/standalone", "pip install nvidia-nvshmem-cu12"),
    ],
)
def test_libnvshmem_not_found(site, doctor, native, installed, folder, step, advice):
    """https://github.com/karpathy/nanochat/issues/183"""
    site.fakes(*installed)
    native(f"{folder}deep_ep_cpp", "nvshmem_init", library="libnvshmem_host.so.333")
    says(doctor()[step], "missing-library", "libnvshmem_host.so.333: cannot open", advice)


def test_bare_assertion_without_cuda_home(site, doctor):
    """https://github.com/sgl-project/sglang/issues/13468"""
    site.write("deep_gemm/__init__.py", "cuda_home = None\nassert cuda_home is not None")
    result = doctor()["deep_gemm/standalone"]
    says(result, "missing-toolkit", "assert cuda_home is not None", "set CUDA_HOME")
    assert "PATH" in result.data["next_step"]


def test_hang_on_a_stale_lock(site, doctor):
    """https://github.com/flashinfer-ai/flashinfer/issues/2071"""
    site.write("file_baton.py", "import time\ndef wait():\n    while True:\n        time.sleep(0.1)")
    site.write("flashinfer.py", "import file_baton\nfile_baton.wait()")
    result = doctor("flashinfer", timeout=4)["import/flashinfer"]
    says(result, "stale-lock", "still running", "delete the stale lock file")
    assert 'file_baton.py", line 4 in wait' in result.detail
    assert 'flashinfer.py", line 2' in result.detail
