"""Real torchrun jobs that a test can watch and signal."""

import contextlib
import os
import subprocess
import sys
import time

import psutil

from recsys.runs.record import read_metrics_log


class Launch:
    """One launcher of `recsys train`, with its output in a file. Leaving kills what is left."""

    def __init__(self, folder, options, settings, log="launcher.log"):
        self.log = folder / log
        command = [sys.executable, "-m", "torch.distributed.run", *options, "-m", "recsys", "train"]
        with self.log.open("a") as output:
            self.launcher = psutil.Popen(
                [*command, *settings],
                cwd=folder,
                env={**os.environ, "GLOO_SOCKET_IFNAME": "lo"},
                stdout=output,
                stderr=subprocess.STDOUT,
            )

    def __enter__(self):
        return self

    def __exit__(self, *error):
        self.kill()

    def ranks(self):
        return self.launcher.children() if self.launcher.poll() is None else []

    def kill(self, *victims):
        """SIGKILL to these ranks, or to the whole job."""
        victims = victims or [*self.ranks(), self.launcher]
        for process in victims:
            with contextlib.suppress(psutil.NoSuchProcess):
                process.kill()
        psutil.wait_procs(victims, timeout=5)

    def wait_until(self, condition, pause=0.01, seconds=300):
        deadline = time.monotonic() + seconds
        while not condition():
            assert self.launcher.poll() is None, f"the job ended:\n{self.log.read_text()[-4000:]}"
            assert time.monotonic() < deadline, f"no progress:\n{self.log.read_text()[-4000:]}"
            time.sleep(pause)

    def status(self):
        return self.launcher.wait(timeout=300)


def last_step(run):
    lines = read_metrics_log(run)
    return lines[-1]["step"] if lines else 0
