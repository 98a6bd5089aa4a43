"""What the scan says about each release, and what it does with its record."""

import importlib
import json
import subprocess
import sys
from pathlib import Path

import pytest

from opmatrix.cli import main
from opmatrix.loader.catalog import RELEASES
from opmatrix.scan.offers import Catalogued
from opmatrix.scan.uses import Name
from opmatrix.testing import inject

DEAD = "from paddlefleet_ops import deep_gemm\ndeep_gemm.gemm_fp8_fp8_bf16_nt()\n"


@pytest.mark.parametrize(
    ("name", "states"),
    [
        ("paddlefleet.ops.deep_ep", "++?---"),
        ("paddlefleet.ops.is_flash_mask_available", "-+?---"),
        ("paddlefleet._extensions.flashmask", "++----"),
        ("paddlefleet_ops.ops.deep_ep", "--+---"),
        ("paddlefleet_ops.flash_mask.cute.interface.flashmask_attention", "---++-"),
        ("paddlefleet_ops.flashmask.cute.interface.flashmask_attention", "-----+"),
        ("paddlefleet_ops.is_flash_mask_available", "---+++"),
        ("paddlefleet_ops.flash_mask_facade.set_fa3_backend", "----+-"),
        ("paddlefleet_ops.fused_swiglu_bwd", "---?--"),
        ("paddlefleet_ops.deep_gemm.fp8_mqa_logits", "---++?"),
        ("paddlefleet_ops.deep_gemm.fp8_fp4_gemm_nt", "---?++"),
        ("paddlefleet_ops.deep_gemm._private", "---???"),
        ("paddlefleet_ops.hybrid_ep.HybridEPBuffer", "---???"),
        ("deep_gemm.fp8_gemm_nt", "??????"),
    ],
)
def test_each_release_has_an_answer(scan, name, states):
    module, _, member = name.rpartition(".")
    answers = scan(f"from {module} import {member}").names[name]["releases"]
    words = {"+": "there", "-": "missing", "?": "cannot tell"}
    assert answers == dict(zip(RELEASES, map(words.get, states), strict=True))


@pytest.mark.parametrize("release", RELEASES.values(), ids=RELEASES)
def test_the_catalog_has_no_doubt_about_a_public_name_that_a_fake_lacks_or_has(release):
    """The two were written apart. Most of the kernels' own modules are not faked."""
    offer = Catalogued(release)
    with inject(f"{release.provider}+flash_mask", supports=release.name):
        for library in (library for library in release.libraries if library.operator):
            for below in ("", *library.names):
                path = f"{release.root}.{library.name}.{below}".rstrip(".")
                module, _, last = path.rpartition(".")
                fake = (
                    getattr(importlib.import_module(module), last)
                    if last[0].isupper()
                    else importlib.import_module(path)
                )
                listed = offer.members(path)
                sure = {
                    name
                    for name in listed.values - listed.unsure
                    if last != "Buffer" or callable(getattr(fake, name, id))
                }
                lacking = {name for name in sure if not hasattr(fake, name)}
                assert lacking <= SET_IN_INIT_OR_NOT_FAKED, path
                for name in getattr(fake, "__all__", ()):
                    assert offer.answer(Name(f"{path}.{name}")).state != "missing", name


SET_IN_INIT_OR_NOT_FAKED = {
    *("event", "extra_tensors", "explicitly_destroy", "group", "group_size", "low_latency_mode", "num_nvl_bytes"),
    *("num_rdma_bytes", "rank", "runtime", "cute_compile_patched", "paddle2cute_dtype_map"),
}


def test_a_computed_name_cannot_be_told_and_is_never_there(scan):
    result = scan("from paddlefleet_ops import deep_gemm\ndef get(name):\n    return getattr(deep_gemm, name)")
    assert result.status == 0
    assert "there" not in result.names["paddlefleet_ops.deep_gemm.*"]["releases"].values()
    assert "1 that could not be checked" in result.text


def test_supports_comes_from_the_project_and_the_flag_replaces_it(scan):
    files = {
        "pyproject.toml": "[tool.opmatrix]\nsupports = ['flashmask']",
        "app.py": "import paddlefleet_ops.flash_mask",
    }
    result = scan(files)
    assert result.status == 1
    assert "It is in: new, late.\n  likely: paddlefleet_ops.flashmask\n" in result.text
    assert scan(files, "--supports", "Late,flashmask").status == 0
    assert "Did you mean 'late'" in scan(files, "--supports", "lates").text


BOTH = "try:\n    from paddlefleet.ops import deep_ep\nexcept ImportError:\n    from paddlefleet_ops import {}\n"


@pytest.mark.parametrize("release", RELEASES)
def test_a_loader_for_several_releases_passes_whichever_is_supported(scan, release):
    assert scan(BOTH.format("deep_ep") + "deep_ep.Buffer", "--supports", release).fatal == []


