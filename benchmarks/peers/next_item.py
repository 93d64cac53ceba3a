"""An epoch of SASRec on Amazon Toys, beside RecTools' of the same size, in CPU time on one thread.

Both have one block, one head, 50 events, dropout 0.2, Adam and 128 users in a step. Set
RECSYS_DATA_DIR to the folder that holds the data sets, and give RecTools an environment:

    python -m venv ../rectools
    ../rectools/bin/pip install torch==2.13.0 'rectools[torch]==0.19.0'
    python -m benchmarks.peers.next_item ../rectools/bin/python
"""

import argparse
import contextlib
import io
import os
import subprocess
import tempfile
import time
from pathlib import Path

import torch

from benchmarks.harness import print_table
from recsys.app.training import open_trainer
from recsys.config import build_option, compose

_RECIPE = ["experiment=amazon_toys", "model.dropout=0.2", "trainer.batch_size=849", "device=cpu"]
"""128 users have 849 targets."""
_WARM_UP = 5
LOSSES = {
    "sampled softmax, 256 negatives": ("sampled_softmax", "256"),
    "full softmax": ("softmax", "all"),
}
"""RecTools' name for each, and our `model.negatives`."""


def ours(negatives: str, width: int) -> float:
    settings = [*_RECIPE, f"model.negatives={negatives}", f"embedding_dim={width}"]
    with (
        tempfile.TemporaryDirectory() as scratch,
        contextlib.redirect_stdout(io.StringIO()),
        open_trainer(compose([*settings, f"run_dir={scratch}/run"])) as trainer,
    ):
        step = trainer.step
        for arguments in step.batches(0, _WARM_UP):
            step.take(*arguments)
        start = time.process_time()
        for arguments in step.batches(_WARM_UP, _WARM_UP + (step.steps_per_epoch or 0)):
            step.take(*arguments)
        return time.process_time() - start


def theirs(python: str, loss: str, width: int, steps: int) -> float:
    script = Path(__file__).with_name("rectools_side.py")
    path = build_option("data", "amazon_toys").located().path
    command = [python, *map(str, (script, path, loss, width, steps))]
    one_thread = os.environ | {"OMP_NUM_THREADS": "1"}
    done = subprocess.run(command, env=one_thread, stdout=subprocess.PIPE, text=True, check=True)
    return float(done.stdout.splitlines()[-1])


def main() -> None:
    flags = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    flags.add_argument("python", help="the interpreter that has RecTools")
    flags.add_argument("--width", type=int, default=256)
    flags.add_argument("--steps", type=int, default=5, help="of RecTools' 152, those to time")
    options = flags.parse_args()
    torch.set_num_threads(1)
    rows = []
    for name, (loss, negatives) in LOSSES.items():
        peer = theirs(options.python, loss, options.width, options.steps)
        own = ours(negatives, options.width)
        rows.append({"loss": name, "RecTools": peer, "ours": own, "ratio": peer / own})
    print_table(f"Seconds for an epoch at width {options.width}", rows)


if __name__ == "__main__":
    main()
