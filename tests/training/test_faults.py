import contextlib
import io
import json
import os
import shutil
import signal
from pathlib import Path
from unittest import mock

import pytest
import torch

from recsys import distributed
from recsys.app.training import open_trainer
from recsys.checkpoint import save as saving
from recsys.checkpoint.store import best_checkpoint
from recsys.errors import UserError
from recsys.runs.run_dir import RunFolder, new_run_dir
from recsys.storage import AtomicWrite, atomic_write
from recsys.training.objectives.ranking import Ranking
from tests.support.ranks import run_ranks
from tests.support.runs import (
    assert_same_end,
    checkpoint_at,
    config_of,
    flip_a_bit,
    lines_of,
    run,
    steps_saved,
    tensors_of,
    write_log,
)
from tests.support.servers import until


def _straight_and_stopped(settings, root):
    return run(settings, root / "straight"), run(settings, root / "stopped", signal_at=7)


@pytest.fixture(scope="module")
def shared(tmp_path_factory):
    root = tmp_path_factory.mktemp("faults")
    settings = [*write_log(root / "log.csv"), "trainer.max_steps=12", "trainer.log_every=1"]
    run_ranks(2, _straight_and_stopped, settings, root)
    return settings, root


@pytest.fixture
def stopped(shared, tmp_path):
    """The settings, a run stopped at step 7 with checkpoints 5 and 7, and the unbroken run."""
    settings, root = shared
    return settings, shutil.copytree(root / "stopped", tmp_path / "run"), root / "straight"


def _run_and_listen(*arguments, **keywords):
    with contextlib.redirect_stderr(io.StringIO()) as said:
        return run(*arguments, **keywords), said.getvalue()


@pytest.mark.parametrize("file", ["rank-1.bin", "manifest.json", "encoder/*.json"])
def test_a_damaged_newest_checkpoint_is_named_kept_aside_and_passed_over(stopped, file):
    settings, folder, straight = stopped
    flip_a_bit(next(checkpoint_at(folder).folder.glob(file)))
    (_, said), _ = run_ranks(2, _run_and_listen, settings, folder)
    (aside,) = folder.glob("checkpoints/damaged-step-000000007-*")
    assert "step-000000007 is damaged" in said and aside.name in said
    assert_same_end(folder, straight)
    assert lines_of(folder) == lines_of(straight)


def test_a_run_with_no_good_checkpoint_is_refused_not_restarted(stopped):
    settings, folder, _ = stopped
    for path in folder.glob("checkpoints/*/rank-0.bin"):
        flip_a_bit(path)
    for end in run_ranks(2, run, settings, folder):
        assert isinstance(end, UserError) and "No checkpoint of this run can be loaded" in str(end)
    assert steps_saved(folder) == [5, 7]


def test_a_newer_format_is_refused_and_left_in_place(stopped):
    settings, folder, _ = stopped
    (checkpoint_at(folder).folder / "manifest.json").write_text('{"format": 99}')
    for end in run_ranks(2, run, settings, folder):
        assert "has format 99" in str(end)
    assert steps_saved(folder) == [5, 7]


def _fill_the_disk_of_rank_one(settings, folder):
    def data_file(draft, rank, real=saving.data_file):
        return Path("/dev/full") if rank == 1 else real(draft, rank)

    with mock.patch.object(saving, "data_file", data_file):
        failure = run(settings, folder, "checkpoint.keep=1")
    left = sorted(path.name for path in (folder / "checkpoints").iterdir())
    run(settings, folder)
    return str(failure), left


@pytest.mark.skipif(not Path("/dev/full").exists(), reason="needs a device that is always full")
def test_a_full_disk_leaves_the_previous_checkpoint_good(stopped):
    settings, folder, straight = stopped
    for message, left in run_ranks(2, _fill_the_disk_of_rank_one, settings, folder):
        assert "No space left on device" in message and "continues from step 7" in message
        assert left == ["step-000000005", "step-000000007"]
    assert_same_end(folder, straight)
    assert lines_of(folder) == lines_of(straight)


