"""The ways in which real projects load the operators: right code raises no alarm, and a limit of ours is ours."""

import pytest

HOPPER = "--cell new --host sm90 --fault none"
BLACKWELL = "--cell new+flash_mask --host sm100 --fault none"
EP = "import paddlefleet_ops as ops\nep = ops.deep_ep if ops.is_deep_ep_available() else None\n"

CORRECT = {
    "another flag": (f"from paddlefleet_ops import is_hybrid_ep_available\nis_hybrid_ep_available()\n{EP}", "new"),
    "a custom op": (f"from paddlefleet_ops import fuse_stack_fp8_quant\n{EP}", "new"),
    "the python half": (
        f"""import importlib.util
if importlib.util.find_spec("paddlefleet"):
    from paddlefleet.parallel_state import get_expert_model_parallel_group
{EP}""",
        "new",
    ),
    "a pinned place": (
        f"import paddle\nplace = paddle.is_compiled_with_cuda() and paddle.CUDAPinnedPlace()\n{EP}",
        "new",
    ),
    "a tensor on the gpu": (f"import paddle\nx = paddle.ones([2], 'bfloat16').cuda() + 1\n{EP}", "new"),
    "the builtin gemm": ("from paddle.incubate.fp8 import deep_gemm", "paddle"),
}


@pytest.mark.parametrize(("source", "winner"), CORRECT.values(), ids=CORRECT)
def test_correct_code_gets_no_finding(probe, source, winner):
    run = probe(source, "loader.py", HOPPER)
    assert (run.status, run.findings, run.rows["new-sm90"]["summary"]) == (0, set(), winner)


def test_attentions_own_passes_count_as_the_operator(probe):
    source = """
        import paddlefleet_ops as ops
        if ops.is_flash_mask_available():
            from paddlefleet_ops.flash_mask.cute.interface import _flash_attn_bwd
    """
    run = probe(source, "loader.py", BLACKWELL)
    assert (run.status, run.rows["new+flash_mask-sm100"]["data"]["winners"]) == (0, {"flashmask_attention": "new"})


def test_a_part_of_the_python_half_can_be_named_as_a_stub(probe):
    run = probe(f"import paddlefleet.parallel_state\n{EP}", "loader.py --stub paddlefleet.parallel_state", HOPPER)
    assert (run.status, run.err) == (0, "")


@pytest.mark.parametrize("target", ["paddlefleet/moe.py", "."])
def test_paddlefleets_checkout_is_probed_with_its_own_modules(probe, target):
    files = {
        "paddlefleet/__init__.py": "",
        "paddlefleet/sizes.py": "EXPERTS = 8",
        "paddlefleet/moe.py": f"from paddlefleet.sizes import EXPERTS\nassert type(EXPERTS) is int\n{EP}",
    }
    run = probe(files, target, HOPPER)
    assert (run.status, run.rows["new-sm90"]["summary"]) == (0, "new")


@pytest.mark.parametrize("guard", ["ValueError", "Exception"])
def test_what_is_not_modelled_is_our_limit_and_no_pass(probe, guard):
    run = probe(f"{EP}try:\n    ops.fuse_stack_fp8_quant([])\nexcept {guard}:\n    pass", "loader.py", HOPPER)
    assert (run.status, run.findings, run.rows["new-sm90"]["status"]) == (1, set(), "not run")
    assert "loader.py:4: not run: not-modelled" in run.out
    assert "limit of opmatrix" in run.out


def test_a_name_that_upstream_lacks_is_the_users_fault(probe):
    run = probe(f"{EP}ops.no_such_op()", "loader.py", HOPPER)
    assert ("escaped", "loader.py:3", "new-sm90") in run.findings


def test_the_cause_behind_a_reworded_error_is_given_with_its_line(probe):
    source = """
        try:
            import paddlefleet_ops.no_such_library
        except ImportError as error:
            raise ModuleNotFoundError("Could not import 'Model'.") from error
    """
    run = probe(source, "loader.py", HOPPER)
    assert run.status == 1
    assert "No module named 'paddlefleet_ops.no_such_library' (at loader.py:2)" in run.out
    assert "0 findings" not in run.out


def test_each_missed_operator_is_placed_at_its_own_import(probe):
    block = "try:\n    from paddlefleet_ops import {0}\nexcept ImportError:\n    {0} = None\n"
    run = probe(block.format("deep_ep") + block.format("deep_gemm"), "loader.py --cell old --host sm100 --fault none")
    found = run.rows["old-sm100"]["data"]["findings"]
    assert {each["operator"]: each["line"] for each in found} == {"deep_ep": 2, "deep_gemm": 6}


def test_a_fallback_that_the_first_api_shadows_is_told_so(probe):
    source = """
        try:
            import paddlefleet.ops as ops
        except Exception:
            import paddlefleet_ops as ops
        attention = ops.flash_mask.flashmask_attention if ops.is_flash_mask_available() else None
    """
    run = probe(source, "loader.py --cell both+flash_mask --host sm100 --fault old-without-flash-mask")
    assert "The old API hides the new" in run.out


GEMM = "try:\n    from paddlefleet_ops import deep_gemm\n"
BROKEN = "--cell new+flash_mask --host sm100 --fault missing-library"
WARNED = {
    "a name left unbound": (f"{GEMM}except Exception:\n    pass", BROKEN, "dropped-cause", 3),
    "a silent downgrade": (
        """
        from contextlib import suppress
        from paddle.nn.functional import flashmask_attention
        with suppress(Exception):
            from paddlefleet_ops.flash_mask.cute.interface import flashmask_attention
        """,
        "--cell new+flash_mask --host sm100 --fault no-cutlass",
        "dropped-cause",
        3,
    ),
    "the builtin deep_ep": (
        "from paddle.distributed.communication import deep_ep",
        "--cell new --host sm90 --fault no-builtin-deep-ep",
        "retired-builtin",
        1,
    ),
    "the builtin deep_gemm": (
        "from paddle.incubate.fp8 import deep_gemm",
        "--cell new --host sm90 --fault no-builtin-deep-gemm",
        "retired-builtin",
        1,
    ),
}


@pytest.mark.parametrize(("source", "scenario", "kind", "line"), WARNED.values(), ids=WARNED)
def test_a_warning_fails_only_under_strict(probe, source, scenario, kind, line):
    run = probe(source, "loader.py", scenario)
    assert (run.status, [finding[:2] for finding in run.findings]) == (0, [(kind, f"loader.py:{line}")])
    assert f"loader.py:{line}: warning: {kind}" in run.out
    assert probe({}, "loader.py --strict", scenario).status == 1


@pytest.mark.parametrize(
    "handler",
    [
        "except Exception as error:\n    problem = error",
        "except Exception:\n    import logging\n    logging.exception('no deep_gemm')",
        "except Exception:\n    import logging\n    logging.warning('no deep_gemm', exc_info=True)",
    ],
)
def test_an_error_that_is_kept_or_logged_is_not_dropped(probe, handler):
    run = probe(GEMM + handler, "loader.py --strict", BROKEN)
    assert (run.status, run.findings) == (0, set())
