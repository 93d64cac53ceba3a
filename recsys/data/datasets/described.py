"""`data=described`: sizes in place of files."""

from dataclasses import dataclass

from recsys.errors import require


@dataclass(frozen=True)
class DescribedTable:
    """The sizes of one embedding table."""

    rows: int
    """The table's height."""
    ids_per_bag: float = 1.0
    """How many ids an example looks up in it, on average."""

    def __post_init__(self) -> None:
        require(self.rows >= 1, "rows", self.rows, "must be at least 1.")
        fits = 0 < self.ids_per_bag < float("inf")
        require(fits, "ids_per_bag", self.ids_per_bag, "must be above 0.")


@dataclass(frozen=True)
class DescribedData:
    """The sizes of a data set without its files. Enough to plan, not to train."""

    tables: dict[str, DescribedTable]
    """By name, as in `data.tables.user.rows=1000000`."""
    numbers: int = 0
    """How many numeric columns there are."""

    def __post_init__(self) -> None:
        require(bool(self.tables), "tables", self.tables, "needs a table: tables.user.rows=1000.")
        require(self.numbers >= 0, "numbers", self.numbers, "cannot be negative.")
