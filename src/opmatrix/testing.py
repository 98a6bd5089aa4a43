"""For your own tests: put a cell into the running process, ask who won, and start ranks."""

from opmatrix.child.ranks import RankError, open_ranks, run_ranks
from opmatrix.matrix.inject.injection import inject, installed
from opmatrix.matrix.marks import is_fake, provider_of
from opmatrix.matrix.scenarios import Scenario

__all__ = ["RankError", "Scenario", "inject", "installed", "is_fake", "open_ranks", "provider_of", "run_ranks"]
