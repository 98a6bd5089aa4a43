"""The cell holds exactly its fakes, and injection shows the same thing."""

import importlib.metadata
import importlib.util
import sys
from pathlib import Path

import pytest

from opmatrix.child import process
from opmatrix.matrix.cells import HOSTS
from opmatrix.matrix.distributions import describe, distribution_names, normalised
from opmatrix.matrix.inject.injection import import_paddle
from opmatrix.matrix.marks import is_fake_distribution
from opmatrix.matrix.observation import differences, observe
from opmatrix.testing import inject, installed


def test_exactly_the_cells_distributions_are_installed(cell):
    present = [found for found in importlib.metadata.distributions() if normalised(found.name) in distribution_names()]
    wanted = [describe(name) for name in cell.distributions]
    assert sorted((found.name, found.version) for found in present) == sorted((f.name, f.version) for f in wanted)
    for found in present:
        assert is_fake_distribution(found)
        assert found.read_text("INSTALLER").strip() == "uv"
        assert Path(found.locate_file("")).is_relative_to(sys.prefix)


def test_exactly_the_cells_packages_can_be_found(cell):
    def folder(name):
        spec = importlib.util.find_spec(name)
        return spec and Path(spec.submodule_search_locations[0])

    fleet, fleet_ops = folder("paddlefleet"), folder("paddlefleet_ops")
    assert bool(fleet) == (cell.old or cell.new)
    assert bool(fleet and (fleet / "ops").exists()) == cell.old
    assert bool(fleet and (fleet / "ops" / "flash_mask").exists()) == (cell.old and cell.flash_mask)
    assert bool(fleet_ops) == cell.new
    assert bool(fleet_ops and (fleet_ops / "flash_mask").exists()) == (cell.new and cell.flash_mask)
    assert bool(folder("flash_mask")) == (cell.name == "neither+flash_mask")
    assert folder("deep_gemm") is None
    assert folder("deep_ep") is None


@pytest.mark.parametrize(("host", "fault"), [*((host, None) for host in HOSTS), ("sm100", "no-nvcc")])
def test_injection_is_observed_the_same(cell, host, fault):
    with installed(host, fault):
        really_installed = observe()
    with inject(cell.name, host, fault):
        injected = observe()
    assert differences(really_installed, injected) == []


def test_the_simulated_cpu_host_is_observed_as_cpu_paddle_itself(cell):
    import_paddle()
    unsimulated = process.fork(observe, timeout=120).wait()
    assert unsimulated.ok, unsimulated.output
    with inject(cell.name, "cpu"):
        assert differences(unsimulated.messages[0], observe()) == []
