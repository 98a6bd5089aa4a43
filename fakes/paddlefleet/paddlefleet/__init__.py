"""Fake PaddleFleet after its operators moved out: it has no `ops`."""

import sys

from opmatrix_fakes import stand_ins

__opmatrix_fake__ = True
__version__ = "0.3.0+opmatrix.fake"

stand_ins.python_half(sys.modules[__name__], lacks=["_extensions"])
