"""What features and tables are called, and the other spellings that settings may use."""

import re
from collections import Counter
from dataclasses import dataclass, field, replace

from recsys.data.schema import public_name
from recsys.data.settings import Feature
from recsys.errors import UserError

_TYPE = re.compile(r"(?<=.):(token|float)(_seq)?(?=(_hour|_weekday|_bucket)?$)")


@dataclass
class Names:
    revision: int
    _given: dict[str, str] = field(default_factory=dict)
    """For each feature and named table, the name that it was made from."""

    def of(self, given: str) -> str:
        """Without a header's type, which a guessed name may hold before its suffix."""
        if self.revision > 1:
            given = _TYPE.sub("", given)
        return public_name(given, self.revision)

    def add(self, features: dict[str, Feature], given: str, spec: Feature) -> None:
        name = self.of(given)
        if name in features:
            name = public_name(given, self.revision)
        if other := features.get(name):
            column = spec.column or given
            raise UserError(
                f"The features of {other.column or other.columns!r} and {column!r} "
                f"would both be called {name!r}. Name one in full, as in "
                f"data.features={{new_name: {{kind: {spec.kind}, column: {column}}}}}."
            )
        features[name] = spec
        self._given[name] = given

    def linked(self, features: dict[str, Feature]) -> dict[str, Feature]:
        """The features, with each `of` and `table` in its one spelling."""
        for spec in features.values():
            if spec.table and self.of(spec.table) != public_name(spec.table, 1):
                self._given.setdefault(self.of(spec.table), spec.table)
        current = {former: name for name, former in self.former().items()}

        def meant(given: str | None) -> str | None:
            return given and current.get(self.of(given), self.of(given))

        return {
            name: replace(spec, of=meant(spec.of), table=meant(spec.table))
            for name, spec in features.items()
        }

    def former(self) -> dict[str, str]:
        """The names of revision 1, where they differ and can mean only one thing."""
        names = {name: public_name(given, 1) for name, given in self._given.items()}
        uses = Counter([*names, *names.values()])
        return {name: former for name, former in names.items() if uses[former] == 1}
