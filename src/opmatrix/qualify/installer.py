"""Runs uv, and tells packages that do not fit from an install that went wrong."""

from __future__ import annotations

import re

from packaging.utils import canonicalize_name

from opmatrix.child import process
from opmatrix.qualify.recipe import Command, shown

# Paddle and its CUDA libraries are several gigabytes.
_INSTALL_SECONDS = 3 * 3600
# uv also finds no solution where an index turns it away, which says nothing about the packages.
_TURNED_AWAY = re.compile(r"\b40[13]\b|authentication|offline|network was disabled", re.IGNORECASE)


class NotBuilt(Exception):
    """`impossible` tells a cell that the available packages cannot make from one whose install went wrong."""

    def __init__(self, kind: str, summary: str, detail: str = "") -> None:
        super().__init__(summary)
        self.kind = kind
        self.summary = summary
        self.detail = detail
        self.impossible = kind in ("cannot-exist", "pin-clash")


def run(command: Command, unsolvable_kind: str, unsolvable_summary: str) -> str:
    finished = process.start(command, timeout=_INSTALL_SECONDS).wait()
    if finished.ok:
        return finished.output
    detail = f"{shown(command)}\n{finished.output.strip()}"
    # uv wraps its lines, and draws a tree beside them.
    words = " ".join(re.sub(r"[^\x20-\x7e]", " ", finished.output).split())
    if "No solution found" in words and not _TURNED_AWAY.search(words):
        reason = re.search(r"Because (.*?)(?: and you require|, we can conclude|$)", words)
        raise NotBuilt(unsolvable_kind, unsolvable_summary + (f" ({reason[1]})" if reason else ""), detail)
    raise NotBuilt("install-failed", f"the installer {finished.ending}", detail)


def would_install(command: Command, unsolvable_kind: str, unsolvable_summary: str) -> dict[str, str]:
    """From each name to its version, which is empty for a file."""
    output = run([*command, "--dry-run", "--reinstall", "--color", "never"], unsolvable_kind, unsolvable_summary)
    found = re.findall(r"^ [+~] ([\w.-]+)(?:==(\S+))?", output, re.MULTILINE)
    return {canonicalize_name(name): version for name, version in found}
