"""Trains with the arguments of `recsys train`, and ends with a line of JSON like the peer's."""

import json
import shlex
import sys
import tempfile
import time
from pathlib import Path

from recsys.app import prepare, train
from recsys.runs.record import RACE


def main(arguments: list[str]) -> None:
    prepare(arguments)
    start = time.process_time()
    with tempfile.TemporaryDirectory() as scratch:
        summary = train([*arguments, "trainer.refit=false", f"run_dir={scratch}/run"])
        result = {"seconds": time.process_time() - start, "epochs": summary["epochs"]}
        if (path := Path(scratch, "run", RACE)).exists():
            race = json.loads(path.read_text())
            result |= {"winner": race["winner"], "again": shlex.split(race["command"])[2:]}
    print(json.dumps(result | {part: summary[part]["auc"] for part in ("valid", "test")}))


if __name__ == "__main__":
    main(sys.argv[1:])
