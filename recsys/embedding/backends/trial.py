"""A few steps on a few rows, by a backend and by `portable`, which must agree."""

from dataclasses import replace

import torch
from torch import Tensor

from recsys.embedding.backends.backend import Backend, Site
from recsys.embedding.backends.portable import PortableBackend
from recsys.embedding.bags import Bags
from recsys.embedding.init.policy import Region
from recsys.embedding.spec import ShardSpec

_ROWS, _BAGS, _STEPS = 24, 64, 3


def compare(backend: type[Backend], like: ShardSpec, pooled: bool, site: Site) -> None:
    """Raises if they part, on a small table with the width, rule, types and places of `like`."""
    width = like.shape[1]
    region = Region(like.region.table, (_ROWS, width), range(_ROWS), range(width))
    spec = ShardSpec(region, replace(like.options, init=None), like.device_type)
    found, expected = (
        _results(kind([spec], [1], pooled, site)) for kind in (backend, PortableBackend)
    )
    # A difference in the last bit of a float32 may tip its rounding to bf16.
    coarse = any(array.dtype == torch.bfloat16 for array in spec.arrays().values())
    for name, values in expected.items():
        allowed = (0.05 if coarse else 1e-3) * values.nan_to_num(0, 0, 0).abs().max().item()
        if not found[name].isclose(values, rtol=0, atol=allowed, equal_nan=True).all():
            off = (found[name] - values).abs().max().item()
            raise ArithmeticError(f"Its {name} differs from portable's by up to {off:.3g}.")


def _results(backend: Backend) -> dict[str, Tensor]:
    (shard,), generator = backend.shards, torch.Generator().manual_seed(0)
    shard.initialise()
    results = {}
    for step in range(_STEPS):
        bags = _bags(generator, backend.device, weighted=backend.pooled and step == 1)
        results[f"output {step + 1}"] = out = backend.forward(bags, training=True)
        # These sum exactly in any order, so that no rule's threshold is crossed by rounding. With
        # fewer levels, a momentum would often cancel, and leave its sign to rounding too.
        grad = torch.randint(-(2**15), 2**15, out.shape, generator=generator) / 2**18
        backend.update(bags, grad.to(backend.device))
        shard.finish_step()
        if step == 0 and shard.timeline:
            shard.step = max(1, shard.timeline.step_of_event(2))
    for name in ("weight", *(shard.rule.states if shard.rule else ())):
        results[name] = shard.read(0, _ROWS, name)
    return {name: values.cpu() for name, values in results.items()}


def _bags(generator: torch.Generator, device: torch.device, weighted: bool) -> Bags:
    """Some are empty, one row is hot, and the last is idle."""
    lengths = torch.randint(4, (1, _BAGS), generator=generator)
    ids = torch.randint(-_ROWS, _ROWS - 1, (int(lengths.sum()),), generator=generator).clamp(min=0)
    weights = torch.randint(1, 5, ids.shape, generator=generator) / 2
    return Bags.from_lengths(
        ids.to(device), lengths.to(device), weights.to(device) if weighted else None
    )
