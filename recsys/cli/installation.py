"""Whether a command has what it needs installed, and if not, why and the command that mends it."""

import gc
import importlib
import logging
import platform
import shlex
import shutil
import subprocess
import sys
import tomllib
from importlib import util
from pathlib import Path

from recsys import versions
from recsys.errors import UserError
from recsys.versions import installed, series

_PACKAGE = Path(__file__).resolve().parents[1]
_SERVING = "recsys-serving"
_SERVING_COMMANDS = ("serve", "vectors")


def version() -> str:
    """The version of recsys, also in a checkout that is not installed."""
    if found := installed("recsys") or installed(_SERVING):
        return found
    project = _PACKAGE.parent / "pyproject.toml"
    if not project.is_file():
        return "unknown"
    return tomllib.loads(project.read_text(encoding="utf-8"))["project"]["version"]


def require_install_for(command: str) -> None:
    """Refuse a command that the serving install can't run."""
    if command not in _SERVING_COMMANDS and installed(_SERVING) and not installed("recsys"):
        raise UserError(
            f"`recsys {command}` needs the full install, and this is {_SERVING}, which has no "
            "torch. In a clone of recsys, run `make install`, or here: "
            f"pip uninstall {_SERVING} && pip install ."
        )


def require_torchrec() -> None:
    """Import TorchRec, or raise a `UserError` that says how to make that possible."""
    if "torchrec" in sys.modules:
        return
    # These imports make a million objects that all stay, so collecting among them is wasted time.
    gc.disable()
    logging.disable(logging.WARNING)  # TorchRec lists the optional parts that it goes without.
    try:
        importlib.import_module("torchrec")
    except (ImportError, OSError, AttributeError, RuntimeError) as error:
        symptom = next(iter(str(error).strip().splitlines()), type(error).__name__)
        cause = next(filter(None, mismatches().values()), "its files or FBGEMM's are damaged")
        raise UserError(
            f"TorchRec cannot be imported: {cause}.\n({symptom})\nTo fix it, run:\n\n  {fix()}\n"
        ) from None
    finally:
        logging.disable(logging.NOTSET)
        gc.freeze()
        gc.enable()


def mismatches() -> dict[str, str]:
    """For torch, torchrec and fbgemm: how each departs from the matching set, if it does."""
    wanted, found = versions.matching_set()._asdict(), found_versions()
    problems = dict.fromkeys(found, "")
    for name, has in found.items():
        if has is None:
            problems[name] = f"{name} is not installed"
        elif series(has) != series(wanted[name]) and name == "torch":
            problems[name] = f"torch is {has}, and recsys supports {', '.join(versions.SETS)}"
        elif series(has) != series(wanted[name]):
            torch = series(wanted["torch"])
            problems[name] = f"{name} is {has}, and torch {torch} goes with {series(wanted[name])}"
    return problems


def found_versions() -> dict[str, str | None]:
    """The installed versions of the three packages of a set."""
    found = {name: installed(name) for name in ("torch", "torchrec")}
    return found | {"fbgemm": versions.installed_fbgemm()}


def ask_driver(*arguments: str) -> str | None:
    """Return what `nvidia-smi` prints, or None with no GPU. torch's CPU build never sees one."""
    program = shutil.which("nvidia-smi")
    if program is None:
        return None
    result = subprocess.run([program, *arguments], capture_output=True, text=True, errors="replace")
    return None if result.returncode else result.stdout


def has_nvidia_gpu() -> bool:
    """Tell whether the driver lists a GPU."""
    return ask_driver("-L") is not None


def fbgemm_build() -> str:
    """The build for this machine, `cpu` or `cuda`. FBGEMM publishes the latter for x86-64 alone."""
    return "cuda" if has_nvidia_gpu() and platform.machine() == "x86_64" else "cpu"


def fix() -> str:
    """The shell command that installs the matching set, and keeps a supported torch."""
    wanted = versions.matching_requirements(fbgemm_build())
    # Both builds of FBGEMM write one folder, so both must go before either comes.
    unwanted = ["fbgemm-gpu", "fbgemm-gpu-cpu"]
    if fbgemm_build() == "cpu":
        wanted.append(str(_cpu_stand_in()))
    if has_nvidia_gpu() and (installed("torch") or "").endswith("+cpu"):
        unwanted.append("torch")
    if util.find_spec("pip") is None and shutil.which("uv"):
        remove = ["uv", "pip", "uninstall", "--python", sys.executable]
        add = ["uv", "pip", "install", "--python", sys.executable]
    else:
        remove = [sys.executable, "-m", "pip", "uninstall", "-y"]
        add = [sys.executable, "-m", "pip", "install"]
    return f"{shlex.join(remove + unwanted)} && {shlex.join(add + wanted)}"


def _cpu_stand_in() -> Path:
    """Inside the package when installed from a wheel, and beside it in a checkout."""
    shipped = _PACKAGE / "packaging" / "fbgemm-cpu"
    return shipped if shipped.is_dir() else _PACKAGE.parent / "packaging" / "fbgemm-cpu"
