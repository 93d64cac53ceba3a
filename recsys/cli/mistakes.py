"""Telling the user of a mistake once, however many ranks ran into it."""

import contextlib
import os
import signal
import sys
import threading
import time
from collections.abc import Iterator
from datetime import timedelta
from typing import Any

_PATIENCE_SECONDS = 20
_CALLING, _POLL_SECONDS, _GRACE_SECONDS = "recsys/mistake/calling", 0.2, 1.0
_leaving = threading.Lock()
"""Taken by the thread that answers for this rank."""


def announce(message: str) -> None:
    """Print `message` from the first rank to get here, and call the others to leave too.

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
    _leaving.acquire()
    try:
        store = _store()
        first = store.add(_key("arrived"), 1) == 1
    except (ImportError, OSError, RuntimeError):
        _print(message)
        return
    if first:
        _print(message)
    _wait_for_all(store)


@contextlib.contextmanager
def leaving_when_called() -> Iterator[None]:
    """Under torchrun, end this rank with status 2 once another has announced a mistake."""
    if (
        int(os.environ.get("WORLD_SIZE", 1)) == 1
        or os.environ.get("TORCHELASTIC_USE_AGENT_STORE") != "True"
    ):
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
            if not hasattr(sys.modules.get("recsys.comm"), "start"):
                continue  # The main thread is still importing torch.
            store = store or _store()
            count = store.add(_CALLING, 0)
            if (
                last not in (None, count)
                and not done.wait(_GRACE_SECONDS)
                and _leaving.acquire(False)
            ):
                sys.stdout.flush()
                _wait_for_all(store)
                os._exit(2)
            last = count


def _wait_for_all(store: Any) -> None:
    deadline, ranks = time.monotonic() + _PATIENCE_SECONDS, int(os.environ["WORLD_SIZE"])
    with contextlib.suppress(RuntimeError):  # The store goes with the first launcher to end.
        store.add(_key("ready"), 1)
        while store.add(_key("ready"), 0) < ranks and time.monotonic() < deadline:
            store.add(_CALLING, 1)
            time.sleep(0.02)


def _store() -> Any:
    from torch.distributed import TCPStore

    address = os.environ["MASTER_ADDR"], int(os.environ["MASTER_PORT"])
    return TCPStore(*address, is_master=False, timeout=timedelta(seconds=2))


def _key(name: str) -> str:
    return f"recsys/mistake/{os.environ.get('TORCHELASTIC_RESTART_COUNT', 0)}/{name}"


def _print(message: str) -> None:
    sys.stdout.flush()
    print(f"Error: {message}", file=sys.stderr, flush=True)
