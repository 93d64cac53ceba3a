"""`recsys explain`: what a model loses when one feature is shuffled (Breiman, 2001)."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import torch

from recsys import distributed
from recsys.analysis.held_out import HeldOut, batches_of
from recsys.analysis.intervals import Estimate, Measured
from recsys.analysis.observing import columns_of, gathered, measure
from recsys.data.cells.chunk import CHUNK_ROWS
from recsys.data.encoder.catalog import Catalog
from recsys.data.encoder.rows import Rows
from recsys.data.loading.sample import Sample
from recsys.data.schema_inference.describe import aligned
from recsys.data.shuffle import permute, random_bits
from recsys.errors import UserError, require_one_of
from recsys.features import Features
from recsys.inference.evaluation import grouped
from recsys.inference.load import Trained
from recsys.models.outputs import evaluating
from recsys.sharding.cluster import format_bytes
from recsys.training.objectives import Objective, Retrieval
from recsys.training.objectives.replay import MOST_EVENTS

_PASSES, _LEADERS, _FEWEST_ROWS = 48, 16, 256
"""Many features share so many passes over the rows, and then each leader gets one of its own."""


def explain(
    trained: Trained, objective: Objective, held: HeldOut, metric: str | None, most_rows: int
) -> dict[str, Any]:
    """Print each feature's importance, and return it for the report. All ranks must call."""
    directions, features = objective.directions(), trained.encoder.features
    if metric is not None:
        require_one_of("--metric", metric, directions)
    held = held.frozen if held.frozen and grouped({metric or "": None}) else held
    replay = objective.replay if isinstance(objective, Retrieval) else None
    most_rows = min(most_rows, MOST_EVENTS[held.split]) if replay else most_rows
    sample = Sample[Rows](most_rows, Rows.copy_of, isinstance(objective, Retrieval) and not replay)
    for its in (encoded.rows for encoded in held.chunks(trained)):
        its = its.only(replay.positives(its)) if replay else its
        sample.add(its, its)
    rows = Rows.joined(sample.chunks) if sample.rows else None
    rows = rows.only(replay.asked_for(rows, held.split)) if rows and replay else rows
    whole = rows and _measure(trained, objective, held.split, rows, None)
    metric = metric or next((it for it in directions if whole and it in whole.values), None)
    if not (rows and whole and metric in whole.values):
        problem = f"has too few rows{sample.note()} to measure {metric or 'anything'}"
        raise UserError(f"{held.words} {problem}.")
    assert metric is not None
    unread, sizes = set(trained.model.unread_features()), trained.sizes
    names = [it for it in features.names if it not in unread and not _is_flag(features, it)]

    def importances(some: Rows, plain: Measured, names: Sequence[str]) -> dict[str, Estimate]:
        found = {}
        for name in names:
            shuffled = _measure(trained, objective, held.split, some, name)
            lost = plain.minus(shuffled) if directions[metric] > 0 else shuffled.minus(plain)
            found[name] = lost.estimates()[metric]
        return found

    rough, leaders, note = {}, names, sample.note()
    by_group = bool(grouped({metric: None}))
    for few in () if isinstance(objective, Retrieval) else _shares(rows, len(names), by_group):
        plain = _measure(trained, objective, held.split, few, None)
        if metric in plain.values and plain.estimates()[metric].margin is not None:
            rough = importances(few, plain, names)
            leaders = sorted(names, key=lambda it: -rough[it].value)[:_LEADERS]
            note += f" (for features marked *, on {len(few):,} of the rows)"
            break
    found: list[dict[str, Any]] = []
    for name, importance in (rough | importances(rows, whole, leaders)).items():
        size, shared = sizes.get(name, (0, []))
        found.append({"name": name, "importance": importance, "bytes": size, "shared": shared})
        found[-1] |= {} if name in leaders else {"rough": True}
    found.sort(key=lambda it: -it["importance"].value)
    lines = [
        [it["name"] + " *" * ("rough" in it), it["importance"].text(), _size(it)] for it in found
    ]
    distributed.say(
        f"{metric} is {whole.values[metric]:.4f} on {held.words}{note}. A feature's "
        "importance is how much worse it gets when that one is shuffled, with a 95% interval:"
    )
    distributed.say("\n".join(aligned([["feature", "importance", "table"], *lines])))
    return {"on": held.words + note, "metric": metric, "features": found}


