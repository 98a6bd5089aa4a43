"""`opmatrix probe FOLDER`: what it finds by itself, and that sharing work changes no result."""

import textwrap
from pathlib import Path

import pytest

from opmatrix.probe import runner
from opmatrix.probe.discovery import discover

ONE = "--cell new --host sm100 --fault none"
SOUND = "import opmatrix\nep = opmatrix.resolve('deep_ep').value\n"
BARE = "try:\n    from paddlefleet_ops import deep_gemm\nexcept:\n    deep_gemm = None\n"


@pytest.mark.parametrize(
    ("source", "names"),
    [
        ("import paddlefleet_ops", [None]),
        ("from paddlefleet import ops", [None]),
        ("import paddlefleet\nep = paddlefleet.ops.deep_ep", [None]),
        ("from paddle.incubate.fp8 import deep_gemm", [None]),
        ("from paddle.nn.functional.flash_attention import flashmask_attention", [None]),
        ("import importlib\nfor n in ('paddlefleet.ops', 'x'): importlib.import_module(n)", [None]),
        ("def get():\n import deep_ep\n return deep_ep", ["get"]),
        ("def _try():\n import deep_ep\n return deep_ep\ndef get():\n return _try()", ["get"]),
        ("def setup():\n global ep\n import deep_ep as ep", ["setup"]),
        ("class Layer:\n def __init__(self):\n  import deep_ep\n  self.ep = deep_ep", ["Layer"]),
        ("import opmatrix\ndef get(): return opmatrix.load('deep_ep')", ["get"]),
        ("import paddlefleet_ops as ops\ndef get(): return ops.deep_ep", [None, "get"]),
        ("def main():\n import deep_ep\n return 0", [None]),
        ("import pytest\n@pytest.fixture\ndef ep():\n import deep_ep\n return deep_ep", [None]),
        ("# import deep_ep\nbackend = 'deep_ep'", []),
        ("from . import deep_gemm\nfrom paddlefleet.models import gpt", []),
        ("import typing\nif typing.TYPE_CHECKING:\n import deep_ep", []),
    ],
)
def test_discovery_names_the_module_and_its_loaders(tmp_path, source, names):
    (tmp_path / "moe.py").write_text(source)
    assert [found.name for found in discover(tmp_path)] == names


def test_discovery_keeps_to_the_projects_own_code(tmp_path):
    for name in ("app/a.py", ".git/b.py", "build/lib/c.py", "env/d.py", "third/deep_ep/__init__.py", "env/pyvenv.cfg"):
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text("import deep_ep")
    assert [found.file for found in discover(tmp_path)] == [tmp_path / "app/a.py"]


def test_discovery_follows_a_root_that_another_module_names(tmp_path):
    (tmp_path / "names.py").write_text("ROOTS = ('paddlefleet.ops', 'paddlefleet_ops')")
    (tmp_path / "moe.py").write_text(
        "import importlib, names\ndef get(): return importlib.import_module(names.ROOTS[0])"
    )
    (tmp_path / "plugins.py").write_text("import importlib\nROOTS = 'a'\nimportlib.import_module(ROOTS)")
    assert [(found.file.name, found.name) for found in discover(tmp_path)] == [("moe.py", "get")]


def statuses(run):
    return {result["data"]["target"]: result["status"] for result in run.results}


@pytest.mark.parametrize("folder", [".", "./app", "app/"])
def test_a_folder_needs_no_flag_and_lists_its_stand_ins(probe, folder):
    files = {
        "app/__init__.py": "import absent_heavy.sub",
        "app/gemm.py": BARE,
        "app/ep.py": """
            try:
                import absent_optional
            except ImportError:
                absent_optional = None
            assert absent_optional is None

            def get():
                import opmatrix
                return opmatrix.resolve("deep_ep").value
        """,
        "app/other.py": "raise SystemExit",
    }
    run = probe(files, folder, ONE)
    assert statuses(run) == {"app/ep.py:get": "passed", "app/gemm.py": "failed"}
    assert run.findings == {("swallowed-interrupt", "app/gemm.py:3", "new-sm100")}
    assert "by stubs: absent_heavy\n" in run.out


