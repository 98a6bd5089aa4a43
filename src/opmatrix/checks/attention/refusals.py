"""Wrong calls that must be refused. Each is stopped in Python, before an attention kernel is launched.

FA4 scans the mask on the device before it checks types and heads, so the calls with those flaws have a valid mask.
"""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import Any

import numpy as np

from opmatrix.checks.attention.library import routes, taking
from opmatrix.checks.bridge import Array
from opmatrix.checks.model import Check, fixed
from opmatrix.checks.trial import Trial

TOKENS = 16


@dataclass(frozen=True)
class WrongCall:
    """A causal call with one flaw. `match` tells the intended refusal from any other error of its type."""

    match: str
    error: type[Exception] = AssertionError
    # The values of FLAGS_flash_attn_version under which it is refused.
    flags: tuple[int, ...] = (2, 3, 4)
    # Whether only a library with a fallback refuses it in this way, or only one without.
    has_fallback: bool | None = None
    indices: tuple[int, ...] = (2, 1, TOKENS, 1)
    index_type: str = "int32"
    q: tuple[int, int, int] = (TOKENS, 4, 64)
    kv_heads: int = 2
    q_type: str = "float16"
    kv_type: str = "float16"
    keywords: dict[str, Any] = field(default_factory=dict)

    def arrays(self) -> list[Array]:
        kv = np.zeros((2, TOKENS, self.kv_heads, self.q[2]), self.kv_type)
        return [np.zeros((2, *self.q), self.q_type), kv, kv, np.full(self.indices, self.q[0], self.index_type)]


def is_refused(trial: Trial, call: WrongCall) -> None:
    for route in routes(trial.subject):
        # Without a fallback, every call is checked as under the flag 4.
        flag = route.flag if route.has_fallback else 4
        if call.has_fallback not in (None, route.has_fallback):
            trial.leave_out(route.kernel, f"this library {'falls' if route.has_fallback else 'never falls'} back")
            continue
        if trial.subject.backend != "impl" and flag not in call.flags:
            trial.leave_out(route.kernel, f"{route.kernel} is not known to refuse it in Python")
            continue
        with trial.refuses(f"the call to {route.kernel}", call.error, match=call.match), taking(route, trial.subject):
            trial.subject.value(*map(trial.bridge.tensor, call.arrays()), **{"causal": True, **call.keywords})


WRONG_CALLS = {
    "indices-int64": WrongCall("int32", index_type="int64"),
    "indices-rank": WrongCall("rank", indices=(2, TOKENS, 1)),
    "indices-batch": WrongCall("batch_size", indices=(1, 1, TOKENS, 1)),
    "indices-length": WrongCall("seqlen_k", indices=(2, 1, TOKENS - 1, 1)),
    "indices-heads": WrongCall("head_num", indices=(2, 3, TOKENS, 1)),
    "causal-three-columns": WrongCall("Invalid shape", ValueError, indices=(2, 1, TOKENS, 3)),
    "non-causal-one-column": WrongCall("Invalid shape", ValueError, keywords={"causal": False}),
    "window-with-indices": WrongCall("window", keywords={"window_size": 4}),
    "softmax-scale": WrongCall("softmax_scale", flags=(2,), keywords={"softmax_scale": 0.5}),
    "dropout": WrongCall("dropout", flags=(3, 4), keywords={"dropout": 0.1}),
    # The built-in refuses the rest in C++, with types that are not confirmed.
    "float32": WrongCall("float16", flags=(4,), q_type="float32", kv_type="float32"),
    "mixed-dtypes": WrongCall("same dtype", flags=(4,), kv_type="float32"),
    "heads-not-divisible": WrongCall("divisible", flags=(4,), kv_heads=3),
    # FA2 would align this mask differently. Upstream's refusal leaves the flag at 2, which `taking` repairs.
    "fallback-with-unequal-lengths": WrongCall("Fallback", flags=(4,), has_fallback=True, q=(8, 4, 160)),
    "unsupported-head-dim": WrongCall("head_dim", has_fallback=False, q=(TOKENS, 4, 160)),
}

CHECKS: list[Check] = [fixed(f"refusals/{name}", is_refused, call) for name, call in WRONG_CALLS.items()]
