"""Fake of the old API."""

import sys

from opmatrix_fakes import fleet, fleet_contents

__opmatrix_fake__ = True

fleet.initialise(
    sys.modules[__name__],
    fleet.Generation(flash_mask_on=range(10, 11), wraps_failure_in=RuntimeError, contents=fleet_contents.OLD),
)
