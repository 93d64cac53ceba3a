"""One training run: its objects, built in order and handed to the trainer."""

from collections.abc import Iterator, Sequence
from contextlib import closing, contextmanager
from pathlib import Path
from typing import Any

from recsys import comm
from recsys.comm import say
from recsys.config import Config, compose
from recsys.data import Dataset
from recsys.data.cache import note_use
from recsys.data.load.loader import Loader
from recsys.errors import require
from recsys.growing.tables import GrowingTables, maps_of
from recsys.models.spec import model_spec
from recsys.run.advice import advice
from recsys.run.own import own_losses, own_metrics
from recsys.run.planning import make_model, plan_tables, size_growing_tables, this_cluster
from recsys.run.preparing import prepared_folder, starting_point
from recsys.runs.data_note import DataNote
from recsys.runs.folder import RunFolder, new_run_dir
from recsys.runs.report import write_report
from recsys.sharding import ShardedTables, apply_plan
from recsys.training.dense import DenseOptimizer
from recsys.training.objectives import Objective, make_objective
from recsys.training.precision import Precision
from recsys.training.step import TrainingStep
from recsys.training.trainer import Trainer
from recsys.training.watching import WatchedMetric

RUNS = Path("runs")


def train(overrides: Sequence[str] = (), *, config_dir: str | Path | None = None) -> dict[str, Any]:
    """Train as `recsys train` would with these `key=value` arguments, and return the summary.

    A bad setting or input raises `UserError`. Under torchrun, all ranks must call.
    """
    return train_config(compose(overrides, config_dir))


def train_config(config: Config) -> dict[str, Any]:
    with open_trainer(config) as trainer:
        summary = trainer.fit()
        report = trainer.folder.path / "report.html"
        comm.on_rank_zero(lambda: write_report([trainer.folder.path], report))
        features = trainer.step.model.module.inputs.features
        if "valid" in summary and (hint := advice(config, features, trainer.step.loader.rows)):
            say(hint)
        say(f"Report: {report}")
    return summary


@contextmanager
def open_trainer(config: Config) -> Iterator[Trainer]:
    """A trainer that holds its run folder and is ready to `fit`: continued, warm or fresh."""
    device = comm.start(config.device)
    with comm.watch_ranks():
        # Whatever can be refused without a run folder comes first, so that none is left behind.
        cluster = this_cluster(config.cluster, device, config.run_dir or RUNS)
        DenseOptimizer({}, config.dense_optimizer, None)  # Only to have its arguments checked.
        losses, metrics = own_losses(config.loss), own_metrics(config.metrics)
        Precision(config.trainer.precision, device)  # The same.
        data_folder = prepared_folder(config)
        dataset = Dataset(data_folder)
        say(dataset.describe())
        growths = size_growing_tables(config, dataset)
        model = make_model(config, dataset)
        map_of = maps_of(model, dataset.features)
        objective = make_objective(model, dataset.encoder, losses, metrics)
        _require_watchable(config, dataset, objective)
        loader = objective.training_loader(dataset, _loader(config, dataset, "train"))
        plan = plan_tables(config, model, dataset, cluster)
        identity = _identity(config, dataset) | model_spec(model)
        identity |= {f"tables.{t}.{k}": v for t in growths for k, v in vars(growths[t]).items()}

        with RunFolder(config.run_dir or new_run_dir(RUNS, _label(config))) as folder:
            sharded = apply_plan(
                model,
                plan,
                device=device,
                seed=config.seed,
                directory=folder.path,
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
                    growing=GrowingTables(sharded, dataset.features, growths, map_of)
                    if growths
                    else None,
                )
                held_out = [part for part in ("valid", "test") if dataset.rows(part)]
                trainer = Trainer(
                    step=step,
                    held_out={part: _loader(config, dataset, part) for part in held_out},
                    settings=config.trainer,
                    checkpoint=config.checkpoint,
                    folder=folder,
                    identity=identity,
                    encoder=dataset.encoder,
                    about=dataset.facts,
                )
                _fill_tables(trainer, config, dataset)
                folder.describe(config.to_yaml(tables.shapes, folder.path, growths), plan)
                note = DataNote(data_folder.resolve(), dataset.fingerprint, Path.cwd())
                comm.on_rank_zero(lambda: note.write(folder.path))
                comm.on_rank_zero(lambda: note_use(folder.path))
                say(f"\n{plan.render().rstrip()}\n\nTraining in {folder.path}")
                yield trainer


def _require_watchable(config: Config, dataset: Dataset, objective: Objective) -> None:
    watch = WatchedMetric(config.trainer.watch, objective.directions())
    if not dataset.rows("valid"):
        problem = "needs a validation part. Set data.valid_fraction or data.valid_path."
        require(watch.name is None, "trainer.watch", watch.name, problem)
        require(config.schedule.kind != "plateau", "schedule", "plateau", problem)


def _fill_tables(trainer: Trainer, config: Config, dataset: Dataset) -> None:
    if trainer.resume():
        return
    if config.init_from is None:
        trainer.step.tables.initialise()
    else:
        trainer.warm_start(starting_point(config.init_from), dataset.carried, dataset.encoder)


def _loader(config: Config, dataset: Dataset, part: str) -> Loader:
    size, seed = config.trainer.batch_size, config.seed
    return dataset.loader(part, size, seed=seed, rank=comm.rank(), world_size=comm.world_size())


def _identity(config: Config, dataset: Dataset) -> dict[str, Any]:
    """What may not change when a run continues, beside what the trainer knows of itself."""
    keys = ("seed", "dense_init", "dense_optimizer", "schedule", "loss")
    watched = (config.trainer.watch or "").rpartition("/")[2]
    metrics = {
        name: it for name, it in config.metrics.items() if name.rpartition("/")[2] == watched
    }
    return {key: config.stored[key] for key in keys} | {"metrics": metrics} | dataset.identity


def _label(config: Config) -> str:
    return config.model.target.__module__.rpartition(".")[2]
