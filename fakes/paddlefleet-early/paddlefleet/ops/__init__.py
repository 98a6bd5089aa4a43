"""Fake of the old API from before `is_flash_mask_available`."""

import sys

from opmatrix_fakes import fleet, fleet_contents

__opmatrix_fake__ = True

fleet.initialise(
    sys.modules[__name__],
    fleet.Generation(
        flash_mask_on=None,
        wraps_failure_in=None,
        uses_old_proxy_names=True,
        assumes_cuda=True,
        contents=fleet_contents.EARLY,
    ),
)
