"""A stream's event state as a checkpoint's named tensors, one for each of its files."""

import tempfile
from pathlib import Path
from typing import Any

import numpy as np
import torch

from recsys import distributed
from recsys.checkpoint.load import LocalShards, read_box
from recsys.checkpoint.manifest import Checkpoint
from recsys.data.encoder.encoder import Encoder
from recsys.data.encoder.events.files import read_state, write_state
from recsys.data.stream.events import StreamEvents
from recsys.storage import writing

EVENTS = "events"


def event_parts(events: StreamEvents) -> tuple[dict[str, LocalShards], dict[str, Any]]:
    """Rank 0 writes what all ranks hold, and alone gets the result. All ranks must call."""

    def of_rank_zero() -> tuple[dict[str, LocalShards], dict[str, Any]]:
        with tempfile.TemporaryDirectory(prefix="recsys-") as name, writing(folder := Path(name)):
            stored = write_state(events.stored().transforms.state, folder)
            files = {it.name: np.fromfile(it, np.uint8) for it in sorted(folder.iterdir())}
        parts = {
            f"{EVENTS}.{name}": LocalShards.whole(torch.from_numpy(it))
            for name, it in files.items()
        }
        window = events.encoder.transforms.popularity_window
        return parts, {EVENTS: stored | {"cells": events.cells, "popularity_window": window}}

    return distributed.together(lambda: ({}, {}) if distributed.rank() else of_rank_zero())


def with_events(encoder: Encoder, checkpoint: Checkpoint) -> Encoder:
    """With the event state of this step, where the run is a stream that keeps one."""
    if EVENTS not in checkpoint.values:
        return encoder
    with tempfile.TemporaryDirectory(prefix="recsys-") as name:
        for key in (it for it in checkpoint.tensors if it.startswith(f"{EVENTS}.")):
            content = read_box(checkpoint, key).numpy()
            with writing(path := Path(name, Path(key.removeprefix(f"{EVENTS}.")).name)):
                content.tofile(path)
        state = read_state(encoder.transforms, checkpoint.values[EVENTS], Path(name))
    encoder = encoder.with_state(state)
    encoder.transforms.popularity_window = checkpoint.values[EVENTS]["popularity_window"]
    return encoder
