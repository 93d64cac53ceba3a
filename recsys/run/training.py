"""One training run: its objects, built in order and handed to the trainer."""

from collections.abc import Callable, Collection, Iterator
from contextlib import AbstractContextManager, closing, contextmanager, nullcontext
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import yaml

from recsys import comm
from recsys.comm import say
from recsys.config import Config
from recsys.data import Dataset
from recsys.data.cache import note_use
from recsys.data.encode.encoder import Encoder
from recsys.data.frames import FRAME_FILE, keep_frame
from recsys.data.load.loader import Loader
from recsys.data.stream.files import FileSource
from recsys.data.stream.stream import Stream
from recsys.errors import require
from recsys.growing.growth import Growth
from recsys.growing.tables import GrowingTables, maps_of
from recsys.inference.publishing import Publisher
from recsys.models import Model
from recsys.models.spec import model_spec
from recsys.run.advice import advice, advice_on_speed
from recsys.run.opening import open_data
from recsys.run.own import own_losses, own_metrics
from recsys.run.planning import make_model, plan_tables, this_cluster
from recsys.run.preparing import starting_point
from recsys.runs.data_note import DataNote
from recsys.runs.folder import RunFolder, new_run_dir
from recsys.runs.report import write_report
from recsys.sharding import ShardedTables, apply_plan
from recsys.storage.local import on_a_disk
from recsys.training.compiling import announcing_compilation
from recsys.training.dense import DenseOptimizer
from recsys.training.objectives import Objective, make_objective
from recsys.training.passes import require_splittable
from recsys.training.precision import Precision
from recsys.training.step import TrainingStep
from recsys.training.tracking import Tracker
from recsys.training.trainer import Trainer
from recsys.training.watching import WatchedMetric

RUNS = Path("runs")


def train_config(config: Config) -> dict[str, Any]:
    with open_trainer(config) as trainer, _tracked(config, trainer):
        summary = trainer.fit()
        report = trainer.folder.path / "report.html"
        comm.on_rank_zero(lambda: write_report([trainer.folder.path], report))
        features, loader = trainer.step.model.module.inputs.features, trainer.step.loader
        if "valid" in summary and loader and (hint := advice(config, features, loader.rows)):
            say(hint)
        say(f"Report: {report}")
    return summary


@contextmanager
def open_trainer(config: Config) -> Iterator[Trainer]:
    """A trainer that holds its run folder and is ready to `fit`: continued, warm or fresh."""
    device = comm.start(config.device)
    with comm.watch_ranks(config.hang_seconds), announcing_compilation():
        # Whatever can be refused without a run folder comes first, so that none is left behind.
        cluster = this_cluster(config.cluster, device, on_a_disk(config.run_dir or RUNS))
        DenseOptimizer({}, config.dense_optimizer, None)  # Only to have its arguments checked.
        losses, metrics = own_losses(config.loss), own_metrics(config.metrics)
        Precision(config.trainer.precision, device)  # The same.
        if config.tracking:
            comm.on_rank_zero(config.tracking.address)
        data, growths = open_data(config)
        say(data.describe())
        model = make_model(config, data)
        require_splittable(model, config.trainer.micro_batches)
        map_of = maps_of(model, data.features)
        objective = make_objective(model, data.encoder, losses, metrics)
        rows_at_once = -(-config.trainer.batch_size // config.trainer.micro_batches)
        held_out = data.held_out(rows_at_once, comm.rank(), comm.world_size())
        _require_watchable(config, held_out, objective)
        loader = _training_loader(config, data, objective) if isinstance(data, Dataset) else None
        plan = plan_tables(config, model, data, cluster)
        identity = _identity(config, data, growths) | model_spec(model)

        with RunFolder(config.run_dir or new_run_dir(RUNS, label_of(config))) as folder:
            sharded = apply_plan(
                model,
                plan,
                device=device,
                seed=config.seed,
                directory=on_a_disk(folder.path),
                comm_dtype=config.comm_dtype,
                blank=True,
            )
            with closing(ShardedTables(sharded)) as tables:
                step = TrainingStep(
                    model=sharded,
                    objective=objective,
                    loader=loader,
                    make_optimizer=config.dense_optimizer,
                    schedule=config.schedule,
                    settings=config.trainer,
                    growing=GrowingTables(sharded, data.features, growths, map_of)
                    if growths
                    else None,
                )
                trainer = _trainer_for(config, data)(
                    step=step,
                    held_out=held_out,
                    settings=config.trainer,
                    checkpoint=config.checkpoint,
                    folder=folder,
                    identity=identity,
                    encoder=data.encoder,
                    about=data.facts,
                    publisher=_publisher(config, folder, step, data.encoder),
                )
                _fill_tables(trainer, config, data)
                stored = _with_own_frame(config, folder.path)
                folder.describe(stored.to_yaml(tables.shapes, folder.path, growths), plan)
                about = _about(config, data, model)
                note = DataNote(data.folder.resolve(), data.fingerprint, Path.cwd(), about)
                comm.on_rank_zero(lambda: note.write(folder.path))
                comm.on_rank_zero(lambda: note_use(folder.path))
                say(f"\n{plan.render().rstrip()}\n\nTraining in {folder.path}")
                if hint := advice_on_speed(config, model, device):
                    say(hint)
                yield trainer


def _with_own_frame(config: Config, run: Path) -> Config:
    """The cache may be emptied at any time, and a data frame can't be read again."""
    path = str(getattr(config.data, "path", ""))
    if own := comm.on_rank_zero(lambda: keep_frame(path, run)):
        data = config.stored["data"] | {"path": str(own)}
        return replace(config, stored=config.stored | {"data": data})
    return config


def _tracked(config: Config, trainer: Trainer) -> AbstractContextManager[Any]:
    def start() -> Tracker | None:
        if config.tracking is None or comm.rank():
            return None
        run = trainer.folder.path
        settings = yaml.safe_load((run / "config.yaml").read_text("utf-8"))
        return Tracker(config.tracking, run, settings, trainer.lines_so_far())

    if config.tracking and (tracker := comm.together(start)):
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


def _training_loader(config: Config, dataset: Dataset, objective: Objective) -> Loader:
    size, place = config.trainer.batch_size, {"rank": comm.rank(), "world_size": comm.world_size()}
    plain = dataset.loader("train", size, seed=config.seed, shuffle=True, **place)
    return objective.training_loader(dataset, plain)


def _trainer_for(config: Config, data: Dataset | Stream) -> Callable[..., Trainer]:
    if isinstance(data, Dataset):
        return Trainer
    from recsys.training.streaming import StreamTrainer  # It loads torchmetrics.

    source = FileSource(data.settings, data.encoder)
    return partial(StreamTrainer, stream=data, source=source, seed=config.seed)


def _publisher(
    config: Config, run: RunFolder, step: TrainingStep, encoder: Encoder
) -> Publisher | None:
    if config.export.every is None and config.export.path is None:
        return None
    run.fence(config.export.folder_for(run.path))
    return Publisher(config.export, run.path, step.model.module, step.tables, step.maps, encoder)


def _fill_tables(trainer: Trainer, config: Config, data: Dataset | Stream) -> None:
    if trainer.resume():
        return
    if config.init_from is None:
        trainer.step.tables.initialise()
    else:
        trainer.warm_start(starting_point(config.init_from), data.carried, data.encoder)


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
