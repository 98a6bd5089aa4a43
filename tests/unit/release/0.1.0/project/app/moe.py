import importlib
import os

import triton  # noqa: F401


def load():
    assert os.environ["RETRIES"] == "1"
    return importlib.import_module(f"paddlefleet.ops.{os.environ['BACKEND']}")
