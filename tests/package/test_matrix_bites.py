"""`nox -s matrix` goes red when it should, in environments that it reuses."""

import re

import pytest

from opmatrix.matrix.cells import CELLS


@pytest.fixture(scope="module")
def checkout(tmp_path_factory, copy_checkout, nox):
    folder = copy_checkout(tmp_path_factory.mktemp("checkout"))
    assert "PASSED: 1 of 1" in nox("-s", "cell(both)", cwd=folder)
    return folder


@pytest.mark.parametrize(
    ("file", "old", "new", "symptom"),
    [
        (
            "src/opmatrix/loader/catalog.py",
            '("old", "new", "standalone")',
            '("new", "old", "standalone")',
            "'new' == 'old'",
        ),
        pytest.param(
            "src/opmatrix/loader/providers.py",
            "except Exception",
            "except ImportError",
            "FileNotFoundError",
            marks=pytest.mark.soak,
        ),
        ("fakes/paddlefleet-old/paddlefleet/ops/__init__.py", "import sys", "import sis", "old: broken"),
        ("tests/matrix/conftest.py", "    return CELLS", "    pytest.skip('no time')\n    return CELLS", "no test ran"),
    ],
    ids=["order swapped", "except narrowed", "fake changed", "all skipped"],
)
def test_a_change_turns_the_matrix_red(checkout, nox, file, old, new, symptom):
    original = (checkout / file).read_text()
    assert old in original
    (checkout / file).write_text(original.replace(old, new) + "\n")
    try:
        output = nox("-s", "matrix", "--", "both", cwd=checkout, status=1)
    finally:
        (checkout / file).write_text(original)
    assert "FAILED: 0 of 1 cells" in output
    assert symptom in output


def test_a_mistyped_cell_gets_the_valid_names(checkout, nox):
    assert "Did you mean 'both'" in nox("-s", "matrix", "--", "bothh", cwd=checkout, status=1)


@pytest.mark.parametrize(
    ("words", "selected"),
    [
        ("", ["matrix", "tests", "lint"]),
        ("-s cell", [f"cell({name})" for name in CELLS]),
        ("-k old", ["cell(old)", "cell(old+flash_mask)"]),
        ("-t flash_mask", [f"cell({name})" for name in CELLS if "flash_mask" in name]),
        ("-t gpu", ["gpu"]),
    ],
)
def test_sessions_are_chosen_as_in_any_noxfile(checkout, nox, words, selected):
    assert re.findall(r"^\* (\S+)", nox("--list", *words.split(), cwd=checkout), re.MULTILINE) == selected
