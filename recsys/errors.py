"""A user's mistake, as opposed to a fault of ours."""

import contextlib
import difflib
from collections.abc import Iterable, Iterator


class UserError(ValueError):
    """A bad setting or input. Commands print the message alone and exit with status 2.

    The message names the key (or the file, line and column), the bad value and what would be right.
    """


class SettingError(UserError):
    """A bad value for one argument of a configurable object.

    The object knows only its own argument's name; `under` adds the path that the user typed.
    """

    def __init__(self, key: str, value: object, problem: str) -> None:
        super().__init__(key, value, problem)
        self.key = key
        self.value = value
        self.problem = problem

    def __str__(self) -> str:
        return f"{self.key}={self.value!r}: {self.problem}"

    def under(self, prefix: str) -> "SettingError":
        return SettingError(f"{prefix}.{self.key}", self.value, self.problem)


@contextlib.contextmanager
def blame(key: str) -> Iterator[None]:
    """Put the path that the user typed in front of an object's complaint about its own key."""
    try:
        yield
    except SettingError as error:
        raise (error.under(key) if key else error) from None


def require(ok: bool, key: str, value: object, problem: str) -> None:
    """Raise a `SettingError` unless `ok`. Phrase `ok` positively, so that NaN fails it."""
    if not ok:
        raise SettingError(key, value, problem)


def require_one_of(key: str, value: object, options: Iterable[str]) -> None:
    """Refuse a value that is not among the options, and suggest the nearest."""
    options = list(options)
    if value not in options:
        raise SettingError(key, value, f"not known. {suggest(str(value), options)}")


def suggest(wrong: str, options: Iterable[str], most: int = 24) -> str:
    """One or two sentences with the closest spelling and the valid choices."""
    options = list(options)
    close = difflib.get_close_matches(wrong, options, n=1)
    listed = ", ".join(options[:most]) + (", ..." if len(options) > most else "")
    hint = f"Did you mean {close[0]!r}? " if close else ""
    return f"{hint}Choose from: {listed}."
