"""A model's dense part as an ONNX graph, whose inputs are the vectors that its tables give."""

import contextlib
import io
import logging
import sys
import warnings
from collections.abc import Callable, Iterator, Mapping, Sequence
from copy import copy, deepcopy
from dataclasses import replace
from typing import Any
from unittest.mock import patch

import torch
from onnxscript import INT64, ir
from onnxscript import opset18 as op
from torch import Tensor, nn
from torchrec import JaggedTensor, KeyedTensor

from recsys.batch import Batch, SequenceBatch
from recsys.data.encoder.blocks import InBlocks
from recsys.features import BLOCK, Features
from recsys.models import Model
from recsys.serving.eager import PooledLookup, UnpooledLookup
from recsys.serving.onnx_runner import OUTPUTS, Feed

# Sizes that no layer is likely to have, so that none is taken for another.
_ROWS, _ENTRIES_A_ROW, _BLOCKS, _ITEMS = 13, 3, 7, 11
_OF_ITEMS = "item_"
_BY_ENTRY = ("vectors", "ids", "weights")
_PARTS: tuple[Any, ...] = ("own", "shared")


class Traced:
    """A model traced for ONNX, given its tables' widths. What the tracer can't follow raises."""

    def __init__(self, model: Model, widths: dict[str, int]) -> None:
        features = model.inputs.features
        dense = _DensePart(model)
        counted = dict.fromkeys(_counted(feed)[0] for feed in dense.feeds)
        dims = {
            it: torch.export.Dim(f"entries{i}" if i else "rows") for i, it in enumerate(counted)
        }
        with _silence(), _symbolic_len(model), torch.no_grad():
            dense.drop_unread([_example(feed, features, widths) for feed in dense.feeds])
            examples = [_example(feed, features, widths) for feed in dense.feeds]
            shapes = [{0: dims[_counted(feed)[0]]} for feed in dense.feeds]
            program = torch.export.export(dense, tuple(examples), dynamic_shapes=(tuple(shapes),))
            converted = torch.onnx.export(
                program,
                input_names=[feed.name for feed in dense.feeds],
                output_names=OUTPUTS,
                # The usual forms of these are slow on the long lists of a request's histories.
                custom_translation_table={
                    torch.ops.aten.repeat_interleave.Tensor: _repeat_interleave,
                    torch.ops.aten.prelu.default: _prelu,
                },
                verbose=False,
                optimize=False,  # It folds weights into others, which could then not be replaced.
            )
        assert converted is not None
        graph = converted.model.graph
        for unused in [value for value in graph.inputs if not value.uses()]:
            graph.inputs.remove(unused)
        used = {value.name for value in graph.inputs}
        self.feeds = [feed for feed in dense.feeds if feed.name in used]
        self._converted, self._unfolded = converted, converted.model_proto

    def graph(self, weights: Mapping[str, Tensor]) -> bytes:
        """With this `state_dict` of the model."""
        self._converted.model = ir.from_proto(self._unfolded)
        for name, value in self._converted.model.graph.initializers.items():
            if (weight := weights.get(name.removeprefix("model."))) is not None:
                value.const_value = ir.tensor(weight, name=name)
        with _silence():
            self._converted.optimize()
        for node in self._converted.model.graph.all_nodes():
            node.metadata_props.clear()  # They hold the paths and lines of the model's source.
        return self._converted.model_proto.SerializeToString()


def _repeat_interleave(repeats: Any, output_size: Any = None) -> Any:
    """A running count of where rows end. The usual form compares every row with every entry."""
    axis = op.Constant(value_int=0)
    zero, one, last = (op.Constant(value_ints=[value]) for value in (0, 1, -1))
    ends = op.CumSum(op.Cast(repeats, to=INT64.dtype), axis)
    marks = op.Expand(zero, op.Add(op.Gather(ends, last), one))
    marks = op.ScatterElements(marks, ends, op.Expand(one, op.Shape(ends)), reduction="add")
    return op.Slice(op.CumSum(marks, axis), zero, last)


def _prelu(x: Any, weight: Any) -> Any:
    """ONNX Runtime's own kernel branches on every value, and takes four times as long."""
    slopes = op.Reshape(weight, op.Constant(value_ints=[-1, *[1] * (len(x.shape) - 2)]))
    positive = op.Relu(x)
    return op.Add(positive, op.Mul(op.Sub(x, positive), slopes))


