"""What a run suggests trying next."""

import torch
from torch import nn

from recsys import distributed
from recsys.config import Config, compose
from recsys.features import Features
from recsys.kernels import processor
from recsys.storage.formats import flatten

_WORTH_A_RACE = 10_000
"""Training rows."""
_SET_BY_A_RECIPE = ("model", "optimizer", "schedule")
_OF_TRAINING = ("optimizer", "dense_optimizer", "schedule", "trainer", "init", "dense_init")
_OF_ANY_MODEL = ("trainer.refit", "trainer.watch")
_BF16_PAYS_FROM = 1 << 28
"""Multiplications in a rank's forward pass."""


def advice(config: Config, features: Features, train_rows: int) -> str | None:
    """Names `experiment=auto` where the defaults trained on a labelled log."""
    if not features.tasks or train_rows < _WORTH_A_RACE or config.init_from:
        return None
    defaults = compose().stored
    if any(config.stored[key] != defaults[key] for key in _SET_BY_A_RECIPE):
        return None
    return (
        "These were the default model and optimizer. experiment=auto tries a few recipes on the "
        "validation split, which takes longer and usually scores higher."
    )


def idle_settings(config: Config) -> str | None:
    """Names the settings of training that were changed for a model that takes no step."""
    now, usual = (dict(flatten(it, ".")) for it in (config.stored, compose().stored))
    changed = (key for key in now if now[key] != usual.get(key) and key not in _OF_ANY_MODEL)
    names = ", ".join(key for key in changed if key.partition(".")[0] in _OF_TRAINING)
    return f"This model takes no gradient step, so these do nothing: {names}." if names else None


def advice_on_speed(config: Config, model: nn.Module, device: torch.device) -> str | None:
    """Names bf16 where this CPU has instructions for it, and matrix products fill a step."""
    if device.type != "cpu" or not processor.BF16 or config.trainer.precision == "bf16":
        return None
    weights = sum(it.weight.numel() for it in model.modules() if isinstance(it, nn.Linear))
    if weights * config.trainer.batch_size < _BF16_PAYS_FROM * distributed.world_size():
        return None
    return (
        "This CPU has bf16 instructions. With trainer.precision=bf16, a model of this size should "
        "train faster, to a slightly different result."
    )