def test_the_version_of_a_missing_dependency_is_stood_in_for_unless_guarded(probe):
    source = """
        from importlib.metadata import PackageNotFoundError, version
        assert version("absent-hub").count(".") == 2
        try:
            version("absent-extra")
            raise SystemExit
        except PackageNotFoundError:
            pass
    """
    run = probe({"moe.py": textwrap.dedent(source) + SOUND}, ".", ONE)
    assert (run.status, "by stubs: absent-hub\n" in run.out) == (0, True)
    assert "add --infer-stubs" in probe({}, "moe.py", ONE).err


def test_a_dependency_is_needed_where_the_guards_fallback_does_not_exist(probe):
    files = {
        "app/__init__.py": "try:\n    import app.slow\nexcept ImportError:\n    import app.fast",
        "app/slow.py": "import absent_words\nDATA = absent_words.__file__",
        "app/moe.py": SOUND,
    }
    run = probe(files, ".", ONE)
    assert (run.status, "by stubs: absent_words\n" in run.out) == (0, True)


@pytest.mark.parametrize(
    "header",
    [
        "try:\n    import absent_jit\nexcept ImportError:\n    absent_jit = None\n@absent_jit.jit\ndef kernel(): pass",
        "from importlib.util import find_spec\nif not find_spec('absent_jit'):\n    raise ImportError('Install it.')",
    ],
)
def test_a_guarded_module_that_the_code_cannot_do_without_is_stood_in_for(probe, header):
    optional = "try:\n    import absent_extra\nexcept ImportError:\n    pass"
    run = probe({"moe.py": f"{optional}\n{header}\n{SOUND}"}, ".", ONE)
    assert (run.status, "by stubs: absent_jit\n" in run.out) == (0, True)


def test_a_stand_in_never_hides_a_broken_fallback(probe):
    source = "try:\n    from absent_engine import ep\nexcept ImportError:\n    import paddlefleet_ops.deepep as ep"
    run = probe({"moe.py": source, "good.py": SOUND}, ".", ONE)
    assert (run.status, "by stubs" in run.out, "paddlefleet_ops.deepep" in run.out) == (1, False, True)


UNBUILT = {
    "app/__init__.py": "",
    "app/kernels/__init__.py": "try:\n    from .native import *\nexcept ImportError:\n    pass",
}


@pytest.mark.parametrize("capability", [9, 10])
def test_the_front_of_kernels_that_were_never_built_is_stood_in_for(probe, capability):
    source = (
        f"import paddle\nif paddle.device.get_device_capability()[0] == {capability}:\n from .kernels import quant\n"
    )
    run = probe({**UNBUILT, "app/gemm.py": source + BARE}, ". --cell new --host sm90 --host sm100 --fault none")
    assert {row["summary"] for row in run.results} == {"new"}
    assert "by stubs: app.kernels\n" in run.out


def test_a_target_that_fails_on_every_gpu_is_not_run_and_told_once(probe):
    source = """
        import paddle
        if paddle.is_compiled_with_cuda():
            from .kernels import quant
        import paddlefleet_ops
        def get(): return paddlefleet_ops.deep_ep
    """
    run = probe({**UNBUILT, "app/moe.py": source}, ". --no-infer-stubs --cell new --host cpu --fault none")
    assert (run.status, set(statuses(run).values())) == (1, {"not run"})
    assert run.out.count("cannot-run") == run.out.count("app/moe.py:3: not run: cannot-run") == 1


@pytest.mark.parametrize(
    "header",
    [
        "import typing\nclass Box(absent.Model, typing.Generic[typing.AnyStr]): pass\nclass Text(Box[str]): pass",
        "major, minor = absent.cuda.get_device_capability()",
        "from absent.language import *\n@prim_func\ndef kernel(): pass\nassert len([]) == 0",
        "class Settings(absent.Model): pass\nSettings().model_dump()",
    ],
)
def test_a_stand_in_serves_an_ordinary_module_header(probe, header):
    assert probe({"moe.py": f"import absent\n{header}\n{SOUND}"}, ".", ONE).status == 0


