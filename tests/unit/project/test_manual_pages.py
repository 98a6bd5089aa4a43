"""What can be checked in the manual without running its examples."""

import re
from xml.etree import ElementTree

import pytest
import yaml

import manual
from opmatrix import cli
from opmatrix.matrix.cells import CELLS, HOSTS
from opmatrix.matrix.distributions import read_toml
from opmatrix.matrix.faults import FAULTS
from opmatrix.probe.config import Options
from opmatrix.probe.rules import KINDS

REFERENCE = manual.DOCS / "reference"
TUTORIAL = manual.DOCS / "tutorial.md"
each_page = pytest.mark.parametrize("page", [manual.CHINESE, *manual.PAGES], ids=manual.name)


def links(page):
    return re.findall(r"\]\((?!https?:)([^)\s]+)", manual.prose(page))


def anchors(page):
    headings = re.findall(r"^#+ (.*)", manual.prose(page), re.MULTILINE)
    return {re.sub(r"[^\w\- ]", "", heading.lower()).replace(" ", "-") for heading in headings}


def labels(picture, **attributes):
    texts = ElementTree.parse(manual.DOCS / "pictures" / picture).iterfind(".//{*}text")
    return [text for text in texts if attributes.items() <= text.attrib.items()]


@each_page
def test_links_lead_to_a_file_and_a_heading(page):
    for link in links(page):
        path, _, anchor = link.partition("#")
        target = page.parent / path if path else page
        assert target.exists(), link
        assert not anchor or anchor in anchors(target), link


@each_page
def test_every_block_is_run_or_compared_or_says_why_not(page):
    kinds = [block.kind for block in manual.blocks(page)]
    assert "unchecked" not in kinds
    # Without one of these, the page is not run at all.
    assert {"sh", "python"} & set(kinds) or not {"output", "file"} & set(kinds)


@each_page
def test_a_reader_is_told_the_name_of_each_file_to_save(page):
    visible = re.sub(r"<!--.*?-->", "", page.read_text(encoding="utf-8"))
    paths = [block.note.removeprefix("file: ") for block in manual.blocks(page) if block.kind == "file"]
    assert [path for path in paths if path not in visible] == []


def test_the_source_names_only_pages_that_exist():
    files = [manual.ROOT / ".ci/run", *(file for top in ("src", "fakes") for file in (manual.ROOT / top).rglob("*.py"))]
    named = {path for file in files for path in re.findall(r"docs/[\w/-]+\.md", file.read_text(encoding="utf-8"))}
    assert named
    assert named <= set(map(manual.name, manual.PAGES))


def test_the_readme_links_every_page():
    assert set(map(manual.name, manual.PAGES[1:])) <= set(links(manual.README))


def test_the_chinese_readme_has_the_same_commands_output_and_links():
    def facts(page):
        inline = sorted(re.findall(r"`([^`]+)`", manual.prose(page)))
        return manual.blocks(page), inline, [link for link in links(page) if not link.startswith("README")]

    assert facts(manual.CHINESE) == facts(manual.README)


def test_the_pages_for_beginners_stay_short():
    pages = [manual.README, TUTORIAL, *(manual.DOCS / "how-to").glob("*.md")]
    assert sum(len(page.read_text(encoding="utf-8").split()) for page in pages) < 4000


def test_the_tutorials_job_runs_a_command_that_passed_in_the_tutorial():
    blocks = manual.blocks(TUTORIAL)
    (workflow,) = (yaml.safe_load(block.code) for block in blocks if block.language == "yaml")
    assert manual.Block("", "sh", workflow["jobs"]["operators"]["steps"][-1]["run"] + "\n") in blocks


@pytest.mark.parametrize("kind", [*KINDS, "no-such-name", "not-in-wheel", "not-read"])
def test_each_kind_of_finding_has_an_example_that_shows_it(kind):
    section = (REFERENCE / "findings.md").read_text(encoding="utf-8").partition(f"\n### {kind}\n")[2].split("\n##")[0]
    assert f" {kind}: " in section.partition("<!-- output -->")[2]


@pytest.mark.parametrize("command", cli.COMMANDS)
def test_the_reference_has_every_option(command, capsys):
    with pytest.raises(SystemExit):
        cli.main([command, "--help"])
    options = set(re.findall(r"--[a-z-]+", capsys.readouterr().out.partition("\n\n")[0]))
    overview = manual.prose(REFERENCE / "commands.md")
    page = re.search(rf"\[`opmatrix {command}`\]\(([^)#]+)", overview)[1]
    assert options <= set(re.findall(r"--[a-z-]+", overview + manual.prose(REFERENCE / page)))


def test_the_reference_has_every_key_and_every_part_of_a_scenario():
    def names(page):
        return set(re.findall(r"`([^`]+)`", manual.prose(REFERENCE / page)))

    assert {key.replace("_", "-") for key in vars(Options())} <= names("configuration.md")
    assert {*CELLS, *HOSTS, *FAULTS} <= names("scenarios.md")


def test_the_picture_of_a_scenario_has_every_cell_and_host():
    assert {*CELLS, *HOSTS} <= {label.text for label in labels("scenario.svg")}


def test_the_picture_of_the_layers_is_what_the_linter_enforces():
    rows = {}
    for label in labels("layers.svg", **{"font-weight": "bold"}):
        rows.setdefault(int(label.get("y")), set()).add(label.text)
    layers = read_toml(manual.ROOT / "pyproject.toml")["tool"]["importlinter"]["contracts"][0]["layers"]
    assert [rows[y] for y in sorted(rows)] == [set(layer.split(" | ")) for layer in layers if layer != "__main__"]
