"""One training run: its objects, built in order and handed to the trainer."""

import gc
from collections.abc import Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import yaml
from numba.core import event

from recsys import distributed
from recsys.app.advice import advice, advice_on_speed, idle_settings
from recsys.app.custom_objectives import own_losses, own_metrics
from recsys.app.epochs import identity_of_epochs, settled_epochs
from recsys.app.going_on import suited_to_warm_start
from recsys.app.planning import make_model, plan_tables, this_cluster
from recsys.app.preparing import starting_point
from recsys.app.racing import RaceTrainer, raced
from recsys.app.recommending import (
    WITHHELD,
    CountingTrainer,
    Recommending,
    WithheldTrainer,
    require_finishable,
    retrievers_of,
)
from recsys.app.refit import RefitTrainer, refit_config, refit_data
from recsys.app.run_data import open_data, sized_for_growth
from recsys.app.sizing import Sizing
from recsys.app.stored import as_begun
from recsys.checkpoint.progress import REFIT
from recsys.checkpoint.store import best_checkpoint
from recsys.config import Config
from recsys.data import Dataset
from recsys.data.cache import note_use
from recsys.data.frames import FRAME_FILE, keep_frame
from recsys.data.loading.dataset import TOO_SHORT
from recsys.data.loading.loader import Loader
from recsys.data.stream.stream import Stream
from recsys.distributed import say
from recsys.errors import SettingError, require, suggest
from recsys.growing.growth import Growth
from recsys.growing.tables import GrowingTables, maps_of
from recsys.inference.publishing import ExportSettings
from recsys.models import Model
from recsys.models.spec import model_spec
from recsys.runs.data_note import DataNote
from recsys.runs.report import write_report
from recsys.runs.run_dir import RunFolder, new_run_dir
from recsys.sharding import Plan, ShardedTables, apply_plan
from recsys.storage.local import on_a_disk
from recsys.training.dense import DenseOptimizer
from recsys.training.device import chosen_precision
from recsys.training.display import Compilations
from recsys.training.micro_batches import require_splittable
from recsys.training.objectives import Objective, Retrieval, make_objective
from recsys.training.step import TrainingStep
from recsys.training.streaming import StreamTrainer
from recsys.training.tracking import Tracker
from recsys.training.trainer import Trainer

RUNS = Path("runs")
_FIXED_TRAINER_KEYS = ("batch_size", "watch", "min_gain")


def train_config(config: Config) -> dict[str, Any]:
    """Train, measure, refit and write the report. Returns the summary. All ranks must call."""
    with ExitStack() as tracking:
        with _open_run(config) as (config, trainer):
            data, run = trainer.data, trainer.folder.path
            tracking.enter_context(_tracked(config, trainer))
            held_out_rows = refit_data(config, data)
            trainer.publishes_last = held_out_rows is None
            summary, hint = trainer.fit(), None
            if isinstance(data, Dataset) and "valid" in summary:
                hint = advice(config, data.features, data.rows("train"))
            recommending = Recommending.after(trainer, config)
        del trainer
        gc.collect()  # Two models' tables may not fit at once.
        if recommending:
            with distributed.watch_ranks(config.hang_seconds), RunFolder(run) as folder:
                summary = recommending.finish(summary, partial(_withheld, run / WITHHELD))
                summary = folder.write_json("summary.json", summary, indent=2)
        if held_out_rows is not None:
            assert isinstance(data, Dataset)
            summary = _refit(config, data, Dataset(held_out_rows), run, summary, recommending)
        if recommending:
            recommending.publish()
        distributed.on_rank_zero(lambda: write_report([run], run / "report.html"))
        say("\n".join(filter(None, [hint, f"Report: {run / 'report.html'}"])))
    return summary


@contextmanager
def open_trainer(config: Config) -> Iterator[Trainer]:
    """A trainer that holds its run folder and is ready to `fit`: continued, warm or fresh."""
    with _open_run(config) as (_, trainer):
        yield trainer


@contextmanager
def _open_run(config: Config) -> Iterator[tuple[Config, Trainer]]:
    device = distributed.start(config.device)
    announcing = event.install_listener("numba:compile", Compilations())
    with distributed.watch_ranks(config.hang_seconds), announcing:
        # Whatever can be refused without a run folder comes first, so that none is left behind.
        config = as_begun(config)
        this_cluster(config.cluster, device, on_a_disk(config.run_dir or RUNS))
        DenseOptimizer({}, config.dense_optimizer, None)  # Only to have its arguments checked.
        own_losses(config.loss), own_metrics(config.metrics)  # The same.
        chosen_precision(config.trainer.precision, device)
        if config.tracking:
            distributed.on_rank_zero(config.tracking.address)
        data, growths = open_data(config)
        say(data.describe())
        if config.race:
            new_folder = partial(new_run_dir, RUNS, label_of(config))
            config = as_begun(raced(config, data, new_folder, partial(_racer, growths)))
        config = suited_to_warm_start(config, data)
        counts = not getattr(config.model.target, "takes_steps", True)
        if counts and (idle := idle_settings(config)):
            distributed.warn(idle)
        kind = StreamTrainer if isinstance(data, Stream) else CountingTrainer if counts else Trainer
        with _assembled(kind, config, data, growths, config.run_dir) as (trainer, plan):
            _fill_tables(trainer, config)
            run, model = trainer.folder.path, trainer.step.model.module
            stored = _with_own_frame(config, run).to_yaml(trainer.step.tables.shapes, run, growths)
            trainer.folder.describe(stored, plan)
            about = _about(config, data, model)
            note = DataNote(data.folder.resolve(), data.fingerprint, Path.cwd(), about)
            distributed.on_rank_zero(lambda: note.write(run))
            distributed.on_rank_zero(lambda: note_use(run))
            say(f"\n{plan.render().rstrip()}\n" * (not counts) + f"\nTraining in {run}")
            if hint := advice_on_speed(config, model, device):
                say(hint)
            yield config, trainer


