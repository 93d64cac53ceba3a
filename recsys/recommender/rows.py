"""Encoded rows as a recommender's requests."""

from collections.abc import Collection, Iterator
from typing import NamedTuple

import numpy as np

from recsys.data.encoder.encoder import Encoder
from recsys.data.encoder.events.timeline import EVENT, FOR_EVER
from recsys.data.encoder.rows import Rows
from recsys.data.encoder.transforms import Transforms
from recsys.data.engine import stable_hash_of
from recsys.recommender.past import Past
from recsys.recommender.ranker import CONTEXT_ROWS
from recsys.recommender.recommender import Recommender
from recsys.recommender.scores import DenseScores, Query


def context_of(encoder: Encoder, rows: Rows) -> tuple[np.ndarray, np.ndarray]:
    """The ranker's [rows, ids] and [rows, numbers] of `data.context`, but for lists.

    An id goes by its hash, since a refit gives it another row.
    """
    fitted, named, form = encoder.transforms, encoder.features.context or (), rows.format
    singles = [key for key, is_bag in zip(form.keys, form.is_bag, strict=True) if not is_bag]
    columns = []
    for name in (it for it in singles if it in named):
        if (table := fitted.schema.table_of(name)) not in fitted.schema.growing:
            found, places = np.unique(rows.records["ids"][:, singles.index(name)], False, True)
            if known := fitted.vocabularies.get(table):
                found = [it and known.index.ids_at([it - 1])[0] for it in found.tolist()]  # type: ignore[assignment]
            hashes = [stable_hash_of(f"{name} {it}") % CONTEXT_ROWS for it in found]
            columns.append(np.array(hashes, np.int64)[places])
    numbers = rows.records["numbers"][:, [name in named for name, _ in fitted.number_columns]]
    return np.array(columns, np.int64).reshape(len(columns), len(rows)).T, numbers


def cutoffs_of(fitted: Transforms, rows: Rows) -> np.ndarray:
    """Only a model that is measured by replay goes by a request's time."""
    if not rows.format.timed:
        return np.full(len(rows), FOR_EVER)
    return rows.records["time"][:, 0] - fitted.schema.label_delay


def requests_of(fitted: Transforms, rows: Rows, unread: Collection[str]) -> np.ndarray:
    """For each row, the first one with the same user, time and context."""
    schema, form, records = fitted.schema, rows.format, rows.records

    def counts(name: str) -> bool:
        spec = schema.features[name.removesuffix(":missing")]
        role = schema.describes(spec) or fitted.follows.get(str(spec.column))
        return name not in unread and role != "item"

    is_bag, keys = np.array(form.is_bag, bool), np.array([*map(counts, form.keys)], bool)
    numbers = records["numbers"][:, [counts(name) for name, _ in fitted.number_columns]]
    columns = [records["user_item"][:, :1], cutoffs_of(fitted, rows)[:, None]]
    columns += [records["ids"][:, keys[~is_bag]], numbers.view(np.int32)]
    is_built = np.array([schema.features[it].how.is_built for it in form.keys], bool)
    if (keys & is_bag & ~is_built).any():
        return np.arange(len(rows))
    columns.append(records["lengths"][:, keys[is_bag]])
    _, firsts, places = np.unique(np.hstack(columns), True, True, axis=0)
    return firsts[places]


def offered_to(fitted: Transforms, query: Query, items: int) -> np.ndarray:
    """The mask of the items that are known by then and, but for `data.repeats`, new to the user."""
    offered, (late, arrivals) = np.ones(items, bool), fitted.late_items
    offered[late] = arrivals < query.cutoff
    if not fitted.schema.repeats:
        offered[query.events["item"]] = False
    return offered


def as_events(items: np.ndarray, time: int) -> np.ndarray:
    """A history that a request gives, of catalog positions, as positive `EVENT`s."""
    events = np.zeros(np.count_nonzero(items >= 0), EVENT)
    events["item"], events["time"], events["positive"] = items[items >= 0], time, True
    return events


class RowScorer(NamedTuple):
    """A recommender for encoded rows. Each call takes the trained retriever's user `vectors`."""

    recommender: Recommender
    encoder: Encoder
    past: Past
    item_vectors: np.ndarray

    def scores(self, rows: Rows, vectors: np.ndarray) -> np.ndarray:
        """[rows, 1]: each row's item's, in a recommendation to its user at its time."""
        fitted, items = self.encoder.transforms, rows.records["user_item"][:, 1].astype(np.int64)
        found = np.zeros((len(rows), 1))
        for own, query in self._queries(rows, vectors, cutoffs_of(fitted, rows)):
            offered = offered_to(fitted, query, self.past.items)
            retrieved = self.recommender.retrieve(self.past, query, offered, 1)
            found[own, 0] = self.recommender.scores(
                self.past, query, retrieved, items[own].clip(-1)
            )
        return found

    def best(
        self, rows: Rows, vectors: np.ndarray, k: int, allowed: np.ndarray | None
    ) -> tuple[np.ndarray, np.ndarray]:
        """[rows, k] items for each row's user after all events, or -1, and their scores."""
        items, scores = np.full((len(rows), k), -1), np.zeros((len(rows), k), np.float32)
        for own, query in self._queries(rows, vectors, np.full(len(rows), FOR_EVER)):
            offered = offered_to(self.encoder.transforms, query, self.past.items)
            offered &= True if allowed is None else allowed
            best, its = self.recommender.best(self.past, query, offered, k)
            items[own, : len(best)], scores[own, : len(best)] = best, its
        return items, scores

    def _queries(
        self, rows: Rows, vectors: np.ndarray, cutoffs: np.ndarray
    ) -> Iterator[tuple[np.ndarray, Query]]:
        """Each distinct one, with its rows."""
        state, (ids, numbers) = self.encoder.transforms.state, context_of(self.encoder, rows)
        users = rows.records["user_item"][:, 0].astype(np.int64)
        same = np.column_stack(
            [cutoffs, users, ids, numbers.view(np.int32), vectors.view(np.int32)]
        )
        _, firsts, places = np.unique(same, True, True, axis=0)
        groups = np.split(np.argsort(places, kind="stable"), np.bincount(places).cumsum())
        for row, own in zip(firsts, groups, strict=False):
            events = state.histories(users[[row]], cutoffs[[row]], FOR_EVER)[1]
            events = events[events["item"] < self.past.items]  # A new item may just have arrived.
            is_untimed = rows.format.timed and cutoffs[row] > FOR_EVER // 2
            cutoff = self.past.present() if is_untimed else cutoffs[row]
            if (read := rows.past) is not None:
                start, length = (it[row] for it in rows.bag(read.key))
                its = read.items.records["user_item"][read.places[start - read.first :][:length], 1]
                if not np.isin(its, events["item"]).all():  # The row has brought its own history.
                    events = as_events(its, self.past.newest(cutoff))
            trained = DenseScores(self.item_vectors @ vectors[row])
            yield own, Query(events, cutoff, trained, ids[row], numbers[row])
