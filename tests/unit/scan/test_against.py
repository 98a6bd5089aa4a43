"""Wheels and source trees that no entry of the catalog describes."""

import os
from pathlib import Path

import pytest

from opmatrix.scan import trees

# It has the form of PaddleFleet's root: flags, libraries and custom ops copied in, and a gate.
ROOT = """
    import sys
    from .utils import import_custom_ops, _safe_load_ecosystem_lib

    def is_flash_mask_available(): ...

    import_custom_ops(package="paddlefleet_ops._extensions", module_name=".ops", global_ns=globals())
    if "zip_tokens" in globals() and "torch" in sys.modules:
        globals()["zip_alias"] = globals()["zip_tokens"]
    _safe_load_ecosystem_lib("deep_gemm", None, globals())
    _safe_load_ecosystem_lib("deep_ep", None, globals())

    def __getattr__(name):
        raise AttributeError(name)
"""
NEXT = {
    "paddlefleet_ops/__init__.py": ROOT,
    "paddlefleet_ops/utils.py": "def import_custom_ops(): ...\ndef _safe_load_ecosystem_lib(): ...",
    "paddlefleet_ops/_extensions/__init__.py": "",
    "paddlefleet_ops/_extensions/ops.py": "def tokens_zip_prob(): ...",
    "paddlefleet_ops/attn/__init__.py": "from .cute.interface import flashmask_attention, flash_attention",
    "paddlefleet_ops/attn/cute/__init__.py": "",
    "paddlefleet_ops/attn/cute/interface.py": "def flashmask_attention(): ...\ndef flash_attention(): ...",
    "paddlefleet_ops/deep_gemm/__init__.py": """
        from typing import TYPE_CHECKING
        from deep_gemm_cpp import fp8_gemm_nt_v2, fp8_gemm_nn
        from . import utils
        from .utils import *
        if TYPE_CHECKING:
            from .utils import align as einsum
        try:
            from .lost import get_num_sms
        except ImportError:
            pass
        try:
            from another_package import get_tc_util
        except ImportError:
            pass
        set_tc_util: int
        if __name__ == "__main__":
            bf16_gemm_nt = 1
        set_num_sms = 1
        del set_num_sms
    """,
    "paddlefleet_ops/deep_gemm/utils.py": "__all__ = ['align']\ndef align(): ...\ndef ceil_div(): ...",
    "paddlefleet_ops/deep_gemm/testing.py": "from deep_gemm_cpp import *",
    "paddlefleet_ops/deep_gemm/legacy.py": "def __getattr__(name):\n    return name",
    "paddlefleet_ops/deep_gemm/mega.py": "def broken(",
    "paddlefleet_ops/deep_gemm_cpp.cpython-312-x86_64-linux-gnu.so": "",
    "paddlefleet_ops/deep_ep/__init__.py": "from deep_ep.buffer import Buffer",
    "paddlefleet_ops/deep_ep/buffer.py": """
        class Base:
            def dispatch(self): ...
        class Buffer(Base):
            def __init__(self):
                self.rank = 0
    """,
}


@pytest.mark.parametrize("kind", ["wheel", "checkout", "package"])
@pytest.mark.parametrize(
    ("name", "state", "likely"),
    [
        ("is_flash_mask_available", "there", None),
        ("tokens_zip_prob", "there", None),
        ("count_cumsum", "missing", None),
        ("zip_alias", "cannot tell", None),
        ("flash_mask", "missing", "attn"),
        ("flash_mask.cute.interface.flashmask_attention", "missing", "attn.cute.interface.flashmask_attention"),
        ("deep_gemm.fp8_gemm_nn", "there", None),
        ("deep_gemm.fp8_gemm_nt", "missing", "deep_gemm.fp8_gemm_nt_v2"),
        ("deep_gemm.align", "there", None),
        ("deep_gemm.ceil_div", "missing", "deep_gemm.utils.ceil_div"),
        ("deep_gemm.utils.ceil_div", "there", None),
        ("deep_gemm.einsum", "missing", None),
        ("deep_gemm.set_num_sms", "missing", None),
        ("deep_gemm.get_tc_util", "cannot tell", None),
        ("deep_gemm.set_tc_util", "missing", None),
        ("deep_gemm.bf16_gemm_nt", "missing", None),
        ("deep_gemm.testing.calc_diff", "cannot tell", None),
        ("deep_gemm.legacy.anything", "cannot tell", None),
        ("deep_gemm.mega.SymmBuffer", "cannot tell", None),
        ("deep_gemm_cpp.fp8_gemm_nt", "cannot tell", None),
        ("deep_ep.Buffer.dispatch", "there", None),
        ("deep_ep.Buffer.rank", "there", None),
        ("deep_ep.Buffer.combine", "missing", None),
    ],
)
def test_a_name_is_looked_up_in_the_source(scan, wheel, write, kind, name, state, likely):
    tree = wheel(NEXT) if kind == "wheel" else write(NEXT, "tree/packages/ops/src")
    tree = {"wheel": tree, "checkout": "tree", "package": f"{tree}/paddlefleet_ops"}[kind]
    result = scan(f"import paddlefleet_ops\npaddlefleet_ops.{name}", "--against", tree)
    assert result.names[f"paddlefleet_ops.{name}"]["against"] == {tree: state}
    lacking = [finding["suggestion"] for finding in result.findings if finding["kind"] == "not-in-wheel"]
    assert lacking == [likely and f"paddlefleet_ops.{likely}"] * (state == "missing")


