"""The sets of versions to try for a cell, the best first.

paddlefleet pins its Paddle, but nothing ties it to paddlefleet-ops except their versions. Both are RELEASE,
RELEASE.devDATE or RELEASE.postDATE. The date of ops is that of the last change to it, so a paddlefleet goes with the
newest ops of its release that is not later than itself.
"""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import replace
from itertools import chain, islice
from pathlib import Path

from packaging.requirements import Requirement
from packaging.version import Version

from opmatrix.doctor.packages import read_wheel
from opmatrix.qualify.installer import NotBuilt, would_install
from opmatrix.qualify.recipe import PADDLE, Recipe, parts_of


def candidates(recipe: Recipe) -> Iterator[Recipe]:
    """Each with exact versions. Paddle's version follows from their pins."""
    parts = parts_of(recipe.cell)
    if not parts:
        return iter([recipe])
    # A package that the source lacks altogether is reported in uv's words, and starts no search.
    for part in (*parts, PADDLE):
        would_install(recipe.from_source(recipe.wanted[part].argument), "cannot-exist", recipe.nothing_fits)
    if "fleet" in parts:
        return _pairs(recipe)
    return (_exactly(recipe, parts[0], version) for version in _offered(recipe, parts[0]))


def _pairs(recipe: Recipe) -> Iterator[Recipe]:
    found = False
    for search in (_of_one_release, _of_two_releases):
        for fleet, ops in search(recipe):
            found = True
            yield _exactly(_exactly(recipe, "fleet", fleet), "ops", ops)
        if found:
            return
    raise NotBuilt(
        "cannot-exist",
        f"{recipe.source} has no {recipe.wanted['fleet'].argument} and {recipe.wanted['ops'].argument} of one release; "
        "give both with --pin or --wheel, or try --nightly or another --index",
    )


def _of_one_release(recipe: Recipe) -> Iterator[tuple[Version, Version]]:
    limits: list[str] = []
    while newest := next(_offered(recipe, "ops", *limits), None):
        release, limits = f"=={newest.base_version}.*", [f"<{newest.base_version}"]
        fleets = _offered(recipe, "fleet", release)
        if recipe.wanted["ops"].chosen and not recipe.wanted["fleet"].chosen:
            # The first paddlefleet that was built with this ops pins the Paddle that ops was built with.
            fleets = chain(_from(recipe, "fleet", newest, release), _up_to(recipe, "fleet", newest, release))
        tried = set()
        for fleet in fleets:
            if fleet not in tried:
                tried.add(fleet)
                nearest = chain(_up_to(recipe, "ops", fleet, release), _from(recipe, "ops", fleet, release))
                yield from ((fleet, ops) for ops in islice(nearest, 1))


def _of_two_releases(recipe: Recipe) -> Iterator[tuple[Version, Version]]:
    """A wheel may be the first of its release, and then goes with an earlier partner. Two choices always stand."""
    fleet, ops = (next(_offered(recipe, part)) for part in ("fleet", "ops"))
    if not recipe.wanted["fleet"].chosen:
        yield from ((earlier, ops) for earlier in _up_to(recipe, "fleet", ops))
    elif recipe.wanted["ops"].chosen:
        yield fleet, ops
    else:
        yield from ((fleet, earlier) for earlier in islice(_up_to(recipe, "ops", fleet), 1))


def _up_to(recipe: Recipe, part: str, version: Version, *limits: str) -> Iterator[Version]:
    return _offered(_in_channel_of(version, recipe), part, f"<={version.public}", *limits)


def _from(recipe: Recipe, part: str, version: Version, *limits: str) -> Iterator[Version]:
    return _offered(_in_channel_of(version, recipe), part, f">={version.public}", *limits, order="lowest")


def _in_channel_of(version: Version, recipe: Recipe) -> Recipe:
    """The partner of a dev build is a dev build, which uv would pass over."""
    return replace(recipe, source=replace(recipe.source, prereleases=True)) if version.is_prerelease else recipe


def _offered(recipe: Recipe, part: str, *limits: str, order: str = "highest") -> Iterator[Version]:
    """The part's versions that have a wheel for this Python. uv finds them, one at a time."""
    wanted = recipe.wanted[part]
    clauses = [] if wanted.is_file else [*map(str, Requirement(wanted.argument).specifier)]
    clauses += limits
    if wanted.is_file:
        version = read_wheel(Path(wanted.argument))[0].version
        if version and Requirement(wanted.name + ",".join(clauses)).specifier.contains(version, prereleases=True):
            yield version
        return
    while True:
        command = recipe.from_source(wanted.name + ",".join(clauses), "--resolution", order)
        try:
            version = Version(would_install(command, "cannot-exist", recipe.nothing_fits)[wanted.name])
        except NotBuilt as obstacle:
            if obstacle.impossible:
                return
            raise
        yield version
        clauses.append(f"!={version}")


def _exactly(recipe: Recipe, part: str, version: Version) -> Recipe:
    wanted = recipe.wanted[part]
    exact = wanted if wanted.is_file else replace(wanted, argument=f"{wanted.name}=={version}")
    return replace(recipe, wanted={**recipe.wanted, part: exact})
