"""What the commands do, for use from Python. Under torchrun, all ranks must call."""

from recsys.app.launching import sweep, train
from recsys.app.planning import plan
from recsys.app.preparing import prepare

__all__ = ["plan", "prepare", "sweep", "train"]
