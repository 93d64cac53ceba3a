"""DuckDB, for counting and sorting that may not fit in memory, and for hashing and parsing.

It and Parquet are imported on first use, since a process that answers requests seldom needs them.
"""

from collections.abc import Iterator
from functools import cache
from hashlib import md5
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np
import pyarrow as pa
from xxhash import xxh3_64_intdigest

from recsys.data.short_hashes import of_4_to_8, of_9_to_16

if TYPE_CHECKING:
    import duckdb

MEMORY_LIMIT = "1GB"
# Each thread needs its own share of the memory limit.
_MOST_THREADS = 4
_HASHED_AT_ONCE = 2**14
_WORTH_AN_ARRAY = 256
_OFFLINE = {"autoinstall_known_extensions": False, "autoload_known_extensions": False}


class SpilledTable:
    """Rows written to a scratch file, to be queried once as `spilled`."""

    def __init__(self, file: Path, schema: pa.Schema) -> None:
        from pyarrow import parquet

        self._file = file
        self._schema = schema
        self._writer = parquet.ParquetWriter(
            file, schema, compression="none", use_dictionary=False, write_statistics=False
        )

    def append(self, *columns: pa.Array | pa.ChunkedArray | np.ndarray) -> None:
        self._writer.write_table(pa.table(list(columns), schema=self._schema))

    def query(self, sql: str, *parameters: object) -> Iterator[pa.RecordBatch]:
        import duckdb

        self._writer.close()
        config = {
            "memory_limit": MEMORY_LIMIT,
            "threads": min(pa.cpu_count(), _MOST_THREADS),
            "temp_directory": str(self._file.with_suffix(".spill")),
        }
        # DuckDB would take the brackets or stars of a folder's name for a pattern.
        literal = "".join(f"[{c}]" if c in "[*?" else c for c in str(self._file))
        try:
            with duckdb.connect(config={**config, **_OFFLINE}) as connection:
                connection.execute("SET enable_progress_bar = false")
                connection.read_parquet(literal, hive_partitioning=False).create_view("spilled")
                yield from connection.sql(sql, params=parameters).to_arrow_reader(2**18)
        except duckdb.IOException as error:
            raise OSError(str(error)) from error
        self._file.unlink()


@cache
def _connection() -> "duckdb.DuckDBPyConnection":
    import duckdb

    return duckdb.connect(config={"threads": 1, **_OFFLINE})


def select(sql: str, text: pa.Array, *parameters: object) -> pa.Table:
    """The result of a query over `given`, whose one column is `text`. Rows keep their order."""
    with _connection().cursor() as cursor:
        cursor.register("given", pa.table({"text": text}))
        return cursor.sql(sql, params=parameters).to_arrow_table()


def stable_hash(strings: pa.Array) -> np.ndarray:
    """The last 8 bytes of each string's MD5, as a little-endian uint64."""
    with _connection().cursor() as cursor:
        relation = cursor.from_arrow(pa.table({"id": strings})).project("md5_number_lower(id) AS n")
        return relation.fetchnumpy()["n"].astype(np.uint64)


def stable_hash_of(text: str) -> int:
    """`stable_hash` for one string."""
    return int.from_bytes(md5(text.encode(), usedforsecurity=False).digest()[8:], "little")


def quick_hash(strings: pa.Array) -> np.ndarray:
    """Each string's XXH3-64, far quicker than `stable_hash`. Null counts as empty."""
    hashes = np.empty(len(strings), np.uint64)
    for start in range(0, len(strings), _HASHED_AT_ONCE):
        some = strings.slice(start, _HASHED_AT_ONCE)
        some = (some.fill_null("") if some.null_count else some).cast(pa.large_binary())
        some = some.combine_chunks() if isinstance(some, pa.ChunkedArray) else some
        _hash_into(hashes[start : start + len(some)], some)
    return hashes


def _hash_into(hashes: np.ndarray, strings: pa.LargeBinaryArray) -> None:
    _, offsets, content = strings.buffers()
    bounds = np.frombuffer(offsets, np.int64, len(strings) + 1, 8 * strings.offset)
    lengths, left = np.diff(bounds), np.ones(len(strings), bool)
    for shortest, longest, hash_all in ((4, 8, of_4_to_8), (9, 16, of_9_to_16)):
        chosen = np.flatnonzero((lengths >= shortest) & (lengths <= longest))
        if len(chosen) >= _WORTH_AN_ARRAY:
            rows = slice(len(strings)) if len(chosen) == len(strings) else chosen
            hashes[rows] = hash_all(np.frombuffer(content, np.uint8), bounds[rows], lengths[rows])
            left[rows] = False
    if left.any():
        keys = (strings if left.all() else strings.filter(left)).to_numpy(zero_copy_only=False)
        hashes[left] = np.fromiter(map(xxh3_64_intdigest, keys), np.uint64)
