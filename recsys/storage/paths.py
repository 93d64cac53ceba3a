"""An address in an object store. It stands wherever a `Path` is only read, listed or replaced."""

import io
import os
import re
import stat
from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import dataclass, field, replace
from datetime import datetime
from fnmatch import fnmatchcase
from functools import partial
from pathlib import Path, PurePosixPath
from typing import Any, NamedTuple

import xxhash

from recsys.errors import UserError
from recsys.storage.ranges import RangeReader
from recsys.storage.stores import RefusedError, Store, StoreError, store_of

# `Path` turns `s3://` into `s3:/`. A single letter before the colon is a drive.
_ADDRESS = re.compile(r"\s*([a-z][a-z0-9+.-]+)((?::+[a-z0-9+.-]+)*):(//?)(.*)", re.I | re.DOTALL)
_SECRET = re.compile(r"[^/]*:.*@|.*\?[^/]*=", re.DOTALL)

_PathLike: Any = object
"""As a base it lets an `Address` pass for a `Path` in annotations."""

fences: dict["Address", Callable[[], None]] = {}
"""By folder: what raises if this process may no longer change what is there."""


class Status(NamedTuple):
    """What `stat` gives for an object in a store."""

    st_mode: int
    st_size: int
    st_mtime: int
    st_ino: int
    version: str
    """It changes with the content."""
    st_dev: int = -1

    @property
    def st_mtime_ns(self) -> int:
        return self.st_mtime * 10**9

    @property
    def st_ctime_ns(self) -> int:
        """No time, but it too changes with every change."""
        return xxhash.xxh3_64_intdigest(self.version.encode())


def resolve_path(given: "str | os.PathLike[str] | Path") -> Path:
    """Parse a path or an address. One that may hold a secret is refused, and not repeated."""
    if isinstance(given, Address):
        return given
    found = _ADDRESS.fullmatch(text := os.fspath(given))
    if not found or (found[3] == "/" and os.path.isdir(text[: found.start(3)])):  # noqa: PTH112
        return Path(os.path.expanduser(text))  # noqa: PTH111
    scheme, chained, _, rest = found.groups()
    if scheme.lower() == "file" and not chained:
        return Path("/", rest)
    if chained or _SECRET.match(rest):
        raise UserError(
            f"An address that starts with {scheme}:// holds a password, a query or a second "
            "address, and would be stored and shown. Give a plain address, and credentials in "
            "the store's usual environment variables or files."
        )
    bucket, *names = rest.split("/")
    return Address(f"{scheme.lower()}://{bucket}", tuple(filter(None, names)))


def refuse_secrets(text: str) -> None:
    """Before `text` is stored or shown: as `resolve_path` would, for each store's address in it."""
    for address in re.findall(r"(?i)\b(?!https?:)[a-z][a-z0-9]*://[^\s'\",]*@", text):
        resolve_path(address)


