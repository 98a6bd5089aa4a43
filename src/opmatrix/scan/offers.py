"""Whether a release, a wheel or a source tree has a name, and what it may have renamed it to."""

from __future__ import annotations

import difflib
import re
from abc import ABC, abstractmethod
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace
from typing import Literal

from opmatrix.loader import names
from opmatrix.loader.catalog import FORMER_ROOT, LIBRARIES, OPERATORS, RELEASES, Release
from opmatrix.scan.uses import COMPUTED, Name, split_root

State = Literal["there", "missing", "cannot tell"]
_BEST_FIRST: tuple[State, ...] = ("there", "cannot tell", "missing")
_LEAST_LIKENESS = 0.6
_DEEPEST_MOVE = 3
_KNOWN = {
    name
    for release in RELEASES.values()
    for text in (
        release.custom_ops,
        *(text for library in release.libraries for text in (library.flag, *library.names.values())),
    )
    for name in re.findall(r"\w+", text)
}


@dataclass(frozen=True)
class Answer:
    state: State
    # How many parts of the name were passed.
    depth: int = 0
    # Where the members of what was found are listed, if anywhere.
    inside: str | None = None


def best(answers: Sequence[Answer]) -> Answer:
    return min(answers, key=lambda answer: (_BEST_FIRST.index(answer.state), -answer.depth))


@dataclass
class Members:
    """Of a module or a class. `others` says that there may be more."""

    modules: set[str] = field(default_factory=set)
    values: set[str] = field(default_factory=set)
    unsure: set[str] = field(default_factory=set)
    others: bool = False

    def may_have(self, name: str) -> bool:
        return self.others


class Offer(ABC):
    label: str
    # The packages in it that hold operators' libraries.
    roots: list[str]

    @abstractmethod
    def members(self, path: str) -> Members | None:
        """None where they cannot be listed. The empty path has the top-level modules."""

    @abstractmethod
    def place(self, path: str) -> str | None:
        """The name's path in here; None if it belongs to some other package."""

    def value(self, path: str) -> Answer:
        return Answer("there", inside=path)

    def answer(self, name: Name) -> Answer | None:
        if (path := self.place(name.path)) is None:
            return None
        skipped = len(name.parts) - len(path.split("."))
        found = self.follow(path.split("."), name.modules - skipped)
        return replace(found, depth=found.depth + skipped)

    def follow(self, parts: Sequence[str], modules: int = 0) -> Answer:
        found, is_sure = Answer("there", inside=""), True
        for depth, part in enumerate(parts):
            members = None if found.inside is None or COMPUTED in part else self.members(found.inside)
            if members is None:
                return Answer("cannot tell", depth)
            path, is_module = f"{found.inside}.{part}".lstrip("."), depth < modules or part in LIBRARIES
            if part in members.values and depth >= modules:
                found = self.value(path)
            elif part in members.modules:
                found = Answer("there", inside=path)
            else:
                is_open = part in members.unsure or (not is_module and members.may_have(part))
                return Answer("cannot tell" if is_open else "missing", depth)
            if found.state == "missing":
                return Answer("missing", depth)
            is_sure &= found.state == "there" and part not in members.unsure
        return Answer("there" if is_sure else "cannot tell", len(parts), found.inside)

    def likely_name(self, name: Name) -> str | None:
        """For a name that is missing."""
        path = self.place(name.path) or name.path
        root, rest = split_root(path)
        # The custom ops lay one level further down in the former root.
        rest = rest.removeprefix("ops").lstrip(".") if root == FORMER_ROOT else rest
        starts = [path, *(f"{new}.{rest}".rstrip(".") for new in self.roots if root)]
        starts += [moved for start in starts for moved in self._in_other_modules(start.split("."))]
        mended = (found for repairs in range(3) for start in starts for found in self._mend(start.split("."), repairs))
        return next((name.path.removesuffix(path) + found for found in mended if found != path), None)

    def _in_other_modules(self, parts: list[str]) -> Iterator[str]:
        """The same last name, elsewhere in the same library."""
        inside = [position + 1 for position, part in enumerate(parts[:-1]) if part in LIBRARIES]
        level = [".".join(parts[: inside[0]])] if inside else []
        for _ in range(_DEEPEST_MOVE):
            listed = {path: members for path in level if (members := self.members(path))}
            yield from (f"{path}.{parts[-1]}" for path, members in listed.items() if parts[-1] in members.values)
            level = [f"{path}.{name}" for path, members in listed.items() for name in sorted(members.modules)]

    def _mend(self, parts: list[str], repairs: int) -> Iterator[str]:
        found = self.follow(parts)
        if found.state == "there" or (found.state == "cannot tell" and found.depth >= len(parts) - 1):
            yield ".".join(parts)
        elif found.state == "missing" and repairs:
            before, (lost, *after) = parts[: found.depth], parts[found.depth :]
            for other in self._in_place_of(lost, before):
                yield from self._mend([*before, other, *after], repairs - 1)

    def _in_place_of(self, lost: str, before: list[str]) -> list[str]:
        members = self.members(self.follow(before).inside or "") or Members()
        if lost in LIBRARIES:
            # Another operator's library is never the answer, however alike the two names are.
            own = OPERATORS[str(LIBRARIES[lost].operator)].libraries
            known = re.findall(r"\w+", LIBRARIES[lost].names[""])
            scores = {
                other: max(other in own, _likeness(lost, other), self._share([*before, other], known))
                for other in members.modules
                if other in own or other not in LIBRARIES
            }
        else:
            public = (other for other in members.modules | members.values if other[0] != "_" or lost[0] == "_")
            # Two names that we know side by side are two things.
            scores = {other: _likeness(lost, other) for other in public if not {lost, other} <= _KNOWN}
        return sorted((other for other in scores if scores[other] >= _LEAST_LIKENESS), key=lambda at: (-scores[at], at))

    def _share(self, parts: list[str], known: list[str]) -> float:
        """A package whose names are mostly those of a library is that library."""
        members = self.members(self.follow(parts).inside or ".".join(parts)) or Members()
        public = {name for name in members.values if not name.startswith("_")}
        return len(public.intersection(known)) / max(1, min(len(public), len(known)))


