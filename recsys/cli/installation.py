"""Whether a command has what it needs installed, and if not, why and the command that mends it."""

import gc
import importlib
import logging
import shlex
import shutil
import sys
from importlib import metadata, util
from pathlib import Path

from recsys.cli import gpus
from recsys.errors import UserError

MATCHED_SET = ("torch", "torchrec", "fbgemm-gpu")
_SERVING = "recsys-serving"
_SERVING_COMMANDS = ("serve", "vectors")


def version() -> str:
    return installed("recsys") or metadata.version(_SERVING)


def require_install_for(command: str) -> None:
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
    # FBGEMM logs each failed library at length before it raises.
    logging.disable(logging.ERROR)
    try:
        importlib.import_module("fbgemm_gpu")
        # A mixture of the two builds can import and still have no operators.
        _ = importlib.import_module("torch").ops.fbgemm.permute_2D_sparse_data
        importlib.import_module("torchrec")
    except (ImportError, OSError, AttributeError, RuntimeError) as error:
        raise UserError(explain(error)) from None
    finally:
        logging.disable(logging.NOTSET)
        gc.freeze()
        gc.enable()


def explain(error: Exception) -> str:
    symptom = next(iter(str(error).strip().splitlines()), type(error).__name__)
    if has_pypi_fbgemm() and (obstacle := gpus.driver_obstacle()):
        return f"FBGEMM cannot be loaded: {obstacle}\n({symptom})\n"
    return f"FBGEMM cannot be loaded: {_cause()}\n({symptom})\nTo fix it, run:\n\n  {fix()}\n"


def installed(distribution: str) -> str | None:
    try:
        return metadata.version(distribution)
    except metadata.PackageNotFoundError:
        return None


def pinned() -> dict[str, str]:
    """The versions of the matched set that this release asks for."""
    pins = (line.partition("==") for line in metadata.requires("recsys") or ())
    return {name: version for name, _, version in pins if name in MATCHED_SET}


def is_as_pinned(distribution: str) -> bool:
    return (installed(distribution) or "").partition("+")[0] == pinned()[distribution]


def has_pypi_fbgemm() -> bool:
    """Other builds, such as `1.8.0+cu126`, are for other GPUs and drivers than we know of."""
    return installed("fbgemm-gpu") == pinned()["fbgemm-gpu"]


def has_nvidia_gpu() -> bool:
    return gpus.ask_driver("-L") is not None


def fix() -> str:
    """A shell command. Both builds write one folder, so both must go before either comes."""
    pins = pinned()
    wanted = [f"{name}=={pins[name]}" for name in ("torch", "torchrec")]
    unwanted = ["fbgemm-gpu", "fbgemm-gpu-cpu"]
    if not has_nvidia_gpu():
        wanted.append(str(_cpu_stand_in()))
    else:
        wanted.append(f"fbgemm-gpu=={pins['fbgemm-gpu']}")
        unwanted += ["torch"] if (installed("torch") or "").endswith("+cpu") else []
    if util.find_spec("pip") is None and shutil.which("uv"):
        remove = ["uv", "pip", "uninstall", "--python", sys.executable]
        add = ["uv", "pip", "install", "--python", sys.executable]
    else:
        remove = [sys.executable, "-m", "pip", "uninstall", "-y"]
        add = [sys.executable, "-m", "pip", "install"]
    return f"{shlex.join(remove + unwanted)} && {shlex.join(add + wanted)}"


def _cause() -> str:
    for name, version in pinned().items():
        if not is_as_pinned(name):
            found = installed(name)
            has = f"{found} is installed" if found else "it is not installed"
            return f"it needs {name} {version}, and {has}."
    if (installed("fbgemm-gpu") or "").endswith("+cpu"):
        return "its files are damaged, or are a mixture of its CPU and CUDA builds."
    if installed("fbgemm-gpu-cpu"):
        return "its CPU and CUDA builds are both installed, and they overwrite each other's files."
    if not has_nvidia_gpu():
        return "pip installed its CUDA build, and this machine has no NVIDIA GPU and driver."
    return "its CUDA build does not match this torch or this NVIDIA driver."


def _cpu_stand_in() -> Path:
    """Inside the package when installed from a wheel, and beside it in a checkout."""
    package = Path(__file__).resolve().parents[1]
    shipped = package / "packaging" / "fbgemm-cpu"
    return shipped if shipped.is_dir() else package.parent / "packaging" / "fbgemm-cpu"
