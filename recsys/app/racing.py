"""`experiment=auto`: recipes race on validation, and the run then trains the winner."""

import gc
import math
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from recsys import distributed
from recsys.app.planning import make_model
from recsys.app.preparing import run_of, starting_point
from recsys.checkpoint.store import CheckpointStore
from recsys.config import Config
from recsys.data import Dataset
from recsys.data.loading.loader import Loader
from recsys.data.schema_inference.describe import aligned
from recsys.data.stream.stream import Stream
from recsys.distributed import say
from recsys.errors import SettingError, UserError, require
from recsys.inference.publishing import ExportSettings
from recsys.models import MLPEnsemble
from recsys.runs.record import FORMAT, RACE
from recsys.runs.run_dir import RunFolder
from recsys.training.divergence import DivergedError
from recsys.training.micro_batches import require_splittable
from recsys.training.trainer import Trainer

_FEWEST_STEPS, _SMALLEST_BATCH = 16, 16
"""Of an epoch. A shorter log gets smaller batches."""
_HOPE = 8
"""A recipe is dropped once so many more validations, at its present pace, wouldn't make it lead."""
_ENSEMBLE_UP_TO = 4
"""Times `race.rows`. On a larger log, one member is trained: the tables are then costly."""


class RaceTrainer(Trainer):
    """Trains one recipe of a race, in a folder inside the run's, and never sees the test split."""

    to_beat = -math.inf

    @property
    def run_dir(self) -> Path:
        return self.folder.path.parents[1]

    def _is_over(self) -> bool:
        return super()._is_over() or is_hopeless(self._scores(), self.to_beat)

    def _scores(self) -> list[float]:
        return [score for _, score in self._progress.scores()]

    def _finish(self) -> dict[str, Any]:
        self._save()
        best = self._progress.best()
        assert best is not None
        dropped = not super()._is_over()
        found = {"score": best.score, "watched": best.watched, "valid": best.metrics[best.watched]}
        return found | {"steps": self._progress.step, "dropped": dropped}


def is_hopeless(scores: Sequence[float], to_beat: float) -> bool:
    """Whether a recipe with these validation scores so far should leave the race."""
    if len(scores) < 3:
        return False
    pace = max(scores[-1] - scores[-2], (scores[-1] - scores[-3]) / 2, 0)
    return max(scores) + _HOPE * pace < to_beat


