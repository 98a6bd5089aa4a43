"""The fakes have the real packages' names, release by release, and say which of them they do not model."""

import importlib
import importlib.metadata
import os
import sys
from operator import attrgetter
from types import SimpleNamespace

import paddle
import pytest

import opmatrix
from opmatrix.matrix.marks import identify
from opmatrix.testing import inject, is_fake

# Each release's cell, fault and root.
RELEASES = {
    "early": ("old", "early-old-api", "paddlefleet.ops"),
    "old": ("old", None, "paddlefleet.ops"),
    "transitional": ("new", "transitional-layout", "paddlefleet_ops.ops"),
    "new": ("new", None, "paddlefleet_ops"),
    "late": ("new", "late-new-api", "paddlefleet_ops"),
    "flashmask": ("new", "flashmask", "paddlefleet_ops"),
}
# From each library to its flag.
FLAGS = {
    "sonicmoe": "is_sonic_moe_available",
    "hybrid_ep": "is_hybrid_ep_available",
    "cudnn": "is_cudnn_frontend_available",
    "flash_mla": "is_flash_mla_available",
    "fast_hadamard_transform": "is_fast_hadamard_transform_available",
    "deep_select": "is_deep_select_available",
}
NEED_PYTHON_312 = {"sonicmoe", "cudnn"}
AMPERE_ON, HOPPER_ON = ("sm80", "sm90", "sm100"), ("sm90", "sm100")
NEW_GATES = {"sonicmoe": ("sm100",), "hybrid_ep": HOPPER_ON, "cudnn": AMPERE_ON}
# The hosts on which each library loads.
GATES = {
    "early": {"sonicmoe": ("sm90",)},
    "old": {"sonicmoe": HOPPER_ON},
    "transitional": {"sonicmoe": ("sm90",)},
    "new": NEW_GATES,
    "late": {**NEW_GATES, "flash_mla": HOPPER_ON, "fast_hadamard_transform": AMPERE_ON, "deep_select": ("sm100",)},
}
GATES["flashmask"] = {**GATES["late"], "sonicmoe": HOPPER_ON, "deep_select": HOPPER_ON}


def entered(release, host="sm100"):
    cell, fault, _ = RELEASES[release]
    return inject(cell, host, fault) if fault else inject(cell, host)


def root_of(release):
    return importlib.import_module(RELEASES[release][2])


def refusal(function):
    """The name that the error gives."""
    from opmatrix_fakes.unmodelled import NotModelled

    with pytest.raises(NotModelled) as caught:
        function(None, keyword=None)
    return caught.value.what


@pytest.mark.parametrize("python", [(3, 11), (3, 12)], ids=["py311", "py312"])
@pytest.mark.parametrize("host", AMPERE_ON)
@pytest.mark.parametrize("release", RELEASES)
def test_a_library_loads_behind_its_flag_or_is_blocked(release, host, python, monkeypatch):
    with entered(release, host):
        from opmatrix_fakes import fleet

        monkeypatch.setattr(fleet, "sys", SimpleNamespace(**{**vars(sys), "version_info": python}))
        root = root_of(release)
        assert {library for library, flag in FLAGS.items() if hasattr(root, flag)} == set(GATES[release])
        for library, hosts in GATES[release].items():
            name = f"{root.__name__}.{library}"
            loads = host in hosts and (python == (3, 12) or library not in NEED_PYTHON_312)
            assert getattr(root, FLAGS[library])() is loads
            if loads:
                assert getattr(root, library).__name__ == library
                assert refusal(importlib.import_module(f"{name}.deep.inside").kernel) == f"{name}.deep.inside.kernel"
            else:
                with pytest.raises(RuntimeError, match=f"{name} not supported: needs"):
                    importlib.import_module(f"{name}.deep.inside")


def test_hybrid_ep_needs_a_recent_toolkit():
    with inject("new"):
        from opmatrix_fakes import machine

        machine.cuda_version = lambda: (12, 6)
        root = root_of("new")
        assert (root.is_deep_ep_available(), root.is_hybrid_ep_available()) == (True, False)
        with pytest.raises(RuntimeError, match=r"CUDA >= 12\.9\. Current version: 12\.6"):
            hasattr(root, "hybrid_ep")


@pytest.mark.parametrize("release", RELEASES)
def test_a_cpu_build_has_no_library_and_no_custom_op(release):
    with entered(release, "cpu"):
        root = root_of(release)
        assert [getattr(root, FLAGS[library])() for library in GATES[release]] == [False] * len(GATES[release])
        assert not hasattr(root, "fuse_stack_fp8_quant")
        with pytest.raises(ModuleNotFoundError):
            importlib.import_module("paddlefleet_ops._extensions.ops")


@pytest.mark.parametrize(
    ("name", "releases"),
    [
        ("fuse_stack_fp8_quant", set(RELEASES)),
        ("rr_attn_estimate_triton_func", set(RELEASES)),
        ("fused_swiglu_probs_bwd", {"new", "late", "flashmask"}),
        ("w4a8_quantize_1x32", {"late", "flashmask"}),
        ("fused_swiglu_bwd", {"early", "old", "transitional", "new"}),
        ("fuse_stack_fp4_quant", set()),
    ],
)
def test_a_custom_op_is_on_the_roots_that_have_it(name, releases):
    for release in RELEASES:
        with entered(release, "sm80"):
            root = root_of(release)
            assert hasattr(root, name) is (release in releases)
            if release in releases:
                assert refusal(getattr(root, name)) == f"{root.__name__}.{name}"


