"""Write reference.md from the settings' classes and the option files: `make reference`."""

import ast
import contextlib
import dataclasses
import inspect
import itertools
import re
import textwrap
from collections.abc import Collection, Iterator, Sequence
from pathlib import Path
from typing import Any, get_args

import yaml

from recsys.config.instantiate import arms_of, class_of, describe, group_of, to_plain
from recsys.config.library import GROUPS, Library
from recsys.config.schema import Settings
from recsys.config.signatures import NO_DEFAULT, keys_of, locate
from recsys.config.tables import SHARED_KEYS, TableSettings
from recsys.config.tree import REQUIRED, TARGET
from recsys.config_files import shipped_configs

PAGE = Path(__file__).with_name("reference.md")
INTRODUCTION = """\
# Config reference

Every key, with its default. [Configuration](configuration.md) tells how to set them.
`make reference` writes this page from the code, and a test fails when the two differ.
"""
KEY_COLUMNS = ["Key", "Values", "Default", "Meaning"]

Row = tuple[str, ...]


def render() -> str:
    library = Library()
    keys = keys_of(Settings)
    defaults = yaml.safe_load((shipped_configs() / "config.yaml").read_text())["defaults"]
    chosen = {group: name for item in defaults if item != "_self_" for group, name in item.items()}
    parts = [INTRODUCTION, "## Top level\n"]
    parts += [table(KEY_COLUMNS, key_rows(Settings, "", chosen))]
    shared = ", ".join(f"`{key}`" for key in SHARED_KEYS)
    parts += ["## tables\n", f"`tables.<name>` takes {shared}, and:\n"]
    parts += [table(KEY_COLUMNS, key_rows(TableSettings, "tables.<name>.", without=SHARED_KEYS))]
    for name, key in keys.items():
        base = next(filter(None, map(class_of, arms_of(key.hint))), None)
        if name in GROUPS and base:
            parts += [f"## {name}\n", *group_section(library, name, base)]
        elif base:
            parts += [f"## {name}\n", table(KEY_COLUMNS, key_rows(base, f"{name}."))]
    recipes = [(f"`{name}`", comment("experiment", name)) for name in library.options("experiment")]
    parts += ["## experiment\n", table(["Recipe", "What it is"], recipes)]
    return "\n".join(parts)


def group_section(library: Library, group: str, base: type) -> Iterator[str]:
    """A table of the options, then the keys that all share, then those of each class."""
    rows, classes = [], {}
    for name in library.options(group):
        values = library.option(group, name, group)
        target = values.pop(TARGET, None)
        cls = base if target in (None, REQUIRED) else locate(target, object, group, False)
        ours = cls.__module__.startswith("recsys.")
        about = comment(group, name) or (summary(cls) if cls is not base and ours else "")
        if target == REQUIRED:
            about = f"A subclass of your own, named by `{group}.{TARGET}`."
        elif ours and cls is not base:
            classes[name] = cls
        elif cls is not base:
            about = f"`{target}`, with its arguments as keys."
        own = {k: v for k, v in values.items() if v != getattr(keys_of(cls).get(k), "default", ...)}
        rows.append((f"`{name}`", about, settings_cell(own)))
    yield table(["Option", "What it is", "Beyond the defaults"], rows)
    common = base.__module__.startswith("recsys.") and group not in ("optimizer", "init")
    if common:
        yield table(KEY_COLUMNS, key_rows(base, f"{group}."))
        yield from nested_tables(base, f"{group}.", ())
    yield from option_sections(group, classes, base if common else None)


def option_sections(group: str, classes: dict[str, type], base: type | None) -> Iterator[str]:
    """Each option's keys beyond those of `base`. Options with equal keys share a section."""

    def described(cls: type) -> set[str]:
        return {"inputs", "params", *(keys_of(base) if base and issubclass(cls, base) else ())}

    options: dict[tuple[Row, ...], list[str]] = {}
    for name, cls in classes.items():
        if rows := key_rows(cls, f"{group}.", without=described(cls)):
            options.setdefault(tuple(rows), []).append(name)
    first_with: dict[Row, str] = {}
    for its_rows, names in options.items():
        yield f"### {', '.join(f'`{group}={name}`' for name in names)}\n"
        yield from without_repeats(its_rows, first_with)
        first_with = dict.fromkeys(its_rows, names[0]) | first_with
        yield from nested_tables(classes[names[0]], f"{group}.", described(classes[names[0]]))


