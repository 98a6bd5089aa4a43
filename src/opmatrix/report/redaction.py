"""Takes credentials out of text, so that a report can be pasted into a public issue."""

from __future__ import annotations

import os
import re
from dataclasses import replace
from typing import Any, TypeVar
from urllib.parse import unquote

from opmatrix.report.model import Record
from opmatrix.text import DETAIL_LIMIT, plain

MASK = "***"
# Shorter values are switches such as "1" or "false"; masking them would garble every version number.
_SHORTEST_SECRET = 6
_SECRET_NAME = re.compile(
    r"(TOKEN|SECRET|PASSWORD|PASSWD|PASSPHRASE|CREDENTIAL|APIKEY|COOKIE)S?(_|$)|(^|_)(KEY|PASS|PAT|AUTH|AK|SK)(_|$)|_PWD$",
    re.IGNORECASE,
)
# Up to the last "@", because people leave "@" and "/" unescaped in passwords. A user name alone may be a token.
_USER_INFO = re.compile(r"(?<=://)(?:[^\s/:@'\"]{0,500}:(?!\d{1,5}/)[^\s'\"]{1,4000}|[^\s/'\"]{1,4000})(?=@)")
# The same without a scheme, as proxies are often given.
_BARE_USER_INFO = re.compile(r"(?<![^\s=('\"])[\w.%-]{1,200}:(?!//)[^\s'\"/]{1,500}(?=@(?!sha256:)[\w\[])")
_SECRET_WORD = r"(?:token|secret|password|passwd|api[_-]?key|access[_-]?key)"
# An argument, an option or a header. After a bare "token: " comes prose.
_SECRET_LABEL = rf"{_SECRET_WORD}=|--[\w-]{{0,40}}{_SECRET_WORD} |-{_SECRET_WORD}: |password: "
_VALUE = r"[^\s'\",)]+"
_SWITCH_OR_COUNT = r"(?:True|False|None|\d{1,5})(?![^\s,)])"
_PATTERNS = [
    # Signed links carry their credentials in the query, under any name.
    re.compile(r"(?P<kept>://[^\s?'\"]{1,2000}\?)[^\s'\")]+"),
    re.compile(r"(?P<kept>\b(?:Bearer|Authorization['\"]?: ['\"]?\w+) )[\w.~+/=-]{8,}", re.IGNORECASE),
    # A model has tokens too, as in per_token=True. A password is masked however short.
    re.compile(rf"(?P<kept>(?:{_SECRET_LABEL})['\"]?)(?!(?<=token[= ]){_SWITCH_OR_COUNT}){_VALUE}", re.IGNORECASE),
    # An entry of a printed dictionary.
    re.compile(rf"(?P<kept>{_SECRET_WORD}(?P<quote>['\"]): ?(?P=quote))[^'\"\n]+", re.IGNORECASE),
]
_ASSIGNMENT = re.compile(rf"\b([A-Z][A-Z\d_]{{0,100}})=(?!{_SWITCH_OR_COUNT})({_VALUE})")

Value = TypeVar("Value")


def redact(text: str, secrets: list[str] | None = None) -> str:
    """Call this before cutting a text short: half a URL no longer looks like one."""
    text = _BARE_USER_INFO.sub(MASK, _USER_INFO.sub(MASK, text))
    for pattern in _PATTERNS:
        text = pattern.sub(rf"\g<kept>{MASK}", text)
    text = _ASSIGNMENT.sub(lambda found: f"{found[1]}={MASK}" if _SECRET_NAME.search(found[1]) else found[0], text)
    for secret in _environment_secrets() if secrets is None else secrets:
        text = text.replace(secret, MASK)
    return text


def safe(text: str, limit: int = DETAIL_LIMIT, secrets: list[str] | None = None) -> str:
    """Redacted, then escaped and bounded. A huge text first loses a middle that is far from what will be shown."""
    margin = limit + 50_000
    if len(text) > 2 * margin:
        text = f"{text[:margin]} {text[-margin:]}"
    return plain(redact(text, secrets), limit)


def redact_record(record: Record) -> Record:
    """Names and statuses stay: programs match on them, and a weak password may be any word."""
    secrets = _environment_secrets()
    results = []
    for result in record.results:
        fields: dict[str, Any] = {"summary": result.summary, "detail": result.detail, "data": result.data}
        results.append(replace(result, **_redact_values(fields, secrets)))
    return Record(record.command, results, _redact_values(record.context, secrets))


def _redact_values(value: Value, secrets: list[str]) -> Value:
    """A copy of a JSON value with every string redacted, then bounded."""
    copy: Any = value
    if isinstance(value, str):
        copy = safe(value, secrets=secrets)
    elif isinstance(value, dict):
        copy = {key: _redact_values(item, secrets) for key, item in value.items()}
    elif isinstance(value, list | tuple):
        copy = [_redact_values(item, secrets) for item in value]
    return copy  # type: ignore[no-any-return]


def _environment_secrets() -> list[str]:
    """Longest first, so that a secret which holds another is masked whole."""
    secrets = set()
    for name, value in os.environ.items():
        if _SECRET_NAME.search(name):
            secrets.add(value)
        for user_info in _USER_INFO.findall(value) + _BARE_USER_INFO.findall(value):
            password = user_info.partition(":")[2] or user_info
            secrets |= {password, unquote(password)}
    return sorted((secret for secret in secrets if len(secret) >= _SHORTEST_SECRET), key=len, reverse=True)
