"""Fake PaddleFleet from before flash_mask."""

import sys

from opmatrix_fakes import stand_ins

__opmatrix_fake__ = True
__version__ = "0.1.0+opmatrix.fake"

stand_ins.python_half(sys.modules[__name__])
