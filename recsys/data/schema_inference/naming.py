"""What features and tables are called."""

import re
from collections.abc import Mapping
from dataclasses import dataclass, replace

from recsys.data.schema import public_name
from recsys.data.settings import Feature
from recsys.errors import UserError

_TYPE = re.compile(r"(?<=.):(token|float)(_seq)?(?=(_hour|_weekday|_bucket)?$)")


@dataclass(frozen=True)
class Names:
    """Makes names from those that a user or a file's header gives."""

    kept: Mapping[str, str]
    """See `Schema.names`."""

    def of(self, given: str) -> str:
        """The name without a header's type, which a guessed name may hold before its suffix."""
        return self.kept.get(given) or public_name(_TYPE.sub("", given))

    def add(self, features: dict[str, Feature], given: str, spec: Feature) -> None:
        name = self.of(given)
        if name in features:
            name = public_name(given)
        if other := features.get(name):
            column = spec.column or given
            raise UserError(
                f"The features of {other.column or other.columns!r} and {column!r} "
                f"would both be called {name!r}. Name one in full, as in "
                f"data.features={{new_name: {{kind: {spec.kind}, column: {column}}}}}."
            )
        features[name] = spec

    def linked(self, features: dict[str, Feature]) -> dict[str, Feature]:
        """The features, with each `of` and `table` in its one spelling."""
        return {
            name: replace(it, of=it.of and self.of(it.of), table=it.table and self.of(it.table))
            for name, it in features.items()
        }
