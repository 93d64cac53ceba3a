"""The optimizer of the dense weights: any `torch.optim` class, with a schedule and clipping."""

from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import Tensor
from torch.nn import Parameter
from torch.optim import Optimizer

from recsys.errors import UserError

MakeOptimizer = Callable[[list[Parameter]], Optimizer]

_UNUSABLE = {
    torch.optim.LBFGS: "it repeats backward within a step, which would update the tables again",
    torch.optim.SparseAdam: "it takes sparse gradients only",
}


class DenseOptimizer:
    """Steps the dense weights, and saves and restores its state by their names."""

    def __init__(
        self, parameters: Mapping[str, Parameter], make: MakeOptimizer, clip_norm: float | None
    ) -> None:
        self._parameters = {name: p for name, p in parameters.items() if p.requires_grad}
        self._clip_norm = clip_norm
        # torch refuses an optimizer with nothing to optimize; a pure factorization is such a model.
        listed = list(self._parameters.values()) or [Parameter(torch.zeros(1, 1))]
        try:
            self._optimizer = make(listed)
        except UserError:
            raise
        except (TypeError, ValueError, RuntimeError) as error:
            raise UserError(f"dense_optimizer: {error}") from None
        for kind, reason in _UNUSABLE.items():
            if isinstance(self._optimizer, kind):
                raise UserError(
                    f"dense_optimizer: {kind.__name__} cannot be used, since {reason}. "
                    "Choose another torch.optim class, such as Adam."
                )
        self._rates = [group["lr"] for group in self._optimizer.param_groups]

    def scale_lr(self, factor: float) -> None:
        for group, rate in zip(self._optimizer.param_groups, self._rates, strict=True):
            group["lr"] = rate * factor

    def step(self) -> None:
        """Clip, update and clear the gradients."""
        if self._clip_norm is not None:
            torch.nn.utils.clip_grad_norm_(self._parameters.values(), self._clip_norm)
        self._optimizer.step()
        self._optimizer.zero_grad()

    def state(self) -> dict[str, dict[str, Any]]:
        """Each parameter's live state, by name. Most optimizers have none before a step."""
        state = self._optimizer.state
        return {name: dict(state[p]) for name, p in self._parameters.items() if p in state}

    def load_state(self, state: Mapping[str, dict[str, Tensor | Any]]) -> None:
        described = self._optimizer.state_dict()
        live = [p for group in self._optimizer.param_groups for p in group["params"]]
        numbers = [number for group in described["param_groups"] for number in group["params"]]
        number_of = dict(zip(live, numbers, strict=True))
        described["state"] = {number_of[self._parameters[name]]: s for name, s in state.items()}
        self._optimizer.load_state_dict(described)
