"""Telling the user of a mistake once, however many ranks ran into it."""

import contextlib
import os
import signal
import sys
import time
from datetime import timedelta

_PATIENCE_SECONDS = 20


def announce(message: str) -> None:
    """Print `message` from the first rank to get here, and give the others time to get here too.

    torchrun terminates all ranks when one exits, which could cut the message off and would hide
    their exit status. This meets in its store, which works before there is a process group and
    after one has broken.
    """
    ranks = int(os.environ.get("WORLD_SIZE", 1))
    if ranks == 1 or "MASTER_ADDR" not in os.environ:
        if ranks == 1 or os.environ.get("RANK", "0") == "0":
            _print(message)
        return
    signal.signal(signal.SIGTERM, signal.SIG_IGN)
    prefix = f"recsys/mistake/{os.environ.get('TORCHELASTIC_RESTART_COUNT', 0)}"
    try:
        from torch.distributed import TCPStore

        address = os.environ["MASTER_ADDR"], int(os.environ["MASTER_PORT"])
        store = TCPStore(*address, is_master=False, timeout=timedelta(seconds=2))
        first = store.add(f"{prefix}/arrived", 1) == 1
    except (ImportError, OSError, RuntimeError):
        _print(message)
        return
    if first:
        _print(message)
    deadline = time.monotonic() + _PATIENCE_SECONDS
    with contextlib.suppress(RuntimeError):  # The store goes with the first launcher to end.
        store.add(f"{prefix}/ready", 1)
        while store.add(f"{prefix}/ready", 0) < ranks and time.monotonic() < deadline:
            time.sleep(0.02)


def _print(message: str) -> None:
    sys.stdout.flush()
    print(f"Error: {message}", file=sys.stderr, flush=True)
