"""The training loop, checkpoints, metrics and reports.

Names load on first use, since the settings and the report must not wait for torch.
"""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from recsys.training.settings import CheckpointSettings, TrainerSettings

if TYPE_CHECKING:
    from recsys.training.checkpoint.manifest import Checkpoint as Checkpoint
    from recsys.training.checkpoint.state import load_weights as load_weights
    from recsys.training.checkpoint.store import best_checkpoint as best_checkpoint
    from recsys.training.folder import RunFolder as RunFolder
    from recsys.training.folder import new_run_dir as new_run_dir
    from recsys.training.report import write_report as write_report
    from recsys.training.trainer import Trainer as Trainer

_MODULES = {
    "Checkpoint": "checkpoint.manifest",
    "load_weights": "checkpoint.state",
    "best_checkpoint": "checkpoint.store",
    "RunFolder": "folder",
    "new_run_dir": "folder",
    "write_report": "report",
    "Trainer": "trainer",
}

__all__ = ["CheckpointSettings", "TrainerSettings", *_MODULES]


def __getattr__(name: str) -> Any:
    if name not in _MODULES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(import_module(f"{__name__}.{_MODULES[name]}"), name)
