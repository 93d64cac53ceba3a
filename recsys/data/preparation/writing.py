"""Encoding the staged log into the files that the loader maps."""

from collections import Counter
from collections.abc import Iterable, Iterator
from contextlib import ExitStack
from pathlib import Path

import numpy as np

from recsys.data.encode.fields import Parsed
from recsys.data.encode.negatives import DrawnNegatives
from recsys.data.encode.scaling import Moments
from recsys.data.encode.transforms import Transforms
from recsys.data.preparation.hidden_events import HiddenEvents
from recsys.data.preparation.pieces.files import Facts, PieceWriter, reading_piece
from recsys.data.preparation.pieces.parsed import SpanRows
from recsys.data.preparation.staging import Staged
from recsys.data.schema import BAG_KINDS
from recsys.data.settings import PARTS
from recsys.errors import UserError
from recsys.features import Features, IdFeature, Table, Task


class RowSummary:
    """What the encoded rows came to."""

    def __init__(self, fitted: Transforms) -> None:
        self._fitted = fitted
        specs = fitted.schema.id_features
        self._bags = [name for name, spec in specs.items() if spec.kind in BAG_KINDS]
        self._labels = {(part, task): Moments() for part in PARTS for task in fitted.schema.tasks}
        self._weights = dict.fromkeys(PARTS, 0.0)
        self._ids: Counter[str] = Counter()
        self._longest: Counter[str] = Counter()
        self.rows: Counter[str] = Counter()

    def add(self, part: str, records: np.ndarray) -> None:
        self.rows[part] += len(records)
        self._weights[part] += float(records["weight"].sum())
        for task, labels in zip(self._fitted.schema.tasks, records["labels"].T, strict=True):
            self._labels[part, task].add(labels[~np.isnan(labels)].astype(np.float64))
        for name, lengths in zip(self._bags, records["lengths"].T, strict=True):
            self._ids[name] += int(lengths.sum()) if part == "train" else 0
            self._longest[name] = max(self._longest[name], int(lengths.max(initial=1)))

    def check(self) -> None:
        for (part, task), moments in self._labels.items():
            label = self._fitted.schema.tasks[task]
            if part == "train" and not moments.count:
                raise UserError(f"No row of the train part has a label in column {label.column!r}.")
            if not moments.count or moments.squares > 1e-9 * moments.mean**2:
                continue
            if self._fitted.schema.negatives and moments.mean:
                raise UserError(
                    f"data.negatives: every user of the {part} part has met every item, so there "
                    "is none to draw."
                )
            some = "labelled " * (moments.count < self.rows[part])
            start = f"All {moments.count:,} {some}rows of the {part} part have"
            if label.kind == "binary" and part != "test":
                rule = label.positive if label.at_least is None else f">= {label.at_least:g}"
                way = "" if part == "train" else " Hold out more rows."
                if part == "train" and moments.mean and self._fitted.schema.has_catalogs:
                    way = " For a log of interactions alone, set data.label=null and ignore it."
                raise UserError(
                    f"{start} a {'positive' if moments.mean else 'negative'} label in column "
                    f"{label.column!r}{f' (positive is {rule!r})' if rule else ''}, and both "
                    f"classes are needed.{way}"
                )
            if part == "train":
                raise UserError(f"{start} the label {moments.mean:g} in column {label.column!r}.")
        for part, weight in self._weights.items():
            if self.rows[part] and not weight:
                raise UserError(f"Every row of the {part} part has weight 0. Check data.weight.")

    def notes_on_labels(self) -> list[str]:
        total, kept = self.rows["train"], self._fitted.schema.negatives_kept
        if count := self._fitted.schema.negatives:
            sizes = ", ".join(f"{self.rows[part]:,} {part}" for part in PARTS if self.rows[part])
            columns = ", ".join(self._fitted.item_columns) or "no other column"
            return [
                f"With {count} drawn for each positive, there are {sizes} rows.",
                f"A drawn item brings what is joined on it, and of the log: {columns}.",
            ]
        if kept < 1:
            (task,) = self.features().tasks
            return [
                f"data.path has {100 * kept:g}% of the negatives, so {task.label_mean:.2%} "
                f"positives stand for {100 * task.base_rate:.3g}%. Scores and metrics allow for it."
            ]
        return [
            f"{moments.count:,} of the {total:,} training rows have a label for {task!r}. "
            "The others count for the other tasks alone."
            for (part, task), moments in self._labels.items()
            if part == "train" and moments.count < total
        ]

    def warnings(self) -> list[str]:
        return [
            f"all rows of the test part have the same label {task!r}, so it has no AUC."
            for task, label in self._fitted.schema.tasks.items()
            for moments in [self._labels["test", task]]
            if label.kind == "binary" and moments.count and moments.mean in (0, 1)
        ]

    def starved_keys(self, rate: float, counted: int) -> list[int]:
        """The id features, by position, whose table shows row 0 less often than `rate`.

        The vocabularies were `counted` on so many rows, of which these may be only some.
        """
        schema, vocabularies = self._fitted.schema, self._fitted.vocabularies
        keys = []
        for place, name in enumerate(schema.id_features):
            table = schema.table_of(name)
            # In an interaction log the item is the label, which must stay as it is.
            is_label = not schema.tasks and name == schema.feature_of("item")
            sharing = [
                other
                for other, spec in schema.id_features.items()
                if schema.table_of(other) == table and (spec.column or spec.columns)
            ]
            if is_label or name not in sharing:
                continue
            total: float = sum(self._ids.get(other, self.rows["train"]) for other in sharing)
            total *= counted / self.rows["train"]
            # In time, a growing table admits the rare ids too.
            if table in schema.growing or (
                table in vocabularies
                and total - vocabularies[table].own_counts.sum() < rate * total
            ):
                keys.append(place)
        return keys

    def agrees_with(self, then: Features) -> bool:
        """Whether these look like the training rows that gave `then`."""
        ours, theirs = (
            [task.label_mean for task in it.tasks] + [feature.mean_length for feature in it.ids]
            for it in (self.features(), then)
        )
        return bool(np.allclose(ours, theirs, rtol=1e-9, atol=1e-12))

    def features(self) -> Features:
        fitted, schema = self._fitted, self._fitted.schema
        ids = [
            IdFeature(
                name,
                schema.table_of(name),
                mean_length=self._ids[name] / self.rows["train"] if name in self._bags else 1.0,
                max_length=spec.max_length or self._longest.get(name, 1),
                history_of=spec.of,
                describes=schema.describes(spec),
            )
            for name, spec in schema.id_features.items()
        ]
        tasks = [
            Task(task, label.kind, label.weight, moments.mean, moments.std, schema.negatives_kept)
            for task, label in schema.tasks.items()
            for moments in [self._labels["train", task]]
        ]
        described = [schema.describes(spec) for _, spec in fitted.number_columns]
        return Features(
            tables=tuple(
                Table(n, fitted.table_rows(n), t.pooling, t.kind == "growing")
                for n, t in schema.tables.items()
            ),
            ids=tuple(ids),
            numbers=tuple(name for name, _ in fitted.number_columns),
            tasks=tuple(tasks),
            weighted=fitted.row_format.weighted,
            user=schema.feature_of("user"),
            item=schema.feature_of("item"),
            group=schema.roles.get("group"),
            user_numbers=tuple(i for i, role in enumerate(described) if role == "user"),
            item_numbers=tuple(i for i, role in enumerate(described) if role == "item"),
            former_names=schema.former_names,
            revision=schema.revision,
            sequence=schema.sequence,
            timed=bool(schema.sequence and not schema.reading.format),
        )


