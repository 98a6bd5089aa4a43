"""Rows hold every legal pair, a failure names its classes, and the account of pairs is true."""

import itertools
import json
from dataclasses import asdict, dataclass

import numpy as np
import pytest
from hypothesis import assume, given, settings
from hypothesis import strategies as st

from opmatrix.checks.contracts import Contract, Rule
from opmatrix.checks.failures import NotRun
from opmatrix.checks.model import Suite, pairwise
from opmatrix.checks.planning import plan
from opmatrix.checks.session import Session
from opmatrix.checks.subject import implementation
from opmatrix.checks.suites import find
from opmatrix.checks.target import Settings
from opmatrix.cli import main
from opmatrix.report.changes import compare
from opmatrix.report.files import write_json
from opmatrix.report.model import Record

CLASSES = {"rows": (4, 1, 9, 99), "layout": ("plain", "gaps", "turned"), "bias": (False, True), "dtype": ("f", "h")}
RULES = [
    Rule("one row cannot be turned", lambda rows, layout: rows != 1 or layout != "turned"),
    Rule("a known fault", lambda rows, bias: not (rows == 9 and bias), "defect"),
    Rule("too slow", lambda rows, dtype: rows != 99 or dtype == "f", "cost"),
]


@dataclass(frozen=True)
class Case:
    rows: int = 4
    layout: str = "plain"
    bias: bool = False
    dtype: str = "f"


def suite(body):
    contract = Contract("toy", CLASSES, lambda row, rng: Case(**row), RULES, outside={"float64": "no kernel has it"})
    return Suite("toy", [pairwise("pairs/toy", body, Case, lambda subject: contract)])


def run(body, case="pairs/toy", **options):
    with Session(suite(body), implementation("toy", None), Settings(**options)) as session:
        return session.run(find(session.suite, case))


def recording(seen, declines=lambda case: False):
    def body(trial, case):
        if declines(case):
            raise NotRun("no bias here")
        seen.append(asdict(case))
        trial.require(True, "")

    return body


def pairs_in(rows):
    return {pair for row in rows for pair in itertools.combinations(sorted(row.items()), 2)}


@st.composite
def contracts(draw):
    classes = {name: range(draw(st.integers(1, 4))) for name in "abcde"}
    rules = []
    for names in draw(st.lists(st.lists(st.sampled_from("abcde"), min_size=1, max_size=3, unique=True), max_size=5)):
        forbidden = draw(st.sets(st.tuples(*(st.sampled_from(classes[name]) for name in names)), max_size=5))
        rules.append(Rule("", lambda *given, forbidden=forbidden: given not in forbidden, parameters=tuple(names)))
    compiled, costly = draw(st.sampled_from(["", "ab", "bce"])), draw(st.sampled_from([{}, {"a": [1, 2], "d": [3]}]))
    return Contract("f", classes, lambda row, rng: row, rules, compiled, costly=costly)


@settings(max_examples=150, derandomize=True, database=None, deadline=None)
@given(contracts(), st.integers(0, 9))
def test_the_rows_are_legal_and_hold_the_pairs_of_all_legal_rows(contract, seed):
    every = (dict(zip("abcde", values, strict=True)) for values in itertools.product(*contract.classes.values()))
    legal = [row for row in every if all(rule.allows(*map(row.get, rule.parameters)) for rule in contract.rules)]
    assume(legal)

    rows = plan(contract, np.random.default_rng(seed))

    assert all(row in legal for row in rows)
    assert pairs_in(rows) == pairs_in(legal)


def test_rows_share_kernels_and_spare_costly_classes():
    classes = {name: range(size) for name, size in zip("abcdefg", (9, 8, 3, 3, 3, 2, 2), strict=True)}

    def rows(**options):
        return plan(Contract("f", classes, dict, **options), np.random.default_rng(0))

    def kernels(rows):
        return len({tuple(row[name] for name in "cdefg") for row in rows})

    assert kernels(rows(compiled="cdefg")) < kernels(rows()) / 1.5
    assert sum(row["g"] for row in rows(costly={"g": [1]})) < sum(row["g"] for row in rows()) / 1.5


