"""`opmatrix check` as a user meets it, on the toy suite."""

import hashlib
import json
import os
import shlex
import textwrap
from types import SimpleNamespace

import paddle
import pytest

from opmatrix.checks.subject import open_subject
from opmatrix.checks.target import Target
from opmatrix.cli import main
from opmatrix.testing import inject

pytestmark = pytest.mark.usefixtures("toy_suites")
OWN = ["flashmask_attention", "--impl", "kernel", "--device", "cpu"]


@pytest.fixture
def check(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)

    def check(*words, body="return 2 * x", prologue=""):
        source = f"import ctypes, os, time\n{prologue}\ndef flashmask_attention(x):\n{textwrap.indent(body, '    ')}\n"
        (tmp_path / "kernel.py").write_text(source)
        file = tmp_path / "record.json"
        status = main(["check", *words, "--json", str(file)])
        record = json.loads(file.read_text()) if file.exists() else {"results": []}
        results = {result["name"].removeprefix("flashmask_attention/"): result for result in record["results"]}
        return SimpleNamespace(status=status, text="".join(capsys.readouterr()), record=record, results=results)

    return check


def test_an_honest_implementation_passes_and_the_record_says_what_was_checked(check, tmp_path):
    run = check(*OWN, "--seed", "7")
    assert run.status == 0
    assert "1/7 passed   flashmask_attention/rows/1" in run.text
    assert "Not run:\n  flashmask_attention/trap\n    runs on fakes only: traps the device" in run.text
    assert run.text.endswith("PASSED: 6 passed, 0 failed, 1 not run\n")
    context = run.record["context"]
    assert (context["backend"], context["seed"], context["hardware"]["gpus"]) == ("impl", 7, [])
    assert context["versions"]["paddle"] == paddle.__version__
    assert context["subjects"]["flashmask_attention"] == {
        "provider": None,
        "file": str(tmp_path.resolve() / "kernel.py"),
        "sha256": hashlib.sha256((tmp_path / "kernel.py").read_bytes()).hexdigest(),
    }


def test_an_implementation_on_the_cpu_makes_its_own_tensors_there_on_a_gpu_build_too(tmp_path, monkeypatch):
    (tmp_path / "sees_the_device.py").write_text("import paddle\ndevice = paddle.device.get_device()\n")
    monkeypatch.syspath_prepend(tmp_path)
    target = Target("deep_gemm", "impl", impl=str(tmp_path / "sees_the_device.py"), device="cpu")
    with inject("neither", "sm90"):
        assert paddle.device.get_device() == "gpu:0"
        with open_subject(target) as subject:
            assert subject.value.device == "cpu"


def test_the_printed_line_replays_a_failure(check):
    body = "return 2 * x + (len(x) > 40)"
    run = check(*OWN, "--case", "generated", body=body)
    [line] = [line for line in run.text.splitlines() if line.startswith("Replay: opmatrix check")]
    replay = check(*shlex.split(line)[3:], body=body)
    assert run.status == replay.status == 1
    assert replay.results['generated@{"rows":41}']["detail"] == run.results["generated"]["detail"]


def test_a_crash_is_one_result_and_the_rest_still_run(check):
    run = check(*OWN, "--case", "rows", body="if len(x) == 2: ctypes.string_at(0)\nreturn 2 * x")
    assert [result["status"] for result in run.results.values()] == ["passed", "failed", "passed", "passed", "passed"]
    assert run.results["rows/2"]["summary"] == "the process was killed by SIGSEGV in this case"
    assert "kernel.py" in run.results["rows/2"]["detail"]
    assert "session.py" not in run.results["rows/2"]["detail"]


def test_a_crash_in_a_generated_case_names_that_case(check):
    run = check(*OWN, "--case", "generated", body="if len(x) > 40: os._exit(0)\nreturn 2 * x")
    case = shlex.split(run.results["generated"]["data"]["replay"])[-1]
    assert run.status == 1
    assert json.loads(case.partition("@")[2])["rows"] > 40


