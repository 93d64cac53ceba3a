"""A job's settings in the terms that Hydra's runtime takes, and its choices in ours again."""

import re
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from datetime import datetime
from itertools import product
from typing import Any

import hydra
from hydra.core.config_store import ConfigStore
from hydra.core.hydra_config import HydraConfig
from hydra.core.override_parser.types import Glob, Quote, QuotedString
from hydra.errors import HydraException
from omegaconf.errors import OmegaConfBaseException

from recsys.config import Config
from recsys.config.composing import Merged
from recsys.config.library import GROUPS, Library, reason
from recsys.config.overrides import Argument, grammar, parse
from recsys.config.tree import NAME, REQUIRED, STARTED, Tree, escape, find, merge, parsed
from recsys.data.infer.escaping import is_literal
from recsys.errors import UserError

STAND_INS = ["hydra.job.num=0", "hydra.job.id=0", "hydra.runtime.output_dir=${hydra.run.dir}"]
"""For what Hydra knows only once a job runs."""


@dataclass
class Translation:
    """`overrides` say to Hydra what `arguments` say to us."""

    library: Library
    arguments: Sequence[Argument]
    multirun: bool = False
    settings: Tree = field(default_factory=dict)
    """What Hydra is to hold before the overrides. Its own merge would keep what an option drops."""
    _ours: dict[str, str] = field(default_factory=dict)

    def hold(self, settings: Tree) -> None:
        """Take the first job's `settings`, but for those that a swept option would change."""
        groups = {
            it.key for it in self.swept() if it.key in GROUPS or self.library.is_group(it.key)
        }
        if groups <= set(GROUPS):
            self.settings = {key: value for key, value in settings.items() if key not in groups}

    def overrides(self, values: bool = True) -> list[str]:
        """Without `values`, only those that `settings` can't stand for."""
        for name, node in (("reset", dict.fromkeys(self.settings)), ("settings", self.settings)):
            ConfigStore.instance().store(name, node, "hydra/recsys", "_global_", "recsys")
        found = [self._override(it, values) for it in self.arguments]
        return [*filter(None, found), *["+hydra/recsys=[reset,settings]"] * bool(self.settings)]

    def composed(self, rough: bool = False) -> Any:
        """Hydra's whole config, as a job would see it. Nothing may be swept.

        A `rough` one names no folders, which may refer to defaults that only `settings` hold.
        """
        with self.library.hydra(), as_mistakes():
            overrides = [*self.overrides(), *STAND_INS]
            overrides += [
                "hydra.run.dir=runs",
                "hydra.sweep.dir=runs",
                "hydra.sweep.subdir=0",
            ] * rough
            return hydra.compose(self.library.name, overrides, return_hydra_config=True)

    def swept(self) -> list[Argument]:
        return [it for it in self.arguments if self.choices(it) != [it.text]]

    def choices(self, argument: Argument) -> list[str]:
        """As typed, where the grammar would respell 0.10 as 0.1. Of an interval, the middle."""
        key, text = argument.key, argument.text
        if not self.multirun or argument.deletes or argument.is_hydras:
            return [text]
        if (override := grammar(text)) is None:
            plain = all(text.split(",")) and not set(text) & set("[]{}'\"")
            return text.split(",") if plain else [text]
        if not override.is_sweep_override():
            return [text]
        sweep: Any = override.value()
        if override.is_interval_sweep():
            if sweep.start > sweep.end or ("log" in sweep.tags and sweep.start <= 0):
                problem = "must go from low to high, and on a log scale start above 0."
                raise UserError(f"{key}={text}: an interval {problem}")
            return [str(type(sweep.end)((sweep.start + sweep.end) / 2))]
        if isinstance(sweep, Glob):
            choices = sweep.filter(self.library.options(key))
        else:
            choices = list(override.sweep_string_iterator())
        if not choices:
            raise UserError(f"{key}={text} has no values to sweep over.")
        typed = text.split(",")
        return typed if len(typed) == len(choices) and "(" not in text else choices

    def grid(self) -> Iterator[list[Argument]]:
        """The arguments of each combination."""
        for texts in product(*map(self.choices, self.arguments)):
            yield [it._replace(text=text) for it, text in zip(self.arguments, texts, strict=True)]

    def each_choice(self) -> Iterator[list[Argument]]:
        """The first combination, and then each other choice in it. Of a range, the last alone."""
        yield (first := next(self.grid()))
        for place, it in enumerate(self.arguments):
            others = self.choices(it)[1:]
            for text in others[-1:] if re.search(r"\brange *\(", it.text) else others:
                yield [*first[:place], it._replace(text=text), *first[place + 1 :]]

    def chosen(self, overrides: Sequence[str]) -> dict[str, str]:
        """By key, what the sweeper chose for the job that Hydra gave these overrides."""
        fixed = {it.key for it in self.arguments} - {it.key for it in self.swept()}
        values = {}
        for override in overrides:
            key, _, text = override.partition("=")
            key = self._ours.get(key, key.lstrip("+~"))
            if key not in fixed:
                values[key] = self._ours.get(override, text)
        return values

    def job(self, values: dict[str, str]) -> list[Argument]:
        known = {it.key for it in self.arguments}
        more = parse([f"{key}={text}" for key, text in values.items() if key not in known])
        return [it._replace(text=values.get(it.key, it.text)) for it in self.arguments] + more

    def _override(self, argument: Argument, with_values: bool) -> str | None:
        key, library, choices = argument.key, self.library, self.choices(argument)
        if argument.is_hydras:
            return argument.typed
        is_recipe = key not in GROUPS and library.is_group(key)
        if is_recipe and (argument.deletes or argument.text == "null"):
            return library.choosing({key: None})[0] if library.key_of(key) == key else None
        values = [argument._replace(text=text).value for text in choices]
        if is_recipe or (key in GROUPS and all(it in library.options(key) for it in values)):
            name = library.key_of(key)  # Hydra has no null for a group, but an empty list.
            texts = ["[]" if it is None else library.find(key, it) for it in values]
        elif argument.deletes or not with_values:
            return None
        else:
            name, texts = self._key(argument), choices
        self._ours[name] = key
        words = [spelled(text) for text in texts]
        self._ours |= {f"{name}={it}": text for it, text in zip(words, choices, strict=True)}
        is_span = choices != [argument.text] and re.search(r"(range|interval) *\(", argument.text)
        return f"{name}={argument.text if is_span else ','.join(words)}"

    def _key(self, argument: Argument) -> str:
        """The grammar has no globs and no accents, and wants `++` where a key may be new."""
        path = (*argument.path, NAME) if argument.key in GROUPS else argument.path
        if len(path) <= 2 and not isinstance(find(self.settings, path), dict | type(...)):
            return argument.key
        parts = [
            it if re.fullmatch(r"[a-zA-Z_][\w-]*|0|[1-9]\d*", it, re.A) else _coded(it)
            for it in path
        ]
        return "++" + ".".join(parts)


