"""`opmatrix cells`: list the cells, releases, hosts and faults."""

from __future__ import annotations

import argparse

from opmatrix.loader.catalog import OPERATORS, RELEASES, Release
from opmatrix.matrix.cells import CELLS, DEFAULT_HOST, HOSTS, RUNTIME
from opmatrix.matrix.distributions import describe
from opmatrix.matrix.expected import NotStated
from opmatrix.matrix.faults import FAULTS
from opmatrix.matrix.scenarios import Scenario
from opmatrix.report.model import Record, Result
from opmatrix.report.terminal import console, print_table


def add_arguments(parser: argparse.ArgumentParser) -> None:
    """It has none of its own."""


def run(arguments: argparse.Namespace) -> Record:
    results = [_cell(name) for name in CELLS]
    hosts = {name: host.capability for name, host in HOSTS.items()}
    faults = {name: fault.description for name, fault in FAULTS.items()}

    out = console()
    out.print(f"Cells, and the provider that should win on {DEFAULT_HOST}\n")
    print_table(("cell", *OPERATORS, "installed fakes"), map(_cell_row, results), out)
    out.print("\nReleases. The cells contain old and new. Each other release is installed by a fault.\n")
    releases = {name: _release(release) for name, release in RELEASES.items()}
    headings = ("release", "distribution", "root", "libraries", "follows")
    print_table(headings, ([name, *(str(facts[key]) for key in headings[1:])] for name, facts in releases.items()), out)
    out.print("\nHosts\n")
    rows = [(name, ".".join(map(str, host.capability or ["none"])), host.gpu) for name, host in HOSTS.items()]
    print_table(("host", "compute capability", "GPU"), rows, out)
    out.print("\nFaults\n")
    print_table(("fault", "what is different"), faults.items(), out)
    return Record("cells", results, {"releases": releases, "hosts": hosts, "faults": faults})


def _release(release: Release) -> dict[str, object]:
    return {
        "provider": release.provider,
        "distribution": release.distribution,
        "root": release.root,
        "libraries": ", ".join(library.name for library in release.libraries if library.operator),
        "fault": next((name for name, fault in FAULTS.items() if fault.release == release.name), None),
        "pins": list(release.pins),
        "follows": release.upstream,
    }


def _expected(scenario: Scenario, operator: str) -> str | None:
    try:
        return scenario.expected(operator)
    except NotStated:
        return "not stated"


def _cell(name: str) -> Result:
    fakes = [describe(folder) for folder in CELLS[name].distributions if folder != RUNTIME]
    expected = {host: {operator: _expected(Scenario(name, host), operator) for operator in OPERATORS} for host in HOSTS}
    installed = ", ".join(f"{fake.name} {fake.version.partition('+')[0]}" for fake in fakes) or "none"
    return Result(name, "not run", "fake", installed, data={"expected": expected})


def _cell_row(result: Result) -> list[str]:
    winners = result.data["expected"][DEFAULT_HOST].values()
    return [result.name, *(winner or "unavailable" for winner in winners), result.summary]
