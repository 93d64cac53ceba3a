"""Sequences end to end give what each gives alone, in plain float64."""

import numpy as np
import pytest
import torch
from torch.nn.functional import silu

from recsys.data.encoder.blocks import InBlocks
from recsys.models.layers.attention import Band, RelativeBias


@pytest.mark.parametrize("lengths", [[3, 0, 1, 70, 33, 32, 5], [1], [33, 33], [2] * 40])
@pytest.mark.parametrize("softmax", [True, False])
def test_it_is_causal_attention_within_each_sequence(lengths, softmax):
    torch.manual_seed(0)
    times = [torch.rand(n, dtype=torch.float64).mul(30).exp().sort().values for n in lengths]
    times[0][:] = torch.nan
    places = np.zeros(sum(lengths))
    past = InBlocks.of(np.array(lengths), places, torch.cat(times).numpy(), places).as_tensors()
    band, relative = Band(past), RelativeBias(70, timed=True).double()
    for weight in relative.parameters():
        torch.nn.init.normal_(weight)
    queries, keys, values = torch.randn(3, past.places.numel(), 6, dtype=torch.float64)
    found = band.attend(queries, keys, values, relative, 2, softmax)
    start = 0
    for its in times:
        for i in range(len(its)):
            seen = slice(start, start + i + 1)
            gaps = ((its[i] - its[: i + 1]).clamp(min=1).log() / 0.301).nan_to_num(129).long()
            bias = relative.distances[: i + 1].flip(0) + relative.gaps[gaps]
            for head in (slice(0, 3), slice(3, 6)):
                dots = keys[seen, head] @ queries[start + i, head]
                weights = (dots / 3**0.5 + bias).softmax(0) if softmax else silu(dots + bias)
                torch.testing.assert_close(found[start + i, head], weights @ values[seen, head])
        start += len(its)
