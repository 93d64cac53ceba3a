"""A small TorchRec model with awkward tables, trained sharded and as a float64 reference."""

import torch
from torch import nn
from torchrec import (
    EmbeddingBagCollection,
    EmbeddingBagConfig,
    EmbeddingCollection,
    EmbeddingConfig,
    KeyedJaggedTensor,
    PoolingType,
)

from recsys import distributed
from recsys.embedding import TableOptions
from recsys.embedding.init.policy import Region
from recsys.sharding import Cluster, ShardedTables, apply_plan, make_plan
from tests.support.oracle import OracleTable, pool

# name: (rows, width, features). `tiny` has fewer rows than there are ranks.
BAGS = {
    "wide": (23, 16, ["a", "b"]),
    "mean": (11, 10, ["c"]),
    "linear": (23, 1, ["a"]),
    "tiny": (2, 8, ["d"]),
}
SEQUENCES = {"seq": (13, 8, ["e", "f"]), "few": (2, 8, ["d"])}
TABLES = BAGS | SEQUENCES
ROWS = {feature: rows for rows, _, features in TABLES.values() for feature in features}
WIDTH = sum(width * len(features) for _, width, features in TABLES.values())
BATCH, STEPS, SEED = 12, 20, 3


class Model(nn.Module):
    def __init__(self, weighted=False):
        super().__init__()
        meta = torch.device("meta")
        pooling = {"mean": PoolingType.MEAN}
        bags = [
            EmbeddingBagConfig(
                rows,
                width,
                name,
                feature_names=features,
                pooling=pooling.get(name, PoolingType.SUM),
            )
            for name, (rows, width, features) in BAGS.items()
        ]
        sequences = [
            EmbeddingConfig(rows, width, name, feature_names=features)
            for name, (rows, width, features) in SEQUENCES.items()
        ]
        self.bags = EmbeddingBagCollection(bags, is_weighted=weighted, device=meta)
        self.sequences = EmbeddingCollection(sequences, device=meta)
        self.head = nn.Parameter(torch.linspace(-1, 1, WIDTH))

    def forward(self, ids):
        pooled, sequences = self.bags(ids), self.sequences(ids)
        parts = [summarise(sequences[key].values(), sequences[key].lengths()) for key in "efd"]
        return torch.cat([pooled.values(), *parts], dim=1).tanh() @ self.head


def summarise(vectors, lengths):
    """Depends on the order within each sequence."""
    bag = torch.repeat_interleave(lengths.long())
    position = torch.arange(len(bag), device=bag.device) - (lengths.cumsum(0) - lengths)[bag]
    return vectors.new_zeros(len(lengths), vectors.shape[1]).index_add(
        0, bag, vectors / (1 + position[:, None])
    )


def global_batch(step):
    """({feature: a list of (ids, weights) bags}, labels, real rows). The last step has only 5."""
    generator = torch.Generator().manual_seed(step)
    real = 5 if step == STEPS else BATCH
    bags = {}
    for feature, rows in ROWS.items():
        lengths = torch.randint(4, (BATCH,), generator=generator) * (torch.arange(BATCH) < real)
        bags[feature] = [
            (
                torch.randint(rows, (n,), generator=generator),
                torch.rand(n, generator=generator) + 0.5,
            )
            for n in lengths.tolist()
        ]
    return bags, torch.randn(BATCH, generator=generator), real


def flatten(bags):
    ids, weights = zip(*bags, strict=True)
    return torch.cat(ids), torch.tensor([len(bag) for bag in ids]), torch.cat(weights)


def local_batch(step, device="cpu"):
    """(ids, labels, each row's weight in this rank's loss). The keys' order changes each step."""
    bags, labels, real = global_batch(step)
    size = BATCH // distributed.world_size()
    mine = slice(distributed.rank() * size, (distributed.rank() + 1) * size)
    keys = list(bags)[step % 3 :] + list(bags)[: step % 3]
    ids, lengths, weights = flatten([bag for key in keys for bag in bags[key][mine]])
    scale = (torch.arange(BATCH) < real) * distributed.world_size() / real
    batch = KeyedJaggedTensor(keys, ids, weights, lengths.int())
    return batch.to(torch.device(device)), labels[mine].to(device), scale[mine].to(device)


def build(options, device="cpu", weighted=False, directory="."):
    """`options` is one `TableOptions`, or one for each table."""
    if isinstance(options, TableOptions):
        options = dict.fromkeys(TABLES, options)
    model, where = (
        Model(weighted),
        distributed.joined_device() if device == "cuda" else torch.device("cpu"),
    )
    plan = make_plan(model, options, cluster=Cluster.current(where), batch_size=BATCH)
    return apply_plan(model, plan, device=where, seed=SEED, directory=directory), plan


def train(model, steps, between=lambda step: None):
    dense = torch.optim.SGD(model.parameters(), lr=0.1)
    for step in steps:
        ids, labels, scale = local_batch(step, model.device)
        ((model(ids) - labels).square() * scale).sum().backward()
        dense.step()
        dense.zero_grad()
        between(step)


def weights_of(model):
    tables = ShardedTables(model)
    return {name: tables.gather(name) for name in TABLES} | {
        "head": model.module.head.detach().cpu().clone()
    }


def first_weights(options):
    found = {}
    for name, (rows, width, _) in TABLES.items():
        found[name] = torch.empty(rows, width)
        options[name].init.fill(
            found[name], Region(name, (rows, width), range(rows), range(width)), SEED
        )
    return found


def reference(options, weighted=False):
    """The weights after all steps, from one process in float64 with no TorchRec."""
    oracles = {
        name: OracleTable(options[name].rule, w) for name, w in first_weights(options).items()
    }
    head = torch.linspace(-1, 1, WIDTH).double()
    for step in range(1, STEPS + 1):
        bags, labels, real = global_batch(step)
        leaves, parts = {}, []
        for name, oracle in oracles.items():
            oracle.start_step()
            leaves[name] = oracle.w.clone().requires_grad_()
            for feature in TABLES[name][2]:
                ids, lengths, weights = flatten(bags[feature])
                if name in SEQUENCES:
                    parts.append(summarise(leaves[name][ids], lengths))
                else:
                    total = pool(leaves[name], ids, lengths, weights if weighted else None)
                    parts.append(total / lengths.clamp(min=1)[:, None] if name == "mean" else total)
        head = head.detach().requires_grad_()
        (torch.cat(parts, dim=1).tanh() @ head - labels)[:real].square().mean().backward()
        for name, oracle in oracles.items():
            oracle.update(
                torch.cat([flatten(bags[f])[0] for f in TABLES[name][2]]), leaves[name].grad
            )
        head = head - 0.1 * head.grad
    return {name: oracle.w for name, oracle in oracles.items()} | {"head": head.detach()}
