"""The command line. It imports little before `main` can handle Ctrl-C."""

import gc
import io
import os
import signal
import sys
from collections.abc import Sequence

from ctrl_rl.cli.interrupts import defer_interrupts_in_imports

GC_THRESHOLD = 100_000
"""With Python's default, garbage collection takes a fifth of the time of importing and compiling."""


def main(argv: Sequence[str] | None = None) -> int:
    """Run the command in `argv`, by default the process's arguments, and return its exit status."""
    try:
        with defer_interrupts_in_imports():
            return _run_command(argv)
    except KeyboardInterrupt as interrupt:
        print(str(interrupt) or "Stopped.", file=sys.stderr)
        signal_number: int = getattr(interrupt, "signal_number", signal.SIGINT)
        if signal_number == signal.SIGTERM and "WANDB_SWEEP_ID" in os.environ:
            # A sweep agent counts a nonzero exit status as a failure, and stops after a few.
            signal.raise_signal(signal_number)
        return 128 + signal_number


def _run_command(argv: Sequence[str] | None) -> int:
    import logging

    from ctrl_rl.cli.parser import build_parser
    from ctrl_rl.errors import InputError, explain_error

    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")  # Not every locale has Φ.
    parser = build_parser()
    arguments, setting_flags = parser.parse_known_args(argv)
    arguments.settings = setting_flags
    if setting_flags and "takes_settings" not in arguments:
        parser.error(f"unrecognized arguments: {' '.join(setting_flags)}")
    logging.basicConfig(format="%(message)s")
    gc.set_threshold(GC_THRESHOLD)
    try:
        arguments.handler(arguments)
    except Exception as error:
        if (explanation := explain_error(error)) is None:
            raise
        print(f"error: {explanation}", file=sys.stderr)
        return 2 if isinstance(error, InputError) else 1
    return 0
