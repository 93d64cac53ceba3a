"""What requests looked up lately in stored ids and columns, since candidates come up again."""

from collections.abc import Callable, Hashable
from itertools import chain, filterfalse
from operator import itemgetter
from typing import Any

_FEW_KEYS = 16
_MOST_ENTRIES = 2**18
"""Of all sources together. An entry takes about 100 bytes, and an id's own text."""
_LONGEST = 100


class Memo:
    """Keeps lookups whose answers never change, and forgets all when full. Any thread may call."""

    def __init__(self) -> None:
        self._sources: dict[Hashable, dict[Any, Any]] = {}

    def get(
        self, source: Hashable, keys: list[Any], find: Callable[[list[Any]], list[Any]]
    ) -> list[Any]:
        """`find(keys)`. It keeps no long text, and no -1: an absent id may yet be added."""
        if len(keys) < _FEW_KEYS:
            return find(keys)
        known = self._sources.setdefault(source, {})
        try:
            return list(itemgetter(*keys)(known))
        except KeyError:
            wanted = list(filterfalse(known.__contains__, keys))
        found = find(wanted)
        texts = (its for its in (wanted, found) if its and type(its[0]) is str)
        if max(map(len, chain(*texts)), default=0) <= _LONGEST:
            self._keep(known, wanted, found)
        if len(wanted) == len(keys):
            return found
        return list(map(dict(zip(wanted, found, strict=True)).get, keys, map(known.get, keys)))

    def _keep(self, known: dict[Any, Any], keys: list[Any], values: list[Any]) -> None:
        if values and type(values[0]) is str:
            # Equal texts are kept as one, which the processor's cache then holds.
            values = list(map(self._sources.setdefault(None, {}).setdefault, values, values))
        pairs = zip(keys, values, strict=True)
        known.update((it for it in pairs if it[1] != -1) if -1 in values else pairs)
        if sum(map(len, list(self._sources.values()))) > _MOST_ENTRIES:
            self._sources = {}
