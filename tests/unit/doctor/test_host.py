import pytest

from opmatrix.matrix.machine import survey
from staged import H100, nvcc, nvidia_smi, tool

A100 = "1, GPU-bbbb-2222, 8.0, 40960 MiB, 575.57.08, NVIDIA A100, PCIe"


@pytest.fixture
def tools(tmp_path, monkeypatch):
    monkeypatch.setenv("PATH", str(tmp_path))
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)
    return tmp_path


def test_gpus_driver_and_toolkit(tools):
    nvidia_smi(tools, [H100, H100, A100], cuda="13.0")
    nvcc(tools, "12.9")
    machine = survey()
    assert (machine.capability, machine.cuda) == ((9, 0), (12, 9))
    context = machine.as_context()
    assert context["gpus"].startswith("2 x NVIDIA H100 80GB HBM3 (capability 9.0, 81559 MiB); 1 x NVIDIA A100, PCIe")
    assert context["driver"] == "575.57.08, for CUDA up to 13.0"


@pytest.mark.parametrize(
    ("setting", "majors"), [("1,0", [8, 9]), ("GPU-bbbb", [8]), ("0,7,1", [9]), ("MIG-1", [9]), ("", []), ("-1", [])]
)
def test_only_visible_gpus_count(tools, monkeypatch, setting, majors):
    nvidia_smi(tools, [H100, A100])
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", setting)
    machine = survey()
    assert [gpu.capability[0] for gpu in machine.gpus] == majors
    assert ("hides every GPU" in machine.why_no_gpu) is not bool(majors)


@pytest.mark.parametrize(
    ("script", "why"),
    [
        ("echo 'Driver/library version mismatch'; exit 18", "exited with status 18: Driver/library version mismatch"),
        ("echo 'No devices were found'", "lists no GPU"),
        ("exec /bin/sleep 60", "was still running"),
    ],
)
def test_a_broken_driver_is_an_answer(tools, script, why):
    tool(tools, "nvidia-smi", script)
    machine = survey(timeout=1)
    assert machine.gpus == []
    assert why in machine.why_no_gpu
    assert machine.nvcc_note == "nvcc is not on PATH"
