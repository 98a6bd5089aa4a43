"""Loaders made of ordinary parts, some with one flaw. The probe must say what simply running them shows."""

import importlib
import random
import sys
import textwrap

import pytest

from opmatrix.matrix.cells import CELLS, HOSTS
from opmatrix.testing import inject, provider_of

HEAD = """
import asyncio, concurrent.futures, contextlib, functools, importlib, logging, sys, threading, types
import opmatrix, paddle

def card():
    major, minor = paddle.device.cuda.get_device_capability() if paddle.is_compiled_with_cuda() else (0, 0)
    return major * 10 + minor
"""
# Each defines find(), which gives the operator or None.
SOURCES = {
    "ours": "def find():\n    return opmatrix.resolve(OPERATOR, ORDER).value",
    "by hand": """
        def find():
            for root in ROOTS:
                try:
                    return importlib.import_module(f"{root}.{OPERATOR}")
                except CAUGHT as error:
                    logging.getLogger("app").info("no %s: %s", root, error)
    """,
}
GATES = ["90 <= card() < 110", "card() // 10 in (9, 10)"]
WITHOUT = ["pass", "raise ImportError(f'no {OPERATOR}')", "sys.exit(f'no {OPERATOR}')"]
# How get() is offered as `entry`, and how a caller gets the operator from that.
STYLES = {
    "function": ("entry = get", "entry()"),
    "cached": ("entry = functools.cache(get)", "entry()"),
    "global": ("entry = get()", "entry"),
    "sets a global": ("def entry():\n    global kept\n    kept = get()\n    return True", "entry() and kept"),
    "coroutine": ("async def entry():\n    await asyncio.sleep(0)\n    return get()", "asyncio.run(entry())"),
    "context": ("@contextlib.contextmanager\ndef entry():\n    yield get()", "entry().__enter__()"),
    "async context": (
        "@contextlib.asynccontextmanager\nasync def entry():\n    yield get()",
        "asyncio.run(entry().__aenter__())",
    ),
    "context class": (
        "class entry:\n    def __enter__(self): return get()\n    def __exit__(self, *error): pass",
        "entry().__enter__()",
    ),
    "future": ("def entry():\n    return concurrent.futures.ThreadPoolExecutor().submit(get)", "entry().result()"),
    "thread-local": (
        "def entry():\n    local = threading.local()\n    local.kernel = get()\n    return local",
        "entry().kernel",
    ),
    "registry": (
        "def entry():\n    return {**dict.fromkeys(range(500)), 'a': [{'b': (get(),)}]}",
        "entry()['a'][0]['b'][0]",
    ),
    "static method": ("def entry():\n    return type('B', (), {'kernel': staticmethod(get())})", "entry().kernel"),
    "property": ("class entry:\n    kernel = functools.cached_property(lambda self: get())", "entry().kernel"),
    "lazy": (
        "class Lazy(types.ModuleType):\n    def __getattr__(self, name):\n"
        "        if name != OPERATOR: raise AttributeError(name)\n        return get()\nentry = Lazy('lazy')",
        "getattr(entry, OPERATOR)",
    ),
}
# What each changes. Whether that does harm depends on the other parts, and only running the loader says.
FLAWS = {
    "none": {},
    "one root": {"roots": ["paddlefleet.ops"], "order": ["old"]},
    "import slip on Hopper": {"before": "if card() == 90: from opmatrix import laod"},
    "attribute slip on Hopper": {"before": "if card() == 90: opmatrix.laod"},
    "exactly sm100": {"gate": "card() in (90, 100)"},
    "no upper gate": {"gate": "card() >= 90"},
    "second copy": {"after": "if found: opmatrix.resolve(OPERATOR, 'new')"},
    "drops the new": {"after": "if found and 'paddlefleet_ops' in sys.modules: found = None"},
    "narrow except": {"gate": "0 < card() < 110", "caught": "ImportError"},
}


def loader(rng, flaw, style):
    operator = rng.choice(["deep_ep", "deep_gemm"])
    usual = {"roots": ["paddlefleet.ops", "paddlefleet_ops"], "order": None, "caught": "Exception"}
    parts = {**usual, "gate": rng.choice(GATES), "before": "pass", "after": "pass", **FLAWS[flaw]}
    return operator, "\n".join(
        [
            HEAD,
            f"OPERATOR, ROOTS, ORDER, CAUGHT = {operator!r}, {parts['roots']}, {parts['order']}, {parts['caught']}",
            textwrap.dedent(rng.choice(list(SOURCES.values()))),
            "def get():",
            f"    {parts['before']}",
            f"    found = find() if {parts['gate']} else None",
            f"    {parts['after']}",
            f"    if found is None: {rng.choice(WITHOUT)}",
            "    return found",
            STYLES[style][0],
        ]
    )


def result_of(call):
    try:
        return eval(call, vars(importlib.import_module("made")))
    except (Exception, SystemExit) as error:
        return error


def works(operator, call, cell, host):
    """It gets the operator where that works, and only there, and from one provider."""
    with inject("neither", host):
        copes = result_of(call) is None
    with inject(cell, host) as scenario:
        got, expected = result_of(call), scenario.expected(operator)
        copies = [name for name in sys.modules if name.startswith("paddlefleet") and name.endswith(f".{operator}")]
    if isinstance(got, BaseException):
        # A loader that cannot do without the operator may also let PaddleFleet's gate say so.
        return not expected and isinstance(got, (ImportError, SystemExit, *[RuntimeError] * (not copes)))
    return provider_of(got) == expected and not (got and len(copies) > 1)


def drawn(seed):
    """Each round of seeds has every style once without a flaw, and then each flaw."""
    turn = seed % (len(STYLES) + len(FLAWS) - 1)
    rng = random.Random(seed)
    if turn < len(STYLES):
        return rng, "none", list(STYLES)[turn]
    return rng, list(FLAWS)[turn - len(STYLES) + 1], rng.choice(list(STYLES))


QUICK = [3, 6, 7, 13, *range(len(STYLES), len(STYLES) + len(FLAWS) - 1)]


@pytest.mark.parametrize(
    "seed", [seed if seed in QUICK else pytest.param(seed, marks=pytest.mark.soak) for seed in range(220)]
)
def test_the_verdict_agrees_with_running_the_loader_in_each_cell(probe, tmp_path, monkeypatch, seed):
    rng, flaw, style = drawn(seed)
    operator, source = loader(rng, flaw, style)
    run = probe({"made.py": source}, "made.py:entry --fault none")
    monkeypatch.syspath_prepend(tmp_path)
    broken = {f"{cell}-{host}" for cell in CELLS for host in HOSTS if not works(operator, STYLES[style][1], cell, host)}
    blamed = {name for name, row in run.rows.items() if row["status"] != "passed"}
    assert (run.status, blamed) == (1 if broken else 0, broken), f"{flaw}, {style}\n{source}\n{run.out}{run.err}"
    assert flaw != "none" or not broken
