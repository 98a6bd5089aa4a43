"""Run each page's commands and Python examples, in order, in a folder that holds a copy of examples/.

A comment on the line before a block changes how it is treated:
`<!-- not run: REASON -->`, `<!-- exit 1 -->`, or `<!-- file: PATH -->` to save the block there.
A note that ends in `slow` leaves the block to `-m soak`.
`<!-- output -->` marks part of what the command before it prints, with `...` for what is left out.
A page's Python blocks share one namespace.
"""

import os
import re
import shutil
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[2]
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
BLOCK = re.compile(r"^(?:<!-- ([^\n]*) -->\n+)?```(\w*)\n(.*?)^```$", re.MULTILINE | re.DOTALL)


def runnable(page):
    return [
        (note, language, code)
        for note, language, code in BLOCK.findall(page.read_text())
        if note.startswith(("file: ", "output")) or (language in ("sh", "python") and not note.startswith("not run: "))
    ]


def shows(sample, printed):
    # A longer run of dots is part of a picture.
    parts = map(re.escape, re.split(r"(?<!\.)\.{3}(?=\)|$)", sample, flags=re.MULTILINE))
    return re.search(".*?".join(parts), re.sub(r" +\n", "\n", printed), re.DOTALL)


RUNS = [
    *(pytest.param(page, False, id=page.name) for page in filter(runnable, PAGES)),
    *(
        pytest.param(page, True, id=f"{page.name}-whole", marks=pytest.mark.soak)
        for page in PAGES
        if "slow -->" in page.read_text()
    ),
]


@pytest.mark.parametrize(("page", "whole"), RUNS)
def test_the_examples_run(page, whole, tmp_path, run):
    shutil.copytree(ROOT / "examples", tmp_path / "examples")
    env = {**os.environ, "PATH": f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"}
    script, printed = [], ""
    for note, language, code in runnable(page):
        if note.endswith("slow") and not whole:
            continue
        if note.startswith("file: "):
            file = tmp_path / note.removeprefix("file: ")
            file.parent.mkdir(parents=True, exist_ok=True)
            file.write_text(code)
        elif language == "sh":
            printed = run("bash", "-euc", code, cwd=tmp_path, env=env, status=int(note.startswith("exit 1")))
        elif note == "output":
            assert shows(code, printed), f"{page.name} shows:\n{code}\nThe command prints:\n{printed}"
        else:
            script.append(code)
    if script:
        (tmp_path / "page.py").write_text("\n".join(script))
        run(sys.executable, "page.py", cwd=tmp_path, env=env)


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    targets = re.findall(r"\]\((?!https?:)([^)#\s]+)", BLOCK.sub("", page.read_text()))
    assert [target for target in targets if not (page.parent / target).exists()] == []


def test_the_readme_lists_every_page():
    assert [page.name for page in PAGES[1:] if f"docs/{page.name}" not in PAGES[0].read_text()] == []
