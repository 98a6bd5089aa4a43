"""Whatever a release offered, and whatever it stored, still works. Each folder here was written by one release.

The records are as that release wrote them, with the paths and the system's name made neutral.
"""

import json
import shutil
from pathlib import Path
from types import SimpleNamespace

import pytest

import offered
import opmatrix.nox
from opmatrix.cli import main
from opmatrix.report.files import read_json, write_json

RELEASES = sorted(path.parent for path in Path(__file__).parent.glob("*/offered.json"))
RECORDS = [path for release in RELEASES for path in sorted(release.glob("records/*.json"))]


@pytest.fixture(params=RELEASES, ids=lambda folder: folder.name)
def release(request):
    return request.param


@pytest.fixture
def had(release):
    return json.loads((release / "offered.json").read_text())


def test_every_module_is_importable_at_its_path(had):
    assert [offered.imported(name).__name__ for name in had["modules"]] == had["modules"]


def test_every_name_takes_the_calls_that_it_took(had):
    for name, before in had["names"].items():
        module, _, dotted = name.partition(":")
        value = offered.imported(module)
        for part in dotted.split("."):
            value = getattr(value, part)
        if before is not None:
            now = offered.parameters(value)
            by_position = [each for each in before if not each.startswith("*, ")]
            assert now[: len(by_position)] == by_position, name
            assert set(before) <= set(now), name
            assert all("=" in added for added in set(now) - set(before)), name


def test_every_flag_means_what_it_meant(had):
    now = offered.flags()
    for flag, (values, choices, default) in had["flags"].items():
        assert (now[flag][0], now[flag][2]) == (values, default), flag
        assert set(choices) <= set(now[flag][1]), flag


def test_every_abbreviation_of_a_flag_still_works(had):
    now = offered.flags()
    for flag in (flag for flag in had["flags"] if "--" in flag):
        for short in (flag[:end] for end in range(flag.index("--") + 3, len(flag))):
            if sum(other.startswith(short) for other in had["flags"]) == 1:
                assert short in now or [other for other in now if other.startswith(short)] == [flag], short


def test_pytest_keeps_its_options(had):
    assert set(had["pytest options"]) - set(offered.pytest_options()) == set()


def test_nox_keeps_its_sessions(had):
    assert set(had["sessions"]) - set(offered.sessions()) == set()


def test_every_check_keeps_its_id_and_its_profile(had):
    assert set(had["quick checks"]) - set(offered.checks("quick")) == set()
    assert set(had["full checks"]) - set(offered.checks("full")) == set()


@pytest.mark.parametrize("file", RECORDS, ids=lambda file: f"{file.parents[1].name}-{file.stem}")
def test_a_stored_record_opens_whole(file, tmp_path):
    write_json(read_json(file), tmp_path / "again.json")
    stored, again = (json.loads(path.read_text()) for path in (file, tmp_path / "again.json"))
    assert {**again, "version": stored["version"]} == stored
    ran = any(result["status"] != "not run" for result in stored["results"])
    assert main(["compare", str(file), str(tmp_path / "again.json")]) == (0 if ran else 1)


def changes_since(stored, fresh):
    main(["compare", str(stored), str(fresh), "--json", str(fresh.with_name("changes.json"))])
    return {result.data["change"] for result in read_json(fresh.with_name("changes.json")).results}


def test_a_stored_check_compares_with_a_fresh_one(release, tmp_path):
    stored, fresh = release / "records" / "check.json", tmp_path / "fresh.json"
    cases = [f"--case={result.name}" for result in read_json(stored).results]
    assert main(["check", "--backend", "fake", "--host", "sm90", *cases, "--json", str(fresh)]) == 0
    assert changes_since(stored, fresh) == {"unchanged", "run in neither"}


def test_the_configuration_gives_the_stored_results(release, tmp_path, monkeypatch):
    monkeypatch.chdir(shutil.copytree(release / "project", tmp_path / "project"))
    assert main(["probe", "--json", "fresh.json"]) == 1
    assert changes_since(release / "records" / "probe.json", Path("fresh.json")) == {"unchanged", "still failing"}


def test_a_stored_cell_joins_the_table(release, monkeypatch, capsys):
    monkeypatch.delenv("GITHUB_STEP_SUMMARY", raising=False)
    errors = []
    opmatrix.nox.merged_matrix(SimpleNamespace(error=errors.append), [release / "records" / "matrix.json"])
    assert ["new", "unavailable", "new", "new", "FA2", "17", "passed"] in map(
        str.split, capsys.readouterr().out.split("\n")
    )
    assert "new" not in errors[0].split()