def without_repeats(rows: Sequence[Row], first_with: dict[Row, str]) -> Iterator[str]:
    """A table of `rows`. Where an earlier option has several of them, they are only named."""
    for other in dict.fromkeys(first_with.values()):
        same = [row for row in rows if first_with.get(row) == other]
        if len(same) > 1:
            yield f"As for `{other}`: {', '.join(row[0] for row in same)}.\n"
            rows = [row for row in rows if row not in same]
    if rows:
        yield table(KEY_COLUMNS, rows)


def nested_tables(cls: type, prefix: str, without: Collection[str]) -> Iterator[str]:
    for name, key in keys_of(cls).items():
        for inner in filter(dataclasses.is_dataclass, get_args(key.hint)):
            if name not in without and isinstance(inner, type) and not group_of(inner):
                path = f"{prefix}{name}.{'<name>' if get_args(key.hint)[0] is str else '<n>'}"
                yield f"#### `{path}`\n"
                yield table(KEY_COLUMNS, key_rows(inner, f"{path}."))


def key_rows(
    cls: type, prefix: str, defaults: dict[str, str] | None = None, without: Collection[str] = ()
) -> list[Row]:
    rows, meanings = [], descriptions(cls)
    for name, key in keys_of(cls).items():
        if name in without:
            continue
        if not meanings.get(name):
            raise ValueError(f"{cls.__name__}.{name} has no description")
        values, default = describe(key.hint), "required"
        if key.default is not NO_DEFAULT:
            default = f"`{flow(to_plain(key.default, key.hint, sparse=True))}`"
        for arm in arms_of(key.hint):
            if group := group_of(class_of(arm)):
                values = f"an option of [{group}](#{group})"
        if name in (defaults or {}):
            default = f"`{(defaults or {})[name]}`"
        rows.append((f"`{prefix}{name}`", values, default.replace("`{}`", ""), meanings[name]))
    return rows


def descriptions(cls: type) -> dict[str, str]:
    """The docstring under each field, or each entry of the class's `Args:` section."""
    found = {}
    for owner in reversed(cls.__mro__):
        if not owner.__module__.startswith("recsys."):
            continue
        arguments = inspect.cleandoc(owner.__doc__ or "").partition("Args:\n")[2]
        found |= re.findall(r"^    (\w+): (.*(?:\n {5,}.*)*)", arguments, re.MULTILINE)
        body: Any = ast.parse(textwrap.dedent(inspect.getsource(owner))).body[0]
        for field, below in itertools.pairwise(body.body):
            with contextlib.suppress(AttributeError):
                if isinstance(field, ast.AnnAssign) and isinstance(below, ast.Expr):
                    found[field.target.id] = below.value.value
    return found


def summary(cls: type) -> str:
    """The docstring's first paragraph, with the formulas that follow if it ends in a colon."""
    first, *rest = inspect.cleandoc(cls.__doc__ or "").split("\n\n")
    if first.endswith(":"):
        return f"{first} `{'; '.join(map(str.strip, rest[0].splitlines()))}`."
    return first


def comment(group: str, name: str) -> str:
    """The first sentence of the comment that opens an option's file."""
    lines = (shipped_configs() / group / f"{name}.yaml").read_text().splitlines()
    opening = itertools.takewhile(lambda line: line.startswith("#"), lines)
    text = " ".join(line.lstrip("# ") for line in opening if "@package" not in line)
    return re.split(r"(?<=[a-z)`\d]{2}\.) ", text)[0]


def settings_cell(values: dict[str, Any]) -> str:
    text = ", ".join(
        f"needs `{key}`" if value in (REQUIRED, {}) else f"`{key}={flow(value)}`"
        for key, value in values.items()
    )
    return text if len(text) <= 120 else "sets " + ", ".join(f"`{key}`" for key in values)


def flow(value: Any) -> str:
    return yaml.safe_dump([value], default_flow_style=True, width=9999, sort_keys=False)[1:-2]


def table(header: list[str], rows: Sequence[Row]) -> str:
    """Columns with nothing in them are left out."""
    filled = [any(column) for column in zip(*rows, strict=True)]
    lines = (itertools.compress(it, filled) for it in [header, ["---"] * len(header), *rows])
    cells = ([" ".join(cell.split()).replace("|", "\\|") for cell in line] for line in lines)
    return "".join(f"| {' | '.join(line)} |\n" for line in cells)


if __name__ == "__main__":
    PAGE.write_text(render(), encoding="utf-8")
