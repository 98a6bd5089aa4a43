"""The probe keeps to the releases that a project supports, and says on which the code works."""

import pytest

NEW_ONLY = """
    from paddlefleet_ops import is_deep_ep_available
    deep_ep = None
    if is_deep_ep_available():
        from paddlefleet_ops import deep_ep
"""
ATTENTION = "from paddlefleet_ops.{}.cute.interface import flashmask_attention"
RELEASE_FAULTS = "--fault none --fault early-old-api --fault transitional-layout --fault late-new-api --fault flashmask"


def test_it_ends_with_the_releases_on_which_the_code_works(probe):
    run = probe(NEW_ONLY, "loader.py --host sm100 --cell old --cell new", RELEASE_FAULTS)
    assert run.status == 1
    line = "Works on the fakes of these releases: new, late, flashmask. Fails on: early, old, transitional."
    assert run.out.splitlines()[-2] == line


def test_code_for_the_new_layout_alone_passes_with_supports(probe):
    files = {"loader.py": NEW_ONLY, "pyproject.toml": "[tool.opmatrix]\nsupports = ['new', 'late']"}
    run = probe(files, "loader.py --host sm100")
    assert run.status == 0
    assert {release for result in run.results for release in result["data"]["releases"]} == {"new", "late"}
    assert "new-sm100-no-ops-wheel" in run.rows
    assert "new, late. Not tested: early, old, transitional, flashmask." in run.out


def test_code_that_works_on_no_supported_release_fails(probe):
    run = probe(NEW_ONLY, "loader.py --host sm100 --fault none --supports old")
    assert (run.status, {kind for kind, *_ in run.findings}) == (1, {"missed"})
    assert "--supports old" in run.out.partition("replay:")[2].splitlines()[0]
    assert "these releases: none. Fails on: old." in run.out


def test_a_supported_release_takes_the_cells_place_under_every_fault(probe):
    options = "loader.py --supports flashmask --cell new+flash_mask --host sm90 --fault none --fault no-nvcc"
    run = probe(ATTENTION.format("flashmask"), options)
    assert [result["data"]["releases"] for result in run.results] == [["flashmask"]] * 2
    assert run.rows["new+flash_mask-sm90"]["data"]["winners"] == {"flashmask_attention": "new"}


def test_the_old_name_of_a_library_gets_the_new_one_as_advice(probe):
    run = probe(ATTENTION.format("flash_mask"), "loader.py --host sm100 --fault flashmask")
    assert run.findings == {("missed", "loader.py:1", "new+flash_mask-sm100-flashmask")}
    assert "The release flashmask has it as paddlefleet_ops.flashmask.cute.interface." in run.out


@pytest.mark.parametrize(
    ("table", "options", "message"),
    [
        ("", "--supports flash_mask", "Did you mean 'flashmask'"),
        ("supports = []", "", "supports names no release"),
        ("supports = ['nwe']", "", "pyproject.toml, [tool.opmatrix]: Unknown release 'nwe'"),
        ("supports = 'new'", "--cell old --fault none", "add --supports old"),
    ],
)
def test_a_wrong_choice_of_releases_is_a_wrong_call(probe, table, options, message):
    run = probe({"loader.py": NEW_ONLY, "pyproject.toml": f"[tool.opmatrix]\n{table}"}, "loader.py", options)
    assert run.status == 2
    assert message in run.err
