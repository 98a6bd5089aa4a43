"""Fake of the first separate wheel, whose operators lie one level down."""

import sys

from opmatrix_fakes import fleet

__opmatrix_fake__ = True

fleet.add_package_modules(sys.modules[__name__])
