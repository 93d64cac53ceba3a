"""An event state in the folder of its encoder."""

from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa

from recsys.data.array_files import read_table, write_table
from recsys.data.encoder.events.counter_runs import CounterRun
from recsys.data.encoder.events.counters import Counters
from recsys.data.encoder.events.state import EventState
from recsys.data.encoder.events.timeline import Timeline
from recsys.data.encoder.id_index import IdIndex
from recsys.data.encoder.mapped_files import MappedFiles
from recsys.data.encoder.transforms import Transforms
from recsys.data.encoder.vocabulary import Vocabulary
from recsys.data.schema import CATALOGS

_ARRAYS = ("offsets", "events", "keys")


def save_state(
    state: EventState, folder: Path, store_ids: Callable[[str, pa.Table, IdIndex], None]
) -> dict[str, Any]:
    """Write a compacted state, and return what the manifest must say of it."""
    assert not state.recent and not any(it.index.added for it in state.catalogs.values())
    for role, catalog in state.catalogs.items():
        store_ids(f"{role}s", catalog.table, catalog.index)
    if state.events is not None:
        np.save(folder / "event-offsets.npy", state.events.offsets)
        np.save(folder / "events.npy", state.events.events)
    for role, table in state.latest.items():
        write_table(table, folder / f"latest-{role}s.arrow")
    for split, tables in state.latest_before.items():
        for role, table in tables.items():
            write_table(table, folder / f"latest-{role}s-before-{split}.arrow")
    runs = state.counters.runs if state.counters else ()
    for place, run in enumerate(runs):
        for name in _ARRAYS:
            np.save(folder / f"counters-{place}-{name}.npy", getattr(run.timeline, name))
    return {
        "latest": list(state.latest),
        "latest_before": list(state.latest_before),
        "counter_runs": [run[1:] for run in runs],
        "horizons": [state.horizon, (state.counters or state).horizon],
    }


def write_state(state: EventState, folder: Path) -> dict[str, Any]:
    """`save_state`, for a folder that holds nothing else."""
    return save_state(state, folder, lambda name, it, _: write_table(it, folder / f"{name}.arrow"))


def read_state(fitted: Transforms, stored: dict[str, Any], folder: Path) -> EventState:
    """Map what `write_state` wrote."""

    def table(name: str) -> pa.Table:
        return read_table(folder / f"{name}.arrow")

    def vocabulary(name: str) -> Vocabulary:
        return Vocabulary(table(name), fitted.schema.reading)

    return load_state(fitted, stored, MappedFiles(), folder, table, vocabulary)


def load_state(
    fitted: Transforms,
    stored: dict[str, Any],
    files: MappedFiles,
    folder: Path,
    table: Callable[[str], pa.Table],
    vocabulary: Callable[[str], Vocabulary],
) -> EventState:
    """Map what `save_state` wrote. The counters are verified now, and the rest where it is read."""
    state = EventState(horizon=stored["horizons"][0])
    if fitted.schema.has_catalogs:
        state.catalogs = {role: vocabulary(f"{role}s") for role in CATALOGS}
        offsets, events = (files.array(folder / f"{it}.npy") for it in ("event-offsets", "events"))
        state.events = Timeline(offsets, events)
        state.latest = {role: table(f"latest-{role}s") for role in stored["latest"]}
        state.latest_before = {
            split: {role: table(f"latest-{role}s-before-{split}") for role in CATALOGS}
            for split in stored["latest_before"]
        }
    if fitted.schema.counters:
        runs = []
        for place, facts in enumerate(stored["counter_runs"]):
            arrays = [files.array(folder / f"counters-{place}-{it}.npy") for it in _ARRAYS]
            files.verify_arrays(*arrays)
            runs.append(CounterRun(Timeline(*arrays), *facts))
        state.counters = Counters(
            fitted.schema, fitted.counter_scalers, runs, stored["horizons"][1]
        )
    return state
