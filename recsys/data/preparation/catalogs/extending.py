"""An encoder that also knows a later file, as if that had been its run's `data.test_path`."""

import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from functools import partial
from itertools import chain
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from recsys.data.array_files import write_arrow
from recsys.data.cells.chunk import Malformed, find_column
from recsys.data.encoder.encoder import Encoder
from recsys.data.encoder.fields import length_of
from recsys.data.encoder.parsing import Parser
from recsys.data.encoder.transforms import Transforms
from recsys.data.encoder.vocabulary import Vocabulary
from recsys.data.field import Field
from recsys.data.preparation.catalogs.interactions import (
    INTERACTION,
    in_pieces,
    interactions_of,
    sort_events,
)
from recsys.data.preparation.catalogs.latest import Log, latest_values
from recsys.data.preparation.catalogs.remembering import Remembered
from recsys.data.preparation.counting import CountedTable, IdCounts, counted, vocabulary_on_disk
from recsys.data.preparation.parsed_log import Resources
from recsys.data.preparation.scratch import array_on_disk
from recsys.data.preparation.shards import Shard, ShardReader, stored_fields
from recsys.data.preparation.split import runs_backwards
from recsys.data.readers.files import find_files
from recsys.data.schema import CATALOGS
from recsys.data.settings import PARTS
from recsys.errors import UserError

_VALID, _TEST = PARTS.index("valid"), PARTS.index("test")


@contextmanager
def extended(encoder: Encoder, file: str | Path, ranks_items: bool) -> Iterator[Encoder]:
    """Its catalogs and events hold the file's too. What it has already is not added again.

    Latest values are worked out only to rank or draw items: those from before the test part.
    """
    stored = encoder.transforms
    if not stored.schema.built_histories:
        raise UserError(
            "--extend-histories: this model has no history that is built from the log, so there "
            "is nothing to extend. Leave the option out."
        )
    described = (ranks_items or stored.schema.negatives > 0) and bool(stored.latest)
    with tempfile.TemporaryDirectory(prefix="recsys-histories-") as folder:
        scratch = Path(folder)
        log = _read(encoder, file, stored.schema.log_fields() if described else [], scratch)
        catalogs = _catalogs(stored, log, scratch)
        fitted = replace(stored, catalogs=catalogs, latest={}, latest_before={})
        tested = ((parsed, np.full(length_of(parsed), _TEST)) for parsed, _ in log())
        interactions = array_on_disk(
            (interactions_of(fitted, *it) for it in tested), INTERACTION, scratch
        )
        old = Remembered(stored, fitted, interactions, scratch)
        step = -1 if runs_backwards(interactions["time"], interactions["user"]) else 1
        both = chain(
            in_pieces(old.interactions), in_pieces(interactions[::step], old.known[::step])
        )
        fitted.events = sort_events(both, len(catalogs["user"]), scratch)
        if described:
            before = old.before(stored.latest_before.get("test", stored.latest))
            before = {role: replace(it, parts=it.parts * 0) for role, it in before.items()}
            [fitted.latest] = latest_values(fitted, log, interactions, before, [_VALID], scratch)
        yield replace(encoder, transforms=fitted)


def _read(encoder: Encoder, file: str | Path, more: list[Field], scratch: Path) -> Log:
    schema = encoder.transforms.schema
    needed = {schema.role(role): f"to know each row's {role}" for role in (*CATALOGS, "time")}
    for name, spec in schema.built_histories.items():
        if spec.positives_only:
            needed[schema.label_fields()[0]] = f"since {name!r} holds only positive rows"
    fields = list(dict.fromkeys([*needed, *more]))
    # Rows that are yet to be scored have no label, and are not positive.
    parser = Parser(schema, fields, may_be_empty=schema.label_fields())
    source = encoder.open(find_files(str(file), "file"), parser.columns)
    for field, reason in needed.items():
        if not find_column(field.column, list(source.all_names())):
            raise UserError(
                f"--extend-histories needs a column {field.column!r} in {file}, {reason}."
            )
    files, names = list[Path](), stored_fields(schema)
    for parsed, _ in parser.read(source, Malformed()):
        batch = pa.record_batch({str(names.index(field)): it for field, it in parsed.items()})
        files.append(write_arrow(scratch / f"{len(files)}.arrow", batch.schema, [batch]))
    if not files:
        raise UserError(f"{file} has no rows.")
    return partial(ShardReader(schema, ()).read, Shard(files, slice(0, None)))


def _catalogs(stored: Transforms, log: Log, scratch: Path) -> dict[str, Vocabulary]:
    tables = {role: CountedTable.of(0, len(catalog)) for role, catalog in stored.catalogs.items()}
    counts = IdCounts(tables, scratch, "own", "added")
    for role, catalog in stored.catalogs.items():
        counts.add(role, catalog.ids, own=catalog.own_counts, added=catalog.counts)
    for parsed, _ in log():
        for role in CATALOGS:
            ids = parsed[stored.schema.role(role)].dictionary
            counts.add(role, ids.filter(pc.not_equal(ids, "")))
    found = counted(tables, counts.files(), None, Resources.within(scratch))
    return {role: vocabulary_on_disk(wanted, scratch) for role, wanted, _ in found}
