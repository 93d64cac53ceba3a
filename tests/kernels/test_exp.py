import torch

from recsys.embedding import Constant
from recsys.embedding.bags import Bags
from tests.support.lookups import make_lookup, weights_of
from tests.support.own_rules import rule_of


def test_the_cpus_exponential_is_torchs_over_the_whole_range():
    edges = [0, -0.0, 1e-9, 88.7, 88.8, 1e30, -87.3, -103, -104.5, -1e30, "inf", "-inf", "nan"]
    x = torch.cat([torch.tensor([*map(float, edges)]), torch.linspace(-110, 95, 4096 - 13)])
    rule = rule_of(lambda w, g: g.exp())
    one, exact = (
        make_lookup((it, "cpu"), [(256, 16)], optimizer=rule, init=Constant(0))
        for it in ("cpu", "portable")
    )
    for lookup in (one, exact):
        bags = Bags.from_lengths(torch.arange(256), torch.ones(1, 256).long())
        lookup(bags).backward(x.view(256, 16))
    assert weights_of(exact)[0].abs().nan_to_num().max() > 1e30
    torch.testing.assert_close(
        weights_of(one), weights_of(exact), rtol=4e-7, atol=3e-45, equal_nan=True
    )