def test_an_import_of_a_module_that_a_wheel_has_lost_gives_nothing(scan, wheel):
    result = scan("from paddlefleet_ops.deep_gemm import get_num_sms", "--against", wheel(NEXT))
    assert result.fatal == [(1, "paddlefleet_ops.deep_gemm.get_num_sms")]


def test_in_a_checkout_what_the_build_adds_cannot_be_told(scan, write):
    write({"paddlefleet_ops/__init__.py": ROOT}, "tree")
    names = "deep_gemm, count_cumsum, flash_mask, is_deep_ep_available"
    result = scan(f"from paddlefleet_ops import {names}", "--against", "tree")
    states = [result.names[f"paddlefleet_ops.{name}"]["against"]["tree"] for name in names.split(", ")]
    assert states == ["cannot tell", "cannot tell", "missing", "missing"]


@pytest.mark.parametrize(
    "alias", ["import sys\nsys.modules['paddlefleet_ops.flash_mask'] = None", "expose(globals(), 'flash_mask')"]
)
def test_an_alias_that_is_made_at_run_time_cannot_be_told(scan, wheel, alias):
    tree = wheel({"paddlefleet_ops/__init__.py": alias})
    result = scan("import paddlefleet_ops.flash_mask", "--against", tree)
    assert (result.findings, result.names["paddlefleet_ops.flash_mask"]["against"][tree]) == ([], "cannot tell")


def test_a_new_root_and_a_new_library_are_both_suggested(scan, wheel):
    tree = wheel({name.replace("paddlefleet_ops", "paddle_kernels"): text for name, text in NEXT.items()})
    result = scan("from paddlefleet.ops.flash_mask.cute.interface import flashmask_attention", "--against", tree)
    assert [each["suggestion"] for each in result.findings] == [
        "paddle_kernels.attn.cute.interface.flashmask_attention"
    ]


@pytest.mark.parametrize("root", ["", "paddlefleet_ops."])
def test_a_librarys_own_tree_answers_for_any_copy_of_it(scan, write, root):
    renamed = {
        "gemm_fp8_fp8_bf16_nt": "fp8_gemm_nt",
        "m_grouped_gemm_fp8_fp8_bf16_nt_masked": "m_grouped_fp8_gemm_nt_masked",
    }
    others = "bf16_gemm_nt, fp8_gemm_nn, m_grouped_bf16_gemm_nt_masked, m_grouped_fp8_gemm_nt_contiguous"
    write({"one/deep_gemm/__init__.py": f"from .jit import {', '.join(renamed)}"})
    write({"two/deep_gemm/__init__.py": f"from ._C import {others}, {', '.join(renamed.values())}"})
    code = f"from {root}deep_gemm import {', '.join(renamed)}\nimport paddlefleet_ops.deep_ep"
    result = scan(code, "--against", "one", "--against", "two")
    lacking = {each["name"]: each["suggestion"] for each in result.findings if each["kind"] == "not-in-wheel"}
    assert lacking == {f"{root}deep_gemm.{old}": f"{root}deep_gemm.{new}" for old, new in renamed.items()}
    assert result.names[f"{root}deep_gemm.gemm_fp8_fp8_bf16_nt"]["against"] == {"one": "there", "two": "missing"}


