"""`opmatrix probe`: run a loader in every scenario, and report its bugs."""

from __future__ import annotations

import argparse
import os
from dataclasses import fields, replace
from pathlib import Path

from opmatrix import __version__
from opmatrix.commands.options import seconds
from opmatrix.errors import UsageError
from opmatrix.matrix.probe import results
from opmatrix.matrix.probe.config import Config, Entry, Options, find_config
from opmatrix.matrix.probe.display import print_probed
from opmatrix.matrix.probe.plan import chosen_scenarios
from opmatrix.matrix.probe.runner import probe
from opmatrix.matrix.probe.target import DEFAULT_TIMEOUT, Target, is_file, locate
from opmatrix.report.model import Record, Result
from opmatrix.report.terminal import STYLES, console
from opmatrix.report.text import counted, plain


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "target", nargs="?", metavar="MODULE_OR_FILE[:CALLABLE]", help="default: the targets in pyproject.toml"
    )
    parser.add_argument("--operator", metavar="NAME", help="the operator to judge; default: those that it loads")
    for flag, metavar, purpose in (
        ("--cell", "C", "only this cell; `opmatrix cells` lists them"),
        ("--host", "H", "only this host"),
        ("--fault", "F", 'only this fault; "none" is the healthy cells'),
        ("--env", "NAME=VALUE", "set a variable for the target"),
        ("--stub", "MODULE", "stand in for an unrelated module and its submodules"),
        ("--skip-init", "PACKAGE", "keep a package's path without running its __init__"),
    ):
        parser.add_argument(flag, action="append", default=[], metavar=metavar, help=f"{purpose} (repeatable)")
    parser.add_argument(
        "--infer-stubs",
        action=argparse.BooleanOptionalAction,
        help="stand in for each missing module that would stop an import; default: in a folder",
    )
    parser.add_argument("--all", action="store_true", default=None, help="every fault in every cell on every host")
    parser.add_argument("--timeout", type=seconds, metavar="S", help=f"for each scenario; default {DEFAULT_TIMEOUT:g}")


def run(arguments: argparse.Namespace) -> Record:
    typed = {option.name: getattr(arguments, option.name) for option in fields(Options)}
    flags = Options(**{**typed, "env": dict(map(_variable, arguments.env))})
    config = find_config(Path.cwd())
    entries = _entries(arguments.target, config, flags)
    # Everything is checked before anything runs.
    plans = [(entry, _target(entry, entry.options.then(flags), config)) for entry in entries]
    narrowed = bool(flags.cell or flags.host or flags.fault or flags.operator)

    out, everything, findings, labels = console(), list[Result](), 0, list[str]()
    for entry, target in plans:
        options = entry.options.then(flags)
        scenarios = chosen_scenarios(options.cell, options.host, options.fault, bool(options.all))
        probed = probe(target, scenarios, entry.accept)
        labels.append(entry.spec)
        label = entry.spec if labels.count(entry.spec) == 1 else f"{entry.spec} #{labels.count(entry.spec)}"
        findings += print_probed(out, probed, label)
        everything += results.scenario_results(probed, label)
        # A narrowed run cannot tell whether an accepted finding is still there.
        for result in results.run_results(probed, label, [] if narrowed else entry.accept):
            out.print(plain(f"{result.summary} {result.detail}\n"), style=STYLES["failed"])
            everything.append(result)

    record = Record("probe", everything, {"opmatrix": __version__, "targets": labels})
    scenario_count = counted(sum("cell" in result.data for result in everything), "scenario")
    verdict = f"{'PASSED' if record.ok else 'FAILED'}: {counted(findings, 'finding')} in {scenario_count}, on fakes"
    out.print(verdict, style=STYLES["passed" if record.ok else "failed"])
    return record


def _entries(spec: str | None, config: Config, flags: Options) -> list[Entry]:
    if spec is None:
        if not config.entries:
            raise UsageError(
                "Nothing to probe. Name a target, as in `opmatrix probe myapp/moe.py:load_deep_ep`, "
                "or list targets under [tool.opmatrix] in pyproject.toml."
            )
        return [replace(entry, spec=_from_here(entry.spec, config.folder)) for entry in config.entries]
    wanted = locate(spec, Path.cwd(), config.folder)[:2]
    # A configured target keeps its options and accepted findings, however it is spelled.
    same = [entry for entry in config.entries if locate(entry.spec, config.folder, config.folder)[:2] == wanted]
    best = min(same, key=lambda entry: entry.options.env != flags.env, default=Entry(spec, config.options))
    return [Entry(spec, best.options, best.accept)]


def _from_here(spec: str, folder: Path) -> str:
    """A configured file, spelled so that a replay works in the current folder."""
    return os.path.relpath(folder / spec) if is_file(spec) else spec


def _target(entry: Entry, options: Options, config: Config) -> Target:
    module, attribute, search_path = locate(entry.spec, Path.cwd(), config.folder)
    return Target(
        entry.spec,
        module,
        attribute,
        search_path,
        options.operator,
        options.env,
        options.stub,
        options.skip_init,
        options.timeout or DEFAULT_TIMEOUT,
    )


def _variable(text: str) -> tuple[str, str]:
    name, equals, value = text.partition("=")
    if not (equals and name.strip()):
        raise UsageError(f"--env takes NAME=VALUE, such as FD_USE_PFCC_DEEP_EP=1, not {text!r}.")
    return name.strip(), value