class Sample(Dataset):
    """Evenly spaced rows of the training and validation splits, and no test split."""

    def __init__(self, whole: Dataset, most: int) -> None:
        vars(self).update(vars(whole))
        self._whole, self._most = whole, {"train": most, "valid": max(most // 4, 1), "test": 0}

    def rows(self, part: str) -> int:
        return min(self._whole.rows(part), self._most[part])

    def training_times(self) -> np.ndarray:
        return self._whole.training_times()[self._chosen("train")]

    def held_out(self, batch_size: int, rank: int, world_size: int) -> dict[str, Loader]:
        return {"valid": self.loader("valid", batch_size, rank=rank, world_size=world_size)}

    def loader(self, part: str, batch_size: int, **options: Any) -> Loader:
        loader = self._whole.loader(part, batch_size, **options)
        is_whole = self.rows(part) == loader.rows
        return loader if is_whole else replace(loader, data=loader.data.only(self._chosen(part)))

    def _chosen(self, part: str) -> np.ndarray:
        return np.arange(self.rows(part)) * self._whole.rows(part) // max(self.rows(part), 1)


OpenRacer = Callable[[Config, Dataset, Path], AbstractContextManager[Trainer]]
"""Gives a `RaceTrainer` that is ready to `fit`."""


def raced(
    config: Config, data: Dataset | Stream, run_dir: Callable[[], Path], open_racer: OpenRacer
) -> Config:
    """The winner's config, from a race that is held now, or was before. All ranks must call."""
    race = config.race
    assert race is not None
    if not isinstance(data, Dataset):
        raise UserError("experiment=auto races on a validation split. Leave data.stream out.")
    for name, recipe in race.recipes.items():  # What can be refused leaves no folder behind.
        try:
            varied = config.varied(recipe, ["race=null"])
            model = make_model(varied, data.features)
            require_splittable(model, varied.trainer.micro_batches)
        except UserError as error:
            way = "A typed `optimizer=` or `model=` replaces that of every recipe."
            raise UserError(f"{error}\nThat is in the race's recipe {name}. {way}") from None
        problem = "experiment=auto is for a labelled log. For clicks alone: experiment=recommender"
        require(model.trained_on == "labels", "model", type(model).__name__, problem)
    record = distributed.on_rank_zero(lambda: _earlier_race(config))
    if record is None and not data.rows("valid"):
        problem = "races on a validation split. Set data.valid_fraction or data.valid_path."
        raise SettingError("experiment", "auto", problem)
    with RunFolder(run := config.run_dir or run_dir()) as folder:
        is_new = record is None
        if record is None:
            record = _race(config, data, run, open_racer)
        overrides, forced = _overrides(config, record, data.rows("train"))
        record["command"] = config.varied.command(overrides, forced)
        folder.write_json(RACE, record, indent=2)
        for place in range(len(record["recipes"]) * is_new):
            distributed.on_rank_zero(CheckpointStore(run / "race" / str(place)).remove_all)
    say(f"Chosen on validation: {record['winner']}. To train it with no race:")
    say(f"  {record['command']}")
    return replace(config.varied(overrides, forced), run_dir=run)


def _earlier_race(config: Config) -> dict[str, Any] | None:
    """This run's own, or that of the run which it goes on from, whose model it must keep."""
    assert config.race is not None
    key, run = "run_dir", config.run_dir
    if not (run and ((run / RACE).is_file() or CheckpointStore(run).steps())):
        if config.init_from is None:
            return None
        key, run = "init_from", run_of(starting_point(config, {}))
    given, problem = str(getattr(config, key)), "no race chose that model. Add race=null."
    require((run / RACE).is_file(), key, given, problem)
    record = FORMAT.read(run / RACE)
    problem = f"its race was won by {record.get('winner')}, which race.recipes lacks."
    require(record.get("winner") in config.race.recipes, key, given, problem)
    if record.get("settings") != config.stored["race"]:
        distributed.warn(f"The race of {run} is decided, so changes to `race` do nothing.")
    return record


def _race(config: Config, data: Dataset, run: Path, open_racer: OpenRacer) -> dict[str, Any]:
    assert config.race is not None
    rows, sample = data.rows("train"), Sample(data, config.race.rows)
    record: dict[str, Any] = {"settings": config.stored["race"], "rows": sample.rows("train")}
    say(
        f"\nRacing {', '.join(config.race.recipes)} on {record['rows']:,} of {rows:,} rows in {run}"
    )
    results: dict[str, dict[str, Any]] = {}
    raced_already, best = [], -math.inf
    for name in config.race.recipes:
        racer = config.varied(*_overrides(config, record | {"winner": name}, record["rows"]))
        if racer.stored in raced_already:  # The user's settings have made the two alike.
            continue
        raced_already.append(racer.stored)
        racer = replace(racer, export=ExportSettings(), run_dir=run)
        say(f"\nRecipe {name}")
        try:
            with open_racer(racer, sample, run / "race" / str(len(results))) as trainer:
                assert isinstance(trainer, RaceTrainer)
                trainer.to_beat = best
                results[name] = trainer.fit()
            del trainer
        except DivergedError as error:
            distributed.warn(f"{name} diverged, and the race goes on. {error.symptom}.")
            results[name] = {}
        gc.collect()  # The next one needs its memory.
        if results[name].get("score", -math.inf) > best:
            record["winner"], best = name, results[name]["score"]
    if "winner" not in record:
        raise DivergedError("Every recipe of the race diverged")
    say("\n" + _table(results, results[record["winner"]]["watched"]))
    return record | {"alone": rows > _ENSEMBLE_UP_TO * config.race.rows, "recipes": results}


def _overrides(config: Config, record: dict[str, Any], rows: int) -> tuple[list[str], list[str]]:
    """Those that give way to the user's own, and those that don't."""
    assert config.race is not None
    overrides, forced = list(config.race.recipes[record["winner"]]), ["race=null"]
    size = max(1 << max(rows // _FEWEST_STEPS, 1).bit_length() - 1, _SMALLEST_BATCH)
    if size < config.trainer.batch_size:
        overrides.append(f"trainer.batch_size={size}")
    is_users = any(map(config.varied.is_users, ("model.members", "embedding_dim")))
    is_racing = "recipes" not in record
    if config.model.target is MLPEnsemble and (is_racing or (record["alone"] and not is_users)):
        members, width = config.stored["model"]["members"], config.embedding_dim
        own = width if width % members else width // members
        forced += ["model.members=1", f"embedding_dim={own}"]
    return overrides, forced


def _table(results: dict[str, dict[str, Any]], watched: str) -> str:
    rows = [
        [name, f"{it['valid']:.4f}", f"{it['steps']:,}", "dropped" * it["dropped"]]
        if it
        else [name, "", "", "diverged"]
        for name, it in results.items()
    ]
    return "\n".join(aligned([["recipe", f"valid {watched}", "steps", ""], *rows]))
