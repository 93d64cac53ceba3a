"""What the server that forks the ranks does once, so that no rank has to. It starts no thread."""

import gc
import importlib

import numba.core.registry

for name in (
    *("torch", "torchrec", "pandas", "pyarrow.dataset", "fsspec", "torch.utils.tensorboard"),
    *("recsys.run", "recsys.run.scoring", "recsys.training.metrics"),
    *("recsys.inference.tracing", "torch.onnx._internal.exporter._compat"),
    *("recsys.embedding.backends.cpu.driver", "recsys.embedding.backends.fbgemm", "pytest"),
):
    importlib.import_module(name)
numba.core.registry.cpu_target.target_context.refresh()
# A rank's collections would otherwise walk, and so copy, all of these objects.
gc.freeze()
