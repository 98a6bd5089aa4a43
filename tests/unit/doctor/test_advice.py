"""No advice is to install what is installed."""

import pytest

FORCE = "pip install --force-reinstall --no-deps"
INDEX = "--index-url https://www.paddlepaddle.org.cn/packages"
NOT_FOUND = ": cannot open shared object file"
NO_MODULE = "ModuleNotFoundError: No module named"


@pytest.mark.parametrize(
    ("installed", "error"),
    [
        ("nvidia-cutlass-dsl 4.4.1", "AttributeError: module 'cutlass.cute' has no attribute 'ThrMma'"),
        ("paddlepaddle 3.3.1", "AttributeError: module 'paddle' has no attribute 'enable_compat'"),
        ("paddlepaddle-gpu 3.3.0", "AttributeError: module 'paddle.compat' has no attribute 'enable_torch_proxy'"),
        ("triton 3.3", "RuntimeError: this requires triton >= 3.2, but found triton==3.1"),
    ],
)
def test_where_the_right_version_fails_the_doctor_does_not_know(site, explain, installed, error):
    site.distribution("flash_mask", "4.0", "nvidia-cutlass-dsl==4.4.1")
    site.distribution(*installed.split())
    diagnosis = explain(error)
    assert "does not know" in diagnosis.meaning
    assert installed in diagnosis.meaning
    assert "install" not in diagnosis.next_step.lower()


@pytest.mark.parametrize("demand", ["triton >= 3.4", "triton>=3.2 and einops>=0.8", "triton>=3.0.x"])
def test_a_demand_that_is_not_met_stands(site, explain, demand):
    site.distribution("triton", "3.3")
    assert "meets the requirement" in explain(f"RuntimeError: this requires {demand}").next_step


@pytest.mark.parametrize(
    ("installed", "error", "advice"),
    [
        ("triton 3.3", f"{NO_MODULE} 'triton'", f"{FORCE} triton==3.3"),
        ("triton 3.3+git1", f"{NO_MODULE} 'triton'", f"not by name from the default index: {FORCE} SOURCE"),
        ("deep-ep 1.2", f"{NO_MODULE} 'deep_ep_cpp'", f"never by name from the default index: {FORCE} FILE"),
        ("nvidia-nvshmem-cu12 3.4", f"OSError: libnvshmem_host.so.3{NOT_FOUND}", f"{FORCE} nvidia-nvshmem-cu12==3.4"),
        ("paddlefleet-ops 0.3", f"{NO_MODULE} 'paddlefleet_ops'", f"{INDEX}/stable/cu129/ paddlefleet-ops==0.3"),
        ("paddlefleet-ops 0.4.dev1", f"{NO_MODULE} 'paddlefleet_ops'", "nightly/cu129/ paddlefleet-ops==0.4.dev1"),
        ("paddlefleet-ops 0.3", f"OSError: libcudart.so.13{NOT_FOUND}", f"{INDEX}/stable/cu129/ paddlefleet-ops"),
    ],
)
def test_a_reinstall_is_forced(site, explain, installed, error, advice):
    site.distribution(*installed.split())
    step = explain(error).next_step
    assert FORCE in step
    assert step.endswith(advice)


def test_a_package_from_a_checkout_is_not_advised_by_name(site, explain):
    site.distribution("engine", "1")
    site.write("engine-1.dist-info/direct_url.json", "{}")
    assert "from where it came" in explain(f"{NO_MODULE} 'engine'").next_step


@pytest.mark.parametrize("module", ["deep_ep", "paddlefleet_ops.ops"])
def test_operators_that_are_there_are_only_to_be_loaded(site, explain, module):
    site.install("paddlefleet-ops", "0.3", {"paddlefleet_ops/__init__.py": "", "paddlefleet_ops/deep_ep.py": ""})
    step = explain(f"{NO_MODULE} '{module}'").next_step
    assert "opmatrix.load" in step
    assert "install" not in step


def test_a_library_that_is_installed_needs_only_its_folder(site, explain):
    site.install("nvidia-nvshmem-cu12", "3.4", {"nvidia/nvshmem/lib/libnvshmem_host.so.3": ""})
    step = explain(f"OSError: libnvshmem_host.so.3{NOT_FOUND}").next_step
    assert f"Add {site.folder}/nvidia/nvshmem/lib to LD_LIBRARY_PATH" in step
