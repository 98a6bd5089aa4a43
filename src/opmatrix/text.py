"""Outside text made safe to show: it cannot steer a terminal, and it cannot flood a report."""

from __future__ import annotations

import math
import unicodedata
from collections.abc import Iterator

DETAIL_LIMIT = 16_000
LINE_LIMIT = 400
# Control and format characters (bidirectional overrides among them), lone surrogates and line separators.
_UNSAFE_CATEGORIES = {"Cc", "Cf", "Cs", "Zl", "Zp"}


def plain(text: object, limit: int = DETAIL_LIMIT) -> str:
    """`text` with control characters spelled out, other than newline and tab, in at most `limit` characters.

    A long text loses its middle, because a message leads with its cause and a traceback ends with it.
    """
    whole = str(text).replace("\r\n", "\n")
    # Escaping only lengthens, so what lies this far from both ends can never be shown.
    unseen = max(0, len(whole) - 2 * limit)
    shown = _escape(whole[:limit] + whole[limit + unseen :])
    if len(shown) <= limit:
        return shown
    total = len(shown) + unseen
    kept = limit - len(_gap(total))
    if kept < 2:
        return shown[:limit]
    return shown[: kept - kept // 2] + _gap(total - kept) + shown[-(kept // 2) :]


def one_line(text: object, limit: int = LINE_LIMIT) -> str:
    """Like `plain`, with each run of white space made one space."""
    return plain(" ".join(str(text).split()), limit)


def counted(number: int, noun: str) -> str:
    return f"{number:,} {noun}{'' if number == 1 else 's'}"


def flatten(value: object, path: str = "") -> Iterator[tuple[str, str]]:
    """Nested JSON values as pairs of a dotted key and a text. Nulls and empty lists are left out."""
    if isinstance(value, dict):
        for key, item in value.items():
            yield from flatten(item, f"{path}.{key}" if path else str(key))
    elif isinstance(value, list | tuple):
        if any(isinstance(item, dict) for item in value):
            yield from flatten(dict(enumerate(value)), path)
        elif value:
            yield path, ", ".join(map(str, value))
    elif value is not None:
        yield path, str(value)


def _gap(characters: int) -> str:
    return f" [... {characters:,} characters left out ...] "


def _escape(text: str) -> str:
    unsafe = [mark for mark in set(text) - {"\n", "\t"} if unicodedata.category(mark) in _UNSAFE_CATEGORIES]
    return text.translate({ord(mark): mark.encode("unicode_escape").decode() for mark in unsafe})


def percent(share: float) -> str:
    """Rounded down, so that 100% means all."""
    return f"{math.floor(share * 10_000) / 100:g}%"


def duration(seconds: float, spread: float) -> str:
    unit, factor = ("s", 1) if seconds >= 1 else ("ms", 1e3) if seconds >= 1e-3 else ("us", 1e6)
    return f"{seconds * factor:.3g} {unit} (spread {spread * factor:.2g})"
