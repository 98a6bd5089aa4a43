"""PaddleFormers is installed without its dependencies, and is imported afresh in each test."""

import pytest


def pytest_itemcollected(item):
    if item.get_closest_marker("opmatrix"):
        item.add_marker(pytest.mark.opmatrix(infer_stubs=True, reload="paddleformers"))
