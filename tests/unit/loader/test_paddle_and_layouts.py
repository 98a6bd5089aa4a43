import sys
from dataclasses import replace
from types import ModuleType

import paddle
import pytest
from paddle.compat.proxy import TORCH_PROXY_FINDER as FINDER

import opmatrix
from opmatrix.loader import proxy
from opmatrix.loader.catalog import OPERATORS
from opmatrix.loader.presence import is_installed
from opmatrix.testing import inject, provider_of


@pytest.mark.parametrize("fault", ["old-proxy-name-only", "new-proxy-name-only"])
def test_the_proxy_is_enabled_with_a_scope_under_either_name(fault):
    with inject("neither+flash_mask", fault=fault):
        opmatrix.load("flashmask_attention", "standalone")
        assert sys.meta_path.count(FINDER) == 1
        assert (FINDER._local_enabled_scope, FINDER._globally_enabled) == ({"cutlass"}, False)


def test_a_paddle_without_the_proxy_is_named_as_the_cause():
    with inject("neither", fault="standalone-only"):
        del paddle.enable_compat, paddle.compat.enable_torch_proxy
        with pytest.raises(opmatrix.Unavailable, match=r"Upgrade to Paddle 3\.3"):
            opmatrix.load("deep_ep")


def test_an_applications_global_proxy_stays_global():
    with inject("neither", fault="standalone-only"):
        paddle.enable_compat()
        opmatrix.load("deep_ep")
        assert FINDER._globally_enabled
        assert sys.meta_path.count(FINDER) == 1


def test_the_proxy_is_off_again_when_nothing_loaded():
    with inject("both", "sm80"):
        assert opmatrix.resolve("deep_ep").provider is None
        # From Python 3.12, paddlefleet_ops itself leaves it on once, for cudnn.
        assert sys.meta_path.count(FINDER) == int(sys.version_info >= (3, 12))


@pytest.mark.parametrize("saved", [None, ModuleType("torch")])
def test_a_blocked_torch_is_unblocked_before_the_proxy_caches_it(saved):
    with inject("neither"), pytest.MonkeyPatch.context() as patch:
        patch.setitem(sys.modules, "torch_save", saved)
        sys.modules["torch"] = None
        with proxy.enabled("deep_ep"):
            assert paddle.compat.proxy.TORCH_MODULES_CACHE.pop("torch", "nothing") == (saved or "nothing")


def test_without_paddle_there_is_no_attention_version(monkeypatch):
    monkeypatch.setitem(sys.modules, "paddle", None)
    assert opmatrix.flash_attention_version() is None
    assert not is_installed("paddle.nn")


def test_hopper_without_kernels_built_for_it_gets_version_2():
    with inject("neither", "sm90"):
        paddle.version.cuda_archs = lambda: [80]
        assert opmatrix.flash_attention_version() == 2


def test_the_old_name_may_be_a_shim_for_the_transitional_layout():
    with inject("new+flash_mask", fault="transitional-layout"):
        import paddlefleet
        import paddlefleet_ops.ops

        paddlefleet.ops = sys.modules["paddlefleet.ops"] = paddlefleet_ops.ops
        assert opmatrix.resolve("deep_ep").provider == "old"
        assert opmatrix.load("deep_ep") is paddlefleet_ops.ops.deep_ep
        assert provider_of(opmatrix.load("flashmask_attention")) == "new"


def test_a_runtime_error_other_than_a_gate_is_broken():
    with inject("new+flash_mask", fault="no-cutlass"):
        from opmatrix_fakes import machine

        opmatrix.load("ops")

        def clash():
            raise RuntimeError("MLIR dialect registered twice")

        machine.trouble["cutlass"] = clash
        assert opmatrix.resolve("flashmask_attention").attempts[1].status == "broken"


def test_looking_for_an_absent_library_does_not_go_through_the_proxy(monkeypatch):
    with inject("both"):
        opmatrix.load("deep_ep")
        monkeypatch.setattr(FINDER, "find_spec", lambda *args: pytest.fail("a miss costs n! lookups there"))
        assert opmatrix.resolve("deep_ep", "standalone").attempts[0].status == "absent"
        monkeypatch.undo()