def is_alike(old: str, new: str) -> bool:
    return _likeness(old, new) >= _LEAST_LIKENESS / 2


def _likeness(old: str, new: str) -> float:
    """Renames reorder and drop words, so those count before the letters do."""
    words, others = Counter(old.lower().split("_")), set(new.lower().split("_"))
    kept = sum(count for word, count in words.items() if word in others)
    shared = kept / (words.total() + len(others - set(words)) / 2)
    letters = difflib.SequenceMatcher(None, old, new).ratio()
    return max(shared, letters - 0.15) + letters / 100


@dataclass
class _Listed(Members):
    def may_have(self, name: str) -> bool:
        """The catalog lists few private names, and not the texts of the roots' messages."""
        return self.others or name.startswith("_") or name.endswith("_HINT")


class Catalogued(Offer):
    def __init__(self, release: Release) -> None:
        self.label, self.roots, self._release = release.name, [release.root], release
        self._members: dict[str, Members] = {"": Members()}
        self._enter(release.package, names.PACKAGE_TOP)
        self._enter(release.package, {"_extensions.ops": release.custom_ops})
        flags = " ".join(library.flag for library in release.libraries)
        self._enter(
            release.root, names.merged(names.ROOT_PACKAGE, release.names, {"": f"{flags} {release.custom_ops}"})
        )
        for library in release.libraries:
            self._enter(f"{release.root}.{library.name}", library.names)

    def _enter(self, package: str, table: names.Names) -> None:
        for below, listed in table.items():
            path = f"{package}.{below}".rstrip(".")
            members = self._members.setdefault(path, _Listed())
            words = listed.split()
            members.others |= "*" in words
            sure = {word.rstrip("/") for word in words if not word.endswith("?")}
            for word in set(words) - {"*"}:
                (members.modules if "/" in word else members.values).add(word.rstrip("/?"))
            members.unsure |= {word.rstrip("/?") for word in words} - sure
            while path:
                path, _, name = path.rpartition(".")
                parent = self._members.setdefault(path, _Listed())
                (parent.values if name[0].isupper() else parent.modules).add(name)
                parent.unsure.discard(name)

    def members(self, path: str) -> Members | None:
        return self._members.get(path)

    def place(self, path: str) -> str | None:
        """A standalone library has versions of its own."""
        return None if path.partition(".")[0] in LIBRARIES else path

    def answer(self, name: Name) -> Answer | None:
        shim = self._release.shim
        if shim and split_root(name.path)[0] == shim:
            found = super().answer(replace(name, path=name.path.replace(shim, self._release.root, 1)))
            return found and (found if found.state == "missing" else replace(found, state="cannot tell"))
        return super().answer(name)
