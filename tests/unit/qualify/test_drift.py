"""What counts as a difference between a real package and its fake."""

import copy
from types import ModuleType

import pytest

from opmatrix.matrix.cells import REAL_CELLS
from opmatrix.qualify import drift
from opmatrix.qualify.drift import differences, signatures_of
from opmatrix.qualify.inside import look_at_fakes

OPS = "paddlefleet_ops"


@pytest.fixture(scope="module")
def fakes():
    return list(look_at_fakes(drift.candidates(REAL_CELLS["new"]), [9, 0]))


@pytest.fixture
def real(fakes):
    """The first fake, with all that a real package has in addition."""
    real = {**copy.deepcopy(fakes[0]), "capability": [9, 0]}
    seen = real["observation"]
    seen["modules"][f"{OPS}.deep_gemm.legacy"] = "deep_gemm.legacy"
    metadata = seen["metadata"][OPS]
    requires = [line.replace("nvidia-nvshmem-cu12", "paddle-nvidia-nvshmem-cu13") for line in metadata["requires"]]
    metadata.update(
        version="0.3.0", fake=False, files=["many.py"], requires=[*requires, "einops", "triton<1; extra == 'x'"]
    )
    real["signatures"]["deep_gemm[new]"]["fp4_gemm"] = ["a", "b"]
    return real


def failures(real, fakes):
    results = drift.drift_results(real, drift.closest(real, fakes), "real")
    return [line for result in results if result.status == "failed" for line in result.data["drift"]]


def test_what_a_real_package_has_in_addition_is_no_drift(real, fakes):
    assert failures(real, fakes) == []


def notes(real, fakes):
    results = drift.drift_results(real, drift.closest(real, fakes), "real")
    return [line for result in results for line in result.data.get("notes", [])]


def test_another_exception_type_is_drift(real, fakes):
    real["observation"]["roots"][OPS]["flash_mask"]["hasattr"] = "raises ImportError"
    real["observation"]["roots"][OPS]["deep_ep"]["import"] = "raises ImportError"
    assert failures(real, fakes) == [
        f"roots/{OPS}/flash_mask/hasattr: real 'raises ImportError' against fake 'raises RuntimeError'",
        f"roots/{OPS}/deep_ep/import: real 'raises ImportError' against fake 'deep_ep'",
    ]


def test_harmless_differences_are_reported_and_do_not_fail(real, fakes):
    seen = real["observation"]
    seen["metadata"][OPS]["requires"] = [
        "nvidia-cutlass-dsl[cu13]==4.8.1",
        "triton<3.9",
        "apache-tvm-ffi>=0.1.3,<0.1.12",
    ]
    del seen["modules"][f"{OPS}.deep_gemm.mega"], seen["modules"]["deep_gemm_cpp"]
    seen["installed"]["deep_gemm_cpp"] = seen["proxy_left_on"] = False
    seen["roots"][OPS]["deep_ep"]["import"] = seen["operators"]["deep_ep"]["name"] = f"{OPS}.deep_ep"
    real["signatures"]["deep_ep[new]"]["Buffer.low_latency_dispatch"].append("added=128")
    assert failures(real, fakes) == []
    reported = "\n".join(notes(real, fakes))
    for word in ("==4.8.1", "<3.9", "<0.1.12", "filelock", "mega", "deep_gemm_cpp", "proxy", "/name", "added=128"):
        assert word in reported


@pytest.mark.parametrize(("version", "failing"), [("0.3.0", 0), ("0.4.0.dev20260620+abc", 0), ("0.4.0", 4)])
def test_a_build_may_lack_only_what_is_younger_than_it(real, fakes, version, failing):
    real["observation"]["metadata"][OPS]["version"] = version
    gemm, ep = (real["signatures"][f"{name}[new]"] for name in ("deep_gemm", "deep_ep"))
    del gemm["fp8_fp4_gemm_nt"], gemm["SymmBuffer.__init__"], ep["Buffer.low_latency_query_mask_buffer"]
    gemm["fp8_gemm_nt"] = [each for each in gemm["fp8_gemm_nt"] if not each.startswith("recipe_")]
    gemm["m_grouped_fp8_gemm_nt_contiguous"][3] = "m_indices"
    assert len(failures(real, fakes)) == failing
    assert len(notes(real, fakes)) == 5 - failing

    del gemm["fp8_gemm_nn"]
    ep["Buffer.combine"].remove("async_finish=False")
    assert len(failures(real, fakes)) == failing + 2