def test_a_mistyped_fallback_is_found(scan):
    assert scan(BOTH.format("deepep")).fatal == [(4, "paddlefleet_ops.deepep")]


def test_a_project_that_uses_no_operator_is_no_pass(scan):
    for text, words in (("x = 1", "no operator name is used in 1 file"), ("import deep_ep", "--against")):
        result = scan(text)
        assert (result.status, "FAILED: nothing ran" in result.text, words in result.text) == (1, True, True)


@pytest.mark.parametrize(
    "saved",
    [
        DEAD.encode("utf-8-sig"),
        DEAD.replace("\n", "\r\n").encode(),
        DEAD.replace("\n", "\r").encode(),
        DEAD.replace("\n", "  # coding: gbk 算子\n", 1).replace("  # coding", "  #").encode(),
        f"{DEAD}'\\d'".encode(),
    ],
)
def test_a_file_as_editors_save_it_gives_the_same_finding(scan, saved):
    assert scan({"项目/app.py": saved}).fatal == [(2, "paddlefleet_ops.deep_gemm.gemm_fp8_fp8_bf16_nt")]


@pytest.mark.parametrize("saved", [f"{DEAD}def (".encode(), DEAD.encode("utf-16"), f"{DEAD}'算子'".encode("gbk")])
def test_a_file_that_does_not_parse_is_named_and_the_others_are_still_scanned(scan, saved):
    result = scan({"bad.py": saved, "good.py": "import paddlefleet_ops", "old.py": "print 1"})
    assert (result.status, list(result.names)) == (1, ["paddlefleet_ops"])
    assert "not-read: Python cannot read this file" in result.text.partition("project/bad.py:")[2].splitlines()[0]
    assert "project/old.py:1: warning: not-read" in result.text
    assert result.text.splitlines()[-1].startswith("INCOMPLETE")


def test_a_baseline_keeps_a_finding_that_moves_and_fails_a_new_one(scan):
    scan(DEAD)
    Path("record.json").rename("known.json")
    assert scan(f"import os\n{DEAD}", "--baseline", "known.json").status == 0
    result = scan(f"{DEAD}deep_gemm.gemm_fp8_fp8_bf16_nt(1)", "--baseline", "known.json")
    assert (result.status, [finding["in_baseline"] for finding in result.findings]) == (1, [True, False])


def test_a_baseline_of_another_kind_is_refused(scan):
    main(["cells", "--json", "cells.json"])
    assert "Write one with `opmatrix scan --json FILE`" in scan(DEAD, "--baseline", "cells.json").text
    scan(DEAD)
    Path("known.json").write_text(Path("record.json").read_text().replace('"fingerprint"', '"x"'))
    assert "damaged findings" in scan(DEAD, "--baseline", "known.json").text


def test_compare_fails_on_a_new_finding_and_not_on_a_name_that_is_no_longer_used(scan):
    for name, text in {"bad": DEAD, "good": DEAD.replace("gemm_fp8_fp8_bf16_nt", "align"), "cut": f"{DEAD}("}.items():
        scan({"app.py": text, "other.py": "import paddlefleet_ops"})
        Path("record.json").rename(name)
    assert [main(["compare", *pair]) for pair in (("good", "bad"), ("good", "cut"))] == [1, 1]
    assert main(["compare", "bad", "good", "--json", "changes"]) == 0
    changes = {result["data"]["change"] for result in json.loads(Path("changes").read_text())["results"]}
    assert changes == {"unchanged", "no longer used", "newly run"}


def test_on_github_a_finding_is_put_on_its_line(scan, monkeypatch):
    monkeypatch.setenv("GITHUB_ACTIONS", "true")
    monkeypatch.delenv("GITHUB_WORKSPACE", raising=False)
    assert "\n::error file=project/app.py,line=2,title=opmatrix no-such-name::No supported" in scan(DEAD).text


@pytest.mark.parametrize(
    ("words", "message"),
    [
        (["nowhere"], "There is no file or folder"),
        (["a.whl"], "--against"),
        ([".", "--json", "a.py"], "written over"),
    ],
)
def test_a_wrong_call_says_what_to_do(write, capsys, words, message):
    write({"a.py": DEAD})
    assert main(["scan", *words]) == 2
    assert message in capsys.readouterr().err
    assert Path("a.py").read_text() == DEAD


def test_it_runs_nothing_and_imports_no_paddle(write):
    write({"app.py": "open('ran', 'w')\nimport paddlefleet_ops", "tree/deep_ep/__init__.py": "open('ran', 'w')"})
    script = "import sys; from opmatrix.cli import main; main(['scan', '--against', 'tree']); print(*sys.modules)"
    output = subprocess.check_output([sys.executable, "-c", script], text=True)
    assert "PASSED" in output
    assert {"paddle", "numpy"}.isdisjoint(output.split())
    assert not Path("ran").exists()