def _counted(feed: Feed) -> tuple[str, int]:
    """What a feed's first dimension counts, and how many of those an example has."""
    if feed.kind in _BY_ENTRY:
        return f"{feed.part} ids of {feed.features[0]}", _ROWS * _ENTRIES_A_ROW
    if feed.part == "shared":
        return "shared lists", _ROWS
    if feed.kind == "past" and feed.name != "last":
        return "blocks", _BLOCKS
    return ("items", _ITEMS) if feed.of_items else ("rows", _ROWS)


def _example(feed: Feed, features: Features, widths: dict[str, int]) -> Tensor:
    size = _counted(feed)[1]
    if feed.kind == "past":
        shape = (size,) if feed.name == "last" else (size, BLOCK)
        is_time = feed.name in ("times", "waits")
        return torch.zeros(shape, dtype=torch.float64 if is_time else torch.int64)
    if feed.kind in ("pooled", "vectors"):
        return torch.zeros(size, sum(widths[table] for table in feed.tables))
    if feed.kind == "numbers":
        return torch.zeros(size, len(features.numbers))
    if feed.kind == "lengths":
        return torch.full((size,), _ENTRIES_A_ROW, dtype=torch.int32)
    types = {"mask": torch.bool, "ids": torch.int64, "weights": torch.float32}
    return torch.ones(size, dtype=types[feed.kind])


class _DensePart(nn.Module):
    """Tensors in the order of `feeds` -> the model's outputs and scores."""

    def __init__(self, model: Model) -> None:
        super().__init__()
        self._features = features = model.inputs.features
        self.feeds = [Feed("mask", "mask"), Feed("numbers", "numbers")]
        for place, feature in enumerate(features.ids):
            self.feeds += [
                Feed(f"{kind}{place}", kind, [feature.name])
                for kind in ("ids", "lengths", "weights")
            ]
        lookups = [m for m in model.modules() if isinstance(m, PooledLookup | UnpooledLookup)]
        # The copy has a stand-in wherever the model has a lookup.
        self.model = deepcopy(model, {id(lookup): self._stand_in(lookup) for lookup in lookups})
        if features.sequence:
            by_row = [feed for feed in self.feeds if feed.kind in ("mask", "numbers", "pooled")]
            self.feeds += [replace(it, name=_OF_ITEMS + it.name, of_items=True) for it in by_row]
            self.feeds += [Feed(name, "past") for name in InBlocks._fields]
        histories = {it.name: it.table for it in features.ids if it.history_of is not None}
        listed = [it for it in self.feeds if it.kind != "pooled" and histories.keys() & it.features]
        # Vectors go first, so that the graph takes their number from them and is fed no ids.
        self.feeds += [
            replace(it, name=f"{p}_{it.name}", part=p) for p in _PARTS for it in listed[::-1]
        ]
        means = {table.name for table in features.tables if table.pooling == "mean"}
        tables = {table for feed in self.feeds for table in feed.tables} & {*histories.values()}
        for place, it in enumerate(features.ids):
            if it.table in tables and it.name not in histories:
                how = [it.name], [it.table], [it.table in means], features.weighted
                self.feeds.append(Feed(f"own_pool{place}", "pooled", *how, part="own"))

    def _stand_in(self, lookup: PooledLookup | UnpooledLookup) -> nn.Module:
        """Add the feeds that hold a lookup's results, and return a module that reads them."""
        if isinstance(lookup, PooledLookup):
            names, tables, means = zip(*lookup.lookups, strict=True)
            name = f"pooled{len(self.feeds)}"
            self.feeds.append(Feed(name, "pooled", names, tables, means, lookup.weighted))
            return _Function(lambda ids: KeyedTensor(lookup.keys, lookup.widths, ids.given[name]))
        feeds = {
            key: Feed(f"vectors{place}", "vectors", [feature], [table])
            for place, (feature, table, key) in enumerate(lookup.lookups, len(self.feeds))
        }
        self.feeds += feeds.values()

        def vectors(features: _GivenIds, feed: Feed) -> JaggedTensor:
            ids = features[feed.features[0]]
            indices = ids.values() if lookup.need_indices else None
            return JaggedTensor(features.given[feed.name], indices, ids.lengths(), ids.offsets())

        return _Function(lambda ids: {key: vectors(ids, feed) for key, feed in feeds.items()})

    def drop_unread(self, tensors: Sequence[Tensor]) -> None:
        """Most models ask for no feature's ids, and every input slows the tracer."""
        ids = _GivenIds(self._features, self.feeds, tensors)
        self._run(ids)
        of_ids = [feed for feed in self.feeds if feed.kind in ("ids", "lengths", "weights")]
        unread = {feed.name for feed in of_ids if feed.features[0] not in ids.asked_for}
        parts = ("all", *ids.asked_for_parts)
        self.feeds = [it for it in self.feeds if it.name not in unread and it.part in parts]

    def forward(self, *tensors: Tensor) -> tuple[Tensor, Tensor]:
        return self._run(_GivenIds(self._features, self.feeds, tensors))

    def _run(self, ids: "_GivenIds") -> tuple[Tensor, Tensor]:
        batch, features = self._batch(ids), self._features
        if features.sequence:
            items = copy(ids)
            its = (feed.name for feed in self.feeds if feed.of_items)
            items.given = {name.removeprefix(_OF_ITEMS): ids.given[name] for name in its}
            blocks: dict[str, Any] = {name: ids.given[name] for name in InBlocks._fields}
            longest = next(f.max_length for f in features.ids if f.name == features.sequence)
            batch.past = SequenceBatch(**blocks, longest=longest, items=self._batch(items))
        outputs = self.model(batch)
        return outputs, self.model.scores_from_outputs(outputs)

    def _batch(self, ids: "_GivenIds") -> Batch:
        mask = ids.given["mask"]
        rows = mask.shape[0]
        labels = torch.zeros(rows, len(self._features.tasks))
        return Batch(ids, ids.given["numbers"], labels, mask.float(), mask, rows, rows)


