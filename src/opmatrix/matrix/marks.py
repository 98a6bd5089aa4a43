"""Tell fakes from the real thing, and which provider a loaded operator came from."""

from __future__ import annotations

from pathlib import Path
from types import FunctionType, ModuleType
from typing import TYPE_CHECKING, Any

from opmatrix.loader.catalog import FLEET_ROOTS, LIBRARIES, OPERATORS, ROOT

if TYPE_CHECKING:
    from importlib.metadata import Distribution

MARK = "__opmatrix_fake__"
# Put into a fake module when its cell is left, with the name of that scenario.
LEFT_MARK = "__opmatrix_left__"
VERSION_MARK = "+opmatrix.fake"
_OF_A_STUB = "__may_guess__"
_FACADE = "flash_mask_facade"
# PaddleFleet's own layers call attention's two passes directly.
_ATTENTION_PASSES = ("_flash_attn_fwd", "_flash_attn_bwd")


def own_attributes(value: object) -> dict[str, Any]:
    """Not getattr or vars: gated and lazy modules raise or import on access, and mocks answer anything."""
    try:
        attributes: dict[str, Any] = object.__getattribute__(value, "__dict__")
    except AttributeError:
        return {}
    return attributes


def is_fake(value: object) -> bool:
    """Whether this is a fake module, or a function or class of one."""
    if not issubclass(type(value), (ModuleType, FunctionType, type)):
        return vars(type(value)).get(MARK) is True
    return own_attributes(value).get(MARK) is True or (
        type(value) is FunctionType and value.__globals__.get(MARK) is True
    )


def is_fake_distribution(distribution: Distribution) -> bool:
    return f"{VERSION_MARK}\n" in (distribution.read_text("METADATA") or "")


def identify(value: object) -> tuple[str, str] | None:
    """The operator and provider of a fake operator, or of one of its submodules, functions, classes or objects."""
    if type(value) is FunctionType and (builtin := vars(value).get("__opmatrix_builtin__")):
        return builtin, "paddle"
    namespace = _namespace(value)
    if namespace is None or namespace.get(MARK) is not True or _OF_A_STUB in namespace:
        return None
    name, file = str(namespace["__name__"]), Path(str(namespace["__file__"]))
    if name.endswith(f".{_FACADE}") and _has_function(value, namespace, "flashmask_attention"):
        return identify(namespace.get("_flashmask_attention"))
    for operator in OPERATORS.values():
        if f"{name}.".startswith(f"{operator.builtin}."):
            return operator.name, "paddle"
    # What lies in `_extensions.flashmask` is no copy of the library of that name.
    parts = name.partition("._extensions.")[0].split(".")
    for library in LIBRARIES.values():
        if {library.name, f"{library.name}_cpp"} & set(parts):
            operator = OPERATORS[str(library.operator)]
            # A package that imports does not show that its function does.
            if operator.function and not _has_function(value, namespace, operator.function):
                return None
            return operator.name, _provider(file, library.name)
    if issubclass(type(value), ModuleType) and "blocked_import_messages" in namespace:
        return next((ROOT, provider) for provider, roots in FLEET_ROOTS.items() if name in roots)
    return None


def provider_of(value: object) -> str | None:
    """Which provider a fake operator came from; None for anything else, None included."""
    found = identify(value)
    return found[1] if found else None


def left_cell(value: object) -> object:
    """The scenario that a fake came from, once that is over."""
    return (_namespace(value) or {}).get(LEFT_MARK)


def _namespace(value: object) -> dict[str, object] | None:
    if issubclass(type(value), ModuleType):
        return own_attributes(value)
    if type(value) is FunctionType:
        return value.__globals__
    # Through a method, since a vendored module is no longer in sys.modules under its class's __module__.
    members = vars(value if issubclass(type(value), type) else type(value)).values()
    return next((member.__globals__ for member in members if type(member) is FunctionType), None)


def _has_function(value: object, namespace: dict[str, object], function: str) -> bool:
    if issubclass(type(value), ModuleType):
        return function in namespace
    return any(namespace.get(name) is value for name in (function, *_ATTENTION_PASSES))


def _provider(file: Path, library: str) -> str:
    """Only the file tells: a vendored library keeps its top-level __name__."""
    parts = [Path(part).stem for part in file.parts]
    position = max(index for index, part in enumerate(parts) if part in (library, f"{library}_cpp"))
    parent = ".".join(file.parts[:position])
    providers = (name for name, roots in FLEET_ROOTS.items() if any(parent.endswith(f".{root}") for root in roots))
    return next(providers, "standalone")
