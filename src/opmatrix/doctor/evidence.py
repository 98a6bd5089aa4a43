"""What a failed import leaves behind, as plain values that can cross from a child process."""

from __future__ import annotations

import re
import traceback
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from itertools import takewhile

from opmatrix.child import stacks
from opmatrix.child.process import Finished
from opmatrix.errors import chain, members, rewords
from opmatrix.masking import redact
from opmatrix.text import one_line, plain

_FRAMES_KEPT = 8
_LINES_KEPT = 20
_MESSAGE_LIMIT = 3000
_MEMBERS_KEPT = 10
_THREAD = re.compile(r"^(?:Current thread|Thread) 0x.*\n", re.MULTILINE)
# A process lives on after a warning, so that is not why it ended. The second form is glog's.
_WARNING = re.compile(r"^(?:.*(?:\bWARN(?:ING)?\b|[Ww]arning:)|W\d{4} ).*$", re.MULTILINE)
_LAST_WORDS = re.compile(
    r"^(?!Fatal Python error).*(?:what\(\)|error|exit|assert|fatal).*$", re.MULTILINE | re.IGNORECASE
)


@dataclass(frozen=True)
class Link:
    """One exception of a chain. `frames` end with the one that raised; `module` is the one that an import missed.

    `given_up` means that it was caught, and that the next link is the failure of what was tried instead.
    """

    type: str
    message: str
    module: str = ""
    frames: list[str] = field(default_factory=list)
    given_up: bool = False

    @property
    def headline(self) -> str:
        first_line = self.message.strip().partition("\n")[0]
        if first_line:
            return one_line(f"{self.type}: {first_line}")
        # A bare assert says nothing, but its line does.
        return f"{self.type} at {one_line(self.frames[-1])}" if self.frames else self.type

    def __str__(self) -> str:
        return "\n".join([*(f"  {frame}" for frame in self.frames), f"{self.type}: {self.message}".rstrip(": ")])


@dataclass(frozen=True)
class Failure:
    """An exception with the chain behind it, root cause last, or else how a child ended.

    `swallowed` maps each provider module that failed earlier, and whose error was caught, to that error's root cause.
    `blamed` is the link that explains the failure, where that is not the last.
    """

    links: list[Link] = field(default_factory=list)
    ending: str = ""
    hung: bool = False
    output: str = ""
    stack: str = ""
    swallowed: dict[str, Link] = field(default_factory=dict)
    proxy: str = "off"
    blamed: Link | None = None

    @property
    def root(self) -> Link:
        return self.blamed or (self.links[-1] if self.links else Link("", _WARNING.sub("", self.output)))

    @property
    def cause(self) -> str:
        if self.links:
            return self.root.headline
        last_words = [] if self.hung else _LAST_WORDS.findall(self.root.message)[-1:]
        return one_line(": ".join([f"the process {self.ending}", *last_words]))

    @property
    def trace(self) -> str:
        if self.links:
            return "\nwhich led to\n".join(map(str, reversed(self.links)))
        return "\n".join(filter(None, [self.output, self.stack and f"Stack, innermost frame first:\n{self.stack}"]))


def links_of(error: BaseException, above: Sequence[BaseException] = ()) -> list[Link]:
    """The members of an exception group follow it, as attempts that were given up one after another."""
    errors = chain(error, stop_at=above)
    links = [_link(link) for link in errors]
    for position, later in enumerate(errors[:-1], start=1):
        links[position] = replace(links[position], given_up=not rewords(later, errors[position]))
    grouped = members(errors[-1])[:_MEMBERS_KEPT] if errors else []
    attempts = filter(None, (links_of(member, [*above, *errors]) for member in reversed(grouped)))
    for position, (first, *behind) in enumerate(attempts):
        links += [replace(first, given_up=position > 0), *behind]
    return links


def own_root(error: BaseException) -> Link:
    """Its root cause, short of any earlier error in whose handler the import was tried."""
    return list(takewhile(lambda link: not link.given_up, links_of(error)))[-1]


def failure_from_ending(finished: Finished) -> Failure:
    # Python dumps each thread, the main one last.
    output, *threads = _THREAD.split(redact(finished.output))
    stack = _telling_lines(threads[-1])[:_LINES_KEPT] if threads else []
    last_lines = _telling_lines(output)[-_LINES_KEPT:]
    return Failure(
        ending=finished.ending, hung=finished.timed_out, output="\n".join(last_lines), stack="\n".join(stack)
    )


def _telling_lines(text: str) -> list[str]:
    return [plain(line, 500) for line in stacks.telling_lines(text)]


def _link(error: BaseException) -> Link:
    try:
        message = str(error)
    except Exception:
        message = "(the exception cannot be printed)"
    frames = [
        plain(f"{frame.filename}:{frame.lineno} in {frame.name}: {frame.line or ''}".rstrip(": "), 500)
        for frame in traceback.extract_tb(error.__traceback__)
        if not stacks.is_noise(frame.filename)
    ]
    module = str(error.name or "") if isinstance(error, ImportError) else ""
    return Link(type(error).__name__, plain(message, _MESSAGE_LIMIT), module, frames[-_FRAMES_KEPT:])
