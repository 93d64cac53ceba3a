"""The optimizer of the dense weights: any `torch.optim` class, with a schedule and clipping."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.nn import Parameter
from torch.optim import Optimizer

from recsys.checkpoint.load import LocalShards, load_whole
from recsys.checkpoint.manifest import Checkpoint
from recsys.errors import UserError
from recsys.training.muon import Muon

MakeOptimizer = Callable[[list[Parameter]], Optimizer]

_UNUSABLE = {
    torch.optim.LBFGS: "it repeats backward within a step, which would update the tables again",
    torch.optim.SparseAdam: "it takes sparse gradients only",
}


class DenseOptimizer:
    """Steps the dense weights, and saves and restores its state by their names."""

    def __init__(
        self,
        parameters: Mapping[str, Parameter],
        make: MakeOptimizer,
        clip_norm: float | None,
        hidden: Sequence[Tensor] = (),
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
        if isinstance(self._optimizer, Muon):
            self._optimizer.matrices = list(hidden)
        self._rates = [group["lr"] for group in self._optimizer.param_groups]

    def scale_lr(self, factor: float) -> None:
        for group, rate in zip(self._optimizer.param_groups, self._rates, strict=True):
            group["lr"] = rate * factor

    @property
    def can_halt(self) -> bool:
        """Whether it obeys `halt_on`, as torch's own fused optimizers do."""
        is_torchs = type(self._optimizer).__module__.startswith("torch.optim.")
        return is_torchs and getattr(self._optimizer, "_step_supports_amp_scaling", False)

    def halt_on(self, flag: Tensor) -> None:
        """Skip updates while this scalar on the device is 1."""
        vars(self._optimizer).update(found_inf=flag, grad_scale=None)

    def step(self) -> None:
        """Clip, update and clear the gradients."""
        if self._clip_norm is not None:
            torch.nn.utils.clip_grad_norm_(self._parameters.values(), self._clip_norm)
        self._optimizer.step()
        self._optimizer.zero_grad()

    def snapshot(self) -> tuple[dict[str, LocalShards], dict[str, Any]]:
        """Its live tensors, and for each parameter and state a tensor's key or a plain value."""
        tensors: dict[str, LocalShards] = {}

        def entry(parameter: str, name: str, value: object) -> dict[str, Any]:
            if isinstance(value, Tensor):
                tensors[key := f"dense_optimizer.{parameter}.{name}"] = LocalShards.whole(value)
                return {"tensor": key}
            if value is None or isinstance(value, int | float | str):
                return {"value": value}
            raise UserError(
                f"dense_optimizer keeps a {type(value).__name__} as its state {name!r}. "
                "A checkpoint can hold only tensors, numbers and strings."
            )

        described = {
            parameter: {name: entry(parameter, name, value) for name, value in state.items()}
            for parameter, weight in self._parameters.items()
            if (state := self._optimizer.state.get(weight)) is not None
        }
        return tensors, {"dense_optimizer": described}

    def restore(self, checkpoint: Checkpoint) -> None:
        """Load what the manifest lists, as a fresh optimizer has no state. All ranks must call."""
        described = checkpoint.values["dense_optimizer"]
        entries = [entry for state in described.values() for entry in state.values()]
        tensors = load_whole([it["tensor"] for it in entries if "tensor" in it], checkpoint)
        # torch numbers the parameters in the order of its groups.
        live = [weight for group in self._optimizer.param_groups for weight in group["params"]]
        number_of = {weight: number for number, weight in enumerate(live)}
        states = {
            number_of[self._parameters[parameter]]: {
                name: tensors[entry["tensor"]] if "tensor" in entry else entry["value"]
                for name, entry in state.items()
            }
            for parameter, state in described.items()
        }
        self._optimizer.load_state_dict(self._optimizer.state_dict() | {"state": states})
