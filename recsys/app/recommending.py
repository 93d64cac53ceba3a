"""What a run does after its trained retriever: the other retrievers, the ranker and their figures.

All ranks must call each function.
"""

import io
import math
from collections.abc import Callable
from contextlib import AbstractContextManager, redirect_stdout
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import nn

from recsys import distributed
from recsys.app.preparing import starting_point
from recsys.app.refit import RefitTrainer
from recsys.app.scoring import export
from recsys.config import Config
from recsys.data import Dataset, DataSettings
from recsys.data.encoder.events.timeline import Timeline
from recsys.data.encoder.rows import Rows
from recsys.data.settings import FROZEN
from recsys.data.stream.stream import Stream
from recsys.distributed import say
from recsys.errors import SettingError, UserError, require
from recsys.inference.load import stored_recommender
from recsys.models import Model
from recsys.models.counting import CountingModel
from recsys.optim import Schedule
from recsys.recommender.recommender import FILE, FINAL, TRAINED, Recommender
from recsys.serving.export import manifest_of, require_replaceable
from recsys.storage import write_whole
from recsys.training.objectives import Retrieval
from recsys.training.objectives.requests import Requests
from recsys.training.recommending.choosing import solved, tuned, windows_of, with_best_stages
from recsys.training.recommending.stages import measure_stages, stage_table, what_was_chosen
from recsys.training.recommending.withholding import Withholding
from recsys.training.trainer import Trainer

WITHHELD = "withheld"
"""In a run's folder: that of the retriever which the ranker trains with."""
_SHORTER = 0.5
"""The steps of the retriever that the ranker trains with, over those of the best weights."""
_MOST_WITHHELD = 60_000


def retrievers_of(config: Config, model: Model, data: Dataset | Stream) -> dict[str, Any] | None:
    """By name, the fixed settings of those that the run counts or solves, if it has any."""
    settings, is_counting = config.recommender, isinstance(model, CountingModel)
    if not (settings or is_counting):
        return None
    key, value = ("recommender", "set") if settings else ("model", model.retriever)
    require(isinstance(data, Dataset), key, value, "needs prepared data. Leave data.stream out.")
    problem = "this run's model is whole only at its end. Leave it out, and set export.path alone."
    require(config.export.every is None, "export.every", config.export.every, problem)
    if settings is None:
        return {str(model.retriever): model.fixed}
    if is_counting or model.trained_on == "labels":
        problem = "a recommender needs a trained retriever, such as model=sasrec or two_tower."
        raise SettingError("model", type(model).__name__, problem)
    repeats = data.encoder.transforms.schema.repeats
    return {name: {} for name in (*settings.retrievers, *["repeats"] * repeats)}


def require_finishable(config: Config, data: Dataset, wanted: dict[str, Any]) -> None:
    """Refuse now what would stop a recommender's run only at its end."""
    if config.recommender and not data.rows("valid") and not _inherited(config, data, wanted):
        raise UserError(
            "A recommender chooses its stages on a validation split, and this data has none. Give "
            "it one, or set init_from to a recommender's run with the same retrievers and "
            "data.context."
        )
    if config.export.path is not None:
        folder = config.export.folder_for(config.run_dir or Path("a new run"))
        distributed.on_rank_zero(lambda: require_replaceable(folder, "export.path"))


def _inherited(config: Config, data: Dataset, wanted: dict[str, Any]) -> Recommender | None:
    """That of the run which a warm start goes on from, if it was chosen for the same task."""
    if config.init_from is None or any(wanted.values()):
        return None
    start = starting_point(config, data.identity)
    found = stored_recommender(start.folder.resolve().parents[1], start.step)
    return found if found and found.facts == _facts(config, data, wanted, start.step) else None


def _facts(config: Config, data: Dataset, wanted: dict[str, Any], step: int) -> dict[str, Any]:
    tried = [TRAINED] * bool(config.recommender) + list(wanted)
    return {"step": step, "tried": tried, "context": list(data.features.context or ())}


