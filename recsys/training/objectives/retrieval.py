"""Picking each user's item out of all items."""

from collections.abc import Iterable
from dataclasses import replace

import numpy as np
import torch
from torch import Tensor, nn

from recsys import distributed
from recsys.batch import Batch, SoftmaxTargets
from recsys.data.encoder.encoder import Encoder
from recsys.data.encoder.events.timeline import FOR_EVER
from recsys.data.loading.candidates import Candidates, LoaderWithCandidates
from recsys.data.loading.dataset import Dataset
from recsys.data.loading.loader import Loader
from recsys.data.loading.windows import WindowLoader, Windows
from recsys.errors import SettingError, UserError, require
from recsys.inference.evaluation import Evaluation
from recsys.metrics.places import repeated
from recsys.models import RetrievalModel
from recsys.training.objectives.per_user import PerUser
from recsys.training.objectives.replay import Replay, validation_events
from recsys.training.objectives.requests import Lister
from recsys.training.objectives.softmax import softmax_loss

_MANY_REPEATS = 0.1


class Retrieval:
    """A softmax over the items of the global batch and any drawn ones, with log-Q correction.

    Where the data has a binary label, only rows whose first such label is 1 are positives.
    """

    def __init__(
        self, model: RetrievalModel, encoder: Encoder, lister: Lister | None = None
    ) -> None:
        """With a `lister`, its lists are measured, and the model is one of its retrievers."""
        self.model, self.encoder = model, encoder
        self.top_k = list(dict.fromkeys(model.top_k))
        if warning := model.ranking_warning(bool(encoder.transforms.state.latest)):
            distributed.warn(warning)
        drawn = encoder.transforms.schema.negatives
        problem = "is for models that predict labels. This one draws its own: use model.negatives"
        require(not drawn, "data.negatives", drawn, problem)
        kept = encoder.transforms.schema.negatives_kept
        problem = "corrects probabilities, and this model ranks all items instead. Leave it out"
        require(kept == 1, "data.negatives_kept", kept, problem)
        for name in encoder.transforms.schema.counters:
            problem = "changes with each event, and this model's vectors can't. Leave it out"
            raise SettingError(f"data.features.{name}.kind", "counter", problem)
        kinds = [task.kind for task in model.inputs.features.tasks]
        self.label = kinds.index("binary") if "binary" in kinds else None
        self.per_user = PerUser(encoder, self.top_k, self.label, lister)
        replay = Replay(encoder, self.top_k, self.label, lister, model.unread_features())
        self.replay = replay if encoder.transforms.schema.replays else None
        # An item enters a batch in proportion to its count; the constant factor cancels.
        counts = np.maximum(encoder.transforms.state.catalogs["item"].own_counts, 1)
        self.log_q = torch.tensor(np.log(counts), dtype=torch.float32)

    def training_loader(self, dataset: Dataset, plain: Loader) -> Loader:
        """The batches that `loss` takes, given the loader of the training examples."""
        model = self.model
        if not model.takes_steps:
            return replace(plain, data=plain.data.only(np.zeros(0, np.int64)))
        if not model.draws_candidates:
            return plain
        by_time = plain.oldest_first or dataset.identity.get("data.split") == '"time"'
        draws_live = by_time and self.encoder.transforms.schema.draws_live
        times = dataset.training_times() if draws_live else None
        candidates = Candidates(self.encoder, plain.data, self.label, model.negatives, times)
        if not model.reads_sequence:
            return LoaderWithCandidates(**vars(plain), candidates=candidates)
        windows = Windows.of(dataset, plain.data.records, self.label, plain.oldest_first)
        plain = replace(plain, batch_size=windows.holding(plain.batch_size), time_order=None)
        return WindowLoader(
            **vars(plain), windows=windows, candidates=candidates, with_rows=model.reads_context
        )

    def loss(self, module: nn.Module, batch: Batch) -> Tensor:
        if (choices := batch.choices) is not None:
            users, items = self.model.choosing(module(batch), choices)
            return (
                softmax_loss(users, items[: len(choices.log_q)], choices) * distributed.world_size()
            )
        assert batch.items is not None
        vectors = module(batch)
        found = list(vectors.shape) if isinstance(vectors, Tensor) else type(vectors).__name__
        if len(found) != 3 or found[:2] != [len(batch.mask), 2]:
            raise UserError(
                f"model: forward must return a tensor of [rows, 2, width], here with "
                f"{len(batch.mask)} rows, not {found}."
            )
        self.log_q = self.log_q.to(vectors.device)
        real = batch.total_rows
        items = distributed.gather_rows(batch.items)[:real]
        # A row of padding has no weight, and may point at any candidate.
        own = torch.arange(batch.offset, batch.offset + len(vectors), device=vectors.device)
        weights = batch.weights * self.per_user.positives(batch)
        weights = weights / distributed.sum_over_ranks(weights.sum()).clamp(min=1e-30)
        choices = SoftmaxTargets(self.log_q[items], own.clamp(max=real - 1), weights, real)
        users, candidates = vectors.unbind(1)
        with torch.autocast(vectors.device.type, enabled=False):
            loss = softmax_loss(users, distributed.gather_rows(candidates)[:real], choices, items)
        return loss * distributed.world_size()

    def evaluate(
        self, module: nn.Module, batches: Iterable[Batch], split: str = "valid"
    ) -> Evaluation:
        """With one list for each user. Where there is a `replay`, that measures instead."""
        return self.per_user.evaluate(module, batches, split)

    def directions(self) -> dict[str, int]:
        return self.per_user.directions()

    def look_at_validation(self, validates: bool) -> None:
        """Choose a replay's baseline, and say so if many events are repeats that don't count."""
        fitted = self.encoder.transforms
        events = validation_events(fitted)
        if self.replay:
            self.replay.choose_window()
        else:
            fitted = replace(fitted, state=fitted.state.before("valid"))
            events = events._replace(cutoffs=np.full_like(events.cutoffs, FOR_EVER))
        share = repeated(fitted, events).sum() / max(len(events.users), 1)
        if share >= _MANY_REPEATS and validates and not fitted.schema.repeats:
            distributed.warn(
                f"{share:.0%} of the validation events repeat an item that their user has had. "
                "Those are neither measured nor recommended, unless you set data.repeats=true."
            )
