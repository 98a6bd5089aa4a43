"""The plugin as a user meets it."""

import paddle  # noqa: F401  (pytester would evict it after an in-process run, and it cannot be imported twice)
import pytest

import opmatrix.matrix.selection  # noqa: F401
from opmatrix.matrix.inject.injection import prepare


@pytest.fixture(autouse=True)
def _imports_are_warm():
    prepare([])


def passed_ids(recorder):
    passed, skipped, failed = recorder.listoutcomes()
    assert not skipped
    assert not failed, failed[0].longreprtext
    return [report.nodeid.partition("[")[2][:-1] for report in passed]


def test_the_fixture_alone_runs_a_test_in_every_cell(pytester):
    pytester.makepyfile("""
        import opmatrix
        def test_winner(opmatrix_cell):
            assert opmatrix.resolve("deep_ep").provider == opmatrix_cell.expected("deep_ep")
    """)
    ids = passed_ids(pytester.inline_run())
    assert len(ids) == 8
    assert ids[:2] == ["old-sm100", "old+flash_mask-sm100"]


def test_the_marker_alone_chooses_and_a_tests_own_outranks_its_modules(pytester):
    pytester.makepyfile("""
        import paddle, pytest
        pytestmark = pytest.mark.opmatrix(cells="old", hosts="cpu")

        @pytest.mark.opmatrix(hosts=["SM90"], faults=[None, "no-nvcc"])
        def test_host():
            assert paddle.cuda.get_device_capability() == (9, 0)
    """)
    assert passed_ids(pytester.inline_run()) == ["old-sm90", "old-sm90-no-nvcc"]


def test_a_tests_own_fixtures_are_inside_the_cell_and_lasting_ones_outside(pytester):
    pytester.makepyfile("""
        import paddle, pytest

        @pytest.fixture(scope="module")
        def lasting(): return paddle.is_compiled_with_cuda()

        @pytest.fixture
        def own(): return paddle.is_compiled_with_cuda()

        @pytest.mark.opmatrix(cells="new")
        def test_order(own, lasting, opmatrix_cell):
            assert (own, lasting) == (True, False)
    """)
    assert passed_ids(pytester.inline_run()) == ["new-sm100"]


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ('cells="nwe"', "*Did you mean 'new'*"),
        ('host="sm90"', "*Did you mean 'hosts'*"),
        ('"old"', "*keywords only*"),
        ("cells=[]", "*chooses nothing*"),
    ],
)
def test_a_wrong_marker_stops_collection_with_the_remedy(pytester, arguments, message):
    pytester.makepyfile(f"import pytest\n@pytest.mark.opmatrix({arguments})\ndef test_it(): pass")
    result = pytester.runpytest()
    result.assert_outcomes(errors=1)
    result.stdout.fnmatch_lines([message])


def test_a_marked_unittest_case_fails_rather_than_run_in_no_cell(pytester):
    pytester.makepyfile("""
        import pytest, unittest
        @pytest.mark.opmatrix
        class TestOld(unittest.TestCase):
            def test_it(self): pass
    """)
    result = pytester.runpytest()
    result.assert_outcomes(errors=1)
    result.stdout.fnmatch_lines(["*opmatrix.testing.inject*"])


def test_a_project_that_does_not_use_it_sees_no_change(pytester):
    pytester.makeini("[pytest]\nmarkers = gpu: their own")
    pytester.makepyfile("""
        import sys, pytest
        @pytest.mark.gpu
        def test_it(request):
            assert {name for name in sys.modules if name.startswith("opmatrix")} == {"opmatrix", "opmatrix.plugin"}
            assert not {"paddle", "ml_dtypes"} & set(sys.modules)
            assert "opmatrix_cell" not in request.fixturenames
    """)
    pytester.runpytest_subprocess("--strict-markers", "-W", "error::pytest.PytestWarning").assert_outcomes(passed=1)


def test_a_marker_on_one_parameter_is_refused_and_leaves_the_others_alone(pytester):
    pytester.makepyfile("""
        import pytest
        @pytest.mark.parametrize("size", [pytest.param(1, marks=pytest.mark.opmatrix), 2])
        def test_it(size): pass
    """)
    pytester.runpytest().assert_outcomes(errors=1, passed=1)


APP = "import absent_compiler, paddle\nfrom paddlefleet_ops import deep_gemm\n"
APP += "GPU = paddle.cuda.get_device_capability()"


@pytest.mark.parametrize(
    ("table", "argument"),
    [
        ('stub = ["absent_compiler"]', ""),
        ("infer-stubs = true", ""),
        ("", 'stub="absent_compiler"'),
        ("", "infer_stubs=True"),
    ],
)
def test_stubs_come_from_the_probes_table_or_the_marker_and_leave_with_the_cell(pytester, table, argument):
    pytester.makepyprojecttoml(f"[tool.opmatrix]\n{table}")
    pytester.makepyfile(
        app=APP,
        test_app=f"""
        import pytest, sys
        @pytest.mark.opmatrix(cells="new", {argument})
        def test_inside(): import app
        def test_outside():
            assert "app" not in sys.modules
            with pytest.raises(ModuleNotFoundError): import absent_compiler
    """,
    )
    assert passed_ids(pytester.inline_run()) == ["new-sm100", ""]