def test_hypothesis_draws_every_legal_row_and_no_other():
    seen = set()

    @settings(max_examples=300, derandomize=True, database=None)
    @given(Contract("toy", CLASSES, lambda row, rng: Case(**row), RULES).strategy())
    def draw(case):
        seen.add(case)

    draw()
    every = (Case(*values) for values in itertools.product(*CLASSES.values()))
    assert seen == {case for case in every if all(rule.holds(asdict(case)) for rule in RULES)}


def test_a_rule_about_an_unknown_parameter_is_refused():
    with pytest.raises(ValueError, match="no parameter columns"):
        Contract("toy", CLASSES, dict, [Rule("", lambda columns: True)])


@pytest.mark.parametrize(
    ("profile", "gaps"),
    [
        ("quick", {"defect": ["rows=9 bias=True"], "cost": ["rows=99 dtype=h"]}),
        ("full", {"defect": ["rows=9 bias=True"]}),
    ],
)
def test_the_account_counts_what_ran_and_names_the_rest(profile, gaps):
    seen = []
    coverage = run(recording(seen), profile=profile).data["coverage"]

    assert (coverage["covered"], coverage["legal"]) == (len(pairs_in(seen)), 43)
    assert {gap["kind"]: gap["what"] for gap in coverage["gaps"]} == gaps


def test_a_declined_option_takes_no_other_pair_with_it():
    seen = []
    result = run(recording(seen, declines=lambda case: case.bias))

    [gap] = [gap for gap in result.data["coverage"]["gaps"] if gap["kind"] == "declined"]
    assert (gap["why"], gap["what"], gap["count"]) == ("no bias here", ["bias=True"], 8)
    assert result.data["coverage"]["covered"] == len(pairs_in(seen)) == 33
    assert "some pairs" in result.data["not_run"]


def test_a_subject_that_declines_everything_is_not_run():
    assert run(recording([], declines=lambda case: True)).status == "not run"


def test_a_run_that_is_cut_short_claims_no_more_than_it_ran():
    seen = []
    coverage = run(recording(seen), examples=2).data["coverage"]

    assert len(seen) == 2 and coverage["covered"] == len(pairs_in(seen))


@pytest.mark.parametrize("seed", range(5))
def test_a_failure_names_the_classes_that_it_needs_and_replays(seed):
    def body(trial, case):
        trial.require(not (case.layout == "gaps" and case.dtype == "h"), "wrong")

    result = run(body, seed=seed)

    assert result.data["notes"]["classes"] == ["layout=gaps dtype=h"]
    case = result.data["replay"].split("--case ")[1].strip("'")
    assert case == 'pairs/toy@{"layout":"gaps","dtype":"h"}'
    assert run(body, case).status == "failed"


def test_a_wheel_that_declines_more_is_worse():
    def declining(declines):
        return Record("check", [run(recording([], declines))])

    def two_ways(trial, case):
        if case.bias or case.layout == "gaps":
            raise NotRun("no bias" if case.bias else "no gaps")
        trial.require(True, "")

    [change] = compare(declining(lambda case: case.bias), Record("check", [run(two_ways)])).results
    assert (change.status, change.data["change"]) == ("failed", "no longer run")


def test_the_command_shows_what_was_covered_and_what_was_not(tmp_path, capsys):
    file = tmp_path / "record.json"
    write_json(Record("check", [run(recording([], declines=lambda case: case.bias))]), file)

    assert main(["coverage", str(file)]) == 0

    text = capsys.readouterr().out
    for wanted in (
        "layout: plain | gaps | turned",
        "1 (known upstream defect) a known fault: bias=True",
        "8 (not run) no bias here: bias=True",
        "float64: no kernel has it",
        "one row cannot be turned",
        "PASSED: 33 of 43 legal pairs were covered",
    ):
        assert wanted in text


def test_the_command_does_not_pass_a_failed_check_nor_a_record_without_pairs(tmp_path, capsys):
    file = tmp_path / "record.json"
    write_json(Record("check", [run(lambda trial, case: trial.require(False, "wrong sums"))]), file)
    assert main(["coverage", str(file)]) == 1
    assert "failed: wrong sums" in capsys.readouterr().out

    document = json.loads(file.read_text())
    document["results"][0]["data"]["coverage"] = {"covered": "all"}
    file.write_text(json.dumps(document))
    assert main(["coverage", str(file)]) == 2
    assert "damaged" in capsys.readouterr().err

    write_json(Record("check", []), file)
    assert main(["coverage", str(file)]) == 2
    assert "--case '*pairs/*'" in capsys.readouterr().err
