"""An encoder whose event state has taken the rows of a later file."""

from collections.abc import Iterable
from dataclasses import replace
from itertools import chain
from pathlib import Path

import numpy as np
import pyarrow as pa

from recsys.data.arrays import runs_backwards
from recsys.data.cells.chunk import Malformed, find_column
from recsys.data.encoder.encoder import Encoder
from recsys.data.encoder.events.timeline import FOR_EVER
from recsys.data.encoder.fields import Parsed, length_of, plain, values_of
from recsys.data.encoder.parsing import Parser
from recsys.data.readers.files import find_files
from recsys.data.settings import SPLITS
from recsys.errors import UserError


def extended(encoder: Encoder, file: str | Path, ranks_items: bool) -> Encoder:
    """As if the file had been its run's `data.test_path`. What it has already isn't added again.

    So users and items keep their latest values from before the test split. To rank or draw items,
    those that have none take their first from the file.
    """
    encoder.files.verify_all()
    schema, state = encoder.transforms.schema, encoder.transforms.state.fork()
    replays = ranks_items and schema.replays
    if not (schema.reads_the_past or replays or encoder.transforms.live_period):
        raise UserError(
            "--extend-histories: this model has no counter and no history that is built from the "
            "log, so there is nothing to extend. Leave the option out."
        )
    latest, state.latest = state.latest_before.get("test", state.latest), {}
    describes = (ranks_items or schema.negatives > 0) and bool(latest)
    chunks = _oldest_first(encoder, file, describes, replays)
    if replays:  # New items join the catalog as they would a server's, since its order breaks ties.
        chunks, item, time = list(chunks), schema.role("item"), schema.role("time")
        ids, times = (pa.concat_arrays([plain(its[it]) for its in chunks]) for it in (item, time))
        state.add_ids({"item": ids.take(np.argsort(times, kind="stable")).unique().to_pylist()})
    for parsed in chunks:
        values, count = values_of(parsed), length_of(parsed)
        state.take(schema, values, count, split=SPLITS.index("test"))
        if describes:
            items = state.catalogs["item"].index.find(parsed[schema.role("item")])
            items[items < len(latest["item"])] = -1
            state.describe(schema, "item", items, values, -parsed[schema.role("time")].to_numpy())
    state.latest, state.latest_before = latest, {}
    fitted = replace(encoder.transforms, state=state.compacted(schema, bounded=False))
    return replace(encoder, transforms=fitted)


def before_file(encoder: Encoder, file: str | Path) -> Encoder:
    """Without the events from the file's first time on. It is the same encoder if it has none."""
    schema, state = encoder.transforms.schema, encoder.transforms.state
    parser = Parser(schema, [time := schema.role("time")], [])
    source = encoder.open(find_files(str(file), "file"), parser.columns)
    chunks = (parsed[time].to_numpy() for parsed, _ in parser.read(source, Malformed()))
    first = min((it.min() for it in chunks if len(it)), default=FOR_EVER)
    return encoder.with_state(state.until(first)) if first <= state.stored_until else encoder


def _oldest_first(
    encoder: Encoder, file: str | Path, describes: bool, replays: bool
) -> Iterable[Parsed]:
    fitted, schema = encoder.transforms, encoder.transforms.schema
    roles = (*fitted.state.catalogs, "time")
    needed = {schema.role(role): f"to know each row's {role}" for role in roles}
    for name, spec in schema.counters.items():
        own = [it for it in spec.how.fields if it.column not in schema.joined]
        needed |= dict.fromkeys([*own, *schema.label_fields()], f"since {name!r} counts it")
    for name, spec in schema.built_histories.items():
        if spec.positives_only:
            needed[schema.label_fields()[0]] = f"since {name!r} holds only positive rows"
    needed |= dict.fromkeys(schema.label_fields()[:1] if replays else (), "to count positive rows")
    more = schema.fields(labels=False) if describes or schema.counters else []
    # Rows that are yet to be scored have no label, and are not positive.
    fields = list(dict.fromkeys([*needed, *more]))
    parser = Parser(schema, fields, fitted.sides, may_be_empty=schema.label_fields())
    source = encoder.open(find_files(str(file), "file"), parser.columns)
    for field, reason in needed.items():
        if not find_column(field.column, list(source.all_names())):
            asker = "A replay" if replays else "--extend-histories"
            raise UserError(f"{asker} needs a column {field.column!r} in {file}, {reason}.")
    chunks = (parsed for parsed, chunk in parser.read(source, Malformed()) if len(chunk))
    if (first := next(chunks, None)) is None:
        raise UserError(f"{file} has no rows.")
    users = first[schema.role("user")].indices.to_numpy() if "user" in roles else None
    if not runs_backwards(np.asarray(first[schema.role("time")]), users):
        return chain([first], chunks)
    return ({field: it[::-1] for field, it in parsed.items()} for parsed in [first, *chunks][::-1])