def _with_slow_saves(settings, folder, fail):
    """The save of step 8 can't finish before step 9 has been taken."""
    write, steps = saving.Saving._write_copies, []

    def slowly(self):
        if steps[-1] in (8, 9) and 8 not in steps_saved(folder):
            until(lambda: steps[-1] >= 9)
            if fail and distributed.rank() == 1:
                raise UserError("The disk is gone.")
        write(self)

    with (
        mock.patch.object(saving.Saving, "_write_copies", slowly),
        open_trainer(
            config_of(settings, folder, "checkpoint.every=8", "trainer.eval_every=10")
        ) as trainer,
    ):
        take = trainer.step.take

        def noting(number, *batches, **options):
            if number == 10 and fail:
                until(trainer._checkpoints.is_in_trouble)
            vote = take(number, *batches, **options)
            steps.append(number)
            return vote

        trainer.step.take = noting
        try:
            return trainer.fit()
        except UserError as error:
            return str(error), steps[-1]


def test_training_goes_on_while_a_checkpoint_of_exactly_its_step_is_written(stopped, tmp_path):
    settings, folder, _ = stopped
    waited = shutil.copytree(folder, tmp_path / "waited")
    run_ranks(2, _with_slow_saves, settings, folder, False)
    run_ranks(2, run, settings, waited, "trainer.max_steps=8", "checkpoint.buffer_gb=0")
    ours, theirs = (tensors_of(checkpoint_at(it, 8)) for it in (folder, waited))
    torch.testing.assert_close(ours, theirs, rtol=0, atol=0)


def test_a_save_that_fails_in_the_background_stops_the_next_step(stopped):
    settings, folder, _ = stopped
    for message, step in run_ranks(2, _with_slow_saves, settings, folder, True):
        assert "step 8 was not saved. The disk is gone." in message and step == 9
    assert sorted(it.name[-1] for it in (folder / "checkpoints").iterdir()) == ["5", "7"]


def test_a_job_that_has_been_taken_over_saves_nothing_more(stopped):
    settings, folder, _ = stopped
    with open_trainer(config_of(settings, folder)) as trainer:
        (mine,) = folder.glob(".run.lease-*")
        theirs = mine.rename(folder / ".run.lease-99")
        with pytest.raises(UserError, match="taken over by another job"):
            trainer.fit()
    assert steps_saved(folder) == [5, 7] and theirs.exists()


def test_what_a_kill_leaves_half_written_is_dropped(stopped):
    settings, folder, straight = stopped
    shutil.copytree(checkpoint_at(folder).folder, folder / "checkpoints" / ".partial-1")
    with (folder / "metrics.jsonl").open("a") as file:
        file.write('{"step": 8, "train": {"loss": 9}}\n{"step": 9, "tra')
    run_ranks(2, run, settings, folder)
    assert not list(folder.glob("checkpoints/.*"))
    assert lines_of(folder) == lines_of(straight)


def test_a_run_leaves_alone_what_another_command_is_writing_into_its_folder(stopped):
    _, folder, _ = stopped
    AtomicWrite.of(folder / "summary.json").path.touch()
    with atomic_write(folder / "scores.csv") as draft:
        draft.write_text("score")
        with RunFolder(folder):
            assert list(folder.glob(".partial-*")) == [draft]


def _interrupt_twice(settings, folder):
    """Once on the step before a validation, and once in the middle of that validation."""
    first = run(settings, folder, signal_at=10, number=signal.SIGINT)
    evaluate = Ranking.evaluate

    def signalled(*arguments):
        os.kill(os.getpid(), signal.SIGTERM)
        return evaluate(*arguments)

    with (
        mock.patch.object(Ranking, "evaluate", signalled),
        mock.patch("recsys.training.stopping.BATCHES_BETWEEN_VOTES", 1),
    ):
        second = run(settings, folder)
    progress = checkpoint_at(folder).progress
    distributed.gather_objects(None)
    run(settings, folder)
    return first.code, second.code, progress.step, progress.validated_step


