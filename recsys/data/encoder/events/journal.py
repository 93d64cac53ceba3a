"""Events as Arrow tables: a stream's state takes them, and its deltas hand them to an export."""

import pyarrow as pa

from recsys.data.encoder.events.state import EventState
from recsys.data.encoder.fields import Parsed, plain
from recsys.data.field import Field
from recsys.data.schema import Schema


def event_fields(schema: Schema) -> list[Field]:
    """All that an event state reads of a row."""
    fields = [field for spec in schema.counters.values() for field in spec.how.fields]
    fields += schema.log_fields() if schema.has_catalogs else []
    return list(dict.fromkeys([schema.role("time"), *schema.label_fields(), *fields]))


def table_of(fields: list[Field], parsed: Parsed) -> pa.Table:
    """With a column for each of `event_fields`."""
    return pa.table({str(place): plain(parsed[it]) for place, it in enumerate(fields)})


def take_table(state: EventState, schema: Schema, fields: list[Field], table: pa.Table) -> None:
    """Take all of these events. Their values are the latest, whatever came before them."""
    values = dict(zip(fields, table.to_pydict().values(), strict=True))
    state.take(schema, values, len(table), unless_stored=False)
    state.forget_times_of_values()


def to_bytes(table: pa.Table) -> bytes:
    with pa.ipc.new_stream(sink := pa.BufferOutputStream(), table.schema) as writer:
        writer.write(table.combine_chunks())
    return sink.getvalue().to_pybytes()


def with_stored(state: EventState, schema: Schema, tables: list[bytes]) -> EventState:
    """A state that also holds these events, as if it had been stored with them."""
    state, fields = state.fork(), event_fields(schema)
    for content in tables:
        take_table(state, schema, fields, pa.ipc.open_stream(content).read_all())
    return state.as_stored()
