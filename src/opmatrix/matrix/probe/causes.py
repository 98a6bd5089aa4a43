"""Whether the error that came out tells why a provider failed."""

from __future__ import annotations

import linecache
import re
from collections.abc import Iterable

from opmatrix.errors import chain, headline
from opmatrix.matrix.probe.blame import raised_at, raised_by_provider


def shown(error: BaseException) -> list[BaseException]:
    """The error, what it was raised `from`, and the members of a group among those.

    Not what was being handled at the time: a reader acts on the last message.
    """
    links = [error]
    for link in links:
        members = getattr(link, "exceptions", ())
        for behind in (link.__cause__, *(members if isinstance(members, tuple) else ())):
            if isinstance(behind, BaseException) and behind not in links:
                links.append(behind)
    return links


def innermost(error: BaseException) -> BaseException:
    """What the error rewords. One that merely happened inside an except clause rewords nothing."""
    links = chain(error)
    for link in links[:-1]:
        place = raised_at(link)
        if link.__cause__ is None and not (place and re.search(r"\braise\b", linecache.getline(*place))):
            return link
    return links[-1]


def hidden_cause(error: BaseException, import_errors: Iterable[BaseException]) -> str | None:
    """The provider's failure that `error` neither quotes nor was raised from."""
    # A gate also raises from attribute access and find_spec, where no import of the target's sees it.
    handled = [error.__context__] if isinstance(error.__context__, RuntimeError) else []
    causes = [cause for cause in (*import_errors, *handled) if raised_by_provider(cause)]
    links = shown(error)
    text = "\n".join(str(part) for link in links for part in (link, *getattr(link, "__notes__", ())))
    if not causes or raised_by_provider(error) or any(_is_told(cause, links, text) for cause in causes):
        return None
    return headline(chain(causes[0])[-1] if causes[0].__cause__ else causes[0])


def _is_told(cause: BaseException, links: list[BaseException], text: str) -> bool:
    first_lines = [str(link).strip().partition("\n")[0] for link in (cause, cause.__cause__) if link]
    return cause in links or any(line and line in text for line in first_lines)
