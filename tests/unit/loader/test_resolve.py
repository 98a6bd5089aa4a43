import logging
import pickle
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest

import opmatrix
from opmatrix.loader.catalog import LOADABLE
from opmatrix.testing import inject, provider_of


def statuses(found):
    return [(attempt.provider, attempt.status) for attempt in found.attempts]


def count_nvcc_runs(error=None):
    """Each import of a PaddleFleet root runs nvcc once."""
    from opmatrix_fakes import machine

    runs = []

    def nvcc():
        runs.append(threading.get_ident())
        if error:
            raise error

    machine.trouble["nvcc"] = nvcc
    return runs


def test_importing_opmatrix_needs_the_standard_library_only():
    script = (
        "import sys; before = set(sys.modules); import opmatrix; opmatrix.load, opmatrix.Unavailable;"
        "print(*{name.partition('.')[0] for name in set(sys.modules) - before} - set(sys.stdlib_module_names))"
    )
    assert subprocess.check_output([sys.executable, "-c", script], text=True).split() == ["opmatrix"]


def test_the_package_lists_its_interface_and_refuses_a_mistyped_name():
    assert set(opmatrix.__all__) <= set(dir(opmatrix))
    with pytest.raises(AttributeError, match="laod"):
        opmatrix.laod  # noqa: B018


def test_no_provider_is_imported_after_the_winner():
    with inject("both+flash_mask", fault="standalone-beside"):
        assert statuses(opmatrix.resolve("deep_gemm")) == [("old", "loaded")]
        assert not {"paddlefleet_ops", "deep_gemm"} & set(sys.modules)


def test_the_current_paddlefleet_is_not_imported_to_learn_that_it_has_no_ops():
    with inject("new"):
        assert statuses(opmatrix.resolve("deep_ep")) == [("old", "absent"), ("new", "loaded")]
        assert "paddlefleet" not in sys.modules


@pytest.mark.parametrize(
    ("fault", "old_status"), [("old-without-flash-mask", "unsupported"), ("early-old-api", "absent")]
)
def test_an_old_api_without_flash_mask_does_not_hide_the_new(fault, old_status):
    with inject("both+flash_mask", fault=fault):
        assert statuses(opmatrix.resolve("flashmask_attention")) == [("old", old_status), ("new", "loaded")]


def test_a_broken_provider_is_passed_over_with_one_warning_and_one_line_on_the_winner(caplog):
    with inject("both", fault="stale-old-api"), caplog.at_level(logging.INFO, "opmatrix"):
        found = opmatrix.resolve("deep_gemm")
        assert opmatrix.resolve("deep_gemm") is found
    assert statuses(found) == [("old", "broken"), ("new", "loaded")]
    assert str(found.attempts[1]) == "new: loaded"
    warning, winner = (record for record in caplog.records if record.name == "opmatrix")
    assert warning.levelname == "WARNING"
    assert "undefined symbol" in warning.message
    assert (winner.levelname, winner.message) == ("INFO", "deep_gemm: loaded from provider new")


def test_a_failing_package_is_tried_once_and_its_exception_is_kept():
    error = FileNotFoundError("no nvcc")
    with inject("new"):
        runs = count_nvcc_runs(error)
        for operator in LOADABLE:
            with pytest.raises(opmatrix.Unavailable, match="opmatrix doctor") as caught:
                opmatrix.load(operator)
            assert caught.value.attempts[1].error is caught.value.__cause__ is error
    assert len(runs) == 1


@pytest.mark.parametrize("error", [KeyboardInterrupt, SystemExit])
def test_an_exit_passes_through_and_is_not_cached(error):
    with inject("both"):
        count_nvcc_runs(error)
        with pytest.raises(error):
            opmatrix.resolve("deep_ep")
        count_nvcc_runs()
        assert opmatrix.resolve("deep_ep").provider == "old"


def test_threads_get_the_same_answers_from_one_import():
    with inject("new+flash_mask"):
        runs, barrier = count_nvcc_runs(), threading.Barrier(8)

        def resolve(operator):
            barrier.wait()
            return opmatrix.resolve(operator)

        with ThreadPoolExecutor(8) as pool:
            found = list(pool.map(resolve, LOADABLE * 2))
    assert [answer.provider for answer in found] == ["new"] * 8
    assert len({id(answer) for answer in found}) == 4
    assert len(runs) == 1


@pytest.mark.parametrize(
    ("typed", "winner"), [(" New, old ", "new"), ("paddle new", "paddle"), ("new,,new,", "new"), (" ", "old")]
)
def test_the_environment_sets_the_order_as_typed(monkeypatch, typed, winner):
    with inject("both"):
        monkeypatch.setenv("OPMATRIX_DEEP_EP", typed)
        assert provider_of(opmatrix.load("deep_ep")) == winner
        assert provider_of(opmatrix.load("deep_ep", order=["old"])) == "old"


@pytest.mark.parametrize(
    ("operator", "order", "message"),
    [
        ("deepep", None, "Did you mean 'deep_ep'.*flashmask_attention, deep_gemm, deep_ep, ops"),
        ("deep_ep", ["nwe"], "Did you mean 'new'.*old, new, standalone, paddle"),
        ("deep_ep", [], "names no provider"),
        ("ops", "standalone", "Valid names: old, new.$"),
    ],
)
def test_a_mistyped_name_gets_the_valid_ones(operator, order, message):
    with pytest.raises(ValueError, match=message):
        opmatrix.resolve(operator, order)


def test_a_mistyped_variable_is_named(monkeypatch):
    monkeypatch.setenv("OPMATRIX_DEEP_GEMM", "fleet")
    with pytest.raises(ValueError, match=r"OPMATRIX_DEEP_GEMM.*'fleet'"):
        opmatrix.load("deep_gemm")


def test_standalone_flash_mask_and_the_builtins_serve_only_when_asked_for(monkeypatch):
    with inject("neither+flash_mask"):
        assert opmatrix.resolve("flashmask_attention").provider is None
        assert provider_of(opmatrix.load("flashmask_attention", "standalone")) == "standalone"
        assert statuses(opmatrix.resolve("deep_gemm", "paddle")) == [("paddle", "loaded")]
        for order, version in (("standalone", 4), ("paddle", 2)):
            monkeypatch.setenv("OPMATRIX_FLASHMASK_ATTENTION", order)
            assert opmatrix.flash_attention_version() == version


@pytest.mark.parametrize(("host", "words"), [("sm80", "on compute capability 8.0"), ("cpu", "without a CUDA GPU")])
def test_a_standalone_library_is_gated_before_it_is_imported(host, words):
    with inject("neither", host, "standalone-only"):
        (attempt,) = opmatrix.resolve("deep_gemm", "standalone").attempts
        assert attempt.status == "unsupported"
        assert words in str(attempt.error)
        assert "deep_gemm" not in sys.modules


def test_unavailable_is_an_import_error_that_survives_pickling():
    with inject("old", "sm80"), pytest.raises(ImportError) as caught:
        opmatrix.load("deep_ep")
    copy = pickle.loads(pickle.dumps(caught.value))
    assert str(copy) == str(caught.value)
    assert statuses(copy) == [("old", "unsupported"), ("new", "absent"), ("standalone", "absent")]
