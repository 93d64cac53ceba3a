"""The backend objects that serve a rank's shards."""

from collections.abc import Sequence
from itertools import groupby

from recsys.embedding.backends.backend import Backend, Site
from recsys.embedding.backends.choice import batching_key, choose_backend
from recsys.embedding.backends.portable import PortableBackend
from recsys.embedding.spec import ShardSpec


def build_backends(
    specs: Sequence[ShardSpec], feature_counts: Sequence[int], pooled: bool, site: Site
) -> list[Backend]:
    """One for each run of consecutive shards that can be served together."""
    backends = []
    pairs = zip(specs, feature_counts, strict=True)
    for _, run in groupby(pairs, key=lambda pair: batching_key(pair[0])):
        run_specs, counts = zip(*run, strict=True)
        backends.append(_backend_class(run_specs[0])(run_specs, counts, pooled, site))
    return backends


def _backend_class(spec: ShardSpec) -> type[Backend]:
    # Imported on demand: each of these needs a library that the others can do without.
    name, _ = choose_backend(spec)
    if name == "cpu":
        from recsys.embedding.backends.cpu.driver import CpuBackend

        return CpuBackend
    if name == "fbgemm":
        from recsys.embedding.backends.fbgemm import FbgemmBackend

        return FbgemmBackend
    return PortableBackend