@pytest.mark.parametrize(
    "refusal", ["pytest.skip('no', allow_module_level=True)", "raise unittest.SkipTest", "exit(1)"]
)
def test_a_test_may_skip_and_a_script_may_exit(probe, refusal):
    source = f"import pytest, unittest\nfrom sys import exit\n{SOUND}if ep is None:\n    {refusal}"
    assert probe({"check.py": source}, ". --cell neither --host sm100 --fault none").status == 0


def test_an_import_behind_a_switch_is_listed_although_another_is_reached(probe):
    source = """
        import os
        def get():
            if os.environ.get("USE_FORK"):
                from paddlefleet_ops import deep_ep
            else:
                from paddle.distributed.communication import deep_ep
            return deep_ep
    """
    assert "moe.py:4: not run: not-reached" in probe({"moe.py": source}, ".").out
    assert "not-reached" not in probe({}, ".", ONE).out


def test_a_bare_name_is_still_one_module(probe):
    run = probe({"app/__init__.py": SOUND, "app/gemm.py": BARE}, "app", ONE)
    assert (run.status, statuses(run)) == (0, {"app": "passed"})


def test_a_folder_without_a_target_does_not_pass(probe):
    run = probe({"app/plain.py": "x = 1"}, ".")
    assert run.status == 1
    assert "nothing ran" in run.out


@pytest.mark.parametrize(
    ("source", "place", "cause"),
    [
        ("import helper\nimport paddlefleet_ops", "helper.py:2", "KeyError: 'HOME_OF_MODELS'"),
        ("import paddlefleet_ops\ndef broken(:", "bad.py:2", "cannot read this file"),
        ("import os\nos._exit(3)\nimport paddlefleet_ops", "bad.py:3", "status 3"),
    ],
)
def test_a_target_that_cannot_run_loses_no_other(probe, source, place, cause):
    helper = """
        try:
            {}["HOME_OF_MODELS"]
        except KeyError as error:
            raise ImportError("Could not import module 'Thing'.") from error
    """
    run = probe({"bad.py": source, "helper.py": helper, "good.py": SOUND}, ".", ONE)
    assert (run.status, statuses(run)) == (1, {"bad.py": "not run", "good.py": "passed"})
    assert place in run.out
    assert cause in run.out
    assert "INCOMPLETE" in run.out


@pytest.mark.parametrize(
    ("targets", "call"), [('"moe.py:get"', "."), ('"moe.py"', "."), ('"moe.py:get", "."', "")], ids=str
)
def test_a_configured_target_does_not_hide_the_other_imports_of_its_file(probe, targets, call):
    source = """
        import opmatrix
        def get():
            return opmatrix.load("deep_ep")
        deep_ep = get()
        def multiply(a, b, d):
            from paddlefleet.ops import deep_gemm
            deep_gemm.fp8_gemm_nt(a, b, d)
    """
    config = f'[tool.opmatrix]\nsupports = ["new"]\ntargets = [{targets}]'
    run = probe({"moe.py": source, "pyproject.toml": config}, call, "--strict")
    assert (run.status, run.out.count("moe.py:6: not run: not-reached")) == (1, 1)


@pytest.mark.parametrize(("setting", "status"), [("", 0), ("infer-stubs = false", 1)])
def test_a_configured_target_keeps_the_stubs_of_its_folder(probe, setting, status):
    source = "import absent_heavy, opmatrix\ndeep_ep = opmatrix.load('deep_ep')"
    config = f'[tool.opmatrix]\ntargets = ["moe.py", "gemm.py"]\n{setting}'
    files = {"moe.py": source, "gemm.py": source.replace("deep_ep", "deep_gemm"), "pyproject.toml": config}
    run = probe(files, ".", ONE)
    assert (run.status, "by stubs: absent_heavy" in run.out) == (status, not status)


def test_a_configured_target_that_cannot_run_loses_no_other(probe):
    files = {
        "pyproject.toml": '[tool.opmatrix]\ntargets = ["gemm.py", "needy.py"]',
        "gemm.py": BARE,
        "needy.py": "import absent_one, absent_two\nimport paddlefleet_ops",
    }
    run = probe(files, ONE)
    assert (run.status, statuses(run)) == (1, {"gemm.py": "failed", "needy.py": "not run"})
    assert "absent_one" in run.out
    assert "absent_two" in run.out


