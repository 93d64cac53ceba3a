"""`key=value` arguments, in Hydra's grammar but more forgiving.

No key needs a `+`, a key may hold a glob, and text that the grammar has no place for (a path
with brackets or accents, say) is taken as typed.
"""

import itertools
import re
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import yaml
from hydra.core.override_parser.overrides_parser import OverridesParser
from hydra.core.override_parser.types import Override, QuotedString
from hydra.errors import HydraException

from recsys.config.tree import NAME, Tree, Word, merge, nest
from recsys.errors import UserError


@dataclass(frozen=True)
class Assignment:
    path: tuple[str, ...]
    value: Any


def parse(arguments: Sequence[str]) -> list[Assignment]:
    if isinstance(arguments, str):
        raise UserError(f"Overrides are a list, such as {arguments.split()!r}, not one string.")
    assignments = []
    for argument in arguments:
        key, text = _split(argument)
        assignments.append(Assignment(tuple(key.split(".")), _value(key, text)))
    return assignments


def to_tree(assignments: Sequence[Assignment]) -> Tree:
    """One layer of settings, in which a choice of option and its sub-keys may come in any order."""
    tree: Tree = {}
    for assignment in sorted(assignments, key=_depth):
        tree = merge(tree, nest(assignment.path, assignment.value))
    return tree


def sweep(arguments: Sequence[str]) -> list[tuple[list[str], dict[str, str]]]:
    """For each job of a sweep: its arguments, and the values that tell it from the others."""
    keys, choices = [], []
    for argument in arguments:
        key, text = _split(argument)
        keys.append(key)
        choices.append(_choices(key, text))
    swept = {key for key, texts in zip(keys, choices, strict=True) if len(texts) > 1}
    jobs = [list(zip(keys, texts, strict=True)) for texts in itertools.product(*choices)]
    return [
        ([f"{key}={text}" for key, text in job], {key: text for key, text in job if key in swept})
        for job in jobs
    ]


def _depth(assignment: Assignment) -> int:
    return len(assignment.path) - (assignment.path[-1] == NAME)


def _split(argument: str) -> tuple[str, str]:
    key, equals, text = argument.partition("=")
    key = key.lstrip("+")
    if key.startswith("~"):
        raise UserError(f"{argument}: keys cannot be deleted. Give {key[1:]} a value, or null.")
    if not equals or not all(key.split(".")):
        raise UserError(f"{argument!r} is not a setting. Write key=value, as in trainer.epochs=3.")
    return key, text


def _grammar(text: str) -> Override | None:
    try:
        return OverridesParser.create().parse_override(f"key={text}")
    except HydraException:
        return None


def _value(key: str, text: str) -> Any:
    override = _grammar(text)
    if override is None:
        return _flow_collection(key, text)
    if override.is_sweep_override():
        raise UserError(
            f"{key}={text} has several values. For a list write {key}=[{text}], for one text "
            f"\"{key}='{text}'\", and for a sweep add --multirun."
        )
    value = override.value()
    if isinstance(value, bool | int | float):
        word = Word(text)
        word.parsed = value
        return word
    typed = text[1:-1].split(",")
    if isinstance(value, list) and len(typed) == len(value) and not set(text[1:-1]) & set("[{'\"("):
        # The grammar respells items: 007 as 7.
        pairs = zip(typed, value, strict=True)
        return [
            _value(key, word.strip()) if isinstance(it, int | float) else it for word, it in pairs
        ]
    quoted = isinstance(override._value, QuotedString)
    return text if isinstance(value, str) and not quoted else value


def _flow_collection(key: str, text: str) -> Any:
    """A list or dictionary whose items the grammar cannot read, or else the text itself."""
    if text[:1] + text[-1:] not in ("[]", "{}"):
        return text
    # The grammar knows only ASCII, so other letters pass through it as their numbers.
    spelled = re.sub(r"[^\0-\x7f]|@", lambda letter: f"@{ord(letter[0])}@", text)
    if not text.isascii() and _grammar(spelled) is not None:
        return _with_letters(_value(key, spelled))
    try:
        return yaml.safe_load(text)
    except yaml.YAMLError:
        return text


def _with_letters(value: Any) -> Any:
    if isinstance(value, dict):
        return {_with_letters(name): _with_letters(item) for name, item in value.items()}
    if isinstance(value, list):
        return [_with_letters(item) for item in value]
    if type(value) is not str:
        return value
    return re.sub(r"@(\d+)@", lambda number: chr(int(number[1])), value)


def _choices(key: str, text: str) -> list[str]:
    override = _grammar(text)
    if override is None:
        plain = "," in text and all(text.split(",")) and not set(text) & set("[]{}'\"")
        return text.split(",") if plain else [text]
    if not override.is_sweep_override():
        return [text]
    if not (override.is_choice_sweep() or override.is_range_sweep()):
        raise UserError(f"{key}={text}: a sweep takes values (a,b,c) or a range(start,stop,step).")
    choices = list(override.sweep_string_iterator())
    if not choices:
        raise UserError(f"{key}={text} has no values to sweep over.")
    # The grammar respells values: 007 as 7.
    typed = text.split(",")
    return typed if len(typed) == len(choices) and "(" not in text else choices
