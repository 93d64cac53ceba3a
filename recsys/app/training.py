"""One training run: its objects, built in order and handed to the trainer."""

import gc
from collections.abc import Callable, Collection, Iterator
from contextlib import AbstractContextManager, ExitStack, closing, contextmanager, nullcontext
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import torch
import yaml

from recsys import distributed
from recsys.app.advice import advice, advice_on_speed
from recsys.app.custom_objectives import own_losses, own_metrics
from recsys.app.planning import make_model, plan_tables, this_cluster
from recsys.app.preparing import starting_point
from recsys.app.refit import refit_config, refit_data
from recsys.app.run_data import open_data, sized_for_growth
from recsys.app.stored import as_begun
from recsys.checkpoint.progress import REFIT
from recsys.checkpoint.store import best_checkpoint
from recsys.config import Config
from recsys.data import Dataset
from recsys.data.cache import note_use
from recsys.data.frames import FRAME_FILE, keep_frame
from recsys.data.loading.dataset import TOO_SHORT
from recsys.data.loading.loader import Loader
from recsys.data.stream.files import FileSource
from recsys.data.stream.stream import Stream
from recsys.distributed import say
from recsys.errors import require
from recsys.growing.growth import Growth
from recsys.growing.tables import GrowingTables, maps_of
from recsys.inference.publishing import Publisher
from recsys.models import Model
from recsys.models.spec import model_spec
from recsys.runs.data_note import DataNote
from recsys.runs.report import write_report
from recsys.runs.run_dir import RunFolder, new_run_dir
from recsys.sharding import ShardedTables, apply_plan
from recsys.storage.local import on_a_disk
from recsys.training.compiling import announcing_compilation
from recsys.training.dense import DenseOptimizer
from recsys.training.micro_batches import require_splittable
from recsys.training.objectives import Objective, make_objective
from recsys.training.precision import Precision
from recsys.training.refitting import RefitTrainer
from recsys.training.step import TrainingStep
from recsys.training.tracking import Tracker
from recsys.training.trainer import Trainer
from recsys.training.watched_metric import WatchedMetric

RUNS = Path("runs")


def train_config(config: Config) -> dict[str, Any]:
    """Train, measure, refit and write the report. Returns the summary. All ranks must call."""
    with ExitStack() as tracking:
        with _open_run(config) as (config, data, trainer):
            tracking.enter_context(_tracked(config, trainer))
            held_out_rows = refit_data(config, data)
            trainer.publishes_last = held_out_rows is None
            summary, run = trainer.fit(), trainer.folder.path
            features, loader = data.features, trainer.step.loader
            hint = advice(config, features, loader.rows) if loader and "valid" in summary else None
        if held_out_rows is not None:
            assert isinstance(data, Dataset)
            del trainer, loader
            gc.collect()  # Two models' tables may not fit at once.
            summary = _refit(config, data, Dataset(held_out_rows), run, summary)
        distributed.on_rank_zero(lambda: write_report([run], run / "report.html"))
        say("\n".join(filter(None, [hint, f"Report: {run / 'report.html'}"])))
    return summary


@contextmanager
def open_trainer(config: Config) -> Iterator[Trainer]:
    """A trainer that holds its run folder and is ready to `fit`: continued, warm or fresh."""
    with _open_run(config) as (_, _, trainer):
        yield trainer


@contextmanager
def _open_run(config: Config) -> Iterator[tuple[Config, Dataset | Stream, Trainer]]:
    device = distributed.start(config.device)
    with distributed.watch_ranks(config.hang_seconds), announcing_compilation():
        # Whatever can be refused without a run folder comes first, so that none is left behind.
        config = as_begun(config)
        this_cluster(config.cluster, device, on_a_disk(config.run_dir or RUNS))
        DenseOptimizer({}, config.dense_optimizer, None)  # Only to have its arguments checked.
        own_losses(config.loss), own_metrics(config.metrics)  # The same.
        Precision(config.trainer.precision, device)
        if config.tracking:
            distributed.on_rank_zero(config.tracking.address)
        data, growths = open_data(config)
        say(data.describe())
        built = _Assembly(config, data, growths, device)
        with (
            RunFolder(config.run_dir or new_run_dir(RUNS, label_of(config))) as folder,
            built.trainer(_trainer_for(config, data), folder, folder.path) as trainer,
        ):
            _fill_tables(trainer, config, data)
            stored, shapes = _with_own_frame(config, folder.path), trainer.step.tables.shapes
            folder.describe(stored.to_yaml(shapes, folder.path, growths), built.plan)
            about = _about(config, data, built.model)
            note = DataNote(data.folder.resolve(), data.fingerprint, Path.cwd(), about)
            distributed.on_rank_zero(lambda: note.write(folder.path))
            distributed.on_rank_zero(lambda: note_use(folder.path))
            say(f"\n{built.plan.render().rstrip()}\n\nTraining in {folder.path}")
            if hint := advice_on_speed(config, built.model, device):
                say(hint)
            yield config, data, trainer