class _GivenIds:
    """What a model may ask of `Batch.ids`, feature by feature."""

    def __init__(
        self, features: Features, feeds: Sequence[Feed], tensors: Sequence[Tensor]
    ) -> None:
        self.given = {feed.name: tensor for feed, tensor in zip(feeds, tensors, strict=True)}
        self.asked_for: set[str] = set()
        self.asked_for_parts: set[str] = set()
        self._places = {feature.name: place for place, feature in enumerate(features.ids)}
        self._weighted = features.weighted

    def __getitem__(self, name: str) -> JaggedTensor:
        self.asked_for.add(name)
        place = self._places[name]
        ids, weights, lengths = (self.given[f"{it}{place}"] for it in ("ids", "weights", "lengths"))
        # Left to itself, it would get the offsets from an operator of FBGEMM's.
        offsets = torch.cat([lengths.new_zeros(1), lengths.cumsum(0, dtype=lengths.dtype)])
        return JaggedTensor(ids, weights if self._weighted else None, lengths, offsets)

    def part(self, part: str) -> "_GivenIds":
        """With only this `Feed.part` of each history. The `shared` one has no lengths to read."""
        self.asked_for_parts.add(part)
        ids = copy(self)
        ids.given = {name: self.given.get(f"{part}_{name}", it) for name, it in self.given.items()}
        return ids

    def pooled(self, name: str) -> Tensor:
        """A feature's pooled vectors, which the graph is quicker to be given than to sum."""
        return self.given[f"own_pool{self._places[name]}"]

    def keys(self) -> list[str]:
        return list(self._places)

    def to_dict(self) -> dict[str, JaggedTensor]:
        return {name: self[name] for name in self._places}

    def stride(self) -> int:
        return self.given["mask"].shape[0]


class _Function(nn.Module):
    def __init__(self, function: Callable[[_GivenIds], Any]) -> None:
        super().__init__()
        self._function = function

    def forward(self, features: _GivenIds) -> Any:
        return self._function(features)


@contextlib.contextmanager
def _symbolic_len(model: Model) -> Iterator[None]:
    """Python's `len` must return a plain number, which would fix the graph's number of rows."""

    def length(sized: Any) -> Any:
        return sized.shape[0] if isinstance(sized, Tensor) else len(sized)

    homes = {cls.__module__ for layer in model.modules() for cls in type(layer).__mro__}
    with contextlib.ExitStack() as stack:
        for name in homes & sys.modules.keys():
            if not name.startswith("torch.") and not hasattr(sys.modules[name], "len"):
                stack.enter_context(patch.object(sys.modules[name], "len", length, create=True))
        yield


@contextlib.contextmanager
def _silence() -> Iterator[None]:
    """The exporter reports its progress, its deprecations, and pages of graph where it fails."""
    before = logging.root.manager.disable
    logging.disable(logging.CRITICAL)
    try:
        with warnings.catch_warnings(action="ignore"), contextlib.redirect_stderr(io.StringIO()):
            yield
    finally:
        logging.disable(before)
