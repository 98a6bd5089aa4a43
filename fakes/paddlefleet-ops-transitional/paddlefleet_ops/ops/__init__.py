"""Fake of the transitional API."""

import sys

from opmatrix_fakes import fleet

__opmatrix_fake__ = True

fleet.initialise(sys.modules[__name__], fleet.Manner(wraps_failure_in=None, uses_old_proxy_names=True))
