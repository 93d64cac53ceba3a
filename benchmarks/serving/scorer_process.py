"""One side of the latency benchmark, in a fresh process that imports only what a scorer needs.

    python scoring_side.py EXPORT REQUESTS.json

It prints a line when it has its first answer. After that, for each line of its input, it prints the
median seconds of a pass over the requests.
"""

import json
import statistics
import sys
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

from recsys import Scorer


def median_seconds(
    work: Callable[[Any], object],
    arguments: list[Any],
    clock: Callable[[], float] = time.perf_counter,
) -> float:
    waits = []
    for argument in arguments:
        start = clock()
        work(argument)
        waits.append(clock() - start)
    return statistics.median(waits)


def peak_megabytes() -> float:
    """Resident, with the pages of mapped files. `getrusage` would count the parent's too."""
    status = Path("/proc/self/status").read_text()
    return int(status.partition("VmHWM:")[2].split()[0]) * 1024 / 1e6


def main() -> None:
    scorer, requests = Scorer.load(sys.argv[1]), json.loads(Path(sys.argv[2]).read_text())
    print(json.dumps(scorer.score(*requests[0]).tolist()), flush=True)
    for _ in sys.stdin:
        seconds = median_seconds(lambda request: scorer.score(*request), requests)
        print(json.dumps([seconds, peak_megabytes()]), flush=True)


if __name__ == "__main__":
    main()