def _refit(
    config: Config, measured: Dataset, data: Dataset, run: Path, summary: dict[str, Any]
) -> dict[str, Any]:
    """Go on from the best weights over `data`, as a warm start inside the run's folder."""
    epochs = summary["epochs"] * summary["best_step"] / summary["steps"]
    config = refit_config(config, epochs, data.rows("train") / measured.rows("train"))
    with distributed.watch_ranks(config.hang_seconds), RunFolder(run) as folder:
        built = _Assembly(
            config, data, sized_for_growth(config, data), distributed.start(config.device)
        )
        built.identity |= {"refit.of": summary["best_step"], "refit.after": summary["steps"]}
        with RunFolder(run / REFIT) as own, built.trainer(RefitTrainer, own, run) as trainer:
            if not trainer.resume():
                best = distributed.on_rank_zero(lambda: best_checkpoint(run))
                trainer.warm_start(best, data.carried, data.encoder)
            refit = trainer.fit() | {"rows": data.rows("train")}
        say(
            f"Refitted on {refit['rows']:,} held-out rows. Exports, `recsys predict` and warm "
            "starts take those weights; the figures above are from before."
        )
        return folder.write_json("summary.json", summary | {REFIT: refit}, indent=2)


class _Assembly:
    """A model with its objective, loaders and plan. No table is allocated until `trainer`."""

    def __init__(
        self,
        config: Config,
        data: Dataset | Stream,
        growths: dict[str, Growth],
        device: torch.device,
    ) -> None:
        self._config, self._data, self._growths, self._device = config, data, growths, device
        self.model = model = make_model(config, data)
        require_splittable(model, config.trainer.micro_batches)
        self._map_of = maps_of(model, data.features)
        losses, metrics = own_losses(config.loss), own_metrics(config.metrics)
        self._objective = make_objective(model, data.encoder, losses, metrics)
        rows_at_once = -(-config.trainer.batch_size // config.trainer.micro_batches)
        self._held_out = data.held_out(rows_at_once, distributed.rank(), distributed.world_size())
        if TOO_SHORT not in data.facts:
            _require_watchable(config, self._held_out, self._objective)
        self._loader = _training_loader(config, data, self._objective)
        cluster = this_cluster(config.cluster, device, on_a_disk(config.run_dir or RUNS))
        self.plan = plan_tables(config, model, data, cluster)
        self.identity = _identity(config, data, growths) | model_spec(model)

    @contextmanager
    def trainer(
        self, make: Callable[..., Trainer], folder: RunFolder, run: Path
    ) -> Iterator[Trainer]:
        """With blank tables. It saves in `folder`, and publishes as the run in `run`."""
        config, data, growths, settings = (
            self._config,
            self._data,
            self._growths,
            self._config.trainer,
        )
        if TOO_SHORT in data.facts and not (settings.epochs or settings.max_steps):
            settings = replace(settings, epochs=1)  # Nothing would stop it from overfitting.
        sharded = apply_plan(
            self.model,
            self.plan,
            device=self._device,
            seed=config.seed,
            directory=on_a_disk(folder.path),
            comm_dtype=config.comm_dtype,
            blank=True,
        )
        with closing(ShardedTables(sharded)):
            growing = (
                GrowingTables(sharded, data.features, growths, self._map_of) if growths else None
            )
            step = TrainingStep(
                model=sharded,
                objective=self._objective,
                loader=self._loader,
                make_optimizer=config.dense_optimizer,
                schedule=config.schedule,
                settings=settings,
                growing=growing,
            )
            publisher = None
            if config.export.every is not None or config.export.path is not None:
                folder.fence(config.export.folder_for(run))
                model = step.model.module
                publisher = Publisher(
                    config.export, run, model, step.tables, step.maps, data.encoder
                )
            yield make(
                step=step,
                held_out=self._held_out,
                settings=settings,
                checkpoint=config.checkpoint,
                folder=folder,
                identity=self.identity,
                encoder=data.encoder,
                about=data.facts,
                publisher=publisher,
            )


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


def _require_watchable(config: Config, held_out: Collection[str], objective: Objective) -> None:
    watch = WatchedMetric(config.trainer.watch, objective.directions())
    if "valid" not in held_out:
        problem = "needs a validation part. Set data.valid_fraction or data.valid_path."
        if getattr(config.data, "stream", False):
            problem = "needs a validation part, which a stream doesn't have."
        require(watch.name is None, "trainer.watch", watch.name, problem)
        require(config.schedule.kind != "plateau", "schedule", "plateau", problem)


def _training_loader(
    config: Config, dataset: Dataset | Stream, objective: Objective
) -> Loader | None:
    if not isinstance(dataset, Dataset):
        return None
    size, place = (
        config.trainer.batch_size,
        {"rank": distributed.rank(), "world_size": distributed.world_size()},
    )
    plain = dataset.loader("train", size, seed=config.seed, shuffle=True, **place)
    return objective.training_loader(dataset, plain) if plain.rows else plain


def _trainer_for(config: Config, data: Dataset | Stream) -> Callable[..., Trainer]:
    if isinstance(data, Dataset):
        return Trainer
    from recsys.training.streaming import StreamTrainer  # It loads torchmetrics.

    source = FileSource(data.settings, data.encoder)
    return partial(StreamTrainer, stream=data, source=source, seed=config.seed)


def _fill_tables(trainer: Trainer, config: Config, data: Dataset | Stream) -> None:
    if trainer.resume():
        return
    if config.init_from is None:
        trainer.step.tables.initialise()
    else:
        start = starting_point(config, data.identity)
        say(trainer.warm_start(start, data.carried, data.encoder))
        if start.folder != starting_point(config, {}).folder:
            say(
                "  These are the weights from before the refit, which trained on rows now held out."
            )


def _identity(config: Config, data: Dataset | Stream, growths: dict[str, Growth]) -> dict[str, Any]:
    """What may not change when a run continues, beside what the trainer knows of itself."""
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
    return config.model.target.__module__.rpartition(".")[2]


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
