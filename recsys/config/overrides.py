"""`key=value` arguments, in Hydra's grammar but more forgiving.

No key needs a `+`, a key may hold a glob, and text that the grammar has no place for (a path
with brackets or accents, say) is taken as typed.
"""

import re
from collections.abc import Iterable, Sequence
from functools import lru_cache
from typing import Any, NamedTuple

from hydra.core.override_parser.overrides_parser import OverridesParser
from hydra.core.override_parser.types import Glob, Override, Quote, QuotedString, Transformer
from hydra.errors import HydraException

from recsys.config.tree import NAME, Tree, Word, merge, nest
from recsys.errors import UserError
from recsys.storage.paths import refuse_secrets

# A quote opens only where a value begins, so that an apostrophe is a letter.
_TOKEN = re.compile(r"""(?<![^,:\[{(])\s*(['"])(?:\\.|(?!\1).)*\1|\\[,()\[\]{}]|.""", re.DOTALL)


class Argument(NamedTuple):
    """One argument. In a run of a sweep, `text` is the value that was chosen for it."""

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
        if (override := grammar(self.text)) and override.is_sweep_override():
            key, text = self.key, self.text
            raise UserError(
                f"{key}={text} has several values. For a list write {key}=[{text}], for one text "
                f"\"{key}='{text}'\", and for a sweep add --multirun."
            )
        return _value(self.text)

    @property
    def is_span(self) -> bool:
        """Whether it is a range or an interval, from which the sweeper draws the numbers."""
        override = grammar(self.text)
        return bool(override and (override.is_range_sweep() or override.is_interval_sweep()))

    def lies_under(self, other: "Argument") -> bool:
        return self.path[: len(other.path)] == other.path

    def choices(self, options: list[str]) -> list[str]:
        """The values that a sweep tries, as typed. Of an interval, the middle.

        `options` are the names from which `glob(...)` picks.
        """
        listed = re.fullmatch(r"choice *\((.*)\)", self.text)
        if (items := _split(listed[1] if listed else self.text)) and (listed or items[1:]):
            return items
        if not (override := grammar(self.text)) or not override.is_sweep_override():
            return [self.text]
        sweep: Any = override.value()
        if override.is_interval_sweep():
            if sweep.start > sweep.end or ("log" in sweep.tags and sweep.start <= 0):
                problem = "must go from low to high, and on a log scale start above 0."
                raise UserError(f"{self.key}={self.text}: an interval {problem}")
            return [str(type(sweep.end)((sweep.start + sweep.end) / 2))]
        if isinstance(sweep, Glob):
            texts = sweep.filter(options)
        else:
            texts = list(map(_text_of, override.sweep_iterator()))
        if not texts:
            raise UserError(f"{self.key}={self.text} has no values to sweep over.")
        return texts


def parse(arguments: Sequence[str]) -> list[Argument]:
    """Split the arguments into keys and values. Of two for one key, the later counts."""
    if isinstance(arguments, str):
        raise UserError(f"Overrides are a list, such as {arguments.split()!r}, not one string.")
    found: list[Argument] = []
    for typed in arguments:
        key, equals, text = typed.partition("=")
        # Hydra's optimizer@tables.user.optimizer=adam is our tables.user.optimizer=adam.
        new = Argument(typed, re.sub(r"^[+~]*(\w+@)?", "", key), text)
        refuse_secrets("" if new.is_hydras else typed)
        if not (equals or new.deletes) or not all(new.path):
            raise UserError(f"{typed!r} is not a setting. Write key=value, as in trainer.epochs=3.")
        found = [*(it for it in found if (it.key, it.deletes) != (new.key, new.deletes)), new]
    return found


def to_tree(arguments: Iterable[Argument]) -> Tree:
    """One layer of settings, in which a choice of option and its sub-keys may come in any order."""
    tree: Tree = {}
    for argument in sorted(arguments, key=lambda it: len(it.path) - (it.path[-1] == NAME)):
        tree = merge(tree, nest(argument.path, argument.value))
    return tree


@lru_cache(maxsize=1024)
def grammar(text: str) -> Override | None:
    """A value as Hydra reads it, or None if Hydra can't."""
    try:
        return OverridesParser.create().parse_override(f"key={text}")
    except HydraException:
        return None


def spelled(text: str) -> str:
    """`text` as one value of Hydra's grammar, in quotes if it needs them."""
    override = grammar(text)
    if override is None or override.is_sweep_override():
        return quoted(text)
    is_plain = not isinstance(override.value(), str) or re.fullmatch(r"[\w./-]+", text)
    return text if is_plain else quoted(_value(text))


def quoted(text: str) -> str:
    """Text as Hydra's grammar reads it back unchanged."""
    return QuotedString(text, Quote.single).with_quotes()


def _text_of(choice: Any) -> str:
    return quoted(choice) if isinstance(choice, str) else Transformer.str(choice)


def _value(text: str, is_item: bool = False) -> Any:
    """What `text` stands for. The grammar alone would refuse accents, and respell 0.10 as 0.1."""
    brackets, inner = text[:1] + text[-1:], text[1:-1].rstrip().removesuffix(",")
    if brackets in ("[]", "{}") and (items := _split(inner)) is not None:
        if brackets == "[]":
            return [_value(item, True) for item in items]
        pairs = [item.partition(":") for item in items]
        if all(colon for _, colon, _ in pairs):
            return {str(_value(k.strip(), True)): _value(v.strip(), True) for k, _, v in pairs}
    if (override := grammar(text)) is None or override.is_sweep_override():
        return text
    value = override.value()
    if isinstance(value, bool | int | float):
        word = Word(text)
        word.parsed = value
        return word
    is_bare = isinstance(value, str) and not (is_item or text.lstrip().startswith(("'", '"')))
    return text if is_bare else value


def _split(text: str) -> list[str] | None:
    """The items between the commas outside quotes and brackets. None if it is no such list."""
    items, depth = [""], 0
    for token in (match[0] for match in _TOKEN.finditer(text)):
        depth += (token in "([{") - (token in ")]}")
        if depth < 0:
            return None
        if token == "," and not depth:
            items.append("")
        else:
            items[-1] += token
    items = [item.strip() for item in items] if text.strip() else []
    return items if all(items) and not depth else None
