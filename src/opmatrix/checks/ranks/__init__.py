"""The public path of ranks. `opmatrix.testing` has the three names that most tests need."""

from opmatrix.child.rank_worker import LeftEarly
from opmatrix.child.ranks import JoinedRanks, RankError, Ranks, launched_ranks, open_ranks, run_ranks

__all__ = ["JoinedRanks", "LeftEarly", "RankError", "Ranks", "launched_ranks", "open_ranks", "run_ranks"]
