"""A probed target as a small grid of cell by host, with like rows folded together."""

from __future__ import annotations

import re
from collections.abc import Callable, Hashable, Iterable, Sequence
from typing import NamedTuple, TypeVar

from opmatrix.matrix.cells import CELLS, WITH_FLASH_MASK
from opmatrix.matrix.hosts import HOSTS
from opmatrix.matrix.probe.runner import Probed, Row
from opmatrix.matrix.scenarios import Scenario

Item = TypeVar("Item")
Key = TypeVar("Key", bound=Hashable)


class Grid(NamedTuple):
    title: str
    headings: tuple[str, ...]
    rows: tuple[tuple[str, ...], ...]
    legend: tuple[str, ...]


def grid(probed: Probed) -> Grid | None:
    """The healthy cells, or the faults if only those were chosen. The legend says what was raised."""
    rows = [row for row in probed.rows if not row.scenario.fault] or probed.rows
    if not rows:
        return None
    hosts = [host for host in HOSTS if any(row.scenario.host == host for row in rows)]
    entries = {row.scenario: _entry(row, probed.operators) for row in rows}
    lines = {
        (at.cell, at.fault): tuple(entries.get(Scenario(at.cell, host, at.fault), "") for host in hosts)
        for at in entries
    }
    table = [
        (_cell_words([cell for cell, _ in alike]) + (f" with {fault}" if fault else ""), *line)
        for (fault, line), alike in grouped(lines, lambda key: (key[1], lines[key])).items()
    ]
    legend = []
    raising = (row for row in rows if row.outcome.raised and not row.outcome.limit)
    # A gate's message goes on to name the GPU, which would keep like rows apart.
    causes = grouped(raising, lambda row: re.sub(r"( not supported):.*?( \(at |$)", r"\1\2", row.outcome.root_cause))
    for cause, alike_rows in causes.items():
        places = "; ".join(_in_words(cells, on) for cells, on, _ in fold(row.scenario for row in alike_rows))
        legend.append(f"{places}: {cause}")
    about = " / ".join(probed.operators)
    return Grid(f"Who serves {about}" if about else "What happens", ("cell", *hosts), tuple(table), tuple(legend))


def fold(scenarios: Iterable[Scenario]) -> list[tuple[str, str, str]]:
    """Cells, hosts and faults in words, such that each row stands for every combination of the three."""
    blocks: list[tuple[str, str, str | None]] = []
    for fault, with_fault in grouped(scenarios, lambda scenario: scenario.fault).items():
        by_host = grouped(with_fault, lambda scenario: scenario.host)
        cells_on = {host: _cell_words([scenario.cell for scenario in there]) for host, there in by_host.items()}
        for cells, hosts in grouped(cells_on, cells_on.__getitem__).items():
            blocks.append((cells, "all" if len(hosts) == len(HOSTS) else ", ".join(hosts), fault))
    rows = grouped(blocks, lambda block: (block[0], block[1], block[2] is None))
    return [(cells, hosts, ", ".join(block[2] or "-" for block in alike)) for (cells, hosts, _), alike in rows.items()]


def _in_words(cells: str, hosts: str) -> str:
    return f"{'every cell' if cells == 'all' else cells} on {'every host' if hosts == 'all' else hosts}"


def _entry(row: Row, operators: Sequence[str]) -> str:
    outcome = row.outcome
    if outcome.died or outcome.limit or outcome.raised:
        return "dies" if outcome.died else "not run" if outcome.limit else "raises"
    winners = [outcome.winner(operator) or "none" for operator in operators]
    return " / ".join(winners) if len(winners) > 1 else row.summary if winners else "imports"


def _cell_words(cells: Sequence[str]) -> str:
    if len(cells) == len(CELLS):
        return "all"
    families = grouped(cells, lambda name: name.removesuffix(WITH_FLASH_MASK))
    return ", ".join(f"{name}[{WITH_FLASH_MASK}]" if len(both) > 1 else both[0] for name, both in families.items())


def grouped(items: Iterable[Item], key: Callable[[Item], Key]) -> dict[Key, list[Item]]:
    groups: dict[Key, list[Item]] = {}
    for item in items:
        groups.setdefault(key(item), []).append(item)
    return groups
