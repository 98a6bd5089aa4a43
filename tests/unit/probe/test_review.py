"""The report, and which findings count: accept entries and baselines."""

import json
from pathlib import Path

import pytest

ONE = "--cell new --host sm100 --fault none"


def bare(library):
    return f"try:\n    from paddlefleet_ops import {library}\nexcept:\n    {library} = None\n"


GEMM, EP = bare("deep_gemm"), bare("deep_ep")
CRASH = "import opmatrix\nep = opmatrix.resolve('deep_ep').value\nep.Buffer\n"


def test_each_cause_comes_once_with_crashes_on_top_and_the_grid_last(probe):
    files = {"a.py": GEMM, "b.py": "import a\nimport paddlefleet_ops\ngemm = a.deep_gemm", "z.py": CRASH}
    run = probe(files, ". --cell new --cell neither --host sm100 --host cpu --fault none --markdown page.md")
    for text in (run.out, Path("page.md").read_text()):
        assert text.count("swallowed-interrupt") == 1
        assert text.index("z.py:3: escaped") < text.index("a.py:3: swallowed-interrupt") < text.index("Provider of")
    assert "FAILED: 2 findings in 4 scenarios of 3 targets, on fakes" in run.out


def test_a_crash_is_not_reported_again_as_a_missed_operator(probe):
    source = (
        "try:\n    from paddlefleet.ops import deep_ep\nexcept ImportError:\n    from paddlefleet_ops import deep_ep"
    )
    run = probe(source, "loader.py --cell both+flash_mask --host sm100 --fault stale-old-api")
    assert {kind for kind, _, _ in run.findings} == {"escaped", "missed"}
    assert "missed" not in run.out


def test_on_github_a_finding_appears_on_its_line(probe, tmp_path, monkeypatch):
    monkeypatch.delenv("GITHUB_ACTIONS", raising=False)
    assert "::error" not in probe({"a,b/gemm.py": GEMM}, ".", ONE).out
    monkeypatch.setenv("GITHUB_ACTIONS", "true")
    monkeypatch.setenv("GITHUB_WORKSPACE", str(tmp_path.parent))
    (line,) = [line for line in probe({}, ".", ONE).out.splitlines() if line.startswith("::")]
    assert line.startswith(f"::error file={tmp_path.name}/a%2Cb/gemm.py,line=3,title=opmatrix swallowed-interrupt::")
    assert "%0Afix:" in line


def accepting(place):
    return f'[tool.opmatrix]\naccept = [{{ finding = "swallowed-interrupt", reason = "Known."{place} }}]'


@pytest.mark.parametrize(
    ("place", "left"),
    [
        (', file = "a.py"', {"b.py:3"}),
        (', file = "a.py", line = 3', {"a.py:7", "b.py:3"}),
        (', file = "a.py", function = ""', {"b.py:3"}),
        (', function = "absent"', {"a.py:3", "a.py:7", "b.py:3"}),
    ],
)
def test_an_accept_entry_keeps_to_its_place(probe, place, left):
    run = probe({"a.py": GEMM + EP, "b.py": GEMM, "pyproject.toml": accepting(place)}, ".", ONE)
    assert {where for _, where, _ in run.findings} == left


def test_an_entry_without_a_place_that_covers_two_is_a_warning(probe):
    run = probe({"a.py": GEMM + EP, "pyproject.toml": accepting("")}, ".", ONE)
    assert "a.py:7: warning: broad-accept" in run.out
    assert (run.status, probe({}, ". --strict", ONE).status) == (0, 1)


@pytest.fixture(params=["today's", "without fingerprints"])
def baseline(probe, request):
    assert probe({"a.py": GEMM}, ".", ONE).status == 1
    record = json.loads(Path("record.json").read_text())
    if request.param != "today's":
        for result in record["results"]:
            first_release = ("kind", "file", "line", "message", "fix", "operator", "replay", "accepted")
            result["data"]["findings"] = [
                {key: finding[key] for key in first_release} for finding in result["data"]["findings"]
            ]
    Path("known.json").write_text(json.dumps(record))
    return f"--baseline known.json {ONE}"


def test_a_baseline_survives_moved_lines_and_fails_on_what_is_new(probe, baseline):
    moved = probe({"a.py": f"import os\n\n{GEMM}"}, ".", baseline)
    assert (moved.status, "a.py:5: swallowed-interrupt: in the baseline" in moved.out) == (0, True)
    more = probe({"a.py": f"import os\n\n{GEMM}{EP}"}, ".", baseline)
    assert (more.status, "a.py:9: swallowed-interrupt: Your code catches" in more.out) == (1, True)
    assert probe({"a.py": GEMM, "b.py": GEMM}, ".", baseline).status == 1


def test_a_new_finding_on_the_line_of_a_mended_one_is_new(probe):
    probe({"a.py": GEMM}, ".", ONE)
    Path("record.json").rename("known.json")
    assert probe({"a.py": EP}, ". --baseline known.json", ONE).status == 1


@pytest.mark.parametrize(
    ("text", "message"),
    [(None, "known.json"), ("{", "known.json"), ("damaged", "damaged findings"), ("doctor", "a record of `doctor`")],
)
def test_a_bad_baseline_is_a_wrong_call(probe, text, message):
    probe({"a.py": GEMM}, ".", ONE)
    record = json.loads(Path("record.json").read_text())
    if text == "damaged":
        record["results"][0]["data"]["findings"] = [7]
    if text == "doctor":
        record["command"] = text
    if text:
        Path("known.json").write_text(text if text == "{" else json.dumps(record))
    run = probe({}, ". --baseline known.json", ONE)
    assert (run.status, message in run.err) == (2, True)
