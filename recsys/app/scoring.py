"""What can be done with a trained model. Under torchrun, all ranks must call.

`source` is a run's folder, a checkpoint's, or an export's. A run stands for its refitted weights
if it has any, except on its own splits, and otherwise for those of its best validation.
`model_class` is the dotted name of a user's own model, which is never taken from a stored file.
An export runs its ONNX graph, which needs no class, unless it has none or `device` is `cuda`.
"""

from collections.abc import Collection, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

from recsys import distributed
from recsys.analysis import evaluating, importance
from recsys.analysis.held_out import HeldOut, held_out
from recsys.analysis.intervals import Estimate
from recsys.analysis.observing import Observed
from recsys.analysis.reranking import Reranked
from recsys.app.custom_objectives import allowed_metrics
from recsys.app.stored import dataset_of, placements_of
from recsys.data.encoder.extending import before_file
from recsys.errors import UserError, require
from recsys.inference import load
from recsys.inference.evaluation import figures
from recsys.inference.export import export as export_model
from recsys.inference.export import write_alone
from recsys.inference.load import Trained
from recsys.inference.predict import predict as write_scores
from recsys.inference.predict import recommend as write_recommendations
from recsys.recommender.recommender import TRAINED
from recsys.runs.record import FORMAT, IMPORTANCE, METRICS_LOG, SLICES, RunRecord, json_safe
from recsys.runs.report import write_report
from recsys.serving.export import is_export
from recsys.serving.output import check_table_path
from recsys.serving.predicting import with_histories
from recsys.serving.rules import Rules
from recsys.serving.served import Served
from recsys.serving.server.options import CANDIDATES
from recsys.storage import resolve_path
from recsys.storage.local import on_a_disk
from recsys.training.objectives import Objective, make_objective


def evaluate(
    source: str | Path,
    file: str | Path | None = None,
    *,
    by: Sequence[str] = (),
    extend_histories: bool = False,
    metric_classes: Sequence[str] = (),
    ranker: str | Path | None = None,
    candidates: int | None = None,
    ranker_class: str | None = None,
    model_class: str | None = None,
    device: str = "auto",
) -> dict[str, Any]:
    """The metrics on a raw file; with none, those of the run's splits, under `valid` and `test`.

    `by` names columns to slice by. `metric_classes` are the dotted names of
    `torchmetrics.Metric`s to measure too. A `ranker` orders a retrieval model's `candidates`,
    whose own metrics are then under `without_ranker`.
    """
    for flag, value in (("--candidates", candidates), ("--ranker-class", ranker_class)):
        require(value is None or ranker is not None, flag, value, "needs --ranker.")
    with _measuring(source, file, extend_histories, model_class, device) as (trained, splits):
        metrics = allowed_metrics(trained.run, metric_classes)
        objective, found = _objective(trained, metrics=metrics), {}
        if ranker is not None:
            served = _served_ranker(ranker, file, ranker_class, device)
            count = CANDIDATES if candidates is None else candidates
            lister = Reranked(trained, served, count, str(ranker))
            alone, objective = objective, _objective(trained, metrics=metrics, lister=lister)
        for rows in splits:
            found[rows.name], record = evaluating.evaluate(trained, objective, rows, by)
            if ranker is not None:
                found[rows.name]["without_ranker"] = its = Observed(
                    trained, alone, rows
                ).evaluation.metrics
                distributed.say(f"  without the ranker: {figures(its, digits=5)}")
        if (file is None or by) and ranker is None:
            _add_to_report(trained, SLICES, record)
        return found if file is None else found[rows.name]


