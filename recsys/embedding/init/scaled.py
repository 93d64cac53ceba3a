"""Policies whose spread follows the whole table's shape, as in `torch.nn.init`."""

import math
from dataclasses import dataclass
from typing import ClassVar, Literal

from torch import Tensor

from recsys.embedding.init.plain import Normal, Uniform
from recsys.embedding.init.policy import Init
from recsys.errors import require, require_one_of


@dataclass(frozen=True)
class _Scaled(Init):
    gain: float = 1.0
    """Multiplies the standard deviation."""

    gaussian: ClassVar[bool] = False

    def __post_init__(self) -> None:
        require(0 < self.gain < math.inf, "gain", self.gain, "must be a finite number above 0.")

    def _fan(self, rows: int, width: int) -> float:
        raise NotImplementedError

    def transform(self, u: Tensor, rows: int, width: int) -> Tensor:
        std = self.gain / math.sqrt(self._fan(rows, width))
        limit = math.sqrt(3) * std
        return (Normal(std=std) if self.gaussian else Uniform(-limit, limit)).transform(
            u, rows, width
        )


@dataclass(frozen=True)
class XavierUniform(_Scaled):
    """Uniform with `std = gain*sqrt(2/(rows+width))` (Glorot and Bengio, 2010)."""

    def _fan(self, rows: int, width: int) -> float:
        return (rows + width) / 2


@dataclass(frozen=True)
class XavierNormal(XavierUniform):
    """Gaussian with `std = gain*sqrt(2/(rows+width))`."""

    gaussian: ClassVar[bool] = True


@dataclass(frozen=True)
class KaimingUniform(_Scaled):
    """Uniform with `std = gain/sqrt(fan)` (He et al., 2015)."""

    gain: float = math.sqrt(2)
    """Multiplies the standard deviation."""
    mode: Literal["fan_in", "fan_out"] = "fan_in"
    """The fan is the table's width (`fan_in`) or its number of rows (`fan_out`)."""

    def __post_init__(self) -> None:
        super().__post_init__()
        require_one_of("mode", self.mode, ("fan_in", "fan_out"))

    def _fan(self, rows: int, width: int) -> float:
        return width if self.mode == "fan_in" else rows


@dataclass(frozen=True)
class KaimingNormal(KaimingUniform):
    """Gaussian with `std = gain/sqrt(fan)`."""

    gaussian: ClassVar[bool] = True
