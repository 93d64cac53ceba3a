"""Sizes that cannot fit are refused by key, with the bytes, and those that fit are not."""

import re
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import torch
from torch import nn
from torch.profiler import ProfilerActivity, profile

import recsys
from recsys import app
from recsys.app.planning import make_model
from recsys.app.preparing import prepared_folder
from recsys.app.sizing import Sizing
from recsys.app.training import open_trainer
from recsys.config import compose
from recsys.data import Dataset
from recsys.models import Inputs, Model
from recsys.models.base import build_model
from recsys.models.layers import Embeddings
from tests.life_cycle.axes import COUNTING
from tests.support.jobs import commands
from tests.support.ranks import run_ranks

OWN = "model=custom model._target_=tests.app.test_limits.Own"
TOO_LARGE = [
    ("trainer.batch_size", "trainer.batch_size=1000000000"),
    ("trainer.batch_size", "model=logistic_regression trainer.batch_size=1000000000000"),
    ("trainer.batch_size", f"trainer.batch_size={10**30}"),
    ("trainer.batch_size", "model=two_tower trainer.batch_size=10000000"),
    ("model.hidden", "model.hidden=[1000000,1000000] model.dropout=0.1"),
    ("model.hidden", f"model.hidden=[{10**25}]"),
    ("model.hidden", "model.hidden=[300000] trainer.batch_size=2048"),
    ("model.output_dim", "model=two_tower model.output_dim=400000 trainer.batch_size=1"),
    ("model.rank", "model.rank=1000000000"),
    ("model.cross_layers", "model.cross_layers=1000000000"),
    ("model.experts", "model=mmoe model.experts=100000000"),
    ("model.first", "model=final_mlp model.first=[100000000]"),
    ("model.output_dim", "model=two_tower model.output_dim=1000000000"),
    ("embedding_dim", "embedding_dim=65536"),
    ("tables.user.dim", "tables.user.dim=30000"),
    (
        "data.features.h.max_length",
        "model=din data.features.h.max_length=5000 data.test_fraction=0 data.valid_fraction=0",
    ),
    ("model.width", f"{OWN} model.width=1000000000"),
    ("trainer.batch_size", f"{OWN} model.reads=forward trainer.batch_size=1000000000"),
]


class Own(Model):
    def __init__(self, inputs: Inputs, width: int = 4, reads: str = "nothing") -> None:
        super().__init__(inputs)
        self.embeddings, self.reads = Embeddings(inputs), reads
        self.layers = nn.Sequential(nn.Linear(self.embeddings.width, width), nn.Linear(width, 1))
        self.scale = self.layers[0].weight.abs().max().item() if reads == "weights" else 1

    def forward(self, batch):
        x = self.embeddings(batch)
        return self.layers(x[batch.mask] if self.reads == "forward" else x) * self.scale


@pytest.fixture(scope="module")
def data(tmp_path_factory):
    random, file = np.random.default_rng(0), tmp_path_factory.mktemp("log") / "log.csv"
    ids = {"user": random.integers(2, size=6000), "item": random.integers(3000, size=6000)}
    log = pd.DataFrame({name: [f"n{n}" for n in values] for name, values in ids.items()})
    rest = {
        "t": 1_700_000_000 + np.arange(6000),
        "x": random.random(6000),
    }
    log.assign(**rest, y=random.integers(2, size=6000)).to_csv(file, index=False)
    roles = "data.label=y data.user=user data.item=item data.time=t data.split=random"
    history = "data.features.h.kind=history data.features.h.max_length=10"
    return ["data=file", f"data.path={file}", *f"{roles} {history} cluster.host_gb=1".split()]


def _refusals(data):
    messages = []
    for command in (app.plan, app.train):
        for _, overrides in TOO_LARGE:
            with pytest.raises(recsys.UserError) as caught:
                command([*data, *overrides.split()])
            messages.append(str(caught.value))
    return messages


def test_plan_and_train_name_the_key_and_the_bytes_and_leave_nothing_behind(data, tmp_path):
    [messages] = run_ranks(1, _refusals, data)
    size = r"[\d.,e+]+ [KMGTP]iB"
    for (key, _), message in zip(TOO_LARGE * 2, messages, strict=True):
        assert re.match(rf"{key}=.* at least {size} of RAM .* has {size} for that", message), (
            message
        )
    assert not list(tmp_path.iterdir())


def test_all_ranks_refuse_with_the_bytes_of_weights_that_were_never_made():
    table = ["plan", "data=described", "data.tables.a.rows=10", "cluster.host_gb=4"]
    # 16 x 16 weights and 16 biases a layer, in 4 bytes and 4 copies: 4,352 bytes.
    for [(status, _, _)] in (results := commands(2, [*table, f"model.cross_layers={2**30}"])):
        assert status == 2
    assert (
        f"model.cross_layers={2**30}: the dense weights, with their gradients and optimizer state, "
        "need at least 4.3 TiB of RAM on each rank, which has 1.7 GiB for that."
    ) in results[0][0][2]


def _plan_and_train(jobs):
    return [(app.plan(job), app.train([*job, "trainer.max_steps=1"]))[1]["steps"] for job in jobs]


def test_what_fits_is_not_refused_though_it_cannot_be_sketched_or_sounds_large(data):
    jobs = [f"{OWN} model.reads=weights", f"{OWN} model.reads=forward trainer.batch_size=600"]
    jobs += ["model=mmoe model.experts=600 model.expert=[1] trainer.batch_size=600"]
    jobs += ["data.features.h.max_length=1000000000 data.features.h.positives_only=true"]
    jobs = [[*data, *job.split(), f"run_dir={n}"] for n, job in enumerate(jobs)]
    assert run_ranks(1, _plan_and_train, jobs) == [[1] * len(jobs)]


def _estimates_and_peaks(data, models):
    found = {}
    for model in models:
        config = compose([*data, *model.split(), f"run_dir={len(found)}"])
        dataset = Dataset(prepared_folder(config))
        sizing = Sizing(config, dataset, recsys.Cluster())
        estimate, ours = sizing.estimate(sizing.sizes), make_model(config, dataset.features)
        inputs = Inputs(dataset.features, config.embedding_dim)
        plain = build_model(config.model, inputs, config.seed)
        for one, other in zip(ours.parameters(), plain.parameters(), strict=True):
            assert one.is_meta or torch.equal(one, other)
        with open_trainer(config) as trainer:
            batch = trainer.step.loader.batch(0)
            with profile(activities=[ProfilerActivity.CPU], profile_memory=True) as trace:
                trainer.step.take(1, batch)
        events = sorted(trace.profiler.kineto_results.events(), key=lambda event: event.start_ns())
        changes = [event.nbytes() for event in events if event.name() == "[memory]"]
        found[model] = estimate.step, int(np.cumsum(changes).max())
    return found


def test_the_estimate_of_a_step_lies_below_its_measured_peak_and_near_it(data):
    names = sorted(
        {path.stem for path in Path(recsys.__file__, "../../configs/model").resolve().iterdir()}
    )
    models = [
        f"model={name}"
        for name in names
        if name not in ("custom", "logistic_regression", *COUNTING)
    ]
    models += ["model=two_tower model.output_dim=2048", "model=din trainer.precision=bf16"]
    models += [f"model={name} embedding_dim=256" for name in ("din", "dlrm")]
    [found] = run_ranks(1, _estimates_and_peaks, data, models)
    assert all(peak / 4 < estimate <= peak for estimate, peak in found.values()), str(found)
