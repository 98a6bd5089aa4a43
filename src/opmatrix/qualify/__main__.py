"""`python -m opmatrix.qualify`, which is what `nox -s gpu` runs."""

from __future__ import annotations

import sys

from opmatrix.commands.gpu import main

if __name__ == "__main__":
    sys.exit(main())
