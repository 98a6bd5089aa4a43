"""Few rows that hold every legal pair of a contract's classes.

The covering library pairs the parameters that decide how many rows there must be. Given all of them it is slow,
gives most rows the same class of each short list, and stops early where rules leave little room. So the other
parameters are dealt out evenly, and more rows take the pairs that are still missing.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence

import numpy as np

from opmatrix.checks.contracts import Class, Contract, Row

_PAIRED_BY_THE_LIBRARY = 5
_OpenRow = dict[str, Class]


def plan(contract: Contract, rng: np.random.Generator, done: Sequence[Row] = ()) -> list[Row]:
    """Rows that, with those `done`, hold every pair that the rules allow. Another `rng` gives other triples."""
    cheap = contract.without_costly()
    rows = list(done)
    if not done and cheap.completed({}):
        rows = _dealt(cheap, _from_the_library(cheap, rng), rng)
    for stage in (cheap, contract):
        rows += _dealt(stage, _for_missing_pairs(stage, rows, rng), rng)
    name = contract.in_order
    return sorted(rows[len(done) :], key=lambda row: contract.classes[name].index(row[name]) if name else 0)


def _from_the_library(contract: Contract, rng: np.random.Generator) -> list[_OpenRow]:
    from allpairspy import AllPairs

    usable = {name: [c for c in each if contract.completed({name: c})] for name, each in contract.classes.items()}

    def paired(names: Sequence[str], is_wanted: Callable[[tuple[Class, ...]], bool]) -> list[_OpenRow]:
        def fits(start: Sequence[Class]) -> bool:
            return is_wanted(tuple(start)) and bool(contract.completed(dict(zip(names, start, strict=False))))

        shuffled = [[usable[name][i] for i in rng.permutation(len(usable[name]))] for name in names]
        return [dict(zip(names, row, strict=True)) for row in AllPairs(shuffled, fits)]

    # The library fills each row in this order, which gives the fewest rows.
    names = sorted(usable, key=lambda name: (name not in contract.compiled, -len(usable[name])))
    count = len(contract.compiled)
    if count < 2:
        return paired(names[:_PAIRED_BY_THE_LIBRARY], lambda start: True)
    starts = {tuple(row.values())[:size] for row in paired(names[:count], bool) for size in range(count + 1)}
    return paired(names[: count + 2], lambda start: start[:count] in starts)


def _for_missing_pairs(contract: Contract, rows: Sequence[Row], rng: np.random.Generator) -> list[_OpenRow]:
    """Where it can, a new row takes a kernel that is compiled already."""
    covered = {pair for row in rows for pair in contract.pairs_of(row)}
    missing = [dict(pair) for pair in contract.pairs() if pair not in covered and contract.completed(dict(pair))]
    kernels = [{name: row[name] for name in contract.compiled} for row in rows]

    def joins(row: _OpenRow, part: Row) -> bool:
        fits = all(row.get(name, each) == each for name, each in part.items()) and contract.completed({**row, **part})
        row.update(part if fits else {})
        return bool(fits)

    more: list[_OpenRow] = []
    for pair in missing:
        if not any(pair.items() <= row.items() for row in more) and not any(joins(row, pair) for row in more):
            more.append(pair)
    for row in more:
        any(joins(row, kernels[index]) for index in rng.permutation(len(kernels)))
    return more


def _dealt(contract: Contract, rows: list[_OpenRow], rng: np.random.Generator) -> list[Row]:
    """Give each row, for each parameter that it lacks, the class that makes most new pairs and is not costly."""
    for name in sorted(contract.classes, key=lambda name: -len(contract.classes[name])):
        met: dict[Class, set[tuple[str, Class]]] = {each: set() for each in contract.classes[name]}
        costly = contract.costly.get(name, ())
        for row in (rows[index] for index in rng.permutation(len(rows))):
            if name not in row:
                gain = {each: len(row.items() - pairs) + rng.random() for each, pairs in met.items()}
                best = sorted(gain, key=lambda each: (each in costly, -gain[each]))
                row[name] = next(each for each in best if contract.completed({**row, name: each}))
            met[row[name]].update(row.items())
    return list(rows)
