"""`loss._target_`: a user's module in place of a task's log loss or squared error."""

from typing import Any

from torch import Tensor, nn

from recsys.errors import UserError


class OwnLoss:
    """([B] outputs, [B] labels) -> [B] losses.

    A mean would hide the rows from their weights, and depend on how ranks share a batch.
    """

    def __init__(self, module: nn.Module, key: str) -> None:
        if any(weight.requires_grad for weight in module.parameters()):
            raise UserError(
                f"{key}: a loss's own weights would be neither trained nor saved. Move them into "
                "a model of your own, whose forward may return a loss beside its outputs."
            )
        if hasattr(module, "reduction"):
            like_torchs: Any = module
            like_torchs.reduction = "none"
        self._module, self._key = module, key

    def __call__(self, outputs: Tensor, labels: Tensor) -> Tensor:
        name = f"{self._key}: {type(self._module).__name__}"
        try:
            losses = self._module.to(outputs.device)(outputs, labels)
        except (TypeError, ValueError, RuntimeError, IndexError) as error:
            raise UserError(f"{name} fails on outputs and labels of [rows]: {error}") from error
        found = list(losses.shape) if isinstance(losses, Tensor) else type(losses).__name__
        if found != [len(outputs)]:
            raise UserError(
                f"{name} must return one loss for each row, here [{len(outputs)}], not {found}. "
                "Take no mean or sum."
            )
        if outputs.requires_grad and not losses.requires_grad:
            raise UserError(f"{name} returns losses that have no gradient, so nothing would train.")
        return losses
