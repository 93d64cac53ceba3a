"""`kind: list`, `kind: text` and `kind: history`."""

from recsys.data.kinds.base import BagKind


class IdList(BagKind):
    """A bag of ids, which may have weights."""

    name, words, keys = "list", "id list", (*BagKind.keys, "separator", "weights")


class Text(BagKind):
    """A bag of a text's words."""

    name, words, reads = "text", "words", "text"


class History(BagKind):
    """Items in order, oldest first, in the item's table."""

    name, is_history = "history", True
    keys = ("column", "of", "separator", "max_length", "pooling", "positives_only")
