"""Each kind of bug is found unaided, at its line, and sound code gets no finding."""

import sys

import pytest

from opmatrix.loader.catalog import LOADABLE

ONE = "--cell new --host sm100 --fault none"
GUARDED = """
    def load():
        try:
            import {root}.deep_ep as deep_ep
        except Exception:
            return None
        return deep_ep
"""
FALLBACK = """
    try:
        import paddlefleet.ops.deep_ep as deep_ep
    except ImportError:
        try:
            import paddlefleet_ops.deep_ep as deep_ep
        except ImportError:
            deep_ep = None
"""


# tests/unit/matrix holds the winner of each operator under each fault.
@pytest.mark.parametrize(
    "operator", [name if name == "deep_ep" else pytest.param(name, marks=pytest.mark.soak) for name in LOADABLE]
)
def test_our_own_loader_gets_no_finding(probe, operator):
    run = probe({}, "opmatrix:load --operator", operator)
    assert (run.status, run.findings) == (0, set())
    assert run.rows["new+flash_mask-sm100"]["summary"] == "new"
    assert not any(name.endswith(("abort", "hang")) for name in run.rows)


@pytest.mark.parametrize(
    ("root", "missed", "tip"),
    [("paddlefleet_ops", "old", "paddlefleet.ops"), ("paddlefleet.ops", "new", "paddlefleet_ops")],
)
def test_one_name_only(probe, root, missed, tip):
    run = probe(GUARDED.format(root=root), "loader:load --host sm90 --fault none")
    assert run.status == 1
    assert run.findings == {("missed", "loader.py:3", f"{missed}{build}-sm90") for build in ("", "+flash_mask")}
    assert f"Also try {tip}," in run.out


def test_the_replay_line_finds_the_same(probe):
    first = probe(GUARDED.format(root="paddlefleet_ops"), "loader.py:load --host sm90 --fault none")
    again = probe({}, first.out.partition("replay: opmatrix probe ")[2].partition("\n")[0])
    assert list(again.rows) == ["old-sm90"]
    assert again.findings == {("missed", "loader.py:3", "old-sm90")}


def test_a_fallback_behind_except_import_error(probe):
    run = probe(FALLBACK, "loader --cell old")
    assert {("escaped", "loader.py:2", "old-sm80"), ("escaped", "loader.py:2", "old-sm90-no-nvcc")} <= run.findings
    assert run.rows["old-sm100"]["status"] == "passed"


def test_a_providers_exception_is_fine_for_a_target_that_cannot_do_without(probe):
    run = probe("import paddlefleet.ops.deep_ep as deep_ep", "loader --cell old --host sm80 --host sm90 --fault none")
    assert run.rows["old-sm80"]["summary"].startswith("raised RuntimeError")
    assert run.status == 0


def test_a_bare_except_is_found_behind_an_earlier_import(probe):
    source = """
        import opmatrix
        root = opmatrix.resolve("ops").value
        try:
            from paddlefleet_ops import deep_ep
        except:
            deep_ep = None
    """
    assert probe(source, "loader", ONE).findings == {("swallowed-interrupt", "loader.py:5", "new-sm100")}
    assert probe(source.replace("deep_ep = None", "raise"), "loader", ONE).status == 0


@pytest.mark.parametrize(
    ("last_line", "hidden"),
    [
        ('raise ImportError("install deep_ep")', True),
        ('raise ImportError("install deep_ep") from error', False),
        ('raise ImportError(f"no deep_ep: {error}") from None', False),
    ],
)
def test_an_error_that_hides_the_cause(probe, last_line, hidden):
    source = f"try:\n    from paddlefleet_ops import deep_ep\nexcept Exception as error:\n    {last_line}"
    run = probe(source, "loader --cell new --host sm100 --fault no-nvcc")
    assert run.findings == ({("hidden-cause", "loader.py:4", "new-sm100-no-nvcc")} if hidden else set())


