import pytest
import torch

from recsys.errors import SettingError
from recsys.models import DCNv2, Inputs
from recsys.models.base import build_model
from recsys.models.dense_init import start_xavier_normal
from recsys.models.layers.head import prior
from tests.models.test_shapes import FEATURES


def started(seed):
    model = build_model(DCNv2, Inputs(FEATURES), 0)
    start_xavier_normal(model, seed)
    return model


def test_linear_layers_follow_glorot_and_the_seed_and_the_head_keeps_its_base_rate():
    model = started(1)
    layer = model.deep.layers[1].linear
    assert layer.weight.std().item() == pytest.approx((2 / (128 + 64)) ** 0.5, rel=0.05)
    assert not layer.bias.any()
    assert model.head.linear.bias.item() == pytest.approx(prior(FEATURES.tasks[0]))
    same, other = (started(seed).deep.layers[1].linear.weight for seed in (1, 2))
    assert torch.equal(layer.weight, same) and not torch.equal(layer.weight, other)


def test_a_model_with_no_linear_layer_is_refused():
    with pytest.raises(SettingError, match="no linear layer"):
        start_xavier_normal(torch.nn.Identity(), 0)
