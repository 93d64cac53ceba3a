"""Routes `import fbgemm_gpu` through `library.load`, whoever imports it.

A user's own model imports TorchRec too, so no single import of ours could come first.
"""

import sys
from collections.abc import Sequence
from importlib.machinery import ModuleSpec, PathFinder, SourceFileLoader
from types import ModuleType


class _FbgemmLoader(SourceFileLoader):
    def exec_module(self, module: ModuleType) -> None:
        from recsys.fbgemm_compat import library

        library.load(module, super().exec_module)


class _FbgemmFinder:
    @staticmethod
    def find_spec(name: str, path: Sequence[str] | None, _: object = None) -> ModuleSpec | None:
        spec = PathFinder.find_spec(name, path) if name == "fbgemm_gpu" else None
        if spec is None or spec.origin is None:
            return None
        spec.loader = _FbgemmLoader(name, spec.origin)
        return spec


def install() -> None:
    """Add the hook, which imports nothing until FBGEMM is asked for."""
    if _FbgemmFinder not in sys.meta_path:
        sys.meta_path.insert(0, _FbgemmFinder)
