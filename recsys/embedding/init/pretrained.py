"""Initial weights from a file."""

import copy
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from recsys.embedding.init.plain import Uniform
from recsys.embedding.init.policy import Init, Region
from recsys.embedding.init.vector_files import VectorFile
from recsys.errors import UserError, require

RowsOf = Callable[[Any], np.ndarray]


@dataclass(frozen=True)
class Pretrained(Init):
    """Vectors from a file: row for row, or matched by raw id."""

    path: str
    """A .npy, .safetensors or .parquet file."""
    key: str | None = None
    """The tensor, or the Parquet list column, that holds the vectors, if the file has several."""
    id_column: str | None = None
    """The Parquet column of raw ids. Without it, the file's rows are the table's."""
    fallback: Init = field(default_factory=Uniform)
    """With `id_column`: the policy for the ids that the file lacks."""

    def __post_init__(self) -> None:
        object.__setattr__(self, "path", str(self.path))
        suffix = Path(self.path).suffix
        formats = (".npy", ".safetensors", ".parquet")
        require(suffix in formats, "path", self.path, f"must end in one of {', '.join(formats)}.")
        require(self.key is None or suffix != ".npy", "key", self.key, "a .npy file has no keys.")
        if self.id_column is None:
            problem = "applies only with id_column; row for row, the file fills the whole table."
            require(self.fallback == Uniform(), "fallback", self.fallback, problem)
        else:
            problem = "needs a .parquet file, with a column of ids and a list column of vectors."
            require(suffix == ".parquet", "id_column", self.id_column, problem)

    def with_vocabulary(self, rows_of: RowsOf) -> "Pretrained":
        """A copy that finds rows with `rows_of(Arrow array of raw ids)`; -1 means not in the table.

        Without one, the ids must be whole numbers, and are the rows themselves.
        """
        bound = copy.copy(self)
        object.__setattr__(bound, "_rows_of", rows_of)
        return bound

    def with_keys(self, keys_of: RowsOf) -> "Pretrained":
        """A copy for a growing table, which knows its ids as `keys_of(Arrow array of raw ids)`."""
        problem = (
            "a growing table's rows stand for no fixed ids. Name the file's column of raw ids."
        )
        require(self.id_column is not None, "init.id_column", None, problem)
        bound = copy.copy(self)
        object.__setattr__(bound, "_keys_of", keys_of)
        return bound

    def of_keys(self, keys: np.ndarray, region: Region, seed: int) -> Tensor:
        weights, (known, vectors) = self.fallback.of_keys(keys, region, seed), self._by_key
        places = np.minimum(np.searchsorted(known, keys), len(known) - 1)
        found = np.flatnonzero(known[places] == keys)
        weights[found] = vectors[places[found], region.cols.start : region.cols.stop]
        return weights

    @cached_property
    def _by_key(self) -> tuple[np.ndarray, Tensor]:
        """The whole file, by ascending key: any of its ids may come up in any step."""
        file = VectorFile(self.path, self.key, self.id_column)
        _, vectors, ids = zip(*file.blocks(range(file.rows)), strict=True)
        every_key = np.concatenate(list(map(vars(self)["_keys_of"], ids)))
        keys, places = np.unique(every_key, return_index=True)
        if len(keys) < file.rows:
            raise UserError(f"Each value of {self.id_column} must occur once in {self.path}.")
        return keys, torch.cat(vectors)[places]

    def check(self, table: str, shape: tuple[int, int]) -> None:
        file = VectorFile(self.path, self.key, self.id_column)
        if file.width != shape[1]:
            raise UserError(
                f"table {table} is {shape[1]} wide, but the vectors in {self.path} have "
                f"{file.width} values. Set tables.{table}.dim={file.width}."
            )
        if self.id_column is None and file.rows != shape[0]:
            raise UserError(
                f"table {table} has {shape[0]} rows, but {self.path} has {file.rows}. Give a file "
                "of that size, or match by raw id with a Parquet file and init.id_column."
            )
        self.fallback.check(table, shape)
        if hasattr(self, "_keys_of"):
            return
        seen = torch.zeros(shape[0], dtype=torch.bool)
        for rows, _ in self._matches(file, range(shape[0])):
            unique, counts = rows.unique(return_counts=True)
            repeated = unique[(counts > 1) | seen[unique]]
            if len(repeated):
                raise UserError(
                    f"{self.path} has several vectors for row {int(repeated[0])} of table {table}. "
                    f"Each value of {self.id_column} must occur once and have a row of its own."
                )
            seen[rows] = True
        if not seen.any():
            raise UserError(
                f"No value of {self.id_column} in {self.path} is an id of table {table}."
            )

    def fill(self, out: Tensor, region: Region, seed: int) -> None:
        if self.id_column is not None:
            self.fallback.fill(out, region, seed)
        if hasattr(self, "_keys_of"):
            return
        for rows, vectors in self._matches(
            VectorFile(self.path, self.key, self.id_column), region.rows
        ):
            values = vectors[:, region.cols.start : region.cols.stop]
            out[(rows - region.rows.start).to(out.device)] = values.to(out)

    def _matches(self, file: VectorFile, wanted: range) -> Iterator[tuple[Tensor, Tensor]]:
        """(table rows, their vectors) for the `wanted` rows that the file has."""
        for start, vectors, ids in file.blocks(
            wanted if self.id_column is None else range(file.rows)
        ):
            if ids is None:
                rows = torch.arange(start, start + len(vectors))
            else:
                rows = torch.tensor(
                    getattr(self, "_rows_of", self._ids_as_rows)(ids), dtype=torch.int64
                )
            keep = (rows >= wanted.start) & (rows < wanted.stop)
            yield rows[keep], vectors[keep]

    def _ids_as_rows(self, ids: Any) -> np.ndarray:
        rows = ids.to_numpy(zero_copy_only=False)
        problem = "must hold whole row numbers, since this table has no vocabulary."
        require(rows.dtype.kind in "iu", "init.id_column", self.id_column, problem)
        return rows
