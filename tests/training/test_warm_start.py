import contextlib
import io
from unittest import mock

import pyarrow as pa
import pytest
import torch

from recsys import distributed
from recsys.app.training import open_trainer
from recsys.checkpoint.store import best_checkpoint
from recsys.data.encoder.encoder import Encoder
from recsys.errors import UserError
from recsys.training.trainer import Trainer
from tests.support.ranks import run_ranks
from tests.support.runs import assert_same_end, config_of, run, write_log

MODEL = (
    *("optimizer=adam", "tables.item.optimizer=ensemble_rowwise_adagrad"),
    *("tables.item.optimizer.step_ema=1", "tables.item.optimizer.step_swap=1"),
    *("tables.item.optimizer.step_mode=nesterov", "trainer.max_steps=7", "trainer.eval_every=100"),
)


def _state_before_training(settings, folder, *more):
    """The weights that evaluation sees at step 0, the stored pieces, and what was printed."""
    found = {}

    def look(step):
        tables = step.tables
        pieces = [(p.table, p.name, p.offsets, p.tensor.clone()) for p in tables.pieces()]
        for shard in tables.shards:
            offsets = (shard.row_start, shard.col_start)
            pieces.append((shard.table, "seen", offsets, shard.read(0, shard.rows).clone()))
        for table, name, offsets, tensor in (
            p for ps in distributed.gather_objects(pieces) for p in ps
        ):
            whole = found.setdefault(
                (table, name), torch.zeros(tables.shapes[table][: tensor.ndim])
            )
            box = tuple(slice(at, at + n) for at, n in zip(offsets, tensor.shape, strict=True))
            whole[box] = tensor.float()
        found.update({f"dense.{k}": v.clone() for k, v in tables.dense_state().items()})
        state = {key: it.boxes for key, it in step.optimizer.snapshot()[0].items()}
        found.update(step=tables.step, optimizer=state)

    with contextlib.redirect_stdout(io.StringIO()) as out:
        try:
            with open_trainer(config_of(settings, folder, *more)) as trainer:
                look(trainer.step)
        except UserError as error:
            print(error)
    return found, out.getvalue()


@pytest.fixture(scope="module")
def days(tmp_path_factory):
    """Monday's run, of ids 0 to 13, and the settings for Tuesday's log, of ids 4 to 17."""
    root = tmp_path_factory.mktemp("days")
    monday = [*write_log(root / "monday.csv", rows=300), *MODEL]
    run_ranks(2, run, monday, root / "monday", "sharding=row_wise")
    tuesday = [*write_log(root / "tuesday.csv", rows=300, first_id=4, seed=1), *MODEL]
    return monday, [*tuesday, f"init_from={root / 'monday'}"], root


def rows_of(run_folder, table, ids):
    vocabulary = Encoder.load(best_checkpoint(run_folder).encoder_folder).vocabulary(table)
    return vocabulary.rows_of(pa.array([f"id{i}" for i in ids])).tolist()


def _warm_and_cold(settings, root, *more):
    warm = _state_before_training(settings, root / "warm", *more)
    with mock.patch.object(Trainer, "warm_start", lambda self, *_: self.step.tables.initialise()):
        cold, _ = _state_before_training(settings, root / "cold", *more)
    run(settings, root / "warm", *more)
    return *warm, cold


@pytest.mark.parametrize(
    ("ranks", "more", "counts"),
    [
        (1, ["placement=disk"], "14 kept, 4 added, 0 dropped"),
        (
            3,
            ["tables.user.sharding=column_wise", "drop_ids_after=1"],
            "10 kept, 4 added, 4 dropped",
        ),
    ],
)
def test_known_ids_keep_their_vectors_and_new_ids_get_fresh_rows(
    days, tmp_path, ranks, more, counts
):
    monday, tuesday, root = days
    old, _ = run_ranks(1, _state_before_training, monday, root / "monday")[0]
    new, printed, cold = run_ranks(ranks, _warm_and_cold, tuesday, tmp_path, *more)[0]
    assert f"user: {counts}" in printed and f"item: {counts}" in printed
    for table, names in {"user": ("seen", "m", "v"), "item": ("seen", "v", "ema")}.items():
        then = [0, *rows_of(root / "monday", table, range(4, 14))]
        now = [0, *rows_of(tmp_path / "warm", table, range(4, 14))]
        added = rows_of(tmp_path / "warm", table, range(14, 18))
        assert min(then + now + added) >= 0
        for name in names:
            assert torch.equal(new[table, name][now], old[table, name][then])
            assert torch.equal(new[table, name][added], cold[table, name][added])
            assert not torch.equal(new[table, name][now], cold[table, name][now])
    assert new["step"] == 7 and new["optimizer"]
    for key in (key for key in old if key == "optimizer" or "dense." in key):
        torch.testing.assert_close(new[key], old[key], rtol=0, atol=0)


def _restart(settings, root):
    run(settings, root / "straight")
    run(settings, root / "broken", signal_at=3)
    run(settings, root / "broken")


def test_a_warm_started_run_continues_exactly(days, tmp_path):
    run_ranks(2, _restart, days[1], tmp_path)
    assert_same_end(tmp_path / "broken", tmp_path / "straight")
    assert best_checkpoint(tmp_path / "broken").values["table_step"] == 14


def _each_change(settings, root, changes):
    return [_state_before_training(settings, root / str(i), *c) for i, c in enumerate(changes)]


def test_what_cannot_be_carried_over_is_said(days, tmp_path):
    changes = [["dense_optimizer=sgd"], ["embedding_dim=4"], ["model.hidden=[4]"]]
    dense, width, model = run_ranks(1, _each_change, days[1], tmp_path, changes)[0]
    assert "starts afresh" in dense[1] and dense[0]["optimizer"] == {}
    assert "is 15 x 8" in width[1] and "19 x 4 here" in width[1]
    assert "needs the same dense model" in model[1]


def test_weights_survive_a_change_of_optimizer_to_or_from_the_ensemble(days, tmp_path):
    tuesday = days[1]
    changes = [[], ["optimizer=ensemble_rowwise_adagrad", "tables.item.optimizer.step_ema=7"]]
    changes += [["tables.item.frozen=true"]]
    (same, _), (other, said), (frozen, _) = run_ranks(1, _each_change, tuesday, tmp_path, changes)[
        0
    ]
    assert not torch.allclose(same["item", "weight"], same["item", "seen"]), "no row lags"
    torch.testing.assert_close(frozen["item", "seen"], same["item", "seen"])
    for table in ("user", "item"):
        torch.testing.assert_close(other[table, "seen"], same[table, "seen"])
        torch.testing.assert_close(other[table, "ema"], same[table, "seen"])
    assert torch.equal(other["item", "v"], same["item", "v"]) and not other["user", "v"].any()
    assert "state ema, v starts afresh" in said and "state ema starts afresh" in said