def test_a_late_release_is_held_to_the_late_fake(fakes):
    late = {**next(fake for fake in fakes if "late" in fake["distributions"][-1]), "capability": [9, 0]}
    assert late["observation"]["operators"]["flashmask_attention"]["provider"] == "new"
    chosen = drift.closest(late, fakes)["distributions"]
    assert {result.status for result in drift.import_results(late, chosen, "real")} == {"passed"}
    wrong = [
        result for result in drift.import_results(late, fakes[0]["distributions"], "real") if result.status == "failed"
    ]
    assert [result.summary for result in wrong] == ["expected none, found new"]


def test_the_fakes_show_their_signatures_and_not_their_imports(fakes):
    gemm, ep = (fakes[0]["signatures"][f"{name}[new]"] for name in ("deep_gemm", "deep_ep"))
    assert gemm["fp8_gemm_nt"][:4] == ["a", "b", "d", "c=None"]
    assert ep["Buffer.dispatch"][:2] == ["self", "x"]
    assert "BaseBuffer.capture" not in fakes[0]["signatures"]["deep_ep[paddle]"]
    assert not {"Any", "import_module"} & {name.partition(".")[0] for name in gemm}


def library(**members):
    module = ModuleType("library")
    vars(module).update(members)
    return signatures_of(module)


def native(docstring):
    """As pybind11 makes them: no signature, but a docstring."""
    return type("Native", (), {"__call__": None, "__signature__": "none", "__doc__": docstring})()


@pytest.mark.parametrize(
    ("fake", "real", "alike"),
    [
        (
            lambda a, c=None, dims="nk": 0,
            native("f(a: tuple[paddle::Tensor, T], c: Optional[T] = None, dims: str = 'nk') -> None"),
            True,
        ),
        (lambda recipe=(1, 1, 128): 0, native("f(recipe: std::tuple<int, int, int> = (1, 1, 128)) -> None"), True),
        (lambda count: 0, native("f(arg0: int) -> None"), True),
        (lambda a, *rest, **more: 0, lambda a, b, c=1: 0, True),
        (lambda a, b: 0, native("f(*args, **kwargs)\nOverloaded function."), True),
        (lambda a=object(): 0, lambda a=object(): 0, True),  # noqa: B008
        (lambda a, grouped_layout: 0, native("f(a: T, m_indices: T) -> None"), False),
        (lambda count: 0, native("f(arg0: int, arg1: int) -> None"), False),
        (lambda a, causal=False: 0, lambda a, causal=True: 0, False),
        (lambda a, b=1: 0, lambda a, *, b=1: 0, False),
        (lambda a, *, b=1: 0, lambda a, *, group=None, b=1: 0, True),
        (lambda a, b=1: 0, lambda a, b=1, c=2, *rest, **more: 0, True),
        (lambda a, *, b=1, c=2: 0, lambda a, c=2, b=1.0: 0, True),
        (lambda a, b: 0, lambda a, b=1: 0, True),
        (lambda self, a, *, b=1: 0, lambda self, *rest, **more: 0, True),
        (lambda a, b=1: 0, lambda a, c=2, b=1: 0, False),
        (lambda a, b: 0, lambda b, a: 0, False),
        (lambda a, b=1: 0, lambda a, b: 0, False),
        (lambda a, b=1: 0, lambda a: 0, False),
        (lambda a, *, b=1: 0, lambda a: 0, False),
        (lambda a, *, b=1: 0, lambda a, *, b=1, c: 0, False),
        (lambda a: 0, lambda a, b, *rest: 0, False),
    ],
)
def test_signatures(fake, real, alike):
    assert bool(list(differences(library(f=fake), library(f=real)))) is not alike


def test_a_name_that_is_loaded_on_first_use_is_found():
    def load(name):
        return {"f": lambda a: 0}[name]

    assert library(__all__=["f", "broken"], __getattr__=load) == {"f": ["a"]}


def test_a_method_that_the_real_class_lacks():
    fake, real = type("Buffer", (), {"destroy": lambda self: None}), type("Buffer", (), {})
    assert list(differences(library(Buffer=fake), library(Buffer=real))) == [
        "Buffer.destroy: the real package has no such name"
    ]
