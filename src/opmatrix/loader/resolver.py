"""Try the providers in order, once, and say who won."""

from __future__ import annotations

import logging
import os
import sys
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any

from opmatrix.errors import UsageError, choose
from opmatrix.loader import hardware, turns
from opmatrix.loader.catalog import FLEET_ROOTS, LIBRARIES, LOADABLE, OPERATORS, PROVIDERS, ROOT
from opmatrix.loader.providers import Providers
from opmatrix.loader.resolution import Attempt, Resolution, Unavailable

logger = logging.getLogger("opmatrix")


@dataclass
class _Cache:
    providers: Providers = field(default_factory=Providers)
    resolutions: dict[tuple[str, tuple[str, ...]], Resolution] = field(default_factory=dict)
    last_attention_version: int | None = None


_cache = _Cache()
_PROVIDER_MODULES = (*LIBRARIES, *(root for roots in FLEET_ROOTS.values() for root in roots))


def load(operator: str, order: str | Iterable[str] | None = None) -> Any:
    """Return the operator's module (for flashmask_attention, the function), or raise `Unavailable`."""
    found = resolve(operator, order)
    if found.provider is None:
        causes = (attempt.error for attempt in found.attempts if attempt.status == "broken")
        raise Unavailable(found.operator, found.attempts) from next(causes, None)
    return found.value


def resolve(operator: str, order: str | Iterable[str] | None = None) -> Resolution:
    """Find the first provider that serves the operator. `order` outranks OPMATRIX_<OPERATOR>, then the default."""
    name = choose("operator", operator, LOADABLE)
    key = (name, _provider_order(name, order))
    return _cache.resolutions.get(key) or _resolve_in_turn(key)


def flash_attention_version() -> int | None:
    """4 where its library loads on Blackwell, 3 on Hopper, otherwise 2; None without CUDA."""
    # At exit Paddle can no longer be imported, which would read as "no CUDA".
    if not sys.is_finalizing():
        _cache.last_attention_version = _attention_version()
    return _cache.last_attention_version


def _attention_version() -> int | None:
    capability = hardware.capability()
    if capability is None:
        return None
    if capability[0] >= 10 and resolve("flashmask_attention").provider not in (None, "paddle"):
        return 4
    return 3 if capability == (9, 0) and hardware.compiled_for(90) else 2


def order_variable(operator: str) -> str:
    return f"OPMATRIX_{operator.upper()}"


@contextmanager
def empty_cache() -> Iterator[None]:
    """Resolve afresh inside the block, and put the earlier answers back after it."""
    global _cache
    earlier, _cache = _cache, _Cache()
    try:
        yield
    finally:
        _cache = earlier


def _provider_order(operator: str, order: str | Iterable[str] | None) -> tuple[str, ...]:
    valid = tuple(FLEET_ROOTS) if operator == ROOT else PROVIDERS
    source = "order"
    if order is None:
        source = order_variable(operator)
        order = os.environ.get(source, "").strip()
        if not order:
            return valid if operator == ROOT else OPERATORS[operator].default_order
    typed = order.replace(",", " ").split() if isinstance(order, str) else list(order)
    if not typed:
        raise UsageError(f"{source} names no provider for {operator}. Valid names: {', '.join(valid)}.")
    return tuple(dict.fromkeys(choose(f"provider in {source}:", name, valid) for name in typed))


def _resolve_in_turn(key: tuple[str, tuple[str, ...]]) -> Resolution:
    # One turn for all operators: importing a provider edits sys.path, sys.modules and sys.meta_path.
    with turns.turn():
        if key in _cache.resolutions:
            return _cache.resolutions[key]
        found = _first_that_loads(*key)
        if turns.is_importing(_PROVIDER_MODULES):
            # A provider's own import has led here. Once it is whole, it may answer otherwise.
            _cache.providers = Providers()
            return found
        _cache.resolutions[key] = found
    _log(found)
    return found


def _first_that_loads(operator: str, order: tuple[str, ...]) -> Resolution:
    attempts: list[Attempt] = []
    for provider in order:
        attempt, value = _cache.providers.ask(operator, provider)
        attempts.append(attempt)
        if attempt.status == "loaded":
            return Resolution(operator, provider, value, tuple(attempts))
    return Resolution(operator, None, None, tuple(attempts))


def _log(found: Resolution) -> None:
    for attempt in found.attempts:
        if attempt.status == "broken":
            logger.warning("%s: passed over %s", found.operator, attempt)
    if found.provider is None:
        statuses = ", ".join(f"{attempt.provider} is {attempt.status}" for attempt in found.attempts)
        logger.info("%s: unavailable (%s)", found.operator, statuses)
    else:
        logger.info("%s: loaded from provider %s", found.operator, found.provider)
