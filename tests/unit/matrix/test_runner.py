"""How the matrix judges a cell, and its environments."""

import os
import subprocess

import pytest

from opmatrix.child.process import Finished
from opmatrix.errors import UsageError
from opmatrix.matrix.cells import CELLS
from opmatrix.matrix.install import environments, runner
from opmatrix.matrix.install.runner import judge
from opmatrix.report.model import Record
from staged import wheel

WINNERS = {"flashmask_attention": None, "deep_gemm": "old", "deep_ep": "old"}


def judged(cell="both", returncode=0, timed_out=False, **reported):
    report = {"tests": {"passed": 3}, "winners": WINNERS, "attention_version": 2, **reported}
    return judge(cell, Finished(returncode, timed_out, "output", [], 5), report)


@pytest.mark.parametrize(
    ("arguments", "problem"),
    [
        ({"tests": {"skipped": 3}}, "no test ran"),
        ({"tests": {}, "returncode": 5}, "no test ran"),
        ({"tests": {"passed": 2, "failed": 1}, "returncode": 1}, "1 failed"),
        ({"tests": {"passed": 1, "unfinished": 2}}, "pytest ended before 2 tests"),
        ({"returncode": -11}, "pytest was killed by SIGSEGV"),
        ({"winners": {**WINNERS, "deep_ep": "new"}}, "deep_ep should come from old"),
    ],
)
def test_green_means_it_ran(arguments, problem):
    result = judged(**arguments)
    assert (result.status, result.summary, result.detail) == ("failed", problem, "output")


def test_a_cell_that_did_not_report_fails():
    assert judge("old", Finished(0, False, "", [], 1), None).status == "failed"


def test_merging_fails_a_missing_cell_and_keeps_a_failure():
    failure = judged("old", tests={})
    record = runner.merge(Record("matrix", [result]) for result in (judged(), failure, judged("old")))
    rows = {row[0]: row[1:] for row in runner.rows(record)}
    assert rows["both"] == ["unavailable", "old", "old", "FA2", "3 passed"]
    assert rows["old"][-1] == "FAILED: no test ran"
    assert rows["new"] == ["?", "?", "?", "?", "FAILED: never ran"]
    assert (record.ok, record.count("passed"), len(record.results)) == (False, 1, 8)


def test_a_reused_folder_holds_only_the_new_cell_and_sees_the_base(tmp_path):
    base = environments.create(tmp_path / "base")
    (base.site_packages / "heavy.py").touch()
    environments.make_cell(CELLS["both+flash_mask"], tmp_path / "cell", base)
    cell = environments.make_cell(CELLS["neither+flash_mask"], tmp_path / "cell", base)
    assert sorted(path.name.split("-")[0] for path in cell.site_packages.glob("*.dist-info")) == [
        "flash_mask",
        "opmatrix_fakes",
    ]
    assert subprocess.run([cell.python, "-c", "import heavy"], env=cell.variables()).returncode == 0


def test_the_base_drops_what_is_no_longer_required_and_refuses_a_provider(tmp_path, monkeypatch):
    monkeypatch.setattr(environments, "_own_requirements", lambda: ["--no-index"])
    first, second, provider = (str(wheel(tmp_path, name, "1")) for name in ("first", "second", "paddlefleet"))
    environments.ensure_base(tmp_path / "base", [first])
    base = environments.ensure_base(tmp_path / "base", [second])
    assert [path.name for path in base.site_packages.glob("*.dist-info")] == ["second-1.dist-info"]
    with pytest.raises(UsageError, match="bring paddlefleet into every cell"):
        environments.ensure_base(tmp_path / "base", [provider])


def test_a_folder_that_opmatrix_did_not_make_is_left_alone(tmp_path):
    (tmp_path / "thesis.txt").write_text("mine")
    with pytest.raises(UsageError, match="did not make"):
        environments.create(tmp_path)
    assert (tmp_path / "thesis.txt").read_text() == "mine"


def test_a_failed_install_quotes_uv(tmp_path):
    with pytest.raises(environments.InstallFailed, match=r"(?s)uv pip install .* failed:.*missing"):
        environments.create(tmp_path / "env").install("--no-index", tmp_path / "missing-1-py3-none-any.whl")


def test_a_base_is_not_installed_again_while_another_session_uses_it(tmp_path, monkeypatch):
    installs = []
    monkeypatch.setattr(environments, "ensure_base", lambda folder, wanted: installs.append(wanted))
    with (
        environments.shared_base(tmp_path, ["a"]),
        environments.shared_base(tmp_path, ["a"]),
        environments.shared_base(tmp_path, ["b"]),
    ):
        assert installs == [["a"], ["b"]]
    with environments.shared_base(tmp_path, ["a"]):
        assert installs == [["a"], ["b"], ["a"]]


def test_a_cell_in_a_chinese_path_works_in_an_ascii_locale(tmp_path):
    base, source = environments.create(tmp_path / "克隆 仓库" / "base"), tmp_path / "克隆 仓库" / "src"
    source.mkdir()
    (source / "mine.py").touch()
    # As an editable install writes it.
    (base.site_packages / "mine.pth").write_bytes(bytes(source))
    base.install("--no-index", wheel(tmp_path, "other", "1"))
    cell = environments.make_cell(CELLS["neither"], source.with_name("cell"), base)
    assert subprocess.run([cell.python, "-c", "import mine"], env={**os.environ, "LC_ALL": "C"}).returncode == 0
