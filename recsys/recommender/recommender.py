"""Retrievers whose candidates a ranker orders, or one retriever alone, and their stored form."""

import io
import json
import zipfile
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, fields, replace
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from recsys.recommender.past import Past
from recsys.recommender.ranker import Ranker, counter_inputs, retriever_inputs
from recsys.recommender.retrievers import RETRIEVERS, Ease, Retriever
from recsys.recommender.scores import Query, Scores
from recsys.storage import DamagedFileError, Format
from recsys.storage.formats import reading

FORMAT, FILE = Format(1), "recommender.npz"
TRAINED, FINAL, CANDIDATES = "trained", "final", "candidates"
"""Among the stages: the trained retriever, the list that is served, and what its ranker orders."""

Retrieved = dict[str, tuple[Scores, np.ndarray]]
"""By stage: its scores, and its best items."""


class Inputs(NamedTuple):
    """What the ranker reads of one request."""

    items: np.ndarray
    """float32 [candidates, inputs]: each retriever's, and then the counters."""
    request: np.ndarray
    ids: np.ndarray


@dataclass(frozen=True)
class Recommender:
    """Lists items for one request at a time. Training, evaluation and serving all call it."""

    retrievers: Mapping[str, Retriever]
    stages: Sequence[str]
    """Those in use, of `TRAINED` and the `retrievers`. Without a ranker, there is one."""
    ranker: Ranker | None = None
    candidates: int = 64
    """From each retriever."""
    windows: Sequence[float] = ()
    facts: Mapping[str, Any] = field(default_factory=dict)
    """What its run says of it."""

    def retrieve(self, past: Past, query: Query, offered: np.ndarray, k: int = 0) -> Retrieved:
        """Each stage's scores, and its best `candidates` or `k` among the `offered` items."""
        found = {}
        for name in self.stages:
            scores = query.trained if name == TRAINED else self.retrievers[name].scores(past, query)
            assert scores is not None
            found[name] = scores, scores.best(offered, max(k, self.candidates * bool(self.ranker)))
        return found

    def inputs(self, past: Past, query: Query, retrieved: Retrieved, items: np.ndarray) -> Inputs:
        most = self.candidates
        blocks = [retriever_inputs(it, best[:most], items, most) for it, best in retrieved.values()]
        counters, request = counter_inputs(past, query, items, self.windows)
        columns = np.concatenate([*blocks, counters], dtype=np.float32)
        return Inputs(columns.T, request.astype(np.float32), query.ids)

    def scores(
        self, past: Past, query: Query, retrieved: Retrieved, items: np.ndarray
    ) -> np.ndarray:
        """The final scores of any items, as float32."""
        if self.ranker is None:
            return retrieved[self.stages[0]][0].of(items).astype(np.float32)
        return self.ranker.logits(*self.inputs(past, query, retrieved, items))

    def best(
        self, past: Past, query: Query, offered: np.ndarray, k: int
    ) -> tuple[np.ndarray, np.ndarray]:
        """The best `k` of the `offered` items, and their scores."""
        return self._ordered(past, query, self.retrieve(past, query, offered, k), offered, k)

    def _ordered(
        self, past: Past, query: Query, retrieved: Retrieved, offered: np.ndarray, k: int
    ) -> tuple[np.ndarray, np.ndarray]:
        """Too few candidates are topped up with the commonest items."""
        items = merged([best for _, best in retrieved.values()])
        if len(items) < k:
            spare = np.flatnonzero(offered)[: k + len(items)]
            items = merged([items, np.setdiff1d(spare, items)[: k - len(items)]])
        scores = self.scores(past, query, retrieved, items)
        order = np.argsort(-scores, kind="stable")[:k]
        return items[order], scores[order]

    def lists(self, past: Past, query: Query, offered: np.ndarray, k: int) -> dict[str, np.ndarray]:
        """The `FINAL` list, the ranker's `CANDIDATES`, and each stage's list, also if left out."""
        stages = [TRAINED] * (query.trained is not None) + list(self.retrievers)
        every = replace(self, stages=stages).retrieve(past, query, offered, k)
        used = {name: every[name] for name in self.stages}
        found = {FINAL: self._ordered(past, query, used, offered, k)[0]}
        found |= {name: best[:k] for name, (_, best) in every.items() if len(every) > 1}
        return found | (
            {CANDIDATES: merged([it for _, it in used.values()])} if self.ranker else {}
        )

    def served(self) -> "Recommender":
        """Without the retrievers that were left out."""
        kept = {name: it for name, it in self.retrievers.items() if name in self.stages}
        return replace(self, retrievers=kept)

    def settings(self) -> dict[str, dict[str, float]]:
        """Of each retriever."""
        return {
            name: {key.name: getattr(it, key.name) for key in fields(it) if key.repr}
            for name, it in self.retrievers.items()
        }

    def to_bytes(self) -> bytes:
        """An archive of NumPy's, with no pickle."""
        said = {it: getattr(self, it) for it in ("stages", "candidates", "windows", "facts")}
        text = json.dumps({"format": FORMAT.version, "retrievers": self.settings(), **said})
        groups = {name: it.solved for name, it in self.retrievers.items() if isinstance(it, Ease)}
        named = groups | {"ranker": self.ranker.weights if self.ranker else {}}
        arrays: dict[str, Any] = {f"{a}.{b}": it for a in named for b, it in named[a].items()}
        np.savez(content := io.BytesIO(), json=np.frombuffer(text.encode(), np.uint8), **arrays)
        return content.getvalue()

    @classmethod
    def read(cls, path: Path) -> "Recommender":
        with reading(path):
            content = path.read_bytes()
        try:
            arrays = dict(np.load(io.BytesIO(content)))
            stored = FORMAT.current(json.loads(arrays.pop("json").tobytes()), path)
        except (zipfile.BadZipFile, ValueError, KeyError, EOFError, OSError) as error:
            raise DamagedFileError(path, str(error)) from None
        groups: dict[str, dict[str, np.ndarray]] = {}
        for key, array in arrays.items():
            groups.setdefault(key.partition(".")[0], {})[key.partition(".")[2]] = array
        retrievers = {
            name: RETRIEVERS[name](**its | ({"solved": groups[name]} if name in groups else {}))
            for name, its in stored["retrievers"].items()
        }
        ranker = Ranker(groups["ranker"]) if "ranker" in groups else None
        said = (stored[it] for it in ("candidates", "windows", "facts"))
        return cls(retrievers, stored["stages"], ranker, *said)


def merged(lists: Sequence[np.ndarray]) -> np.ndarray:
    """Their items once each, ascending."""
    items = np.sort(np.concatenate(lists))
    return items[np.append(True, items[1:] != items[:-1])[: len(items)]]
