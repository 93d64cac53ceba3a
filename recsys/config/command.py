"""The pass over a command's arguments that spells them as Hydra's overrides."""

import re
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from itertools import product
from typing import Any

from hydra.core.config_store import ConfigStore

from recsys.config.library import GROUPS, Library, compose_with_hydra
from recsys.config.overrides import Argument, grammar, parse, quoted, spelled
from recsys.config.recipes import RecipeReader
from recsys.config.source import searching
from recsys.config.tree import REQUIRED, Tree, Word, escape, merge, nest, parsed
from recsys.errors import SettingError, UserError

AS_TEXT = "_text_"
"""Holds, as text, the arguments that Hydra's overrides can't express."""
_PLAIN_KEY = re.compile(r"(tables\.[a-z][\w-]*\.)?([a-z]\w*\.)?[a-z]\w*", re.ASCII | re.IGNORECASE)


class CommandLine:
    """The arguments of a run, or with `multirun` those of a sweep, over a library's files."""

    def __init__(self, arguments: Sequence[Argument], library: Library, multirun: bool) -> None:
        self.arguments, self.library, self.multirun = arguments, library, multirun
        self._choices = {
            it: it.choices(library.options(it.key))
            if multirun and not (it.deletes or it.is_hydras)
            else [it.text]
            for it in arguments
        }
        self.swept = [it for it in arguments if self._choices[it] != [it.text]]
        self.picked = {it.key for it in arguments if self._picks(it)}
        """The groups whose option an argument picks."""
        self._reader = RecipeReader(library, next(self.grid()), self.picked & set(GROUPS))
        self._keys = {it.key: self._key(it) for it in arguments if self._goes_to_hydra(it)}

    def grid(self) -> Iterator[list[Argument]]:
        """The arguments of each combination."""
        for texts in product(*self._choices.values()):
            yield [it._replace(text=text) for it, text in zip(self.arguments, texts, strict=True)]

    def each_choice(self) -> Iterator[list[Argument]]:
        """The first combination, and then each other choice in it. Of a range, the last alone."""
        yield (first := next(self.grid()))
        for place, (it, (_, *others)) in enumerate(self._choices.items()):
            for text in others[-1:] if it.is_span else others:
                yield [*first[:place], it._replace(text=text), *first[place + 1 :]]

    def overrides(self, run: Sequence[Argument] | None = None) -> list[str]:
        """Hydra's overrides for the whole command, or for one `run` of it."""
        found = []
        for it, own in zip(self.arguments, run or self.arguments, strict=True):
            if it.is_hydras:
                found.append(_for_hydra_itself(it))
            elif self._goes_to_hydra(it) and it.is_span:
                found.append(f"{self._keys[it.key]}={own.text}")
            elif self._goes_to_hydra(it):
                words, texts = self._words(it), [own.text] if run else self._choices[it]
                found.append(f"{self._keys[it.key]}={','.join(words[text] for text in texts)}")
        return [*found, "+hydra/recsys=keys"]

    def chosen(self, overrides: Sequence[str]) -> dict[str, str]:
        """By key and as typed, what the sweeper chose for the run with these overrides."""
        given = dict(override.split("=", 1) for override in overrides)
        # A sweeper may have keys of its own, such as those of Optuna's custom_search_space.
        values = {k.lstrip("+"): v for k, v in given.items() if k not in self._keys.values()}
        for it in self.swept:
            word = given[self._keys[it.key]]
            texts = {} if it.is_span else {_read(v): k for k, v in self._words(it).items()}
            values[it.key] = word if it.is_span else texts[_read(word)]
        return values

    def run_with(self, values: dict[str, str]) -> list[Argument]:
        """The arguments of the run for which the sweeper chose `values`."""
        more = parse([f"{key}={text}" for key, text in values.items() if key not in self._keys])
        texts = {it: values[it.key] for it in self.swept}
        return [it._replace(text=texts.get(it, it.text)) for it in self.arguments] + more

    @contextmanager
    def searching(self) -> Iterator[None]:
        """Let Hydra start over the library, and take the overrides' keys without a `+`."""
        keys: Tree = {}
        for key, name in self._keys.items():
            keys = keys if key in self.picked else merge(keys, nest(name.split("."), REQUIRED))
        with searching(self.library.folders, self._reader):
            ConfigStore.instance().store("keys", keys, "hydra/recsys", "_global_", "recsys")
            yield

    def compose(self, run: Sequence[Argument]) -> Tree:
        """Hydra's whole config for one run, as plain data."""
        with self.searching():
            return compose_with_hydra(self.library.name, self.overrides(run), whole=True)

    def _values(self, it: Argument) -> list[Any]:
        return [None if it.deletes else it._replace(text=text).value for text in self._choices[it]]

    def _picks(self, it: Argument) -> bool:
        if it.key in GROUPS:
            if any(other.deletes and other.key == it.key for other in self.arguments):
                return False
            names = self.library.options(it.key)
            return all(v in names or str(v).endswith((".yaml", ".yml")) for v in self._values(it))
        return not it.is_hydras and self.library.is_group(it.key)

    def _goes_to_hydra(self, it: Argument) -> bool:
        """Hydra's `~` would refuse a key that only a class has."""
        return not it.is_hydras and (not it.deletes or self._picks(it))

    def _key(self, it: Argument) -> str:
        """Hydra's keys have no globs or accents, and its overrides would merge two options."""
        if it.key in self.picked:
            return it.key if it.key in self._reader.listed else f"+{it.key}"
        others = [other for other in self.arguments if other is not it]
        overlaps = any(o.lies_under(it) or (o.deletes and it.lies_under(o)) for o in others)
        merges = any(isinstance(value, dict) for value in self._values(it))
        if _PLAIN_KEY.fullmatch(it.key) and not (overlaps or merges or it.key in GROUPS):
            return it.key
        coded = re.sub(r"[^\w.]", lambda letter: f"${ord(letter[0]):x}", it.key, flags=re.ASCII)
        return f"{AS_TEXT}.{coded.replace('.', '-')}"

    def _words(self, it: Argument) -> dict[str, str]:
        """For each choice as typed, its spelling for Hydra."""
        texts = self._choices[it]
        if it.key in self.picked:
            return dict(zip(texts, (self._option(it, v) for v in self._values(it)), strict=True))
        words = {text: spelled(text) for text in texts}
        # Hydra can't tell 1.1 from 1.10.
        are_distinct = len({_read(word) for word in words.values()}) == len(words)
        if are_distinct and not self._keys[it.key].startswith(AS_TEXT):
            return words
        return {text: quoted(escape(text)) for text in texts}

    def _option(self, it: Argument, name: Any) -> str:
        if name is None:
            return "[]"  # Hydra has no null for a group.
        if not isinstance(name, str):
            raise SettingError(it.key, parsed(name), "must name one recipe.")
        return (quoted if isinstance(name, Word) else spelled)(self.library.find(it.key, name))


def _for_hydra_itself(it: Argument) -> str:
    if it.key == "hydra.searchpath":
        raise UserError(f"{it.typed}: name the folder with --config-dir.")
    return it.typed if grammar(it.text) else f"{it.typed.partition('=')[0]}={quoted(it.text)}"


def _read(word: str) -> str:
    """What stays the same of a value, however a sweeper spells it."""
    override = grammar(word)
    return repr(override and override.value())
