"""Small lookups, and training them beside the float64 oracle."""

import os

import pytest
import torch

from recsys.embedding import TableOptions
from recsys.embedding.backends.backend import Site
from recsys.embedding.bags import Bags
from recsys.embedding.init.policy import Region
from recsys.embedding.lookup import Lookup
from recsys.embedding.options import AveragedOptions
from recsys.embedding.spec import ShardSpec
from recsys.fbgemm_compat import library
from tests.support.oracle import OracleTable, pool

ON_GPU = pytest.mark.gpu
TRITON = [
    pytest.param(("triton", "cpu"), marks=[pytest.mark.simulated, pytest.mark.interpreted]),
    pytest.param(("triton", "cuda"), marks=ON_GPU),
]
KERNEL_BACKENDS = [("cpu", "cpu"), *TRITON]
FULL_BACKENDS = [
    *KERNEL_BACKENDS,
    ("portable", "cpu"),
    pytest.param(("portable", "cuda"), marks=ON_GPU),
]
ALL_BACKENDS = [*FULL_BACKENDS, ("fbgemm", "cpu"), pytest.param(("fbgemm", "cuda"), marks=ON_GPU)]


def skip_without_fbgemm(device):
    if obstacle := library.obstacle(device):
        (pytest.fail if os.environ.get("CI") else pytest.skip)(obstacle)


def whole_table(name, rows, width, device="cpu", **options):
    region = Region(name, (rows, width), range(rows), range(width))
    kind = AveragedOptions if "average" in options else TableOptions
    return ShardSpec(region, kind(**options), device)


def make_lookup(where, shapes, counts=None, pooled=True, directory=None, **options):
    """`where` is (backend, device)."""
    backend, device = where
    if backend == "fbgemm":
        skip_without_fbgemm(device)
    specs = [
        whole_table(f"t{i}", *shape, device, backend=backend, **options)
        for i, shape in enumerate(shapes)
    ]
    site = Site(torch.device(device), 7, *([directory] if directory else []))
    return Lookup(specs, counts or [1] * len(specs), site, pooled)


def weights_of(lookup, name="weight"):
    return [shard.read(0, shard.rows, name).cpu() for shard in lookup.shards]


def tables_of_features(lookup):
    owners = [backend.shards[s] for backend in lookup.backends for s in backend.shard_of_feature]
    return [lookup.shards.index(shard) for shard in owners]


def random_bags(lookup, generator, batch_size=6, weighted=False):
    """Bags of 0 to 3 ids, with many repeats."""
    sizes = [lookup.shards[t].rows for t in tables_of_features(lookup)]
    lengths = torch.randint(4, (len(sizes), batch_size), generator=generator)
    lengths *= torch.tensor(sizes)[:, None] > 0
    counts = lengths.sum(1).tolist()
    ids = torch.cat(
        [
            torch.randint(max(1, rows), (n,), generator=generator)
            for rows, n in zip(sizes, counts, strict=True)
        ]
    )
    weights = torch.rand(len(ids), generator=generator) + 0.5 if weighted else None
    device = lookup.shards[0].device
    return Bags.from_lengths(
        ids.to(device), lengths.to(device), weights.to(device) if weighted else None
    )


def train(lookup, steps, seed=0, **bag_options):
    generator = torch.Generator().manual_seed(seed)
    for _ in range(steps):
        out = lookup(random_bags(lookup, generator, **bag_options))
        out.backward(torch.randn(out.shape, generator=generator).to(out.device))


def oracle_output(lookup, weights, bags):
    outputs = []
    for f, t in enumerate(tables_of_features(lookup)):
        one = bags.features(f, f + 1)
        if lookup.pooled:
            id_weights = None if one.weights is None else one.weights.cpu()
            outputs.append(pool(weights[t], one.ids.cpu(), one.offsets.diff().cpu(), id_weights))
        else:
            outputs.append(weights[t][one.ids.cpu()])
    return torch.cat(outputs, dim=int(lookup.pooled))


def assert_near(actual, expected):
    torch.testing.assert_close(
        actual.detach().cpu().double(), expected.detach(), rtol=2e-4, atol=2e-5
    )


def train_beside_oracle(lookup, steps=8, **bag_options):
    """Checks training's outputs, evaluation's, and the weights, at every step."""
    generator = torch.Generator().manual_seed(1)
    oracles = [
        OracleTable(s.rule, w) for s, w in zip(lookup.shards, weights_of(lookup), strict=True)
    ]
    tables = tables_of_features(lookup)
    for _ in range(steps):
        bags = random_bags(lookup, generator, **bag_options)
        for oracle in oracles:
            oracle.start_step()
        leaves = [oracle.w.clone().requires_grad_() for oracle in oracles]
        out, expected = lookup(bags), oracle_output(lookup, leaves, bags)
        assert_near(out, expected)
        grad = torch.randn(out.shape, generator=generator)
        out.backward(grad.to(out.device))
        expected.backward(grad.double())
        for t, oracle in enumerate(oracles):
            ids = [
                bags.features(f, f + 1).ids.cpu() for f, owner in enumerate(tables) if owner == t
            ]
            oracle.update(torch.cat(ids), leaves[t].grad)
        others = random_bags(lookup, generator, **bag_options)
        assert_near(
            lookup(others, training=False), oracle_output(lookup, [o.w for o in oracles], others)
        )
        for weights, oracle in zip(weights_of(lookup), oracles, strict=True):
            assert_near(weights, oracle.w)
