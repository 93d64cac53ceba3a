"""Reading a matrix from npy, safetensors or Parquet, a block of rows at a time."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from recsys.embedding.init.policy import blocks
from recsys.errors import UserError, suggest

_VALUES_PER_READ = 1 << 22

VectorBlock = tuple[int, Tensor, Any]
"""The first row's number, [rows, width] float32, and the rows' raw ids or None."""


class VectorFile:
    """A file of pretrained vectors, with their ids if it has any."""

    def __init__(self, path: str, key: str | None, id_column: str | None) -> None:
        self.path = self._file = Path(path).expanduser()
        if (
            ":/" in path
        ):  # Imported only then, since a machine that tests kernels lacks what it needs.
            from recsys.storage import copies, resolve_path

            self.path = resolve_path(path)
            self._file = copies.local_file(self.path) if self.path.is_file() else self._file
        self._id_column = id_column
        self._matrix: Any = None
        if not self.path.is_file():
            raise UserError(f"init.path={path}: no such file.")
        with self._reading():
            shape = self._open_parquet(key) if self.path.suffix == ".parquet" else self._open(key)
        if len(shape) != 2 or 0 in shape:
            raise UserError(f"{path} holds the shape {list(shape)}; it must be [rows, width].")
        self.rows, self.width = shape

    def blocks(self, wanted: range) -> Iterator[VectorBlock]:
        """Blocks that cover at least the `wanted` rows of the file."""
        with self._reading():
            for start, vectors, ids in self._read(wanted):
                bad = (~vectors.isfinite()).any(1).nonzero()
                if len(bad):
                    raise self._bad_row(start + int(bad[0]), "has a missing or non-finite value")
                yield start, vectors, ids

    @contextmanager
    def _reading(self) -> Iterator[None]:
        from safetensors import SafetensorError

        try:
            yield
        except UserError:
            raise
        except (OSError, EOFError, ValueError, NotImplementedError, SafetensorError) as error:
            raise UserError(f"{self.path} can't be read as vectors: {error}") from None

    def _open(self, key: str | None) -> tuple[int, ...]:
        if self.path.suffix == ".npy":
            self._matrix = np.load(self._file, mmap_mode="r", allow_pickle=False)
            return tuple(self._matrix.shape)
        from safetensors import safe_open

        file = safe_open(self._file, "pt")
        self._matrix = file.get_slice(self._choose(key, list(file.keys())))
        return tuple(self._matrix.get_shape())

    def _open_parquet(self, key: str | None) -> tuple[int, ...]:
        import pyarrow.parquet as pq

        self._parquet = pq.ParquetFile(self._file)
        schema = self._parquet.schema_arrow
        if self._id_column is not None and self._id_column not in schema.names:
            hint = suggest(self._id_column, schema.names)
            raise UserError(f"init.id_column={self._id_column}: not in {self.path}. {hint}")
        self._column = self._choose(key, [f.name for f in schema if "list" in str(f.type)])
        first = next(self._parquet.iter_batches(1, columns=[self._column]), None)
        width = len(first[0][0].as_py() or ()) if first else 0
        return self._parquet.metadata.num_rows, width

    def _choose(self, key: str | None, names: list[str]) -> str:
        if not names:
            raise UserError(f"{self.path} has no tensor or list column to take vectors from.")
        if key is None and len(names) == 1:
            return names[0]
        if key is None or key not in names:
            hint = suggest(key or "", names)
            raise UserError(f"init.key={key}: must name the vectors in {self.path}. {hint}")
        return key

    def _read(self, wanted: range) -> Iterator[VectorBlock]:
        if self._matrix is None:
            yield from self._read_parquet(wanted)
            return
        for start, stop in blocks(len(wanted), self.width, _VALUES_PER_READ):
            block = self._matrix[wanted.start + start : wanted.start + stop]
            if isinstance(block, np.ndarray):
                block = torch.from_numpy(np.array(block, np.float32))
            yield wanted.start + start, block.float(), None

    def _read_parquet(self, wanted: range) -> Iterator[VectorBlock]:
        import pyarrow.compute as pc

        columns = [self._column] + ([self._id_column] if self._id_column else [])
        start = 0
        for batch in self._parquet.iter_batches(
            1 + _VALUES_PER_READ // self.width, columns=columns
        ):
            if start < wanted.stop and start + len(batch) > wanted.start:
                lists = batch[self._column]
                uneven = np.flatnonzero(
                    pc.list_value_length(lists).fill_null(0).to_numpy() != self.width
                )
                if len(uneven):
                    raise self._bad_row(
                        start + uneven[0], f"must have {self.width} values, as row 0 has"
                    )
                values = np.array(lists.flatten().to_numpy(zero_copy_only=False), np.float32)
                ids = batch[self._id_column] if self._id_column else None
                yield start, torch.from_numpy(values).view(-1, self.width), ids
            start += len(batch)

    def _bad_row(self, row: int, problem: str) -> UserError:
        return UserError(f"{self.path}, row {row}: the vector {problem}.")
