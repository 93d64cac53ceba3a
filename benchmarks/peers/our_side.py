"""Trains with the arguments of `recsys train`, and ends with a line of JSON like the peer's."""

import json
import sys
import tempfile
import time

from recsys.app import prepare, train


def main(arguments: list[str]) -> None:
    prepare(arguments)
    start = time.process_time()
    with tempfile.TemporaryDirectory() as scratch:
        summary = train([*arguments, "trainer.refit=false", f"run_dir={scratch}/run"])
    result = {"seconds": time.process_time() - start, "epochs": summary["epochs"]}
    print(json.dumps(result | {part: summary[part]["auc"] for part in ("valid", "test")}))


if __name__ == "__main__":
    main(sys.argv[1:])
