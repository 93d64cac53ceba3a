"""The folder of `--served`: a row for each item that was scored or recommended.

An answer only joins a queue, which another thread writes.
"""

import logging
import secrets
import threading
import time
from collections.abc import Iterator, Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from pydantic_core import to_json

from recsys.data.cells.chunk import find_column
from recsys.data.schema import CATALOGS
from recsys.errors import UserError
from recsys.serving.live import REQUEST_ID
from recsys.serving.served import Served
from recsys.serving.server.journal import Journal
from recsys.serving.server.metrics import ServerMetrics
from recsys.storage import writing

_FILE_SECONDS = 10.0
_MOST_WAITING_BYTES = 2**26
_OWN_BYTES = 200
"""About what the log's own columns take in a row."""

log = logging.getLogger(__name__)


class Answer(NamedTuple):
    """One list, as it was answered."""

    context: Mapping[str, Any]
    rows: list[dict[str, Any]]
    scores: Mapping[str, np.ndarray]
    """[rows] under each name."""


class ServedLog:
    """One worker's queue for the folder, which all workers append to."""

    def __init__(self, folder: Path, metrics: ServerMetrics) -> None:
        with writing(folder):
            self._journal = Journal(folder, "served", _FILE_SECONDS)
        self._metrics, self._lock, self._problem = metrics, threading.Lock(), ""
        self._writing = threading.Lock()
        self._waiting: list[tuple[Answer, dict[str, Any], Served, int]] = []
        self._bytes = 0

    def keep(self, answer: Answer, model: Served, route: str, identities: Mapping[str, str]) -> str:
        """Return the request's id: the context's own, or a new one. `model` spells the ids."""
        given = answer.context.get(REQUEST_ID)
        request_id = f"r{secrets.token_hex(12)}" if given is None else str(given)
        about = {"at": round(time.time(), 3), "route": route, **identities}
        own = {f"served_{name}": it for name, it in about.items()}
        size = len(to_json(answer.rows))
        size += len(answer.rows) * (len(to_json(answer.context)) + _OWN_BYTES)
        with self._lock:
            if self._bytes >= _MOST_WAITING_BYTES:
                self._metrics.served.labels("lost").inc(len(answer.rows))
            elif answer.rows:
                self._waiting.append((answer, {REQUEST_ID: request_id} | own, model, size))
                self._bytes += size
        return request_id

    def poll(self, last: bool = False) -> None:
        """Write what waits, and seal a file that is due. What can't be written waits on."""
        try:
            with self._writing:
                if batch := self._waiting[:]:
                    with self._journal.locked() as end:
                        self._journal.append(end, (row for it in batch for row in _rows(*it[:3])))
                    with self._lock:
                        del self._waiting[: len(batch)]
                        self._bytes -= sum(it[3] for it in batch)
                    self._metrics.served.labels("kept").inc(sum(len(it[0].rows) for it in batch))
                self._journal.seal(now=last)
            self._problem = ""
        except Exception as error:
            if self._problem != repr(error) or last:
                log.error("Could not write to %s: %a", self._journal.folder, repr(error))
            self._problem = repr(error)


def _rows(answer: Answer, own: dict[str, Any], model: Served) -> Iterator[dict[str, Any]]:
    """Under the log's names, and with users and items spelled as events have them."""
    schema, known = model.encoder.transforms.schema, [*{*model.encoder.log_columns, *model.inputs}]
    ids = {schema.roles[it]: schema.role(it) for it in CATALOGS if it in schema.roles}

    def columns_of(rows: list[Any]) -> dict[str, list[Any]]:
        columns = {}
        for name in dict.fromkeys(name for row in rows for name in row):
            column = name if name in known else find_column(name, known) or name
            cells = [row.get(name) for row in rows]
            if column in ids:
                with suppress(UserError):  # No feature reads it, or the request had been refused.
                    cells = [it or None for it in model.live.parser.cells(ids[column], cells, name)]
            columns[column] = cells
        return columns

    shared = {name: cell for name, (cell,) in columns_of([answer.context]).items()} | own
    columns = columns_of(answer.rows) | {"served_place": [*range(1, len(answer.rows) + 1)]}
    columns |= {f"served_{name}": its.tolist() for name, its in answer.scores.items()}
    for cells in zip(*columns.values(), strict=True):
        yield shared | dict(zip(columns, cells, strict=True))
