"""What the encoded rows came to: checks, notes, and the features that a model is built for."""

from collections import Counter, defaultdict
from functools import cached_property

import numpy as np

from recsys.data.cells.times import SECOND
from recsys.data.encoder.transforms import Transforms
from recsys.data.moments import Moments
from recsys.data.settings import SPLITS
from recsys.durations import spelled
from recsys.errors import UserError
from recsys.features import Features, IdFeature, Table, Task


class RowCounts:
    """Sums over encoded rows. Tasks and bags are known by their columns in a record."""

    def __init__(self) -> None:
        self.rows, self.weighted = Counter[str](), Counter[str]()
        self.ids, self.longest = Counter[int](), Counter[int]()
        self.labels: dict[tuple[str, int], list[Moments]] = defaultdict(list)
        """For each chunk, so that their sum doesn't depend on how chunks were dealt to jobs."""

    def add(self, part: str, records: np.ndarray) -> None:
        self.rows[part] += len(records)
        self.weighted[part] += int(np.count_nonzero(records["weight"]))
        for task, labels in enumerate(records["labels"].T):
            self.labels[part, task].append(Moments.of(labels[~np.isnan(labels)].astype(np.float64)))
        for bag, lengths in enumerate(records["lengths"].T):
            self.ids[bag] += int(lengths.sum()) if part == "train" else 0
            self.longest[bag] = max(self.longest[bag], int(lengths.max(initial=1)))

    def merge(self, later: "RowCounts") -> None:
        self.rows, self.weighted = self.rows + later.rows, self.weighted + later.weighted
        self.ids, self.longest = self.ids + later.ids, self.longest | later.longest
        for key, moments in later.labels.items():
            self.labels[key] += moments


class RowSummary:
    """Reads the `counts` of a data set, once they are complete."""

    def __init__(self, fitted: Transforms) -> None:
        self._fitted, self.counts = fitted, RowCounts()
        self._bags = {name: place for place, name in enumerate(fitted.schema.bags)}

    @property
    def rows(self) -> dict[str, int]:
        return {part: self.counts.rows[part] for part in SPLITS}

    @cached_property
    def _labels(self) -> dict[tuple[str, str], Moments]:
        tasks = list(enumerate(self._fitted.schema.tasks))
        return {
            (p, task): sum(self.counts.labels[p, n], Moments()) for p in SPLITS for n, task in tasks
        }

    def _ids(self, feature: str) -> int:
        """How many the training split has."""
        return self.counts.ids[self._bags[feature]] if feature in self._bags else self.rows["train"]

    def check(self) -> None:
        for part, rows in self.rows.items():
            if rows and not self.counts.weighted[part]:
                way = "Check data.weight."
                if self._fitted.live_period:
                    way = "None has an item that was live at its time. Hold out more rows."
                raise UserError(f"Every row of the {part} part has weight 0. {way}")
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

    def notes_on_labels(self) -> list[str]:
        total, kept = self.rows["train"], self._fitted.schema.negatives_kept
        if count := self._fitted.schema.negatives:
            sizes = ", ".join(f"{self.rows[part]:,} {part}" for part in SPLITS if self.rows[part])
            columns = ", ".join(self._fitted.item_columns) or "no other column"
            notes = [
                f"With {count} drawn for each positive, there are {sizes} rows.",
                f"A drawn item brings what is joined on it, and of the log: {columns}.",
            ]
            if period := self._fitted.live_period:
                unweighted = self.counts.rows.total() - self.counts.weighted.total()
                notes.append(
                    f"Items are drawn while live: for one to two periods of "
                    f"{spelled(period / SECOND)} after an event. {unweighted:,} rows have no "
                    "weight, as those of new and idle items can't be compared with any."
                )
            return notes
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
            f"all rows of the test split have the same label {task!r}, so it has no AUC."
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
            total: float = sum(map(self._ids, sharing))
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
                mean_length=self._ids(name) / self.rows["train"],
                max_length=spec.max_length or self.counts.longest[self._bags.get(name, -1)] or 1,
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
            side_numbers=schema.side_numbers,
            sequence=schema.sequence,
            timed=bool(schema.sequence and not schema.reading.format),
            context=schema.context_features(),
        )
