"""A run's data, prepared or streamed, with its growing tables sized."""

import tempfile
from pathlib import Path
from typing import Any

import numpy as np

from recsys import distributed
from recsys.app.preparing import encoder_of, parent_now, prepared_folder, starting_point
from recsys.app.stored import stored_data
from recsys.checkpoint.identity import require_same
from recsys.config import Config
from recsys.data import Dataset, DataSettings
from recsys.data.cache import digest_of
from recsys.data.declarations import changed_fields
from recsys.data.encoder.encoder import Encoder
from recsys.data.encoder.vocabulary import Carried
from recsys.data.preparation.entry_points import parentage
from recsys.data.preparation.origin import Origin
from recsys.data.stream.fitting import fit_to_first_rows
from recsys.data.stream.stream import Stream
from recsys.errors import SettingError, blame, require
from recsys.growing.growth import Growth
from recsys.storage import writing

_MAY_CHANGE = "data.skip_malformed"
"""In a stream. A checkpoint that has it in its identity keeps it there."""


def open_data(config: Config) -> tuple[Dataset | Stream, dict[str, Growth]]:
    """With how each table grows, if any does. All ranks must call."""
    data: Dataset | Stream
    if isinstance(config.data, DataSettings) and config.data.stream:
        _require_streamable(config, config.data)
        data = _stream(config, config.data)
    else:
        data = Dataset(prepared_folder(config))
    return data, sized_for_growth(config, data)


def sized_for_growth(config: Config, data: Dataset | Stream) -> dict[str, Growth]:
    """Give the growing tables of `data` their capacities, and return how each grows."""
    fitted, growths = data.encoder.transforms, {}
    for name, capacity in fitted.capacities.items():
        admit_after, given = fitted.schema.tables[name].min_count, config.tables.growth_of(name)
        with blame(f"tables.{name}"):
            growths[name] = Growth(**{"capacity": capacity, "admit_after": admit_after, **given})
    data.resize({name: growth.capacity for name, growth in growths.items()})
    return growths


def _require_streamable(config: Config, data: DataSettings) -> None:
    trainer, schedule = config.trainer, config.schedule
    for key, value in changed_fields(config.prepare).items():
        raise SettingError(f"prepare.{key}", value, "a stream is never prepared. Leave it out.")
    problem = "a stream is read once. Set it to 1, or to null."
    require(trainer.epochs in (None, 1), "trainer.epochs", trainer.epochs, problem)
    problem = "nobody knows how long a stream is. Set schedule.decay_steps or trainer.max_steps."
    known = schedule.decay_steps or trainer.max_steps
    decays = schedule.kind in ("cosine", "polynomial")
    require(bool(known) or not decays, "schedule", schedule.kind, problem)
    problem = "needs the number of training rows, which a stream doesn't know."
    require(config.decay_rows is None, "decay_rows", config.decay_rows, problem)
    problem = "a stream holds none of its rows out. Leave it out."
    require(not trainer.refit, "trainer.refit", trainer.refit, problem)
    problem = "a stream's tables forget ids by evicting them. Leave it out."
    require(config.drop_ids_after is None, "drop_ids_after", config.drop_ids_after, problem)
    problem = "in a stream, yours are measured on data.test_path alone. Set that."
    require(
        not config.metrics or data.test_path is not None, "metrics", list(config.metrics), problem
    )
    if getattr(config.model.target, "trained_on", "labels") != "labels":
        problem = "in a stream, a model that ranks all items needs each row's time."
        require(data.time is not None, "data.time", data.time, problem)


def _stream(config: Config, settings: DataSettings) -> Stream:
    """Every rank loads the encoder from files, as it will be when the run continues."""
    files, parts = distributed.on_rank_zero(lambda: _fitted(config, settings))
    with tempfile.TemporaryDirectory(prefix="recsys-") as folder, writing(Path(folder)):
        for name, content in files.items():
            Path(folder, name).write_bytes(content)
        stream = Stream(encoder=Encoder.load(Path(folder)), **parts)
    for batches in stream.held_out(1, distributed.rank(), distributed.world_size()).values():
        distributed.together(lambda: next(iter(batches), None))  # noqa: B023
    return stream


def _fitted(config: Config, settings: DataSettings) -> tuple[dict[str, bytes], dict[str, Any]]:
    with blame("data"):
        origin = Origin.of(settings)
    identity, carried = dict(origin.identity), dict[str, Carried]()
    identity.pop("data.test_path", None)  # It has no say in training, and a stream outlives it.
    identity.pop(_MAY_CHANGE, None)
    if (run := config.run_dir) and (begun := stored_data(run)):
        encoder, then = begun
        identity |= parent_now(config, then) | _side_tables_as_then(identity, then)
        identity |= {key: then[key] for key in then if key == _MAY_CHANGE}
        require_same(run, then, identity)
        description = f"Data: a stream of the files in {origin.located.path}"
    else:
        previous = encoder_of(starting_point(config, {})) if config.init_from else None
        identity |= {"init_from": parentage(previous, None)} if previous else {}
        with blame("data"):
            encoder, carried, description = fit_to_first_rows(
                origin.located, digest_of(identity), previous
            )
    with tempfile.TemporaryDirectory(prefix="recsys-") as folder, writing(Path(folder)):
        encoder.save(Path(folder))
        files = {path.name: path.read_bytes() for path in Path(folder).iterdir()}
    parts = {"settings": origin.located, "identity": identity, "description": description}
    return files, parts | {"carried": carried, "facts": settings.facts(np.zeros(0, np.int8))}


def _side_tables_as_then(now: dict[str, str], then: dict[str, str]) -> dict[str, str]:
    """The checkpoint holds them, so a run of many days can go on after their files have changed."""
    stored = {key: then[key] for key in now if key.startswith("data.joins.") and key in then}
    for key in (key for key in stored if stored[key] != now[key]):
        distributed.warn(
            f"The files of {key} have changed. The run keeps the rows that it began with."
        )
    return stored
