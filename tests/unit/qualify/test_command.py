"""All that `nox -s gpu` does before it installs anything."""

import shlex

import pytest

from opmatrix.commands import gpu as options
from opmatrix.commands.gpu import main
from opmatrix.doctor.packages import OURS
from opmatrix.errors import UsageError
from opmatrix.matrix.distributions import CHECKOUT, read_toml
from opmatrix.qualify.plan import Plan
from opmatrix.qualify.recipe import unchecked, wanted_packages
from opmatrix.report.model import Result
from staged import nvcc, nvidia_smi, wheel

INDEX = "https://www.paddlepaddle.org.cn/packages"


@pytest.fixture
def tools(tmp_path, monkeypatch):
    monkeypatch.setenv("PATH", str(tmp_path / "bin"))
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)
    return tmp_path / "bin"


@pytest.fixture
def gpu(tools, tmp_path, capsys):
    def gpu(*words):
        status = main(["--folder", str(tmp_path / "cells"), *map(str, words)])
        assert not (tmp_path / "cells").exists()
        return status, "".join(capsys.readouterr())

    return gpu


def test_without_a_gpu_it_stops_at_once(gpu, tmp_path):
    status, output = gpu("--index", tmp_path, "--json", tmp_path / "r.json")
    assert status == 1
    assert "no GPU, so nothing was downloaded: nvidia-smi is not on PATH" in output
    assert '"ok": false' in (tmp_path / "r.json").read_text()


def test_a_dry_run_names_the_real_packages_only_beside_the_hosts_index(gpu, tools):
    nvidia_smi(tools, cuda="13.0")
    nvcc(tools, "12.9")
    status, output = gpu("--dry-run")
    assert status == 0
    commands = [shlex.split(line) for line in output.splitlines() if line and not line.startswith("#")]
    assert len(commands) == 14
    with_real_names = [words for words in commands if any(word.startswith(("paddle", "flash_mask")) for word in words)]
    assert len(with_real_names) == 9
    for words in with_real_names:
        assert {"--no-deps", "--no-config"} <= set(words)
        assert words[words.index("--default-index") + 1] == f"{INDEX}/stable/cu129/"
    assert all("--excludes" in words for words in commands if words not in with_real_names)


def test_nightly_pins_and_wheels_reach_the_commands(gpu, tmp_path):
    old = wheel(tmp_path, "paddlefleet", "0.9", files=["paddlefleet/ops/__init__.py"])
    _, output = gpu("--dry-run", "--cell", " Both", "--cuda", "cu132", "--nightly", "--pin", "ops=0.4", "--wheel", old)
    assert f"{INDEX}/nightly/cu132/ --prerelease allow {old} paddlefleet-ops==0.4\n" in output


def test_credentials_of_an_index_are_neither_shown_nor_recorded(gpu, tmp_path):
    _, output = gpu("--dry-run", "--index", "https://me:pa55word@wheels.invalid/simple", "--json", tmp_path / "r.json")
    for text in (output, (tmp_path / "r.json").read_text()):
        assert "https://***@wheels.invalid/simple" in text
        assert "pa55word" not in text


@pytest.mark.parametrize(
    ("words", "message"),
    [
        ("", "Give --cuda 12.9"),
        ("--cuda 11.8", "CUDA 12.6 and later"),
        ("--cell nwe", "Did you mean 'new'"),
        ("--cell old+flash_mask", "Unknown cell"),
        ("--rehearse cpu", "Unknown host"),
        ("--rehearse sm90 --index https://wheels.invalid", "downloads nothing"),
        ("--index wheels.invalid/simple", "neither a folder nor a URL"),
        ("--index https://pypi.invalid/simple", "unclaimed or outdated"),
        ("--index . --cuda 12.9", "Give one of the two"),
        ("--require deepep", "Did you mean 'deep_ep'"),
        ("--pin opps=1", "Did you mean 'ops'"),
        ("--pin ops", "names no version"),
        ("--pin ops=latest", "names no version"),
        ("--pin ops=1 --pin ops>=2", "Give one"),
        ("--pin ops=1 --cell old", "in none of the chosen cells"),
    ],
)
def test_wrong_calls(gpu, words, message):
    status, output = gpu("--dry-run", *words.split())
    assert status == 2
    assert message in output


@pytest.mark.parametrize(
    ("name", "version", "message"),
    [("paddlefleet-ops", "0.3.0+opmatrix.fake", "a real run refuses"), ("numpy", "2", "which is in no cell")],
)
def test_wrong_wheels(gpu, tmp_path, name, version, message):
    status, output = gpu("--dry-run", "--wheel", wheel(tmp_path, name, version))
    assert status == 2
    assert message in output


@pytest.mark.parametrize(
    ("words", "required"),
    [
        ("", ["new"]),
        ("--pin paddle=3.3.1", ["new"]),
        ("--pin old=0.2.0 --pin flash_mask=4", ["old", "neither+flash_mask"]),
        ("--cell both --cell neither", ["both", "neither"]),
    ],
)
def test_which_cells_must_run(tools, words, required):
    plan = Plan.made_from(options.parser().parse_args(words.split()))
    assert [cell.name for cell in plan.cells if plan.requires(cell)] == required


@pytest.mark.parametrize(("status", "names"), [("not run", ["paddlefleet-ops"]), ("passed", [])])
def test_a_chosen_wheel_is_not_qualified_by_paddles_own_kernels(status, names):
    results = [
        Result("new/checks/flashmask_attention[paddle]/exact", "passed", "real", step="checks", provider="paddle"),
        Result("new/fakes/signatures/deep_gemm[new]", "passed", "real", step="fakes", provider="new"),
        Result("new/checks/deep_gemm[new]/exact", status, "real", step="checks", provider="new"),
    ]
    wanted = wanted_packages(CHECKOUT, ["ops=0.3.0", "paddle=3.3.1"], [], fakes=False)
    assert [entry.name for entry in unchecked(wanted, results)] == names


def test_new_flags_leave_the_old_abbreviations_and_reach_pytest(tools):
    for short in ("--r", "--re"):
        plan = Plan.made_from(options.parser().parse_args([short, "sm90", "--s", "7", "--strict"]))
        assert (plan.host, plan.options.seed, plan.required) == ("sm90", 7, ())
        assert "--strict" in plan.pytest_options
    assert "--strict" not in Plan.made_from(options.parser().parse_args([])).pytest_options


def test_benchmark_reaches_pytest_and_wants_the_gpus_to_itself(tools):
    assert "--check-benchmark" in Plan.made_from(options.parser().parse_args(["--benchmark"])).pytest_options
    with pytest.raises(UsageError, match="Leave --workers out"):
        Plan.made_from(options.parser().parse_args(["--benchmark", "--workers", "2"]))


def test_no_dependency_list_holds_a_real_name():
    pyproject = read_toml(CHECKOUT / "pyproject.toml")
    project = pyproject["project"]
    lists = [
        project["dependencies"],
        *project["optional-dependencies"].values(),
        *pyproject["dependency-groups"].values(),
    ]
    declared = " ".join(str(entry) for entries in lists for entry in entries).replace("_", "-")
    assert [name for name in OURS if name in declared] == ["paddlepaddle"]
