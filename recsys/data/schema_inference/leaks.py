"""Noticing a column that gives the label away."""

from collections.abc import Collection, Sequence
from dataclasses import dataclass

import numpy as np

from recsys.data.arrays import floats, list_lengths
from recsys.data.cells.chunk import BadCells, Chunk
from recsys.data.encoder.fields import convert
from recsys.data.field import Field
from recsys.data.schema import Schema
from recsys.data.schema_inference.survey import Survey
from recsys.data.shuffle import random_bits
from recsys.errors import UserError

_SUSPICIOUS_AUC = 0.99
_ENOUGH_ROWS, _ENOUGH_CERTAIN, _TOY_ROWS = 10, 50, 200
_MOST, _STRAY = 2 / 3, 0.005
_BY_VALUE = ("id", "list", "text")


@dataclass(frozen=True)
class Leak:
    """A column that alone predicts a label too well."""

    column: str
    evidence: str
    is_refused: bool
    """Whether it is a feature only because no setting mentions it, in a log that is no toy."""

    def __str__(self) -> str:
        return f"column {self.column!r} {self.evidence}"

    def warning(self) -> str:
        return f"{self}. Unless it is known when scoring, add it to data.ignore."


def refuse_guessed(leaks: Sequence[Leak], ignored: Sequence[str], is_warm: bool) -> None:
    """Raise an error that names all leaks that nobody has declared."""
    if guessed := [leak for leak in leaks if leak.is_refused]:
        names = ",".join(dict.fromkeys([*ignored, *(leak.column for leak in guessed)]))
        raise UserError(
            f"The {'; '.join(map(str, guessed))}. If that is known only afterwards, the model is "
            f"of no use: set data.ignore=[{names}]{', and leave init_from out' * is_warm}. If it "
            "is known when a row is scored, declare it in data.ids, data.numbers or data.features."
        )


def copies_of_labels(columns: Collection[str], labels: Collection[str], log: Survey) -> list[str]:
    """The columns whose sampled cells are those of a label, in a log that is no toy."""
    copies = [it for it in columns if any(log.sample[it].equals(log.sample[y]) for y in labels)]
    return copies if log.rows >= _TOY_ROWS else []


def find_leaks(schema: Schema, sample: Chunk, rows: int, declared: Collection[str]) -> list[Leak]:
    """The columns that alone tell a label, in a `sample` of a log's `rows` with its side tables."""
    fields = (field for spec in schema.features.values() for field in spec.how.fields)
    usable = [f for f in dict.fromkeys(fields) if f.column in sample.table.column_names]
    found = {}
    for task in schema.label_fields():
        try:
            labels = floats(convert(task, sample, schema.formats))
        except BadCells:
            continue
        chunk, labels = sample.without(np.isnan(labels)), labels[~np.isnan(labels)]
        if len(labels) < 2 * _ENOUGH_ROWS:
            continue
        binary = task.label is not None and task.label.kind == "binary"
        positive = labels > (0.5 if binary else np.median(labels))
        if min(positive.sum(), (~positive).sum()) < _ENOUGH_ROWS:
            continue
        for field in usable:
            is_guessed = field.column in schema.inferred and field.column not in declared
            scores = _scores(field, chunk, schema, positive)
            if field.kind not in _BY_VALUE and auc_of(scores, positive) < 0.5:
                scores = -scores
            auc = auc_of(scores, positive)
            why = f"AUC {auc:.3f}" if auc >= _SUSPICIOUS_AUC else None
            if why := why or (_one_sided(scores, positive) if binary and is_guessed else None):
                why = f"alone gives the label {task.column!r} away ({why})"
                found[field.column] = Leak(field.column, why, is_guessed and rows >= _TOY_ROWS)
    return list(found.values())


def _one_sided(scores: np.ndarray, positive: np.ndarray) -> str | None:
    """An outcome such as a purchase follows only some clicks, but never comes without one."""
    for name, own, ranks in (("positives", positive, scores), ("negatives", ~positive, -scores)):
        top = own[ranks >= np.quantile(ranks[own], 1 - _MOST, method="lower")]
        others = int((~own).sum())
        is_enough = others >= _TOY_ROWS and len(top) >= _ENOUGH_CERTAIN
        if is_enough and (~top).sum() <= _STRAY * min(len(top), others):
            return f"{top.sum() / own.sum():.0%} of the {name} have values that others lack"
    return None


def _scores(field: Field, chunk: Chunk, schema: Schema, positive: np.ndarray) -> np.ndarray:
    try:
        values = convert(field, chunk, schema.formats)
    except BadCells:
        return np.zeros(len(chunk))
    if field.kind == "number":
        return np.nan_to_num(floats(values), nan=-np.inf)
    if field.kind not in _BY_VALUE:
        return np.asarray(chunk.column(field.column).is_valid(), float)
    rows = np.arange(len(chunk))
    if field.kind != "id":
        rows, values = rows.repeat(list_lengths(values)), values.flatten().dictionary_encode()
    # Each half of the rows is scored by the rate that its ids have in the other half. The
    # halves are drawn, since labels may follow any pattern of places.
    codes, half = values.indices.to_numpy(), (random_bits(1, rows) % np.uint64(2)).astype(np.int64)
    size, mean = 2 * len(values.dictionary), positive.mean()
    hits = np.bincount(2 * codes + half, positive[rows], size) + mean
    rates = hits / (np.bincount(2 * codes + half, minlength=size) + 1)
    return np.bincount(rows, rates[2 * codes + 1 - half] - mean, len(chunk))


def auc_of(scores: np.ndarray, positive: np.ndarray) -> float:
    """The area under the ROC curve, with ties counted as half."""
    _, level = np.unique(scores, return_inverse=True)
    hits, misses = np.bincount(level, positive), np.bincount(level, ~positive)
    return float((hits * (np.cumsum(misses) - misses / 2)).sum() / (hits.sum() * misses.sum()))
