"""The fakes are as awkward to import as the real packages."""

import importlib
import importlib.metadata
import importlib.util
import logging
import sys

import pytest
from paddle.compat.proxy import TORCH_PROXY_FINDER as FINDER

from opmatrix.matrix.distributions import FAKES, describe, folders
from opmatrix.matrix.marks import is_fake_distribution
from opmatrix.testing import inject, is_fake

APIS = [("old+flash_mask", "paddlefleet.ops"), ("new+flash_mask", "paddlefleet_ops")]


@pytest.mark.parametrize(("cell", "name"), APIS)
def test_a_gate_raises_runtime_error_however_it_is_touched(cell, name):
    with inject(cell, "sm80"):
        root = importlib.import_module(name)
        assert root.is_deep_ep_available() is False
        for touch in (
            lambda: importlib.import_module(f"{name}.deep_ep"),
            lambda: importlib.util.find_spec(f"{name}.deep_ep"),
            lambda: hasattr(root, "deep_ep"),
        ):
            with pytest.raises(RuntimeError, match=f"{name}.deep_ep not supported: .* 8.0"):
                touch()
        assert not hasattr(root, "anything_else")


@pytest.mark.parametrize(("cell", "name"), APIS)
def test_libraries_load_eagerly_and_are_moved_and_the_proxy_stays_on(cell, name):
    with inject(cell):
        root = importlib.import_module(name)
        for library in ("deep_gemm", "deep_ep", "flash_mask"):
            assert sys.modules[f"{name}.{library}"] is vars(root)[library]
            assert vars(root)[library].__name__ == library
            assert is_fake(vars(root)[library])
            with pytest.raises(ModuleNotFoundError):
                importlib.import_module(library)
        assert {"deep_gemm_cpp", "deep_ep_cpp"} <= set(sys.modules)
        # One each for deep_gemm and deep_ep, and for hybrid_ep, sonicmoe and cudnn where they load.
        left_on = {"paddlefleet.ops": (2, 3), "paddlefleet_ops": (3, 5)}[name]
        assert sys.meta_path.count(FINDER) == left_on[sys.version_info >= (3, 12)]


def test_on_a_cpu_there_is_no_gate_and_a_dotted_import_runs_the_library_raw():
    with inject("new", "cpu", "no-nvcc"), pytest.MonkeyPatch.context() as patch:
        patch.setitem(sys.modules, "torch", None)
        root = importlib.import_module("paddlefleet_ops")
        sys.modules["torch"] = None
        assert not hasattr(root, "deep_ep")
        with pytest.raises(ModuleNotFoundError):
            importlib.import_module("paddlefleet_ops.deep_ep")


def test_a_standalone_copy_imported_earlier_survives_as_another_object():
    with inject("new", fault="standalone-beside"):
        importlib.import_module("paddle").enable_compat(scope={"deep_ep"})
        standalone = importlib.import_module("deep_ep")
        assert importlib.import_module("paddlefleet_ops").deep_ep is not standalone
        assert sys.modules["deep_ep"] is standalone


def test_without_cutlass_the_flag_stays_true():
    with inject("new+flash_mask", fault="no-cutlass"):
        assert importlib.import_module("paddlefleet_ops").is_flash_mask_available()
        with pytest.raises(ModuleNotFoundError, match="cutlass"):
            importlib.import_module("paddlefleet_ops.flash_mask.cute.interface")


def test_an_early_api_only_logs_a_broken_library_and_has_no_flash_mask_flag(caplog):
    with inject("old", fault="early-old-api"):
        from opmatrix_fakes import machine

        machine.trouble["deep_ep_cpp"] = lambda: importlib.import_module("libnvshmem")
        root = importlib.import_module("paddlefleet.ops")
        assert root.is_deep_ep_available()
        assert not hasattr(root, "deep_ep")
        assert not hasattr(root, "is_flash_mask_available")
    assert "libnvshmem" in caplog.text


def test_the_import_gives_an_unconfigured_root_logger_a_handler():
    with inject("new"):
        logging.root.handlers.clear()
        importlib.import_module("paddlefleet_ops")
        assert [type(handler) for handler in logging.root.handlers] == [logging.StreamHandler]


def test_metadata_is_there_and_marked():
    with inject("new"):
        distribution = importlib.metadata.distribution("paddlefleet-ops")
        assert is_fake_distribution(distribution)
        assert "nvidia-cutlass-dsl==4.4.1" in distribution.requires
        assert distribution.version == importlib.import_module("paddlefleet_ops").__version__
    assert not is_fake_distribution(importlib.metadata.distribution("pytest"))


@pytest.mark.parametrize("name", folders())
def test_every_fake_is_marked_and_none_imports_opmatrix(name):
    fake = describe(name)
    assert fake.version.endswith("+opmatrix.fake")
    for target, source in fake.files().items():
        text = source.read_text()
        assert source.is_relative_to(FAKES)
        assert not any(
            f"{verb} opmatrix{after}" in text for verb in ("\nimport", "from") for after in (".", " import", "\n")
        )
        if name != "runtime":
            assert "__opmatrix_fake__ = True" in text, target
