"""The least memory that training takes on a rank, and refusing sizes that cannot fit.

Every figure is a lower bound, so that nothing is refused that would have run.
"""

from collections.abc import Callable, Mapping
from contextlib import suppress
from typing import NamedTuple, cast

from recsys.errors import SettingError
from recsys.models import Model, RetrievalModel
from recsys.models.sketch import TooLarge, TooManyWeights, trace_step
from recsys.sharding.cluster import Cluster, format_bytes
from recsys.sharding.declared import dense_weights
from recsys.sharding.planner.search import DENSE_COPIES, USABLE
from recsys.training.objectives.retrieval import Retrieval
from recsys.training.objectives.softmax import LOGITS_AT_ONCE

Sizes = Mapping[str, tuple[int, ...]]
"""The whole numbers under each config key that has a say in memory."""

_MOST_WEIGHTS = 1000
_FEW, _MANY = 8, 2**20
"""Where a count of layers, and a width, can still be measured."""


class Footprint(NamedTuple):
    """Bytes on one rank."""

    dense: int
    tables: int
    """The weights that lie where the rank computes, if they are spread evenly."""
    step: int
    """A batch, and what its forward and backward passes hold at once."""
    catalog: int
    """The item vectors of a retrieval model, while it is evaluated."""


Measure = Callable[[Sizes, int | None], Footprint | None]
"""Sketches a model of these sizes, with at most so many weights. None if that can't be done."""


def footprint_of(
    sketch: Model,
    *,
    ranks: int,
    batch_size: int,
    training_rows: int | None,
    ranked_items: int,
    tables: int,
    bf16: bool,
    passes: int = 1,
) -> Footprint:
    """Estimate a rank's least memory from a model on `meta`."""
    rows = -(-batch_size // ranks)
    real_rows = min(rows, training_rows or rows)
    batch, kept, output = trace_step(sketch, rows, real_rows)
    step, catalog = batch + kept // (2 if bf16 else 1) // passes, 0
    if sketch.trained_on == "interactions":
        step += _bytes_of_logits(cast(RetrievalModel, sketch), rows, ranks)
        catalog = 4 * ranked_items * (output[-1] if output else 0)
    dense = sum(weight.nbytes for weight in dense_weights(sketch))
    return Footprint(dense, tables // ranks, step, catalog)


def _bytes_of_logits(model: RetrievalModel, rows: int, ranks: int) -> int:
    if not model.draws_candidates:
        return Retrieval.BYTES_PER_LOGIT * rows * rows * ranks
    features = model.inputs.features
    table = next(feature.table for feature in features.ids if feature.name == features.item)
    items = next(it.rows for it in features.tables if it.name == table)
    # Over half of the draws are distinct, or else they hold over half of the items.
    candidates = min(items, items if model.negatives == "all" else model.negatives) // 2
    return 4 * min(rows * candidates, LOGITS_AT_ONCE["cpu"])


def require_room(
    measure: Measure, sizes: Sizes, usual: Sizes, shown: Mapping[str, object], cluster: Cluster
) -> None:
    """Refuse `sizes` unless they may fit, naming the key that saves most when it is lowered.

    `usual` has the keys' defaults, and `shown` their values as the user would write them.
    """
    found = _estimate(measure, sizes)
    shortage = found and _shortage(found, cluster)
    if not found or not shortage:
        return
    part, problem = shortage

    def when_lowered(key: str) -> tuple[int, int]:
        default = max(usual.get(key, ()), default=0)
        most = default if 0 < default < max(sizes[key]) else 1
        lowered = _estimate(measure, {**sizes, key: tuple(min(n, most) for n in sizes[key])})
        left = getattr(lowered or found, part)
        raised = max(sizes[key]) > default and 2 * left <= getattr(found, part)
        return not raised, left

    key = min(sizes, key=when_lowered)
    raise SettingError(key, shown[key], problem)


def _shortage(found: Footprint, cluster: Cluster) -> tuple[str, str] | None:
    """The part that does not fit, and what to say of it."""
    memory = cluster.rank_bytes
    kind = "GPU memory" if cluster.device == "cuda" else "RAM"

    def words(what: str, needed: int, room: float, advice: str = "") -> str:
        return (
            f"{what} at least {format_bytes(needed)} of {kind} on each rank, which has "
            f"{format_bytes(max(room, 0))} for that. Choose a smaller value{advice}."
        )

    # Beside tables the planner's rule holds. With none, only a weight and its gradient are sure.
    copies, share = (DENSE_COPIES, USABLE) if found.tables else (2, 1)
    if copies * found.dense > share * memory:
        what = "the dense weights, with their gradients and optimizer state, need"
        return "dense", words(what, copies * found.dense, share * memory)
    # Tables that are too large by themselves are the planner's to explain.
    room = memory - found.dense - (found.tables if found.tables <= USABLE * memory else 0)
    if found.step > room:
        more = "GPUs" if cluster.device == "cuda" else "machines"
        advice = f", raise trainer.micro_batches, or use more {more}"
        return "step", words("a training step needs", found.step, room, advice)
    if found.catalog > room:
        return "catalog", words("the vectors of all items need", found.catalog, room)
    return None


def _estimate(measure: Measure, sizes: Sizes) -> Footprint | None:
    """What is too large even to sketch is measured at two smaller sizes, and extended by a line."""
    try:
        return measure(sizes, _MOST_WEIGHTS)
    except TooManyWeights:
        counts = [key for key in sizes if key.startswith("model.") and len(sizes[key]) == 1]
        key = max(counts, key=sizes.__getitem__, default="")
        if key and sizes[key][0] > 2 * _FEW:
            return _extended(measure, sizes, key, _FEW)
        with suppress(TooLarge):
            return measure(sizes, None)
    except TooLarge:
        pass
    key = max(sizes, key=lambda key: max(sizes[key]))
    return _extended(measure, sizes, key, _MANY) if max(sizes[key]) > 2 * _MANY else None


def _extended(measure: Measure, sizes: Sizes, key: str, small: int) -> Footprint | None:
    values = sizes[key]
    place = values.index(max(values))
    one, two = (
        _estimate(measure, {**sizes, key: (*values[:place], size, *values[place + 1 :])})
        for size in (small, 2 * small)
    )
    if one is None or two is None:
        return None
    further = values[place] - small
    return Footprint(*(a + (b - a) * further // small for a, b in zip(one, two, strict=True)))
