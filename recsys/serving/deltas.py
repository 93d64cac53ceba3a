"""What has changed since an export was written: `deltas/`, which `export.every` adds to.

`index.json` names the export, and lists the deltas in order with their checksums. It is replaced
after each one is whole, so a file that it doesn't list counts for nothing.
"""

import io
from collections import defaultdict
from dataclasses import dataclass, field
from pathlib import Path
from typing import NamedTuple

import numpy as np

from recsys.storage import DamagedFileError, Format, atomic_write, checksum, reading, writing

FOLDER = "deltas"
_FORMAT = Format(1)
_INDEX = "index.json"


class Changed(NamedTuple):
    """Some rows of a table, with their new values."""

    rows: np.ndarray
    """Ascending."""
    values: np.ndarray

    def then(self, later: "Changed") -> "Changed":
        rows, firsts = np.unique(np.append(later.rows, self.rows), return_index=True)
        return Changed(rows, np.concatenate([later.values, self.values])[firsts])


@dataclass(frozen=True)
class Delta:
    """What has changed in a model between two publications."""

    dense: dict[str, np.ndarray]
    """The bytes of every dense tensor."""
    graph: bytes
    """Empty where the export has none."""
    tables: dict[str, Changed] = field(default_factory=dict)
    """float32 weights."""
    keys: dict[str, Changed] = field(default_factory=dict)
    """Of the rows of growing tables that were given to other ids."""
    events: list[bytes] = field(default_factory=list)
    """Those that a stream has trained on, as Arrow tables."""

    def then(self, later: "Delta") -> "Delta":
        def merged(old: dict[str, Changed], new: dict[str, Changed]) -> dict[str, Changed]:
            return old | {
                name: old[name].then(it) if name in old else it for name, it in new.items()
            }

        tables, keys = merged(self.tables, later.tables), merged(self.keys, later.keys)
        return Delta(later.dense, later.graph, tables, keys, self.events + later.events)

    def to_bytes(self) -> bytes:
        arrays = {"graph": np.frombuffer(self.graph, np.uint8)}
        arrays |= {f"dense:{name}": array for name, array in self.dense.items()}
        arrays |= {f"events:{n}": np.frombuffer(it, np.uint8) for n, it in enumerate(self.events)}
        for kind, changes in (("tables", self.tables), ("keys", self.keys)):
            for name, (rows, values) in changes.items():
                arrays |= {f"{kind}:{name}": values, f"{kind}_rows:{name}": rows}
        np.savez(content := io.BytesIO(), allow_pickle=False, **arrays)
        return content.getvalue()

    @classmethod
    def from_bytes(cls, content: bytes) -> "Delta":
        arrays: dict[str, dict[str, np.ndarray]] = defaultdict(dict)
        with np.load(io.BytesIO(content), allow_pickle=False) as file:
            for key, array in file.items():
                kind, _, name = key.partition(":")
                arrays[kind][name] = array
        tables, keys = (
            {name: Changed(arrays[f"{kind}_rows"][name], it) for name, it in arrays[kind].items()}
            for kind in ("tables", "keys")
        )
        events = [it.tobytes() for it in arrays["events"].values()]
        return cls(arrays["dense"], arrays["graph"][""].tobytes(), tables, keys, events)


class Listed(NamedTuple):
    """One delta's entry in the index."""

    step: int
    size: int
    checksum: str


@dataclass(frozen=True)
class DeltaIndex:
    """The list of an export's deltas, in order."""

    base: str
    """The identity of the export."""
    deltas: tuple[Listed, ...] = ()

    @classmethod
    def read(cls, export: Path) -> "DeltaIndex":
        stored = _FORMAT.read(export / FOLDER / _INDEX)
        return cls(stored["base"], tuple(Listed(**entry) for entry in stored["deltas"]))

    def write(self, export: Path) -> None:
        content = {"base": self.base, "deltas": [entry._asdict() for entry in self.deltas]}
        _FORMAT.write(export / FOLDER / _INDEX, content, indent=1)

    def added(self, export: Path, step: int, content: bytes) -> "DeltaIndex":
        """Write one more delta, and then the index that lists it."""
        with atomic_write(path := _file(export, len(self.deltas))) as staging, writing(path):
            staging.write_bytes(content)
        longer = DeltaIndex(
            self.base, (*self.deltas, Listed(step, len(content), checksum(content)))
        )
        longer.write(export)
        return longer

    def content(self, export: Path, number: int) -> bytes:
        """Verified."""
        with reading(path := _file(export, number)):
            content = path.read_bytes()
        if checksum(content) != self.deltas[number].checksum:
            raise DamagedFileError(path, "it fails its checksum")
        return content

    def is_all_in(self, export: Path) -> bool:
        """By the files' sizes."""
        try:
            sizes = [_file(export, number).stat().st_size for number in range(len(self.deltas))]
            return self.read(export) == self and sizes == [entry.size for entry in self.deltas]
        except (OSError, DamagedFileError, KeyError, TypeError):
            return False

    def copy(self, export: Path, target: Path) -> None:
        """Bring another copy of the export up to this index."""
        has_some = (target / FOLDER / _INDEX).exists()
        copied = self.read(target) if has_some else DeltaIndex(self.base)
        copied.write(target)
        for number in range(len(copied.deltas), len(self.deltas)):
            copied = copied.added(target, self.deltas[number].step, self.content(export, number))


def _file(export: Path, number: int) -> Path:
    return export / FOLDER / f"{number + 1:06d}.npz"
