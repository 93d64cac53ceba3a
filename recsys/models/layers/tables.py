"""From a batch's ids to vectors. Tables are made on `meta`; sharding gives them their values."""

from collections.abc import Callable, Sequence
from itertools import groupby

import torch
from torch import Tensor, nn
from torchrec import EmbeddingBagCollection, EmbeddingBagConfig, PoolingType

from recsys.batch import Batch
from recsys.errors import UserError
from recsys.features import Features, IdFeature, module_key
from recsys.models.base import Inputs

LINEAR_SUFFIX = "_linear"
META = torch.device("meta")


def _bag_configs(
    features: Features,
    ids: Sequence[IdFeature],
    width: Callable[[str], int],
    suffix: str = "",
    init_bound: float | None = None,
) -> list[EmbeddingBagConfig]:
    return [
        EmbeddingBagConfig(
            name=module_key(table.name + suffix),
            num_embeddings=table.rows,
            embedding_dim=width(table.name),
            feature_names=names,
            pooling=PoolingType.MEAN if table.pooling == "mean" else PoolingType.SUM,
            weight_init_min=None if init_bound is None else -init_bound,
            weight_init_max=init_bound,
        )
        for table in features.tables
        if (names := [feature.name for feature in ids if feature.table == table.name])
    ]


def _collection(
    configs: list[EmbeddingBagConfig], features: Features
) -> EmbeddingBagCollection | None:
    return EmbeddingBagCollection(configs, features.weighted, META) if configs else None


def join(*parts: Tensor) -> Tensor:
    """Concatenate along the second dimension, with no copy when only one part holds anything."""
    filled = [part for part in parts if part.shape[1]]
    return filled[0] if len(filled) == 1 else torch.cat(parts, dim=1)


class Embeddings(nn.Module):
    """Batch -> [B, width]: the pooled vector of each id feature (or of `ids`), side by side.

    `names` and `widths` give the order, in which features of one width are neighbours.
    """

    def __init__(self, inputs: Inputs, ids: Sequence[IdFeature] | None = None) -> None:
        super().__init__()
        features = inputs.features
        configs = _bag_configs(features, features.ids if ids is None else ids, inputs.width)
        configs.sort(key=lambda config: config.embedding_dim)
        self.bags = _collection(configs, features)
        self.names: list[str] = [name for config in configs for name in config.feature_names]
        self.widths: list[int] = [c.embedding_dim for c in configs for _ in c.feature_names]
        self.width = sum(self.widths)

    def forward(self, batch: Batch) -> Tensor:
        return self.start(batch)()

    def start(self, batch: Batch) -> Callable[[], Tensor]:
        """Begin the lookup, and return a function that waits for the vectors.

        Work done in between overlaps their exchange between ranks, in backward too.
        """
        if self.bags is None:
            return lambda: batch.numbers[:, :0]
        pending = self.bags(batch.ids)
        return lambda: pending.values()


class Fields(nn.Module):
    """[B, sum(widths)] -> [B, count, width], for layers that take dot products of features.

    Features narrower than the widest are each projected up, as in Ginart et al., "Mixed Dimension
    Embeddings" (2019). With equal widths the result is a view.
    """

    def __init__(self, widths: Sequence[int], default_width: int) -> None:
        super().__init__()
        self.count = len(widths)
        self.width = max(widths, default=default_width)
        self.runs = [(len(list(run)), width) for width, run in groupby(widths)]
        self.projections = nn.ParameterDict(
            {
                str(index): torch.randn(count, width, self.width) * self.width**-0.5
                for index, (count, width) in enumerate(self.runs)
                if width != self.width
            }
        )

    def forward(self, pooled: Tensor) -> Tensor:
        if not self.projections:
            return pooled.unflatten(1, (self.count, self.width))
        parts = []
        for index, part in enumerate(pooled.split([n * width for n, width in self.runs], dim=1)):
            part = part.unflatten(1, self.runs[index])
            if str(index) in self.projections:
                part = torch.einsum("bfi,fio->bfo", part, self.projections[str(index)])
            parts.append(part)
        return torch.cat(parts, dim=1)


class FirstOrder(nn.Module):
    """Batch -> [B, 1]: a weight for each id, in the tables `<name>_linear`, and for each number."""

    def __init__(self, inputs: Inputs) -> None:
        super().__init__()
        features = inputs.features
        names = {table.name for table in features.tables}
        for name in sorted(names):
            if name + LINEAR_SUFFIX in names:
                raise UserError(
                    f"The first-order table of {name!r} would be called {name + LINEAR_SUFFIX!r}, "
                    "as another table is. Rename that column, or leave it out with data.ignore."
                )
        # A linear term has no symmetry to break, so random initial weights would be mere noise.
        configs = _bag_configs(features, features.ids, lambda _: 1, LINEAR_SUFFIX, init_bound=0.0)
        self.bags = _collection(configs, features)
        count = len(features.numbers)
        self.number_weights = nn.Parameter(torch.zeros(count)) if count else None

    def forward(self, batch: Batch) -> Tensor:
        terms = [] if self.bags is None else [self.bags(batch.ids).values()]
        if self.number_weights is not None:
            terms.append(batch.numbers * self.number_weights)
        return join(*terms).sum(dim=1, keepdim=True)


def columns_of(embeddings: Embeddings, numbers: Sequence[str]) -> dict[str, list[int]]:
    """Where each feature lies in `join(embeddings(batch), batch.numbers)`."""
    columns: dict[str, list[int]] = {}
    start = 0
    widths = [*embeddings.widths, *[1] * len(numbers)]
    for name, width in zip([*embeddings.names, *numbers], widths, strict=True):
        columns.setdefault(name, []).extend(range(start, start + width))
        start += width
    return columns
