"""`python -m opmatrix.qualify`, which is what `nox -s gpu` runs."""

from __future__ import annotations

import sys
from collections.abc import Sequence

from opmatrix.commands import gpu
from opmatrix.commands.options import write_record
from opmatrix.errors import UsageError
from opmatrix.matrix.install.environments import InstallFailed
from opmatrix.qualify import steps
from opmatrix.qualify.plan import Plan
from opmatrix.report.redaction import safe
from opmatrix.report.terminal import console


def main(argv: Sequence[str] | None = None) -> int:
    """Exit status: 0 all well; 1 a failure, or nothing ran; 2 a wrong call."""
    arguments = gpu.parser().parse_args(argv)
    try:
        plan = Plan.made_from(arguments)
        record = (steps.dry_run if arguments.dry_run else steps.run)(plan, console())
        write_record(record, arguments)
    except (UsageError, InstallFailed) as error:
        print(f"{steps.COMMAND}: error: {safe(str(error))}", file=sys.stderr)
        return 2 if isinstance(error, UsageError) else 1
    except KeyboardInterrupt:
        print(f"{steps.COMMAND}: interrupted", file=sys.stderr)
        return 130
    return 0 if record.ok or arguments.dry_run else 1


if __name__ == "__main__":
    sys.exit(main())
