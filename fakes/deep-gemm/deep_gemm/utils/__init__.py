"""Quantisation and layout helpers."""

from opmatrix_fakes import names

from . import layout as layout
from . import math as math
from .layout import *  # noqa: F403
from .math import *  # noqa: F403

__opmatrix_fake__ = True

names.submodule(globals(), "dist", "dist_print", exported="init_dist uneven_all_gather")
