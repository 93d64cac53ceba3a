"""A trained model's metrics, on a raw file or on the parts of its run. All ranks must call."""

from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Protocol

from torch import nn

from recsys import comm
from recsys.batch import Batch
from recsys.data import Dataset
from recsys.data.stream.stream import Stream
from recsys.errors import UserError
from recsys.growing.tables import with_rows
from recsys.inference.predicting import say_unseen
from recsys.inference.trained import BATCH_SIZE, Trained, from_export
from recsys.runs.record import BASELINE

DatasetOf = Callable[[Path], Dataset | Stream]
"""The data set that a run trained on."""


@dataclass(frozen=True)
class Evaluation:
    metrics: dict[str, float]
    """Those that are undefined on this data, such as AUC on one class, are left out."""
    watched: str
    """The metric that early stopping follows."""
    score: float
    """That metric, signed so that higher is better."""
    curves: dict[str, Any] = field(default_factory=dict)
    """For each binary task, `roc` and `calibration` in at most 200 points."""
    collapsed: list[str] = field(default_factory=list)
    """The tasks for which all rows got one score."""

    def warn_if_collapsed(self, rows: object) -> None:
        if self.collapsed:
            comm.warn(
                f"The model gives every row of {rows} the same score for "
                f"{', '.join(self.collapsed)}. Look for a learning rate that is 0 or far too high, "
                "a constant init, or ids that are all unknown."
            )


class Evaluator(Protocol):
    def evaluate(
        self, module: nn.Module, batches: Iterable[Batch], part: str = "valid"
    ) -> Evaluation:
        """The same on all ranks, which must all call, each with its slices of `part`."""
        ...


def evaluate_file(trained: Trained, evaluator: Evaluator, file: str | Path) -> dict[str, float]:
    unseen: Counter[str] = Counter()

    def batches() -> Iterator[Batch]:
        for encoded in trained.encoder.read(file, labels=True):
            unseen.update(encoded.unseen)
            yield from encoded.batches(BATCH_SIZE, comm.rank(), comm.world_size())

    result = evaluator.evaluate(trained.module, batches(), "test")
    comm.say(f"{file}: {figures(result.metrics, digits=5)}")
    say_unseen(unseen)
    result.warn_if_collapsed(file)
    return result.metrics


def evaluate_parts(
    trained: Trained, evaluator: Evaluator, dataset_of: DatasetOf
) -> dict[str, dict[str, float]]:
    """The metrics under `valid` and `test`, where the run has such rows."""
    parts = {}
    for part, loader in _loaders(trained, dataset_of).items():
        result = _evaluate_part(trained, evaluator, loader, part)
        parts[part] = result.metrics
        comm.say(f"{part}: {figures(parts[part], digits=5)}")
        result.warn_if_collapsed(f"the {part} part")
    return parts


def say_int8_cost(
    trained: Trained, evaluator: Evaluator, dataset_of: DatasetOf, folder: Path
) -> None:
    """Compare a run with its int8 export in `folder`, on the run's own held-out rows."""
    try:
        part, loader = _loaders(trained, dataset_of).popitem()
    except UserError as error:
        way_on = f"Use `recsys evaluate {folder} FILE`."
        comm.say(f"What int8 costs was not measured: {error} {way_on}")
        return
    small = comm.together(lambda: from_export(folder, type(trained.model), trained.device))
    before, after = (_evaluate_part(each, evaluator, loader, part) for each in (trained, small))
    name = before.watched
    comm.say(
        f"{part} {name}: {before.metrics[name]:.5f} in fp32, {after.metrics[name]:.5f} in int8, "
        f"a loss of {before.score - after.score:.5f}."
    )


def figures(metrics: dict[str, float], digits: int = 4) -> str:
    """Metrics on one line, each with its baseline."""
    shown: dict[str, str] = {}
    for name, value in metrics.items():
        text = f"{value:,}" if isinstance(value, int) else f"{value:.{digits}f}"
        if (of := name.removeprefix(BASELINE)) in shown:
            shown[of] += f" (popularity {text})"
        else:
            shown[name] = f"{name} {text}"
    return "  ".join(shown.values())


def _evaluate_part(
    trained: Trained, evaluator: Evaluator, loader: Iterable[Batch], part: str
) -> Evaluation:
    features, rows_of = trained.encoder.features, trained.encoder.transforms.rows_of_keys
    batches = (with_rows(batch, features, rows_of) for batch in loader)
    return evaluator.evaluate(trained.module, batches, part)


def _loaders(trained: Trained, dataset_of: DatasetOf) -> dict[str, Iterable[Batch]]:
    if trained.run is None:
        raise UserError("An export holds no rows to evaluate on. Name a file after it.")
    parts = dataset_of(trained.run).held_out(BATCH_SIZE, comm.rank(), comm.world_size())
    if not parts:
        raise UserError(f"{trained.run} has no validation or test rows. Name a file to evaluate.")
    return dict(parts)
