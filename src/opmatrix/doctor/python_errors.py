"""Failures among Python packages: what is missing, and what is the wrong version."""

from __future__ import annotations

import re

from opmatrix.doctor.attempts import unvendored
from opmatrix.doctor.evidence import Failure
from opmatrix.doctor.layout import bare_folders
from opmatrix.doctor.packages import active_pins, clashes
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
_LACKS_NAME = re.compile(r"cannot import name '\w+' from '([\w.]+)'|module '([\w.]+)' has no attribute")
_LACKS_MEMBER = re.compile(r"cannot import name '(\w+)' from '([\w.]+)'|module '([\w.]+)' has no attribute '(\w+)'")
_LACKS_PART = re.compile(r"cannot import name '(\w+)' from partially initialized module '([\w.]+)'")
_REFUSES_VERSION = re.compile(
    r"\b(?:requires?|needs?)\b[^\n]{0,60}?[<>=]=? ?\d+\.\d|[<>=]=\d[\d.,<>=]* is required|\bis too (?:old|new)\b"
    r"|please (?:up|down)grade|generated code is out of date",
    re.IGNORECASE,
)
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
    missing, roots = _missing_module(failure), situation.layout.roots
    if lacking := _LACKS_MEMBER.search(failure.root.message):
        missing = ".".join(filter(None, (lacking[2], lacking[1], lacking[3], lacking[4])))
    if renamed := _renamed_library(missing, situation):
        meaning = f"The code asks for {missing}, and the installed release has it as {renamed}."
        return Diagnosis("wrong-layout", meaning, f"Import {renamed}, or use opmatrix.load(), which serves both names.")
    asked = next((each.provider for each in RELEASES.values() if missing in (each.root, each.package)), None)
    if asked is None:
        return None
    if not roots:
        if asked == "new":
            return ops_not_installed(situation)
        step = f"{situation.install_operators()}, and load with opmatrix.load(), which serves both layouts."
        return Diagnosis("ops-not-installed", f"The code asks for {missing}, and neither API is installed.", step)
    step = 'Load with opmatrix.load("deep_ep") and the like, which serves both layouts'
    return Diagnosis(
        "wrong-layout",
        f"The code asks for {missing} (the {asked} API), and what is installed is the {situation.layout}.",
        f"{step}; or: {situation.install_operators()}" if asked == "new" else f"{step}.",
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
        return Diagnosis("dependency-too-old", meaning, situation.install("paddlepaddle-gpu>=3.3"))
    # paddle.compat answers None for a name that it lacks, so the error may be "'NoneType' object is not callable".
    if root.type in ("AttributeError", "TypeError") and _OLD_PROXY_CALL.search(call):
        meaning = "This Paddle has dropped paddle.compat.enable_torch_proxy, which older PaddleFleet calls."
        older = situation.install("paddlepaddle-gpu==3.3.*")
        return Diagnosis("dependency-too-new", meaning, f"Move to {NEWEST.distribution}, or: {older}")
    if _missing_module(failure) == "torch":
        return Diagnosis(
            "torch-proxy",
            f"torch is not installed, and Paddle's torch proxy ({failure.proxy}) did not serve this import.",
            "With Paddle, load through opmatrix.load(), or call paddle.enable_compat(scope={NAME}) first. "
            "Without it, install PyTorch.",
        )
    in_transformers = any("/transformers/" in frame for frame in root.frames)
    if in_transformers and failure.proxy != "off" and root.type in ("NameError", "AttributeError", "ValueError"):
        return Diagnosis(
            "torch-proxy",
            f"Paddle's torch proxy was {failure.proxy}, and transformers has probably taken it for PyTorch.",
            "Import transformers before PaddleFleet or anything else that turns the proxy on.",
        )
    return None


def missing_part(failure: Failure, situation: Situation, operator: str) -> Diagnosis | None:
    """A library misses a module of its own. For `from . import _C`, Python's message guesses at a circular import."""
    root = failure.root
    found = _LACKS_PART.search(root.message)
    module = f"{found[2]}.{found[1]}" if found else _missing_module(failure)
    library, _, part = unvendored(module).partition(".")
    if library in LIBRARIES and part and any(f"/{library}/" in frame for frame in root.frames[-1:]):
        return _incomplete(module)
    return None


def missing_dependency(failure: Failure, situation: Situation, operator: str) -> Diagnosis | None:
    module = _missing_module(failure)
    if not module or "." in module:
        return None
    name = _distribution(module)
    if module.endswith("_cpp") or name in situation.packages:
        return _incomplete(module)
    return Diagnosis("missing-dependency", f"The module {module} is not installed.", _how_to_get(module, situation))


def bare_folder(failure: Failure, situation: Situation, operator: str) -> Diagnosis | None:
    """An uninstall leaves a folder that still imports, so the error is about a part of the package."""
    module = _wanting_module(failure)
    top = module.partition(".")[0]
    if not top or _distribution(top) in situation.packages or not (folders := bare_folders(top)):
        return None
    meaning = f"The module {module} is not installed. All that imports as {top} is a folder without __init__.py"
    return Diagnosis("missing-dependency", f"{meaning}: {', '.join(folders)}", _how_to_get(module, situation))


def dependency_version(failure: Failure, situation: Situation, operator: str) -> Diagnosis | None:
    """A package that is there lacks a name or a submodule."""
    module = _wanting_module(failure)
    if not module:
        return None
    name = _distribution(module.partition(".")[0])
    meaning = f"{situation.packages.get(name, name)} lacks something that its caller expects"
    for clash in clashes(situation.packages):
        if clash.name == name and clash.solvable:
            return Diagnosis(clash.kind, f"{meaning}. {clash.summary}.", situation.install(clash.wanted))
    pins = [str(pin) for pin in active_pins(situation.packages).get(name, []) if pin.requirement.specifier]
    return Diagnosis(
        "dependency-version",
        f"{meaning}, so it is too old or too new.",
        f"Install the version of {name} that the caller below was released with"
        + (f": {'; '.join(pins)}." if pins else "."),
    )


def version_refused(failure: Failure, situation: Situation, operator: str) -> Diagnosis | None:
    """A package checks a version by itself, or passes an argument that this version does not take."""
    if _REFUSES_VERSION.search(failure.root.message):
        step = "Install a version that meets the demand quoted in the cause."
        return Diagnosis("dependency-version", "A package refuses the version of something that it needs.", step)
    if failure.root.type == "TypeError" and "unexpected keyword argument" in failure.root.message:
        return Diagnosis(
            "dependency-version",
            "A function lacks an argument that its caller passes, so its package is probably too old or too new.",
            "Install the version of that package that the caller below was released with.",
        )
    return None


def _incomplete(module: str) -> Diagnosis:
    meaning = f"The module {module} is missing from a package that is installed, or was built for another Python."
    return Diagnosis("incomplete-install", meaning, "Reinstall that package from its wheel.")


def _how_to_get(module: str, situation: Situation) -> str:
    top = module.partition(".")[0]
    name = _distribution(top)
    if top in LIBRARIES:
        return f"Use PaddleFleet's copy through opmatrix.load(). It comes with: {situation.install_operators()}"
    if pins := active_pins(situation.packages).get(name):
        return situation.install(f"{name}{pins[0].requirement.specifier}")
    if top in _DISTRIBUTIONS or top in (PACKAGE, "triton", "setuptools"):
        return situation.install(name)
    # A guessed name may belong to anyone.
    return f"Check the spelling, then install the package that provides {module}."


def _wanting_module(failure: Failure) -> str:
    """The module that lacks a name, or that is missing."""
    found = _LACKS_NAME.search(failure.root.message)
    return (found[1] or found[2]) if found else _missing_module(failure)


def _missing_module(failure: Failure) -> str:
    root = failure.root
    if root.type != "ModuleNotFoundError":
        return ""
    named = re.match(r"No module named '([\w.]+)'", root.message)
    return root.module or (named[1] if named else "")


def _distribution(module: str) -> str:
    return _DISTRIBUTIONS.get(module, module.lower().replace("_", "-"))
