"""Right loaders in less common styles, and wrong ones that look right. test_agreement.py mixes the common parts."""

import pytest

ONE = "--cell new --host sm100 --fault none"
HEAD = "import asyncio, collections, contextvars, functools, subprocess, sys, threading, time, types\n"
HEAD += "import opmatrix, paddle\n"
CARD = "paddle.device.cuda.get_device_capability()"
EP = "opmatrix.load('deep_ep')"

RIGHT = {
    "a joined thread": """
def entry():
    found = []
    thread = threading.Thread(target=lambda: found.append(opmatrix.resolve('deep_ep').value))
    thread.start()
    thread.join()
    return found
""",
    "a thread that nobody joins": """
def warm_up():
    global kept
    time.sleep(0.1)
    kept = opmatrix.resolve('deep_ep').value
def entry():
    threading.Thread(target=warm_up, daemon=True).start()
""",
    "a thread under asyncio": "async def entry():\n    return await asyncio.to_thread(opmatrix.load, 'deep_ep')",
    "a generator": f"def entry():\n    yield {EP}",
    "an async generator": f"async def entry():\n    yield {EP}",
    "a context variable": f"entry = contextvars.ContextVar('ep')\nentry.set({EP})",
    "a read-only mapping": f"entry = types.MappingProxyType({{'ep': collections.deque([{EP}])}})",
    "a partial's argument": f"def entry():\n    return functools.partial(print, file={EP})",
    "a module made by hand": f"entry = types.ModuleType('compat')\nentry.Buffer = {EP}.Buffer",
    "a proxy": f"class Proxy:\n    def __getattr__(self, name): return getattr({EP}, name)\nentry = Proxy()",
    "a command line": f"import argparse\nargparse.ArgumentParser().parse_args()\nentry = {EP}",
}


@pytest.mark.parametrize("source", RIGHT.values(), ids=RIGHT)
def test_a_right_loader_passes(probe, source):
    run = probe(HEAD + source, "loader:entry", ONE, "--fault ctrl-c")
    assert (run.status, run.findings, run.rows["new-sm100"]["summary"]) == (0, set(), "new"), run.out


def test_an_exit_that_quotes_the_cause_is_a_refusal(probe):
    source = f"{HEAD}try:\n    entry = {EP}\nexcept ImportError as error:\n    sys.exit(f'no deep_ep: {{error}}')"
    run = probe(source, "loader --host sm100 --fault none --fault no-nvcc")
    assert (run.status, run.findings) == (0, set())


def test_a_cell_reaches_an_interpreter_that_the_target_starts(probe):
    """In one cell only, since each such interpreter imports Paddle."""
    source = f"""{HEAD}
found = opmatrix.resolve('deep_ep')
if found.provider == 'new' and not opmatrix.resolve('flashmask_attention').provider:
    subprocess.run([sys.executable, '-c', 'import paddlefleet_ops.deep_ep'], check=True)
"""
    run = probe(source, "loader", ONE)
    assert (run.status, run.rows["new-sm100"]["summary"]) == (0, "new")


def test_a_folder_has_its_coroutines_and_context_managers_called(probe):
    source = f"import contextlib\n{HEAD}async def load():\n    return {EP}\n"
    source += f"@contextlib.contextmanager\ndef using():\n    yield {EP}"
    run = probe(source, ".", ONE)
    assert {(each["data"]["target"], each["summary"]) for each in run.results} == {
        ("loader.py:load", "new"),
        ("loader.py:using", "new"),
    }


@pytest.mark.parametrize("folder", ["src/app/layers", "app/layers"])
@pytest.mark.parametrize("line", ["from app.sizes import SIZE", "from ..sizes import SIZE"])
def test_a_project_without_init_files_is_found_from_the_files_own_folder(probe, tmp_path, monkeypatch, folder, line):
    (tmp_path / folder).mkdir(parents=True)
    monkeypatch.chdir(tmp_path / folder)
    files = {"pyproject.toml": "", f"{folder}/../sizes.py": "SIZE = 1", f"{folder}/moe.py": f"{line}\n{HEAD}ep = {EP}"}
    assert probe(files, "moe.py", ONE).status == 0