def _refit(
    config: Config,
    measured: Dataset,
    data: Dataset,
    run: Path,
    summary: dict[str, Any],
    recommending: Recommending | None,
) -> dict[str, Any]:
    """Go on from the best weights over `data`, as a warm start inside the run's folder."""
    epochs = summary["epochs"] * summary["best_step"] / summary["steps"] if summary["steps"] else 1
    if settled_epochs(config, measured).restart_tables:
        epochs = 1  # The dense weights expect tables that have seen each row once.
    config = refit_config(config, epochs, data.rows("train") / measured.rows("train"))
    with distributed.watch_ranks(config.hang_seconds), RunFolder(run) as folder:
        growths = sized_for_growth(config, data)
        data.encoder.transforms.popularity_window = measured.encoder.transforms.popularity_window
        origin = {"refit.of": summary["best_step"], "refit.after": summary["steps"]}
        with _assembled(RefitTrainer, config, data, growths, run / REFIT, **origin) as (trainer, _):
            if not trainer.resume():
                trainer.warm_start(distributed.on_rank_zero(lambda: best_checkpoint(run)))
            refit = trainer.fit() | {"rows": data.rows("train")}
            if recommending:
                recommending.refit(data, run / REFIT, refit["steps"])
        say(
            f"Refitted on {refit['rows']:,} held-out rows. Exports, `recsys predict` and warm "
            "starts take those weights; the figures above are from before."
        )
        return folder.write_json("summary.json", summary | {REFIT: refit}, indent=2)


@contextmanager
def _withheld(path: Path, config: Config, data: Dataset, step: int) -> Iterator[Trainer]:
    growths, origin = sized_for_growth(config, data), {"withheld.of": step}
    with _assembled(WithheldTrainer, config, data, growths, path, **origin) as (trainer, _):
        _fill_tables(trainer, config)
        yield trainer


@contextmanager
def _racer(
    growths: dict[str, Growth], config: Config, data: Dataset, path: Path
) -> Iterator[Trainer]:
    origin = {"race.rows": data.rows("train")}
    with _assembled(RaceTrainer, config, data, growths, path, **origin) as (trainer, _):
        _fill_tables(trainer, config)
        yield trainer


@contextmanager
def _assembled(
    kind: type[Trainer],
    config: Config,
    data: Dataset | Stream,
    growths: dict[str, Growth],
    path: Path | None,
    **more_identity: int,
) -> Iterator[tuple[Trainer, Plan]]:
    """A trainer with blank tables that holds the folder `path`, or a new one, and its plan."""
    device, settings = distributed.start(config.device), settled_epochs(config, data)
    cluster = this_cluster(config.cluster, device, on_a_disk(config.run_dir or RUNS))
    Sizing(config, data, cluster).require_room()
    model = make_model(config, data.features)
    retrievers = retrievers_of(config, model, data)
    if retrievers is not None and isinstance(data, Dataset) and not more_identity:
        require_finishable(config, data, retrievers)
    require_splittable(model, settings.micro_batches)
    map_of = maps_of(model, data.features)
    losses, metrics = own_losses(config.loss), own_metrics(config.metrics)
    objective = make_objective(model, data.encoder, losses, metrics)
    _require_watchable(config, data, objective)
    if isinstance(objective, Retrieval) and kind in (Trainer, CountingTrainer):
        objective.look_at_validation(isinstance(data, Dataset) and data.rows("valid") > 0)
    loader = _training_loader(config, data, objective, settings.order == "time")
    plan = plan_tables(config, model, data, cluster, warns=not more_identity)
    identity = _identity(config, data, growths) | model_spec(model) | more_identity
    identity |= {f"trainer.{key}": getattr(settings, key) for key in _FIXED_TRAINER_KEYS}
    identity |= identity_of_epochs(settings)
    if retrievers is not None:  # Its export is written once all its stages are there.
        candidates = config.recommender and config.recommender.candidates
        identity["recommender"] = {"retrievers": list(retrievers), "candidates": candidates}
        config = replace(config, export=ExportSettings())
    if TOO_SHORT in data.facts and not (settings.epochs or settings.max_steps):
        settings = replace(settings, epochs=1)  # Nothing would stop it from overfitting.
    with ExitStack() as stack:
        folder = stack.enter_context(RunFolder(path or new_run_dir(RUNS, label_of(config))))
        sharded = apply_plan(
            model,
            plan,
            device=device,
            seed=config.seed,
            directory=on_a_disk(folder.path),
            comm_dtype=config.comm_dtype,
            blank=True,
        )
        stack.callback(ShardedTables(sharded).close)
        step = TrainingStep(
            model=sharded,
            objective=objective,
            loader=loader,
            make_optimizer=config.dense_optimizer,
            schedule=config.schedule,
            settings=settings,
            growing=GrowingTables(sharded, data.features, growths, map_of) if growths else None,
        )
        trainer = kind(step, data, folder, config.checkpoint, config.export, identity)
        trainer.writes_summary = retrievers is None
        yield trainer, plan


