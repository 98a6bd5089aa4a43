"""`opmatrix probe`: run a loader in every scenario, and report its bugs."""

from __future__ import annotations

import argparse
from dataclasses import fields
from pathlib import Path

from opmatrix import __version__
from opmatrix.commands.options import add_project_options, baseline_path, seconds
from opmatrix.errors import UsageError
from opmatrix.probe import project
from opmatrix.probe.config import Acceptance, Options, config_for
from opmatrix.probe.display import Report
from opmatrix.probe.review import Baseline, Review
from opmatrix.probe.target import DEFAULT_TIMEOUT, is_folder
from opmatrix.report.model import Record, Result
from opmatrix.report.terminal import console, print_verdict
from opmatrix.text import plain


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "target",
        nargs="?",
        metavar="TARGET",
        help="a FOLDER (. or with a slash), or MODULE_OR_FILE[:CALLABLE]; default: those in pyproject.toml",
    )
    parser.add_argument("--operator", metavar="NAME", help="the operator to test; default: those that the target loads")
    for flag, metavar, purpose in (
        ("--cell", "C", "only this cell; `opmatrix cells` lists them"),
        ("--host", "H", "only this host"),
        ("--fault", "F", 'only this fault; "none" means no fault'),
        ("--env", "NAME=VALUE", "set an environment variable for the target"),
        ("--stub", "MODULE", "replace an unrelated module and its submodules with a stub"),
        ("--skip-init", "PACKAGE", "import from this package without running its __init__"),
    ):
        parser.add_argument(flag, action="append", default=[], metavar=metavar, help=f"{purpose} (repeatable)")
    parser.add_argument(
        "--infer-stubs",
        action=argparse.BooleanOptionalAction,
        help="stub each missing module that would stop an import; default: only for a folder",
    )
    add_project_options(parser)
    parser.add_argument("--strict", action="store_true", default=None, help="fail on warnings too")
    # Before --strict, this was short for --stub.
    parser.add_argument("--st", dest="stub", action="append", help=argparse.SUPPRESS)
    parser.add_argument("--all", action="store_true", default=None, help="run every fault in every cell on every host")
    parser.add_argument(
        "--timeout",
        type=seconds,
        metavar="S",
        help=f"the deadline for each scenario, in seconds; default {DEFAULT_TIMEOUT:g}",
    )


def run(arguments: argparse.Namespace) -> Record:
    typed = {option.name: getattr(arguments, option.name) for option in fields(Options)}
    flags = Options(**{**typed, "env": dict(map(_variable, arguments.env))})
    spec = arguments.target
    config = config_for(Path(spec.strip()) if spec and is_folder(spec) else None)
    baseline = Baseline(path) if (path := baseline_path(arguments)) else None
    try:
        plans = project.plans(spec, config, flags)
    except project.NothingFound as nothing:
        record = Record("probe", [Result("targets", "not run", "fake", str(nothing))], {"opmatrix": __version__})
        print_verdict(console(), record, plain(nothing))
        return record

    done = list(project.with_unreached_imports(list(zip(plans, project.run(plans), strict=True))))
    # A narrowed run cannot tell whether an accepted finding is still there, nor can a target that did not run.
    must_match: list[Acceptance] = []
    if not (flags.cell or flags.host or flags.fault or flags.operator or flags.supports):
        must_match += [entry for plan, probed in done if probed.rows for entry in plan.accept]
        is_whole = spec is None or (is_folder(spec) and config.folder.resolve().is_relative_to(Path(spec).resolve()))
        must_match += config.accept if is_whole else []
    review = Review(done, config, must_match, baseline)
    report = Report(review)
    report.print(console())
    if arguments.markdown:
        arguments.markdown_page = report.markdown()
    return review.record


def _variable(text: str) -> tuple[str, str]:
    name, equals, value = text.partition("=")
    if not (equals and name.strip()):
        raise UsageError(f"--env takes NAME=VALUE, such as FD_USE_PFCC_DEEP_EP=1, not {text!r}.")
    return name.strip(), value
