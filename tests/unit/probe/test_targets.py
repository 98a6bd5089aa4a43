"""Getting real code to run unchanged, and finding what it loaded."""

import pytest

from opmatrix.matrix.cells import CELLS, HOSTS
from opmatrix.matrix.faults import FAULTS
from opmatrix.matrix.scenarios import Scenario, chosen_scenarios, combine
from opmatrix.probe import runner
from opmatrix.probe.display import fold
from opmatrix.probe.target import Target

ONE = "--cell new+flash_mask --host sm100 --fault none"
SOUND = "import opmatrix\nep = opmatrix.resolve('deep_ep').value\n"
NEW_ONLY = "try:\n    from paddlefleet_ops import deep_ep\nexcept Exception:\n    deep_ep = None\n"


@pytest.mark.parametrize(
    ("source", "name", "winners"),
    [
        ("def get(): return {'x': [load('deep_ep')]}", ":get", {"deep_ep": "new"}),
        ("def get(): return load('deep_ep').Buffer", ":get", {"deep_ep": "new"}),
        ("def get(): return load('deep_gemm').fp8_gemm_nt", ":get", {"deep_gemm": "new"}),
        ("class Layer:\n def __init__(self): self.ep = load('deep_ep')", ":Layer", {"deep_ep": "new"}),
        ("def get():\n global ep\n ep = load('deep_ep')", ":get", {"deep_ep": "new"}),
        ("def get():\n ep = load('deep_ep')\n return lambda: ep", ":get", {"deep_ep": "new"}),
        ("ep = load('deep_ep')\nfa = load('flashmask_attention')", ":fa", {"flashmask_attention": "new"}),
        ("a = load('deep_ep', 'paddle')\nb = load('deep_ep')\nc = a", "", {"deep_ep": "new"}),
        ("class Mine(load('deep_ep').Buffer): pass", "", {"deep_ep": "new"}),
        ("class Kernels: ep = load('deep_ep')", "", {"deep_ep": "new"}),
        ("class Box: __slots__ = ('ep', 'unset')\nbox = Box()\nbox.ep = load('deep_ep')", "", {"deep_ep": "new"}),
        ("root = load('ops')\nep = root.deep_ep", "", {"deep_ep": "new"}),
        ("ep = load('deep_ep', 'paddle')\nmm = load('deep_gemm')", "", {"deep_ep": "paddle", "deep_gemm": "new"}),
    ],
)
def test_the_winner_is_what_the_target_returns_or_keeps(probe, source, name, winners):
    run = probe(f"from opmatrix import load\n{source}", f"loader{name}", ONE)
    assert run.rows["new+flash_mask-sm100"]["data"]["winners"] == winners


def test_a_file_runs_under_its_dotted_name_with_stubs_and_without_its_heavy_init(probe):
    source = """
        import dataclasses, typing
        import triton.language as tl
        from heavy.log import Logger, LoadError, logger
        from ..names import OPERATOR
        import opmatrix

        @tl.jit
        def kernel(block: tl.constexpr = 4, x: typing.Optional[tl.tensor] = None, y: tl.tensor | None = None): pass

        @tl.autotune(configs=[tl.Config({"n": 1})])
        def tuned(): return OPERATOR

        @dataclasses.dataclass
        class Config:
            log: Logger = logger

        class Quiet(Logger, level=1):
            def __init__(self): super().__init__("quiet")

        Quiet()
        try:
            with logger.timer():
                raise LoadError("optional")
        except LoadError:
            logger.info("going on")
        ep = opmatrix.resolve(tuned()).value
    """
    files = {
        "src/app/__init__.py": "raise SystemExit",
        "src/app/names.py": "import os\nOPERATOR = os.environ['WHICH']",
        "src/app/layers/moe.py": source,
    }
    run = probe(files, "src/app/layers/moe.py --skip-init app --stub triton --stub heavy --env WHICH=deep_ep", ONE)
    assert (run.status, run.err) == (0, "")


