import os

import paddle

_TROUBLE = os.environ.get("TOY_TROUBLE")
__opmatrix_fake__ = _TROUBLE == "fake"
if _TROUBLE == "broken":
    raise ImportError("libflashattn.so: cannot open shared object file")
if _TROUBLE == "abort":
    os.abort()


def flashmask_attention(x):
    if _TROUBLE == "crash":
        os._exit(9)
    if _TROUBLE == "trap" and len(x.array) == 2:
        paddle.trapped = True
    return paddle.Tensor(2 * x.array)
