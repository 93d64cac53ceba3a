"""One pass over a source: an even sample of its rows as text, and what a sample can't show."""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from recsys.data.cells.chunk import BadCells, Malformed, Notation
from recsys.data.cells.values import is_list, text
from recsys.data.prefetch import ahead
from recsys.data.read.source import Source
from recsys.data.shuffle import random_bits
from recsys.errors import UserError

_SAMPLE_ROWS = 30_000
_SAMPLE_CELLS = 2_000_000


@dataclass(frozen=True)
class Survey:
    rows: int
    sample: dict[str, pa.Array]
    """Trimmed strings in the source's order, null where missing; lists are joined by `|`."""
    positions: np.ndarray
    """The row that each sampled one is."""
    constant: set[str]
    """The columns that hold one value in all rows, sampled or not."""
    listed: set[str]
    """The columns that are stored as lists."""
    notation: Notation


def survey(
    source: Source,
    columns: list[str],
    malformed: Malformed,
    whole: bool = True,
    advance: Callable[[float], None] = lambda share: None,
) -> Survey:
    """Without `whole`, only the first chunk is read."""
    most = max(500, min(_SAMPLE_ROWS, _SAMPLE_CELLS // len(columns)))
    values: dict[str, set[str | None]] = {name: set() for name in columns}
    listed: set[str] = set()
    sample = pa.table({name: pa.array([], pa.string()) for name in columns})
    positions = np.zeros(0, np.int64)
    rows, threshold, hint = 0, 2**64 - 1, None
    chunks = source.chunks(columns, malformed, advance)
    for chunk in ahead(chunks) if whole else chunks:
        hint = hint or chunk.notation.decimal_hint
        listed |= {name for name in columns if is_list(chunk.table[name].type)}
        for name, seen in values.items():
            if len(seen) < 2:
                seen.update(pc.unique(_as_text(chunk.column(name), chunk.notation))[:2].to_pylist())
        here = np.arange(rows, rows + len(chunk))
        rows += len(chunk)
        # A row is sampled when its random draw is among the lowest so far.
        draws = random_bits(0, np.concatenate([positions, here]))
        if len(draws) > most:
            threshold = min(threshold, int(np.partition(draws, most - 1)[most - 1]))
        old, new = np.split(draws <= threshold, [len(positions)])
        chosen = chunk.without(~new)
        texts = pa.table({name: _as_text(chosen.column(name), chunk.notation) for name in columns})
        sample = pa.concat_tables([sample.filter(old), texts]).combine_chunks()
        positions = np.concatenate([positions[old], here[new]])
        if not whole:
            break
    if not rows:
        skipped = f" that can be read. {malformed.example}" if malformed.count else "."
        raise UserError(f"{source.path} holds no rows{skipped}")
    return Survey(
        rows,
        {name: sample[name].combine_chunks() for name in columns},
        positions,
        {name for name, seen in values.items() if len(seen) < 2},
        listed,
        Notation(source.reading, hint, elsewhere=source.spellings),
    )


def _as_text(cells: pa.Array, notation: Notation) -> pa.Array:
    try:
        if is_list(cells.type):
            cells = pc.binary_join(cells.cast(pa.list_(pa.string())), "|")
        elif pa.types.is_floating(cells.type):
            # Arrow writes large whole floats with an exponent, which hides that they are whole.
            values = cells.cast(pa.float64()).to_numpy(zero_copy_only=False)
            whole = (values == np.floor(values)) & (np.abs(values) < 2**63)
            integers = pa.array(np.where(whole, values, 0).astype(np.int64)).cast(pa.string())
            cells = pc.if_else(whole, integers, cells.cast(pa.string()))
        return text(cells, notation)
    except (BadCells, pa.ArrowException):
        return pa.nulls(len(cells), pa.string())
