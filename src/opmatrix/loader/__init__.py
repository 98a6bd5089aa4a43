"""Which provider serves an operator, and why the others did not. Standard library only, until it is called."""

from opmatrix.loader.resolution import Attempt, Resolution, Unavailable
from opmatrix.loader.resolver import flash_attention_version, load, resolve

__all__ = ["Attempt", "Resolution", "Unavailable", "flash_attention_version", "load", "resolve"]
