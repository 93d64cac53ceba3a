"""Printing a user's mistake once, and ending all ranks with status 2.

The ranks meet in the launcher's store, which works before there is a process group and after one
has broken. They leave together, since torchrun terminates all ranks when one exits, which could
cut the message off and would hide their exit status.
"""

import contextlib
import os
import signal
import sys
import threading
import time
from collections.abc import Iterator
from datetime import timedelta
from typing import Any

_PATIENCE_SECONDS, _POLL_SECONDS, _GRACE_SECONDS = 20, 0.2, 1.0
_CALLS = "recsys/mistake/calls"


def announce(message: str) -> None:
    """Print `message` on the first rank to get here, and wait briefly for the others to leave."""
    if _ranks() > 1 and "MASTER_ADDR" in os.environ:
        signal.signal(signal.SIGTERM, signal.SIG_IGN)
        try:
            _meet_all_ranks(_store(), message)
        except (ImportError, OSError, RuntimeError):
            _print(message)
    elif _ranks() == 1 or os.environ.get("RANK", "0") == "0":
        _print(message)


@contextlib.contextmanager
def leaving_when_called() -> Iterator[None]:
    """Under torchrun, end this rank with status 2 once another has announced a mistake."""
    if _ranks() == 1 or os.environ.get("TORCHELASTIC_USE_AGENT_STORE") != "True":
        yield
        return
    done = threading.Event()
    thread = threading.Thread(target=_listen, args=(done,), daemon=True)
    thread.start()
    try:
        yield
    finally:
        done.set()
        thread.join(_PATIENCE_SECONDS)


def _listen(done: threading.Event) -> None:
    """It heeds a change of the count alone, since the store outlives a restart."""
    store, last = None, None
    with contextlib.suppress(OSError, RuntimeError):
        while not done.wait(_POLL_SECONDS):
            if not hasattr(sys.modules.get("recsys.distributed.init"), "start"):
                continue  # The main thread is still importing torch.
            store = store or _store()
            count = store.add(_CALLS, 0)
            if last not in (None, count) and not done.wait(_GRACE_SECONDS):
                sys.stdout.flush()
                _meet_all_ranks(store)
                os._exit(2)
            last = count


def _meet_all_ranks(store: Any, message: str | None = None) -> None:
    """A barrier with a time limit. The first rank to arrive prints, and all call the absent."""
    arrived = f"recsys/mistake/{os.environ.get('TORCHELASTIC_RESTART_COUNT', 0)}/arrived"
    deadline = time.monotonic() + _PATIENCE_SECONDS
    # The count runs on, in a program that runs several commands.
    meeting, earlier = divmod(store.add(arrived, 1) - 1, _ranks())
    if not earlier and message is not None:
        _print(message)
    with contextlib.suppress(RuntimeError):  # The store goes with the first launcher to end.
        while store.add(arrived, 0) // _ranks() == meeting and time.monotonic() < deadline:
            store.add(_CALLS, 1)
            time.sleep(0.02)


def _ranks() -> int:
    return int(os.environ.get("WORLD_SIZE", 1))


def _store() -> Any:
    from torch.distributed import TCPStore

    address = os.environ["MASTER_ADDR"], int(os.environ["MASTER_PORT"])
    return TCPStore(*address, is_master=False, timeout=timedelta(seconds=2))


def _print(message: str) -> None:
    sys.stdout.flush()
    print(f"Error: {message}", file=sys.stderr, flush=True)
