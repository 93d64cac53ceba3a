"""Noticing a column that gives the label away."""

from collections.abc import Collection, Sequence
from dataclasses import dataclass

import numpy as np
import pyarrow as pa

from recsys.data.cells.chunk import BadCells, Chunk
from recsys.data.encode.fields import convert, floats
from recsys.data.infer.survey import Survey
from recsys.data.schema import Field, Schema, fields_of
from recsys.data.shuffle import random_bits
from recsys.errors import UserError

_SUSPICIOUS_AUC = 0.99
_ENOUGH_ROWS, _ENOUGH_CERTAIN, _TOY_ROWS = 10, 50, 200
_CERTAIN, _COMMONEST = 0.995, 0.7


@dataclass(frozen=True)
class Leak:
    column: str
    evidence: str
    is_refused: bool
    """Whether it is a feature only because no setting mentions it, in a log that is no toy."""

    def __str__(self) -> str:
        return f"column {self.column!r} {self.evidence}"

    def warning(self) -> str:
        return f"{self}. Unless it is known when scoring, add it to data.ignore."


def refuse_guessed(leaks: Sequence[Leak], ignored: Sequence[str]) -> None:
    if guessed := [leak for leak in leaks if leak.is_refused]:
        names = ",".join(dict.fromkeys([*ignored, *(leak.column for leak in guessed)]))
        raise UserError(
            f"The {'; '.join(map(str, guessed))}. A model on that would look good and be of no "
            f"use. Set data.ignore=[{names}]. If it really is known when a row is scored, declare "
            "it in data.ids, data.numbers or data.features."
        )


def find_leaks(schema: Schema, survey: Survey, declared: Collection[str]) -> list[Leak]:
    """The columns of the survey's sample that alone tell a label, or most of its positives."""
    whole = Chunk(pa.table(survey.sample), str, survey.notation)
    fields = (field for spec in schema.features.values() for field in fields_of(spec))
    usable = [f for f in dict.fromkeys(fields) if f.column in survey.sample]
    found = {}
    for task in schema.label_fields():
        try:
            labels = floats(convert(task, whole))
        except BadCells:
            continue
        chunk, labels = whole.without(np.isnan(labels)), labels[~np.isnan(labels)]
        if len(labels) < 2 * _ENOUGH_ROWS:
            continue
        binary = task.label is not None and task.label.kind == "binary"
        positive = labels > (0.5 if binary else np.median(labels))
        if min(positive.sum(), (~positive).sum()) < _ENOUGH_ROWS:
            continue
        for field in usable:
            if evidence := _evidence(field, chunk, positive, binary):
                evidence = f"alone gives the label {task.column!r} away ({evidence})"
                is_guessed = field.column in schema.inferred and field.column not in declared
                found[field.column] = Leak(
                    field.column, evidence, is_guessed and survey.rows >= _TOY_ROWS
                )
    return list(found.values())


def _evidence(field: Field, chunk: Chunk, positive: np.ndarray, binary: bool) -> str | None:
    scores = _scores(field, chunk, positive)
    if field.kind != "id" and auc_of(scores, positive) < 0.5:
        scores = -scores
    if (auc := auc_of(scores, positive)) >= _SUSPICIOUS_AUC:
        return f"AUC {auc:.3f}"
    # An outcome such as a purchase follows only some of the clicks, but never comes without one.
    top = positive[scores >= np.quantile(scores[positive], 0.5, method="higher")]
    is_certain = len(top) >= _ENOUGH_CERTAIN and top.mean() >= _CERTAIN
    if binary and is_certain and positive.mean() < _COMMONEST:
        return f"{top.sum() / positive.sum():.0%} of the positives have values that no negative has"
    return None


def _scores(field: Field, chunk: Chunk, positive: np.ndarray) -> np.ndarray:
    try:
        values = convert(field, chunk)
    except BadCells:
        return np.zeros(len(chunk))
    if field.kind == "id":
        # Each half of the rows is scored by the rate that its ids have in the other half. The
        # halves are drawn, since labels may follow any pattern of places.
        codes = values.indices.to_numpy()
        half = (random_bits(1, np.arange(len(chunk))) % np.uint64(2)).astype(np.int64)
        size = 2 * len(values.dictionary)
        hits = np.bincount(2 * codes + half, positive, size) + positive.mean()
        rates = hits / (np.bincount(2 * codes + half, minlength=size) + 1)
        return rates[2 * codes + 1 - half]
    if field.kind == "number":
        return np.nan_to_num(floats(values), nan=-np.inf)
    return np.asarray(chunk.column(field.column).is_valid(), float)


def auc_of(scores: np.ndarray, positive: np.ndarray) -> float:
    _, level = np.unique(scores, return_inverse=True)
    hits, misses = np.bincount(level, positive), np.bincount(level, ~positive)
    return float((hits * (np.cumsum(misses) - misses / 2)).sum() / (hits.sum() * misses.sum()))
