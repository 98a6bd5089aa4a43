"""Fake of the late new API, which serves flash_mask on Hopper too."""

import sys

from opmatrix_fakes import fleet

__opmatrix_fake__ = True

fleet.add_package_modules(sys.modules[__name__])
fleet.initialise(sys.modules[__name__], fleet.Manner())
