"""The text of a run's `config.yaml`."""

import re
from typing import Any

import yaml

from recsys.config.tree import Tree, escape
from recsys.storage import Format

FORMAT = Format(1)


class _Dumper(yaml.SafeDumper):
    def ignore_aliases(self, data: Any) -> bool:
        return True

    def represent_str(self, data: str) -> yaml.ScalarNode:
        # Loaders disagree on what else is a number, and only double quotes hold any character.
        plain = re.fullmatch(r"([^\W\d]|/)[\w./-]*", data)
        return self.represent_scalar("tag:yaml.org,2002:str", data, None if plain else '"')


_Dumper.add_representer(str, _Dumper.represent_str)


def as_yaml(tree: Tree) -> str:
    """Text in which every name and value stays text, for `compose` and for `StoredConfig`."""
    return yaml.dump(escape(tree), Dumper=_Dumper, allow_unicode=True, sort_keys=False)
