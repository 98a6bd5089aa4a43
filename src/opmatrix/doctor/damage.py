"""Whether a failure comes from a missing or overwritten file, of the package that failed or of one that it requires."""

from __future__ import annotations

import re
from collections.abc import Iterable
from dataclasses import replace
from pathlib import Path

from opmatrix.doctor.evidence import Failure
from opmatrix.doctor.files import Damage, Entry
from opmatrix.doctor.native_errors import library_not_found
from opmatrix.doctor.packages import OURS, with_requirements
from opmatrix.doctor.python_errors import distribution_of, missing_module, wanted_modules
from opmatrix.doctor.situation import Diagnosis, Situation
from opmatrix.text import counted

# Images are often stripped of tests and documents, and many distributions ship a top-level folder of them.
_CODE = re.compile(r"(?!(?:.*/)?(?:tests?|docs?|examples?)/).*\.(?:py|pth|so(?:\.\d+)*)")
_SHOWN = 5


class _Clues:
    """The files that a failure points at."""

    def __init__(self, failure: Failure) -> None:
        self.trace = failure.trace
        self.missing = missing_module(failure)
        self.modules = wanted_modules(failure)
        self._words = "\n".join([failure.root.message, *failure.root.frames[-1:]])
        files = [
            re.escape(module.replace(".", "/")) + r"(?:/__init__)?(?:\.[\w-]+)?\.(?:py|so)" for module in self.modules
        ]
        self._module = re.compile(f"/(?:{'|'.join(files)})$") if files else None
        self._library = re.compile(f"/{library}$") if (library := library_not_found(failure)) else None

    def name(self, entry: Entry) -> bool:
        if entry.path in self._words or (self._library and self._library.search(entry.path)):
            return True
        found = self._module and self._module.search(entry.path)
        if not found:
            return False
        # A .pth file may put a deeper folder on sys.path, and ours put their packages there. But torch/cuda is no cuda.
        above = entry.path[: found.start()]
        is_top = found[0] == f"/{entry.name}"
        return is_top or entry.package.name in OURS or not Path(above, "__init__.py").exists()


def with_damage(diagnosis: Diagnosis, failure: Failure, situation: Situation, failed: Iterable[str] = ()) -> Diagnosis:
    """Damage is blamed only where the failure points at it. `failed` are the distributions known to have failed."""
    clues, files = _Clues(failure), situation.files
    owners = {entry.package.name for entry in files if entry.path in clues.trace or clues.name(entry)}
    suspects = {*failed, *owners, *map(distribution_of, clues.modules)}
    # An editable install lists none of its files.
    suspects |= {name for name in situation.packages if f"/{name.replace('-', '_')}/" in clues.trace}
    checked = with_requirements(suspects - {"opmatrix"}, situation.packages)
    found = [damage for name in checked for damage in files.damage(name, clues.name)]
    named = [each for each in found if clues.name(each.entry) or _hides_module(each, clues.missing, situation)]
    # People patch files on purpose, and some wheels are meant to overwrite others: neither outweighs a known cause.
    open_question = diagnosis.unsure or clues.modules
    cause = next((each for each in named if each.state == "missing" or (each.by and open_question)), None)
    leads = named or [each for each in found if _CODE.fullmatch(each.entry.name)]
    if cause:
        kind = "overwritten-file" if cause.by else "incomplete-install"
        effect = f" So {clues.missing} is not on sys.path." if cause.entry.name.endswith(".pth") else ""
        diagnosis = Diagnosis(kind, f"The file {cause}.{effect}", _repair(cause, situation))
    elif leads and diagnosis.unsure:
        meaning = f"{diagnosis.meaning} The file {leads[0]}, which may or may not be the cause."
        step = f"{_repair(leads[0], situation)}, and if it still fails: {diagnosis.next_step}"
        diagnosis = replace(diagnosis, meaning=meaning, next_step=step)
    rest = [each for each in (*named, *(each for each in found if each not in named)) if each is not cause]
    remarks = _listing(rest, cut_short=files.cut_short)
    return replace(diagnosis, remarks=remarks)


def _hides_module(damage: Damage, module: str, situation: Situation) -> bool:
    """A .pth file of the distribution that holds the missing module."""
    if not module or not damage.entry.name.endswith(".pth"):
        return False
    top, owner = module.partition(".")[0], damage.entry.package.name
    holds_it = any(
        f"/{top}/" in each.name or each.name.endswith(f"/{top}.py") for each in situation.files.entries[owner]
    )
    return holds_it or owner == distribution_of(top)


def _repair(damage: Damage, situation: Situation) -> str:
    step = situation.reinstall(damage.entry.package)
    if damage.by is None:
        return step
    return f"Both ship that file, and the last one installed wins. Uninstall {damage.by.name} if you can, then: {step}"


def _listing(found: list[Damage], *, cut_short: bool) -> str:
    lines = [f"  {damage}" for damage in found[:_SHOWN]]
    if found[_SHOWN:]:
        lines.append(f"  and {counted(len(found) - _SHOWN, 'more file')}")
    if lines:
        lines.insert(0, "These files also differ from their RECORD:")
    return "\n".join([*lines, *["The time for checking files ran out, so damage may have been missed."] * cut_short])
