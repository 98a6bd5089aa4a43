"""Fake of the late new API, which serves flash_mask on Hopper too."""

import sys

from opmatrix_fakes import fleet, fleet_contents

__opmatrix_fake__ = True
__version__ = "0.4.0+opmatrix.fake"

fleet.add_package_modules(sys.modules[__name__], fleet_contents.LATE)
fleet.initialise(
    sys.modules[__name__],
    fleet.Generation(flash_mask_on=range(9, 100), wraps_failure_in=ImportError, contents=fleet_contents.LATE),
)
