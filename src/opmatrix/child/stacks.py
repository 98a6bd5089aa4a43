"""What is worth showing of a child's output, which may end with a dump of its Python stacks."""

from __future__ import annotations

import re

# The import machinery and the frames that only carry an import or a message explain nothing.
_NOISE = (
    r"<frozen importlib|<string>|importlib/__init__\.py|/paddle/compat/proxy\.py|/opmatrix/(?:child|doctor|loader)/"
)
# Such a frame with its source, or Python's list of native modules.
_NOISY_LINES = re.compile(rf'^(  File "[^"]*(?:{_NOISE}).*(\n    .*)*|Extension modules:.*)', re.MULTILINE)


def is_noise(file: str) -> bool:
    return re.search(_NOISE, file) is not None


def telling_lines(output: str, *callers: str) -> list[str]:
    """Each stack ends above the first frame of `callers`, the modules that called the code under test.

    A fork's stack would go on through all of its parent's callers, and push out what the child printed.
    """
    files = "|".join(re.escape(name.replace(".", "/")) for name in (*callers, f"{__package__}.process"))
    cut = re.sub(
        rf'^  File ".*/({files})\.py", line \d+ in .*\n?(  (File |\.\.\.).*\n?)*', "", output, flags=re.MULTILINE
    )
    return [line for line in _NOISY_LINES.sub("", cut).splitlines() if line.strip()]
