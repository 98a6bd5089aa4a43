"""Failures among Python packages: what is missing, and what is the wrong version."""

from __future__ import annotations

import contextlib
import re
from dataclasses import replace
from pathlib import Path

from packaging.requirements import InvalidRequirement

from opmatrix.doctor.attempts import unvendored
from opmatrix.doctor.evidence import Failure
from opmatrix.doctor.layout import bare_folders
from opmatrix.doctor.packages import active_pins, clashes, with_requirements
from opmatrix.doctor.situation import Diagnosis, Situation
from opmatrix.loader.catalog import LIBRARIES, NEWEST, OPERATORS, PACKAGE, RELEASES

# Where the name to import is not the name to install.
_DISTRIBUTIONS = {
    "cutlass": "nvidia-cutlass-dsl",
    "tvm_ffi": "apache-tvm-ffi",
    "cuda": "cuda-python",
    "google": "protobuf",
    "PIL": "pillow",
    "pkg_resources": "setuptools",
    "flashinfer": "flashinfer-python",
    "paddle": "paddlepaddle-gpu",
}
_LACKS_MEMBER = re.compile(r"cannot import name '(\w+)' from '([\w.]+)'|module '([\w.]+)' has no attribute '(\w+)'")
_LACKS_PART = re.compile(r"cannot import name '(\w+)' from partially initialized module '([\w.]+)'")
_REFUSES_VERSION = re.compile(
    r"\b(?:requires?|needs?)\b[^\n]{0,60}?[<>=]=? ?\d+\.\d|[<>=]=\d[\d.,<>=]* is required|\bis too (?:old|new)\b"
    r"|please (?:up|down)grade|generated code is out of date",
    re.IGNORECASE,
)
_DEMAND = re.compile(r"([A-Za-z][\w.-]*)(?: version)? ?((?:,? ?(?:[<>]=?|[=!~]=) ?\d+(?:\.\w+)*)+)")
_OLD_PROXY_CALL = re.compile(r"(?:enable|disable)_torch_proxy")
_NEW_PROXY_CALL = re.compile(r"(?:enable|disable)_compat|unexpected keyword argument 'scope'")


def bad_setting(failure: Failure, situation: Situation, operator: str) -> Diagnosis | None:
    if failure.root.type != "UsageError":
        return None
    return Diagnosis("bad-setting", "An OPMATRIX_ variable holds a wrong value.", "Correct it, or unset it.")


def ops_not_installed(situation: Situation) -> Diagnosis:
    return Diagnosis(
        "ops-not-installed",
        f"The operators are a separate wheel, {NEWEST.distribution}, which installing {PACKAGE} does not bring.",
        situation.install_operators(),
    )


def wrong_layout(failure: Failure, situation: Situation, operator: str) -> Diagnosis | None:
    missing, roots = _missing_member(failure) or missing_module(failure), situation.layout.roots
    if renamed := _renamed_library(missing, situation):
        meaning = f"The code asks for {missing}, and the installed release has it as {renamed}."
        return Diagnosis(
            "wrong-layout", meaning, f"Import {renamed}, or use opmatrix.load(), which works with both names."
        )
    asked = next((each.provider for each in RELEASES.values() if missing in (each.root, each.package)), None)
    if asked is None:
        return None
    if not roots:
        if asked == "new":
            return ops_not_installed(situation)
        step = f"{situation.install_operators()}, and load with opmatrix.load(), which works with both layouts."
        return Diagnosis("ops-not-installed", f"The code asks for {missing}, and neither API is installed.", step)
    step = 'Load with opmatrix.load("deep_ep") and the like, which works with both layouts'
    return Diagnosis(
        "wrong-layout",
        f"The code asks for {missing} (the {asked} API), and what is installed is the {situation.layout}.",
        f"{step}; or: {situation.install_operators()}" if asked == "new" and asked not in roots else f"{step}.",
    )


def _renamed_library(missing: str, situation: Situation) -> str | None:
    root, _, name = missing.rpartition(".")
    api = next((api for api, installed in situation.layout.roots.items() if installed == root), None)
    if api is None or name not in LIBRARIES:
        return None
    others = OPERATORS[str(LIBRARIES[name].operator)].libraries.keys() - {name}
    return next((f"{root}.{other}" for other in situation.layout.vendored[api] if other in others), None)


