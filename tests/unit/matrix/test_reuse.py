"""A test must not pass on what its code loaded in another cell. pytester's runs share this process."""

import paddle  # noqa: F401  (pytester would evict it after an in-process run, and it cannot be imported twice)
import pytest

import opmatrix.matrix.inject.selection
import opmatrix.probe.reuse  # noqa: F401
from opmatrix.matrix.inject.injection import prepare

FIND = "import functools, opmatrix\ndef find():\n    return opmatrix.resolve('deep_ep').value\n"
APPS = {
    "functools.cache": f"{FIND}get = functools.cache(find)",
    "a class attribute": f"{FIND}class Ops: kept = []\ndef get(): Ops.kept = Ops.kept or [find()]",
    "at import": f"{FIND}kept = find()\ndef get(): return kept",
    "uncached": f"{FIND}get = find",
}


@pytest.fixture(autouse=True)
def _imports_are_warm():
    prepare([])


def run(pytester, app, body="import app; app.get()", marker='cells=["old", "new"]', top="", conftest="import app"):
    test = f"import importlib, pytest\n{top}\n@pytest.mark.opmatrix({marker})\ndef test_it():\n    {body}"
    pytester.makepyfile(**({"app": APPS[app]} if app else {}), test_app=test, conftest=conftest)
    pytester.syspathinsert()
    passed, _, failed = pytester.inline_run("-W", "error::pytest.PytestWarning").listoutcomes()
    return [each.nodeid.partition("[")[2][:-7] for each in passed], "\n".join(each.longreprtext for each in failed)


@pytest.mark.parametrize("app", ["functools.cache", "a class attribute"])
def test_an_operator_from_an_earlier_cell_fails_the_test(pytester, app):
    passed, said = run(pytester, app)
    assert passed == ["old"]
    assert "app still holds the deep_ep that was loaded in old-sm100" in said
    assert 'reload="app"' in said


def test_so_does_the_answer_none(pytester):
    passed, said = run(pytester, "functools.cache", marker='cells=["neither", "new"]')
    assert passed == ["neither"]
    assert "found no provider in neither-sm100, and did not look again" in said


@pytest.mark.parametrize(
    ("top", "body", "reload"),
    [("", "import app", "()"), ("import app", "app.kept", "'app'"), ("from app import kept", "assert not kept", "()")],
)
def test_so_does_a_module_that_loaded_before_the_cell(pytester, top, body, reload):
    passed, said = run(pytester, "at import", body, f"cells='new', reload={reload}", top)
    assert not passed
    assert "loads an operator at import (app.py:4)" in said


def test_so_does_a_cache_in_the_tests_own_file(pytester):
    passed, said = run(pytester, None, "get()", top=APPS["functools.cache"], conftest="")
    assert passed == ["old"]
    assert "Load it inside the test" in said


@pytest.mark.parametrize(
    ("app", "options"),
    [
        ("uncached", {}),
        ("functools.cache", {"marker": 'cells=["old", "new"], reload="app"'}),
        ("functools.cache", {"body": "import app; app.get.cache_clear(); app.get()"}),
        ("at import", {"top": "import app", "body": "importlib.reload(app).get()"}),
        ("at import", {"top": "import app", "body": "import paddle"}),
    ],
)
def test_a_test_that_loads_afresh_or_not_at_all_passes(pytester, app, options):
    assert run(pytester, app, **options) == (["old", "new"], "")


def test_an_answer_from_outside_any_cell_gets_a_warning(pytester):
    assert "asked for no provider" in run(pytester, "functools.cache", conftest="import app; app.get()")[1]


def test_an_installed_project_is_imported_afresh_in_each_cell(pytester):
    (site := pytester.mkdir("site-packages") / "app").mkdir()
    (site / "__init__.py").write_text("from app.loading import get")
    (site / "loading.py").write_text(APPS["functools.cache"])
    pytester.syspathinsert(site.parent)
    body = "import app; assert 'paddlefleet_ops' not in app.get().__file__"
    passed, said = run(pytester, None, body, conftest="")
    assert passed == ["old"]
    assert "AssertionError" in said


def test_a_mistyped_reload_is_refused(pytester):
    passed, said = run(pytester, "uncached", marker="cells='new', reload='ap'")
    assert not passed
    assert "reload names ap, but there is no such module" in said
