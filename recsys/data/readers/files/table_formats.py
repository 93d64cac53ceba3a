"""Folders whose log says which of their files count: Delta is read, Iceberg and Hudi refused."""

import re
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path
from urllib.parse import unquote

import pyarrow as pa

from recsys.errors import UserError
from recsys.storage.stores import StoreError

DELTA_LOG = "_delta_log"
LOG_FOLDERS = {DELTA_LOG: "Delta", ".hoodie": "Hudi", "metadata": "Iceberg"}
# With these, a file still holds its rows as plain Parquet. The last two may be on and unused.
_READER_FEATURES = {"timestampNtz", "typeWidening", "v2Checkpoint", "vacuumProtocolCheck"}
_READER_FEATURES |= {"variantType", "columnMapping", "deletionVectors"}
_WAY_OUT = "Export its rows as plain Parquet files, and name those."


def logs_above(folder: Path) -> list[Path]:
    """The logs of a table that `folder` is a partition or the `data` folder of."""
    while "=" in folder.name or folder.name == "data":
        folder = folder.parent
        # What lies above the data may be closed to the user.
        with suppress(OSError, StoreError):
            if logs := [folder / name for name in LOG_FOLDERS if _is_log(folder / name)]:
                return logs
    return []


def delta_tables(logs: Iterable[Path]) -> list[Path]:
    """The tables that these folders are the logs of. Those of other formats are refused."""
    logs = list(filter(_is_log, logs))
    tables = [log.parent for log in logs if log.name == DELTA_LOG]
    for log in logs:
        if log.parent not in tables:
            raise UserError(
                f"{log.parent} is an Apache {LOG_FOLDERS[log.name]} table, whose folder also "
                f"holds rows that were deleted or replaced. {_WAY_OUT}"
            )
    return tables


def delta_files(folder: Path) -> dict[Path, dict[str, str]]:
    """The files of the table's latest version, each with its partition values.

    The other columns are given as missing, for files that were written before they were added.
    """
    try:
        from deltalake import DeltaTable
    except ImportError:
        way = "pip install 'recsys[delta]'"
        raise UserError(f"{folder} is a Delta table, which needs a package: {way}") from None
    try:
        # As for the files themselves, the user's endpoint needn't be HTTPS.
        table = DeltaTable(str(folder), storage_options={"allow_http": "true"})
        features = set(table.protocol().reader_features or ())
        unread = sorted(features - _READER_FEATURES)
        if table.metadata().configuration.get("delta.columnMapping.mode", "none") != "none":
            unread.append("column mapping")
        elif "deletionVectors" in features and any(it.num_rows for it in table.deletion_vectors()):
            unread.append("deletion vectors")
        added = pa.table(table.get_add_actions(flatten=True))
        schema = pa.schema(table.schema().to_arrow())
    except Exception as error:  # The library raises plain ones too.
        # A store's address may hold a password, and a request's query a signature.
        cause = re.sub(r"\S*@|\?\S*", "", str(error).strip().partition("\n")[0])
        raise UserError(f"The log of the Delta table {folder} can't be read: {cause}") from None
    if any(re.match(r"/|\w+:/", path) for path in added["path"].to_pylist()):
        unread.append("files in other folders, as a shallow clone does")
    if unread:
        raise UserError(f"The Delta table {folder} uses {' and '.join(unread)}. {_WAY_OUT}")
    names = [field.name for field in schema if not pa.types.is_struct(field.type)]
    keys = [key for key in added.column_names if key.startswith("partition.")]
    files = {}
    for row in added.select(["path", *keys]).to_pylist():
        values = {key.partition(".")[2]: str(row[key]) for key in keys if row[key] is not None}
        files[folder / unquote(row["path"])] = dict.fromkeys(names, "") | values
    return files


def _is_log(folder: Path) -> bool:
    return any(folder.glob("*.metadata.json")) if folder.name == "metadata" else folder.is_dir()
