"""`recsys evaluate`, `recsys compare`, and what int8 costs. All ranks must call."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from recsys import distributed
from recsys.analysis.held_out import HeldOut
from recsys.analysis.intervals import Estimate
from recsys.analysis.observing import Observed
from recsys.analysis.slices import newcomers, slicer_for
from recsys.data.schema_inference.describe import aligned
from recsys.errors import UserError
from recsys.inference.evaluation import figures
from recsys.inference.load import Trained
from recsys.serving.predicting import say_unseen
from recsys.training.objectives import Objective

_IN_SLICES = ("auc", "logloss", "calibration", "rmse", "mae")


def evaluate(
    trained: Trained, objective: Objective, rows: HeldOut, by: Sequence[str]
) -> tuple[dict[str, Any], dict[str, Any]]:
    """Print and return the metrics, with their intervals and slices as the report takes them."""
    asked = [slicer_for(trained.encoder, name, rows.is_file) for name in dict.fromkeys(by)]
    slicers = [*newcomers(trained.encoder), *asked]
    observed = Observed(trained, objective, rows, slicers)
    result, sampled = observed.evaluation, observed.sampled
    apart = _apart_from_training(observed, rows.name + sampled)
    distributed.say(f"{rows.name}: {figures(result.metrics, digits=5)}")
    margins = {name: it.margin for name, it in observed.measure().estimates().items()}
    if known := [f"{name} ±{it:.4f}" for name, it in margins.items() if it is not None]:
        distributed.say(f"  95% intervals{sampled}: {'  '.join(known)}")
    shown = _headline(list(margins), result.watched)
    slices, lines = [], [["by", "slice", "rows", *shown]]
    for slicer in slicers:
        its = list(slicer.slices(observed.columns[slicer]))
        for name, chosen in its if len(its) > 1 or slicer in asked else ():
            cells = list(map(observed.measure(chosen).estimates().get, shown))
            slices.append({"by": slicer.name, "name": name, "rows": len(chosen), "figures": cells})
            texts = [it.text() if it else "-" for it in cells]
            lines.append([slicer.name, name, f"{len(chosen):,}", *texts])
    if slices:
        distributed.say("\n".join(aligned(lines)))
    say_unseen(observed.unseen)
    result.warn_if_collapsed(rows.words)
    record = {"on": rows.words + sampled, "margins": margins, "metrics": shown, "slices": slices}
    return result.metrics | apart, record


def _apart_from_training(observed: Observed, name: str) -> dict[str, dict[str, float]]:
    """Where a file holds training rows: the metrics of those, and of the others."""
    trained_on, hashes = observed.trained.encoder.trained_on, observed.columns.get("hash")
    if trained_on is None or hashes is None or not (known := trained_on.holds(hashes)).any():
        return {}
    distributed.say(
        f"The model was trained on {known.sum():,} of the {len(known):,} rows of {name}. "
        "Only other rows show how well it does."
    )
    found = {}
    for key, chosen in (("not_trained_on", ~known), ("trained_on", known)):
        if len(rows := np.flatnonzero(chosen)):
            found[key] = observed.measure(rows).values | {"rows": len(rows)}
            distributed.say(f"  {key.replace('_', ' ')}: {figures(found[key], digits=5)}")
    return found


class Compared(Observed):
    """One model of a comparison, measured while it is open."""

    def __init__(
        self, trained: Trained, objective: Objective, rows: HeldOut, first: "Compared | None" = None
    ) -> None:
        super().__init__(trained, objective, rows)
        self.source, self.words = trained.source, rows.words + self.sampled
        if first is not None:
            self._require_same_rows(first)
            self.columns["unit"] = first.columns["unit"]
        self.measured = self.measure()
        _apart_from_training(self, f"{self.words}, as {self.source} reads it")

    def _require_same_rows(self, first: "Compared") -> None:
        mine, theirs = self.columns, first.columns
        names = ["labels", "weight"] + ["group"] * (mine["group"].shape == theirs["group"].shape)
        if ("outputs" in mine) != ("outputs" in theirs):
            raise UserError("One model ranks all items, and the other predicts labels.")
        schemas = (it.trained.encoder.transforms.schema for it in (first, self))
        if "outputs" not in mine and len({(it.replays, it.repeats) for it in schemas}) > 1:
            raise UserError(
                f"{first.source} and {self.source} are measured in different ways. Both or neither "
                "must be split by time, and they need the same data.repeats."
            )
        if not all(np.array_equal(mine[it], theirs[it], equal_nan=True) for it in names):
            raise UserError(
                f"{first.source} and {self.source} don't have the same rows and labels in "
                f"{self.words}. They need the same data.label, and the same split or a file to "
                "be compared on."
            )


def compare(first: Compared, second: Compared) -> dict[str, Estimate]:
    """Print and return each metric of `second`, less that of `first`."""
    gains = second.measured.minus(first.measured).estimates()
    if not gains:
        raise UserError(f"{first.source} and {second.source} have no metric in common.")
    directions = first.objective.directions()
    lines = [["", "first", "second", "difference", "the second is"]]
    for name, gain in gains.items():
        values = (f"{side.measured.values[name]:.4f}" for side in (first, second))
        lines.append([name, *values, gain.text("+"), _verdict(gain, directions.get(name))])
    distributed.say(f"On {first.words}, with 95% intervals:\n" + "\n".join(aligned(lines)))
    return gains


def say_int8_cost(trained: Trained, small: Trained, objective: Objective, rows: HeldOut) -> None:
    """Compare a run with its int8 export."""
    before, after = (Observed(each, objective, rows).evaluation for each in (trained, small))
    name = before.watched
    distributed.say(
        f"{rows.name} {name}: {before.metrics[name]:.5f} in fp32, {after.metrics[name]:.5f} in "
        f"int8, a loss of {before.score - after.score:.5f}."
    )


def _headline(names: list[str], watched: str) -> list[str]:
    """Few enough for a line of a table."""
    if "@" in watched:
        return names[:2]
    if any("/" in name for name in names):
        return [watched, *(it for it in names if it.endswith(("/auc", "/rmse")))]
    return [name for name in names if name in _IN_SLICES]


def _verdict(gain: Estimate, direction: int | None) -> str:
    if gain.margin is None:
        return "unclear: too few rows"
    if abs(gain.value) <= gain.margin:
        return "within noise"
    if direction is None:
        return "higher" if gain.value > 0 else "lower"
    return "better" if gain.value * direction > 0 else "worse"
