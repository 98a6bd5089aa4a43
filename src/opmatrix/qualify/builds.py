"""One fake library stands for all builds of a real one. This says what a healthy build may lack of it."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

from packaging.version import InvalidVersion, Version

from opmatrix.loader.catalog import RELEASES, Release
from opmatrix.matrix.distributions import normalised

# Each parameter as "name" or "name=default". None stands for a function that does not show its signature.
Signatures = dict[str, list[str] | None]

# What the libraries gained during 2026. A build from before this release may be without it.
_COMPLETE_FROM = Version(RELEASES["late"].version)
_YOUNG_PARAMETERS = {
    "flashmask_attention": "learnable_sink group",
    "deep_gemm": "recipe_a recipe_b bias use_psum_layout expected_m_for_psum_layout gran_k use_packed_ue8m0",
    "deep_ep": "use_fabric enable_shrink skip_x_record_stream",
}
_FORMER_NAMES = {"grouped_layout": "m_indices"}


def as_built(fake: Signatures, real: Signatures, operator: str, provider: str, seen: Mapping[str, Any]) -> Signatures:
    """The fake, without what the real package lacks for its age alone. `seen` is the real one's observation."""
    if provider == "paddle":
        return fake
    release = _release(provider, seen["metadata"])
    young = _YOUNG_PARAMETERS.get(operator, "").split()
    is_older = release is None or Version(release.version) < _COMPLETE_FROM
    optional = _names(operator, *RELEASES.values(), sure=False) - _names(operator, release, sure=True)
    kept: Signatures = {}
    for name, ours in fake.items():
        if theirs := is_older and real.get(name):
            kept[name] = ours and _as_it_was(ours, theirs, young)
        elif name in real or not {name, name.partition(".")[0]} & optional:
            kept[name] = ours
    return kept


def _as_it_was(ours: list[str], theirs: list[str], young: list[str]) -> list[str]:
    has = {parameter.partition("=")[0] for parameter in theirs}
    lacking = tuple(f"{name}=" for name in young if name not in has)
    renamed = {name: former for name, former in _FORMER_NAMES.items() if former in has}
    return [renamed.get(parameter, parameter) for parameter in ours if not parameter.startswith(lacking)]


def _release(provider: str, metadata: Mapping[str, Any]) -> Release | None:
    """The last one that the installed version has reached. A standalone library has none."""
    own = [release for release in RELEASES.values() if release.provider == provider]
    for release in reversed(own):
        try:
            if Version((metadata.get(normalised(release.distribution)) or {})["version"]) >= Version(release.version):
                return release
        except (KeyError, InvalidVersion):
            continue
    return own[0] if own else None


def _names(operator: str, *releases: Release | None, sure: bool) -> set[str]:
    """From the catalog. With `sure`, only those that every build has."""
    libraries = [library for release in releases if release and (library := release.library_of(operator))]
    return {
        f"{owner}.{word.rstrip('?')}".lstrip(".")
        for library in libraries
        if not library.submodule
        for owner, words in library.names.items()
        for word in words.split()
        if not (sure and word.endswith("?"))
    }
