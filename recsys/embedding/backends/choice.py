"""Which backend serves a shard, decided from its description alone."""

from collections.abc import Collection, Hashable

import torch

from recsys import optim
from recsys.embedding.backends.traced import program_of, slow_weights
from recsys.embedding.options import MANAGED
from recsys.embedding.spec import ShardSpec
from recsys.errors import UserError
from recsys.optim.moments import MomentRule
from recsys.optim.tracing import trace

_FBGEMM_ON_CPU = (optim.SGD, optim.Adagrad, optim.RowwiseAdagrad, optim.EnsembleRowwiseAdagrad)
_FBGEMM_DIVIDES_BY_NORMS = (optim.Lamb, optim.PartialRowwiseLamb, optim.LarsSGD)
_FBGEMM_ON_CUDA = (*_FBGEMM_ON_CPU, optim.Adam, optim.PartialRowwiseAdam, *_FBGEMM_DIVIDES_BY_NORMS)

_WIDEST_IN_FBGEMM, _WIDEST_IN_TRITON = 2048, 2**20
_PREFERRED = {"cpu": ("cpu", "portable"), "cuda": ("fbgemm", "triton", "portable")}


def choose_backend(spec: ShardSpec, without: Collection[str] = ()) -> tuple[str, str]:
    """The backend's name, and why `auto` passed over the one before it, if it did."""
    asked, table = spec.options.backend, spec.region.table
    if asked != "auto":
        if obstacle := _obstacle(asked, spec):
            raise UserError(
                f"table {table}: backend={asked} can't be used: {obstacle}. Try backend=auto."
            )
        return asked, ""
    reason = ""
    for name in _PREFERRED[spec.device_type]:
        obstacle = "it failed its trial" if name in without else _obstacle(name, spec)
        if not obstacle:
            return name, reason
        reason = obstacle
    raise UserError(
        f"table {table}: unified memory needs the fbgemm backend, but {_fbgemm_obstacle(spec)}. "
        "Use the place host instead, such as with placement.state=host."
    )


def batching_key(spec: ShardSpec, backend: str = "") -> Hashable:
    """Equal for shards that one backend object can serve together."""
    name, rule, width = backend or choose_backend(spec)[0], spec.options.rule, spec.shape[1]
    if name == "triton":
        dtypes = tuple(array.dtype for array in spec.arrays().values())
        return name, width, dtypes, program_of(spec), slow_weights(spec)
    if name == "fbgemm":
        # One FBGEMM module has one learning rate, so tables share it only while theirs are equal.
        # Its cache gives every row the room of the widest.
        cached = spec.arrays()["weight"].place == "managed_cached"
        return name, repr(rule), repr(spec.options.placement), cached and width
    return (name,)


def _obstacle(backend: str, spec: ShardSpec) -> str:
    rule, places = spec.options.rule, {array.place for array in spec.arrays().values()}
    if backend == "fbgemm":
        return _fbgemm_obstacle(spec)
    if backend == "cpu" and spec.device_type != "cpu":
        return f"this rank's device is {spec.device_type}"
    if not places.isdisjoint(MANAGED):
        return "only fbgemm has unified memory"
    if backend == "portable":
        return ""
    if rule is not None and isinstance(reason := trace(rule, spec.shape[1]), str):
        return reason
    if backend == "cpu":
        return "the shard has 2^31 rows or more" if spec.shape[0] >= 2**31 else ""
    if spec.device_type != "cpu" and "disk" in places:
        return "a GPU's kernels can't reach the place disk"
    return "a row has more than 2^20 values" if spec.shape[1] > _WIDEST_IN_TRITON else ""


def _fbgemm_obstacle(spec: ShardSpec) -> str:
    rule, arrays, on_cpu = spec.options.rule, spec.arrays(), spec.device_type == "cpu"
    if rule is not None and type(rule) not in (_FBGEMM_ON_CPU if on_cpu else _FBGEMM_ON_CUDA):
        return f"FBGEMM has no {rule.name}" + (" on a CPU" if on_cpu else "")
    if (
        rule is not None
        and type(rule) in _FBGEMM_DIVIDES_BY_NORMS
        and spec.options.backend == "auto"
    ):
        return f"FBGEMM's {rule.name} divides by zero on a row whose norm is zero"
    if on_cpu and isinstance(rule, optim.RowwiseAdagrad) and (rule.weight_decay or rule.max_norm):
        return "FBGEMM ignores weight_decay and max_norm on a CPU"
    if isinstance(rule, MomentRule) and rule.weight_decay and rule.weight_decay_mode == "l2":
        return f"FBGEMM's {rule.name} has no weight_decay_mode=l2"
    if spec.shape[1] % 4:
        return f"FBGEMM needs a width that is a multiple of 4, not {spec.shape[1]}"
    if not on_cpu and spec.shape[1] > _WIDEST_IN_FBGEMM:
        return f"FBGEMM's rows are at most {_WIDEST_IN_FBGEMM} wide, not {spec.shape[1]}"
    if any(array.dtype == torch.bfloat16 for array in arrays.values()):
        return "FBGEMM has no bf16 with reproducible rounding"
    if any(array.place == "managed_cached" for name, array in arrays.items() if name != "weight"):
        return "FBGEMM caches weights only, so state can't be managed_cached"
    # What events maintain is ours, and can be anywhere.
    theirs = {name: array for name, array in arrays.items() if not array.declared.by_events}
    for array in theirs.values():
        if array.place in ("host", "disk"):
            return f"FBGEMM can't reach the place {array.place}"
    beside_weights = "managed" if theirs.pop("weight").place in MANAGED else "device"
    full = {array.place for array in theirs.values() if len(array.shape) == 2}
    if not (full <= {beside_weights} or full == {"managed"}):
        return (
            "FBGEMM keeps full-width state beside the weights, or else all of it in unified "
            "memory (placement=managed_momentum)"
        )
    return ""
