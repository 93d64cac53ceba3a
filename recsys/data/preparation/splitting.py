"""Which rows of `data.path` are held out."""

import math
from collections.abc import Iterable
from fractions import Fraction
from pathlib import Path

import numpy as np
import pyarrow as pa

from recsys.data.cells.chunk import CHUNK_ROWS
from recsys.data.encode.fields import Parsed, length_of
from recsys.data.engine import SpilledTable
from recsys.data.read.source import Source
from recsys.data.schema import Schema
from recsys.data.settings import PARTS, DataSettings
from recsys.data.shuffle import permute, random_bits
from recsys.errors import SettingError, require
from recsys.seeding import derive_key

_FEWEST_DISTINCT, _MOST_COPIES = 100, 10


def _cuts(settings: DataSettings) -> tuple[Fraction, Fraction]:
    """Of n ordered rows, the first floor(n * (1 - valid - test)) train and the last test."""
    valid, test = (Fraction(share).limit_denominator(10**9) for share in settings.fractions())
    return 1 - valid - test, 1 - test


def split_at_random(parts: np.ndarray, settings: DataSettings) -> None:
    rows, key = len(parts), derive_key(settings.split_seed, "split")
    for start in range(0, rows, CHUNK_ROWS):
        stop = min(start + CHUNK_ROWS, rows)
        places = permute(key, np.arange(start, stop), rows)
        parts[start:stop] = np.digitize(places, [math.floor(c * rows) for c in _cuts(settings)])


def deciding_columns(log: Source, schema: Schema) -> list[str]:
    """For a stable split: all that say which row it is, used or not, and none of its outcome."""
    outcome = {label.column for label in schema.labels.values()} | {schema.roles.get("weight")}
    return [name for name in log.names if name not in outcome | log.index_columns]


def stable_parts(hashes: np.ndarray, settings: DataSettings) -> np.ndarray:
    draws = (random_bits(derive_key(settings.split_seed, "split"), hashes) >> 11) / 2**53
    return np.digitize(draws, [float(cut) for cut in _cuts(settings)]).astype(np.int8)


def can_tell_rows_apart(hashes: np.ndarray) -> bool:
    """Whether a stable split is fair. It would hold out whole groups of rows that are equal."""
    return len(np.unique(hashes)) >= max(_FEWEST_DISTINCT, len(hashes) / _MOST_COPIES)


def runs_backwards(times: np.ndarray, users: np.ndarray | None = None) -> bool:
    """Whether a log lists the newest rows first: each user's, or else all."""
    steps = np.sign(np.diff(times))
    if users is not None and (own := steps[users[1:] == users[:-1]]).any():
        steps = own
    return bool((steps < 0).sum() >= max(2, 20 * (steps > 0).sum()))


def is_too_short(parts: np.ndarray, labels: Iterable[np.ndarray], settings: DataSettings) -> bool:
    """Whether a part has no row, or lacks a class of one of these binary `labels`."""
    wanted = [place for place, share in enumerate((1, *settings.fractions())) if share]
    classes = (it[(parts == part) & ~np.isnan(it)] for it in labels for part in {*wanted} - {2})
    return not np.isin(wanted, parts).all() or any(len(np.unique(it)) < 2 for it in classes)


def split_by_time(
    parts: np.ndarray, settings: DataSettings, schema: Schema, log: Iterable[Parsed], scratch: Path
) -> list[str]:
    """Returns notes for the user."""
    rows, cuts = len(parts), _cuts(settings)
    columns = pa.schema({"position": pa.int64(), "moment": pa.int64(), "owner": pa.string()})
    spilled = SpilledTable(scratch / "order.parquet", columns)
    by_user = settings.chosen_split != "time"
    start = 0
    for parsed in log:
        if start == rows:
            break
        size = length_of(parsed)
        owners = parsed[schema.role("user")] if by_user else pa.nulls(size)
        spilled.append(
            np.arange(start, start + size),
            parsed[schema.role("time")],
            owners.cast(pa.string()),
        )
        start += size
    each = "PARTITION BY owner" if by_user else ""
    part = "(place >= n * $1 // $2)::TINYINT + (place >= n * $3 // $4)::TINYINT"
    values = [*cuts[0].as_integer_ratio(), *cuts[1].as_integer_ratio()]
    if settings.chosen_split == "leave_one_out":
        part = """CASE WHEN owner = '' OR n <= $1 + $2 THEN 0 WHEN place >= n - $2 THEN 2
            ELSE (place >= n - $1 - $2)::TINYINT END"""
        values = [int(share > 0) for share in settings.fractions()]
    sql = f"""
        SELECT position, part, (place = 0 AND n < {_fewest_rows(settings)}) AS short
        FROM (SELECT *, {part} AS part FROM (
            SELECT position, owner,
                row_number() OVER ({each} ORDER BY moment, position) - 1 AS place,
                {f"count(*) OVER ({each})" if by_user else rows}::HUGEINT AS n
            FROM spilled
        )) WHERE part > 0 OR short
    """
    short = 0
    for batch in spilled.query(sql, *values):
        parts[batch["position"].to_numpy()] = batch["part"].to_numpy()
        short += batch["short"].true_count
    note = (
        f"{short:,} users have fewer than {_fewest_rows(settings)} rows. Those all train, so the "
        "metrics leave these users out."
    )
    return [note] if short and settings.chosen_split == "leave_one_out" else []


def _fewest_rows(settings: DataSettings) -> int:
    """That a user needs under leave-one-out: one for each part."""
    return 1 + sum(share > 0 for share in settings.fractions())


def count_parts(parts: np.ndarray) -> dict[str, int]:
    pieces = (parts[start : start + 2**22] for start in range(0, len(parts), 2**22))
    totals = np.sum([np.bincount(piece, minlength=3) for piece in pieces], axis=0)
    return dict(zip(PARTS, totals.tolist(), strict=True))


def require_rows_in_each(counts: dict[str, int], settings: DataSettings, rows: int) -> None:
    valid, test = settings.fractions()
    for part, key, share in (
        ("train", "test", test),
        ("valid", "valid", valid),
        ("test", "test", test),
    ):
        if not counts[part] and (share or part == "train"):
            problem = (
                f"no user has the {_fewest_rows(settings)} rows that it takes. Hold out the latest "
                "rows instead, with data.split=time"
            )
            require(
                settings.chosen_split != "leave_one_out", "split", settings.chosen_split, problem
            )
            problem = (
                f"with data.split={settings.chosen_split}, the {part} part gets none of the "
                f"{rows:,} rows. Give more data, or other fractions"
            )
            raise SettingError(f"{key}_fraction", share, problem)
