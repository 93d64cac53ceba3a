"""`key=value` arguments, in Hydra's grammar but more forgiving.

No key needs a `+`, a key may hold a glob, and text that the grammar has no place for (a path
with brackets or accents, say) is taken as typed.
"""

import re
from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

import yaml
from hydra.core.override_parser.overrides_parser import OverridesParser
from hydra.core.override_parser.types import Override
from hydra.errors import HydraException

from recsys.config.tree import NAME, Tree, Word, merge, nest, with_text
from recsys.errors import UserError
from recsys.storage.addresses import refuse_secrets


class Argument(NamedTuple):
    typed: str
    key: str
    text: str

    @property
    def path(self) -> tuple[str, ...]:
        return tuple(self.key.split("."))

    @property
    def deletes(self) -> bool:
        return self.typed.startswith("~")

    @property
    def is_hydras(self) -> bool:
        return self.key.startswith(("hydra.", "hydra/"))

    @property
    def value(self) -> Any:
        return _value(self.key, self.text)


def parse(arguments: Sequence[str]) -> list[Argument]:
    if isinstance(arguments, str):
        raise UserError(f"Overrides are a list, such as {arguments.split()!r}, not one string.")
    found = []
    for typed in arguments:
        key, equals, text = typed.partition("=")
        # Hydra's optimizer@tables.user.optimizer=adam is our tables.user.optimizer=adam.
        found.append(Argument(typed, re.sub(r"^[+~]*(\w+@)?", "", key), text))
        refuse_secrets("" if found[-1].is_hydras else typed)
        if not (equals or found[-1].deletes) or not all(found[-1].path):
            raise UserError(f"{typed!r} is not a setting. Write key=value, as in trainer.epochs=3.")
    return found


def to_tree(arguments: Iterable[Argument]) -> Tree:
    """One layer of settings, in which a choice of option and its sub-keys may come in any order."""
    tree: Tree = {}
    for argument in sorted(arguments, key=lambda it: len(it.path) - (it.path[-1] == NAME)):
        tree = merge(tree, nest(argument.path, argument.value))
    return tree


def grammar(text: str) -> Override | None:
    try:
        return OverridesParser.create().parse_override(f"key={text}")
    except HydraException:
        return None


def _value(key: str, text: str) -> Any:
    override = grammar(text)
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
    return text if isinstance(value, str) and not text.lstrip().startswith(("'", '"')) else value


def _flow_collection(key: str, text: str) -> Any:
    """A list or dictionary whose items the grammar cannot read, or else the text itself."""
    if text[:1] + text[-1:] not in ("[]", "{}"):
        return text
    # The grammar knows only ASCII, so other letters pass through it as their numbers.
    spelled = re.sub(r"[^\0-\x7f]|@", lambda letter: f"@{ord(letter[0])}@", text)
    if not text.isascii() and grammar(spelled) is not None:
        return with_text(_value(key, spelled), _with_letters, names_too=True)
    try:
        return yaml.safe_load(text)
    except yaml.YAMLError:
        return text


def _with_letters(text: str) -> str:
    return re.sub(r"@(\d+)@", lambda number: chr(int(number[1])), text)
