"""Fake of the first separate wheel, whose operators lie one level down."""

import sys

from opmatrix_fakes import fleet, fleet_contents

__opmatrix_fake__ = True
__version__ = "0.3.0.dev1+opmatrix.fake"

fleet.add_package_modules(sys.modules[__name__], fleet_contents.TRANSITIONAL)