def torch_proxy(failure: Failure, situation: Situation, operator: str) -> Diagnosis | None:
    root = failure.root
    call = " ".join([root.message, *root.frames[-1:]])
    if root.type in ("AttributeError", "TypeError") and _NEW_PROXY_CALL.search(call):
        meaning = "This Paddle has no paddle.enable_compat with a scope, which came in 3.3."
        return situation.needs("paddlepaddle-gpu>=3.3", "dependency-too-old", meaning)
    # paddle.compat answers None for a name that it lacks, so the error may be "'NoneType' object is not callable".
    if root.type in ("AttributeError", "TypeError") and _OLD_PROXY_CALL.search(call):
        meaning = "This Paddle has removed paddle.compat.enable_torch_proxy, which older PaddleFleet calls."
        older = situation.needs("paddlepaddle-gpu==3.3.*", "dependency-too-new", meaning)
        if older.unsure or NEWEST.distribution in situation.packages:
            return older
        return replace(older, next_step=f"Move to {NEWEST.distribution}, or: {older.next_step}")
    if missing_module(failure) == "torch":
        return Diagnosis(
            "torch-proxy",
            f"torch is not installed, and Paddle's torch proxy ({failure.proxy}) did not apply to this import.",
            "With Paddle, load through opmatrix.load(), or call paddle.enable_compat(scope={NAME}) first. "
            "Without it, install PyTorch.",
        )
    in_transformers = any("/transformers/" in frame for frame in root.frames)
    if in_transformers and failure.proxy != "off" and root.type in ("NameError", "AttributeError", "ValueError"):
        return Diagnosis(
            "torch-proxy",
            f"Paddle's torch proxy was {failure.proxy}, and transformers has probably mistaken it for PyTorch.",
            "Import transformers before PaddleFleet or anything else that turns the proxy on.",
        )
    return None


def missing_part(failure: Failure, situation: Situation, operator: str) -> Diagnosis | None:
    """A library misses a module of its own. For `from . import _C`, Python's message guesses at a circular import."""
    root = failure.root
    module = _missing_part(failure) or missing_module(failure)
    library, _, part = unvendored(module).partition(".")
    if library in LIBRARIES and part and any(f"/{library}/" in frame for frame in root.frames[-1:]):
        return _incomplete(module, situation)
    return None


def missing_dependency(failure: Failure, situation: Situation, operator: str) -> Diagnosis | None:
    module = missing_module(failure)
    if not module or "." in module:
        return None
    name = distribution_of(module)
    if module.endswith("_cpp") or name in situation.packages:
        return _incomplete(module, situation)
    return Diagnosis("missing-dependency", f"The module {module} is not installed.", _how_to_get(module, situation))


def bare_folder(failure: Failure, situation: Situation, operator: str) -> Diagnosis | None:
    """An uninstall leaves a folder that still imports, so the error is about a part of the package."""
    module = _wanting_module(failure)
    top = module.partition(".")[0]
    if not top or distribution_of(top) in situation.packages or not (folders := bare_folders(top)):
        return None
    meaning = f"The module {module} is not installed. All that imports as {top} is a folder without __init__.py"
    return Diagnosis("missing-dependency", f"{meaning}: {', '.join(folders)}", _how_to_get(module, situation))


def dependency_version(failure: Failure, situation: Situation, operator: str) -> Diagnosis | None:
    """A package that is there lacks a name or a submodule."""
    module = _wanting_module(failure)
    if not module:
        return None
    name = distribution_of(module)
    meaning = f"{situation.packages.get(name, name)} lacks something that its caller expects"
    clash = next((clash for clash in clashes(situation.packages) if clash.name == name), None)
    if clash and clash.solvable:
        return Diagnosis(clash.kind, f"{meaning}. {clash.summary}.", situation.install(clash.wanted))
    if clash:
        step = f"Give the packages that pin {name} separate environments, or choose releases whose pins overlap."
        return Diagnosis("dependency-version", f"{meaning}, and {clash.summary}.", step)
    return Diagnosis(
        "dependency-version",
        f"{meaning}. It breaks no pin, so the doctor does not know whether it is too old, too new or damaged.",
        f"Find out which version of {name} the caller below was written for.",
        unsure=True,
    )