@pytest.mark.parametrize("release", RELEASES)
def test_triton_ops_lay_under_the_root_for_two_releases(release):
    with entered(release):
        name = f"{root_of(release).__name__}.triton_ops"
        if release in ("old", "transitional"):
            assert refusal(importlib.import_module(name).MoETopkFusion.apply) == f"{name}.MoETopkFusion.apply"
        else:
            with pytest.raises(ModuleNotFoundError):
                importlib.import_module(name)


@pytest.mark.parametrize("release", ["transitional", "new", "late", "flashmask"])
def test_the_packages_own_modules_import(release):
    with entered(release):
        from paddlefleet_ops._extensions import ops
        from paddlefleet_ops._extensions.flashmask.block_mask_utils import find_blocks_topp
        from paddlefleet_ops.version import __version__

        assert __version__ == importlib.metadata.version("paddlefleet-ops")
        assert refusal(ops.tokens_zip_prob) == "paddlefleet_ops._extensions.ops.tokens_zip_prob"
        assert refusal(find_blocks_topp).endswith("flashmask.block_mask_utils.find_blocks_topp")
        assert not hasattr(ops, "tokens_zip_nothing")
        assert importlib.import_module(f"{root_of(release).__name__}.utils").get_cuda_version() == (12, 9)


def test_a_class_of_another_library_can_be_a_base_and_an_annotation():
    with inject("new"):
        from paddlefleet_ops.hybrid_ep import HybridEPBuffer

        class Mine(HybridEPBuffer):
            spare: HybridEPBuffer | None

        assert not isinstance(object(), HybridEPBuffer)
        assert refusal(Mine) == "paddlefleet_ops.hybrid_ep.HybridEPBuffer"


def test_what_lies_beside_the_operators_is_a_fake_but_no_operator():
    with inject("new"):
        root = root_of("new")
        buffer = importlib.import_module("paddlefleet_ops.hybrid_ep.buffer")
        beside = [root.fuse_stack_fp8_quant, root.utils, root.hybrid_ep, root.hybrid_ep.deep_ep, buffer, buffer.Buffer]
        assert [(is_fake(value), identify(value)) for value in beside] == [(True, None)] * len(beside)
        with pytest.raises(ModuleNotFoundError):
            importlib.import_module("paddlefleet_ops.hybrid_ep.deep_gemm")


def test_the_other_libraries_leave_with_the_cell(monkeypatch):
    monkeypatch.delenv("HYBRID_EP_SKIP_DEEP_EP", raising=False)
    finders = list(sys.meta_path)
    with inject("new"):
        importlib.import_module("paddlefleet_ops.hybrid_ep.buffer")
        assert os.environ["HYBRID_EP_SKIP_DEEP_EP"] == "1"
    assert (sys.meta_path, os.environ.get("HYBRID_EP_SKIP_DEEP_EP")) == (finders, None)
    assert not [name for name in sys.modules if "hybrid_ep" in name]


@pytest.mark.parametrize("provider", ["old", "new", "standalone"])
@pytest.mark.parametrize(
    ("operator", "paths"),
    [
        (
            "deep_gemm",
            "cublaslt_gemm_nt fp8_mqa_logits per_token_cast_to_fp4 utils.math.transpose_packed_fp4 SymmBuffer "
            "get_theoretical_mk_alignment_for_contiguous_layout init_dist testing.calc_diff testing.bench "
            "testing.numeric.count_bytes legacy.a_fused_k_grouped_bf16_gemm_tn_contiguous_tl",
        ),
        ("deep_ep", "Buffer.low_latency_query_mask_buffer utils.check_nvlink_connections"),
    ],
    ids=["deep_gemm", "deep_ep"],
)
def test_an_operators_unmodelled_function_names_itself_and_its_provider(operator, paths, provider):
    with inject("both", fault="standalone-beside"):
        library = opmatrix.load(operator, order=[provider])
        for path in paths.split():
            function = attrgetter(path)(library)
            what = refusal(function).split(".")
            assert (what[0], what[-1]) == (operator, path.split(".")[-1])
            assert identify(function) == (operator, provider)


def test_an_operators_submodules_import_under_the_root():
    with inject("new"):
        from paddlefleet_ops import deep_ep, deep_gemm
        from paddlefleet_ops.deep_ep.utils import EventOverlap
        from paddlefleet_ops.deep_gemm.testing.numeric import calc_diff

        assert (EventOverlap, calc_diff) == (deep_ep.EventOverlap, deep_gemm.testing.calc_diff)
        assert identify(deep_gemm.testing) == ("deep_gemm", "new")
        assert deep_ep.topk_idx_t == paddle.int64


@pytest.mark.parametrize(
    ("operator", "path"),
    [
        ("deep_gemm", "gemm_fp8_fp8_bf16_nt"),
        ("deep_gemm", "testing.calc_difference"),
        # Only Paddle's built-in has these.
        ("deep_ep", "get_event_from_calc_stream"),
        ("deep_ep", "Buffer.low_latency_dispatch_two_stage"),
    ],
)
def test_a_name_that_the_fork_lacks_is_missing(operator, path):
    with inject("new"), pytest.raises(AttributeError, match=path.split(".")[-1]):
        attrgetter(path)(opmatrix.load(operator))


def test_the_built_in_deep_ep_has_its_own_names():
    with inject("neither"):
        from paddle.distributed.communication import deep_ep
        from paddle.distributed.communication.deep_ep.buffer import M2NBuffer

        assert refusal(M2NBuffer) == "paddle.distributed.communication.deep_ep.M2NBuffer"
        assert refusal(deep_ep.Buffer.get_low_latency_rdma_size_hint_two_stage).endswith("_hint_two_stage")
        assert identify(M2NBuffer) == ("deep_ep", "paddle")
    assert not [name for name in sys.modules if name.startswith(deep_ep.__name__)]