LOST, KEPT = "from paddlefleet_ops import flash_mask", "from paddlefleet_ops import deep_gemm"
TRY = "try:\n    {}\nexcept {}:\n    {}\n"
LOOP = """
    import importlib
    def load():
        for name in ("paddlefleet.ops.flash_mask", "paddlefleet_ops.{}"):
            try:
                return importlib.import_module(name)
            except ImportError:
                continue
        {}
"""
FALLBACKS = {
    "None": (TRY.format(LOST, "ImportError", "flash_mask = None") + "def f(): flash_mask.flash_attention()", 0),
    "another name": (TRY.format(LOST, "Exception", KEPT), 0),
    "never needed": (TRY.format(KEPT, "ImportError", LOST), 0),
    "a flag of its own": (TRY.format(f"{LOST}; OK = True", "ImportError", "OK = False") + f"if OK:\n    {LOST}", 0),
    "None first": (TRY.format(KEPT, "ImportError", "deep_gemm = None") + f"if deep_gemm is None:\n    {LOST}", 0),
    "suppress": (f"import contextlib\nwith contextlib.suppress(ImportError):\n    {LOST}", 0),
    "in the caller": (f"def load():\n    {LOST}\ndef main():\n  try: load()\n  except ImportError: pass", 0),
    "hasattr": ("import paddlefleet_ops as p\nif hasattr(p, 'flash_mask'):\n    p.flash_mask.cute", 0),
    "early return": (
        "import paddlefleet_ops as p\ndef f():\n  if not hasattr(p, 'flash_mask'): return\n  p.flash_mask",
        0,
    ),
    "find_spec": (f"from importlib.util import find_spec\nif find_spec('paddlefleet_ops.flash_mask'):\n    {LOST}", 0),
    "type checkers": (f"import typing\nif typing.TYPE_CHECKING:\n    {LOST}", 0),
    "a loop with one that is there": (LOOP.format("deep_ep", "raise ImportError"), 0),
    "a loop that goes without": (LOOP.format("flash_mask", "return None"), 0),
    "a loop that gives up": (LOOP.format("flash_mask", "raise ImportError"), 1),
    "kept in a flag": ("import paddlefleet_ops as p\nOK = hasattr(p, 'flash_mask') and X\nif OK: p.flash_mask", 0),
    "dir": ("import paddlefleet_ops as p\nif 'flash_mask' in dir(p): p.flash_mask", 0),
    "asserts": ("import paddlefleet_ops as p\nassert hasattr(p, 'flash_mask')", 1),
    "None, and gives up": ("import paddlefleet_ops as p\nk = getattr(p, 'flash_mask', None)\nif k is None: raise X", 1),
    "none": (LOST, 1),
    "upstream's flag": (f"import paddlefleet_ops as p\nif p.is_flash_mask_available():\n    {LOST}", 1),
    "raises again": (TRY.format(LOST, "ImportError", "raise RuntimeError"), 1),
    "the wrong error": (TRY.format(LOST, "ModuleNotFoundError", "pass"), 1),
    "an attribute": (TRY.format("import paddlefleet_ops as p; p.flash_mask", "ImportError", "pass"), 1),
    "both are lost": (TRY.format("from paddlefleet.ops import flash_mask", "ImportError", LOST), 1),
    "only the import": (TRY.format(KEPT, "Exception", "pass") + "def f(): deep_gemm.fp8_gemm_nt()", 1),
    "a body that runs later": (TRY.format(f"def f(): {LOST}", "ImportError", "pass"), 1),
    "asks and gives up": ("import paddlefleet_ops as p\nif not hasattr(p, 'flash_mask'): raise X", 1),
}


@pytest.mark.parametrize(("text", "status"), FALLBACKS.values(), ids=FALLBACKS)
def test_a_name_that_the_wheel_lacks_fails_only_without_a_fallback(scan, wheel, text, status):
    result = scan(text, "--against", wheel(NEXT))
    assert (result.status, len(result.fatal)) == (status, status), result.text


def test_a_wheel_that_cannot_be_used_is_a_wrong_call(scan, wheel, monkeypatch):
    def refusal(tree):
        result = scan("import paddlefleet_ops.deep_ep", "--against", tree)
        assert (result.status, "Traceback" in result.text) == (2, False)
        return result.text

    assert "No such file" in refusal("absent.whl")
    assert "It holds numpy." in refusal(wheel({"numpy/__init__.py": ""}))
    assert "is too large: the limit" in refusal(
        wheel({"paddlefleet_ops/__init__.py": "#" * (trees.LARGEST_SOURCE + 1)})
    )
    whole = Path(wheel({"paddlefleet_ops/__init__.py": f"# {os.urandom(200).hex()}"}, "cut.whl")).read_bytes()
    Path("cut.whl").write_bytes(whole[:-30])
    assert "damaged or cut short" in refusal("cut.whl")
    Path("cut.whl").write_bytes(whole[:100] + bytes(20) + whole[120:])
    assert "__init__.py is damaged" in refusal("cut.whl")
    monkeypatch.setattr(trees, "MOST_FILES", 3)
    assert "is too large: it has over 3 files" in refusal(wheel(NEXT))
