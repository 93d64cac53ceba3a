"""Counters against an oracle that goes through the earlier rows one by one."""

from dataclasses import replace

import numpy as np
import pandas as pd
import pytest
import yaml
from hypothesis import given
from hypothesis import strategies as st

from recsys.data import Dataset, DataSettings, Feature, Label, prepare
from recsys.data.encoder.events import counters as module
from recsys.data.encoder.events import state as state_module
from recsys.data.encoder.events.timeline import Timeline
from recsys.data.encoder.request_rows import RequestEncoder
from recsys.data.schema_inference.inspection import inspect_file
from recsys.errors import UserError

pytestmark = pytest.mark.quick
START = 1_700_000_000
ROLES = {"label": "y", "user": "user", "item": "item", "time": "time"}


def log_of(rows=600, seed=0):
    """With ties, repeats, guests and a place that matters."""
    rng = np.random.default_rng(seed)
    item, place = rng.integers(12, size=rows), rng.integers(3, size=rows)
    return pd.DataFrame(
        {
            "user": [f"u{it}" if it else "" for it in rng.integers(25, size=rows)],
            "item": [f"i{it}" for it in item],
            "place": [f"p{it}" for it in place],
            "time": START + 600 * np.sort(rng.integers(rows // 2, size=rows)),
            "y": (rng.random(rows) < 0.1 + 0.3 * place + item / 60).astype(int),
        }
    )


def prepared(log, file, previous=None, **settings):
    log.to_csv(file, index=False)
    return Dataset(prepare(DataSettings(str(file), **ROLES | settings), previous=previous))


def inputs_of(data, split):
    fitted = data.encoder.transforms
    return data.loader(split, 1).data.records["numbers"][:, fitted.counter_columns]


def oracle(data, rows, known, delay=0, clock=np.inf):
    """The standardised inputs of `rows`, given the events in `known`."""
    fitted, columns = data.encoder.transforms, []
    scalers, specs = fitted.counter_scalers, fitted.schema.counters

    rows, known = rows.to_records(index=False), known.to_records(index=False)

    def earlier(name, row):
        same = [(known[it] == row[it]) & (row[it] != "") for it in specs[name].by]
        return np.all(same, axis=0) & (known.time < row.time - delay)

    def sums(name, row, half_life, values, clock=np.inf):
        its = earlier(name, row)
        weights = 2 ** ((known.time[its] - min(row.time - delay, clock)) / half_life)
        return weights.sum(), weights @ values[its]

    for name, scaler in scalers.items():
        (prior,), (spread,), found = scaler.priors, scaler.spreads, []
        smoothing, surprise = max(3, 1 / min(prior, 1 - prior)), known.y - prior
        if partner := scaler.partner:
            life = scalers[partner].half_lives[0]
            theirs = [sums(partner, row, life, known.y - prior) for row in known]
            surprise = surprise - [total / (count + smoothing) for count, total in theirs]
        for row in rows:
            own = []
            for half_life in scaler.half_lives:
                count, positives = sums(name, row, half_life, known.y, clock)
                rate = (positives + smoothing * prior) / (count + smoothing)
                own += [np.log1p(count), np.log(rate / (1 - rate))]
            count, total = sums(name, row, scaler.half_lives[0], surprise, clock)
            own += [total / spread / (count + smoothing)] * bool(partner)
            waits = min(row.time - delay, clock) - known.time[earlier(name, row)]
            waits = waits if len(waits) else np.array([np.nan])
            found.append([*own, *np.log1p([waits.min(), waits.max()][: 1 + scaler.has_age])])
        columns.append(np.nan_to_num((np.array(found) - scaler.mean) / scaler.std).clip(-10, 10))
    return np.hstack(columns)


def values_of(data, rows):
    fields = data.encoder.transforms.schema.fields(labels=True)
    scale = {"time": 10**6}
    return {it: (rows[it.column] * scale.get(it.kind, 1)).tolist() for it in fields}


@pytest.fixture(scope="module")
def plain(tmp_path_factory):
    return prepared(log_of(), tmp_path_factory.mktemp("counters") / "log.csv")


def test_the_user_and_the_item_get_counters_alone_and_with_a_telling_context(plain):
    schema = plain.encoder.transforms.schema
    by = [spec.by for spec in schema.counters.values()]
    assert by == [("user",), ("item",), ("user", "place"), ("item", "place")]
    assert [schema.tables[it].min_count for it in ("user", "item", "place")] == [1, 1, 2]
    assert plain.encoder.transforms.scalers["user_counter"].half_lives == [8 * 86400, 3600]
    assert "counter (by user and place; half-life 8d and 1h)" in plain.describe()


@pytest.mark.parametrize("settings", [{"counters": "none"}, {"time": None}, {"label": None}])
def test_some_logs_get_none(tmp_path, settings):
    data = prepared(log_of(), tmp_path / "log.csv", **settings)
    assert not data.encoder.transforms.schema.counters
    assert "test_frozen" not in data.held_out(1, 0, 1)


def test_inspect_writes_only_declared_counters_and_its_config_gives_the_others(tmp_path):
    log_of().to_csv(file := tmp_path / "log.csv", index=False)
    settings = DataSettings(str(file), **ROLES, features={"own": Feature("counter", by=("PLACE",))})
    written = yaml.safe_load(inspect_file(settings, progress=False).config)["features"]
    assert [name for name, it in written.items() if "by" in it] == ["own"]
    features = {name: Feature(**it | {"by": (*it.get("by", ()),)}) for name, it in written.items()}
    ours, theirs = (
        Dataset(prepare(it)).encoder.transforms.schema.counters
        for it in (replace(settings, features=features), settings)
    )
    assert ours == theirs and len(ours) == 5


def test_one_absurd_time_leaves_the_half_lives_of_a_few_rows(tmp_path):
    log = log_of(60)
    log.loc[0, "time"] = 0
    scaler = prepared(log, tmp_path / "log.csv").encoder.transforms.scalers["user_counter"]
    assert max(scaler.half_lives) <= 86400


def test_a_log_of_one_moment_is_warned_of(tmp_path, plain):
    data = prepared(log_of(100).assign(time=START), tmp_path / "log.csv")
    assert "Every row has the same 'time'" in data.describe()
    assert "the same 'time'" not in plain.describe()


@pytest.mark.parametrize("delay", [0, 3000])
def test_a_row_is_described_by_the_strictly_earlier_ones(tmp_path, monkeypatch, delay):
    monkeypatch.setattr(module, "_BLOCK_RECORDS", 64)
    log = log_of(100)
    pair = Feature("counter", by=("user", "place"), half_life="2h")
    data = prepared(log, tmp_path / "log.csv", label_delay=delay, features={"pair": pair})
    ours = np.vstack([inputs_of(data, it) for it in ("train", "valid", "test")])
    np.testing.assert_allclose(ours, oracle(data, log, log, delay), atol=2e-4)
    # Time stands still soon after the last event that a server has had.
    clock = log.time[89] + data.encoder.transforms.scalers["pair"].grace
    frozen = oracle(data, log[90:], log[:90], delay, clock)
    np.testing.assert_allclose(inputs_of(data, "test_frozen"), frozen, atol=2e-4)


def test_no_held_out_label_reaches_a_training_row(tmp_path):
    log = log_of()
    first = prepared(log, tmp_path / "a.csv", split="stable", features={}, ignore=("place",))
    held_out = ~log.time.isin(first.training_times() // 10**6)
    assert held_out.sum() > 10
    flipped = log.assign(y=log.y ^ held_out)
    second = prepared(flipped, tmp_path / "b.csv", split="stable", ignore=("place",))
    assert np.array_equal(inputs_of(first, "train"), inputs_of(second, "train"))
    assert not np.array_equal(inputs_of(first, "test"), inputs_of(second, "test"))


def test_a_file_in_any_order_gives_the_same_counters(plain, tmp_path):
    log = log_of()
    mixed = pd.concat([log[:480].sample(frac=1, random_state=0), log[480:]])
    data = prepared(mixed, tmp_path / "log.csv")
    np.testing.assert_allclose(inputs_of(data, "test"), inputs_of(plain, "test"), atol=1e-4)
    assert plain.time_order() is None
    assert (np.diff(data.training_times()[data.time_order()]) >= 0).all()


@pytest.fixture
def live(plain):
    """What describes requests, from the state before the test split."""
    encoder = Dataset(plain.folder).encoder
    encoder.transforms.state = encoder.transforms.state.before("test")
    return RequestEncoder(encoder), encoder.transforms


@pytest.mark.parametrize("size", [1, 7, 60])
def test_events_that_are_taken_give_what_preparation_gave(plain, live, size):
    (requests, fitted), rows, found = live, log_of()[540:], []
    for start in range(0, 60, size):
        values = values_of(plain, some := rows[start : start + size])
        assert requests.take(values, len(some)) == len(some)
        found.append(requests.encode(values, len(some))[0].records["numbers"])
    wanted = plain.loader("test", 1).data.records["numbers"]
    np.testing.assert_allclose(np.vstack(found), wanted, atol=1e-4)
    assert len(fitted.state.counters.recent) <= 3
    fitted.state = fitted.state.compacted(fitted.schema)
    again = requests.encode(values_of(plain, rows), 60)[0].records["numbers"]
    np.testing.assert_allclose(again, wanted, atol=1e-4)


def test_a_stored_event_is_not_taken_again_but_a_true_repeat_is(plain, live):
    requests, rows = live[0], log_of()[500:560]
    assert requests.take(values_of(plain, rows), 60) == 20
    assert requests.take(values_of(plain, rows[:5]), 5) == 5


def test_a_bounded_state_forgets_the_past_and_not_the_sums(plain, live, monkeypatch):
    (requests, fitted), values = live, values_of(plain, log_of()[540:])
    wanted = requests.encode(values, 60)[0].records["numbers"]
    monkeypatch.setattr(module, "MOST_RECORDS", 100)
    monkeypatch.setattr(state_module, "MOST_EVENTS", 50)
    monkeypatch.setattr(state_module, "MOST_OLDER", 2)
    fitted.state = fitted.state.compacted(fitted.schema)
    assert len(fitted.state.counters.stored[0].timeline) < 110 + 2 * (24 + 12) * 4
    assert len(fitted.state.events) < 55 + 3 * 24
    np.testing.assert_allclose(requests.encode(values, 60)[0].records["numbers"], wanted, atol=1e-4)
    assert requests.take(values_of(plain, log_of()[:100]), 100) == 0


@pytest.mark.parametrize("overlap", [0, 150])
def test_a_warm_start_counts_on_and_counts_nothing_twice(tmp_path, overlap):
    log = log_of(100 + overlap)
    first = prepared(log[: 50 + overlap], tmp_path / "a.csv", ignore=("place",))
    second = prepared(log[50:], tmp_path / "b.csv", first.encoder, ignore=("place",))
    rows = second.rows("test")
    np.testing.assert_allclose(
        inputs_of(second, "test"), oracle(first, log[-rows:], log), atol=2e-4
    )


def test_each_task_has_a_rate_and_a_missing_label_counts_as_the_mean(tmp_path):
    log = pd.DataFrame({"shop": "a", "time": START + np.arange(4), "y": [1, 0, 1, 0]})
    labels = {"y": Label(), "spent": Label(kind="regression")}
    data = prepared(
        log.assign(spent=[10, None, 30, 20]),
        tmp_path / "log.csv",
        **dict.fromkeys(("label", "user", "item")),
        labels=labels,
        valid_fraction=0,
        test_fraction=0,
        features={"visits": Feature("counter", by=("shop",), half_life="inf")},
    )
    scaler = data.encoder.transforms.scalers["visits"]
    count, odds, spent, _ = (inputs_of(data, "train") * scaler.std + scaler.mean).T
    np.testing.assert_allclose(np.expm1(count), [0, 1, 2, 3], atol=1e-5)
    np.testing.assert_allclose(np.exp(odds), [1, 2.5 / 1.5, 1, 3.5 / 2.5], atol=1e-5)
    np.testing.assert_allclose(spent * scaler.spreads[1], [0, -10 / 4, -10 / 5, 0], atol=1e-5)


@pytest.mark.parametrize(
    ("settings", "words"),
    [
        ({"features": {"c": {"kind": "counter"}}}, "name the columns to count by"),
        ({"features": {"c": {"kind": "counter", "by": ("y",)}}}, "is the label's column"),
        ({"features": {"c": {"kind": "counter", "by": ("itme",)}}}, "item"),
        ({"features": {"c": {"kind": "counter", "by": ("item",), "half_life": 0}}}, "above 0"),
        ({"features": {"c": {"kind": "counter", "by": ("item",), "half_life": "soon"}}}, "6h"),
        ({"features": {"c": {"kind": "counter", "by": ("item",)}}, "negatives_kept": 0.5}, "sampl"),
        ({"label_delay": "-1h"}, "not a length of time"),
        ({"label_delay": "1h", "counters": "none"}, "would change nothing"),
        ({"label_delay": "1h", "time": None}, "needs a label and data.time"),
    ],
)
def test_what_cannot_be_counted_is_refused(tmp_path, settings, words):
    with pytest.raises(UserError, match=words):
        features = {name: Feature(**it) for name, it in settings.get("features", {}).items()}
        prepared(log_of(60), tmp_path / "log.csv", **settings | {"features": features})


@given(st.integers(0, 2**32), st.sampled_from([1, 20, 300, 20_000]), st.sampled_from([2, 50, 9000]))
def test_a_timeline_finds_the_events_before_a_moment(seed, count, spread):
    rng = np.random.default_rng(seed)
    (owners, asked), (times, moments) = rng.integers(spread, size=(2, 2, count))
    timeline = Timeline.of(owners, np.rec.fromarrays([times], [("time", "i8")]).view(np.ndarray))
    pairs = np.sort(owners * spread + times)
    starts, ends = timeline.before(asked, moments)
    wanted = pairs.searchsorted(asked * spread + moments) - pairs.searchsorted(asked * spread)
    assert np.array_equal(ends - starts, wanted)
    assert np.array_equal(timeline.owners() * spread + timeline.events["time"], pairs)
