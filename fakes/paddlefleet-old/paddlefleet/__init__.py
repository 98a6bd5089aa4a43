"""Fake PaddleFleet with its operators inside."""

import sys

from opmatrix_fakes import stand_ins, version_of

__opmatrix_fake__ = True
__version__ = version_of("old")

stand_ins.python_half(sys.modules[__name__])
