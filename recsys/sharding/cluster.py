"""The machines that a plan is made for."""

import math
import resource
import shutil
from dataclasses import dataclass
from pathlib import Path
from typing import Literal

import torch

from recsys import distributed
from recsys.errors import require, require_one_of
from recsys.memory import most_ram

GIB = 2**30


@dataclass(frozen=True)
class ClusterSettings:
    """The machines to plan for. What is left at null is measured where the command runs."""

    world_size: int | None = None
    """Ranks in all. Training needs the launch to have this many."""
    ranks_per_node: int | None = None
    """Ranks on each machine; all on one if only `world_size` is given."""
    device_gb: float | None = None
    """Memory of each GPU, in GiB."""
    host_gb: float | None = None
    """RAM of each machine, in GiB."""
    disk_gb: float | None = None
    """Free disk space of each machine, in GiB."""

    def __post_init__(self) -> None:
        for name, value in vars(self).items():
            require(value is None or 0 < value < float("inf"), name, value, "must be above 0.")


@dataclass(frozen=True)
class Cluster:
    """Equal nodes, each running `ranks_per_node` ranks. Sizes are in GiB."""

    world_size: int = 1
    """The number of ranks."""
    ranks_per_node: int | None = None
    """By default all ranks share one node."""
    device: Literal["cpu", "cuda"] = "cpu"
    """What each rank computes on."""
    device_gb: float = 80.0
    """The memory of each GPU."""
    host_gb: float = 512.0
    """The RAM of each node."""
    disk_gb: float = 2048.0
    """The free disk space of each node."""

    def __post_init__(self) -> None:
        require(self.world_size >= 1, "world_size", self.world_size, "must be 1 or more.")
        even = self.ranks_per_node is None or (
            self.ranks_per_node >= 1 and self.world_size % self.ranks_per_node == 0
        )
        require(
            even, "ranks_per_node", self.ranks_per_node, f"must divide the {self.world_size} ranks."
        )
        require_one_of("device", self.device, ("cpu", "cuda"))
        for key in ("device_gb", "host_gb", "disk_gb"):
            size = getattr(self, key)
            require(0 <= size < math.inf, key, size, "must be a number of GiB, 0 or more.")

    @property
    def node_size(self) -> int:
        return self.ranks_per_node or self.world_size

    @property
    def rank_bytes(self) -> int:
        """The memory that one rank computes in: its GPU's, or its share of the RAM."""
        return int(
            GIB * (self.device_gb if self.device == "cuda" else self.host_gb / self.node_size)
        )

    @classmethod
    def current(cls, device: torch.device, directory: Path | str = ".") -> "Cluster":
        """This job, as this rank sees it. `directory` is where `disk` files would go."""
        folder = Path(directory).expanduser().absolute()
        existing = next(path for path in (folder, *folder.parents) if path.exists())
        on_gpu = device.type == "cuda"
        memory = torch.cuda.get_device_properties(device).total_memory if on_gpu else 0
        node_size = min(distributed.local_world_size(), distributed.world_size())
        return cls(
            distributed.world_size(),
            node_size,
            "cuda" if on_gpu else "cpu",
            memory / distributed.ranks_per_gpu() / GIB if on_gpu else 0.0,
            _memory_limit(node_size) / GIB,
            shutil.disk_usage(existing).free / GIB,
        )


def _memory_limit(ranks: int) -> int:
    """Total rather than free memory, so that the same launch gets the same plan."""
    limit = most_ram()
    each, _ = resource.getrlimit(resource.RLIMIT_AS)  # as set by `ulimit -v`
    return limit if each == resource.RLIM_INFINITY else min(limit, each * ranks)


def format_bytes(size: float) -> str:
    """A size in binary units, such as `1.5 GiB`."""
    for unit in ("B", "KiB", "MiB", "GiB", "TiB"):
        if size < 1024:
            return f"{size:.0f} B" if unit == "B" else f"{size:.1f} {unit}"
        size /= 1024
    return f"{size:,.1f} PiB" if size < 1e6 else f"{size:.1e} PiB"
