"""FA2's dropout. With the identity for v, the output shows which weights were kept, and the rest follows."""

from __future__ import annotations

import math

import numpy as np

from opmatrix.checks.attention.cases import Case
from opmatrix.checks.attention.inputs import Inputs
from opmatrix.checks.attention.library import Route, routes, taking
from opmatrix.checks.attention.numerics import AXES, Run
from opmatrix.checks.bridge import Array
from opmatrix.checks.failures import NotRun
from opmatrix.checks.trial import Trial
from opmatrix.reference.attention import attention
from opmatrix.reference.attention_bounds import FORMATS, growth

# Kept weights grow by a power of two, which is exact. A half would not tell the rate from its complement.
RATE = 0.75
# The share that is kept lies within this many standard deviations, in all but one run of 10^9.
_DEVIATIONS = 6


def drops_weights(trial: Trial, case: Case) -> None:
    """The case has one head, no causality, a mask that hides nothing, and as many keys as dimensions."""
    if trial.subject.backend == "impl" or not routes(trial.subject)[0].has_fallback:
        raise NotRun("only Paddle's FA2 has dropout")
    route, inputs = Route("FA2", 2), Inputs(case, trial.rng)
    inputs.v[0, :, 0] = np.eye(case.keys)
    run = Run(trial, inputs, route)
    run.compare(run.forward(dropout=RATE, training=False))

    arguments = [run.tensors.get(name) for name in ("q", "k", "v", "startend_row_indices")]
    with taking(route, trial.subject):
        out, seed = trial.call(trial.subject.value, *arguments, dropout=RATE, return_seed_offset=True)
    first = trial.bridge.array(out, "out")
    trial.require(first.shape == inputs.dout.shape, f"out: shape is {list(first.shape)}")
    kept = first[0, :, 0] != 0
    is_near = abs(kept.mean() - (1 - RATE)) <= _DEVIATIONS * math.sqrt(RATE * (1 - RATE) / kept.size)
    trial.require(is_near, f"dropout={RATE} kept {kept.mean():.1%} of the weights")
    results = {"out": out, **run.backward(out)}
    for name, (value, bound) in _expected(inputs, kept).items():
        trial.within(f"{name} with dropout", results[name], value, bound, dtype=case.dtype, axes=AXES[name])

    trial.exact("out with the same seed", run.forward(dropout=RATE, fixed_seed_offset=seed)["out"], first, bits=True)
    other = trial.bridge.array(run.forward(dropout=RATE)["out"], "out")
    trial.require(not np.array_equal(other, first), "two calls without a seed dropped the same weights")


def _expected(inputs: Inputs, kept: Array) -> dict[str, tuple[Array, Array]]:
    """Each row is attention of its own, over a v in which the dropped keys are 0. dk and dv add up the rows."""
    factors = (kept / (1 - RATE))[:, :, None, None]
    q, dout, k = inputs.q.swapaxes(0, 1), inputs.dout.swapaxes(0, 1), inputs.k.repeat(len(kept), axis=0)
    rows = attention(q, k, (inputs.v.astype(np.float64) * factors).astype(k.dtype), dout=dout)
    found = {"out": rows.out, "dq": rows.gradients["dq"]}
    wanted = {name: (each.value.swapaxes(0, 1), each.bound.swapaxes(0, 1)) for name, each in found.items()}
    for name, factor in (("dk", 1), ("dv", factors)):
        terms, errors = rows.gradients[name].value * factor, rows.gradients[name].bound * factor
        total = terms.sum(axis=0, keepdims=True)
        error = (errors + growth(len(kept)) * (np.abs(terms) + errors)).sum(axis=0, keepdims=True)
        wanted[name] = total, error + FORMATS[k.dtype.name][0] * (np.abs(total) + error)
    return wanted
