"""The backend objects that serve a rank's shards."""

import warnings
from collections.abc import Hashable, Sequence
from importlib.util import find_spec
from itertools import groupby

from recsys.embedding.backends import trial
from recsys.embedding.backends.backend import Backend, Site
from recsys.embedding.backends.choice import batching_key, choose_backend, missing_backends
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
    rows = sum(spec.shape[0] for spec in specs)
    names = [_trusted(spec, rows, pooled, site) for spec in specs]
    shards = zip(specs, names, feature_counts, strict=True)
    for _, run in groupby(shards, key=lambda shard: batching_key(*shard[:2])):
        run_specs, (name, *_), counts = zip(*run, strict=True)
        backends.append(_backend_class(name)(run_specs, counts, pooled, site))
    return backends


def _trusted(spec: ShardSpec, rows: int, pooled: bool, site: Site) -> str:
    """On a GPU, `auto` takes the first backend that this machine has and that passes its trial."""
    places = tuple(array.place for array in spec.arrays().values())
    if spec.device_type == "cpu" and spec.options.backend != "fbgemm":
        return choose_backend(spec)[0]
    missing = missing_backends(spec.device_type)
    # Unified memory has one backend, so there is nothing to compare with or to fall back on.
    if spec.options.backend != "auto" or {*places} & {*MANAGED}:
        return choose_backend(spec, missing)[0]
    # Replicas vote on each backend in turn, also on one that only some of them have.
    failed: dict[str, str] = {}
    while (name := choose_backend(spec, failed)[0]) != "portable":
        many_rows = rows >= 2**31
        key = batching_key(spec, name), spec.shape[1], places, pooled, site.device, many_rows
        if key not in _passed:
            _passed[key] = name not in missing and _passes(name, spec, pooled, site, many_rows)
        if site.agree(_passed[key]):
            break
        failed[name] = "it failed its trial"
    return name


def _passes(name: str, spec: ShardSpec, pooled: bool, site: Site, many_rows: bool) -> bool:
    try:
        trial.compare(_backend_class(name), spec, pooled, site, many_rows)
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
