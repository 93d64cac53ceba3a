"""The counters that a log gets by default."""

from collections.abc import Mapping, Sequence
from dataclasses import replace

import numpy as np
import pyarrow as pa

from recsys.data.declarations import Feature
from recsys.data.schema import Schema
from recsys.data.schema_inference.sources import Sources
from recsys.data.schema_inference.survey import Survey

_MOST_VALUES, _MOST_CROSSED = 250, 2
_CONVINCING = 5.0
"""In standard errors."""


def default_counters(
    features: dict[str, Feature],
    columns: Sequence[str | None],
    log: Survey | None,
    labels: Sequence[np.ndarray],
) -> dict[str, Feature]:
    """One for each of the user's, session's and item's `columns`, alone and with a telling context.

    `labels` are those of the sample of the `log`.
    """
    names = {it.column: name for name, it in reversed(features.items()) if it.kind == "id"}
    owners = [it for it in dict.fromkeys(columns) if it and it in names]
    groups: list[tuple[str, ...]] = [(column,) for column in owners]
    if log and labels:
        codes = {it: _codes(log.sample[it]) for it in names if it and it in log.sample}
        effects = {it: _effect(codes[it], labels[0]) for it in sorted(codes.keys() - {*owners})}
        telling = sorted((it for it in effects if effects[it]), key=lambda it: -effects[it])
        groups += [
            (owner, context)
            for context in telling[:_MOST_CROSSED]
            for owner in owners
            if _varies_within(codes[context], codes[owner])
        ]
    declared = {frozenset(it.by) for it in features.values()}
    counters = {"_".join([*(names[it] for it in by), "counter"]): by for by in groups}
    return {
        name: Feature("counter", by=by)
        for name, by in counters.items()
        if frozenset(by) not in declared and name not in features
    }


def earlier_counters(
    earlier: Schema, sources: Sources, roles: Mapping[str, str]
) -> dict[str, Feature]:
    """Those of the run that a warm start goes on from, by this log's columns."""
    now = {earlier.roles.get(it): roles[it] for it in ("user", "item") if it in roles}
    return {
        name: replace(
            spec, by=tuple(now.get(it) or sources.column("counters", it) for it in spec.by)
        )
        for name, spec in earlier.counters.items()
    }


def _codes(cells: pa.Array) -> np.ndarray:
    return cells.fill_null("").dictionary_encode().indices.to_numpy().astype(np.int64)


def _effect(codes: np.ndarray, label: np.ndarray) -> float:
    """The rows' worth of the label's variance that a column of few values explains, if it does."""
    codes, label = codes[~np.isnan(label)], label[~np.isnan(label)]
    counts = np.bincount(codes)
    freedom = np.count_nonzero(counts) - 1
    if not (1 <= freedom < _MOST_VALUES and label.var()):
        return 0.0
    squares = np.square(np.bincount(codes, label - label.mean())) / np.maximum(counts, 1)
    excess = float(squares.sum() / label.var() - freedom)
    return excess if excess > _CONVINCING * (2 * freedom) ** 0.5 + _CONVINCING else 0.0


def _varies_within(context: np.ndarray, owners: np.ndarray) -> bool:
    """Or the pair's counter would repeat the owner's."""
    distinct = len(np.unique(owners))
    return len(np.unique(owners << 32 | context)) - distinct > 0.02 * (len(owners) - distinct)