@pytest.mark.parametrize(
    ("line", "kind"),
    [
        ("logging.getLogger().handlers.clear()", "logging-handlers"),
        ("logging.root.handlers = []", "logging-handlers"),
        ("r = logging.root; r.handlers = [h for h in r.handlers if not hasattr(h, 'stream')]", "logging-handlers"),
        ("logging.basicConfig(force=True)", "logging-handlers"),
        ("paddle.enable_compat(silent=True)", "global-proxy"),
        ("sys.exit(3)", "escaped"),
        ("saved = logging.root.handlers[:]; logging.root.handlers.clear(); logging.root.handlers += saved", None),
        ("with paddle.use_compat_guard(silent=True): pass", None),
    ],
)
def test_side_effects(probe, line, kind):
    run = probe(
        f"import logging, sys, opmatrix, paddle\nep = opmatrix.resolve('deep_ep')\n{line}",
        "loader --operator deep_ep",
        ONE,
    )
    assert run.findings == ({(kind, "loader.py:3", "new-sm100")} if kind else set())


@pytest.mark.parametrize("imports_target", ["", "from . import moe"])
def test_what_a_parent_package_does_is_not_counted(probe, imports_target):
    parent = f"""
        import logging, paddle
        {imports_target}
        try:
            import paddlefleet_ops
        except:
            pass
        logging.root.handlers.clear()
        paddle.enable_compat(silent=True)
    """
    files = {"app/__init__.py": parent, "app/moe.py": "import opmatrix\nep = opmatrix.resolve('deep_ep').value"}
    assert probe(files, "app/moe.py", ONE).status == 0


def test_a_host_where_it_never_loads_is_not_used_here_and_standalone_is_optional(probe):
    source = """
        import opmatrix
        def load():
            if opmatrix.flash_attention_version() != 3:
                return opmatrix.resolve("deep_gemm", ["old", "new"]).value
    """
    run = probe(source, "loader:load --host sm90 --host sm100 --cell new --fault none --fault standalone-only")
    assert (run.status, run.rows["new-sm90"]["summary"]) == (0, "not used here")


def test_an_order_given_in_the_environment_is_what_the_target_is_held_to(probe):
    run = probe({}, "opmatrix:load --operator deep_ep --env OPMATRIX_DEEP_EP=new --host sm100 --fault none")
    assert (run.status, run.rows["both-sm100"]["summary"]) == (0, "new")


def test_a_target_that_never_gets_an_operator_does_not_pass(probe):
    run = probe("import opmatrix\nopmatrix.resolve('deep_ep')", "loader", ONE)
    assert run.status == 1
    assert "got no operator in any scenario" in run.out


@pytest.mark.parametrize(("fault", "words"), [("abort", "killed by SIGABRT"), ("hang", "still running")])
def test_a_dead_or_stalled_process_is_a_result(probe, fault, words):
    run = probe(FALLBACK, "loader --cell new --host sm100 --timeout 4 --fault", fault)
    assert run.status == 1
    assert words in run.rows[f"new-sm100-{fault}"]["summary"]
    assert "loader.py" in run.rows[f"new-sm100-{fault}"]["detail"]
    assert ("raise --timeout" in run.out) == (fault == "hang")


def test_hostile_exception_text_stays_text(probe):
    run = probe("raise ValueError('[bold]\\x1b[2J' + 'x' * 10**6)", "loader", ONE)
    assert "[bold]\\x1b[2J" in run.out
    assert len(run.out) < 5000


def test_a_path_that_never_works_is_found_behind_the_builtin(probe):
    source = """
        from paddle.nn.functional import flashmask_attention
        try:
            from paddlefleet_ops.flashmask.cute.interface import flashmask_attention as fa4
        except Exception:
            fa4 = None
    """
    run = probe(source, "loader --cell new+flash_mask --host sm100 --host sm90 --fault none")
    assert run.findings == {("missed", "loader.py:3", "new+flash_mask-sm100")}


def test_a_standalone_fallback_that_forgets_the_proxy(probe):
    source = """
        import opmatrix, sys
        sys.modules["torch"] = None
        ep = opmatrix.resolve("deep_ep", ["old", "new"]).value
        try:
            ep = ep or __import__("deep_ep")
        except Exception:
            pass
    """
    run = probe(source, "loader --cell neither --host sm100 --fault standalone-only")
    assert run.findings == {("missed", "loader.py:5", "neither-sm100-standalone-only")}


