"""What the commands do, for use from Python. Under torchrun, all ranks must call."""

from recsys.run.planning import plan
from recsys.run.preparing import prepare
from recsys.run.sweeping import sweep
from recsys.run.training import train

__all__ = ["plan", "prepare", "sweep", "train"]