@pytest.fixture
def unmarked_suite(pytester):
    pytester.makepyprojecttoml('[tool.opmatrix]\nstub = ["absent_compiler"]')
    pytester.makepyfile(
        app=APP,
        conftest="import app",
        test_app="""
        import unittest, app
        def test_function(): print("GPU", app.GPU)
        class TestClass(unittest.TestCase):
            def test_method(self): assert app.deep_gemm.__opmatrix_fake__
    """,
    )


@pytest.mark.usefixtures("unmarked_suite")
def test_an_unmarked_suite_is_imported_and_run_in_each_chosen_cell(pytester):
    hosts = ["--opmatrix-host=sm90", "--opmatrix-host=sm103"]
    result = pytester.runpytest("-s", "--opmatrix-cell=old", "--opmatrix-cell=new", *hosts)
    assert result.ret != 0
    result.stderr.fnmatch_lines(["*No module named 'paddlefleet_ops'"])
    result.stdout.fnmatch_lines(
        [
            "*GPU (9, 0)",
            "*2 passed*",
            "*GPU (10, 3)",
            "*2 passed*",
            "FAILED: old-sm90, old-sm103, of 4 scenarios, on fakes",
        ]
    )


@pytest.mark.usefixtures("unmarked_suite")
def test_xdists_workers_enter_the_cell_too(pytester):
    result = pytester.runpytest_subprocess("-n1", "--opmatrix-cell=new")
    assert result.ret == 0
    result.stdout.fnmatch_lines(["*2 passed*", "PASSED: 1 scenario, on fakes"])


def test_a_suite_that_skips_everything_in_a_cell_does_not_pass(pytester):
    pytester.makepyfile("import pytest\ndef test_it(): pytest.importorskip('paddlefleet_ops')")
    result = pytester.runpytest("--opmatrix-cell=new", "--opmatrix-cell=neither")
    assert result.ret != 0
    result.stdout.fnmatch_lines(["FAILED: neither-sm100, of 2 scenarios*"])


def test_a_wrong_cell_for_the_suite_is_a_usage_error(pytester):
    result = pytester.runpytest("--opmatrix-cell=nwe")
    assert result.ret == pytest.ExitCode.USAGE_ERROR
    result.stderr.fnmatch_lines(["*Did you mean 'new'*"])


def test_supports_leaves_other_releases_out_and_puts_its_own_in_the_cell(pytester):
    pytester.makepyprojecttoml("[tool.opmatrix]\nsupports = ['late', 'flashmask']")
    pytester.makepyfile("""
        import importlib.util, pytest
        @pytest.mark.opmatrix(cells=["old", "new+flash_mask", "both", "neither"], faults=[None, "transitional-layout"])
        def test_it(opmatrix_cell):
            if opmatrix_cell.cell == "new+flash_mask":
                assert opmatrix_cell.releases == ["flashmask"]
                assert importlib.util.find_spec("paddlefleet_ops.flashmask")
    """)
    neither = ["neither-sm100", "neither-sm100-transitional-layout"]
    assert passed_ids(pytester.inline_run()) == ["new+flash_mask-sm100", *neither]
    assert passed_ids(pytester.inline_run("--opmatrix-supports=old"))[:2] == ["old-sm100", "neither-sm100"]
    assert "not in `supports`" in pytester.runpytest("--opmatrix-cell=old").stderr.str()


def test_a_marker_on_one_parameter_chooses_its_scenarios(pytester):
    pytester.makepyfile("""
        import pytest
        @pytest.mark.opmatrix(cells=["old", "new"])
        @pytest.mark.parametrize("size", [pytest.param(1, marks=pytest.mark.opmatrix(cells="both", hosts="sm90")), 2])
        def test_it(size): pass
    """)
    assert sorted(passed_ids(pytester.inline_run())) == ["both-sm90-1", "new-sm100-2", "old-sm100-2"]


def test_a_suite_that_ends_before_its_last_test_does_not_pass(pytester):
    pytester.makepyfile("import pytest\ndef test_a(): pass\ndef test_b(): pytest.exit('', 0)\ndef test_c(): assert 0")
    result = pytester.runpytest("--opmatrix-cell=new")
    assert result.ret == 1
    result.stdout.fnmatch_lines(["*pytest ended before 2 tests", "FAILED: new-sm100*"])


def test_a_suite_that_ends_its_process_does_not_pass_although_a_fork_may(pytester):
    pytester.makepyfile("""
        import os
        def test_a_fork():
            assert os.waitpid(os.fork() or os._exit(0), 0)[1] == 0
        def test_b(): os._exit(0)
    """)
    result = pytester.runpytest_subprocess("-x", "--opmatrix-cell=new", "--opmatrix-cell=old")
    assert result.ret == 1
    result.stderr.fnmatch_lines(["*did not pass: os._exit ended pytest*"])