def test_a_target_that_asks_for_the_builtin_alone_has_chosen_it(probe):
    source = "from paddle.distributed.communication import deep_ep"
    assert probe(source, "loader --host sm100 --fault none --fault no-builtin-deep-ep").status == 0


def test_one_proxy_name_only_gets_the_other_as_its_fix(probe):
    source = "import opmatrix, paddle\npaddle.compat.enable_torch_proxy(scope='x')\nep = opmatrix.load('deep_ep')"
    assert "Call paddle.enable_compat if it is callable" in probe(source, "loader --fault new-proxy-name-only").out
    refusal = "import opmatrix\nep = opmatrix.resolve('deep_ep').value\nassert ep"
    assert "Make this line safe" in probe(refusal, "loader --fault old-proxy-name-only").out


@pytest.mark.skipif(sys.version_info < (3, 11), reason="notes and exception groups came with Python 3.11")
@pytest.mark.parametrize(
    "ending",
    ['raise refusal from ExceptionGroup("every provider", errors)', "refusal.add_note(str(errors[0])); raise refusal"],
)
def test_a_cause_in_a_group_or_a_note_is_not_hidden(probe, ending):
    source = f"""
        errors, refusal = [], ImportError("no deep_ep")
        try:
            from paddlefleet_ops import deep_ep
        except Exception as error:
            errors.append(error)
        if errors:
            {ending}
    """
    assert probe(source, "loader --cell new --host sm100 --fault no-nvcc").status == 0


def test_a_gate_met_through_an_attribute_can_be_hidden_too(probe):
    source = """
        import paddlefleet_ops
        try:
            deep_ep = paddlefleet_ops.deep_ep
        except RuntimeError:
            raise ImportError("install deep_ep") from None
    """
    run = probe(source, "loader --cell new --host sm80 --fault none")
    assert run.findings == {("hidden-cause", "loader.py:5", "new-sm80")}


def test_an_exit_on_ctrl_c_does_not_swallow_it(probe):
    source = """
        import opmatrix
        try:
            ep = opmatrix.resolve("deep_ep").value
        except KeyboardInterrupt:
            raise SystemExit(130)
    """
    assert probe(source, "loader", ONE, "--fault ctrl-c").status == 0


def test_a_target_that_needs_two_operators_may_stop_where_one_is_unavailable(probe):
    source = "import opmatrix\nmm = opmatrix.load('deep_gemm', {})\nfa = opmatrix.load('flashmask_attention')"
    places = "loader --cell new --cell new+flash_mask --host sm100 --fault none"
    assert probe(source.format(None), places).status == 0
    old_only = probe(source.format("'old'"), places, "--operator deep_gemm")
    assert old_only.findings == {("missed", "loader.py:2", "new+flash_mask-sm100")}


def test_a_finding_is_never_placed_in_a_fake(probe):
    source = "import opmatrix\nroot = opmatrix.resolve('ops')\nroot = root if root.provider == 'old' else None"
    assert probe(source, "loader", ONE).findings == {("missed", "loader.py:2", "new-sm100")}


@pytest.mark.parametrize(
    ("beside", "path"),
    [
        ("root = opmatrix.resolve('ops').value", "paddlefleet_ops.flash_mask.interfaces"),
        ("ep = opmatrix.resolve('deep_ep').value", "paddlefleet_ops.flash_mask.interfaces"),
        ("from paddle.nn.functional import flashmask_attention", "flash_mask.cute.interfaces"),
    ],
)
def test_an_import_that_never_works_is_found_beside_one_that_does(probe, beside, path):
    source = f"""
        import opmatrix
        {beside}
        try:
            from {path} import flashmask_attention as fa4
        except Exception:
            fa4 = None
    """
    run = probe(source, "loader --cell new+flash_mask --host sm100 --fault none")
    assert run.findings == {("missed", "loader.py:4", "new+flash_mask-sm100")}
