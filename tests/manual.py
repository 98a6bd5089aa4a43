"""The pages of the manual, and their code blocks.

A comment on the line before a block says how tests/package/test_manual.py treats it:

- `<!-- file: PATH -->`: save the block there, relative to the shell's folder.
- `<!-- exit 1 -->`: the commands must end with this status.
- `<!-- slow -->`: leave the block to `-m soak`.
- `<!-- not run: REASON -->`
- `<!-- output -->`: part of what the last block printed. `...` at the end of a line leaves something out.
- `<!-- formula -->`: text that is no sample of output.
"""

import re
from pathlib import Path
from typing import NamedTuple

ROOT = Path(__file__).parents[1]
DOCS = ROOT / "docs"
README, CHINESE = ROOT / "README.md", ROOT / "README_cn.md"
PAGES = [README, *sorted(DOCS.rglob("*.md"))]
_BLOCK = re.compile(r"^(?:<!-- ([^\n]*) -->\n+)?```(\w*)\n(.*?)^```$", re.MULTILINE | re.DOTALL)


class Block(NamedTuple):
    note: str
    language: str
    code: str

    @property
    def kind(self):
        if self.note.startswith(("file: ", "not run: ")) or self.note in ("output", "formula"):
            return self.note.partition(":")[0]
        return self.language if self.language in ("sh", "python") else "unchecked"


def name(page):
    return str(page.relative_to(ROOT))


def blocks(page):
    return [Block(*parts) for parts in _BLOCK.findall(page.read_text(encoding="utf-8"))]


def prose(page):
    return _BLOCK.sub("", page.read_text(encoding="utf-8"))