def _coded(name: str) -> str:
    return "$" + re.sub(r"[^\w-]", lambda letter: f"${ord(letter[0]):x}", name, flags=re.ASCII)


def spelled(text: str) -> str:
    """As one value of the grammar."""
    override = grammar(text)
    if override is None or override.is_sweep_override():
        return quoted(text)
    return override.get_value_element_as_str()


def spelt_out(merged: Merged, config: Config) -> Tree:
    """All settings, with their defaults, and with `${...}` as it was written."""
    tables: Tree = {}
    for pattern, values in merged.tables:
        tables[pattern] = merge(tables.pop(pattern, None), parsed(values))
    return _as_written(escape(config.stored), parsed(merged.tree)) | {"tables": tables}


def _as_written(stored: Any, written: Any) -> Any:
    if isinstance(stored, dict) and isinstance(written, dict) and NAME not in written:
        both = {
            name: _as_written(stored[name], written[name]) for name in stored if name in written
        }
        return stored | {name: written[name] for name in written if name not in stored} | both
    if isinstance(stored, list) and isinstance(written, list):
        return list(map(_as_written, stored, written))
    refers = isinstance(written, str) and written != REQUIRED and not is_literal(written)
    return written if refers else stored


def asks_for_hydra(merged: Merged, arguments: Sequence[Argument]) -> bool:
    """Whether a run needs more of Hydra than the composing of its files."""
    text = str((merged.tree, merged.tables))
    refers = "${now:" in text or "${hydra" in text
    return refers or bool(merged.hydra) or any(it.is_hydras for it in arguments)


@contextmanager
def resolving(config: Any, started: datetime | None = None) -> Iterator[None]:
    """Within, `${hydra:...}` reads `config`, and `${now:...}` tells the time `started`."""
    outer, HydraConfig.instance().cfg = HydraConfig.instance().cfg, config
    token = STARTED.set(started)
    try:
        yield
    finally:
        HydraConfig.instance().cfg = outer
        STARTED.reset(token)


@contextmanager
def as_mistakes() -> Iterator[None]:
    """What Hydra refuses is the user's to mend."""
    try:
        yield
    except (HydraException, OmegaConfBaseException) as error:
        message = f"{reason(error)} {reason(error.__cause__ or Exception())}".strip()
        raise UserError(message) from None


def quoted(text: str) -> str:
    return QuotedString(text, Quote.single).with_quotes()