def write_rows(fitted: Transforms, staged: Staged, folder: Path) -> RowSummary:
    """Jobs encode the rows, and this process puts their files together."""
    summary, form = RowSummary(fitted), fitted.row_format
    written = 0
    with ExitStack() as stack:
        others = ("values", "weights", *["train-times"] * bool(fitted.schema.sequence))
        files = {
            name: stack.enter_context((folder / f"{name}.bin").open("wb"))
            for name in (*PARTS, *others)
        }
        encoder = _SpanEncoder(fitted, staged.rows_of_path, HiddenEvents.of(fitted, staged.split))
        chosen = staged.written
        masks = None if chosen is None else (np.array(chosen[it]) for it in staged.places())
        for file, facts in staged.make("encoding", encoder.encode, masks):
            with reading_piece(file) as piece:
                for part in PARTS:
                    for records in piece.arrays(part, form.dtype):
                        records["starts"] += written
                        files[part].write(records.view(np.uint8).data)
                        summary.add(part, records)
                for name in others:
                    files[name].writelines(it.data for it in piece.arrays(name, np.uint8))
            written += facts["values"]
    return summary


class _SpanEncoder:
    def __init__(self, fitted: Transforms, rows_of_path: int, hidden: HiddenEvents | None) -> None:
        self._fitted, self._rows_of_path, self._hidden = fitted, rows_of_path, hidden
        self._drawers = [DrawnNegatives(fitted, it) for it in PARTS if fitted.schema.negatives]
        fitted.build_lookups()

    def encode(self, span: SpanRows, chosen: np.ndarray | None, writer: PieceWriter) -> Facts:
        fitted, written, done = self._fitted, 0, span.span.start
        for parsed, parts in self._with_negatives(self._visible(span, chosen)):
            training = parts == 0 if fitted.schema.hides_held_out else None
            rows = fitted.encode(parsed, training=training)[0]
            if fitted.schema.sequence:
                writer.add("train-times", parsed[fitted.schema.role("time")].to_numpy()[parts == 0])
            if (kept := fitted.schema.negatives_kept) < 1:
                # Metrics are those of the whole log. Training shifts its logits instead.
                of_path = np.arange(done, done + len(parts)) < self._rows_of_path
                sampled = of_path & (parts > 0) & (rows.records["labels"][:, 0] == 0)
                rows.records["weight"][sampled] /= kept
            done += len(parts)
            rows.records["starts"] += written
            written += len(rows.values)
            writer.add("values", rows.values)
            writer.add("weights", rows.weights)
            for place, part in enumerate(PARTS):
                writer.add(part, rows.take(np.flatnonzero(parts == place)))
        return {"values": written}

    def _visible(
        self, span: SpanRows, chosen: np.ndarray | None
    ) -> Iterator[tuple[Parsed, np.ndarray]]:
        start = 0
        for parsed, parts in span.chunks():
            if chosen is not None:
                rows = np.flatnonzero(chosen[start : (start := start + len(parts))])
                parsed, parts = {field: it.take(rows) for field, it in parsed.items()}, parts[rows]
            if len(parts):
                yield self._hidden.removed_from(parsed, parts) if self._hidden else parsed, parts

    def _with_negatives(
        self, chunks: Iterable[tuple[Parsed, np.ndarray]]
    ) -> Iterator[tuple[Parsed, np.ndarray]]:
        for parsed, parts in chunks:
            if not self._drawers:
                yield parsed, parts
            for place, negatives in enumerate(self._drawers):
                rows = np.flatnonzero(parts == place)
                own = {field: values.take(rows) for field, values in parsed.items()}
                for both, sources in negatives.added_to(own):
                    yield both, np.full(len(sources), place)