def _shares(rows: Rows, features: int, by_group: bool) -> Iterator[Rows]:
    """Ever larger random shares of the rows, for as long as one would save work."""
    units = columns_of(rows)["unit"] if by_group else np.arange(len(rows))
    order = np.argsort(random_bits(0, units), kind="stable")
    count = max(-(-len(rows) * _PASSES // max(features, 1)), _FEWEST_ROWS)
    while count * features < len(rows) * (features - _LEADERS):
        yield rows.copy_of(np.sort(order[:count]))
        count *= 2


def _measure(
    trained: Trained, objective: Objective, split: str, rows: Rows, shuffled: str | None
) -> Measured:
    features, columns = trained.encoder.features, columns_of(rows)
    if isinstance(objective, Retrieval):
        catalogs = objective.per_user.catalogs(split)
        if shuffled:
            catalogs = [_Shuffled(it.role, it.transforms, features, shuffled) for it in catalogs]
        if replay := objective.replay:
            ask, others = replay.requests(rows, split), permute(0, np.arange(len(rows)), len(rows))

            def inputs(some: np.ndarray) -> Rows:
                return _mixed(ask(some), ask(others[some]), features, str(shuffled))

            columns["places"] = replay.places(
                trained.module, rows, split, items=catalogs[1], inputs=inputs if shuffled else None
            )
        return measure(trained, objective, split, columns, catalogs)
    if shuffled:
        donors = rows.only(permute(0, np.arange(len(rows)), len(rows)))
        rows = _borrowing(rows, donors, features, [shuffled])
    with evaluating(trained.module) as device:
        outputs = [gathered(trained.module(it.to(device)), it) for it in batches_of(trained, rows)]
    return measure(trained, objective, split, columns | {"outputs": torch.cat(outputs).numpy()})


@dataclass(frozen=True)
class _Shuffled(Catalog):
    """Each user or item has another's value of one feature."""

    features: Features
    name: str

    def chunks(self, only: np.ndarray | None = None, size: int = CHUNK_ROWS) -> Iterator[Rows]:
        own = np.arange(len(self)) if only is None else np.asarray(only, np.int64)
        theirs = permute(0, own, len(self))
        for rows, donors in zip(
            super().chunks(own, size), super().chunks(theirs, size), strict=True
        ):
            yield _mixed(rows, donors, self.features, self.name)


def _mixed(rows: Rows, donors: Rows, features: Features, name: str) -> Rows:
    if name == features.sequence:  # Its events lie beside the records.
        return _borrowing(donors, rows, features, [it for it in features.names if it != name])
    return _borrowing(rows, donors, features, [name])


def _borrowing(rows: Rows, donors: Rows, features: Features, names: Sequence[str]) -> Rows:
    """`rows`, with the donors' values of these features."""
    records = rows.records.copy()
    keys, is_bag = np.array(rows.format.keys), np.array(rows.format.is_bag, bool)
    singles, bags = np.isin(keys[~is_bag], names), np.isin(keys[is_bag], names)
    numbers = np.isin(features.numbers, [*names, *(f"{it}:missing" for it in names)])
    columns = {"ids": singles, "numbers": numbers, "lengths": bags, "starts": bags}
    for field, chosen in columns.items():
        records[field][:, chosen] = donors.records[field][:, chosen]
    records["starts"][:, bags] += len(rows.values)
    values, weights = np.append(rows.values, donors.values), np.append(rows.weights, donors.weights)
    return replace(rows, records=records, values=values, weights=weights)


def _is_flag(features: Features, name: str) -> bool:
    return name.endswith(":missing") and name.removesuffix(":missing") in features.numbers


def _size(feature: dict[str, Any]) -> str:
    shared = f", shared with {', '.join(feature['shared'])}" * bool(feature["shared"])
    return format_bytes(feature["bytes"]) + shared if feature["bytes"] else "-"
