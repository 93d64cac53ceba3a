"""What the commands do, for use from Python. Under torchrun, all ranks must call."""

from recsys.run.launching import sweep, train
from recsys.run.planning import plan
from recsys.run.preparing import prepare

__all__ = ["plan", "prepare", "sweep", "train"]
