"""What a user chooses for each table."""

from collections.abc import Mapping
from dataclasses import dataclass, field, fields
from functools import cached_property
from typing import Literal, get_args

from recsys.embedding.init.policy import Init
from recsys.errors import SettingError, require, require_one_of
from recsys.optim import RowwiseAdagrad, Rule
from recsys.optim.backlog import STAMP
from recsys.optim.tracing import with_idle_rows

Place = Literal["device", "managed", "managed_cached", "host", "disk"]
Dtype = Literal["fp32", "bf16"]
Sharding = Literal[
    "auto",
    "table_wise",
    "row_wise",
    "column_wise",
    "data_parallel",
    "table_row_wise",
    "table_column_wise",
    "grid",
]
BackendName = Literal["auto", "cpu", "fbgemm", "triton", "portable"]

MANAGED = ("managed", "managed_cached")
SPLITS_COLUMNS = ("column_wise", "table_column_wise", "grid")


@dataclass(frozen=True)
class Placement:
    """Where a table's weights and optimizer state live. It never changes the result."""

    weights: Place = "device"
    """The place of the weights."""
    state: Place = "device"
    """The place of the optimizer's state."""
    states: dict[str, Place] = field(default_factory=dict)
    """The place of single states, such as `m`, `v` or `ema`."""
    cache_fraction: float = 0.2
    """`managed_cached`: the share of the rows that the GPU's cache holds."""
    directory: str | None = None
    """`disk`: the folder for the files; by default the run's."""

    def __post_init__(self) -> None:
        chosen = {"weights": self.weights, "state": self.state}
        chosen |= {f"states.{name}": place for name, place in self.states.items()}
        for key, place in chosen.items():
            require_one_of(key, place, get_args(Place))
        fraction = self.cache_fraction
        require(0 < fraction <= 1, "cache_fraction", fraction, "must be above 0 and at most 1.")
        on_a_disk = "://" not in str(self.directory)
        require(on_a_disk, "directory", self.directory, "must be a folder on each machine's disk.")

    def of_weights_alone(self) -> "Placement":
        """The same for a table that has no state."""
        fraction = (self if self.weights == "managed_cached" else Placement()).cache_fraction
        directory = self.directory if self.weights == "disk" else None
        return Placement(self.weights, cache_fraction=fraction, directory=directory)


@dataclass(frozen=True)
class Dtypes:
    """How weights and state are stored. Arithmetic is fp32; bf16 is rounded stochastically."""

    weights: Dtype = "fp32"
    """The type of the weights."""
    state: Dtype = "fp32"
    """The type of the optimizer's state."""
    states: dict[str, Dtype] = field(default_factory=dict)
    """The type of single states, such as `m`, `v` or `ema`."""

    def __post_init__(self) -> None:
        require_one_of("weights", self.weights, get_args(Dtype))
        require_one_of("state", self.state, get_args(Dtype))
        for name, dtype in self.states.items():
            require_one_of(f"states.{name}", dtype, get_args(Dtype))


@dataclass(frozen=True)
class TableOptions:
    """Everything about a table but its shape."""

    optimizer: Rule = field(default_factory=RowwiseAdagrad)
    """The rule fused into the table's backward pass."""
    init: Init | None = None
    """The initial weights; by default uniform, within the limits that the table itself declares."""
    placement: Placement = field(default_factory=Placement)
    """Where weights and state live."""
    dtype: Dtypes = field(default_factory=Dtypes)
    """How weights and state are stored."""
    sharding: Sharding = "auto"
    """How the table is split over ranks; `auto` leaves it to the planner."""
    backend: BackendName = "auto"
    """The code that looks rows up and updates them; `auto` takes the fastest that can."""
    frozen: bool = False
    """Keep the initial weights, and allocate no optimizer state."""

    def __post_init__(self) -> None:
        rule = self.optimizer
        problem = "must be an instance of recsys.optim.Rule, such as recsys.optim.Adam(lr=0.01)."
        require(isinstance(rule, Rule), "optimizer", rule, problem)
        problem = "must implement update(self, w, g, state, lr, step)."
        require(type(rule).update is not Rule.update, "optimizer", rule.name, problem)
        problem = "must be an instance of recsys.embedding.Init, such as Normal(std=0.01)."
        require(isinstance(self.init, Init | None), "init", self.init, problem)
        require_one_of("sharding", self.sharding, get_args(Sharding))
        require_one_of("backend", self.backend, get_args(BackendName))
        for name, kind in rule.states.items():
            valid = (
                kind in ("full", "row")
                and name.isidentifier()
                and name not in ("weight", STAMP, "step")
            )
            problem = (
                f"its state {name!r} must be 'full' or 'row', and named by an identifier other "
                "than weight, stamp and step."
            )
            require(valid, "optimizer", rule.name, problem)
        require(
            self.may_split_columns or self.sharding not in SPLITS_COLUMNS,
            "sharding",
            self.sharding,
            f"{rule.name} reduces over a whole row, so column shards would change the result. "
            "Use row_wise or table_wise, or an elementwise optimizer: sgd, adagrad, adam or ftrl.",
        )
        with_idle_rows(rule)

    @cached_property
    def rule(self) -> Rule | None:
        """What the backends run: the optimizer, with whatever it does to idle rows."""
        return None if self.frozen else with_idle_rows(self.optimizer)

    @property
    def may_split_columns(self) -> bool:
        return self.frozen or (
            self.optimizer.elementwise and "row" not in self.optimizer.states.values()
        )


@dataclass(frozen=True)
class AveragedOptions(TableOptions):
    """Of a table whose evaluation sees a moving average of its weights."""

    average: float = field(kw_only=True)
    """The average's decay."""

    @classmethod
    def of(cls, options: TableOptions, average: float) -> "AveragedOptions":
        given = {it.name: getattr(options, it.name) for it in fields(TableOptions)}
        return cls(**given, average=average)

    @cached_property
    def rule(self) -> Rule | None:
        return None if self.frozen else with_idle_rows(self.optimizer, self.average)


def check_nothing_is_ignored(options: Mapping[str, TableOptions]) -> None:
    """Refuse a key that has no effect on any of the tables that carry it."""
    placements = [table.placement for table in options.values()]
    for key, place in (("cache_fraction", "managed_cached"), ("directory", "disk")):
        carriers = [p for p in placements if getattr(p, key) != getattr(Placement(), key)]
        if carriers and not any(
            place in (p.weights, p.state, *p.states.values()) for p in carriers
        ):
            problem = f"applies only to the place {place}, where nothing is."
            raise SettingError(f"placement.{key}", getattr(carriers[0], key), problem)
    for group in ("placement", "dtype"):
        known: dict[str, set[str]] = {}
        for table in options.values():
            for name in getattr(table, group).states:
                known.setdefault(name, set()).update(table.optimizer.states)
        for name, states in known.items():
            problem = (
                "no optimizer that this applies to has such a state. "
                f"They have: {', '.join(sorted(states)) or 'none'}."
            )
            require(name in states, f"{group}.states", name, problem)
