"""Kill a run at 30 seeded moments; it must end exactly as the run that nobody disturbed.

    python -m tests.soak [--kills 30] [--seed 0] [--ranks 2] [--stream]

SIGKILL goes to one rank, after which torchrun restarts the job, or to the whole job, which is then
launched again. It takes several minutes, nearly all in imports, so pytest does not collect it.
"""

import argparse
import json
import os
import random
import shutil
import tempfile
import time
from pathlib import Path

from tests.training.launches import Launch, last_step
from tests.training.runs import assert_same_end, lines_of, write_log

STEPS_BETWEEN_KILLS = 30
SETTINGS = (
    *("optimizer=ensemble_rowwise_adagrad", "optimizer.step_mode=nesterov", "sharding=row_wise"),
    *("tables.item.optimizer=adam", "tables.item.placement.state=disk", "model.norm=batch"),
    *("schedule=cosine", "schedule.warmup_steps=20", "trainer.log_every=2"),
    *("trainer.eval_every=25", "checkpoint.every=7", "checkpoint.keep=2"),
)


def stream_settings(folder, steps):
    """Files of uneven sizes, whose ids drift, with rows for at least so many steps."""
    folder.mkdir()
    for number in range(steps // 8):
        write_log(
            folder / f"{number}.csv", rows=130 + number % 50, first_id=3 * number, seed=number
        )
    write_log(folder.with_name("test.csv"), first_id=3 * steps // 9)
    return [
        *(f"data.path={folder}", f"data.test_path={folder.with_name('test.csv')}"),
        *("data.stream=true", "data.shuffle_rows=50", "tables.*.capacity=16", "export.every=40"),
        *("tables.user.admit_after=3", "tables.item.evict=lfu"),
    ]


def drafts(run):
    """Checkpoints that are being written or deleted."""
    return list(run.glob("checkpoints/.partial-*"))


def owner(run):
    """Changes whenever a job takes the run folder."""
    return (run / ".owner").read_text() if (run / ".owner").exists() else ""


def kill_once(job, run, step, pick):
    """Wait for the next start of the ranks, then kill at a moment that `pick` chooses."""
    moment = pick.choice(["step", "step", "save", "save", "save", "start"])
    whole, victim, delay = pick.random() < 0.5, pick.random(), pick.random()
    earlier = owner(run)
    job.wait_until(lambda: owner(run) != earlier)
    ranks = job.ranks()
    if moment != "start":
        job.wait_until(lambda: last_step(run) >= step)
    if moment == "save":
        job.wait_until(lambda: drafts(run), pause=0.0005)
    time.sleep(delay * {"start": 0.3, "step": 0.05, "save": 0.01}[moment])
    job.kill(*([*ranks, job.launcher] if whole else [ranks[int(victim * len(ranks))]]))
    return moment, whole


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--kills", type=int, default=30)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--ranks", type=int, default=2)
    parser.add_argument("--stream", action="store_true", help="on files, in tables that evict")
    arguments = parser.parse_args()
    root = Path(tempfile.mkdtemp(prefix="recsys-soak-"))
    os.environ["RECSYS_CACHE_DIR"] = str(root / "cache")
    print(f"Working in {root}", flush=True)
    steps = STEPS_BETWEEN_KILLS * (arguments.kills + 3)
    settings = [*write_log(root / "log.csv", rows=1000), *SETTINGS, f"trainer.max_steps={steps}"]
    if arguments.stream:
        settings += stream_settings(root / "stream", steps)
        settings = list({it.partition("=")[0]: it for it in settings}.values())
    options = ["--standalone", f"--nproc-per-node={arguments.ranks}"]
    calm, killed = root / "calm", root / "killed"
    with Launch(root, options, [*settings, f"run_dir={calm}"], "calm.log") as job:
        assert job.status() == 0, job.log.read_text()

    pick, kills, half_written = random.Random(arguments.seed), 0, 0
    options.append(f"--max-restarts={arguments.kills}")
    while not (killed / "summary.json").exists():
        with Launch(root, options, [*settings, f"run_dir={killed}"]) as job:
            whole = False
            while kills < arguments.kills and not whole:
                kills += 1
                moment, whole = kill_once(job, killed, kills * STEPS_BETWEEN_KILLS, pick)
                # A kill during the start may still find the draft that the kill before it left.
                torn = moment != "start" and bool(drafts(killed))
                half_written += torn
                print(
                    f"{kills:3}. {'the job' if whole else 'a rank'}, in a {moment}, after step "
                    f"{last_step(killed)}{', leaving a partial checkpoint' * torn}",
                    flush=True,
                )
            if not whole:
                assert job.status() == 0, job.log.read_text()[-4000:]

    assert kills == arguments.kills and half_written, "no kill fell in a save"
    assert_same_end(killed, calm)
    assert lines_of(killed) == lines_of(calm)
    ours, theirs = (json.loads((run / "summary.json").read_text()) for run in (killed, calm))
    own = ("progressive", "growing") if arguments.stream else ("valid",)
    assert all(ours[key] == theirs[key] for key in ("steps", "best_step", "test", *own))
    assert all(table["evictions"] for table in ours.get("growing", {}).values())
    assert not drafts(killed) and not list(killed.glob("checkpoints/damaged-*"))
    print(
        f"After {kills} kills, {half_written} of them in saves, the weights, optimizer state, "
        "metrics and summary equal the undisturbed run's, bit for bit."
    )
    shutil.rmtree(root)


if __name__ == "__main__":
    main()
