"""What counts as a name of the operators, and what the scan knows about one use of it."""

from __future__ import annotations

from dataclasses import dataclass
from pathlib import Path

from opmatrix.loader.catalog import FORMER_ROOT, LIBRARIES, PACKAGE, RELEASES

# In a path, for a part that is known only when the code runs.
COMPUTED = "*"
# A root comes before one that it lies in.
ROOTS = sorted({FORMER_ROOT, *(release.root for release in RELEASES.values())}, reverse=True)
_PREFIXES = tuple(f"{name}." for name in (*ROOTS, *LIBRARIES, f"{PACKAGE}._extensions"))


def is_operator_name(path: str) -> bool:
    return f"{path}.".startswith(_PREFIXES)


def split_root(path: str) -> tuple[str, str]:
    """The root, which is empty for a standalone library, and the rest."""
    root = next((root for root in ROOTS if f"{path}.".startswith(f"{root}.")), "")
    return root, path.removeprefix(root).lstrip(".")


@dataclass(frozen=True, order=True)
class Name:
    """Something outside the project, by its dotted path."""

    path: str
    # How many of its first parts must be modules, and how many an earlier use has already reached.
    modules: int = 0
    reached: int = 0
    # Whether the code has only asked for it, so that a test of this value tells whether it is there.
    asked: bool = False

    @property
    def parts(self) -> list[str]:
        return self.path.split(".")


# The names that one expression may stand for. One of them is enough.
Choices = tuple[Name, ...]


@dataclass(frozen=True)
class Condition:
    """That all of these are there; or, if not `present`, that one of them is missing."""

    wanted: tuple[Choices, ...]
    present: bool


@dataclass(frozen=True)
class Use:
    file: Path
    line: int
    choices: Choices
    # Whether the code goes on if a module is missing, and if a member is.
    survives: tuple[bool, bool] = (False, False)
    # What must hold for this line to run.
    conditions: tuple[Condition, ...] = ()
    # Whether the expression may also stand for something else, such as the project's own copy of a library.
    has_rival: bool = False

    @property
    def label(self) -> str:
        return " or ".join(dict.fromkeys(name.path for name in self.choices))
