"""A program that uses every public name of the first release. It runs in a copy of `shop/`."""

from dataclasses import dataclass
from typing import ClassVar

import numpy as np
import torch

import recsys
from recsys import data, embedding, models, optim
from recsys.models import layers


@dataclass(frozen=True)
class Signum(optim.Rule):
    momentum: float = 0.9
    states: ClassVar = {"m": "full"}
    elementwise: ClassVar = True

    def update(self, w, g, state, lr, step):
        state["m"].lerp_(g, 1 - self.momentum)
        w -= lr * state["m"].sign()


@dataclass(frozen=True)
class Signs(embedding.Init):
    def transform(self, u, rows, width):
        return (u - 0.5).sign() / width


class Mine(models.Model):
    def __init__(self, inputs: models.Inputs, hidden: int = 4):
        super().__init__(inputs)
        self.embeddings = layers.Embeddings(inputs)
        self.fields = layers.Fields(self.embeddings.widths, inputs.embedding_dim)
        self.first_order = layers.FirstOrder(inputs)
        self.norm = layers.BatchNorm(self.fields.width, affine=True, momentum=0.1, eps=1e-5)
        self.dropout = layers.Dropout(rate=0.1)
        self.mlp = layers.MLP(self.fields.width, [hidden], dropout=0.0, norm="layer")
        self.scores = layers.Head(self.mlp.out_width, inputs.features.tasks)

    def forward(self, batch):
        x = self.norm(self.fields(self.embeddings(batch)).sum(1), batch)
        return self.first_order(batch) + self.scores(self.mlp(self.dropout(x, batch), batch))


def data_sets():
    columns = {
        "labels": {"clicked": data.Label(column="clicked", kind="binary", weight=1.0)},
        "joins": (data.Join(path="items.csv", key="item"),),
        "features": {"recent": data.Feature(kind="history", max_length=3)},
        "user": "user",
        "item": "item",
        "time": "shown_at",
    }
    download = data.Download(url="http://127.0.0.1/never-fetched.csv", sha256=None)
    with open("ratings.csv", "w") as file:  # noqa: PTH123
        file.writelines(f"{n % 7},{n % 11},{1 + n % 5},{10**9 + n}\n" for n in range(100))
    settings = [
        data.DataSettings(path="log.csv", **columns),
        data.PublicSet(path="log.csv", folder=".", downloads=(download,), **columns),
        data.MovieLens(path="ratings.csv", label="rating", label_at_least=4, split="random"),
        data.Synthetic(rows=500, users=20, items=10, log_seed=1),
    ]
    sets = [data.Dataset(data.prepare(each, progress=False)) for each in settings]
    assert [each.rows("train") for each in sets] == [320, 320, 80, 400]
    assert "recent" in sets[0].describe()
    return sets[0]


def own_loops(dataset):
    np.save("brands.npy", np.ones((5, 4), np.float32))
    rules = [
        *(optim.SGD(lr=0.1), optim.Adagrad(eps=1e-6), optim.RowwiseAdagrad(max_norm=2.0)),
        optim.EnsembleRowwiseAdagrad(step_mode="nesterov", step_ema=1, step_swap=1),
        *(optim.Adam(beta1=0.8), optim.PartialRowwiseAdam(), optim.Lamb(weight_decay=0.1)),
        *(optim.PartialRowwiseLamb(), optim.LarsSGD(eta=0.1), optim.Ftrl(l2=0.1), Signum(lr=0.1)),
    ]
    inits = [
        *(embedding.Uniform(min=-0.1, max=0.1), embedding.Normal(std=0.1), Signs()),
        *(embedding.TruncatedNormal(cutoff=1.0), embedding.Constant(value=0.1)),
        *(embedding.XavierUniform(gain=2.0), embedding.XavierNormal(), None, None),
        *(embedding.KaimingUniform(mode="fan_out"), embedding.KaimingNormal()),
    ]
    classes = [models.DIN, models.DLRM, models.FM, models.DCNv2, models.DeepFM, models.FinalMLP]
    classes += [models.LogisticRegression, models.MMoE, models.TwoTower, models.WideAndDeep, Mine]
    brand = embedding.TableOptions(
        init=embedding.Pretrained(path="brands.npy"),
        placement=embedding.Placement(weights="host", state="disk"),
        dtype=embedding.Dtypes(weights="bf16", state="fp32"),
        sharding="row_wise",
        backend="portable",
        frozen=True,
    )
    batch = next(iter(dataset.loader("train", batch_size=16, seed=0, rank=0, world_size=1)))
    for cls, rule, init in zip(classes, rules, inits, strict=True):
        model = cls(models.Inputs(dataset.features, embedding_dim=4))
        default = recsys.TableOptions(optimizer=rule, init=init)
        own, user = {"brand": brand}, "user"
        if cls is models.LogisticRegression:
            own, user = {}, "user_linear"
        cluster = recsys.Cluster(world_size=2, device="cuda", device_gb=16)
        assert "2 cuda ranks" in str(recsys.plan(model, default, own, cluster=cluster))
        sharded = recsys.shard(model, default, own, seed=1)
        tables = recsys.ShardedTables(sharded)
        before = tables.gather(user)
        tables.measure_next_step()
        sharded(batch.to(sharded.device)).flatten()[::3].sum().backward()
        assert tables.step == 1 and tables.statistics()[user]["touched_rows"] > 0
        assert not torch.equal(tables.gather(user, name="weight"), before), cls
        tables.close()
    assert optim.Schedule(kind="cosine", warmup_steps=4).factor(2, 10) == 0.5


def whole_runs():
    overrides = ["data=file", "data.path=log.csv", "data.label=clicked", "trainer.max_steps=2"]
    assert recsys.train([*overrides, "run_dir=mine"], config_dir=None)["steps"] == 2
    scorer = recsys.Scorer.load("ranking-fp32", model_class=None)
    assert scorer.tasks == ["clicked"] and scorer.score("new.csv").shape == (20,)
    try:
        recsys.train(["trainer.epochz=1"])
    except recsys.UserError as error:
        return str(error)


def main():
    own_loops(data_sets())
    assert "trainer.epochz" in whole_runs()
