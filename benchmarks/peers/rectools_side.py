"""Prints the CPU seconds of an epoch of RecTools' SASRec. Runs in RecTools' own environment."""

import sys
import time
from pathlib import Path
from typing import Any

import pandas as pd
from pytorch_lightning import Callback, Trainer
from rectools import Columns
from rectools.dataset import Dataset
from rectools.models import SASRecModel

_WARM_UP = 2
_STEP_ENDS: list[float] = []


class _Clock(Callback):
    def on_train_batch_end(self, *_: Any) -> None:
        _STEP_ENDS.append(time.process_time())  # Not on itself, since the trainer is copied.


def main(path: str, loss: str, width: int, steps: int) -> None:
    """Its batches are padded to one shape, so a few `steps` tell the cost of all."""
    lines = map(str.split, Path(path).read_text().splitlines())
    rows = [(user, item, 1, at) for user, *items in lines for at, item in enumerate(items[:-2])]
    log = pd.DataFrame(rows, columns=Columns.Interactions)
    log[Columns.Datetime] = pd.to_datetime(log[Columns.Datetime], unit="s")
    trainer = Trainer(
        accelerator="cpu",
        max_steps=_WARM_UP + steps,
        callbacks=[_Clock()],
        logger=False,
        enable_checkpointing=False,
        enable_progress_bar=False,
        enable_model_summary=False,
    )
    model = SASRecModel(
        n_blocks=1,
        n_heads=1,
        n_factors=width,
        session_max_len=50,
        batch_size=128,
        loss=loss,
        n_negatives=256,
        get_trainer_func=lambda: trainer,
    )
    model.fit(Dataset.construct(log))
    a_step = (_STEP_ENDS[-1] - _STEP_ENDS[_WARM_UP - 1]) / (len(_STEP_ENDS) - _WARM_UP)
    print(a_step * len(model.data_preparator.get_dataloader_train()))


if __name__ == "__main__":
    main(sys.argv[1], sys.argv[2], *map(int, sys.argv[3:]))
