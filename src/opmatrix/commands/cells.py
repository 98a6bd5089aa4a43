"""`opmatrix cells`: list the cells, hosts and faults."""

from __future__ import annotations

import argparse

from opmatrix.loader.catalog import OPERATORS
from opmatrix.matrix.cells import CELLS, DEFAULT_HOST, HOSTS, RUNTIME
from opmatrix.matrix.distributions import describe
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
    out.print("\nHosts\n")
    rows = [(name, ".".join(map(str, host.capability or ["none"])), host.gpu) for name, host in HOSTS.items()]
    print_table(("host", "compute capability", "GPU"), rows, out)
    out.print("\nFaults\n")
    print_table(("fault", "what is different"), faults.items(), out)
    return Record("cells", results, {"hosts": hosts, "faults": faults})


def _cell(name: str) -> Result:
    fakes = [describe(folder) for folder in CELLS[name].distributions if folder != RUNTIME]
    expected = {host: {operator: Scenario(name, host).expected(operator) for operator in OPERATORS} for host in HOSTS}
    installed = ", ".join(f"{fake.name} {fake.version.partition('+')[0]}" for fake in fakes) or "none"
    return Result(name, "not run", "fake", installed, data={"expected": expected})


def _cell_row(result: Result) -> list[str]:
    winners = result.data["expected"][DEFAULT_HOST].values()
    return [result.name, *(winner or "unavailable" for winner in winners), result.summary]
