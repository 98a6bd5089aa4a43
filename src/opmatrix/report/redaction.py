"""A whole record through the one exit for outside text."""

from __future__ import annotations

from dataclasses import replace
from typing import Any, TypeVar

from opmatrix.masking import MASK as MASK
from opmatrix.masking import known_secrets
from opmatrix.masking import redact as redact
from opmatrix.report.model import Record, Result
from opmatrix.text import plain

Value = TypeVar("Value")
# Its name in 0.1.0.
safe = plain


def redact_record(record: Record) -> Record:
    secrets = known_secrets()
    results = [redact_result(result, secrets) for result in record.results]
    return Record(record.command, results, _plain_values(record.context, secrets))


def redact_result(result: Result, secrets: list[str]) -> Result:
    """Names and statuses stay: programs match on them, and a weak password may be any word."""
    fields: dict[str, Any] = {"summary": result.summary, "detail": result.detail, "data": result.data}
    return replace(result, **_plain_values(fields, secrets))


def _plain_values(value: Value, secrets: list[str]) -> Value:
    copy: Any = value
    if isinstance(value, str):
        copy = plain(value, secrets=secrets)
    elif isinstance(value, dict):
        copy = {key: _plain_values(item, secrets) for key, item in value.items()}
    elif isinstance(value, list | tuple):
        copy = [_plain_values(item, secrets) for item in value]
    return copy  # type: ignore[no-any-return]