def compare(
    source: str | Path,
    other: str | Path,
    file: str | Path | None = None,
    *,
    extend_histories: bool = False,
    model_class: str | None = None,
    other_class: str | None = None,
    device: str = "auto",
) -> dict[str, dict[str, Estimate]]:
    """For the file, or each split that both have: the metrics of `other` less those of `source`."""
    with _measuring(source, file, extend_histories, model_class, device) as (trained, splits):
        objective = _objective(trained)
        firsts = {rows.name: evaluating.Compared(trained, objective, rows) for rows in splits}
    with _measuring(other, file, extend_histories, other_class, device) as (trained, splits):
        objective = _objective(trained)
        if not (splits := [rows for rows in splits if rows.name in firsts]):
            raise UserError(f"{source} and {other} have no held-out split in common. Name a file.")
        seconds = {
            it.name: evaluating.Compared(trained, objective, it, firsts[it.name]) for it in splits
        }
    distributed.say(f"first:  {resolve_path(source)}\nsecond: {resolve_path(other)}")
    gains = {name: evaluating.compare(firsts[name], second) for name, second in seconds.items()}
    distributed.say("The intervals are for the choice of rows. Another seed moves a metric too.")
    return gains


def explain(
    source: str | Path,
    file: str | Path | None = None,
    *,
    metric: str | None = None,
    rows: int = 200_000,
    extend_histories: bool = False,
    model_class: str | None = None,
    device: str = "auto",
) -> dict[str, Any]:
    """Feature importance, on at most `rows` of a file or else of the validation split."""
    require(rows >= 1, "--rows", rows, "must be 1 or more.")
    with _measuring(source, file, extend_histories, model_class, device) as (trained, splits):
        if trained.recommender:
            if TRAINED not in trained.recommender.stages:
                raise UserError(f"{source} reads only users' events, and no feature to shuffle.")
            distributed.say("This is of the trained retriever alone.")
        objective = make_objective(trained.model, trained.encoder)
        record = importance.explain(trained, objective, splits[0], metric, rows)
        _add_to_report(trained, IMPORTANCE, record)
    return record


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
    check_table_path(resolve_path(output), file)
    with _opened(source, model_class, device) as stored:
        trained = replace(stored, encoder=with_histories(stored.encoder, file, extend_histories))
        write_scores(trained, file, resolve_path(output), keep)


def recommend(
    source: str | Path,
    output: str | Path,
    *,
    top_k: int = 10,
    users: Sequence[Any] | None = None,
    exclude: Collection[Any] | None = None,
    only: Collection[Any] | None = None,
    where: Mapping[str, Any] | None = None,
    max_age: str | float | None = None,
    model_class: str | None = None,
    device: str = "auto",
) -> None:
    """Write each user's `top_k` best items as raw ids: unseen ones, but for `data.repeats`.

    The rules are those of `Scorer.recommend`. `users` names the only ones to write.
    """
    check_table_path(resolve_path(output))
    require(top_k >= 1, "--top-k", top_k, "must be 1 or more.")
    with _opened(source, model_class, device) as trained:
        rules = Rules(exclude, only, where, max_age)
        write_recommendations(trained, resolve_path(output), top_k, rules, users)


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
    target = resolve_path(folder)
    with _opened(run, model_class, device) as trained:
        export_model(trained, target, int8, replace, faiss)
        if int8 and not trained.encoder.refit_of:
            _say_int8_cost(trained, target, target, device)
    if int8 and trained.encoder.refit_of:  # Only the weights from before have held-out rows.
        scratch = partial(TemporaryDirectory, prefix=".int8-", dir=on_a_disk(target.parent))
        with _opened(run, model_class, device, measured=True) as trained, ExitStack() as stack:
            small = Path(distributed.on_rank_zero(lambda: stack.enter_context(scratch())), "export")
            write_alone(trained, small, int8=True)
            _say_int8_cost(trained, small, target, device)


def _say_int8_cost(trained: Trained, folder: Path, asked_for: Path, device: str) -> None:
    try:
        rows = held_out(trained, None, dataset_of)[-1]
    except UserError as error:
        way_on = f"Use `recsys evaluate {asked_for} FILE`."
        distributed.say(f"What int8 costs was not measured: {error} {way_on}")
        return
    cls, in_torch = type(trained.model), device == "cuda"
    small = distributed.together(lambda: load.from_export(folder, cls, trained.device, in_torch))
    evaluating.say_int8_cost(trained, small, _objective(trained), rows)


