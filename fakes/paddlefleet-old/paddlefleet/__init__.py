"""Fake PaddleFleet with its operators inside."""

import sys

from opmatrix_fakes import stand_ins

__opmatrix_fake__ = True
__version__ = "0.3.0.dev20260425+opmatrix.fake"

stand_ins.python_half(sys.modules[__name__])
