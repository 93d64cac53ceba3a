"""The files that settings name, opened, and the columns that they offer together."""

from dataclasses import dataclass, fields, replace
from itertools import combinations

from recsys.data.cells.chunk import Malformed, find_column
from recsys.data.declarations import Join
from recsys.data.readers.csv import DelimitedReader
from recsys.data.readers.files import Listing, find_files
from recsys.data.readers.source import Source
from recsys.data.schema import Schema
from recsys.data.settings import SPLITS, DataSettings, Reading
from recsys.errors import SettingError, require, suggest

ROLES = ("user", "session", "item", "time", "group", "weight")
PATH_KEYS = dict(zip(SPLITS, ("path", "valid_path", "test_path"), strict=True))


def input_files(settings: DataSettings) -> dict[str, Listing]:
    """The files behind each setting that names some.

    A file has one use: it is a side table, or else it tests, or else it validates, or it trains.
    """
    require_path(settings)
    files = {"path": find_files(str(settings.path), "path")}
    files |= other_files(settings)
    for key, other in combinations(files, 2):
        if key in PATH_KEYS.values() and (shared := files[key].shared_with(files[other])):
            problem = (
                f"all of its files, such as {shared[0]}, are in data.{other} too, and a file can "
                "serve only one of them. Give each its own files, or set only one"
            )
            require(len(shared) < len(files[key].files), key, str(getattr(settings, key)), problem)
            why = f"Left out of data.{key}, since data.{other} names the same"
            files[key] = files[key].without(shared, why)
    return files


def require_path(settings: DataSettings) -> None:
    """Refuse settings that name no log."""
    problem = "name the log: a file, a folder or a glob"
    require(settings.path is not None, "path", settings.path, problem)


def other_files(settings: DataSettings) -> dict[str, Listing]:
    """Those of the held-out splits and of the side tables."""
    paths = {key: getattr(settings, key) for key in ("valid_path", "test_path")}
    paths |= {f"joins.{i}.path": join.path for i, join in enumerate(settings.joins)}
    return {key: find_files(str(it), key) for key, it in paths.items() if it is not None}


def malformed_rows(settings: DataSettings) -> Malformed:
    """A new tally of malformed rows, which skips or refuses them as the settings say."""
    return Malformed(settings.skip_malformed, " To skip such rows, set data.skip_malformed=true.")


@dataclass(frozen=True)
class SideInput:
    """An opened side table, with the keys that join it to the log."""

    source: Source
    key: str
    side_key: str
    columns: list[str]