ON_HOPPER = f"{CARD}[0] == 9"
WRONG = {
    "None beside a global": (
        "seen = opmatrix.resolve('deep_ep')\ndef entry():\n    return opmatrix.resolve('deep_ep', 'old').value",
        ("missed", "sm100"),
    ),
    "a slip in a property": (
        f"class Backend:\n    @property\n    def ep(self):\n        return opmatrix.laod if {ON_HOPPER} else {EP}\n"
        "    def __getattr__(self, name): raise AttributeError(name)\nbackend = Backend()",
        ("escaped", "sm90"),
    ),
    "a reworded slip": (
        f"try:\n    entry = laod() if {ON_HOPPER} else {EP}\nexcept NameError as e:\n    raise ImportError from e",
        ("escaped", "sm90"),
    ),
    "a slip in a thread": (
        f"def work():\n    global kept\n    kept = laod() if {ON_HOPPER} else {EP}\n"
        "def entry():\n    thread = threading.Thread(target=work)\n    thread.start()\n    thread.join()",
        ("escaped", "sm90"),
    ),
    "a wrong path on one host": (
        f"if {ON_HOPPER}:\n    import paddlefleet_ops.deepep\nentry = {EP}",
        ("missed", "sm90"),
    ),
    "a refusal of the sibling": (
        f"if {CARD} != (10, 0):\n    raise ImportError('B200 only')\nentry = {EP}",
        ("missed", "sm103"),
    ),
    "a gate that lets 12.0 through": (
        f"if {CARD}[0] >= 9 and opmatrix.resolve('ops', 'new').value: from paddlefleet_ops import deep_ep as entry",
        ("wrong-card", "sm120"),
    ),
}


@pytest.mark.parametrize(("source", "finding"), WRONG.values(), ids=WRONG)
def test_a_wrong_loader_fails_in_one_scenario_alone(probe, source, finding):
    kind, host = finding
    name = "backend.ep" if "Backend" in source else "entry"
    run = probe(HEAD + source, f"loader:{name} --cell new --fault none --host {host}")
    assert (run.status, {(kind, at) for kind, _, at in run.findings}) == (1, {(kind, f"new-{host}")}), run.out + run.err


@pytest.mark.parametrize(
    ("source", "kind", "host"),
    [
        (f"if {ON_HOPPER}:\n    raise ImportError('Blackwell only')\nep = {EP}", "refused-host", "sm90"),
        (f"is_hopper = {ON_HOPPER}\nfrom paddlefleet_ops import deep_ep", "ungated", "sm120"),
    ],
)
def test_what_may_be_meant_is_a_warning(probe, source, kind, host):
    run = probe(HEAD + source, f"loader --cell new --fault none --host {host}")
    assert (run.status, [kind for kind, *_ in run.findings]) == (0, [kind])


def test_a_kernel_without_a_gate_is_an_error_where_the_targets_own_fallback_would_work(probe):
    source = """
        def load():
            try:
                from paddlefleet_ops.flash_mask.cute.interface import flashmask_attention
            except Exception:
                from paddle.nn.functional import flashmask_attention
            return flashmask_attention
    """
    run = probe(source, "loader:load --cell new+flash_mask --fault none --host sm120")
    assert run.findings == {("wrong-card", "loader.py:3", "new+flash_mask-sm120")}


def test_a_call_site_that_bypasses_the_shared_loader_loads_a_second_copy(probe):
    source = """
        import opmatrix
        def prepare():
            from paddlefleet_ops.deep_gemm import ceil_div
        def load():
            library = opmatrix.load("deep_gemm", ["standalone", "new"])
            prepare()
            return library
    """
    run = probe(source, "loader:load --cell new --host sm100 --fault none --fault standalone-beside")
    assert run.findings == {("two-providers", "loader.py:3", "new-sm100-standalone-beside")}


def test_a_secret_given_with_env_is_in_no_output(probe, tmp_path, capsys):
    from opmatrix.cli import main

    (tmp_path / "loader.py").write_text(
        "import os\nraise ValueError('x' * 180 + os.environ['DB_PASSWORD'] + 'y' * 900)"
    )
    files = ["--json", "out.json", "--markdown", "out.md"]
    assert main(["probe", "loader", *ONE.split(), "--env", "DB_PASSWORD=MADEUP it's MADEUP", *files]) == 1
    for text in (capsys.readouterr().out, (tmp_path / "out.json").read_text(), (tmp_path / "out.md").read_text()):
        assert "--env 'DB_PASSWORD=***'" in text
        assert "MADE" not in text
