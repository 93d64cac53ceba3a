"""A few steps on small tables, by a backend and by `portable`, which must agree.

Between them the steps take every branch of the kernels: several shards, one of them empty and one
with two features, empty and long bags, weights, evaluation, bad ids and lengths, and a row that
is used often enough for each level of `triton`'s chunked sums.
"""

import contextlib
from dataclasses import replace

import torch
from torch import Tensor

from recsys.embedding.backends.backend import Backend, Site
from recsys.embedding.backends.portable import PortableBackend
from recsys.embedding.backends.traced import TracedBackend
from recsys.embedding.bags import Bags
from recsys.embedding.init.policy import Region
from recsys.embedding.spec import ShardSpec
from recsys.errors import UserError

_ROWS, _FEATURES = (24, 0, 9, 13), (1, 1, 2, 1)
_BAGS, _HOT_BAGS, _HOT_LENGTH = 32, 1024, 9
"""The hot row's 9,216 uses hold a whole aligned chunk of 4,096, wherever they begin."""


def compare(
    backend: type[Backend], like: ShardSpec, pooled: bool, site: Site, many_rows: bool = False
) -> None:
    """Raises if they part, on small tables with the width, rule, types and places of `like`.

    `many_rows` tries the kernels that serve 2^31 rows or more.
    """
    width, options = like.shape[1], replace(like.options, init=None)
    regions = [Region(f"t{i}", (n, width), range(n), range(width)) for i, n in enumerate(_ROWS)]
    specs = [ShardSpec(region, options, like.device_type) for region in regions]
    tried, trusted = (kind(specs, _FEATURES, pooled, site) for kind in (backend, PortableBackend))
    if many_rows:
        tried.number_rows_from(2**32 - _ROWS[0] // 2)
    found, expected = _results(tried), _results(trusted)
    # A difference in the last bit of a float32 may tip its rounding to bf16.
    coarse = any(array.dtype == torch.bfloat16 for array in like.arrays().values())
    for name, values in expected.items():
        allowed = (0.05 if coarse else 1e-3) * values.nan_to_num(0, 0, 0).abs().max().item()
        if not found[name].isclose(values, rtol=0, atol=allowed, equal_nan=True).all():
            off = (found[name] - values).abs().max().item()
            raise ArithmeticError(f"Its {name} differs from portable's by up to {off:.3g}.")
    if isinstance(tried, TracedBackend):  # FBGEMM ends the process over a bad id.
        _require_refusals(tried)


def _results(backend: Backend) -> dict[str, Tensor]:
    shards, generator = backend.shards, torch.Generator().manual_seed(0)
    for shard in shards:
        shard.initialise()
        # Rates so high that a wrong update shows beside the weights, and not all the same.
        shard.hyper = {"lr": 1 / 8 if shard is shards[-1] else 1 / 4}
    results = {}
    for step in (1, 2, 3):
        bags = _bags(generator, backend.device, backend.pooled and step == 2, hot=step == 3)
        results[f"output {step}"] = out = backend.forward(bags, training=True)
        # These sum exactly in any order, so that no rule's threshold is crossed by rounding. With
        # fewer levels, a momentum would often cancel, and leave its sign to rounding too.
        grad = torch.randint(-(2**15), 2**15, out.shape, generator=generator) / 2**18
        backend.update(bags, grad.to(backend.device))
        for shard in shards:
            shard.finish_step()
            if step == 1 and shard.timeline:
                shard.step = max(1, shard.timeline.step_of_event(2))
        # After each step, since the hot row's values would hide the others' errors.
        for name in ("weight", *(shards[0].rule.states if shards[0].rule else ())):
            values = [shard.read(0, shard.rows, name).cpu() for shard in shards]
            results[f"{name} after step {step}"] = torch.cat(values)
    results["evaluation"] = backend.forward(_bags(generator, backend.device), training=False)
    return {name: values.cpu() for name, values in results.items()}


def _require_refusals(backend: Backend) -> None:
    for fault, change in (("an id", _ROWS[-1]), ("an id", -_ROWS[-1]), ("a length", 2**20)):
        bags = _bags(torch.Generator().manual_seed(0), backend.device)
        (bags.ids[-1:] if fault == "an id" else bags.offsets[1:2]).add_(change)
        if fault == "an id" or backend.pooled:
            with contextlib.suppress(UserError):
                backend.forward(bags, training=False)
                raise ArithmeticError(f"It took {fault} that is out of range.")


def _bags(
    generator: torch.Generator, device: torch.device, weighted: bool = False, hot: bool = False
) -> Bags:
    """Of 0 to 6 ids. Each table's first row is used most, and its last never."""
    rows = torch.tensor(_ROWS).repeat_interleave(torch.tensor(_FEATURES))
    lengths = torch.randint(7, (len(rows), _BAGS), generator=generator) * (rows[:, None] > 0)
    if hot:
        lengths = torch.nn.functional.pad(lengths, (0, _HOT_BAGS))
        lengths[-1, _BAGS:] = _HOT_LENGTH
    limits = rows.repeat_interleave(lengths.sum(1)) - 1
    ids = ((2 * torch.rand(len(limits), generator=generator) - 1) * limits).long().clamp(min=0)
    if hot:
        ids[-_HOT_BAGS * _HOT_LENGTH :] = 0
    weights = torch.randint(1, 5, ids.shape, generator=generator) / 2
    return Bags.from_lengths(
        ids.to(device), lengths.to(device), weights.to(device) if weighted else None
    )
