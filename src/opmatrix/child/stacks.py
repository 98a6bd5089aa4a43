"""What is worth showing of a child's output, which may end with a dump of its Python stacks."""

from __future__ import annotations

import re

# The import machinery and the frames that only carry an import or a message explain nothing.
_NOISE = re.compile(
    r"<frozen importlib|importlib/__init__\.py|/paddle/compat/proxy\.py|<string>|^Extension modules:"
    r"|/opmatrix/(?:child|doctor|loader)/"
)


def is_noise(line_or_file: str) -> bool:
    return _NOISE.search(line_or_file) is not None


def telling_lines(output: str, *callers: str) -> list[str]:
    """Each stack ends above the first frame of `callers`, the modules that called the code under test.

    A fork's stack would go on through all of its parent's callers, and push out what the child printed.
    """
    files = "|".join(re.escape(name.replace(".", "/")) for name in (*callers, f"{__package__}.process"))
    cut = re.sub(
        rf'^  File ".*/({files})\.py", line \d+ in .*\n?(  (File |\.\.\.).*\n?)*', "", output, flags=re.MULTILINE
    )
    return [line for line in cut.splitlines() if line.strip() and not is_noise(line)]
