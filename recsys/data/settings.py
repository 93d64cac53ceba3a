"""The `data` config group: which files to read, and what their columns mean."""

import codecs
from dataclasses import dataclass, field
from typing import Any, Literal, get_args

import numpy as np

from recsys.data.declarations import Feature, Join, Label, LabelKind, require_counts
from recsys.durations import seconds_of
from recsys.errors import SettingError, require, require_one_of

SPLITS = ("train", "valid", "test")
FROZEN = {"valid": "valid_frozen", "test": "test_frozen"}
"""The names of the held-out splits, as a server that gets no events would describe their rows."""
MIN_COUNT = 2
MISSING = (
    "NA",
    "N/A",
    "n/a",
    "#N/A",
    "<NA>",
    "NaN",
    "nan",
    "NaT",
    "null",
    "NULL",
    "None",
    "?",
    "\\N",
)

Split = Literal["auto", "random", "stable", "time", "user_time", "leave_one_out"]
TIME_SPLITS = ("time", "user_time", "leave_one_out")
SEQUENCE_COLUMNS = {"user": "user", "item": "item", "time": "position"}
"""By role, the columns that `data.format=sequences` gives."""


@dataclass(frozen=True)
class DataSettings:
    """A log of examples in files."""

    path: str | None = None
    """A file, folder or glob: delimited text, Parquet, JSON Lines or libFM."""
    valid_path: str | None = None
    """The validation split; without it, one is split off `path`."""
    test_path: str | None = None
    """The test split; with neither this nor `valid_path`, one is split off `path`."""
    label: str | None = None
    """The label's column. With no label, `user` and `item` make the log one of interactions."""
    label_at_least: float | None = None
    """A threshold that turns ratings into a binary label."""
    label_positive: str | None = None
    """The value that means positive, for labels other than 0/1, -1/1, true/false or yes/no."""
    label_kind: LabelKind = "binary"
    """`regression` predicts the column's number."""
    labels: dict[str, Label] = field(default_factory=dict)
    """Several tasks by name, in place of `label`."""
    ids: tuple[str, ...] = ()
    """Columns that are ids, whatever they look like."""
    numbers: tuple[str, ...] = ()
    """Columns that are numbers, whatever they look like."""
    ignore: tuple[str, ...] = ()
    """Columns that give no feature."""
    features: dict[str, Feature] = field(default_factory=dict)
    """Features by name, in full form."""
    infer: bool = True
    """Whether columns that no setting mentions become features, by what they look like."""
    joins: tuple[Join, ...] = ()
    """Side tables."""
    user: str | None = None
    """The column that names the user."""
    session: str | None = field(default=None, kw_only=True)
    """The column that names the session. Histories and seen items are then the session's."""
    repeats: bool = field(default=False, kw_only=True)
    """Whether retrieval measures and recommends the items that a user has already had."""
    item: str | None = None
    """The column that names the item."""
    time: str | None = None
    """The column that orders rows, for time splits and built histories."""
    counters: Literal["auto", "none"] = field(default="auto", kw_only=True)
    """`auto` gives a ranker counters for the user and the item, where `time` is known."""
    label_delay: float | str = field(default=0, kw_only=True)
    """How long after its row a label is known, such as `30m`. Till then no feature sees it."""
    group: str | None = None
    """The column for grouped metrics, by default `user`."""
    weight: str | None = None
    """A column of sample weights."""
    split: Split = "auto"
    """Which rows are held out. `auto`: `leave_one_out` for users' sequences, `time` for sessions or
    where `data.time` is set, and otherwise `stable`."""
    valid_fraction: float | None = None
    """The share of `path` to validate on: by default 0.1, unless `valid_path` is given."""
    test_fraction: float | None = None
    """The share of `path` to test on: by default 0.1, unless either other path is given."""
    split_seed: int = 0
    """Seeds the random or stable split, which the run's `seed` leaves alone."""
    min_count: int | None = None
    """Ids seen fewer times in the training split share row 0. Unset: 2, or 1 for counted ids."""
    max_ids: int | None = None
    """The most ids that a vocabulary keeps, commonest first."""
    unknown_rate: float = 0.002
    """In tables with fewer rare ids than this, how often training shows row 0 for an id."""
    columns: tuple[str, ...] = ()
    """Names for files with no header, which are otherwise column1, column2 and so on."""
    header: bool | None = None
    """Whether text files have a header; detected by default."""
    delimiter: str | None = None
    """What separates cells; detected by default."""
    encoding: str | None = None
    """The encoding of text files. Unless they are UTF-8, it is guessed by default."""
    decimal: Literal["point", "comma"] | None = None
    """The decimal mark; detected by default."""
    time_format: str | None = None
    """For unusual times: a strptime format such as `%d/%m/%Y`, a unit or `spreadsheet`."""
    padding: str | None = None
    """The id that fills lists up to one length, or `none`; detected by default."""
    missing: tuple[str, ...] = MISSING
    """What means a missing value, beside an empty cell."""
    skip_malformed: bool = False
    """Skip and count malformed rows, and a stream's unreadable files, instead of stopping."""
    format: Literal["sequences"] | None = None
    """`sequences`: a line is a user and then items in time order. Other formats are detected."""
    sequence: str | None = None
    """The built history that a sequence model reads: by default the first, or a new `history`."""
    negatives: int = 0
    """Items drawn as negatives for each positive row, so that a ranker trains on interactions."""
    context: tuple[str, ...] = field(default=(), kw_only=True)
    """Columns that are known before an item is chosen, such as a query. No item changes them."""
    negatives_kept: float = 1.0
    """The share of the negative rows that `path` has kept. Scores are corrected for the rest."""
    vocabulary: Literal["fixed", "growing"] | None = None
    """`growing` admits and evicts ids during training. Unset: `fixed`, except in a stream."""
    stream: bool = False
    """Train on the files of `path` once, in name order, with no preparation."""
    follow: bool = False
    """At the end of a stream, wait for more files."""
    shuffle_rows: int | None = None
    """Shuffle each so many rows of a stream's file; 1 keeps the order. Unset: rows with no time."""

    def __post_init__(self) -> None:
        self._settle_format()
        require_one_of("split", self.split, get_args(Split))
        require_one_of("vocabulary", self.vocabulary or "fixed", ("fixed", "growing"))
        require_counts(self, "min_count", "max_ids", "shuffle_rows")
        self._check_stream()
        require(0 <= self.unknown_rate < 1, "unknown_rate", self.unknown_rate, "must be in [0, 1)")
        self._check_labels()
        self._check_negatives()
        require_one_of("counters", self.counters, ("auto", "none"))
        if seconds_of("label_delay", self.label_delay):
            usable = bool(self.tasks()) and self.time is not None and not self.sequence
            problem = "needs a label and data.time, and a model that reads no sequence"
            require(usable, "label_delay", self.label_delay, problem)
        self._check_split()
        self._check_text()

    def tasks(self) -> dict[str, Label]:
        """The labels by task name, however they were given."""
        if self.label is None:
            return self.labels
        label = Label(self.label, self.label_kind, self.label_at_least, self.label_positive)
        return {self.label: label}

    def fractions(self) -> tuple[float, float]:
        """The shares of `path` that go to validation and to testing."""
        if self.stream:
            return 0.0, 0.0
        valid = 0.0 if self.valid_path else 0.1
        test = 0.0 if self.valid_path or self.test_path else 0.1
        return (
            valid if self.valid_fraction is None else self.valid_fraction,
            test if self.test_fraction is None else self.test_fraction,
        )

    @property
    def chosen_split(self) -> Split:
        """The split that `auto` stands for. It stays `auto` where the log's cells decide."""
        if self.split != "auto":
            return self.split
        if not any(self.fractions()):
            return "random"  # Nothing is split off, and this split asks nothing of the log.
        if self.session:
            return "time"
        if self.user and (self.format or self.sequence):
            return "user_time" if self.valid_fraction or self.test_fraction else "leave_one_out"
        return "time" if self.time else "auto"

    @property
    def owner(self) -> str | None:
        """The column that has the role of the user in catalogs and histories."""
        return self.session or self.user

    @property
    def replays(self) -> bool:
        """Whether retrieval is measured event by event, given times: all is held out by time."""
        by_files = self.chosen_split == "random" and not any(self.fractions())
        return (self.chosen_split == "time" or by_files) and not self.format

    @property
    def adds_counters(self) -> bool:
        """Whether `counters=auto` stands for any. Counts of a sampled log aren't a server's."""
        is_timed = self.time is not None or self.chosen_split in TIME_SPLITS
        has_labels = bool(self.tasks() or self.negatives) and self.negatives_kept == 1
        usable = is_timed and has_labels and not (self.format or self.sequence)
        return self.counters == "auto" and usable and bool(self.owner or self.item)

    def default_sequence(self) -> str:
        built = (n for n, it in self.features.items() if it.how.is_built)
        return next(built, "history")

    def located(self) -> "DataSettings":
        """Plain settings for files on disk, which a subclass may first fetch or write."""
        return self

    def facts(self, parts: np.ndarray) -> dict[str, Any]:
        """What a subclass knows about its rows, given each row's position in `SPLITS`."""
        return {}

    def _settle_format(self) -> None:
        if self.format is None:
            return
        problem = "use sequences, or leave it out: all other formats are told by their content"
        require(self.format == "sequences", "format", self.format, problem)
        problem = "under data.format=sequences the columns are user, item and position"
        require(not self.columns, "columns", self.columns, problem)
        require(not self.session, "session", self.session, f"{problem}. Leave it out")
        for role, column in SEQUENCE_COLUMNS.items():
            given = getattr(self, role)
            require(given in (None, column), role, given, f"{problem}. Leave it out")
            object.__setattr__(self, role, column)

    def _check_stream(self) -> None:
        for key in () if self.stream else ("follow", "shuffle_rows"):
            require(not getattr(self, key), key, getattr(self, key), "needs data.stream=true")
        if not self.stream:
            return
        require(self.vocabulary != "fixed", "vocabulary", "fixed", "a stream's tables grow")
        problem = (
            "a stream scores each row before it trains on it, and holds out only data.test_path"
        )
        require(self.split in ("auto", "random"), "split", self.split, f"{problem}. Set it to auto")
        for key in ("valid_path", "valid_fraction", "test_fraction", "split_seed"):
            require(not getattr(self, key), key, getattr(self, key), f"{problem}. Leave it out")
        problem = "has no times, by which a stream could join a user's lines. Leave data.stream out"
        require(not self.format, "format", self.format, problem)

    def _check_labels(self) -> None:
        both = self.label is not None and bool(self.labels)
        require(not both, "label", self.label, "give this or data.labels, not both")
        if self.label is None:
            for key, unset in (("at_least", None), ("positive", None), ("kind", "binary")):
                value = getattr(self, f"label_{key}")
                require(value == unset, f"label_{key}", value, "needs data.label")
        try:
            self.tasks()
        except SettingError as error:
            raise SettingError(f"label_{error.key}", error.value, error.problem) from None

    def _check_negatives(self) -> None:
        kept, kinds = self.negatives_kept, [label.kind for label in self.tasks().values()]
        require(1e-9 <= kept <= 1, "negatives_kept", kept, "must be above 0 and at most 1")
        problem = "needs one binary label. Otherwise, undo the sampling with data.weight"
        require(kept == 1 or kinds in ([], ["binary"]), "negatives_kept", kept, problem)
        for key in ("context", "repeats"):
            usable = not getattr(self, key) or None not in (self.owner, self.item)
            require(usable, key, getattr(self, key), "needs data.user and data.item")
        if count := self.negatives:
            require(0 < count <= 1000, "negatives", count, "must be from 0 to 1,000")
            require(
                kinds in ([], ["binary"]), "negatives", count, "needs no label, or a binary one"
            )
            require(
                None not in (self.owner, self.item),
                "negatives",
                count,
                "needs data.user and data.item",
            )
            require(kept == 1, "negatives", count, "give this or data.negatives_kept, not both")

    def _check_split(self) -> None:
        for part in ("valid", "test"):
            key = f"{part}_fraction"
            value = getattr(self, key)
            if value is not None:
                require(0 <= value < 1, key, value, "must be in [0, 1)")
                clash = value > 0 and getattr(self, f"{part}_path") is not None
                require(not clash, key, value, f"data.{part}_path already gives that split")
                problem = "leave_one_out holds out one row of each user. Give 0 for no such part"
                require(self.split != "leave_one_out" or not value, key, value, problem)
        valid, test = self.fractions()
        problem = f"with valid_fraction={valid} it leaves no rows to train on"
        require(valid + test < 1, "test_fraction", test, problem)
        unset = self.split in ("auto", "random") and self.split_seed == 0
        used = self.valid_path is None or test > 0 or unset
        require(used, "split", self.split, "nothing is split off when data.valid_path is given")
        seeded = self.split not in TIME_SPLITS or self.split_seed == 0
        require(seeded, "split_seed", self.split_seed, "a split by time has no seed")
        if self.split in ("user_time", "leave_one_out"):
            require(self.owner is not None, "split", self.split, "needs data.user")

    def _check_text(self) -> None:
        marks = (None, "point", "comma")
        require(self.decimal in marks, "decimal", self.decimal, "use point or comma")
        if self.delimiter is not None:
            usable = self.delimiter != "" and not set(self.delimiter) & set('"\r\n')
            require(usable, "delimiter", self.delimiter, "must be text with no quote or line end")
        if self.encoding is not None:
            try:
                "".encode(codecs.lookup(self.encoding).name)
            except LookupError:
                problem = "not a text encoding that Python knows, such as utf-8 or cp1252"
                raise SettingError("encoding", self.encoding, problem) from None


