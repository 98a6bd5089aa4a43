"""Fake of the old API."""

import sys

from opmatrix_fakes import fleet

__opmatrix_fake__ = True

fleet.initialise(sys.modules[__name__], fleet.Manner(wraps_failure_in=RuntimeError))