def version_refused(failure: Failure, situation: Situation, operator: str) -> Diagnosis | None:
    """A package checks a version by itself, or passes an argument that this version does not take."""
    if _REFUSES_VERSION.search(failure.root.message):
        meaning = "A package refuses the version of something that it needs."
        with contextlib.suppress(InvalidRequirement):
            demands = _DEMAND.findall(re.split(r"\b(?:but|found|got)\b", failure.root.message)[0])
            each = [
                situation.needs(distribution_of(name) + pin, "dependency-version", meaning) for name, pin in demands
            ]
            if each and all(diagnosis.unsure for diagnosis in each):
                return each[0]
        return Diagnosis("dependency-version", meaning, "Install a version that meets the requirement in the cause.")
    if failure.root.type == "TypeError" and "unexpected keyword argument" in failure.root.message:
        return Diagnosis(
            "dependency-version",
            "A function lacks an argument that its caller passes, so its package is probably too old or too new.",
            "Install the version of that package that the caller below was released with.",
            unsure=True,
        )
    return None


def _incomplete(module: str, situation: Situation) -> Diagnosis:
    package = situation.packages.get(distribution_of(module.removesuffix("_cpp")))
    for name in with_requirements([package.name] if package else [], situation.packages):
        entries, ending = situation.files.entries[name], f"/{module}/__init__.py"
        held = next((each for each in entries if each.name.endswith(ending) and Path(each.path).exists()), None)
        if held and any(each.name.endswith(".pth") for each in entries):
            meaning = f"{held.package} holds {module}, but its .pth file did not put that on sys.path."
            step = f"Python skips .pth files on PYTHONPATH. Add {held.path.removesuffix(ending)} to PYTHONPATH."
            return Diagnosis("incomplete-install", meaning, step, unsure=True)
    meaning = f"The module {module} is missing from {package or 'its package'}, or was built for another Python."
    step = situation.reinstall(package) if package else "Reinstall the package in the frames below from its wheel."
    return Diagnosis("incomplete-install", meaning, step, unsure=True)


def _how_to_get(module: str, situation: Situation) -> str:
    top = module.partition(".")[0]
    name = distribution_of(top)
    if top in LIBRARIES:
        step = "Use PaddleFleet's copy through opmatrix.load()."
        if situation.layout.holders(*OPERATORS[str(LIBRARIES[top].operator)].libraries):
            return step
        return f"{step} It comes with: {situation.install_operators()}"
    if pins := active_pins(situation.packages).get(name):
        return situation.install(f"{name}{pins[0].requirement.specifier}")
    if top in _DISTRIBUTIONS or top in (PACKAGE, "triton", "setuptools"):
        return situation.install(name)
    # A guessed name may belong to anyone.
    return f"Check the spelling, then install the package that provides {module}."


def wanted_modules(failure: Failure) -> list[str]:
    """The module that is missing, or one that lacks a name and the submodule that this name may be."""
    return list(filter(None, [_wanting_module(failure), _missing_member(failure), _missing_part(failure)]))


def _missing_part(failure: Failure) -> str:
    found = _LACKS_PART.search(failure.root.message)
    return f"{found[2]}.{found[1]}" if found else ""


def _missing_member(failure: Failure) -> str:
    found = _LACKS_MEMBER.search(failure.root.message)
    return ".".join(filter(None, (found[2], found[1], found[3], found[4]))) if found else ""


def _wanting_module(failure: Failure) -> str:
    """The module that lacks a name, or that is missing."""
    return _missing_member(failure).rpartition(".")[0] or missing_module(failure)


def missing_module(failure: Failure) -> str:
    root = failure.root
    if root.type != "ModuleNotFoundError":
        return ""
    named = re.match(r"No module named '([\w.]+)'", root.message)
    return root.module or (named[1] if named else "")


def distribution_of(module: str) -> str:
    top = module.partition(".")[0]
    return _DISTRIBUTIONS.get(top, top.lower().replace("_", "-"))
