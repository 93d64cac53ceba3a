"""Requests to an object store, through fsspec: repeated while a fault may pass, or one message."""

import errno
import os
import re
import sys
import time
from collections.abc import Callable
from functools import cache
from typing import Any, TypeVar

from recsys.errors import UserError

T = TypeVar("T")

PATIENCE_SECONDS = 120.0
"""For a store that has answered before. One that never has is more likely misnamed than down."""
_EXTRAS = {"s3": "s3", "s3a": "s3", "gs": "gcs", "gcs": "gcs"}
_LASTING = (errno.EINVAL, errno.ENOSYS, errno.EPERM, errno.EROFS)


class StoreError(UserError):
    """It is no `OSError`, so that a store that is down is never taken for a damaged file."""


class RefusedError(StoreError):
    """The request itself was turned down, as when its condition didn't hold."""


class NoBucketError(StoreError):
    """So nothing lies there."""


class Store:
    """One bucket, such as `s3://logs`."""

    def __init__(self, root: str) -> None:
        self.root, self.scheme = root, root.partition(":")[0]
        self.is_s3 = _EXTRAS.get(self.scheme) == "s3"
        self._has_answered, self._warned_at = False, -PATIENCE_SECONDS
        try:
            import fsspec

            if self.scheme not in fsspec.available_protocols():
                raise StoreError(f"An address starts with {self.scheme}://, which names no store.")
            self._system = fsspec.core.url_to_fs(root, skip_instance_cache=True)[0]
        except ImportError as error:
            extra = _EXTRAS.get(self.scheme)
            way = f"pip install 'recsys[{extra}]'" if extra else str(error)
            raise StoreError(f"{self.scheme}:// needs a package that is missing: {way}") from None
        except StoreError:
            raise
        except Exception as error:
            raise StoreError(f"Could not connect to {root}: {_cause(error)}.") from None
        self._system.dircache.use_listings_cache = False

    def ask(self, doing: str, request: Callable[[Any], T]) -> T:
        """`request(file_system)`. Only `FileNotFoundError` and `FileExistsError` are no fault."""
        deadline, pause = None, 0.1
        while True:
            try:
                result = request(self._system)
                self._has_answered = True
                return result
            except (FileNotFoundError, FileExistsError) as error:
                if "bucket does not exist" in str(error):
                    raise self.no_bucket() from None
                self._has_answered = True
                number = errno.EEXIST if isinstance(error, FileExistsError) else errno.ENOENT
                raise OSError(number, os.strerror(number)) from None
            except Exception as error:
                self._require_passing(doing, error)
                deadline = deadline or time.monotonic() + PATIENCE_SECONDS
                if not self._has_answered or time.monotonic() > deadline:
                    self._has_answered = False  # Or each step of cleaning up would wait as long.
                    raise StoreError(f"Could not {doing}: {_cause(error)}.") from None
                if time.monotonic() > self._warned_at + PATIENCE_SECONDS:
                    self._warned_at = time.monotonic()
                    text = f"{_cause(error)}. Trying again for up to {PATIENCE_SECONDS:g} s."
                    print(f"Warning: {self.root} fails: {text}", file=sys.stderr, flush=True)
            time.sleep(pause := min(2 * pause, 5))

    def no_bucket(self) -> StoreError:
        return NoBucketError(f"The bucket {self.root} does not exist. Check its name, or make it.")

    def _require_passing(self, doing: str, error: Exception) -> None:
        # The store's own words may quote a key.
        refused = isinstance(error, PermissionError) or getattr(error, "code", None) in (401, 403)
        refused |= isinstance(error, OSError) and str(error).startswith("Forbidden")  # gcsfs's 403
        if refused or "Credential" in type(error).__name__:
            found = "were refused" if refused else "were not found"
            raise StoreError(
                f"Could not {doing}: the credentials {found}. They come from the store's usual "
                "environment variables and files, or from the machine's role."
            ) from None
        lasting = isinstance(error, ValueError | TypeError | NotImplementedError)
        if lasting or getattr(error, "errno", None) in _LASTING or "Param" in type(error).__name__:
            raise RefusedError(f"Could not {doing}: {_cause(error)}.") from None


def store_of(root: str) -> Store:
    """This process's client for the store at `root`."""
    return _store_of(root, os.getpid())  # Connections don't outlive a fork.


@cache
def _store_of(root: str, process: int) -> Store:
    return Store(root)


def _cause(error: Exception) -> str:
    text = getattr(error, "strerror", None) or str(error).strip() or type(error).__name__
    # A first line that ends in a colon only announces the cause.
    text = re.sub(r":\s*\n\s*", ": ", text.strip()).splitlines()[0]
    # An endpoint may hold a password, and a request's query a signature.
    return re.sub(r"[^\s\"/:]*:(?!//)\S*@", "", text).partition("?")[0].rstrip(".")