def _with_own_frame(config: Config, run: Path) -> Config:
    """The cache may be emptied at any time, and a data frame can't be read again."""
    path = str(getattr(config.data, "path", ""))
    if own := distributed.on_rank_zero(lambda: keep_frame(path, run)):
        data = config.stored["data"] | {"path": str(own)}
        return replace(config, stored=config.stored | {"data": data})
    return config


def _tracked(config: Config, trainer: Trainer) -> AbstractContextManager[Any]:
    def start() -> Tracker | None:
        if config.tracking is None or distributed.rank():
            return None
        run = trainer.folder.path
        settings = yaml.safe_load((run / "config.yaml").read_text("utf-8"))
        return Tracker(config.tracking, run, settings, trainer.lines_so_far())

    if config.tracking and (tracker := distributed.together(start)):
        trainer.mirror = tracker.add
        return tracker
    return nullcontext()


def _require_watchable(config: Config, data: Dataset | Stream, objective: Objective) -> None:
    watch, known = config.trainer.watch, objective.directions()
    if watch is not None and watch not in known:
        problem = f"this run has no such metric that is better one way. {suggest(watch, known, 40)}"
        raise SettingError("trainer.watch", watch, problem)
    if isinstance(data, Stream):
        problem = "needs a validation split, which a stream doesn't have."
    elif data.rows("valid") or TOO_SHORT in data.facts:
        return
    else:
        problem = "needs a validation split. Set data.valid_fraction or data.valid_path."
    require(watch is None, "trainer.watch", watch, problem)
    require(config.schedule.kind != "plateau", "schedule", "plateau", problem)


def _training_loader(
    config: Config, dataset: Dataset | Stream, objective: Objective, oldest_first: bool
) -> Loader | None:
    if not isinstance(dataset, Dataset):
        return None
    place = {"rank": distributed.rank(), "world_size": distributed.world_size()}
    plain = dataset.loader(
        "train", config.trainer.batch_size, seed=config.seed, shuffle=True, **place
    )
    if oldest_first and plain.rows:
        plain = replace(plain, oldest_first=True, time_order=dataset.time_order())
    return objective.training_loader(dataset, plain) if plain.rows else plain


def _fill_tables(trainer: Trainer, config: Config) -> None:
    if trainer.resume():
        return
    if config.init_from is None:
        trainer.step.tables.initialise()
    else:
        start = starting_point(config, trainer.data.identity)
        say(trainer.warm_start(start))
        if start.folder != starting_point(config, {}).folder:
            say(
                "  These are the weights from before the refit, which trained on rows now held out."
            )


def _identity(config: Config, data: Dataset | Stream, growths: dict[str, Growth]) -> dict[str, Any]:
    """What may not change when a run continues, of its data and its training."""
    keys = ("seed", "dense_init", "dense_optimizer", "schedule", "loss")
    watched = (config.trainer.watch or "").rpartition("/")[2]
    metrics = {
        name: it for name, it in config.metrics.items() if name.rpartition("/")[2] == watched
    }
    growth = {
        f"tables.{t}.{key}": value for t in growths for key, value in vars(growths[t]).items()
    }
    return {key: config.stored[key] for key in keys} | {"metrics": metrics} | growth | data.identity


def label_of(config: Config) -> str:
    """A short name for the config's model: that of its module."""
    return "auto" if config.race else config.model.target.__module__.rpartition(".")[2]


def _about(config: Config, data: Dataset | Stream, model: Model) -> dict[str, Any]:
    features = data.features
    names = (getattr(config.data, key, None) for key in ("folder", "path"))
    name = str(next(filter(None, names), "a synthetic click log"))
    return {
        "model": type(model).__name__,
        "retrieves": model.trained_on == "interactions",
        "data": "a data frame" if name.endswith(f"/{FRAME_FILE}") else name,
        "rows": data.rows("train") if isinstance(data, Dataset) else None,
        "init_from": config.init_from and str(config.init_from),
        "tasks": [{"name": task.name, "std": task.label_std} for task in features.tasks],
        "ids": len(features.ids),
        "numbers": len({name.removesuffix(":missing") for name in features.numbers}),
        "description": data.describe(),
    }