def test_a_validation_that_a_signal_cut_off_is_made_up(stopped):
    settings, folder, straight = stopped
    assert run_ranks(2, _interrupt_twice, settings, folder) == [(130, 143, 10, 5)] * 2
    assert lines_of(folder) == lines_of(straight)
    assert best_checkpoint(folder).step == best_checkpoint(straight).step


def _spoil_the_loss_of_rank_one(settings, folder):
    loss = Ranking.loss

    def spoiled(self, module, batch):
        return loss(self, module, batch) * (torch.nan if distributed.rank() == 1 else 1.0)

    with (
        mock.patch.object(Ranking, "loss", spoiled),
        open_trainer(config_of(settings, folder)) as trainer,
    ):
        live = [piece.tensor for piece in trainer.step.tables.pieces()]
        before = [tensor.clone() for tensor in live]
        with pytest.raises(UserError) as end:
            trainer.fit()
        return end.value, all(map(torch.equal, before, live))


def test_a_non_finite_loss_stops_all_ranks_before_the_tables_change(stopped):
    settings, folder, _ = stopped
    for end, unchanged in run_ranks(2, _spoil_the_loss_of_rank_one, settings, folder):
        assert isinstance(end, UserError) and "The loss of step 8 is nan" in str(end)
        assert unchanged
    assert steps_saved(folder) == [5, 7]


def test_a_second_live_job_is_refused(stopped):
    settings, folder, _ = stopped
    with RunFolder(folder):
        for end in run_ranks(2, run, settings, folder):
            assert f"in use by another job (process {os.getpid()} " in str(end)
    with RunFolder(folder) as again:
        assert again.checkpoints.steps() == [5, 7]


def _enter(root):
    try:
        with RunFolder(root / str(distributed.rank())):
            return ""
    except UserError as error:
        return str(error)


def test_a_folder_that_the_ranks_do_not_share_is_refused(tmp_path):
    for message in run_ranks(2, _enter, tmp_path):
        assert "Rank 1" in message and "storage that all machines share" in message


def test_a_folder_of_other_files_is_not_overwritten(tmp_path):
    (tmp_path / "config.yaml").write_text("mine")
    with pytest.raises(UserError, match=r"would overwrite its config\.yaml"), RunFolder(tmp_path):
        pass
    assert [path.name for path in tmp_path.iterdir()] == ["config.yaml"]


def test_a_finished_run_whose_checkpoints_were_deleted_is_not_started_over(shared, tmp_path):
    folder = shutil.copytree(shared[1] / "straight", tmp_path / "run")
    shutil.rmtree(folder / "checkpoints")
    with pytest.raises(UserError, match=r"would overwrite its summary\.json"), RunFolder(folder):
        pass


def _two_folders(root):
    return new_run_dir(root, "a/b"), new_run_dir(root, "a/b")


def test_a_restart_finds_the_folders_of_its_first_attempt(tmp_path, monkeypatch):
    def attempt(job, number):
        (tmp_path / job).mkdir(exist_ok=True)
        error_file = tmp_path / job / f"attempt_{number}" / "0" / "error.json"
        monkeypatch.setenv("TORCHELASTIC_ERROR_FILE", str(error_file))
        first, second = run_ranks(2, _two_folders, tmp_path / "runs")
        assert first == second
        return first

    original = attempt("job", 0)
    assert attempt("job", 1) == original
    assert {*original, *attempt("another", 0)} == set((tmp_path / "runs").iterdir())
    assert len(list((tmp_path / "runs").iterdir())) == 4


def test_a_damaged_best_checkpoint_gives_way_to_the_best_that_is_left(shared, tmp_path):
    settings, root = shared
    folder = shutil.copytree(root / "straight", tmp_path / "run")
    last = checkpoint_at(folder)
    for validation, score in zip(last.progress.validations, (0.9, 0.8, 0.7), strict=True):
        validation.score = score
    last.write_manifest()
    flip_a_bit(checkpoint_at(folder, 5).folder / "rank-0.bin")
    (summary, said), _ = run_ranks(2, _run_and_listen, settings, folder)
    assert "step-000000005 is damaged" in said
    assert summary["best_step"] == best_checkpoint(folder).step == 10
    assert json.loads((folder / "summary.json").read_text()) == summary
