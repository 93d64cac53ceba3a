"""The backend objects that serve a rank's shards."""

import warnings
from collections.abc import Hashable, Sequence
from importlib.util import find_spec
from itertools import groupby

from recsys.embedding.backends import trial
from recsys.embedding.backends.backend import Backend, Site
from recsys.embedding.backends.choice import batching_key, choose_backend
from recsys.embedding.backends.portable import PortableBackend
from recsys.embedding.options import MANAGED
from recsys.embedding.spec import ShardSpec
from recsys.errors import UserError

_passed: dict[Hashable, bool] = {}


def build_backends(
    specs: Sequence[ShardSpec], feature_counts: Sequence[int], pooled: bool, site: Site
) -> list[Backend]:
    """One for each run of consecutive shards that can be served together."""
    backends = []
    names = [_trusted(spec, pooled, site) for spec in specs]
    shards = zip(specs, names, feature_counts, strict=True)
    for _, run in groupby(shards, key=lambda shard: batching_key(*shard[:2])):
        run_specs, (name, *_), counts = zip(*run, strict=True)
        backends.append(_backend_class(name)(run_specs, counts, pooled, site))
    return backends


def _trusted(spec: ShardSpec, pooled: bool, site: Site) -> str:
    """On a GPU, `auto` takes the first backend that passes its trial."""
    name, failed = choose_backend(spec)[0], []
    places = tuple(array.place for array in spec.arrays().values())
    # Unified memory has one backend, so there is nothing to compare with or to fall back on.
    if spec.options.backend != "auto" or spec.device_type == "cpu" or {*places} & {*MANAGED}:
        return name
    while name != "portable":
        key = batching_key(spec, name), spec.shape[1], places, pooled, site.device
        if key not in _passed:
            _passed[key] = _passes(name, spec, pooled, site)
        if site.agree(_passed[key]):
            break
        failed.append(name)
        name, _ = choose_backend(spec, without=failed)
    return name


def _passes(name: str, spec: ShardSpec, pooled: bool, site: Site) -> bool:
    try:
        trial.compare(_backend_class(name), spec, pooled, site)
    except Exception as error:  # Compilers and drivers raise all sorts.
        warnings.warn(
            f"table {spec.region.table}: backend={name} failed its trial on {site.device}, so "
            f"tables like this one take the next backend, which may be slower. {error}",
            stacklevel=1,
        )
        return False
    return True


def _backend_class(name: str) -> type[Backend]:
    # Imported on demand: each of these needs a library that the others can do without.
    if name == "cpu":
        from recsys.embedding.backends.cpu.driver import CpuBackend

        return CpuBackend
    if name == "fbgemm":
        from recsys.embedding.backends.fbgemm import FbgemmBackend

        return FbgemmBackend
    if name == "triton":
        if find_spec("triton") is None:
            raise UserError("backend=triton needs Triton: pip install 'recsys[triton]'.")
        from recsys.embedding.backends.triton.driver import TritonBackend

        return TritonBackend
    return PortableBackend
