"""Picking each user's item out of all items."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn.functional import cross_entropy

from recsys import distributed
from recsys.batch import Batch
from recsys.data.encoder.catalog import Catalog
from recsys.data.encoder.encoder import Encoder
from recsys.data.loading.candidates import Candidates, LoaderWithCandidates
from recsys.data.loading.dataset import Dataset
from recsys.data.loading.loader import Loader
from recsys.data.loading.windows import WindowLoader, Windows
from recsys.errors import SettingError, UserError, require
from recsys.inference.evaluation import Evaluation
from recsys.metrics.formulas import retrieval_metrics
from recsys.models import RetrievalModel
from recsys.models.outputs import evaluating
from recsys.models.retrieval import most_popular, search
from recsys.runs.record import BASELINE
from recsys.training.objectives.softmax import softmax_loss


class Retrieval:
    """A softmax over the items of the global batch and any drawn ones, with log-Q correction.

    Where the data has a binary label, only rows whose first such label is 1 are positives.
    """

    BYTES_PER_LOGIT = 12
    """At the start of backward: the log-probabilities and two gradients, in float32."""

    def __init__(self, model: RetrievalModel, encoder: Encoder) -> None:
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
        # An item enters a batch in proportion to its count; the constant factor cancels.
        counts = np.maximum(encoder.transforms.state.catalogs["item"].own_counts, 1)
        self.log_q = torch.tensor(np.log(counts), dtype=torch.float32)

    def training_loader(self, dataset: Dataset, plain: Loader) -> Loader:
        """The batches that `loss` takes, given the loader of the training examples."""
        model = self.model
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
        real = slice(batch.total_rows)
        items = distributed.gather_rows(batch.items)
        own = torch.arange(len(vectors), device=vectors.device) + batch.offset
        with torch.autocast(vectors.device.type, enabled=False):
            users, candidates = vectors.to(batch.weights.dtype).unbind(1)
            logits = torch.addmm(-self.log_q[items], users, distributed.gather_rows(candidates).T)
        usable = torch.zeros_like(logits, dtype=torch.bool)  # [B, global rows]
        # Another row's copy of a row's own item would be a false negative.
        usable[:, real] = batch.items.unsqueeze(1) != items[real]
        usable.scatter_(1, own.unsqueeze(1), True)
        losses = cross_entropy(logits.masked_fill_(~usable, -torch.inf), own, reduction="none")
        weights = batch.weights * self._positives(batch)
        total = distributed.sum_over_ranks(weights.sum()).clamp(min=1e-30)
        return (losses * weights).sum() * distributed.world_size() / total

    def evaluate(
        self, module: nn.Module, batches: Iterable[Batch], split: str = "valid"
    ) -> Evaluation:
        with evaluating(module) as device:
            pairs, counts = self._held_out(batches, device)
        users, values = self._measure(module, pairs, self.catalogs(split))
        if not len(users):
            raise UserError(
                f"In the {split} data, no user whom the run knows has an item that is new to them."
            )
        ours, popular = values.mean(0).tolist()
        metrics = dict(zip(self.directions(), ours, strict=True)) | {"users": len(users)}
        metrics |= {
            BASELINE + name: it for name, it in zip(self.directions(), popular, strict=True)
        }
        return Evaluation(metrics | counts, f"recall@{self.top_k[0]}", ours[0])

    def by_user(
        self, module: nn.Module, pairs: Tensor, split: str, catalogs: Sequence[Catalog] = ()
    ) -> tuple[np.ndarray, dict[str, np.ndarray]]:
        """The users of these [rows, 2] who count, and each one's metrics. All ranks must call."""
        users, values = self._measure(module, pairs, catalogs or self.catalogs(split))
        return users.numpy(), dict(zip(self.directions(), values[:, 0].T.numpy(), strict=True))

    def catalogs(self, split: str) -> list[Catalog]:
        """The users and the items, as they are before `split`."""
        past = ("train",) if split == "valid" else ("train", "valid")
        return [self.encoder.catalog(role, past) for role in ("user", "item")]

    def directions(self) -> dict[str, int]:
        return {f"{name}@{k}": 1 for k in self.top_k for name in ("recall", "ndcg")}

    def _measure(
        self, module: nn.Module, pairs: Tensor, catalogs: Sequence[Catalog]
    ) -> tuple[Tensor, Tensor]:
        """All ranks' users who count, and [users, 2, metrics] for the model and for popularity."""
        with evaluating(module) as device:
            users = [torch.zeros(0, dtype=torch.int64, device=device)]
            values = [torch.zeros(0, 2, 2 * len(self.top_k), dtype=torch.float64, device=device)]
            for its, *hits, wanted in self._hits(module, pairs.to(device), catalogs):
                counts = wanted > 0
                both = [retrieval_metrics(it[counts], wanted[counts], self.top_k) for it in hits]
                users.append(its[counts])
                values.append(torch.stack(both, dim=1).flatten(2))
        user, value = (
            torch.cat(distributed.gather_uneven(torch.cat(it))) for it in (users, values)
        )
        return user.cpu(), value.cpu()

    def _positives(self, batch: Batch) -> Tensor:
        return batch.mask if self.label is None else batch.mask & (batch.labels[:, self.label] > 0)

    def _held_out(
        self, batches: Iterable[Batch], device: torch.device
    ) -> tuple[Tensor, dict[str, float]]:
        """The user and the item of all ranks' positive rows, and counts of rows."""
        rows, found = 0, [torch.zeros(0, 2, dtype=torch.int64)]
        for batch in batches:
            assert batch.users is not None and batch.items is not None
            both = torch.stack([batch.users, batch.items], dim=1)
            found.append(both[self._positives(batch)].cpu())
            rows += batch.total_rows
        pairs = torch.cat(distributed.gather_uneven(torch.cat(found).to(device)))
        counts: dict[str, float] = {"rows": rows}
        if strangers := int((pairs[:, 0] < 0).sum()):
            counts["rows_of_unknown_users"] = strangers
        return pairs, counts

    def _hits(
        self, module: nn.Module, pairs: Tensor, catalogs: Sequence[Catalog]
    ) -> Iterator[tuple[Tensor, Tensor, Tensor, Tensor]]:
        """Some of this rank's users, the hits of the model and of popularity, and the wanted."""
        (users, items), (user, item) = catalogs, pairs.T
        keys = (user * len(items) + item)[(user >= 0) & (item >= 0)].unique()
        # An item that is in no catalog can't be found, so it counts as a miss.
        misses = (user * 2**32 - item)[(user >= 0) & (item < 0)].unique()
        wanted = torch.cat([keys // len(items), misses // 2**32]).bincount(minlength=len(users))
        # So that every search lands on an element.
        keys = torch.cat([keys, keys.new_full((1,), len(users) * len(items))])

        def is_held_out(user: Tensor, item: Tensor) -> Tensor:
            asked = user * len(items) + item
            return (keys[torch.searchsorted(keys, asked)] == asked) & (item >= 0)

        chosen = wanted.nonzero()[:, 0].cpu().numpy()
        for found in search(module, users, chosen, items, max(self.top_k), pairs.device):
            # A repeat of a seen item is never offered, so it is not asked for either.
            rows, seen_items = found.left_out
            repeats = rows[is_held_out(found.users[rows], seen_items)]
            new = wanted[found.users] - repeats.bincount(minlength=len(found.users))
            its, popular = found.users.unsqueeze(1), most_popular(found, len(items))
            yield found.users, is_held_out(its, found.items), is_held_out(its, popular), new
