"""The versions of torch that recsys supports, each with its TorchRec and FBGEMM.

It needs the standard library alone, so that installers can run it before anything is installed:

    python recsys/versions.py cpu|cuda

prints pip's constraints for the set that suits the environment. They keep its torch.
"""

import sys
from importlib import metadata
from typing import NamedTuple


class VersionSet(NamedTuple):
    """Releases that are built for each other. Other patch releases of the same series do too."""

    torch: str
    torchrec: str
    fbgemm: str
    triton: str
    """The series that torch's CUDA build brings."""

    def requirements(self, build: str, torch: str | None = None) -> list[str]:
        """For pip. `build` is FBGEMM's, `cpu` or `cuda`; `torch` is another patch release."""
        fbgemm = "fbgemm-gpu-cpu" if build == "cpu" else "fbgemm-gpu"
        torch = (torch or self.torch).partition("+")[0]
        return [f"torch=={torch}", f"torchrec=={self.torchrec}", f"{fbgemm}=={self.fbgemm}"]


SETS = {
    "2.11": VersionSet("2.11.0", "1.6.1", "1.6.0", "3.6"),
    "2.12": VersionSet("2.12.1", "1.7.0", "1.7.0", "3.7"),
    "2.13": VersionSet("2.13.0", "1.8.0", "1.8.0", "3.7"),
    "2.14": VersionSet("2.14.1", "1.9.2", "1.9.0", "3.8"),
}
DEFAULT = SETS["2.13"]


def installed(distribution: str) -> str | None:
    """The distribution's version, if it is installed."""
    try:
        return metadata.version(distribution)
    except metadata.PackageNotFoundError:
        return None


def installed_fbgemm() -> str | None:
    """FBGEMM's version. Beside the CPU build, `fbgemm-gpu` may be our empty stand-in."""
    return installed("fbgemm-gpu-cpu") or installed("fbgemm-gpu")


def series(version: str | None) -> str:
    """`2.13` for `2.13.0+cpu`."""
    return ".".join((version or "").split(".")[:2])


def matching_set() -> VersionSet:
    """The set of the installed torch, or the default where that is none of ours."""
    return SETS.get(series(installed("torch")), DEFAULT)


def matching_requirements(build: str) -> list[str]:
    """The requirements of `matching_set`, with the installed torch if it is supported."""
    torch = installed("torch")
    return matching_set().requirements(build, torch if series(torch) in SETS else None)


if __name__ == "__main__":
    print(*matching_requirements(sys.argv[1]), sep="\n")
    if not installed("triton"):
        print(f"triton=={matching_set().triton}.*")