@pytest.mark.parametrize(
    ("source", "words", "message"),
    [
        (
            "import triton.language",
            "loader",
            "loader.py:1 imports triton, which is not installed. Install it, or add --stub triton",
        ),
        (
            "import plat\nif plat.is_cuda(): pass",
            "loader --stub plat",
            "plat.is_cuda() was tested for truth at loader.py:2",
        ),
        ("import plat\ntry: plat.sm >= 100\nexcept: pass", "loader --stub plat", "plat.sm was compared at loader.py:2"),
        ("import plat\nplat.sm == 90", "loader --stub plat", "plat.sm was compared"),
        (SOUND, "lodaer", "There is no module lodaer"),
        (SOUND, "lodaer.py", "There is no file"),
        (SOUND, "loader:laod", "loader has no laod"),
        (SOUND, "loader:", "After the colon"),
        (SOUND, "my-loader", "neither a module name nor"),
        ("def load(name, order): pass", "loader:load", "load needs arguments"),
        (SOUND, "loader --stub paddlefleet_ops", "provides that module"),
        (SOUND, "loader --stub loader", "would replace the target"),
        (SOUND, "loader --stub a,b", "one dotted module name"),
        (SOUND, "loader --skip-init loader", "would skip the target"),
        (SOUND, "loader --env SWITCH", "NAME=VALUE"),
        (SOUND, "loader --host sm9", "Did you mean 'sm90'"),
        (SOUND, "", "Nothing to probe"),
    ],
)
def test_a_wrong_call_names_its_remedy(probe, source, words, message):
    run = probe(source, words, ONE)
    assert run.status == 2
    assert message in run.err


@pytest.mark.parametrize("source", ["from app import envs", "import app; app.envs"])
def test_a_name_from_a_skipped_init_is_a_wrong_call(probe, source):
    run = probe({"app/__init__.py": "envs = 1", "app/moe.py": source}, "app.moe --skip-init app", ONE)
    assert run.status == 2
    assert "whose __init__ was skipped" in run.err


def test_a_heavy_init_gets_both_remedies(probe):
    run = probe({"app/__init__.py": "import webframework", "app/moe.py": SOUND}, "app.moe", ONE)
    assert "add --stub webframework or --skip-init app" in run.err


CONFIG = """
    [tool.opmatrix]
    host = "SM90"
    fault = ["none"]
    [[tool.opmatrix.targets]]
    target = "loader.py"
    accept = [{ finding = "missed", reason = "We dropped the old API." }]
"""


def test_an_accepted_finding_passes_and_a_stale_entry_fails(probe):
    accepted = probe({"loader.py": NEW_ONLY, "pyproject.toml": CONFIG})
    assert accepted.status == 0
    assert "accepted: We dropped the old API." in accepted.out
    assert probe({}, "loader --cell old --cell new").status == 0

    stale = probe(SOUND)
    assert stale.status == 1
    assert "finding = 'missed' no longer matches" in stale.out
    assert probe({}, "--cell new").status == 0


def test_an_entry_covers_only_the_scenarios_that_it_names(probe):
    run = probe({"loader.py": NEW_ONLY, "pyproject.toml": CONFIG.replace("reason =", 'cell = "old", reason =')})
    assert run.findings == {("missed", "loader.py:2", "old+flash_mask-sm90")}


@pytest.mark.parametrize(
    ("table", "message"),
    [
        ('stubs = ["triton"]', "Did you mean 'stub'"),
        ('env = ["A=1"]', "env must be a table"),
        ("env = { A = true }", "env.A must be text"),
        ('timeout = "10"', "number of seconds"),
        ('targets = [{ operator = "deep_ep" }]', "target must be text"),
        ('targets = [{ target = "loader", accept = [{ finding = "missed" }] }]', "needs a finding and a reason"),
        ('targets = [{ target = "loader", accept = [{ finding = "mised", reason = "x" }] }]', "Did you mean 'missed'"),
        ("targets = [", "Cannot read"),
    ],
)
def test_bad_configuration_names_the_file_and_the_key(probe, table, message):
    run = probe({"loader.py": SOUND, "pyproject.toml": f"[tool.opmatrix]\n{table}"}, "loader")
    assert run.status == 2
    assert "pyproject.toml" in run.err
    assert message in run.err


