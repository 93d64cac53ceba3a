"""What a column's name says about its cells."""

import re
import unicodedata

from recsys.data.schema import split_type

_CODE_WORDS = (
    "id ids uid uuid guid key code codes idx index row unnamed zip zipcode postcode postal hash "
    "sku isbn upc ean ip type category cat class no nr"
)
_ENTITY_WORDS = (
    "user item movie product customer member visitor session ad advertiser campaign creative "
    "publisher site app device channel store shop seller merchant brand author artist song track "
    "video article book query page city country region genre occupation os slot segment invoice"
)
_AMOUNT_WORDS = (
    "n num count cnt total sum avg mean min max age price amount cost score rate ratio size "
    "length duration seconds minutes hours days years clicks views quantity qty rating per "
    "weeks weight height width distance gain loss income salary revenue value"
)
_TIME_WORDS = "time timestamp ts date datetime at epoch dt unixtime day hour"


def words_of(name: str) -> list[str]:
    """The words in Latin letters, without their accents."""
    letters = unicodedata.normalize("NFKD", split_type(name)[0])
    plain = "".join(letter for letter in letters if not unicodedata.combining(letter))
    return [word.lower() for word in re.findall(r"[A-Z]+(?![a-z])|[A-Z]?[a-z]+", plain)]


def _says(words: list[str], vocabulary: str) -> bool:
    return not set(words).isdisjoint(vocabulary.split())


def named_as_id(name: str) -> bool:
    """Whether the name ends like `user_id`."""
    return _says(words_of(name)[-1:], "id ids")


def named_as_code(name: str) -> bool:
    """Whether the name suggests categories, as `zip` or `item` do."""
    words = words_of(name)
    if _says(words[-1:], _CODE_WORDS) or _says(words[:1], "id unnamed"):
        return True
    stems = "|".join(_ENTITY_WORDS.split())
    ends = re.fullmatch(rf"(?:{stems})(?:id|no)?|[a-z]id", "".join(words[-1:]))
    return ends is not None and not _says(words, _AMOUNT_WORDS)


def named_as_amount(name: str) -> bool:
    """Whether the name suggests a quantity, as `price` does."""
    return _says(words_of(name), _AMOUNT_WORDS)


def named_as_time(name: str) -> bool:
    """Whether the name suggests a point in time, as `created_at` does."""
    words = words_of(name)
    named = _says(words, _TIME_WORDS) or "".join(words).endswith(("time", "stamp"))
    return named and not _says(words[-1:], _CODE_WORDS)


def named_as_date(name: str) -> bool:
    """Whether the name ends like `date`."""
    return _says(words_of(name)[-1:], "date datetime datum fecha day dt at")


def named_as_ticks(name: str) -> bool:
    """Whether the name suggests elapsed time, as `step` or `secs` do."""
    return _says(words_of(name), "tick ticks step steps frame clock offset elapsed s sec secs ms")


def says_nothing(name: str) -> bool:
    """Whether it is a stand-in for a missing header, or in a script that these words are not."""
    return words_of(name) in ([], ["column"])
