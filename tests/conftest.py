import contextlib
import importlib
import os
from pathlib import Path

import pytest
import torch

import recsys  # noqa: F401  (before TorchRec, for a machine that can't load FBGEMM's library)

os.environ["ORT_DISABLE_TELEMETRY"] = "1"
if not torch.cuda.is_available():
    os.environ["TRITON_INTERPRET"] = "1"  # Importing Triton reads it, once for the process.
    with contextlib.suppress(ImportError):
        import tests.support.interpreter  # noqa: F401

# The tests of embedding/ and optim/ run on GPU machines that lack our other dependencies.
with contextlib.suppress(ImportError):
    from hypothesis import settings

    settings.register_profile(
        "quick", derandomize=True, deadline=None, max_examples=40, database=None
    )
    settings.load_profile("quick")


def pytest_configure():
    # The tests' tensors are tiny, and idle threads would spin against the ranks that they start.
    torch.set_num_threads(1)
    with contextlib.suppress(ImportError):
        importlib.import_module("tests.support.shortcuts").take()


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    """One worker takes a whole file, whose tests share fixtures. Lives go first, singly."""
    items.sort(key=lambda item: item.path.parent.name != "life_cycle")
    for item in items:
        if item.path.parent.name != "life_cycle":
            item.add_marker(pytest.mark.xdist_group(f"{item.path.parent.name}.{item.path.stem}"))


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu") and not torch.cuda.is_available():
        pytest.skip("needs a CUDA device")
    if item.get_closest_marker("interpreted") and torch.cuda.is_available():
        pytest.skip("Triton compiles in this process, and can't also interpret")


@pytest.fixture(scope="session", autouse=True)
def private_cache(tmp_path_factory):
    """Keep prepared data and downloads out of the developer's own cache."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("RECSYS_CACHE_DIR", str(tmp_path_factory.mktemp("cache")))
        yield


@pytest.fixture(scope="session")
def data_dir():
    """The folder of public data sets."""
    if not os.environ.get("RECSYS_DATA_DIR"):
        pytest.skip("set RECSYS_DATA_DIR to the folder of public data sets")
    return Path(os.environ["RECSYS_DATA_DIR"]).resolve()
