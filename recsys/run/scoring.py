"""What can be done with a trained model. Under torchrun, all ranks must call.

`source` is a run's folder (its best validation point), a checkpoint's, or an export's.
`model_class` is the dotted name of a user's own model, which is never taken from a stored file.
"""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from recsys import comm
from recsys.errors import require
from recsys.inference import evaluation, predicting
from recsys.inference import export as exporting
from recsys.inference.output import check_table_path
from recsys.inference.trained import Trained, open_trained
from recsys.run.own import allowed_metrics
from recsys.run.stored import dataset_of, placements_of
from recsys.storage import place_of
from recsys.training.objectives import make_objective


def evaluate(
    source: str | Path,
    file: str | Path | None = None,
    *,
    extend_histories: bool = False,
    metric_classes: Sequence[str] = (),
    model_class: str | None = None,
    device: str = "auto",
) -> dict[str, Any]:
    """The metrics on a raw file; with none, those of the run's parts, under `valid` and `test`.

    `metric_classes` are the dotted names of `torchmetrics.Metric`s to measure too.
    """
    problem = "needs a file. The histories of a run's own parts hold all earlier rows already."
    require(file is not None or not extend_histories, "--extend-histories", True, problem)
    with _opened(source, model_class, device) as stored:
        metrics = allowed_metrics(stored.run, metric_classes)
        if file is None:
            objective = make_objective(stored.model, stored.encoder, metrics=metrics)
            return evaluation.evaluate_parts(stored, objective, dataset_of)
        ranks_items = stored.model.trained_on == "interactions"
        with predicting.with_histories(stored, file, extend_histories, ranks_items) as trained:
            objective = make_objective(trained.model, trained.encoder, metrics=metrics)
            return evaluation.evaluate_file(trained, objective, file)


def predict(
    source: str | Path,
    file: str | Path,
    output: str | Path,
    *,
    keep: Sequence[str] = (),
    extend_histories: bool = False,
    model_class: str | None = None,
    device: str = "auto",
) -> None:
    """Write the `keep` columns and `score` for each row of a raw file, in order."""
    check_table_path(place_of(output), place_of(file))
    with (
        _opened(source, model_class, device) as stored,
        predicting.with_histories(stored, file, extend_histories) as trained,
    ):
        predicting.predict(trained, file, place_of(output), keep)


def recommend(
    source: str | Path,
    output: str | Path,
    *,
    top_k: int = 10,
    model_class: str | None = None,
    device: str = "auto",
) -> None:
    """Write each user's `top_k` best items as raw ids, leaving out all that the user has seen."""
    check_table_path(place_of(output))
    require(top_k >= 1, "--top-k", top_k, "must be 1 or more.")
    with _opened(source, model_class, device) as trained:
        predicting.recommend(trained, place_of(output), top_k)


def export(
    run: str | Path,
    folder: str | Path,
    *,
    int8: bool = False,
    replace: bool = False,
    faiss: bool = False,
    model_class: str | None = None,
    device: str = "auto",
) -> None:
    """Write a self-contained model. With `int8`, print what that costs on the run's own data."""
    with _opened(run, model_class, device) as trained:
        exporting.export(trained, place_of(folder), int8, replace, faiss)
        if int8:
            objective = make_objective(trained.model, trained.encoder)
            evaluation.say_int8_cost(trained, objective, dataset_of, place_of(folder))


@contextmanager
def _opened(source: str | Path, model_class: str | None, device_type: str) -> Iterator[Trained]:
    device = comm.start(device_type)
    with (
        comm.watch_ranks(),
        open_trained(place_of(source), model_class, device, placements_of) as it,
    ):
        yield it
