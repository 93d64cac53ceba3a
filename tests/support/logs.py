"""Writing small logs, and reading back what a model would be given."""

import numpy as np
import pyarrow as pa
from pyarrow import parquet

from recsys.data import Dataset, DataSettings, prepare

NO_SPLIT = {"valid_fraction": 0, "test_fraction": 0}


def write(path, content):
    """Text, bytes, or a dict of columns as Parquet or CSV by the path's suffix."""
    if isinstance(content, dict) and path.suffix == ".parquet":
        parquet.write_table(pa.table(content), path)
    elif isinstance(content, dict):
        rows = [content, *zip(*content.values(), strict=True)]
        cells = (("" if cell is None else str(cell) for cell in row) for row in rows)
        path.write_text("".join(",".join(row) + "\n" for row in cells))
    else:
        path.write_bytes(content if isinstance(content, bytes) else content.encode())
    return str(path)


def prepared(path, previous=None, drop_after=None, **settings):
    """By default the label is `y`, every row trains and every id is kept as it is."""
    defaults = {"label": "y", "min_count": 1, "unknown_rate": 0}
    if not {"split", "valid_fraction", "test_fraction"} & set(settings):
        defaults |= NO_SPLIT
    settings = DataSettings(str(path), **(defaults | settings))
    return Dataset(prepare(settings, previous=previous, drop_after=drop_after, progress=False))


def bags(batch, key):
    jagged = batch.ids[key]
    pieces = jagged.values().split(jagged.lengths().tolist())
    return [piece.tolist() for piece, real in zip(pieces, batch.mask, strict=True) if real]


def decoded(encoder, batch):
    """Each feature's values by row: raw ids (None outside the vocabulary), rows or numbers."""
    columns = {}
    for feature in encoder.features.ids:
        rows = bags(batch, feature.name)
        if feature.table in encoder.transforms.vocabularies:
            raw = [None, *encoder.vocabulary(feature.table).ids.to_pylist()]
            rows = [[raw[row] for row in bag] for bag in rows]
        is_bag = feature.name in encoder.transforms.schema.bags
        columns[feature.name] = rows if is_bag else [bag[0] if bag else () for bag in rows]
    for name, column in zip(encoder.features.numbers, batch.numbers[batch.mask].T, strict=True):
        values = np.round(column.double().numpy(), 4).tolist()
        if encoder.features.numbers.count(name) > 1:
            values = [
                [*v, x] for v, x in zip(columns.get(name, [[]] * len(values)), values, strict=True)
            ]
        columns[name] = values
    for task, column in zip(encoder.features.tasks, batch.labels[batch.mask].T, strict=True):
        columns[task.name] = column.tolist()
    return columns


def contents(dataset, part="train"):
    batch = dataset.loader(part, dataset.rows(part), shuffle=False).batch(0)
    return decoded(dataset.encoder, batch)


def encoded(encoder, source, **options):
    (piece,) = encoder.read(source, **options)
    return decoded(encoder, next(piece.batches(len(piece))))
