"""What the next-item models share: items' vectors in, a user's vector after each event out."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor, nn

from recsys import distributed
from recsys.batch import Batch, SequenceBatch, SoftmaxTargets
from recsys.errors import UserError, require, require_one_of
from recsys.features import BLOCK, GAP_BUCKETS
from recsys.models.base import Inputs, Negatives, RetrievalModel
from recsys.models.layers.attention import Band, blocks_behind, gap_buckets
from recsys.models.layers.dropout import Dropout
from recsys.models.layers.indexing import take_rows
from recsys.models.layers.linear import Linear
from recsys.models.layers.norm import with_length
from recsys.models.layers.tables import Embeddings, columns_of, join

_BLOCKS_AT_ONCE = 128


class SequenceModel(RetrievalModel):
    """An item has one vector, as an event and as a candidate: its id's, plus its other features'.

    A subclass makes the layers, and its docstring describes the settings.
    """

    reads_sequence = True
    ends_in_a_norm = False

    def __init__(
        self,
        inputs: Inputs,
        layers: int = 2,
        heads: int = 1,
        dropout: float = 0.2,
        temperature: float | None = 0.1,
        negatives: Negatives = 1024,
        times: bool = True,
        item_side: Sequence[str] = (),
        top_k: Sequence[int] = (10,),
        user_side: Sequence[str] = (),
    ) -> None:
        super().__init__(inputs, top_k, negatives)
        features = inputs.features
        if features.sequence is None:
            raise UserError("A sequence model needs data that was prepared with data.sequence.")
        positive = temperature is None or 0 < temperature < float("inf")
        require(positive, "temperature", temperature, "must be above 0, or null")
        self.temperature, self.timed = temperature, times and features.timed
        self.max_length = next(f.max_length for f in features.ids if f.name == features.sequence)
        self.items = _ItemTower(inputs, item_side, user_side)
        self.width = width = self.items.width
        self.positions = nn.Parameter(0.02 * torch.randn(self.max_length, width))
        self.pauses = nn.Parameter(torch.zeros(GAP_BUCKETS, width)) if self.timed else None
        self.dropout = Dropout(dropout)
        self.newcomer = nn.Parameter(torch.randn(1, width) * width**-0.5)
        require(layers >= 1, "layers", layers, "must be 1 or more")
        problem = f"must divide the width of the item's table, which is {width}"
        require(heads >= 1 and width % heads == 0, "heads", heads, problem)
        self.layers = nn.ModuleList(self.new_layer(heads, dropout) for _ in range(layers))
        self.last_norm = nn.LayerNorm(width) if self.ends_in_a_norm else nn.Identity()
        reads_now = self.timed and features.context is not None
        self.waits = nn.Parameter(torch.zeros(GAP_BUCKETS, width)) if reads_now else None
        self.reads_context = bool(self.items.context_names)
        if self.reads_context:
            hidden = Linear(width + len(self.items.context), 2 * width)
            self.context = nn.Sequential(hidden, nn.ReLU(), Linear(2 * width, width))

    def new_layer(self, heads: int, dropout: float) -> nn.Module:
        """Make a layer, which takes [events, width], a `Band` and the batch."""
        raise NotImplementedError

    def forward(self, batch: Batch) -> Any:
        """[B, 2, width]; for a batch with `choices`, what `choosing` returns."""
        past, (own, context) = batch.past, self.items(batch)
        assert past is not None
        items = distributed.gather_rows(own) if past.items is None else self.items(past.items)[0]
        # Dropout goes by an event's place among those of all ranks.
        states = self._in_slices(items, past, replace(batch, offset=past.offset))
        users = take_rows(torch.cat([self.newcomer, states]), past.last + 1)
        if self.reads_context:
            if batch.choices is not None:
                rows = torch.arange(users.shape[0], device=users.device) + batch.choices.first_row
                context = distributed.gather_rows(context).index_select(0, rows)
            users = users + self.context(torch.cat([users, context], dim=1))
        if past.items is None:
            return self._scaled(users), self._scaled(items)
        return torch.stack([self._scaled(users), self._scaled(own)], dim=1)

    def choosing(self, outputs: Any, choices: SoftmaxTargets) -> tuple[Tensor, Tensor]:
        users, items = outputs
        return users, items

    def _in_slices(self, items: Tensor, past: SequenceBatch, batch: Batch) -> Tensor:
        """Scoring takes long histories a slice at a time, each with the blocks that lead to it."""
        if torch.is_grad_enabled() or self.training or torch.compiler.is_exporting():
            return self._states(items, past, batch)
        found, lead = [], blocks_behind(past.longest)
        for start in range(0, len(past.places), _BLOCKS_AT_ONCE):
            some = slice(max(start - lead, 0), start + _BLOCKS_AT_ONCE)
            cut = {it: getattr(past, it)[some] for it in ("places", "positions", "times", "waits")}
            states = self._states(items, replace(past, **cut), batch)
            found.append(states[min(start, lead) * BLOCK :])
        return torch.cat(found)

    def _states(self, items: Tensor, past: SequenceBatch, batch: Batch) -> Tensor:
        x = take_rows(items, past.places.flatten())
        x = with_length(x, self.width**0.5)
        positions, times = past.positions.flatten(), past.times.flatten()
        x = x + take_rows(self.positions, positions)
        if self.pauses is not None:
            pauses = (times - torch.cat([times[:1], times[:-1]])).where(positions > 0, torch.nan)
            # Scaled like the items, so that it learns as fast as they do.
            x = x.add(take_rows(self.pauses, gap_buckets(pauses)), alpha=self.width**0.5)
        if self.waits is not None:
            x = x.add(
                take_rows(self.waits, gap_buckets(past.waits.flatten())), alpha=self.width**0.5
            )
        x, band = self.dropout(x, batch), Band(past)
        for layer in self.layers:
            x = layer(x, band, batch)
        return self.last_norm(x)

    def _scaled(self, vectors: Tensor) -> Tensor:
        if self.temperature is None:
            return vectors
        return with_length(vectors, self.temperature**-0.5)

    def read_by_towers(self) -> dict[str, str | None]:
        of_users = [str(self.inputs.features.sequence), *self.items.context_names]
        return {**dict.fromkeys(self.items.names, "item"), **dict.fromkeys(of_users, "user")}

    def unread_features(self) -> list[str]:
        features, read = self.inputs.features, self.read_by_towers()
        return [name for name in features.names if name not in read and name != features.user]

    def warnings(self) -> list[str]:
        of_the_time = ("_hour", "_weekday") if self.timed else ()  # It reads the time itself.
        unused = ", ".join(it for it in self.unread_features() if not it.endswith(of_the_time))
        advice = "List them in model.user_side or model.item_side to use them."
        return [f"A sequence model leaves out {unused}. {advice}"] if unused else []


class _ItemTower(nn.Module):
    """Batch -> [B, width of the item's table], and the values of the context.

    One lookup serves both, since they may share a table.
    """

    others: Tensor
    context: Tensor

    def __init__(self, inputs: Inputs, item_side: Sequence[str], user_side: Sequence[str]) -> None:
        super().__init__()
        features = inputs.features
        of_users = [f.name for f in features.ids if f.describes == "user" or f.history_of]
        of_users += [features.numbers[column] for column in features.user_numbers]
        names = [f.name for f in features.ids if f.describes == "item"]
        names += [features.numbers[column] for column in features.item_numbers]
        for name in item_side:
            require_one_of("item_side", name, features.names)
            require(name not in of_users, "item_side", name, "describes the user")
            names.append(name)
        self.names = list(dict.fromkeys(names))
        self.context_names = list(dict.fromkeys([*(features.context or ()), *user_side]))
        for name in self.context_names:
            require_one_of("user_side", name, features.names)
            require(name not in names, "user_side", name, "describes the item")
        names += self.context_names
        self.embeddings = Embeddings(inputs, [f for f in features.ids if f.name in names])
        columns = columns_of(self.embeddings, features.numbers)
        context = [c for name in self.context_names for c in columns[name]]
        self.register_buffer("context", torch.tensor(context, dtype=torch.int64), persistent=False)
        own = columns[str(features.item)]
        self.start, self.width = own[0], len(own)
        others = [c for name in self.names if name != features.item for c in columns[name]]
        self.register_buffer("others", torch.tensor(others, dtype=torch.int64), persistent=False)
        self.mix = Linear(len(others), self.width, bias=False) if others else None

    def forward(self, batch: Batch) -> tuple[Tensor, Tensor]:
        x = join(self.embeddings(batch), batch.numbers)
        own = x[:, self.start : self.start + self.width]
        if self.mix is not None:
            own = own + self.mix(x.index_select(1, self.others))
        return own, x.index_select(1, self.context)