class CountingTrainer(Trainer):
    """Takes no step, and measures only the baselines."""

    def _results(self) -> dict[str, Any]:
        results = super()._results()
        if "valid" in self._held_out:
            valid = self._validate()
            results |= {"watched": valid.watched, "score": valid.score, "valid": valid.metrics}
        return results

    def _finish(self) -> dict[str, Any]:
        with redirect_stdout(io.StringIO()):
            return super()._finish()


class WithheldTrainer(RefitTrainer):
    """Trains the retriever again, without the rows that the ranker will learn from."""

    purpose = "Training again without the ranker's rows"


OpenWithheld = Callable[[Config, Dataset, int], AbstractContextManager[Trainer]]
"""Gives a trainer that is ready to `fit`, which belongs to the best weights of that step."""


@dataclass
class Recommending:
    """What the later stages need of the first, whose tables can then be freed."""

    config: Config
    data: Dataset
    run: Path
    wanted: dict[str, Any]
    top_k: list[int]
    requests: dict[str, Requests]
    """By held-out split."""
    is_new: bool = False
    """Whether this job is the first to finish the run."""

    @classmethod
    def after(cls, trainer: Trainer, config: Config) -> "Recommending | None":
        """From a trainer that has its best weights in place."""
        data, objective, module = trainer.data, trainer.step.objective, trainer.step.model
        if (wanted := retrievers_of(config, module.module, data)) is None:
            return None
        assert isinstance(data, Dataset) and isinstance(objective, Retrieval)
        requests = {}
        with distributed.activity("describing the held-out requests"):
            for split in filter(data.rows, FROZEN):
                rows = data.loader(split, 1).data
                if replay := objective.replay:
                    rows = replay.sample(rows, split)[0]
                    requests[split] = replay.as_requests(module, rows, split)
                    if split == "test":
                        requests[FROZEN[split]] = replay.as_requests(
                            module, rows, split, frozen=True
                        )
                else:
                    catalogs = objective.per_user.catalogs(split)
                    requests[split] = _of_users(objective, module, rows, catalogs)
        if config.recommender is None:
            requests = {
                name: replace(it, vectors=it.vectors[:, :0]) for name, it in requests.items()
            }
        return cls(config, data, trainer.folder.path, wanted, objective.top_k, requests)

    def finish(self, summary: dict[str, Any], open_withheld: OpenWithheld) -> dict[str, Any]:
        """Fit the recommender unless the run has it, and return the summary with its figures."""
        with distributed.activity("fitting the recommender"):
            step = summary["best_step"]
            self.is_new = not distributed.on_rank_zero((self.run / "summary.json").exists)
            if (recommender := stored_recommender(self.run, step)) is None:
                recommender = self._fitted(step, open_withheld)
                _save(recommender, self.run)
            say(what_was_chosen(recommender))
            stages = {
                name: measure_stages(recommender, it, self.top_k)
                for name, it in self.requests.items()
            }
        summary = dict(summary)
        for split, its in stages.items():
            summary[split] = summary[split] | {n: it for n, it in its[FINAL].items() if "@" in n}
            say(stage_table(split, its, summary[split]))
        if "valid" in stages:
            summary["score"] = summary["valid"][summary["watched"]]
        chosen = {"stages": list(recommender.stages), "ranker": recommender.ranker is not None}
        return summary | {"recommender": chosen | recommender.settings(), "stages": stages}

    def refit(self, data: Dataset, folder: Path, step: int) -> None:
        """The same recommender for the refit's checkpoint of `step`, solved for its events."""
        self.is_new |= stored_recommender(folder, step) is None
        measured = distributed.together(lambda: Recommender.read(self.run / FILE))
        with distributed.activity("fitting the recommender"):
            _save(_carried(measured.served(), data, step), folder)

    def publish(self) -> None:
        """To `export.path`. A job that has fitted nothing leaves another run's export in place."""
        if self.config.export.path is None:
            return
        folder, cls = self.config.export.folder_for(self.run), self.config.model.target
        mark = distributed.on_rank_zero(lambda: manifest_of(folder).get("run"))
        if self.is_new or mark is None or mark["folder"] == str(self.run.resolve()):
            own = f"{cls.__module__}.{cls.__qualname__}"
            export(self.run, folder, replace=True, model_class=own, device=self.config.device)
        else:
            distributed.warn(
                f"This job has fitted nothing, so it leaves another run's export in {folder}. To "
                f"replace it: recsys export {self.run} {folder} --replace"
            )

    def _fitted(self, step: int, open_withheld: OpenWithheld) -> Recommender:
        config, events, k = self.config, training_events(self.data), self.top_k[0]
        valid, settings = self.requests.get("valid"), config.recommender
        facts = _facts(config, self.data, self.wanted, step)
        if earlier := None if valid else _inherited(config, self.data, self.wanted):
            say("With no validation split, the earlier run's settings and stages stay.")
            return _carried(earlier.served(), self.data, step)
        say(f"Fitting {', '.join(self.wanted)}.")
        chosen = {name: tuned(name, fixed, events, valid, k) for name, fixed in self.wanted.items()}
        whole = Recommender(solved(chosen, events), facts["tried"], facts=facts)
        if not (settings and valid):
            return replace(whole, stages=whole.stages[:1])
        assert isinstance(config.data, DataSettings)
        whole = replace(whole, candidates=settings.candidates, windows=windows_of(valid, events))
        data = Withholding(self.data.folder, config.data.chosen_split)
        with open_withheld(_withheld_config(config, step), data, step) as trainer:
            trainer.fit()
            withheld = withheld_requests(trainer, data)
        del trainer
        say(f"Training the ranker on the candidates of {len(withheld):,} requests.")
        earlier, threads = (
            replace(whole, retrievers=solved(chosen, data.kept)),
            torch.get_num_threads(),
        )
        torch.set_num_threads(1)  # Its steps are small, and then the same on any number of ranks.
        try:
            return with_best_stages(whole, earlier, withheld, valid, k, config.seed)
        finally:
            torch.set_num_threads(threads)


