"""A stream's event state: it holds the rows that were trained on, wherever it goes."""

import shutil
from collections import Counter

import numpy as np
import pyarrow.csv
import pyarrow.parquet
import pytest
import torch

import recsys
from recsys.app.scoring import evaluate, predict
from recsys.app.training import open_trainer
from recsys.checkpoint.id_maps import trained_encoder
from recsys.data.cells.chunk import Malformed
from recsys.data.encoder.fields import values_of
from recsys.data.encoder.parsing import Parser
from recsys.data.readers.files import find_files
from recsys.data.stream import events
from recsys.errors import UserError
from recsys.metrics.progressive import WINDOWS
from recsys.serving.served import Served
from tests.support.ranks import run_ranks
from tests.support.runs import assert_same_end, checkpoint_at, config_of, run, tensors_of
from tests.support.stream_logs import stream

START, ROWS = 1_700_000_000, 96
RNG = np.random.default_rng(0)
LOG = [
    # Some rows share a moment, and some come late.
    (
        int(RNG.random() < 0.5),
        f"u{RNG.integers(5) + n // 30}",
        f"i{RNG.integers(9) + n // 12}",
        when,
    )
    for n in range(ROWS)
    for when in [START + 600 * (n // 2) - 9000 * (n % 17 == 16)]
]
HISTORY = "data.features.before={kind:history,max_length:4}"


def write(folder, start=0, stop=ROWS, size=24):
    folder.mkdir(exist_ok=True)
    for first in range(start, stop, size):
        lines = (f"{y},{u},{i},{t},k{t % 7}\n" for y, u, i, t in LOG[first : first + size])
        (folder / f"{first}.csv").write_text("y,user,item,when,kind\n" + "".join(lines))


def settings_for(folder, label=("data.label=y", HISTORY, "model.hidden=[8]")):
    return [
        *("data=file", f"data.path={folder}", "data.stream=true", "data.user=user"),
        *("data.item=item", "data.time=when", "data.min_count=1", "embedding_dim=8"),
        *("tables.*.capacity=40", "trainer.batch_size=8", "device=cpu", *label),
    ]


def interactions(state):
    ids = {role: it.ids.to_pylist() for role, it in state.catalogs.items()}
    return sorted(
        (ids["user"][user], ids["item"][event["item"]], event["time"] // 10**6)
        for timeline in state.timelines
        for user, event in zip(timeline.owners(), timeline.events, strict=True)
    )


def state_at(folder, step=None):
    return trained_encoder(checkpoint_at(folder, step)).transforms.state


def scores(source, file):
    predict(source, file, output := file.parent / "scores.csv", device="cpu")
    return pyarrow.csv.read_csv(output)["score"].to_numpy()


@pytest.fixture(scope="module")
def calm(tmp_path_factory):
    root = tmp_path_factory.mktemp("events")
    write(root / "log")
    more = ["checkpoint.every=1", "checkpoint.keep=99", "export.every=2"]
    summary, _ = stream(settings_for(root / "log"), root / "run", *more)
    assert summary["progressive"]["rows"] == ROWS
    return root


def test_a_checkpoint_holds_the_rows_that_were_trained_on(calm):
    for step in (1, 5, 12):
        state = state_at(calm / "run", step)
        assert interactions(state) == sorted(row[1:] for row in LOG[: 8 * step])
        assert set(state.catalogs["item"].ids.to_pylist()) == {it[2] for it in LOG[: 8 * step]}
        counters = len(state.counters.keys._marks)
        assert sum(len(it.timeline) for it in state.counters.runs) == 8 * step * counters


def test_a_row_sees_the_earlier_rows_that_have_come_and_no_other(calm, tmp_path):
    more = ["data.features.n={kind:counter,by:[user],half_life:inf}", "data.counters=none"]
    with open_trainer(config_of(settings_for(calm / "log"), tmp_path, *more)) as trainer:
        batches = [it for _, it, _ in map(_counting(trainer), trainer._batches(_unmarked))]
        scaler = trainer.data.encoder.transforms.scalers["n"]
        column = trainer.data.encoder.transforms.counter_columns[0]
    known = [
        sum(it[1] == user and it[3] < when for it in LOG[: n // 8 * 8 + 8])
        for n, (_, user, _, when) in enumerate(LOG)
    ]
    counts = torch.cat([it.numbers[:, column] for it in batches]) * scaler.std[0] + scaler.mean[0]
    np.testing.assert_allclose(np.expm1(counts.numpy()), known, atol=1e-3)
    lengths = torch.cat([it.ids["before"].lengths() for it in batches])
    assert lengths.tolist() == np.minimum(known, 4).tolist()


def _unmarked(_):
    return torch.no_grad()


def _counting(trainer):
    def counted(step):
        trainer._progress.step += 1
        return step

    return counted


def _compacting_often(*arguments, signal_at=None):
    events.CELLS_BETWEEN_COMPACTIONS, events.MOST_IDS = 150, {"user": 4, "item": 7}
    return stream(*arguments, signal_at=signal_at)


def test_a_bounded_state_continues_exactly_and_on_any_ranks(calm, tmp_path, monkeypatch):
    for name in ("CELLS_BETWEEN_COMPACTIONS", "MOST_IDS"):
        monkeypatch.setattr(events, name, getattr(events, name))
    settings = settings_for(calm / "log")
    _compacting_often(settings, tmp_path / "calm")
    for step in (3, 4, 8, None):
        _compacting_often(settings, tmp_path / "run", signal_at=step)
    assert_same_end(tmp_path / "run", tmp_path / "calm")
    state = state_at(tmp_path / "calm")
    assert len(state.catalogs["item"]) < len({it[2] for it in LOG})
    assert {it[1:] for it in LOG[-16:]} < set(interactions(state)) < {it[1:] for it in LOG}
    _compacting_often(settings, tmp_path / "ranks", signal_at=5)
    run_ranks(2, _compacting_often, settings, tmp_path / "ranks")
    ours, theirs = (tensors_of(checkpoint_at(tmp_path / it)) for it in ("ranks", "calm"))
    assert all(ours[key].equal(theirs[key]) for key in theirs if key.startswith("events."))
    del ours["progressive.grid"], theirs["progressive.grid"]
    torch.testing.assert_close(ours, theirs, rtol=1e-3, atol=1e-3)


def test_deltas_bring_the_events_as_stored_ones(calm):
    served = Served.open(calm / "run/export")
    fitted, file = served.encoder.transforms, calm / "later.csv"
    assert len(served.export.index.deltas) == 5
    assert interactions(fitted.state) == sorted(row[1:] for row in LOG)
    rows = (f"{user},{item},{when + 900},k1\n" for _, user, item, when in LOG)
    file.write_text("user,item,when,kind\n" + "".join(rows))
    wanted = scores(calm / "run", file)
    np.testing.assert_allclose(scores(calm / "run/export", file), wanted, atol=1e-5)
    found = served.score(pyarrow.csv.read_csv(file).to_pylist()).scores[:, 0]
    np.testing.assert_allclose(found, wanted, atol=1e-5)

    parser = Parser(fitted.schema, fitted.schema.fields(labels=True))
    source = served.encoder.open(find_files(str(calm / "log"), "path"), parser.columns)
    ((parsed, _),) = parser.read(source, Malformed())
    state = fitted.state.fork()
    assert state.take(fitted.schema, values_of(parsed), ROWS) == 0
    assert state.take(fitted.schema, values_of(parsed), ROWS) == ROWS


def test_too_many_events_for_deltas_give_a_full_export(calm, tmp_path, monkeypatch):
    monkeypatch.setattr(events, "MOST_IN_DELTAS", 600)
    stream(settings_for(calm / "log"), tmp_path, "export.every=1")
    served = Served.open(tmp_path / "export")
    assert len(served.export.index.deltas) < 3
    assert interactions(served.encoder.transforms.state) == sorted(row[1:] for row in LOG)


def test_warm_starts_go_on_from_the_state_and_count_no_row_twice(calm, tmp_path):
    write(tmp_path / "rest", 24, 72)
    start = f"init_from={checkpoint_at(calm / 'run', 5).folder}"
    stream(settings_for(tmp_path / "rest"), tmp_path / "1", start)
    write(tmp_path / "last", 72)
    prepared = [it for it in settings_for(tmp_path / "last") if it != "data.stream=true"]
    whole = ["data.vocabulary=growing", "data.valid_fraction=0", "data.test_fraction=0"]
    recsys.train([*prepared, *whole, f"init_from={tmp_path}/1", f"run_dir={tmp_path}/2"])
    stream(settings_for(calm / "log"), tmp_path / "3", f"init_from={tmp_path}/2")
    each = len(state_at(calm / "run").counters.keys._marks)
    for name, rows in (("1", 72), ("2", ROWS), ("3", ROWS)):
        state = state_at(tmp_path / name)
        assert interactions(state) == sorted(row[1:] for row in LOG[:rows])
        assert sum(len(it.timeline) for it in state.counters.runs) == rows * each


def test_a_warm_start_takes_files_of_one_event_each(calm, tmp_path):
    write(tmp_path / "rest", 90, size=1)
    start = checkpoint_at(calm / "run", 5)
    summary, _ = stream(
        settings_for(tmp_path / "rest"), tmp_path / "run", f"init_from={start.folder}"
    )
    assert summary["progressive"]["rows"] == 6
    ours, theirs = (trained_encoder(it) for it in (checkpoint_at(tmp_path / "run"), start))
    assert ours.features.tasks == theirs.features.tasks


@pytest.fixture(scope="module")
def clicks(tmp_path_factory):
    """Each session goes through some items in the order of their numbers."""
    root, rng = tmp_path_factory.mktemp("clicks"), np.random.default_rng(0)
    firsts = rng.integers(12, size=160)
    rows = [(f"s{n}", f"i{(it + k) % 12}") for n, it in enumerate(firsts) for k in range(4)]
    lines = [f"{user},{item},{START + 70 * n}\n" for n, (user, item) in enumerate(rows)]
    (root / "log").mkdir()
    for name, some in (("log/0", lines[:300]), ("log/1", lines[300:600]), ("test", lines[600:])):
        (root / f"{name}.csv").write_text("user,item,when\n" + "".join(some))
    return root, rows[:600]


def click_settings(root, *more):
    settings = [it for it in settings_for(root / "log", more) if "batch_size" not in it]
    return [*settings, "trainer.batch_size=30", "tables.item.capacity=64"]


def test_clicks_train_a_ranker_and_a_copy_of_them_does_not(clicks, tmp_path):
    root, rows = clicks
    settings = click_settings(root, "data.negatives=2", "model.hidden=[8]", "trainer.log_every=1")
    summary, steps = stream(settings, tmp_path / "calm", f"data.test_path={root}/test.csv")
    assert max(map(len, steps)) == 30 and summary["test"]["rows"] == 3 * 40
    assert 2.8 * len(rows) < summary["progressive"]["rows"] < 3 * len(rows)
    assert [it[:2] for it in interactions(state_at(tmp_path / "calm"))] == sorted(rows)

    shutil.copytree(root / "log", tmp_path / "log")
    copy = pyarrow.csv.read_csv(root / "log/0.csv")
    pyarrow.parquet.write_table(copy, tmp_path / "log/2.parquet")
    for step in (17, None):
        stream(settings, tmp_path / "run", f"data.path={tmp_path}/log", signal_at=step)
    ours, theirs = (tensors_of(checkpoint_at(tmp_path / it)) for it in ("run", "calm"))
    assert all(ours[key].equal(theirs[key]) for key in theirs if key != "stream.position")


def popular_recall(rows, k):
    """Of the most clicked in the last so many rows, for each of the baselines' windows."""
    items, found = list(dict.fromkeys(item for _, item in rows)), []
    for window in WINDOWS:
        hits = 0
        for n, (user, item) in enumerate(rows):
            counts = Counter(it for _, it in rows[max(0, n - window // 70) : n])
            offered = {it for _, it in rows[:n]} - {it for who, it in rows[:n] if who == user}
            hits += item in sorted(offered, key=lambda it: (-counts[it], items.index(it)))[:k]
        found.append(hits / len(rows))
    return max(found)


def test_a_sequence_model_learns_from_clicks_and_is_served(clicks, tmp_path):
    root, rows = clicks
    more = ["model=sasrec", "model.top_k=[2]", "model.layers=1", "dense_optimizer.lr=0.02"]
    more += ["export.every=8", f"data.test_path={root}/test.csv", "data.user=null"]
    settings = [it for it in click_settings(root, *more) if it != "data.user=user"]
    summary = run([*settings, "data.session=user"], tmp_path)
    whole, test = summary["progressive"], summary["test"]
    assert whole["events"] == whole["rows"] == 600
    assert whole["recent_popularity_recall@2"] == pytest.approx(popular_recall(rows, 2))
    assert test["recall@2"] > 0.6 > test["recent_popularity_recall@2"]
    assert evaluate(tmp_path, device="cpu") == {"test": pytest.approx(test)}
    served = Served.open(tmp_path / "export")
    user, last = rows[-1]
    assert served.export.index.deltas
    assert f"i{(int(last[1:]) + 1) % 12}" in served.recommend({"user": user}, 2).items


def _trained_until(step, *arguments):
    return run(*arguments, signal_at=step)


def test_retrieval_continues_exactly_and_on_any_ranks(clicks, tmp_path):
    models = {"in-batch": ["model=two_tower"], "drawn": ["model=two_tower", "model.negatives=4"]}
    models["sequence"] = ["model=hstu", "model.layers=1"]
    jobs = []
    for name, more in models.items():
        settings = click_settings(clicks[0], *more, "trainer.max_steps=5")
        _trained_until(None, settings, tmp_path / name / "calm")
        _trained_until(2, settings, tmp_path / name / "run")
        shutil.copytree(tmp_path / name / "run", tmp_path / name / "ranks")
        _trained_until(None, settings, tmp_path / name / "run")
        assert_same_end(tmp_path / name / "run", tmp_path / name / "calm")
        jobs.append((settings, tmp_path / name / "ranks"))
    run_ranks(2, _each_to_its_end, jobs)
    for name in models:
        ours, theirs = (tensors_of(checkpoint_at(tmp_path / name / it)) for it in ("ranks", "calm"))
        torch.testing.assert_close(ours, theirs, rtol=1e-2, atol=2e-3)


def _each_to_its_end(jobs):
    for job in jobs:
        _trained_until(None, *job)


@pytest.mark.parametrize(
    "more", [["data.negatives=2", "data.label=y"], ["model=two_tower", "data.label=y"], []]
)
def test_interactions_need_a_time(more, calm, tmp_path):
    settings = [it for it in settings_for(calm / "log", more) if it != "data.time=when"]
    error, _ = stream(settings, tmp_path / "run")
    assert isinstance(error, UserError) and "data.time" in str(error)
