"""Trains one of FuxiCTR's models on the arrays that `click_logs` wrote, in FuxiCTR's environment.

Its wheel has the training loop, the loader and the layers, but not the model zoo. So the two
networks are put together here, at sizes from the middle of BARS' best runs on its small logs.
"""

import json
import sys
import tempfile
import time
from itertools import pairwise
from pathlib import Path
from typing import Any

import fuxictr
import numpy as np
import torch
from fuxictr.features import FeatureMap
from fuxictr.pytorch.dataloaders import RankDataLoader
from fuxictr.pytorch.layers import CrossNetV2, FeatureEmbedding, MLP_Block
from fuxictr.pytorch.models import BaseModel
from fuxictr.pytorch.torch_utils import seed_everything
from torch import Tensor, nn

WIDTH, BATCH_SIZE, LR, UNITS = 10, 4096, 1e-3, 400
PENALTIES = (0.05, 0.01, 0.2, 0.001, 0.1, 0.02, 0.5, 0.005, 0.0001)
"""On the tables. Trial `n` has FinalNet if it is even and DCNv2 if odd, with penalty `n // 2`."""


class Network(BaseModel):
    def __init__(self, features: FeatureMap, penalty: float, scratch: str) -> None:
        super().__init__(
            features, embedding_regularizer=penalty, model_root=scratch, verbose=0, metrics=["AUC"]
        )
        self.tables = FeatureEmbedding(features, WIDTH)
        self.build(features.num_fields)
        self.compile("adam", "binary_crossentropy", LR)
        self.reset_parameters()


class DCNv2(Network):
    def build(self, fields: int) -> None:
        self.cross = CrossNetV2(fields * WIDTH, 4)
        self.deep = MLP_Block(fields * WIDTH, [UNITS] * 3, dropout_rates=0.2, batch_norm=True)
        self.last = nn.Linear(fields * WIDTH + UNITS, 1)

    def forward(self, inputs: Any) -> dict[str, Tensor]:
        x = self.tables(self.get_inputs(inputs), flatten_emb=True)
        return {"y_pred": self.last(torch.cat([self.cross(x), self.deep(x)], 1)).sigmoid()}


class FinalNet(Network):
    def build(self, fields: int) -> None:
        self.mix = nn.Parameter(torch.zeros(fields, fields))
        self.shift = nn.Parameter(torch.ones(fields))
        self.first = _block(2 * fields * WIDTH, UNITS, UNITS)
        self.second = _block(fields * WIDTH, UNITS)

    def forward(self, inputs: Any) -> dict[str, Tensor]:
        x = self.tables(self.get_inputs(inputs))
        gated = x * nn.functional.linear(x.mT, self.mix, self.shift).mT
        one, two = self.first(torch.cat([x, gated], 1).flatten(1)), self.second(x.flatten(1))
        return {"y_pred": ((one + two) / 2).sigmoid(), "one": one.sigmoid(), "two": two.sigmoid()}

    def add_loss(self, outputs: dict[str, Tensor], labels: Tensor) -> Tensor:
        teacher = outputs["y_pred"].detach()
        taught = self.loss_fn(outputs["one"], teacher) + self.loss_fn(outputs["two"], teacher)
        return super().add_loss(outputs, labels) + taught


class _Product(nn.Module):
    def forward(self, x: Tensor) -> Tensor:
        a, b = x.chunk(2, 1)
        return torch.cat([a, a * b], 1)


def _block(*widths: int) -> nn.Module:
    layers: list[nn.Module] = []
    for before, after in pairwise(widths):
        layers += [nn.Linear(before, after), _Product(), nn.BatchNorm1d(after), nn.ReLU()]
        layers += [nn.Dropout(0.1)]
    return nn.Sequential(*layers, nn.Linear(widths[-1], 1))


def main(folder: Path, trial: int, seed: int) -> None:
    seed_everything(seed)
    start = time.process_time()
    features = FeatureMap("log", str(folder))
    features.load(str(folder / "features.json"), {"embedding_dim": WIDTH})
    paths = {f"{part}_data": str(folder / f"{part}.npz") for part in ("train", "valid", "test")}
    # With no worker process, this one's CPU time is all of it.
    size = min(BATCH_SIZE, len(np.load(paths["train_data"])["label"]) // 16)
    train, valid, test = RankDataLoader(features, batch_size=size, num_workers=0, **paths)
    with tempfile.TemporaryDirectory() as scratch:
        model = (FinalNet, DCNv2)[trial % 2](features, PENALTIES[trial // 2], scratch)
        Path(model.model_dir).mkdir()
        model.fit(train, epochs=100, validation_data=valid)
    result = {"test": model.evaluate(test)["AUC"], "seconds": time.process_time() - start}
    result |= {"valid": model.evaluate(valid)["AUC"], "epochs": model._epoch_index + 1}
    print(json.dumps(result | {"fuxictr": fuxictr.__version__}))


if __name__ == "__main__":
    main(Path(sys.argv[1]), int(sys.argv[2]), int(sys.argv[3]))
