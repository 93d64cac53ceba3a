"""Measuring retrieval with one list for each user, made before the held-out split."""

from collections.abc import Iterable, Iterator, Sequence

import numpy as np
import torch
from torch import Tensor, nn

from recsys import distributed
from recsys.batch import Batch
from recsys.data.encoder.catalog import Catalog
from recsys.data.encoder.encoder import Encoder
from recsys.errors import UserError
from recsys.inference.evaluation import Evaluation
from recsys.metrics.formulas import retrieval_metrics
from recsys.models.outputs import evaluating
from recsys.models.retrieval import most_popular, search
from recsys.recommender.recommender import FINAL
from recsys.runs.record import BASELINE
from recsys.training.objectives.requests import Lister, Requests


class PerUser:
    """Ranks all items once for each user, and looks for all of the user's held-out items."""

    def __init__(
        self, encoder: Encoder, top_k: Sequence[int], label: int | None, lister: Lister | None
    ) -> None:
        self.encoder, self.top_k, self.label, self._lister = encoder, top_k, label, lister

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
        user, value = user.cpu(), value.cpu()
        if self._lister and len(user):
            requests = Requests.of_users(module, self.encoder, pairs.cpu().numpy(), catalogs)
            places = requests.places(requests.lists(self._lister, max(self.top_k))[FINAL])
            listed = np.column_stack([*requests.metrics(places, self.top_k).values()])
            value[:, 0] = torch.from_numpy(listed[requests.users.searchsorted(user.numpy())])
        return user, value

    def positives(self, batch: Batch) -> Tensor:
        return batch.mask if self.label is None else batch.mask & (batch.labels[:, self.label] > 0)

    def _held_out(
        self, batches: Iterable[Batch], device: torch.device
    ) -> tuple[Tensor, dict[str, float]]:
        """The user and the item of all ranks' positive rows, and counts of rows."""
        rows, found = 0, [torch.zeros(0, 2, dtype=torch.int64)]
        for batch in batches:
            assert batch.users is not None and batch.items is not None
            both = torch.stack([batch.users, batch.items], dim=1)
            found.append(both[self.positives(batch)].cpu())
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