class Sources:
    """The opened log, held-out files and side tables of one data set."""

    def __init__(
        self, settings: DataSettings, files: dict[str, Listing], earlier: Schema | None = None
    ) -> None:
        """The joined columns and sparse keys that an `earlier` schema read stay on offer."""
        self.settings = settings
        keys = (key.name for key in fields(Reading) if hasattr(settings, key.name))
        given = {key: getattr(settings, key) for key in keys}
        self.reading = replace(earlier.reading if earlier else Reading(), **given)
        known = _mentioned(settings)
        self.log = Source.of_files(files["path"], self.reading, known)
        joined = earlier.joined if earlier else {}
        self._asked_for = [*known, *joined]
        for name in earlier.sparse_columns if earlier and self.log.is_sparse else ():
            if name not in joined and not find_column(name, self.log.names):
                self.log.names.append(name)
                self.log.sparse_columns.add(name)
        self.parts = {"train": self.log}
        later = self.reading_of_later_files()
        for part in ("valid", "test"):
            if (key := PATH_KEYS[part]) in files:
                self.parts[part] = Source.of_files(files[key], later, known, part=part)
                if self.log.is_sparse:
                    self.parts[part].sparse_columns.update(self.log.names)
        self.joined: dict[str, str] = {}
        self.sides: list[SideInput] = []
        for i, join in enumerate(settings.joins):
            self.sides.append(self._open_side(join, files[f"joins.{i}.path"], f"joins.{i}"))
        self.names = [*self.log.names, *self.joined]
        self._check_text_settings()

    def _check_text_settings(self) -> None:
        if not (self.reading.format or any(it.has_delimited_text for it in self.parts.values())):
            problem = f"only delimited text has this, and the log is {self.log.description}"
            for key in ("header", "delimiter"):
                value = getattr(self.settings, key)
                require(value is None, key, value, problem)
            problem = f"{self.log.description} names its own columns, and this is not one"
            for name in self.settings.columns:
                found = find_column(name, self.log.names) or self.log.first.find(name)
                require(bool(found), "columns", name, problem)

    def reading_of_later_files(self) -> Reading:
        """The log lends its code page, and its names if it has no header.

        So a short file isn't guessed anew, and one without the label isn't shifted.
        """
        first = self.log.first
        reading = replace(self.reading, code_page=self.reading.code_page or self.log.code_page)
        if isinstance(first, DelimitedReader) and not first.layout.header:
            return replace(reading, columns=tuple(first.names))
        return reading

    def malformed(self) -> Malformed:
        return malformed_rows(self.settings)

    def column(self, key: str, name: str, joined: bool = True) -> str:
        """The column that the setting `key` means by `name`; `joined` admits side tables'."""
        if not joined and not find_column(name, self.log.names):
            problem = "must be a column of the log itself, not of a side table"
            require(not find_column(name, list(self.joined)), key, name, problem)
        return _find(key, name, self.names if joined else self.log.names, self.log)

    def ignored(self) -> tuple[set[str], set[str]]:
        """The columns that `data.ignore` names, and the fields of the structs that it names."""
        columns: set[str] = set()
        inner: set[str] = set()
        sources = [self.log, *(side.source for side in self.sides)]
        for name in self.settings.ignore:
            structs = [it for source in sources if (it := source.fields_of(name)) is not None]
            inner.update(*structs)
            if not structs or find_column(name, self.names):
                columns.add(self.column("ignore", name))
        return columns, inner

    def _open_side(self, join: Join, files: Listing, setting: str) -> SideInput:
        key = _find(f"{setting}.key", join.key, self.log.names, self.log)
        reading = replace(
            self.reading, columns=join.columns, header=None, delimiter=None, format=None
        )
        source = Source.of_files(files, reading, [join.side_key or join.key])
        ignored = {*self.settings.ignore}.union(
            *filter(None, map(source.fields_of, self.settings.ignore))
        )
        side_key = _find(f"{setting}.side_key", join.side_key or join.key, source.names, source)
        columns = []
        for name in source.names:
            taken = name in self.log.names or name in self.joined
            # Row numbers, and a folder such as `day=7` around the whole table, tell nothing.
            idle = name in source.index_columns or source.is_one_partition(name)
            if name == side_key or (idle and (taken or not find_column(name, self._asked_for))):
                continue
            if name in self.log.names and name != key and self.log.is_one_partition(name):
                self.log.names.remove(name)
            if name in self.log.names or name in self.joined:
                problem = (
                    f"its column {name!r} is also in the log or in another side table. Rename it, "
                    f"or, if the table has no header, name its columns in data.{setting}.columns"
                )
                require(name in ignored, f"{setting}.path", join.path, problem)
            else:
                columns.append(name)
                self.joined[name] = key
        return SideInput(source, key, side_key, columns)


def _find(key: str, name: str, names: list[str], source: Source) -> str:
    found = find_column(name, names)
    if found is None:
        stored = source.first.names
        unnamed = stored[:1] == ["column1"] and stored[-1] == f"column{len(stored)}"
        hint = " It seems to have no header: name its columns in data.columns." if unnamed else ""
        problem = f"{source.path} has no such column. {suggest(name, names)}{hint}"
        raise SettingError(key, name, problem)
    return found


def _mentioned(settings: DataSettings) -> list[str]:
    names = [*settings.ids, *settings.numbers, *settings.ignore]
    names += [getattr(settings, role) for role in ROLES]
    names += [label.column or name for name, label in settings.tasks().items()]
    names += [spec.column or name for name, spec in settings.features.items()]
    return [name for name in names if name]
