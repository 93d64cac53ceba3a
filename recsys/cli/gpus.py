"""What FBGEMM's CUDA wheel asks of a machine's GPUs and driver.

Every run on CUDA needs it, whatever its backend, since TorchRec's operators are in it.
"""

import shutil
import subprocess

# Those of the wheel on PyPI, for the pinned version.
CUDA = 13
_DRIVER = 580
_CODE = "sm_80 to sm_89, sm_90 and sm_100"


def architecture_obstacle(name: str, major: int, minor: int) -> str:
    # Code for sm_80 runs on later minor versions. That for sm_90a and sm_100a does not.
    if major == 8 or (major, minor) in ((9, 0), (10, 0)):
        return ""
    return (
        f"{name} is sm_{major}{minor}, and FBGEMM's wheel has code only for {_CODE}. "
        "Hide it with CUDA_VISIBLE_DEVICES, or use device=cpu."
    )


def driver_version() -> str | None:
    answer = ask_driver("--query-gpu=driver_version", "--format=csv,noheader")
    version = next(iter((answer or "").split()), "")
    return version if version.partition(".")[0].isdigit() else None


def driver_obstacle() -> str:
    version = driver_version()
    if version is None or int(version.partition(".")[0]) >= _DRIVER:
        return ""
    return (
        f"the NVIDIA driver is {version}, and FBGEMM's wheel is built for CUDA {CUDA}, which needs "
        f"{_DRIVER} or newer. Update the driver."
    )


def ask_driver(*arguments: str) -> str | None:
    """None with no GPU. It asks `nvidia-smi`, since torch's CPU build sees none on any machine."""
    program = shutil.which("nvidia-smi")
    if program is None:
        return None
    result = subprocess.run([program, *arguments], capture_output=True, text=True, errors="replace")
    return None if result.returncode else result.stdout
