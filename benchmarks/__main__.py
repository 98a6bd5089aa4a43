"""Measure the named groups, or all; exit with 1 if a target is missed."""

from __future__ import annotations

import argparse
import platform

from benchmarks import harness, references
from benchmarks.measure import Row
from opmatrix.child.process import usable_cores
from opmatrix.report.terminal import print_table

# Those that fork come before the references, whose large arrays would make each fork slower.
GROUPS = {
    "matrix": harness.matrix,
    "probe": harness.probe,
    "folder": harness.folder,
    "scan": harness.scan,
    "inject": harness.injection,
    "startup": harness.startup,
    "tensor-cores": references.fake_gemm,
    "attention": references.attention,
    "gemm": references.gemm,
}


def main() -> int:
    parser = argparse.ArgumentParser(prog="nox -s bench --")
    parser.add_argument("groups", nargs="*", metavar="GROUP", help=", ".join(GROUPS))
    chosen = parser.parse_args().groups or list(GROUPS)
    if unknown := set(chosen) - set(GROUPS):
        parser.error(f"unknown group {min(unknown)!r}; choose from {', '.join(GROUPS)}")
    rows: list[Row] = []
    for name in filter(chosen.__contains__, GROUPS):
        print(f"measuring {name}", flush=True)
        rows += GROUPS[name]()
    print(f"\n{usable_cores()} cores, {platform.machine()}, Python {platform.python_version()}\n")
    print_table(("work", "measured", "baseline", "ratio", "at most", ""), map(_cells, rows))
    return int(any(row.ratio > row.at_most for row in rows))


def _cells(row: Row) -> list[str]:
    amounts = [f"{amount:.3g} {row.unit}" for amount in (row.measured, row.baseline)]
    return [
        row.work,
        *amounts,
        f"{row.ratio:.3g}",
        f"{row.at_most:.3g}",
        "MISSED" if row.ratio > row.at_most else "met",
    ]


raise SystemExit(main())
