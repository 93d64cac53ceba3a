"""Named public data sets: found under `$RECSYS_DATA_DIR`, or else downloaded."""

import os
from dataclasses import dataclass, fields, replace
from pathlib import Path

import pooch

from recsys.data.cache import build_once, cache_dir, digest_of
from recsys.data.datasets.archives import find_file, is_archive, unpack
from recsys.data.declarations import Join
from recsys.data.readers.files import has_files
from recsys.data.schema_inference.sources import PATH_KEYS
from recsys.data.settings import DataSettings
from recsys.errors import SettingError, UserError
from recsys.storage import resolve_path


@dataclass(frozen=True)
class Download:
    """One file to fetch. A zip or tar archive is unpacked."""

    url: str
    """Where the publisher offers it."""
    sha256: str | None = None
    """Its checksum, where the publisher keeps it fixed."""


@dataclass(frozen=True)
class PublicSet(DataSettings):
    """A data set whose paths are relative to its folder, unless they exist as given."""

    folder: str = ""
    """The set's folder or archive: a name under `$RECSYS_DATA_DIR`, or a path."""
    downloads: tuple[Download, ...] = ()
    """What to fetch into the cache when the folder isn't there."""

    def located(self) -> DataSettings:
        if self.path and is_archive(resolve_path(self.path)):
            problem = "is an archive. Give it as data.folder, where data.path names a file in it."
            raise SettingError("path", self.path, problem)
        values = {key.name: getattr(self, key.name) for key in fields(DataSettings)}
        values |= {key: self._locate(values[key]) for key in PATH_KEYS.values()}
        values["joins"] = tuple(
            replace(join, path=str(self._locate(join.path))) for join in self.joins
        )
        return DataSettings(**values)

    def _locate(self, path: str | None) -> str | None:
        if path is None or resolve_path(path).is_absolute() or path.startswith(("./", "../")):
            return path
        folder = self._folder(fetch=False)
        if not (folder and has_files(folder / path)) and has_files(Path(path)):
            return path
        folder = self._found()
        found = folder / path if has_files(folder / path) else find_file(folder, path)
        if found is None and is_archive(folder):
            raise SettingError("folder", str(folder), f"this archive holds no {path}.")
        return str(found or folder / path)

    def _folder(self, fetch: bool) -> Path | None:
        given, root = resolve_path(self.folder), resolve_path(os.environ.get("RECSYS_DATA_DIR", ""))
        fetched = [root / download.url.rpartition("/")[2] for download in self.downloads]
        places = (given if given.is_absolute() else root / given, given)
        for folder in (*places, *filter(is_archive, fetched)):
            if folder.is_dir() or is_archive(folder):
                return folder
        if fetch and self.downloads:
            name = digest_of([(download.url, download.sha256) for download in self.downloads])
            return build_once(cache_dir() / "downloads" / name, self._download)
        return None

    def _found(self) -> Path:
        folder = self._folder(fetch=True)
        if folder is None:
            root = os.environ.get("RECSYS_DATA_DIR")
            where = (
                f"under RECSYS_DATA_DIR={root}" if root else "here, and RECSYS_DATA_DIR is unset"
            )
            problem = f"no such folder {where}. Fetch the files yourself and give data.path"
            raise SettingError("folder", self.folder, problem)
        return folder

    def _download(self, folder: Path) -> None:
        pooch.get_logger().setLevel("WARNING")
        for download in self.downloads:
            name = download.url.rpartition("/")[2]
            try:
                fetch = pooch.HTTPDownloader(timeout=30)
                pooch.retrieve(download.url, download.sha256, name, folder, downloader=fetch)
                if is_archive(folder / name):
                    unpack(folder / name, folder)
                    (folder / name).unlink()
            except (OSError, ValueError) as error:
                raise UserError(
                    f"Could not download {download.url}: {error}\nFetch it yourself into a folder "
                    f"named {self.folder}, and set RECSYS_DATA_DIR to the folder above that."
                ) from None


@dataclass(frozen=True)
class CensusIncome(PublicSet):
    """Without a `path`, the publisher's two files train and test. One alone is split."""

    def located(self) -> DataSettings:
        if self.path:
            return PublicSet.located(self)
        folder = self._found()
        train, test = (find_file(folder, f"census-income.{part}") for part in ("data", "test"))
        if not (path := train or test):
            problem = "holds neither census-income.data nor census-income.test, packed or not"
            raise SettingError("folder", str(folder), problem)
        settings = replace(PublicSet.located(self), path=str(path))
        is_free = self.test_path is None and self.test_fraction is None
        return replace(settings, test_path=str(test)) if train and test and is_free else settings


_RATINGS = ("user", "movie", "rating", "time")
_GENRES_100K = (
    "unknown Action Adventure Animation Childrens Comedy Crime Documentary Drama Fantasy FilmNoir "
    "Horror Musical Mystery Romance SciFi Thriller War Western"
)


@dataclass(frozen=True)
class _Edition:
    ratings: str
    joins: tuple[Join, ...]
    unused: tuple[str, ...] = ("title",)


_LAYOUTS = (
    _Edition("ratings.csv", (Join("movies.csv", "movie", columns=("movie", "title", "genres")),)),
    _Edition(
        "ratings.dat",
        (
            Join("movies.dat", "movie", columns=("movie", "title", "genres")),
            Join("users.dat", "user", columns=("user", "gender", "age", "occupation", "zip")),
        ),
    ),
    _Edition(
        "u.data",
        (
            Join(
                "u.item",
                "movie",
                columns=("movie", "title", "released", "video", "url", *_GENRES_100K.split()),
            ),
            Join("u.user", "user", columns=("user", "age", "gender", "occupation", "zip")),
        ),
        unused=("title", "released", "video", "url"),
    ),
)


@dataclass(frozen=True)
class MovieLens(PublicSet):
    """A MovieLens folder or archive, in the 100K, 1M or CSV layout, named by `path` or `folder`.

    The columns are called user, movie, rating and time in all of them.
    """

    columns: tuple[str, ...] = _RATINGS

    def located(self) -> DataSettings:
        given = resolve_path(self.path) if self.path else self._found()
        if given.is_dir() or is_archive(given):
            given = find_file(given, *(layout.ratings for layout in _LAYOUTS)) or given
        folder = given.parent if given.is_file() else given
        for layout in _LAYOUTS:
            if (folder / layout.ratings).is_file():
                joins = [replace(join, path=str(folder / join.path)) for join in layout.joins]
                joins = [join for join in joins if resolve_path(join.path).is_file()]
                unused = [name for name in layout.unused if any(name in j.columns for j in joins)]
                return replace(
                    PublicSet.located(replace(self, path=None)),
                    path=str(given if given.is_file() else folder / layout.ratings),
                    joins=(*joins, *self.joins),
                    ignore=(*self.ignore, *unused),
                )
        names = ", ".join(layout.ratings for layout in _LAYOUTS)
        key = "path" if self.path else "folder"
        raise SettingError(key, str(given), f"not a MovieLens folder, which holds one of {names}")