def _served_ranker(
    source: str | Path, file: str | Path | None, model_class: str | None, device: str
) -> Served:
    """An export, or a run as if exported, which has taken the events of the file."""
    cls = None if model_class is None else load.import_model_class(model_class)
    with ExitStack() as stack:
        if not is_export(folder := resolve_path(source)):
            trained = stack.enter_context(_opened(source, model_class, device, file is None))
            scratch = partial(TemporaryDirectory, prefix=".ranker-", dir=on_a_disk(folder))
            folder = Path(
                distributed.on_rank_zero(lambda: stack.enter_context(scratch())), "export"
            )
            write_alone(trained, folder, int8=False)
        served = distributed.together(lambda: Served.open(folder, cls))
    problem = "it was refitted on the held-out rows. Name its run's folder instead, or a file."
    require(file is not None or not served.encoder.refit_of, "--ranker", str(source), problem)
    if file is not None and served.encoder.transforms.schema.reads_the_past:
        distributed.together(lambda: served.observe(file))
    return served


def _objective(trained: Trained, metrics: Any = None, lister: Reranked | None = None) -> Objective:
    lists = lister or trained.recommender
    return make_objective(trained.model, trained.encoder, metrics=metrics, lister=lists)


@contextmanager
def _measuring(
    source: str | Path, file: str | Path | None, extend: bool, model_class: str | None, device: str
) -> Iterator[tuple[Trained, list[HeldOut]]]:
    problem = "needs a file. The histories of a run's own splits hold all earlier rows already."
    require(file is not None or not extend, "--extend-histories", True, problem)
    with _opened(source, model_class, device, measured=file is None) as stored:
        trained, splits = stored, held_out(stored, file, dataset_of)
        if isinstance(path := splits[0].source, str | Path):
            schema = stored.encoder.transforms.schema
            extend = extend or (file is None and schema.reads_the_past)  # A stream's test file.
            ranks_items = stored.model.trained_on == "interactions"
            trained = replace(
                stored, encoder=with_histories(stored.encoder, path, extend, ranks_items)
            )
            if schema.counters and "group" in schema.roles:
                frozen = distributed.together(lambda: before_file(stored.encoder, path))
                if frozen is not trained.encoder:
                    splits = [replace(it, frozen=replace(it, encoder=frozen)) for it in splits]
        yield trained, splits


def _add_to_report(trained: Trained, name: str, record: dict[str, Any]) -> None:
    """Only of a finished run's best weights. A run that is read-only still gets its answer."""

    def write(run: Path) -> None:
        try:
            summary = RunRecord.read(run).summary if (run / METRICS_LOG).is_file() else {}
            if summary.get("best_step", -1) == trained.step:
                FORMAT.write(run / name, json_safe({"step": trained.step, **record}), indent=1)
                distributed.say(f"Report: {write_report([run], run / 'report.html')}")
        except UserError as error:
            distributed.warn(f"The report was not brought up to date. {error}")

    if (run := trained.run) is not None:
        distributed.on_rank_zero(lambda: write(run))


@contextmanager
def _opened(
    source: str | Path, model_class: str | None, device_type: str, measured: bool = False
) -> Iterator[Trained]:
    device, folder = distributed.start(device_type), resolve_path(source)
    with distributed.watch_ranks():
        cls = None if model_class is None else load.import_model_class(model_class)
        if is_export(folder):
            in_torch = device_type == "cuda"
            yield distributed.together(lambda: load.from_export(folder, cls, device, in_torch))
        else:
            checkpoint = distributed.on_rank_zero(lambda: load.chosen_checkpoint(folder, measured))
            with load.from_run(folder, checkpoint, cls, device, placements_of) as trained:
                yield trained
