"""Fake PaddleFleet with its operators inside."""

import sys

from opmatrix_fakes import release, stand_ins

__opmatrix_fake__ = True
__version__ = release.of(sys.modules[__name__]).version

stand_ins.python_half(sys.modules[__name__])
