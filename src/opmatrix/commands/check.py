"""Check that the kernels compute the right numbers."""

from __future__ import annotations

import argparse
import math
from dataclasses import replace

from opmatrix.checks.display import Progress, print_summary
from opmatrix.checks.driver import Driver, Plan
from opmatrix.checks.suites import BESIDE_THE_OPERATORS, SUITES, select, suite_for
from opmatrix.checks.target import DEFAULT_TIMEOUTS, Settings, Target
from opmatrix.commands.options import count, saving, seconds
from opmatrix.errors import UsageError, choose
from opmatrix.loader.catalog import PROVIDERS, RELEASES
from opmatrix.matrix.cells import DEFAULT_HOST, HOSTS
from opmatrix.report import terminal
from opmatrix.report.model import Record

_WIDEST_NAME = 64


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("operators", nargs="*", metavar="OPERATOR", help=f"{', '.join(SUITES)} (default: all)")

    what = parser.add_argument_group("what to check")
    source = what.add_mutually_exclusive_group()
    source.add_argument(
        "--backend", choices=["real", "fake"], help="the installed kernels (default), or opmatrix's fakes on the CPU"
    )
    source.add_argument("--impl", metavar="MODULE[:ATTR]", help="your own implementation; MODULE may be a .py file")
    what.add_argument("--provider", help=f"{', '.join(PROVIDERS)} (default: the one that opmatrix.load picks)")
    what.add_argument("--host", help=f"the host that fakes simulate: {', '.join(HOSTS)} (default: {DEFAULT_HOST})")
    what.add_argument("--release", help=f"the release that fakes follow: {', '.join(RELEASES)} (default: new)")
    what.add_argument("--device", choices=["gpu", "cpu"], help="where --impl gets its tensors (default: gpu)")
    what.add_argument(
        "--framework", choices=["paddle", "torch"], default="paddle", help="whose tensors --impl gets (default: paddle)"
    )

    how = parser.add_argument_group("which checks")
    how.add_argument(
        "--profile", choices=["quick", "full"], default="quick", help="full adds production shapes (default: quick)"
    )
    how.add_argument(
        "--case", action="append", default=[], metavar="ID", help="only this check, group or glob; may be repeated"
    )
    how.add_argument("--seed", type=count, default=0, metavar="N", help="the seed for all data and cases (default: 0)")
    how.add_argument(
        "--require", action="append", default=[], metavar="OPERATOR", help="fail if none of its checks can run"
    )
    how.add_argument("--strict", action="store_true", help="fail on a known upstream defect too")
    how.add_argument("--benchmark", action="store_true", help="time each kernel's call too, for `opmatrix compare`")
    # Before --benchmark, --release and --strict, these were short for --backend, --require and --seed.
    source.add_argument("--b", dest="backend", choices=["real", "fake"], help=argparse.SUPPRESS)
    how.add_argument("--r", "--re", dest="require", action="append", help=argparse.SUPPRESS)
    how.add_argument("--s", dest="seed", type=count, default=argparse.SUPPRESS, help=argparse.SUPPRESS)
    defaults = ", ".join(f"{limit:g} for {profile}" for profile, limit in DEFAULT_TIMEOUTS.items())
    purpose = f"deadline for each operator (default: none, but each case has {defaults})"
    how.add_argument("--timeout", type=seconds, metavar="S", help=purpose)
    how.add_argument("--list", action="store_true", help="print the selected checks and run none")


def run(arguments: argparse.Namespace) -> Record:
    target = _target(arguments)
    required = [choose("operator", name, SUITES) for name in arguments.require]
    known = {**SUITES, **(BESIDE_THE_OPERATORS if target.impl else {})}
    named = [choose("operator", name, known) for name in arguments.operators]
    suites = {operator: suite_for(operator) for operator in ([*named, *required] if named else SUITES)}
    chosen = select(list(suites.values()), arguments.profile, arguments.case, on_gpus=not target.on_cpu)
    names = [f"{operator}/{check.id}" for operator, checks in chosen.items() for check in checks]
    if arguments.list:
        print("\n".join(names))
        raise SystemExit(0)
    if target.impl and len(chosen) > 1:
        raise UsageError(
            f"--impl replaces one operator. Name it, as in: opmatrix check {next(iter(chosen))} --impl ..."
        )
    for operator in chosen:
        if target.framework not in suites[operator].frameworks:
            raise UsageError(f"The checks of {operator} do not run on {target.framework}. Leave --framework out.")

    timeout = arguments.timeout or DEFAULT_TIMEOUTS[arguments.profile]
    settings = Settings.under_deadline(arguments.profile, arguments.seed, timeout, arguments.strict)
    settings = replace(settings, benchmark=arguments.benchmark)
    checks = {replace(target, operator=operator): own for operator, own in chosen.items()}
    plan, out = Plan("check", checks, settings, required, timeout, arguments.timeout or math.inf), terminal.console()
    progress = Progress(out, min(_WIDEST_NAME, max(map(len, names))))
    with saving(arguments) as save, progress, Driver(plan) as driver:
        record = driver.run_all(progress, save)
    print_summary(out, record)
    return record


def _target(arguments: argparse.Namespace) -> Target:
    """What all operators share. An option that would be ignored is refused."""
    impl = None if arguments.impl is None else arguments.impl.strip()
    fake = arguments.backend == "fake"
    if impl == "":
        raise UsageError("--impl is empty. Give MODULE[:ATTR] or FILE.py[:ATTR].")
    if impl and arguments.provider:
        raise UsageError("--provider picks among installed packages, and --impl replaces them. Give one of the two.")
    if arguments.host and not fake:
        raise UsageError("--host names the machine that fakes simulate. Add --backend fake, or leave --host out.")
    if arguments.framework != "paddle" and not impl:
        raise UsageError(
            "--framework torch needs --impl. For upstream DeepGEMM that is: deep_gemm --impl deep_gemm. "
            "`opmatrix calibrate` runs PyTorch's own kernels."
        )
    if arguments.device == "gpu" and fake:
        raise UsageError("Fakes run on the CPU. Leave --device out; --host picks the GPU that they simulate.")
    if arguments.device == "cpu" and not (fake or impl):
        raise UsageError("Real kernels need a GPU. On a CPU, check your own with --impl, or try --backend fake.")
    provider = None if arguments.provider is None else choose("provider", arguments.provider, PROVIDERS)
    release = None if arguments.release is None else RELEASES[choose("release", arguments.release, RELEASES)]
    if release and not fake:
        raise UsageError("--release names what fakes follow. Add --backend fake, or leave --release out.")
    if release and provider not in (None, release.provider):
        raise UsageError(f"The release {release.name} is provider {release.provider}. Leave --provider out.")
    return Target(
        operator="",
        backend="impl" if impl else "fake" if fake else "real",
        provider=release.provider if release else provider,
        release=release.name if release else None,
        impl=impl,
        device=arguments.device or "gpu",
        framework=arguments.framework,
        host=choose("host", arguments.host or DEFAULT_HOST, HOSTS),
    )