def test_presence_runs_no_code_and_ignores_empty_folders(tmp_path, monkeypatch):
    (tmp_path / "outer_pkg" / "empty").mkdir(parents=True)
    (tmp_path / "outer_pkg" / "__init__.py").write_text("raise SystemExit")
    (tmp_path / "outer_pkg" / "inner.py").touch()
    (tmp_path / "hollow_pkg").mkdir()
    monkeypatch.syspath_prepend(tmp_path)
    names = ["outer_pkg", "outer_pkg.inner", "outer_pkg.empty", "outer_pkg.missing", "hollow_pkg"]
    assert [is_installed(name) for name in names] == [True, True, False, False, False]


def test_the_proxys_state_is_told_and_can_be_set_aside():
    with inject("neither"):
        assert proxy.state() == "off"
        paddle.enable_compat(scope={"deep_ep", "cutlass"}, silent=True)
        assert proxy.state() == "on for cutlass, deep_ep"
        with proxy.set_aside():
            paddle.enable_compat(silent=True)
            assert proxy.state() == "on for every module"
        with proxy.set_aside():
            assert proxy.state() == "off"
            sys.modules["torch.blocked"] = None
        assert "torch.blocked" not in sys.modules
        assert proxy.state() == "on for cutlass, deep_ep"


@pytest.mark.parametrize("host", ["sm90", "sm100"])
def test_attention_is_served_under_the_librarys_new_name(host):
    with inject("new+flash_mask", host, "flashmask"):
        from paddlefleet_ops.flashmask.frontend.paddle import flashmask_attention

        assert opmatrix.load("flashmask_attention") is flashmask_attention
        assert provider_of(flashmask_attention) == "new"
        assert not is_installed("paddlefleet_ops.flash_mask")


@pytest.mark.parametrize(("cell", "host"), [("new+flash_mask", "sm80"), ("new", "sm100"), ("new+flash_mask", "cpu")])
def test_a_gated_flashmask_is_unsupported_and_not_broken(cell, host):
    with inject(cell, host, "flashmask"):
        attempt = opmatrix.resolve("flashmask_attention").attempts[1]
    assert attempt.status == "unsupported"
    assert ("is False" if host == "cpu" else "paddlefleet_ops.flashmask not supported") in str(attempt)


def test_a_library_under_a_name_that_we_do_not_know_says_so():
    with inject("new"):
        root = opmatrix.load("ops")
        root.is_flash_mask_available = lambda: True
        root.blocked_import_messages.clear()
        attempt = opmatrix.resolve("flashmask_attention").attempts[1]
    assert attempt.status == "broken"
    assert "If this release has renamed the library, upgrade opmatrix" in str(attempt)


@pytest.mark.parametrize("release", ["new", "late", "flashmask"])
def test_on_sm120_the_flags_say_yes_and_the_loader_says_no(release):
    with inject("new+flash_mask", "sm120", "standalone-beside", supports=release):
        root = opmatrix.load("ops")
        assert root.is_flash_mask_available() and root.is_deep_gemm_available() and root.is_deep_ep_available()
        for operator in ("flashmask_attention", "deep_gemm", "deep_ep"):
            for attempt in opmatrix.resolve(operator, "new standalone").attempts:
                assert attempt.status == "unsupported"
                assert "has kernels up to compute capability 10.x and cannot run on compute capability 12.0" in str(
                    attempt
                )
        assert opmatrix.flash_attention_version() == 2
        assert provider_of(opmatrix.load("flashmask_attention", "paddle")) == "paddle"


def test_an_operator_that_paddle_never_had_is_absent_there(monkeypatch):
    monkeypatch.setitem(OPERATORS, "deep_ep", replace(OPERATORS["deep_ep"], builtin=""))
    with inject("neither"):
        assert opmatrix.resolve("deep_ep", "paddle").attempts[0].status == "absent"
