"""The cells, which say what is installed, and the hosts that they are simulated on. Each is defined here once."""

from __future__ import annotations

from dataclasses import dataclass

__all__ = ["CELLS", "REAL_CELLS", "RUNTIME", "WITH_FLASH_MASK", "Cell"]

# After a fake's folder name, this asks for the build that carries flash_mask.
WITH_FLASH_MASK = "+flash_mask"
RUNTIME = "runtime"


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
        """The fakes that make up the cell, by their folders under fakes/."""
        build = WITH_FLASH_MASK * self.flash_mask
        names = [RUNTIME]
        if self.old:
            names.append("paddlefleet-old" + build)
        elif self.new:
            names.append("paddlefleet")
        elif self.flash_mask:
            names.append("flash-mask")
        if self.new:
            names.append("paddlefleet-ops" + build)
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
    )
}
DEFAULT_HOST = "sm100"
