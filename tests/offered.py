"""What the importable opmatrix offers, as JSON values. It uses no private name, so it describes any release.

To pin a release, run this in its checkout: python tests/offered.py > tests/unit/release/VERSION/offered.json
"""

import argparse
import contextlib
import importlib
import inspect
import io
import json
import re
import subprocess
import sys
from pathlib import Path
from types import SimpleNamespace
from unittest import mock

import opmatrix
import opmatrix.nox
from opmatrix.cli import COMMANDS, main

PACKAGE = Path(opmatrix.__file__).parent
# The modules that the manual names, and those that hold what their functions take and give.
DOCUMENTED = """
    nox testing loader matrix.cells report.files report.model report.terminal
    checks.bridge checks.compare checks.model checks.ranks checks.session checks.subject checks.target checks.trial
    checks.attention.flex checks.gemm.scaled_mm reference.attention reference.expert_parallel
    reference.expert_parallel_bounds reference.gemm reference.masks reference.quantise
"""


def modules():
    paths = (path.relative_to(PACKAGE.parent).with_suffix("") for path in PACKAGE.rglob("*.py"))
    return sorted(".".join(path.parts).removesuffix(".__init__") for path in paths if path.name != "__main__")


def imported(name):
    """The adapters import PyTorch, which these tests lack. They get a mock, and are forgotten again."""
    package, _, last = name.rpartition(".")
    if last not in ("flex", "scaled_mm", "cublas"):
        return importlib.import_module(name)
    with (
        mock.patch.dict(vars(importlib.import_module(package))),
        mock.patch.dict(sys.modules, dict.fromkeys(["torch", "torch.nn.attention"], mock.Mock())),
    ):
        return importlib.import_module(name)


def parameters(value):
    """As they are written, without annotations. None for what is no function or class of ours."""
    if not (callable(value) and str(getattr(value, "__module__", "")).startswith("opmatrix")):
        return None
    try:
        signature = inspect.signature(value)
    except ValueError:
        return None
    written = []
    for each in signature.parameters.values():
        default = "" if each.default is each.empty else "=" + re.sub(r" at 0x\w+", "", repr(each.default))
        prefix = {each.KEYWORD_ONLY: "*, ", each.VAR_POSITIONAL: "*", each.VAR_KEYWORD: "**"}.get(each.kind, "")
        written.append(prefix + each.name + default)
    return written


def names():
    """From MODULE:NAME to its parameters."""
    found = {}
    for module in map(imported, ["opmatrix", *(f"opmatrix.{name}" for name in DOCUMENTED.split())]):
        defined = re.findall(r"^(?:def |class )?([A-Za-z]\w*)(?:\(|:| =)", inspect.getsource(module), re.MULTILINE)
        for name in getattr(module, "__all__", [name for name in defined if name in vars(module)]):
            value = getattr(module, name)
            found[f"{module.__name__}:{name}"] = parameters(value)
            is_our_class = inspect.isclass(value) and value.__module__.startswith("opmatrix")
            for member in vars(value) if is_our_class else ():
                if not member.startswith("_"):
                    found[f"{module.__name__}:{name}.{member}"] = parameters(getattr(value, member))
    return found


class _Built(BaseException):
    pass


def parser_of(program):
    def stop(parser, *arguments):
        raise _Built(parser)

    try:
        with mock.patch.object(argparse.ArgumentParser, "parse_args", stop):
            program()
    except _Built as built:
        return built.args[0]


def flags():
    """For each program, from each option to how many values it takes, its choices and its default."""
    session = SimpleNamespace(name="matrix", posargs=[])
    parsers = {name: parser_of(lambda name=name: main([name]))._actions[-1].choices[name] for name in COMMANDS}
    parsers["nox -s gpu"] = parser_of(lambda: imported("opmatrix.qualify.__main__").main([]))
    parsers["nox -s matrix"] = parser_of(lambda: opmatrix.nox.matrix(session))
    return {
        f"{program}: {option}": [action.nargs, list(action.choices or []), action.default]
        for program, parser in parsers.items()
        for action in parser._actions
        for option in action.option_strings or [action.dest]
    }


def _printed(*words):
    return subprocess.check_output([sys.executable, "-m", *words], cwd=PACKAGE.parents[1], text=True)


def pytest_options():
    groups = re.findall(r"^(?:opmatrix|the checks in).*:\n(?:  .*\n)+", _printed("pytest", "--help"), re.MULTILINE)
    return re.findall(r"^  (--[\w-]+)", "".join(groups), re.MULTILINE)


def sessions():
    return re.findall(r"^[*-] (\S+).* ->", _printed("nox", "--script-mode", "none", "--list"), re.MULTILINE)


def checks(profile):
    with contextlib.redirect_stdout(io.StringIO()) as listing, contextlib.suppress(SystemExit):
        main(["check", "--list", "--profile", profile])
    return listing.getvalue().split()


if __name__ == "__main__":
    quick = checks("quick")
    sections = {
        "modules": modules(),
        "names": names(),
        "flags": flags(),
        "pytest options": pytest_options(),
        "sessions": sessions(),
        "quick checks": quick,
        "full checks": [name for name in checks("full") if name not in quick],
    }
    lines = (f"{json.dumps(title)}: {json.dumps(entries)}" for title, entries in sections.items())
    print("{\n" + ",\n".join(re.sub(r'(\]|null), "(?=[^"]+": )', '\\1,\n  "', line) for line in lines) + "\n}")
