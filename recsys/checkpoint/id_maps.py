"""The maps of growing tables as a checkpoint's named tensors."""

import numpy as np
import torch

from recsys.checkpoint.events import with_events
from recsys.checkpoint.load import LocalShards, load_tensors, read_box
from recsys.checkpoint.manifest import Checkpoint
from recsys.data.encoder.encoder import Encoder
from recsys.data.encoder.key_index import KeyIndex
from recsys.growing.growth import WAYS
from recsys.growing.id_maps import IdMaps


def map_key(table: str, name: str) -> str:
    """The name, in a checkpoint, of one array of a growing table's map."""
    return f"maps.{table}.{name}"


def map_parts(maps: IdMaps) -> dict[str, LocalShards]:
    """This rank's live partitions."""
    state = {}
    for table, growth in maps.growths.items():
        state[map_key(table, "entries")] = LocalShards((growth.capacity - 1, 2))
        state[map_key(table, "waiting")] = LocalShards((growth.partitions * growth.buckets, WAYS))
        state[map_key(table, "counters")] = LocalShards((growth.partitions, 8))
    for table, number, held in maps.held():
        growth = maps.growths[table]
        starts = (growth.rows_of(number).start - 1, number * growth.buckets, number)
        for (name, array), start in zip(held._asdict().items(), starts, strict=True):
            state[map_key(table, name)].boxes[start, 0] = torch.from_numpy(array)
    return state


def restore_maps(checkpoint: Checkpoint, maps: IdMaps) -> None:
    """All ranks must call."""
    if maps.growths:
        load_tensors(map_parts(maps), checkpoint)
        maps.loaded()


def stored_entries(checkpoint: Checkpoint, table: str) -> np.ndarray:
    """Read the key and the use of each row of a growing table, after row 0."""
    return read_box(checkpoint, map_key(table, "entries")).numpy()


def trained_encoder(checkpoint: Checkpoint) -> Encoder:
    """It gives the rows that ids had at this step, where the stored one gives keys."""
    encoder = with_events(Encoder.load(checkpoint.encoder_folder), checkpoint)
    growing = encoder.transforms.schema.growing
    grown = {table: KeyIndex.of(stored_entries(checkpoint, table)[:, 0]) for table in growing}
    return encoder.with_grown(grown)
