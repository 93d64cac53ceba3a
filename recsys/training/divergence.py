"""Keeping a loss that isn't finite from the weights, and stopping the run."""

import math
from dataclasses import dataclass

import torch
from torch import Tensor

from recsys.embedding.transfer import Readback
from recsys.errors import UserError


class DivergedError(UserError):
    """All ranks raise it together, so a sweep can go on."""

    @property
    def symptom(self) -> str:
        return self.args[0]

    def __str__(self) -> str:
        return (
            f"{self.symptom}, so training stopped before the next update. Start a new run with a "
            "lower optimizer.lr or dense_optimizer.lr, with warm-up, or with "
            "trainer.clip_grad_norm."
        )


@dataclass(frozen=True)
class StepLoss:
    """The loss of step `number`, which may still be on its way from a GPU."""

    number: int
    value: float | Readback

    @property
    def has_arrived(self) -> bool:
        return not isinstance(self.value, Readback) or self.value.has_arrived

    def read(self) -> float:
        """Wait for it, and raise unless it is finite."""
        loss = self.value.result().item() if isinstance(self.value, Readback) else self.value
        if not math.isfinite(loss):
            raise DivergedError(f"The loss of step {self.number:,} is {loss}")
        return loss


class HaltFlag:
    """A scalar on a GPU, which is 1 from the first loss that isn't finite."""

    def __init__(self, device: torch.device) -> None:
        self.value, self._scale = torch.zeros((), device=device), torch.ones((), device=device)

    def watch(self, loss: Tensor) -> Readback:
        """Set the flag if need be, and start sending the loss to the host."""
        loss = loss.detach().float()
        torch._amp_foreach_non_finite_check_and_unscale_([loss], self.value, self._scale)
        return Readback(loss)
