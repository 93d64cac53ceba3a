"""The versions of stored things."""

import json
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from recsys.errors import UserError
from recsys.storage.atomic import write_whole


class DamagedFileError(UserError):
    """A stored file is missing, or is not what was written."""

    def __init__(self, path: Path, problem: str) -> None:
        super().__init__(path, problem)
        self.path, self.problem = path, problem

    def __str__(self) -> str:
        return f"{self.path} is damaged or missing: {self.problem}."


@contextmanager
def reading(path: Path) -> Iterator[None]:
    """Turn a failure to read `path` into an error that names it."""
    try:
        yield
    except PermissionError as error:
        raise UserError(f"Could not read {path}: {error.strerror}.") from None
    except OSError as error:
        raise DamagedFileError(path, error.strerror or str(error)) from None


@dataclass(frozen=True)
class Format:
    """The version of one kind of stored thing. A release reads its own and all earlier ones."""

    version: int
    migrate: Callable[[dict[str, Any], Path], dict[str, Any]] | None = None
    """From `migrations`: brings the content of an earlier version, and its folder, up to date."""

    def require_readable(self, found: object, source: str | Path) -> None:
        if type(found) is not int or not 1 <= found <= self.version:
            raise UserError(
                f"{source} has format {found!r}, and this release reads formats up to "
                f"{self.version}. Upgrade recsys to open it."
            )

    def write(self, path: Path, content: Mapping[str, Any], indent: int | None = None) -> None:
        """Store a JSON object, with the version under `format`. Dataclasses become objects."""
        stamped = {"format": self.version, **content}
        write_whole(path, json.dumps(stamped, indent=indent, default=vars) + "\n")

    def read(
        self, path: Path, verify: Callable[[dict[str, Any]], None] | None = None
    ) -> dict[str, Any]:
        """A stored JSON object, in this version's form. `verify` sees it as it was stored."""
        with reading(path):
            text = path.read_bytes()
        try:
            content = json.loads(text)
        except ValueError:
            raise DamagedFileError(path, "it is not JSON") from None
        found = content.get("format") if isinstance(content, dict) else None
        if type(found) is not int or found < 1:
            raise DamagedFileError(path, "it names no format")
        if verify is not None:
            self.require_readable(found, path)
            verify(content)
        return self.current(content, path)

    def current(self, content: dict[str, Any], path: Path) -> dict[str, Any]:
        """What was read from `path`, in this version's form."""
        self.require_readable(content["format"], path)
        if self.migrate is None or content["format"] == self.version:
            return content
        try:
            return self.migrate(content, path.parent)
        except (KeyError, TypeError, ValueError, AttributeError) as error:
            raise DamagedFileError(path, f"{type(error).__name__}: {error}") from None


def flatten(tree: Mapping[str, Any], separator: str, prefix: str = "") -> Iterator[tuple[str, Any]]:
    """The values in nested dictionaries, by their path."""
    for key, value in tree.items():
        if isinstance(value, Mapping):
            yield from flatten(value, separator, f"{prefix}{key}{separator}")
        else:
            yield f"{prefix}{key}", value
