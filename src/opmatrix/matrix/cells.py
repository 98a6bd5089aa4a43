"""The cells, which say what is installed, and the hosts that they are simulated on. Each is defined here once."""

from __future__ import annotations

from dataclasses import dataclass

from opmatrix.loader.catalog import PACKAGE, RELEASES, Release

__all__ = ["CELLS", "REAL_CELLS", "RUNTIME", "WITH_FLASH_MASK", "Cell"]

# After a fake's folder name, this asks for the build that carries its attention library.
WITH_FLASH_MASK = "+flash_mask"
RUNTIME = "runtime"


def fake_of(release: Release) -> str:
    """The folder under fakes/."""
    return f"{release.distribution}-{release.name}".removesuffix("-new")


def whole_build(release: Release) -> str:
    """The fake with all that the real package carries."""
    return fake_of(release) + WITH_FLASH_MASK * bool(release.library_of("flashmask_attention"))


def release_of(fake: str) -> Release | None:
    folder = fake.removesuffix(WITH_FLASH_MASK)
    return next((release for release in RELEASES.values() if fake_of(release) == folder), None)


@dataclass(frozen=True)
class Cell:
    old: bool
    new: bool
    flash_mask: bool

    @property
    def name(self) -> str:
        apis = "both" if self.old and self.new else "old" if self.old else "new" if self.new else "neither"
        return apis + WITH_FLASH_MASK * self.flash_mask

    @property
    def distributions(self) -> tuple[str, ...]:
        """The fakes that make up the cell, by their folders under fakes/. Each provider has the release of its name."""
        build = WITH_FLASH_MASK * self.flash_mask
        names = [RUNTIME]
        if self.old:
            names.append(fake_of(RELEASES["old"]) + build)
        elif self.new:
            names.append(PACKAGE)
        elif self.flash_mask:
            names.append("flash-mask")
        if self.new:
            names.append(fake_of(RELEASES["new"]) + build)
        return tuple(names)


CELLS = {
    cell.name: cell
    for old, new in ((True, False), (False, True), (True, True), (False, False))
    for cell in (Cell(old, new, flash_mask=False), Cell(old, new, flash_mask=True))
}

# A real API always carries flash_mask, and the GPU alone decides whether it is usable.
REAL_CELLS = {name: cell for name, cell in CELLS.items() if not (cell.flash_mask and (cell.old or cell.new))}


@dataclass(frozen=True)
class Host:
    name: str
    capability: tuple[int, int] | None
    gpu: str

    @property
    def major(self) -> int:
        return self.capability[0] if self.capability else 0


HOSTS = {
    host.name: host
    for host in (
        Host("cpu", None, "none"),
        Host("sm80", (8, 0), "A100"),
        Host("sm90", (9, 0), "H100"),
        Host("sm100", (10, 0), "B200"),
        Host("sm103", (10, 3), "B300"),
        Host("sm120", (12, 0), "RTX 5090"),
    )
}
DEFAULT_HOST = "sm100"