@dataclass(frozen=True)
class Reading:
    """The settings that say how files are written. See `DataSettings` for each."""

    columns: tuple[str, ...] = ()
    header: bool | None = None
    delimiter: str | None = None
    encoding: str | None = None
    decimal: str | None = None
    time_format: str | None = None
    missing: tuple[str, ...] = MISSING
    format: str | None = None
    code_page: str | None = None
    """What text that isn't UTF-8 is taken for, where training has settled that."""
    by_value: bool = True
    """Whether typed cells, such as decimals and durations, go by value and not by their type."""


@dataclass(frozen=True)
class PrepareSettings:
    """Where the pieces of a large log are prepared. The result is the same everywhere."""

    engine: Literal["local", "ray"] = "local"
    """Processes of this machine, or the tasks of a Ray cluster that is running."""
    workers: int | None = None
    """How many shards are worked on at once; null is one for each core, if the RAM allows."""
    address: str | None = None
    """The Ray cluster's `HOST:PORT`; null is `$RAY_ADDRESS`, or else the one on this machine."""

    def __post_init__(self) -> None:
        require_one_of("engine", self.engine, ("local", "ray"))
        require_counts(self, "workers")
        usable = self.address is None or self.engine == "ray"
        require(usable, "address", self.address, "needs prepare.engine=ray")