@dataclass(frozen=True, order=True)
class Address(_PathLike):
    """A path in an object store, whose requests are retried, fenced and pinned to a version.

    It has no `__fspath__`, so that it can never become a folder named `s3:`. It is no `UPath`,
    which takes a store's failure for a missing file, and cuts a name short at `::`.
    """

    bucket: str
    names: tuple[str, ...] = ()
    listed: Status | None = field(default=None, compare=False, repr=False)
    """What a listing said of it, which `stat` repeats."""

    def __str__(self) -> str:
        return "/".join(self.parts)

    def __truediv__(self, name: str | PurePosixPath) -> "Address":
        return Address(self.bucket, (*self.names, *PurePosixPath(name).parts))

    @property
    def parts(self) -> tuple[str, ...]:
        return (self.bucket, *self.names)

    @property
    def name(self) -> str:
        return self.names[-1] if self.names else ""

    @property
    def suffix(self) -> str:
        return PurePosixPath(self.name).suffix

    @property
    def parent(self) -> "Address":
        return Address(self.bucket, self.names[:-1])

    @property
    def parents(self) -> list["Address"]:
        return [Address(self.bucket, self.names[:n]) for n in reversed(range(len(self.names)))]

    @property
    def store(self) -> Store:
        return store_of(self.bucket)

    def with_name(self, name: str) -> "Address":
        return self.parent / name

    def relative_to(self, folder: "Address") -> PurePosixPath:
        return PurePosixPath(*self.names[len(folder.names) :])

    def resolve(self) -> "Address":
        """The same, without what a listing said."""
        return Address(self.bucket, self.names)

    absolute = expanduser = resolve

    def stat(self) -> Status:
        return self.listed or self._status(self._ask("read", lambda fs: fs.info(str(self))))

    def exists(self) -> bool:
        return bool(self._mode())

    def is_file(self) -> bool:
        return stat.S_ISREG(self._mode())

    def is_dir(self) -> bool:
        return stat.S_ISDIR(self._mode())

    def is_symlink(self) -> bool:
        return False

    def is_absolute(self) -> bool:
        return True

    def iterdir(self) -> Iterator["Address"]:
        """Nothing where there is no such folder."""
        return self._listing(lambda fs: fs.ls(str(self), detail=True))

    def glob(self, pattern: str) -> Iterator["Address"]:
        """Of one level."""
        return (it for it in self.iterdir() if fnmatchcase(it.name, pattern))

    def rglob(self, pattern: str) -> Iterator["Address"]:
        """Files alone."""
        found = self._listing(lambda fs: fs.find(str(self), detail=True).values())
        return (it for it in found if fnmatchcase(it.name, pattern))

    def open(self, mode: str) -> io.BufferedReader | io.BytesIO:
        """With `wb`, the bytes wait in memory, and the object appears when the block ends."""
        if mode == "wb":
            return _Upload(self)
        assert mode == "rb"
        pinned = self.pinned()
        return io.BufferedReader(RangeReader(pinned.read_range, pinned.stat().st_size))

    def pinned(self) -> "Address":
        """Its ranges are all of one version: the listed one, or else the present one."""
        return replace(self, listed=self.stat())

    def read_range(self, start: int, stop: int) -> bytes:
        """Unless it is listed or pinned, the object may end before `stop`."""
        try:
            content = self._ask("read", partial(self._range, start, stop))
        except RefusedError:
            self._require_as_listed()
            raise
        if not self.store.is_s3:
            self._require_as_listed()
        wanted = max(0, min(stop, self.listed.st_size if self.listed else stop) - start)
        if len(content) > wanted or (self.listed and len(content) < wanted):
            raise StoreError(
                f"{self} gave {len(content):,} bytes for a range of {wanted:,}. A store does so "
                "for an object with Content-Encoding: gzip. Upload it without that header."
            )
        return content

    def read_bytes(self) -> bytes:
        # Or s3fs would first ask for the size, and might join ranges of two versions.
        options = {"max_concurrency": 1} if self.store.is_s3 else {}
        return self._ask("read", lambda fs: fs.cat_file(str(self), **options))

    def read_text(self, encoding: str = "utf-8", errors: str = "strict") -> str:
        return self.read_bytes().decode(encoding, errors)

    def mkdir(self, parents: bool = False, exist_ok: bool = False) -> None:
        """A folder is only the start of its objects' names."""

    def put(self, content: bytes, **options: Any) -> None:
        """Past any fence: for a name that no other job would write to."""
        try:
            self._ask("write", lambda fs: fs.pipe_file(str(self), content, **options))
        except FileNotFoundError:
            raise self.store.no_bucket() from None

    def create(self, content: bytes) -> None:
        """Raises `FileExistsError` if there is an object with other content."""
        try:
            self.put(content, mode="create")
        except (FileExistsError, RefusedError) as error:
            if not self.resolve().is_file():
                raise error from None
            # An earlier try may have worked, and only its answer been lost.
            if self.read_bytes() != content:
                raise FileExistsError(str(self)) from None

    def write_bytes(self, content: bytes) -> None:
        self._change(partial(self.put, content), partial(self.create, content))

    def write_text(self, text: str, encoding: str = "utf-8") -> None:
        self.write_bytes(text.encode(encoding))

    def unlink(self, missing_ok: bool = True) -> None:
        self._change(self.delete, lambda: None)

    def delete(self, **condition: str) -> None:
        """As `put`. An object that isn't there is no fault."""

        def request(fs: Any) -> None:
            if condition:
                key = "/".join(self.names)
                fs.call_s3(
                    "delete_object", Bucket=fs.split_path(str(self))[0], Key=key, **condition
                )
            else:
                fs.rm_file(str(self))

        with suppress(FileNotFoundError):
            self._ask("delete", request)

    def pass_fence(self) -> None:
        for folder in (self, *self.parents):
            fences.get(folder, lambda: None)()

    def _change(self, if_there: Callable[..., None], if_not: Callable[[], None]) -> None:
        """Behind a fence, only what was there before the fence was passed can be replaced.

        So a job that stalls just then can't undo what its successor does in the meantime.
        """
        if fences.keys().isdisjoint((self, *self.parents)):
            return if_there()
        while True:
            before = self._version()
            self.pass_fence()
            try:
                if before is None:
                    return if_not()
                return if_there(**({"IfMatch": before} if self.store.is_s3 else {}))
            except (FileExistsError, RefusedError):
                if self._version() == before:
                    raise

    def _range(self, start: int, stop: int, fs: Any) -> bytes:
        if not (self.listed and self.store.is_s3):
            return fs.cat_file(str(self), start=start, end=stop)
        from fsspec.asyn import sync

        # `cat_file` takes no condition.
        place = {"Bucket": fs.split_path(str(self))[0], "Key": "/".join(self.names), **fs.req_kw}
        asked = {"Range": f"bytes={start}-{stop - 1}", "IfMatch": self.listed.version}
        return sync(fs.loop, fs.call_s3("get_object", **place, **asked)["Body"].read)

    def _require_as_listed(self) -> None:
        # Some stores quote a version, but not in their listings.
        if self.listed and (self._version() or "").strip('"') != self.listed.version.strip('"'):
            raise StoreError(
                f"{self} changed while it was being read. Start again once it is complete."
            )

    def _version(self) -> str | None:
        with suppress(FileNotFoundError):
            return self.resolve().stat().version
        return None

    def _mode(self) -> int:
        with suppress(FileNotFoundError):
            return self.stat().st_mode
        if not self.names:
            raise self.store.no_bucket()
        return 0

    def _ask(self, verb: str, request: Callable[[Any], Any]) -> Any:
        return self.store.ask(f"{verb} {self}", request)

    def _listing(self, request: Callable[[Any], Any]) -> Iterator["Address"]:
        try:
            start, found = self._ask(
                "list", lambda fs: (fs._strip_protocol(str(self)), request(fs))
            )
        except FileNotFoundError:
            return
        for info in found:
            below = info["name"].removeprefix(start).strip("/")
            # An object whose name ends in a slash only marks a folder.
            if below and not (info["type"] == "file" and info["name"].endswith("/")):
                child = Address(self.bucket, (*self.names, *below.split("/")))
                yield Address(child.bucket, child.names, child._status(info))

    def _status(self, info: dict[str, Any]) -> Status:
        times = (info.get(key) for key in ("LastModified", "mtime", "last_modified", "created"))
        time = next(filter(None, times), 0)
        time = time.timestamp() if isinstance(time, datetime) else time
        version = info.get("ETag") or info.get("etag") or f"{info.get('size')} {time}"
        mode = stat.S_IFDIR if info["type"] == "directory" else stat.S_IFREG
        number = xxhash.xxh3_64_intdigest(str(self).encode())
        # A listing may give the time more finely than a single request does.
        return Status(mode, info.get("size") or 0, int(time), number, version)


class _Upload(io.BytesIO):
    def __init__(self, target: Address) -> None:
        self._target = target

    def __exit__(self, error: type[BaseException] | None, *_: object) -> None:
        content = self.getvalue()
        self.close()
        if error is None:
            self._target.write_bytes(content)
