"""Gather the wheels that a machine with no network lacks to run a checkout and `make gpu-check`.

python packaging/offline_wheels.py --python 3.12 --torch 2.11 [--have FILE] [--output wheels]

There, install them with: python -m pip install --no-index --no-deps wheels/*.whl
"""

import argparse
import shutil
import subprocess
import sys
import tempfile
import tomllib
import zipfile
from collections.abc import Callable, Iterable
from email import message_from_bytes
from pathlib import Path

from packaging.requirements import Requirement
from packaging.specifiers import SpecifierSet
from packaging.utils import canonicalize_name, parse_wheel_filename

from recsys import versions

HERE = Path(__file__).parent
_FOR_GPU_CHECK = ["pytest", "pytest-timeout", "hypothesis", "httpx"]


def packages_in(listing: str) -> dict[str, str]:
    """Versions by name, from `pip list --format=freeze`. A bare name has the version ""."""
    lines = (line.partition("#")[0].strip() for line in listing.splitlines())
    pairs = (line.partition(" @ ")[0].partition("==") for line in lines if line)
    return {canonicalize_name(name): version for name, _, version in pairs}


def wanted(torch: str) -> list[str]:
    """Our dependencies, with the TorchRec of this torch and FBGEMM's small CPU build."""
    project = tomllib.loads((HERE.parent / "pyproject.toml").read_text(encoding="utf-8"))["project"]
    _, *matching = versions.SETS[torch].requirements("cpu")
    return [*matching, *project["dependencies"], *_FOR_GPU_CHECK]


def gather(
    requirements: Iterable[str],
    have: dict[str, str],
    environment: dict[str, str],
    fetch: Callable[[str], Path],
) -> list[Path]:
    """The wheels that `requirements` need beyond `have`, on a machine of `environment`'s markers.

    pip can only resolve against the packages of its own environment, so this walks them itself.
    """
    bounds: dict[str, SpecifierSet] = {}
    wheels: dict[str, Path] = {}
    waiting = [(Requirement(text), "") for text in requirements]
    while waiting:
        requirement, extra = waiting.pop(0)
        name, marker = canonicalize_name(requirement.name), requirement.marker
        # torch is the machine's own, and TorchRec takes either build of FBGEMM.
        if name in ("torch", "fbgemm-gpu") or (name == "fbgemm-gpu-cpu" and "fbgemm-gpu" in have):
            continue
        # TorchRec pins an old release, which only its own metrics need.
        if name == "torchmetrics" and name in have:
            continue
        if marker and not marker.evaluate(environment | {"extra": extra}):
            continue
        bound = bounds[name] = bounds.get(name, SpecifierSet()) & requirement.specifier
        found = (
            str(parse_wheel_filename(wheels[name].name)[1]) if name in wheels else have.get(name)
        )
        if found is None or (found and not bound.contains(found, prereleases=True)):
            wheels[name] = fetch(f"{name}{bound}")
            extras = ["", *requirement.extras]
            waiting += [(it, extra) for it in _requirements_of(wheels[name]) for extra in extras]
    return list(wheels.values())


def _requirements_of(wheel: Path) -> list[Requirement]:
    with zipfile.ZipFile(wheel) as archive:
        names = (name for name in archive.namelist() if name.count("/") == 1)
        metadata = archive.read(next(it for it in names if it.endswith(".dist-info/METADATA")))
    return list(map(Requirement, message_from_bytes(metadata).get_all("Requires-Dist", [])))


def _fetch(requirement: str, python: str, machine: str, scratch: Path) -> Path:
    """A published wheel, or one built here if the package is pure Python and has none."""
    folder = Path(tempfile.mkdtemp(dir=scratch))
    tags = [f"manylinux_2_{minor}" for minor in range(28, 4, -1)] + ["manylinux2014"]
    target = [f"--python-version={python}", *(f"--platform={tag}_{machine}" for tag in tags)]
    for command in (["download", "--only-binary=:all:", *target, "-d"], ["wheel", "-w"]):
        pip = [sys.executable, "-m", "pip", *command, str(folder), "--no-deps", requirement]
        result = subprocess.run(pip, capture_output=True, text=True)
        for wheel in folder.glob("*.whl" if command[0] == "download" else "*-none-any.whl"):
            return wheel
    sys.exit(f"{requirement} has no wheel for Python {python} on {machine}.\n{result.stderr}")


def main() -> None:
    flags = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    flags.add_argument("--python", required=True, help="that machine's version, such as 3.12")
    flags.add_argument("--torch", required=True, type=versions.series, choices=versions.SETS)
    flags.add_argument(
        "--have",
        type=Path,
        default=HERE / "usual-packages.txt",
        help="its `pip list --format=freeze`; by default the usual scientific packages",
    )
    flags.add_argument("--machine", choices=("x86_64", "aarch64"), default="x86_64")
    flags.add_argument("--output", type=Path, default=Path("wheels"))
    given = flags.parse_args()
    if any(given.output.glob("*.whl")):
        flags.error(f"{given.output} holds wheels already. Remove them, or name another folder.")
    if not given.have.is_file():
        flags.error(f"--have {given.have}: there is no such file.")
    python = versions.series(given.python)
    environment = {
        "python_version": python,
        "python_full_version": f"{python}.0",
        "platform_machine": given.machine,
        "sys_platform": "linux",
        "platform_system": "Linux",
    }
    have = packages_in(given.have.read_text(encoding="utf-8-sig"))
    with tempfile.TemporaryDirectory() as scratch:
        wheels = gather(
            wanted(given.torch),
            have,
            environment,
            lambda requirement: _fetch(requirement, python, given.machine, Path(scratch)),
        )
        given.output.mkdir(parents=True, exist_ok=True)
        sizes = {it.name: Path(shutil.copy(it, given.output)).stat().st_size for it in wheels}
    for name, size in sorted(sizes.items(), key=lambda item: -item[1]):
        old = have.get(parse_wheel_filename(name)[0])
        print(f"{size / 2**20:6.1f} MiB  {name}" + (f", in place of {old}" if old else ""))
    print(f"{sum(sizes.values()) / 2**20:6.1f} MiB in {given.output}. On that machine, run:")
    print(f"  python -m pip install --no-index --no-deps {given.output}/*.whl")


if __name__ == "__main__":
    main()