def test_an_operator_that_keeps_crashing_is_given_up(check):
    run = check(*OWN, "--case", "rows", body="os.abort()")
    assert [result["status"] for result in run.results.values()] == ["failed"] * 3 + ["not run"] * 2


def test_a_hang_is_a_result_with_its_stack_and_leaves_no_process(check, tmp_path):
    body = "open('pid', 'w').write(str(os.getpid()))\ntime.sleep(600)"
    run = check(*OWN, "--case", "rows", "--timeout", "4", body=body)
    assert run.results["rows/1"]["data"]["kind"] == "hang"
    assert "in flashmask_attention" in run.results["rows/1"]["detail"]
    assert run.results["rows/2"]["summary"] == "the operator's deadline of 4 s had passed"
    with pytest.raises(ProcessLookupError):
        os.kill(int((tmp_path / "pid").read_text()), 0)


@pytest.mark.parametrize(
    ("prologue", "words"),
    [
        ("import no_such_dependency", "importing kernel raised ModuleNotFoundError"),
        ("raise SystemExit(0)", "importing kernel raised SystemExit"),
        ("os.abort()", "killed by SIGABRT while loading"),
    ],
)
def test_an_implementation_that_does_not_import_is_one_failure(check, prologue, words):
    run = check(*OWN, prologue=prologue)
    assert (run.status, list(run.results)) == (1, ["flashmask_attention"])
    assert words in run.text


def test_a_host_without_flash_mask_is_pointed_to_paddles_own_attention(check):
    assert "--provider paddle checks" in check("flashmask_attention", "--backend", "fake", "--host", "sm90").text


def test_a_run_in_which_nothing_ran_fails(check):
    run = check(*OWN, body="raise NotImplementedError")
    assert run.status == 1
    assert "FAILED: nothing ran" in run.text


def test_hostile_exception_text_stays_text_and_bounded(check):
    run = check(*OWN, "--case", "rows/1", body=r"raise ValueError('[bold]\x1b[2J\udc80' + 'x' * 3_000_000)")
    assert r"[bold]\x1b[2J\udc80" in run.text
    assert len(run.text) < 20_000
    assert len(json.dumps(run.record)) < 20_000


@pytest.mark.parametrize("impl", ["kernel:flashmask_attention", "kernel.py", "./kernel.py:flashmask_attention"])
def test_ways_to_name_an_implementation(check, impl):
    assert check("--impl", impl, "--device", "cpu", "--case", "flashmask_attention/rows/1").status == 0


def test_what_the_simulated_host_rules_out_is_not_run_unless_required(check):
    run = check("--backend", "fake", "--host", "sm80", "--require", "deep_ep")
    assert run.results["flashmask_attention"]["status"] == "not run"
    assert "provider new is unsupported" in run.results["deep_ep"]["summary"]
    assert run.results["required/deep_ep"]["status"] == "failed"


def test_a_record_of_fakes_says_so_and_hashes_the_whole_library(check):
    run = check("deep_ep", "--backend", "fake", "--provider", "old", "--case", "rows/1")
    subject = run.record["context"]["subjects"]["deep_ep"]
    assert run.text.endswith(", on fakes\n")
    assert (subject["provider"], run.record["context"]["hardware"]["simulated"]) == ("old", "sm100")
    assert len({subject["sha256"], subject["package_sha256"], subject["native_sha256"]}) == 3


def test_list_prints_names_that_case_accepts(check, capsys):
    with pytest.raises(SystemExit, match="0"):
        check("deep_ep", "--list", "--profile", "full", "--case", "*large")
    assert capsys.readouterr().out == "deep_ep/production/large\n"


