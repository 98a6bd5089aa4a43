"""A scenario is one cell on one host, with at most one fault. This also chooses which of them to run."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from itertools import product

from opmatrix.errors import UsageError, choose
from opmatrix.loader.catalog import LOADABLE, RELEASES
from opmatrix.matrix import expected
from opmatrix.matrix.cells import CELLS, DEFAULT_HOST, HOSTS, release_of
from opmatrix.matrix.faults import FAULTS, HEALTHY, Fault, with_release

NO_FAULT = "none"
OLDEST_GPU = "sm80"


@dataclass(frozen=True)
class Scenario:
    cell: str
    host: str = DEFAULT_HOST
    fault: str | None = None
    # The project's releases; none means all. Where the cell's own is not among them, the newest takes its place.
    supports: tuple[str, ...] = ()

    @classmethod
    def named(
        cls, cell: str, host: str = DEFAULT_HOST, fault: str | None = None, supports: Iterable[str] = ()
    ) -> Scenario:
        """From names as a user typed them."""
        return cls(
            choose("cell", cell, CELLS),
            choose("host", host, HOSTS),
            None if fault is None else choose("fault", fault, FAULTS),
            supported(supports),
        )

    @property
    def id(self) -> str:
        return "-".join(filter(None, (self.cell, self.host, self.fault)))

    @property
    def departure(self) -> Fault:
        return FAULTS[self.fault] if self.fault else HEALTHY

    @property
    def distributions(self) -> tuple[str, ...]:
        installed = CELLS[self.cell].distributions
        if self.departure.reinstall:
            installed = self.departure.reinstall(installed)
        for release in (RELEASES[name] for name in reversed(self.supports)):
            if release.provider not in self.supports and release.provider in _releases(installed):
                installed = with_release(installed, release)
        return installed

    @property
    def releases(self) -> list[str]:
        """Those that are installed."""
        return _releases(self.distributions)

    @property
    def is_supported(self) -> bool:
        return not self.supports or set(self.releases) <= set(self.supports)

    def healthy(self, cell: str | None = None) -> Scenario:
        """This cell, or another, on the same host and without a fault."""
        return replace(self, cell=cell or self.cell, fault=None)

    def on(self, host: str) -> Scenario:
        """This cell on another host, without a fault."""
        return replace(self, host=host, fault=None)

    def expected(self, operator: str) -> str | None:
        """The provider that should win in the default order, or None."""
        name = choose("operator", operator, LOADABLE)
        return expected.winner(name, self.distributions, HOSTS[self.host].major, self.departure)

    @property
    def attention_version(self) -> int | None:
        return expected.attention_version(self.distributions, HOSTS[self.host].major, self.departure)


def _releases(fakes: Iterable[str]) -> list[str]:
    return [release.name for release in map(release_of, fakes) if release]


def supported(names: str | Iterable[str]) -> tuple[str, ...]:
    """Releases as a user typed them, in the catalog's order."""
    typed = " ".join(map(str, [names] if isinstance(names, str) else names)).replace(",", " ").split()
    chosen = {choose("release", name, RELEASES) for name in typed}
    return tuple(name for name in RELEASES if name in chosen)


def combine(
    cells: Iterable[str], hosts: Iterable[str], faults: Iterable[str | None], supports: Sequence[str] = ()
) -> list[Scenario]:
    """Every combination, each once."""
    combinations = product(faults, cells, hosts)
    return list(dict.fromkeys(Scenario.named(cell, host, fault, supports) for fault, cell, host in combinations))


def where_it_matters(fault: str) -> list[Scenario]:
    places = (place.split("@") for place in FAULTS[fault].matters)
    return [Scenario(cell, host, fault) for cell, host in places]


def chosen_scenarios(
    cells: Sequence[str] = (),
    hosts: Sequence[str] = (),
    faults: Sequence[str] = (),
    everything: bool = False,
    supports: Sequence[str] = (),
) -> list[Scenario]:
    """Every healthy cell on every host, and each fault where it matters; or, with `everything`, the whole product."""
    named_cells = [choose("cell", name, CELLS) for name in cells]
    named_hosts = [choose("host", name, HOSTS) for name in hosts]
    named_faults = [choose("fault", name, [NO_FAULT, *FAULTS]) for name in faults]
    all_cells, all_hosts = named_cells or list(CELLS), named_hosts or list(HOSTS)
    scenarios = []
    for fault in named_faults or [NO_FAULT, *(name for name in FAULTS if not FAULTS[name].fatal)]:
        if fault == NO_FAULT or everything:
            scenarios += combine(all_cells, all_hosts, [None if fault == NO_FAULT else fault])
        elif named_faults and (named_cells or named_hosts):
            # A fault that is asked for by name runs where it is asked for, whether or not it matters there.
            usual = where_it_matters(fault)
            usual_cells, usual_hosts = [place.cell for place in usual], [place.host for place in usual]
            scenarios += combine(named_cells or usual_cells, named_hosts or usual_hosts, [fault])
        else:
            scenarios += [at for at in where_it_matters(fault) if at.cell in all_cells and at.host in all_hosts]
    scenarios = [replace(scenario, supports=supported(supports)) for scenario in dict.fromkeys(scenarios)]
    if scenarios and not any(scenario.is_supported for scenario in scenarios):
        raise UsageError(
            f"Each chosen scenario has a release that is not in `supports` ({', '.join(supports)}). "
            f"Choose another cell or fault, or add --supports {scenarios[0].releases[0]}."
        )
    return [scenario for scenario in scenarios if scenario.is_supported]


def with_baselines(scenarios: Iterable[Scenario]) -> list[Scenario]:
    """Add what the rules compare with, so that one scenario alone is judged as it is in a whole run."""
    chosen = list(scenarios)
    # The default host serves every operator, so it shows which ones the target is about.
    hosts = list(dict.fromkeys([*(scenario.host for scenario in chosen), DEFAULT_HOST]))
    baselines = [*combine(CELLS, hosts, [None]), *combine(["neither"], hosts, ["standalone-only"])]
    for supports in dict.fromkeys(scenario.supports for scenario in chosen):
        chosen += [replace(scenario, supports=supports) for scenario in baselines]
    # On a card that is too new, one that is too old shows whether the target has a gate.
    chosen += [at.on(OLDEST_GPU) for at in chosen if HOSTS[at.host].major > HOSTS[DEFAULT_HOST].major]
    return list(dict.fromkeys(chosen))
