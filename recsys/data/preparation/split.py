"""Holding out rows of `data.path` for validation and testing."""

import math
from collections.abc import Iterator
from fractions import Fraction
from itertools import takewhile

import numpy as np
import pyarrow as pa

from recsys.data.arrays import floats, runs_backwards
from recsys.data.encoder.fields import Parsed
from recsys.data.encoder.trained_on import TrainedOn
from recsys.data.engine import SpilledTable
from recsys.data.preparation.parsed_log import SHARD_ROWS, ParsedLog
from recsys.data.preparation.scratch import pieces
from recsys.data.preparation.shards import CELL_HASHES
from recsys.data.settings import TIME_SPLITS, DataSettings
from recsys.data.shuffle import permute, random_bits
from recsys.errors import SettingError, require
from recsys.seeding import derive_key

_FEWEST_DISTINCT, _MOST_COPIES = 100, 3


def is_newest_first(log: ParsedLog) -> bool:
    """Whether the log's first rows go back in time."""
    schema = log.schema
    if "time" not in schema.roles:
        return False
    parsed, _ = next(log.chunks("splitting", ()))
    users = parsed[schema.role("user")].indices.to_numpy() if "user" in schema.roles else None
    return runs_backwards(parsed[schema.role("time")].to_numpy(), users)


def split_log(log: ParsedLog) -> None:
    """Fill in the log's `parts` and `split`."""
    settings = log.sources.settings
    if not any(settings.fractions()):
        return
    log.split, rows = settings.chosen_split, log.rows_of_path
    key, cuts = derive_key(settings.split_seed, "split"), _cuts(settings)
    if log.split == "auto":
        # A stable split would hold out whole groups of rows that are equal.
        first = np.sort(np.concatenate([it for it, _ in _cell_hashes(log, min(rows, SHARD_ROWS))]))
        distinct = 1 + np.count_nonzero(np.diff(first))
        is_fair = distinct >= max(_FEWEST_DISTINCT, len(first) / _MOST_COPIES)
        log.split = "stable" if is_fair else "random"
        log.notes += ["Too few rows differ for a split by their cells, so it is random."] * (
            not is_fair
        )
    if log.split in TIME_SPLITS:
        _split_by_time(log, settings)
    elif log.split == "stable":
        for hashes, place in _cell_hashes(log, rows):
            draws = (random_bits(key, hashes) >> 11) / 2**53
            log.parts[place] = sum(draws >= float(cut) for cut in cuts)
    else:
        for piece in pieces(rows):
            places = permute(key, np.arange(piece.start, piece.stop), rows)
            log.parts[piece] = sum(places >= math.floor(cut * rows) for cut in cuts)


def _cell_hashes(log: ParsedLog, stop: int) -> Iterator[tuple[np.ndarray, slice]]:
    return ((it.hashes(CELL_HASHES), it.place) for it in log.shards if it.place.start < stop)


def _cuts(settings: DataSettings) -> tuple[Fraction, Fraction]:
    """Of n ordered rows, the first floor(n * (1 - valid - test)) train and the last test."""
    valid, test = (Fraction(share).limit_denominator(10**9) for share in settings.fractions())
    return 1 - valid - test, 1 - test


def _rows_of_path(log: ParsedLog) -> Iterator[tuple[Parsed, slice]]:
    return takewhile(lambda it: it[1].start < log.rows_of_path, log.chunks("splitting", ()))


def _split_by_time(log: ParsedLog, settings: DataSettings) -> None:
    schema, cuts, by_user = log.schema, _cuts(settings), log.split != "time"
    columns = pa.schema({"position": pa.int64(), "moment": pa.int64(), "owner": pa.string()})
    spilled = SpilledTable(log.resources.scratch / "order.parquet", columns)
    for parsed, at in _rows_of_path(log):
        owners = parsed[schema.role("user")] if by_user else pa.nulls(at.stop - at.start)
        times = parsed[schema.role("time")]
        spilled.append(np.arange(at.start, at.stop), times, owners.cast(pa.string()))
    each = "PARTITION BY owner" if by_user else ""
    part = "(place >= n * $1 // $2)::TINYINT + (place >= n * $3 // $4)::TINYINT"
    values = [*cuts[0].as_integer_ratio(), *cuts[1].as_integer_ratio()]
    if log.split == "leave_one_out":
        part = """CASE WHEN owner = '' OR n <= $1 + $2 THEN 0 WHEN place >= n - $2 THEN 2
            ELSE (place >= n - $1 - $2)::TINYINT END"""
        values = [int(share > 0) for share in settings.fractions()]
    sql = f"""
        SELECT position, part, (place = 0 AND n < {_fewest_rows(settings)}) AS short
        FROM (SELECT *, {part} AS part FROM (
            SELECT position, owner,
                row_number() OVER ({each} ORDER BY moment, position) - 1 AS place,
                {f"count(*) OVER ({each})" if by_user else log.rows_of_path}::HUGEINT AS n
            FROM spilled
        )) WHERE part > 0 OR short
    """
    short = 0
    for batch in spilled.query(sql, *values):
        log.parts[batch["position"].to_numpy()] = batch["part"].to_numpy()
        short += batch["short"].true_count
    if short and log.split == "leave_one_out":
        log.notes.append(
            f"{short:,} users have fewer than {_fewest_rows(settings)} rows. Those all train, so "
            "the metrics leave these users out."
        )


def _fewest_rows(settings: DataSettings) -> int:
    """That a user needs under leave-one-out: one for each split."""
    return 1 + sum(share > 0 for share in settings.fractions())


def held_out_but_trained_on(log: ParsedLog, earlier: TrainedOn) -> np.ndarray | None:
    """The positions of the held-out rows that an earlier run trained on, if that can be told."""
    positions, hashes = [np.zeros(0, np.int64)], [np.zeros(0, np.uint64)]
    for parsed, at in log.chunks("looking for rows that were trained on", ()):
        if len(held_out := np.flatnonzero(log.parts[at])):
            if (its := earlier.hashes_of(parsed)) is None:
                return None
            positions.append(at.start + held_out)
            hashes.append(its[held_out])
    found = np.concatenate(positions)
    return found[earlier.holds(np.concatenate(hashes))] if len(found) else found


def is_too_short(log: ParsedLog) -> bool:
    """Whether a default fraction leaves a split empty, or training or validation one class."""
    settings, parts = log.sources.settings, np.asarray(log.parts)
    if settings.valid_fraction or settings.test_fraction or len(log) > SHARD_ROWS:
        return False
    wanted = [place for place, share in enumerate((1, *settings.fractions())) if share]
    tasks = [it for it in log.schema.label_fields() if it.label and it.label.kind == "binary"]
    chunks = [parsed for parsed, _ in log.chunks("splitting", ())]
    labels = (np.concatenate([floats(it[task]) for it in chunks]) for task in tasks)
    classes = (it[(parts == part) & ~np.isnan(it)] for it in labels for part in {*wanted} - {2})
    return not np.isin(wanted, parts).all() or any(len(np.unique(it)) < 2 for it in classes)


def require_rows_in_each(log: ParsedLog) -> None:
    """Refuse fractions that leave a split empty."""
    settings, counts = log.sources.settings, log.rows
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
            require(log.split != "leave_one_out", "split", log.split, problem)
            problem = (
                f"with data.split={log.split}, the {part} part gets none of the "
                f"{log.rows_of_path:,} rows. Give more data, or other fractions"
            )
            raise SettingError(f"{key}_fraction", share, problem)