@pytest.mark.parametrize(
    ("words", "advice"),
    [
        ("deepep", "Did you mean 'deep_ep'"),
        ("--require attention", "Unknown operator 'attention'"),
        ("--backend fake --host sm9", "Did you mean 'sm90'"),
        ("--provider newest", "Did you mean 'new'"),
        ("--host sm90", "Add --backend fake"),
        ("--device cpu", "Real kernels need a GPU"),
        ("--backend fake --device gpu", "Fakes run on the CPU"),
        ("--framework torch", "needs --impl"),
        ("--impl ''", "--impl is empty"),
        ("--impl kernel", "one operator"),
        ("deep_ep --impl kernel --provider new", "Give one of the two"),
        ("deep_ep --impl kernel --framework torch", "do not run on torch"),
        ("flashmask_attention --device cpu --impl no_such.module", "There is no module 'no_such.module'"),
        ("flashmask_attention --device cpu --impl no_such.py", "There is no file no_such.py"),
        ("flashmask_attention --device cpu --impl ./", "a folder without __init__.py"),
        ("flashmask_attention --device cpu --impl :attention", "not a module's name"),
        ("flashmask_attention --device cpu --impl kernel:attention", "has no 'attention'"),
        ("flashmask_attention --device cpu --impl kernel:os", "is not a function"),
        ("deep_ep --device cpu --impl kernel:os.getpid", "is a module. Use --impl kernel."),
    ],
)
def test_a_wrong_call_exits_2_with_advice(check, words, advice):
    run = check(*shlex.split(words))
    assert run.status == 2
    assert advice in run.text


def test_a_file_is_never_mistaken_for_an_imported_module_of_its_name(check, tmp_path):
    (tmp_path / "json.py").touch()
    assert "Rename the file" in check("deep_ep", "--device", "cpu", "--impl", "json.py").text


RELATIVE = "from . import util\ndef flashmask_attention(x):\n    return util.FACTOR * x\n"
EITHER_WAY = RELATIVE.replace("from . import util", "try: from . import util\nexcept ImportError: import util")


@pytest.mark.parametrize(
    ("files", "folder", "impl"),
    [
        ({"pkg/__init__.py": ""}, ".", "pkg/kernel.py"),
        ({"pkg/__init__.py": ""}, "pkg", "kernel.py:flashmask_attention"),
        ({}, ".", "pkg/kernel.py"),
        ({"elsewhere/empty": ""}, "elsewhere", "../pkg/kernel.py"),
        ({"pkg/kernel.py": "\ufeff" + RELATIVE.replace("\n", "\r\n")}, ".", "pkg/kernel.py"),
        ({"pkg/ops/kernel.py": RELATIVE.replace("from .", "from .."), "pkg/__init__.py": ""}, ".", "pkg/ops/kernel.py"),
        # With no relative import it runs as a script does: beside its neighbours, and without its package.
        ({"pkg/kernel.py": RELATIVE.removeprefix("from . "), "pkg/__init__.py": "1 / 0"}, ".", "pkg/kernel.py"),
        ({"pkg/kernel.py": EITHER_WAY, "pkg/__init__.py": "1 / 0"}, ".", "pkg/kernel.py"),
        ({"pkg/kernel.py": "import util as same\n" + RELATIVE}, ".", "pkg/kernel.py"),
        (
            {
                "pkg/ops/__init__.py": "import ops.util\n" + RELATIVE,
                "pkg/ops/util.py": "FACTOR = 2",
                "pkg/__init__.py": "1 / 0",
            },
            ".",
            "pkg/ops/",
        ),
    ],
)
def test_a_file_finds_its_neighbours(tmp_path, monkeypatch, files, folder, impl):
    for name, text in {"pkg/util.py": "FACTOR = 2", "pkg/kernel.py": RELATIVE, **files}.items():
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / name).write_bytes(text.encode())
    monkeypatch.chdir(tmp_path / folder)
    assert main(["check", "flashmask_attention", "--impl", impl, "--device", "cpu", "--case", "rows/1"]) == 0
