"""What the server that forks the ranks does once, so that no rank has to. It starts no thread."""

import contextlib
import gc
import importlib

import numba.core.registry
from torch.onnx._internal._lazy_import import onnxscript_apis

for name in (
    "recsys",  # It lets TorchRec be imported where FBGEMM's library can't be loaded.
    *("torch", "torchrec", "pandas", "pyarrow.dataset", "fsspec", "torch.utils.tensorboard"),
    *("recsys.app", "recsys.app.scoring", "recsys.metrics"),
    *("recsys.inference.tracing", "tests.support.servers", "torch.onnx._internal.exporter._compat"),
    *("recsys.embedding.backends.cpu.driver", "recsys.embedding.backends.fbgemm", "pytest"),
):
    importlib.import_module(name)
with contextlib.suppress(ImportError):
    importlib.import_module("tests.support.interpreter")
numba.core.registry.cpu_target.target_context.refresh()
importlib.import_module("tests.support.shortcuts").take()
onnxscript_apis.get_torchlib_ops()
# A rank's collections would otherwise walk, and so copy, all of these objects.
gc.freeze()
