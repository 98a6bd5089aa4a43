"""Who should have defined a symbol. Its own namespace tells, and the types of its arguments do not."""

from __future__ import annotations

import re
from typing import Literal

Origin = Literal["C++ runtime", "Paddle", "PyTorch or Paddle"]

_NAMESPACES: dict[Origin, str] = {
    "C++ runtime": r"std|__gnu_\w+|__cxxabiv1",
    "Paddle": r"paddle(?:_\w+)?|phi|pir|egr|cinn|common",
    # Paddle's compatibility layer defines these too.
    "PyTorch or Paddle": r"c10d?|at|torch|caffe2",
}
_WITHOUT_NAMESPACE: dict[Origin, str] = {
    # Last come new, delete and the type information of built-in types.
    "C++ runtime": r"__cxa_|__gxx_|_Unwind_|__dynamic_cast|__once_(?:proxy|call)"
    r"|_Z(?:GTt)?(?:n[wa]|d[la])|operator (?:new|delete)|_ZT[IS][PK]*(?:[a-z]|D\w+)$|typeinfo (?:name )?for "
    r"(?:unsigned|signed|bool|\w?char\w*|short|int|long|float|double|void|_Float\w+|__int128)\b",
    "Paddle": r"PD_",
    "PyTorch or Paddle": r"aoti_torch_|THP[A-Z]",
}
# The Itanium ABI puts these before a name: tables, type information, thunks, guards, local scope, qualifiers.
_MANGLED = re.compile(r"_Z(?:T[VTCHW]|T[IS][PK]*|T[hv][n\d_]+|G[VR]|GT[tn]|Z)*(?:N[rVK]*[RO]?)?(?:S[tabsiod]|(\d+))")
_TEMPLATE_ARGUMENTS = re.compile(r"<[^<>]*>")
_OUTERMOST = re.compile(r"(?<![\w:])(\w+)::")


def origin(symbol: str) -> Origin | None:
    """`symbol` is mangled or demangled, and may be followed by other text."""
    if symbol.startswith("_Z"):
        symbol = re.split(r"\W", symbol)[0]
    own, others = _mangled(symbol) if symbol.startswith("_Z") else _demangled(symbol)
    if not own:
        return next((name for name, pattern in _WITHOUT_NAMESPACE.items() if re.match(pattern, symbol)), None)
    # The runtime cannot hold std::vector<phi::Place>: a template over a library's type is that library's.
    foreign = [name for name in others if _owner(name) != "C++ runtime"]
    return _owner(foreign[0] if foreign and _owner(own) == "C++ runtime" else own)


def _owner(namespace: str) -> Origin | None:
    return next((name for name, pattern in _NAMESPACES.items() if re.fullmatch(pattern, namespace)), None)


def _mangled(symbol: str) -> tuple[str, list[str]]:
    """Its outermost namespace, and those of the types that it names."""

    def name(found: re.Match[str]) -> str:
        return symbol[found.end() :][: int(found[1][:4])] if found[1] else "std"

    start = _MANGLED.match(symbol)
    return name(start) if start else "", [name(found) for found in re.finditer(r"N(\d+)(?=[a-zA-Z])", symbol)]


def _demangled(symbol: str) -> tuple[str, list[str]]:
    bare, removed = symbol, 1
    while removed:
        bare, removed = _TEMPLATE_ARGUMENTS.subn("", bare)
    head, is_function, _ = bare.partition("(")
    # A function's name comes after its return type.
    names = _OUTERMOST.findall(head) or [""]
    return names[-1 if is_function else 0], _OUTERMOST.findall(symbol)
