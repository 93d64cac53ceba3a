"""The `recsys` command. Nothing heavy is imported until a command needs it."""

import io
import os
import sys
from collections.abc import Sequence

from recsys.cli.arguments import parse
from recsys.cli.mistakes import announce, leaving_when_called
from recsys.distributed import joined
from recsys.errors import UserError


def main(argv: Sequence[str] | None = None) -> int:
    """Run one command and return its exit status: 2 for a user's mistake."""
    if isinstance(sys.stdout, io.TextIOWrapper):
        # Users' column names and our tables' rules must print under an ASCII locale too.
        sys.stdout.reconfigure(errors="backslashreplace")
    had_group = joined()
    try:
        command, arguments = parse(sys.argv[1:] if argv is None else argv)
        with leaving_when_called():
            status = command(**arguments) or 0
        sys.stdout.flush()
    except UserError as error:
        announce(str(error))
        status = 2
    except MemoryError as error:
        ways = "Raise trainer.micro_batches, or lower trainer.batch_size or the size of the model."
        announce(f"Out of memory ({error}). {ways}")
        return 1
    except KeyboardInterrupt:
        return 130
    except BrokenPipeError:
        # The reader has left, as `head` does. Python would complain again when it flushes at exit.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 141
    if (dist := joined()) and not had_group:
        dist.destroy_process_group()
    return status
