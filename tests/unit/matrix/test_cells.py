"""Every cell on every host, and our own loader under every fault."""

import importlib.metadata
import signal

import pytest

import opmatrix
from opmatrix.child import process
from opmatrix.loader.catalog import LOADABLE, RELEASES
from opmatrix.matrix import expected
from opmatrix.matrix.cells import CELLS, HOSTS, REAL_CELLS
from opmatrix.matrix.faults import FAULTS
from opmatrix.matrix.inject.injection import prepare
from opmatrix.matrix.scenarios import Scenario, where_it_matters
from opmatrix.testing import inject, provider_of

# Written out, so that neither the loader nor the model of who should win is its own judge.
ON_BLACKWELL = {
    "old": ("old", None, 2),
    "old+flash_mask": ("old", "old", 4),
    "new": ("new", None, 2),
    "new+flash_mask": ("new", "new", 4),
    "both": ("old", None, 2),
    "both+flash_mask": ("old", "old", 4),
    "neither": (None, None, 2),
    "neither+flash_mask": (None, None, 2),
}


def test_there_are_eight_cells_and_five_real_ones():
    assert list(CELLS) == list(ON_BLACKWELL)
    assert list(REAL_CELLS) == ["old", "new", "both", "neither", "neither+flash_mask"]


@pytest.mark.opmatrix(hosts="all")
def test_who_wins_in_a_healthy_cell(opmatrix_cell):
    library, attention, version = ON_BLACKWELL[opmatrix_cell.cell]
    root = library
    if opmatrix_cell.host in ("cpu", "sm80", "sm90", "sm120"):
        attention, version = None, {"cpu": None, "sm80": 2, "sm90": 3, "sm120": 2}[opmatrix_cell.host]
        library = library if opmatrix_cell.host == "sm90" else None
    winners = {"flashmask_attention": attention, "deep_gemm": library, "deep_ep": library, "ops": root}

    assert {operator: opmatrix.resolve(operator).provider for operator in LOADABLE} == winners
    assert {operator: opmatrix_cell.expected(operator) for operator in LOADABLE} == winners
    assert opmatrix.flash_attention_version() == opmatrix_cell.attention_version == version
    cell = CELLS[opmatrix_cell.cell]
    for operator in (operator for operator, winner in winners.items() if winner is None):
        old, new = opmatrix.resolve(operator).attempts[:2]
        assert [old.status, new.status] == ["unsupported" if there else "absent" for there in (cell.old, cell.new)]


@pytest.mark.opmatrix(
    hosts=["cpu", "sm80", "sm90", "sm100"], faults="all", cells=["old", "new+flash_mask", "both+flash_mask", "neither"]
)
def test_the_loader_and_the_model_agree_under_every_fault(opmatrix_cell):
    for operator in LOADABLE:
        found = opmatrix.resolve(operator)
        assert found.provider == provider_of(found.value) == opmatrix_cell.expected(operator), found.attempts
    assert opmatrix.flash_attention_version() == opmatrix_cell.attention_version


@pytest.mark.parametrize(
    ("cell", "fault", "operator", "kind", "words"),
    [
        ("old", "no-nvcc", "deep_ep", FileNotFoundError, "nvcc"),
        ("new", "no-device", "deep_ep", OSError, "CUDA error(100)"),
        ("old", "missing-library", "deep_gemm", RuntimeError, "libnvshmem_host.so.3"),
        ("new", "missing-library", "deep_gemm", ImportError, "libnvshmem_host.so.3"),
        ("new", "undefined-symbol", "deep_ep", ImportError, "undefined symbol"),
        ("new+flash_mask", "no-cutlass", "flashmask_attention", ModuleNotFoundError, "cutlass"),
        ("old+flash_mask", "cutlass-too-new", "flashmask_attention", ImportError, "cannot import name"),
        ("new", "old-proxy-name-only", "deep_ep", AttributeError, "enable_compat"),
    ],
)
def test_a_fault_is_reported_as_broken_with_its_cause(cell, fault, operator, kind, words):
    with inject(cell, fault=fault), pytest.raises(opmatrix.Unavailable) as caught:
        opmatrix.load(operator)
    assert [type(attempt.error) for attempt in caught.value.attempts if attempt.status == "broken"] == [kind]
    assert words in str(caught.value)


@pytest.mark.parametrize(
    ("cell", "host", "fault", "operator", "order", "winner"),
    [
        ("new+flash_mask", "sm90", "late-new-api", "flashmask_attention", None, "new"),
        ("new+flash_mask", "sm100", "transitional-layout", "flashmask_attention", None, "new"),
        ("new", "sm100", "leftover-folder", "ops", None, "new"),
        ("old", "sm90", "standalone-only", "deep_gemm", None, "standalone"),
        ("new", "sm100", "no-builtin-deep-ep", "deep_ep", ["paddle", "new"], "new"),
    ],
)
def test_a_changed_install_is_served(cell, host, fault, operator, order, winner):
    with inject(cell, host, fault):
        assert provider_of(opmatrix.load(operator, order)) == winner


def test_ctrl_c_reaches_the_caller():
    with inject("both", fault="ctrl-c"), pytest.raises(KeyboardInterrupt):
        opmatrix.resolve("deep_ep")


def load_under(fault):
    with inject("new", fault=fault):
        opmatrix.load("deep_ep")


def test_an_abort_and_a_hang_end_or_stall_the_process():
    prepare([Scenario("new")])
    assert process.fork(load_under, "abort", timeout=60).wait().returncode == -signal.SIGABRT
    hung = process.fork(load_under, "hang", timeout=3).wait()
    assert hung.timed_out
    assert "_hang" in hung.output


@pytest.mark.parametrize("fault", FAULTS)
def test_every_fault_names_real_places_where_it_matters(fault):
    places = where_it_matters(fault)
    assert places
    assert places == [Scenario.named(place.cell, place.host, fault) for place in places]


@pytest.mark.parametrize(("operator", "installed"), [("sonicmoe", ["paddlefleet-ops"]), ("deep_ep", ["paddlefleet-x"])])
def test_no_winner_is_guessed_for_what_is_not_stated(operator, installed):
    with pytest.raises(expected.NotStated, match="expected"):
        expected.winner(operator, installed, 10)


@pytest.mark.parametrize("release", RELEASES.values(), ids=RELEASES)
def test_the_loader_and_the_model_agree_on_every_release_and_host(release):
    for host in HOSTS:
        with inject(f"{release.provider}+flash_mask", host, supports=release.name) as scenario:
            assert scenario.releases == [release.name]
            assert importlib.metadata.version(release.distribution) == f"{release.version}+opmatrix.fake"
            assert importlib.metadata.requires(release.distribution) == list(release.pins)
            for operator in LOADABLE:
                assert opmatrix.resolve(operator).provider == scenario.expected(operator), (host, operator)


def test_paddlefleet_alone_imports_and_serves_nothing():
    with inject("new", fault="no-ops-wheel"):
        assert importlib.import_module("paddlefleet").__opmatrix_fake__
        assert [attempt.status for attempt in opmatrix.resolve("ops").attempts] == ["absent", "absent"]
