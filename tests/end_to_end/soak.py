"""Disturb a run at seeded moments; it must end exactly as one that nobody disturbed.

    python -m tests.end_to_end.soak [--kills 30] [--seed 0] [--stream] [--store] [--loop]

SIGKILL goes to one rank, after which torchrun restarts the job, or to the whole job, which is then
launched again, perhaps on other ranks. Or a rank is stopped, or can write no more; with
`--store`, the S3 server is killed instead, and comes back. The calm run changes its ranks at the
same steps, since they decide the rounding. A kill takes about 15 s, nearly all in imports, so
pytest does not collect this.
"""

import argparse
import atexit
import contextlib
import io
import json
import os
import random
import shutil
import tempfile
import time
from itertools import groupby, pairwise
from pathlib import Path

import psutil
import pytest

from recsys.errors import UserError
from recsys.storage import Address
from tests.end_to_end import soak_loop
from tests.support.launches import Launch, last_step
from tests.support.ranks import run_ranks
from tests.support.runs import assert_same_end, lines_of, run, steps_saved, write_log
from tests.support.s3_server import Server

STEPS_BETWEEN_KILLS = 30
FAULTS = ("killed rank", "stopped rank", "full disk", "resize", "killed job", "killed rank")
_OF_THE_JOB = ("resize", "killed job")
SETTINGS = (
    *("optimizer=ensemble_rowwise_adagrad", "optimizer.step_mode=nesterov", "sharding=row_wise"),
    *("tables.item.optimizer=adam", "tables.item.placement.state=disk", "model.norm=batch"),
    *("schedule=cosine", "schedule.warmup_steps=20", "trainer.log_every=2"),
    *("trainer.eval_every=25", "checkpoint.every=7", "checkpoint.keep=2", "hang_seconds=10"),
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


def drafts(folder):
    """Checkpoints that are being written or deleted."""
    if isinstance(folder, Address):
        steps = (folder / "checkpoints").iterdir()
        return [it for it in steps if not (it / "manifest.json").exists()]
    return list(folder.glob("checkpoints/.partial-*"))


def owner(folder):
    """Changes whenever a job takes the run folder."""
    return (folder / ".owner").read_text() if (folder / ".owner").exists() else ""


def strike_the_store(server, pick):
    server.kill()
    time.sleep(5 * pick.random())
    server.start()


def disturb(job, folder, step, fault, pick, server):
    """Wait for the next start of the ranks, then strike at a moment that `pick` chooses."""
    moment = pick.choice(["step", "step", "save", "save", "save", "start"])
    victim, delay = pick.random(), pick.random()
    earlier = owner(folder)
    job.wait_until(lambda: owner(folder) != earlier)
    ranks = job.ranks()
    victim = ranks[int(victim * len(ranks))]
    if moment != "start":
        job.wait_until(lambda: last_step(folder) >= step)
    if moment == "save":
        job.wait_until(lambda: drafts(folder), pause=0.0005)
    time.sleep(delay * {"start": 0.3, "step": 0.05, "save": 0.01}[moment])
    if server and fault == "full disk":
        strike_the_store(server, pick)
        # It must outlive that, and then makes way for the next fault.
        reached = last_step(folder)
        job.wait_until(lambda: last_step(folder) > reached + 7)
        assert job.ranks() == ranks, job.log.read_text()[-4000:]
        job.kill(victim)
    elif fault == "full disk":
        victim.rlimit(psutil.RLIMIT_FSIZE, (500, 500))
    elif fault == "stopped rank" and len(ranks) > 1:
        victim.suspend()
    else:
        job.kill(*([*ranks, job.launcher] if fault in _OF_THE_JOB else [victim]))
    if fault not in _OF_THE_JOB:
        job.wait_until(lambda: not victim.is_running())
    return moment


def run_disturbed(settings, root, folder, kills, pick, server):
    """Returns the number of ranks from each step on, and how many faults fell in a save."""
    sizes, done, half_written, ranks = {}, 0, 0, 2
    while not (folder / "summary.json").exists():
        sizes[max(steps_saved(folder), default=0)] = ranks
        options = ["--standalone", f"--nproc-per-node={ranks}", f"--max-restarts={kills}"]
        options.append("--shutdown-timeout=2")
        with Launch(root, options, [*settings, f"run_dir={folder}"]) as job:
            fault = None
            while done < kills and fault not in _OF_THE_JOB:
                fault, done = FAULTS[done] if done < len(FAULTS) else pick.choice(FAULTS), done + 1
                moment = disturb(job, folder, done * STEPS_BETWEEN_KILLS, fault, pick, server)
                # A kill during the start may still find the draft that the kill before it left.
                torn = moment != "start" and bool(drafts(folder))
                half_written += torn
                name = "killed store" if server and fault == "full disk" else fault
                print(
                    f"{done:3}. {name}, on {ranks} ranks, in a {moment}, after step "
                    f"{last_step(folder)}{', leaving a partial checkpoint' * torn}",
                    flush=True,
                )
            if fault == "resize":
                ranks = pick.choice([size for size in (1, 2, 3) if size != ranks])
            if fault not in _OF_THE_JOB:
                assert job.status() == 0, job.log.read_text()[-4000:]
    assert done == kills
    return sizes, half_written


def _until(settings, folder, step):
    with contextlib.redirect_stdout(io.StringIO()):
        end = run(settings, folder, signal_at=step)
    assert not isinstance(end, UserError), end


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--kills", type=int, default=30)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--stream", action="store_true", help="on files, in tables that evict")
    parser.add_argument("--store", action="store_true", help="with the run and the cache in S3")
    parser.add_argument("--loop", action="store_true", help="from a server to a stream, and back")
    arguments = parser.parse_args()
    if arguments.loop and (arguments.stream or arguments.store):
        parser.error("--loop goes alone")
    root = Path(tempfile.mkdtemp(prefix="recsys-soak-"))
    os.environ.update(RECSYS_CACHE_DIR=str(root / "cache"), OMP_NUM_THREADS="1")
    os.sched_setaffinity(0, sorted(os.sched_getaffinity(0))[:2])  # So each rank has one thread.
    print(f"Working in {root}", flush=True)
    if arguments.loop:
        soak_loop.soak(root, arguments.kills, random.Random(arguments.seed))
        shutil.rmtree(root)
        return
    steps = STEPS_BETWEEN_KILLS * (arguments.kills + 3)
    settings = [*write_log(root / "log.csv", rows=1000), *SETTINGS, f"trainer.max_steps={steps}"]
    if arguments.stream:
        settings += stream_settings(root / "stream", steps)
        settings = list({it.partition("=")[0]: it for it in settings}.values())
    calm, killed = root / "calm", root / "killed"
    pick = random.Random(arguments.seed)
    if server := arguments.store and Server(root):
        server.start()
        atexit.register(server.kill)
        os.environ.update(server.environment, TMPDIR=str(root))
        killed = server.bucket() / "killed"
        os.environ["RECSYS_CACHE_DIR"] = str(killed.with_name("cache"))
    sizes, half_written = run_disturbed(settings, root, killed, arguments.kills, pick, server)
    os.environ["RECSYS_CACHE_DIR"] = str(root / "cache")
    changes = [next(its) for _, its in groupby(sizes.items(), key=lambda item: item[1])]
    for (_, ranks), (stop, _) in pairwise([*changes, (None, None)]):
        run_ranks(ranks, _until, settings, calm, stop, deadline=3600)

    assert half_written, "no kill fell in a save"
    assert_same_end(killed, calm)
    # A validation at the step of a resize may have been on the ranks before it, or on those after.
    for ours, theirs in zip(lines_of(killed), lines_of(calm), strict=True):
        if "valid" in ours and ours["step"] in sizes:
            assert ours["valid"] == pytest.approx(theirs["valid"], rel=1e-4)
        else:
            assert ours == theirs
    ours, theirs = (json.loads((it / "summary.json").read_text()) for it in (killed, calm))
    own = ("progressive", "growing") * arguments.stream
    assert all(ours[key] == theirs[key] for key in ("steps", "best_step", "test", *own))
    assert all(table["evictions"] for table in ours.get("growing", {}).values())
    assert not drafts(killed) and not list((killed / "checkpoints").rglob("damaged-*"))
    print(
        f"After {arguments.kills} faults, {half_written} of them in saves, and {len(changes) - 1} "
        "resizes, the weights, optimizer state and test metrics equal the calm run's, bit for bit."
    )
    if server:
        server.kill()
    shutil.rmtree(root)


if __name__ == "__main__":
    main()
