"""For the workers of preparation to import."""

import os
import signal
import sys
import time
from contextlib import suppress

from recsys.data.preparation.parse import SplitParser, _run


def parse_or_die(folder, job):
    """Kills the first worker to parse. On Ray, the others wait until two nodes have a job."""
    if not isinstance(job[1], SplitParser):
        return _run(job)
    with suppress(FileExistsError):
        (folder / "killed").touch(exist_ok=False)
        os.kill(os.getpid(), signal.SIGKILL)
    if ray := sys.modules.get("ray"):
        (folder / f"node-{ray.get_runtime_context().get_node_id()}").touch()
        deadline = time.monotonic() + 60
        while len([*folder.glob("node-*")]) < 2 and time.monotonic() < deadline:
            time.sleep(0.05)
    return _run(job)