def test_an_import_that_nothing_reaches_is_listed_and_fails_under_strict(probe):
    files = {"good.py": SOUND, "late.py": "def forward(x):\n    import deep_ep\n    return deep_ep.run(x)"}
    run = probe(files, ".", ONE)
    assert (run.status, statuses(run)) == (0, {"good.py": "passed", "late.py": "not run"})
    assert "late.py:2: not run: not-reached" in run.out
    assert probe({}, ". --strict", ONE).status == 1


def test_one_target_leaves_nothing_for_the_next(probe):
    source = "import state\nstate.seen.append(__name__)\nassert state.seen == [__name__]\n" + SOUND
    run = probe({"a.py": source, "b.py": source, "state.py": "seen = []"}, ".", ONE)
    assert statuses(run) == {"a.py": "passed", "b.py": "passed"}


LOOKERS = {
    "new_only": "from paddlefleet_ops import deep_ep",
    "old_only": "from paddlefleet.ops import deep_ep",
    "builtin": "from paddle.distributed.communication import deep_ep",
    "by_spec": """
        import importlib.util
        if importlib.util.find_spec("paddlefleet"):
            from paddle.distributed.communication import deep_ep
    """,
    "by_version": """
        import importlib.metadata
        importlib.metadata.version("paddlefleet-ops")
        from paddle.distributed.communication import deep_ep
    """,
    "through_a_library": "from outside import deep_ep\nif False: import paddlefleet_ops",
}


@pytest.mark.parametrize("source", LOOKERS.values(), ids=LOOKERS)
def test_shared_work_gives_what_a_run_of_its_own_gives(probe, source, tmp_path, monkeypatch):
    (tmp_path / "libraries").mkdir()
    (tmp_path / "libraries/outside.py").write_text("from paddlefleet_ops import deep_ep")
    monkeypatch.syspath_prepend(tmp_path / "libraries")
    scenarios = "--host sm100 --fault none --fault missing-library --fault no-builtin-deep-ep --fault no-device"
    shared = probe({"app/moe.py": textwrap.dedent(source)}, "./app", scenarios)
    alone = probe({}, "app/moe.py", scenarios)
    summaries = [{name: row["summary"] for name, row in run.rows.items()} for run in (shared, alone)]
    assert summaries[0] == summaries[1]
    assert len(set(summaries[0].values())) > 1
    assert shared.findings == alone.findings


def test_scenarios_that_a_target_cannot_tell_apart_run_once(probe, monkeypatch):
    monkeypatch.setattr(runner.process, "usable_cores", lambda: 1)
    source = "open('runs', 'a').write('.')\nfrom paddle.distributed.communication import deep_ep"
    run = probe({"app/moe.py": source}, "./app --host sm100 --fault none")
    assert len(run.rows) == 8
    assert len(Path("runs").read_text()) == 2  # one goes ahead of the rest


def test_a_library_is_imported_once_but_for_the_parts_that_ask_the_cell(probe, tmp_path, monkeypatch):
    files = {
        "libraries/hub/__init__.py": "open('runs', 'a').write('.')\ntry:\n import torch\nexcept ImportError:\n pass",
        "libraries/hub/host.py": "import importlib as i\nHAS_GPU = i.import_module('paddle').is_compiled_with_cuda()",
        "libraries/hub/choice.py": "from . import host\nHAS_GPU = host.HAS_GPU",
        "app/moe.py": "from hub.choice import HAS_GPU\nif HAS_GPU:\n from paddlefleet_ops import deep_ep",
    }
    (tmp_path / "libraries").mkdir()
    monkeypatch.syspath_prepend(tmp_path / "libraries")
    run = probe(files, "./app --cell new --host cpu --host sm90 --fault none")
    assert {name: row["summary"] for name, row in run.rows.items()} == {"new-cpu": "none", "new-sm90": "new"}
    assert len(Path("runs").read_text()) == 2  # in the first trial, and then in the process that the others fork from


def test_a_folder_is_probed_without_forks_too(probe, monkeypatch):
    monkeypatch.setattr(runner, "can_fork", lambda: False)
    monkeypatch.setattr(runner.process, "spawn", runner.process.fork)
    assert probe({"gemm.py": BARE}, ".", ONE).findings == {("swallowed-interrupt", "gemm.py:3", "new-sm100")}