def test_where_cuda_may_have_started_a_fresh_interpreter_is_used(tmp_path, monkeypatch):
    (tmp_path / "loader.py").write_text(SOUND)
    monkeypatch.setattr(runner, "can_fork", lambda: False)
    monkeypatch.delattr(runner.process, "fork")
    target = Target("loader", "loader", None, [str(tmp_path)], timeout=120)
    assert runner.run_jobs(target, [(Scenario("old"), None)])[0].held == {"deep_ep": "old"}


def test_the_plan():
    healthy = len(CELLS) * len(HOSTS)
    default = chosen_scenarios()
    assert sum(scenario.fault is None for scenario in default) == healthy
    assert {scenario.fault for scenario in default} == {None, *FAULTS} - {"abort", "hang"}
    assert len(chosen_scenarios(everything=True)) == healthy * (len(FAULTS) - 1)
    assert chosen_scenarios(["neither"], ["cpu"], ["hang"]) == [Scenario("neither", "cpu", "hang")]


def test_folded_rows_stand_for_exactly_their_scenarios():
    scenarios = [
        *combine(CELLS, ["cpu", "sm80"], [None]),
        *combine(["old", "old+flash_mask", "new"], HOSTS, ["no-nvcc", "no-device"]),
    ]
    assert fold(scenarios) == [("all", "cpu, sm80", "-"), ("old[+flash_mask], new", "all", "no-nvcc, no-device")]


@pytest.mark.parametrize(
    ("file", "first_line"), [("one/deep_ep.py", ""), ("one/platform.py", ""), ("one/moe.py", "from . import sibling")]
)
def test_a_file_in_a_plain_folder_gets_a_name_that_works(probe, file, first_line):
    assert probe({file: f"{first_line}\n{SOUND}", "one/sibling.py": ""}, file, ONE).status == 0


def test_a_file_that_another_module_would_shadow_is_a_wrong_call(probe):
    assert "is another module" in probe({"deep_ep.py": SOUND}, "deep_ep.py").err


def test_a_replay_works_in_a_subfolder(probe, tmp_path, monkeypatch):
    probe({"loader.py": NEW_ONLY, "pyproject.toml": CONFIG.partition("accept")[0], "docs/index.md": ""}, "--cell new")
    monkeypatch.chdir(tmp_path / "docs")
    replay = probe({}).out.partition("replay: opmatrix probe ")[2].partition("\n")[0]
    assert probe({}, replay).findings == {("missed", str(tmp_path / "loader.py:2"), "old-sm90")}


@pytest.mark.parametrize(
    ("kernels", "place"), [("raise ImportError('compile the kernels')", "app/kernels.py:1"), ("", "app/moe.py:1")]
)
def test_an_unrelated_module_that_does_not_import_is_a_wrong_call(probe, kernels, place):
    files = {"app/__init__.py": "", "app/kernels.py": kernels, "app/moe.py": f"from .kernels import fused\n{SOUND}"}
    run = probe(files, "app.moe", ONE)
    assert run.status == 2
    assert f"app.kernels fails at {place}" in run.err
    assert run.err.endswith("add --stub app.kernels\n")


def test_the_stub_to_add_is_the_module_behind_a_reworded_failure(probe):
    utils = "try:\n from kernels import fused\nexcept Exception:\n raise ImportError('check your install')"
    run = probe({"kernels.py": "", "utils.py": utils, "loader.py": f"import utils\n{SOUND}"}, "loader", ONE)
    assert run.err.endswith("add --stub kernels\n")


def test_a_module_that_refuses_some_hosts_is_no_wrong_call(probe):
    gate = "import paddle\nif paddle.cuda.get_device_capability()[0] != 9:\n raise ImportError('Hopper only')"
    run = probe({"gate.py": gate, "loader.py": f"import gate\n{SOUND}"}, "loader --host sm90", ONE)
    assert run.status == 0
