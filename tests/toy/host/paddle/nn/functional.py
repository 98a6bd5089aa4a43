import os
import signal
import time

import paddle

_TROUBLE = os.environ.get("TOY_TROUBLE")
_seen = set()
__opmatrix_fake__ = _TROUBLE == "fake"
if _TROUBLE == "broken":
    raise ImportError("libflashattn.so: cannot open shared object file")
if _TROUBLE == "abort":
    os.abort()


def flashmask_attention(x):
    rows = len(x.array)
    if _TROUBLE == "crash":
        os._exit(9)
    if _TROUBLE == "trap" and rows == 2:
        paddle.trapped = True
    if (_TROUBLE, rows) == ("segfault-on-two-rows", 2):
        os.kill(os.getpid(), signal.SIGSEGV)
    time.sleep(0.5 if _TROUBLE == "slow" else 600 if (_TROUBLE, rows) == ("hang-on-three-rows", 3) else 0)
    is_wrong = (_TROUBLE, rows) == ("wrong-on-two-rows", 2) or (_TROUBLE == "spoils-after-two-rows" and 2 in _seen)
    _seen.add(rows)
    return paddle.Tensor(2 * x.array + is_wrong)
