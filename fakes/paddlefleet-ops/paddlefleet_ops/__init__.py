"""Fake of the new API."""

import sys

from opmatrix_fakes import fleet, fleet_contents

__opmatrix_fake__ = True
__version__ = "0.3.0+opmatrix.fake"

fleet.add_package_modules(sys.modules[__name__], fleet_contents.NEW)
fleet.initialise(
    sys.modules[__name__],
    fleet.Generation(flash_mask_on=range(10, 100), wraps_failure_in=ImportError, contents=fleet_contents.NEW),
)
