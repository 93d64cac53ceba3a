"""Which backend serves a shard, decided from its description alone."""

from collections.abc import Hashable, Mapping

import torch

from recsys import optim
from recsys.embedding.backends.traced import program_of, reader_of, slow_weights
from recsys.embedding.options import MANAGED
from recsys.embedding.spec import ShardSpec
from recsys.errors import UserError
from recsys.fbgemm_compat import library
from recsys.optim.lazy import Lazy
from recsys.optim.moments import MomentRule
from recsys.optim.tracing import trace

_FBGEMM_ON_CPU = (optim.SGD, optim.Adagrad, optim.RowwiseAdagrad, optim.EnsembleRowwiseAdagrad)
_FBGEMM_DIVIDES_BY_NORMS = (optim.Lamb, optim.PartialRowwiseLamb, optim.LarsSGD)
_FBGEMM_ON_CUDA = (*_FBGEMM_ON_CPU, optim.Adam, optim.PartialRowwiseAdam, *_FBGEMM_DIVIDES_BY_NORMS)

_WIDEST_IN_FBGEMM = 2048
WIDEST_IN_TRITON = 8192
"""A kernel holds a row in one block's registers."""
_ENSEMBLE_IN_FBGEMM = "FBGEMM catches the ensemble's rows up table by table, which is slower"


def choose_backend(spec: ShardSpec, without: Mapping[str, str] | None = None) -> tuple[str, str]:
    """The backend's name, and why `auto` passed over the one before it, if it did.

    `without` has the backends that this machine can't run, each with the reason.
    """
    asked, table, without = spec.options.backend, spec.region.table, without or {}

    def obstacle_of(name: str) -> str:
        return without.get(name) or _obstacle(name, spec)

    if asked != "auto":
        if obstacle := obstacle_of(asked):
            raise UserError(
                f"table {table}: backend={asked} can't be used: {obstacle}. Try backend=auto."
            )
        return asked, ""
    preferred, reason = ["fbgemm", "triton", "portable"], ""
    if spec.device_type == "cpu":
        preferred = ["cpu", "portable"]
    elif isinstance(spec.options.rule, optim.EnsembleRowwiseAdagrad):
        preferred, reason = ["triton", "fbgemm", "portable"], _ENSEMBLE_IN_FBGEMM
    for name in preferred:
        if not (obstacle := obstacle_of(name)):
            return name, reason
        reason = obstacle
    raise UserError(
        f"table {table}: unified memory needs the fbgemm backend, but {obstacle_of('fbgemm')}. "
        "Use the place host instead, such as with placement=host."
    )


def missing_backends(device_type: str) -> dict[str, str]:
    """The `without` of `choose_backend` for this machine."""
    obstacle = library.obstacle(device_type)
    return {"fbgemm": obstacle} if obstacle else {}


def batching_key(spec: ShardSpec, name: str) -> Hashable:
    """Equal for shards that one object of the backend `name` can serve together."""
    rule, width = spec.options.rule, spec.shape[1]
    if name == "triton":
        dtypes = tuple(array.dtype for array in spec.arrays().values())
        programs = program_of(spec), reader_of(spec, training=False)
        return name, width, dtypes, programs, slow_weights(spec)
    if name == "fbgemm":
        # One FBGEMM module has one learning rate, so tables share it only while theirs are equal.
        # Its cache gives every row the room of the widest.
        cached = spec.arrays()["weight"].place == "managed_cached"
        return name, repr(rule), repr(spec.options.placement), cached and width
    return (name,)


def ordering_key(spec: ShardSpec) -> tuple[Hashable, Hashable]:
    """Shards are grouped by its first part, and within a group by its second.

    All ranks must order shards alike, so it doesn't depend on whether a machine has FBGEMM's
    kernels. One that lacks them takes `triton`, which serves one width at a time.
    """
    name, _ = choose_backend(spec)
    may_fall_back = name == "fbgemm" and spec.options.backend == "auto"
    return batching_key(spec, name), may_fall_back and spec.shape[1]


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
    if spec.shape[1] > WIDEST_IN_TRITON:
        return f"Triton's rows are at most {WIDEST_IN_TRITON} wide, not {spec.shape[1]}"
    return ""


def _fbgemm_obstacle(spec: ShardSpec) -> str:
    rule, arrays, on_cpu = spec.options.rule, spec.arrays(), spec.device_type == "cpu"
    if isinstance(rule, Lazy) and type(rule.rule) in _FBGEMM_ON_CUDA:
        return f"FBGEMM has no {'trainer.average' if rule.average else 'half_life'}"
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
