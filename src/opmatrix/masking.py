"""Takes credentials out of text, so that a report can be pasted into a public issue. See docs/reference/records.md."""

from __future__ import annotations

import os
import re
from collections.abc import Mapping
from functools import lru_cache
from urllib.parse import unquote

MASK = "***"
# Shorter values are switches such as "1" or "false"; masking them everywhere would garble every version number.
_SHORTEST_SECRET = 6
_PASSWORD = r"SECRET|PASSWORD|PASSWD|PASSPHRASE|CREDENTIAL|COOKIE|AUTHORIZATION|(API|ACCESS|PRIVATE|SECRET)_?KEY"
_SECRET_NAME = re.compile(rf"({_PASSWORD}|TOKEN)S?(_|$)|(^|_)(KEY|PASS|PAT|AUTH|AK|SK)(_|$)|_PWD$", re.IGNORECASE)
# Outside the names of variables, "key", "pass" and "tokens" are everyday words of attention and of MoE.
_SECRET_LABEL = re.compile(rf"({_PASSWORD})S?(_|$)|(TOKEN|(^|_)[AS]K|_(KEY|PASS|PAT|PWD))$", re.IGNORECASE)
_SWITCH_OR_COUNT = re.compile(r"True|False|None|\d{1,6}")

# Up to the last "@", because people leave "@" and "/" unescaped in passwords. A user name alone may be a token.
_USER_INFO = re.compile(r"(?<=://)(?:[^\s/:@'\"]{0,500}:(?!\d{1,5}/)[^\s'\"]{1,4000}|[^\s/'\"]{1,4000})(?=@)")
# The same without a scheme, as proxies are often given.
_BARE_USER_INFO = re.compile(r"(?<![^\s=('\"])[\w.%-]{1,200}:(?!//)[^\s'\"/]{1,500}(?=@(?!sha256:)[\w\[])")
# Signed links carry their credentials in the query, under any name.
_QUERY_OR_BEARER = re.compile(r"(://[^\s?'\"]{1,2000}\?)[^\s'\")]+|(\bBearer )[\w.~+/=-]{8,}", re.IGNORECASE)
# As an assignment, a header, an entry of a printed dictionary, or an option.
_LABEL = re.compile(
    r"""(?P<opened>['"])?(?<![\w-])(?P<dashes>--)?(?P<name>[\w-]{1,100})"""
    r"""(?:(?P<closed>\\?['"]\]?)?[ \t]*(?:=(?!=)|:(?!:))|(?(dashes)(?= [^-])|(?!)))[ \t]*"""
)
_QUOTED = re.compile(r"""[bf]?(\\?['"])(?P<value>(?:(?!\1)(?:\\.|.))*)""")
_WORD = re.compile(r"""(?P<value>[^\s'",)]*)""")
_HEADER = re.compile(r"(?:(?:Basic|Bearer|Digest|Token) )?(?P<value>.*)", re.IGNORECASE)

# Variables that are set for a child alone.
_given: set[tuple[str, str]] = set()


def redact(text: str, secrets: list[str] | None = None) -> str:
    """Call this before cutting a text short: half a URL no longer looks like one."""
    # First, since a rule that masks the start of a secret would keep the rest from being known.
    for secret in known_secrets() if secrets is None else secrets:
        text = text.replace(secret, MASK)
    text = _BARE_USER_INFO.sub(MASK, _USER_INFO.sub(MASK, text))
    return _without_labelled_values(_QUERY_OR_BEARER.sub(rf"\1\2{MASK}", text))


def known_secrets() -> list[str]:
    """Reading the environment costs more than masking a line, so a caller with many texts asks once."""
    return _secrets(frozenset((*os.environ.items(), *_given)))


def assignment(name: str, value: str) -> str:
    """NAME=VALUE for a command line. Quoting for the shell would hide from `redact` where the value ends."""
    return f"{name}={MASK}" if _SECRET_NAME.search(name) and not _is_harmless(name, value) else f"{name}={value}"


def remember(variables: Mapping[str, str]) -> None:
    """From now on, treat these like the variables of this process."""
    _given.update(variables.items())


def _without_labelled_values(text: str) -> str:
    parts, done = [], 0
    for label in _LABEL.finditer(text):
        name = label["name"].replace("-", "_")
        is_variable = name.isupper() and name != "PASS"
        if label.start("name") < done or not (_SECRET_NAME if is_variable else _SECRET_LABEL).search(name):
            continue
        if label["opened"] and not label["closed"]:
            unquoted = re.compile(rf"(?P<value>[^{label['opened']}\n]*)")
        else:
            unquoted = _HEADER if name.lower().endswith(("authorization", "cookie")) else _WORD
        found = _QUOTED.match(text, label.end()) or unquoted.match(text, label.end())
        if found and found["value"] and not _is_harmless(name, found["value"]):
            parts += [text[done : found.start("value")], MASK]
            done = found.end("value")
    return "".join([*parts, text[done:]])


def _is_harmless(name: str, value: str) -> bool:
    """A model has tokens and keys too, as in per_token=True or sk=128. A password is masked however short."""
    return _SWITCH_OR_COUNT.fullmatch(value) is not None and not re.search(r"PASS|PWD|SECRET|API", name.upper())


@lru_cache(maxsize=1)
def _secrets(variables: frozenset[tuple[str, str]]) -> list[str]:
    """Longest first, so that a secret which holds another is masked whole."""
    secrets = set()
    for name, value in variables:
        if _SECRET_NAME.search(name):
            # A message may be cut to its first line, or show the value as Python writes it.
            secrets |= {*value.splitlines(), repr(value)[1:-1]}
        for user_info in _USER_INFO.findall(value) + _BARE_USER_INFO.findall(value):
            password = user_info.partition(":")[2] or user_info
            secrets |= {password, unquote(password)}
    return sorted((secret for secret in secrets if len(secret) >= _SHORTEST_SECRET), key=len, reverse=True)
