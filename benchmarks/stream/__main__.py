"""Growing tables and streams: quality, speed, and the time from a file's arrival to a new score.

Set RECSYS_DATA_DIR to the folder that holds the data sets, and give Vowpal Wabbit an environment:

    python -m venv ../vw && ../vw/bin/pip install vowpalwabbit==9.11.9
    python -m benchmarks.stream --vw ../vw/bin/python
"""

import os
import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import Any

from benchmarks.harness import parser, print_json, print_table
from benchmarks.stream import freshness, learning, speed
from benchmarks.stream.logs import LOGS

PARTS = ("rows", "online", "step", "map", "freshness")


def main() -> None:
    flags = parser(__doc__, rounds=9)
    flags.add_argument("--parts", nargs="+", choices=PARTS, default=PARTS)
    flags.add_argument("--logs", nargs="+", choices=LOGS, default=list(LOGS))
    flags.add_argument("--vw", help="the interpreter that has Vowpal Wabbit; else it is left out")
    options, results = flags.parse_args(), {}

    def show(part: str, title: str, measure: Callable[..., list[Any]], *arguments: Any) -> None:
        if part in options.parts:
            results[title] = measure(*arguments)
            print_table(title, results[title])

    with tempfile.TemporaryDirectory() as name:
        scratch, quick, device = Path(name), options.quick, options.device
        os.environ["RECSYS_CACHE_DIR"] = str(scratch / "cache")
        for title in options.logs if {"rows", "online"} & set(options.parts) else ():
            log = LOGS[title](scratch / title, quick)
            show("rows", f"{title}: AUC by kind of table", learning.by_tables, log, device)
            show("online", f"{title}: progressive AUC", learning.online, log, device, options.vw)
        show("step", "A step, in ms", speed.steps, scratch, device, options.rounds, quick)
        show("map", "The id map, in ns an id", speed.maps, options.rounds, quick)
        show(
            "freshness",
            "From a file to a new score, in s",
            freshness.delays,
            scratch,
            device,
            quick,
        )
    if options.json:
        print_json(results)


if __name__ == "__main__":
    main()
