"""What requests looked up lately in stored ids and columns, since candidates come up again."""

from collections.abc import Callable, Hashable
from operator import itemgetter
from typing import Any

_FEW_KEYS = 16
_MOST_ENTRIES = 2**18
"""Of all sources together. An entry takes about 100 bytes, and an id's own text."""
_LONGEST = 100
_ABSENT = object()


class Memo:
    """Keeps lookups whose answers never change, and forgets all when full. Any thread may call."""

    def __init__(self) -> None:
        self._sources: dict[Hashable, dict[Any, Any]] = {}
        self._entries = 0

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
            found = [known.get(key, _ABSENT) for key in keys]
        places = [place for place, it in enumerate(found) if it is _ABSENT]
        wanted = [keys[place] for place in places]
        # Equal texts are kept as one, which the processor's cache then holds.
        equal = self._sources.setdefault(None, {})
        for place, key, it in zip(places, wanted, find(wanted), strict=True):
            found[place], text = it, key if type(key) is str else it
            if it != -1 and (type(text) is not str or len(text) <= _LONGEST):
                known[key] = equal.setdefault(it, it) if type(it) is str else it
                self._entries += 1
        if self._entries > _MOST_ENTRIES:
            self._sources, self._entries = {}, 0
        return found