def _carried(recommender: Recommender, data: Dataset, step: int) -> Recommender:
    """With the same choices and ranker, for other data and the checkpoint of `step`."""
    retrievers = solved(recommender.retrievers, training_events(data))
    return replace(recommender, retrievers=retrievers, facts={**recommender.facts, "step": step})


def _withheld_config(config: Config, best_step: int) -> Config:
    """Rates that fall to 0 need fewer steps, and no validation."""
    steps = max(1, math.ceil(_SHORTER * best_step))
    trainer = replace(config.trainer, epochs=None, max_steps=steps, eval_every=None, watch=None)
    return replace(
        config,
        trainer=replace(trainer, profile=False),
        schedule=Schedule("polynomial", power=1.0),
        checkpoint=replace(config.checkpoint, keep=1),
    )


def withheld_requests(trainer: Trainer, data: Withholding) -> Requests:
    """Those that the ranker learns from, with the vectors of this trainer's model."""
    objective, module = trainer.step.objective, trainer.step.model
    assert isinstance(objective, Retrieval)
    if replay := objective.replay:
        rows = data.weighed.only(data.withheld[:: len(data.withheld) // _MOST_WITHHELD + 1])
        return replay.as_requests(module, rows.only(replay.positives(rows)), "valid")
    encoder = data.encoder.with_state(replace(data.encoder.transforms.state, events=data.kept))
    catalogs = [encoder.catalog(role) for role in ("user", "item")]
    return _of_users(objective, module, data.weighed.only(data.withheld), catalogs)


def _of_users(objective: Retrieval, module: nn.Module, rows: Rows, catalogs: Any) -> Requests:
    records, label = rows.take(np.arange(len(rows))), objective.label
    pairs = (records if label is None else records[records["labels"][:, label] > 0])["user_item"]
    return Requests.of_users(module, objective.encoder, pairs.astype(np.int64), catalogs)


def training_events(data: Dataset) -> Timeline:
    """Those that retrievers are fitted to."""
    assert data.encoder.transforms.state.events is not None
    return data.encoder.transforms.state.events.of_splits(["train"])


def _save(recommender: Recommender, folder: Path) -> None:
    distributed.on_rank_zero(lambda: write_whole(folder / FILE, recommender.to_bytes()))
