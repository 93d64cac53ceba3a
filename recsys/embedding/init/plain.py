"""Policies with a stated spread."""

import math
from dataclasses import dataclass

import torch
from torch import Tensor

from recsys.embedding.init.policy import Init
from recsys.errors import UserError, require
from recsys.kernels.gaussian import gaussian


def _require_finite(policy: Init, *keys: str) -> None:
    for key in keys:
        value = getattr(policy, key)
        require(value is None or math.isfinite(value), key, value, "must be a finite number.")


@dataclass(frozen=True)
class Uniform(Init):
    """Uniform between `min` and `max`."""

    min: float | None = None
    """By default `-sqrt(1/rows)`, as in TorchRec."""
    max: float | None = None
    """By default `sqrt(1/rows)`."""

    def __post_init__(self) -> None:
        _require_finite(self, "min", "max")
        if self.min is not None and self.max is not None:
            require(self.min <= self.max, "min", self.min, f"must not exceed max={self.max}.")

    def check(self, table: str, shape: tuple[int, int]) -> None:
        low, high = self.limits(shape[0])
        if low > high:
            raise UserError(
                f"table {table}: init.min={low:g} exceeds init.max={high:g}, one of which is the "
                f"default for {shape[0]} rows. Set both."
            )

    def transform(self, u: Tensor, rows: int, width: int) -> Tensor:
        low, high = self.limits(rows)
        return u * (high - low) + low

    def limits(self, rows: int) -> tuple[float, float]:
        limit = math.sqrt(1 / rows)
        return -limit if self.min is None else self.min, limit if self.max is None else self.max


@dataclass(frozen=True)
class Normal(Init):
    """Gaussian."""

    mean: float = 0.0
    """The centre."""
    std: float = 0.01
    """The standard deviation."""

    def __post_init__(self) -> None:
        _require_finite(self, "mean", "std")
        require(self.std > 0, "std", self.std, "must be above 0.")

    def transform(self, u: Tensor, rows: int, width: int) -> Tensor:
        return gaussian(u, self.mean, self.std)


@dataclass(frozen=True)
class TruncatedNormal(Normal):
    """Gaussian with its tails left out. `std` is that of the whole Gaussian."""

    cutoff: float = 2.0
    """No value lies more than this many `std` from the mean."""

    def __post_init__(self) -> None:
        super().__post_init__()
        require(self.cutoff > 0, "cutoff", self.cutoff, "must be above 0.")

    def transform(self, u: Tensor, rows: int, width: int) -> Tensor:
        return gaussian(u, self.mean, self.std, kept=math.erf(self.cutoff / math.sqrt(2)))


@dataclass(frozen=True)
class Constant(Init):
    """One value everywhere."""

    value: float = 0.0
    """That value."""

    def __post_init__(self) -> None:
        _require_finite(self, "value")

    def transform(self, u: Tensor, rows: int, width: int) -> Tensor:
        return torch.full_like(u, self.value)
