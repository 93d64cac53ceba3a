"""The soak's `--loop`: a client posts events to a server, whose files a stream trains on.

The stream publishes to the server, and all three are killed at random. Every event that was
acknowledged must be trained on once, and in the end the server must score as the run does.
"""

import itertools
import json
import multiprocessing
import time
from collections import Counter
from contextlib import ExitStack, suppress

import httpx
import numpy as np
import psutil
from pyarrow import csv

import recsys
from recsys.app.scoring import predict
from recsys.checkpoint.id_maps import trained_encoder
from tests.support.launches import Launch, last_step
from tests.support.runs import checkpoint_at
from tests.support.servers import serving, until

START, FIRST_EVENTS, EVENTS_A_POST = 1_700_000_000, 400, 5


def event(number):
    """Its time tells it from all others."""
    user, item, luck = np.random.default_rng(number).integers([40, 25, 5]).tolist()
    row = {"user": f"u{user + number // 200}", "item": f"i{item + number // 500}"}
    return row | {"when": START + number, "y": (item + (luck == 0)) % 2}


def numbers_in(file):
    return [int(it) for it in file.read_text().split()]


def post(root):
    """Post events for ever, none twice, and note the first number of each acknowledged batch."""
    tried = numbers_in(root / "tried")
    for first in itertools.count(max(tried) + EVENTS_A_POST, EVENTS_A_POST):
        time.sleep(0.1)
        with (root / "tried").open("a") as file:
            print(first, file=file)
        rows = [event(first + it) for it in range(EVENTS_A_POST)]
        with suppress(httpx.TransportError, FileNotFoundError):
            url = f"{(root / 'url').read_text()}/events"
            httpx.post(url, json={"rows": rows}, timeout=60, verify=False).raise_for_status()
            with (root / "acknowledged").open("a") as file:
                print(first, file=file)


class Loop:
    """The three parties. Each method kills one, if it runs, and starts it again."""

    def __init__(self, root, settings, pick, stack):
        self.root, self.settings, self.pick, self.stack = root, settings, pick, stack
        self.poster = self.served = self.job = None

    def client(self):
        self.stop_posting()
        self.poster = multiprocessing.get_context("spawn").Process(target=post, args=(self.root,))
        self.poster.start()

    def stop_posting(self):
        if self.poster:
            assert self.poster.is_alive(), "the server has refused a batch"
            self.poster.kill()
            self.poster.join()
        self.poster = None

    def server(self):
        if self.served:
            (self.root / "url").unlink()  # Its port may go to another program.
            main = psutil.Process(self.served.process.pid)
            for process in (*main.children(recursive=True), main):
                with suppress(psutil.NoSuchProcess):
                    process.kill()
        flags = "--events", self.root / "events", "--workers", 2, "--watch-seconds", 0.2
        self.served = self.stack.enter_context(serving(self.root / "live", *flags))
        (self.root / "url.tmp").write_text(str(self.served.base_url).rstrip("/"))
        (self.root / "url.tmp").rename(self.root / "url")

    def stream(self):
        if self.job:
            self.job.kill()
        options = ["--standalone", f"--nproc-per-node={self.pick.choice([1, 2])}"]
        job = Launch(self.root, options, [*self.settings, "data.follow=true"])
        self.job = self.stack.enter_context(job)

    def wait_for_progress(self):
        """Until an event has been acknowledged, and the stream has taken a step."""
        acknowledged, run = self.root / "acknowledged", self.root / "run"
        size, step = acknowledged.stat().st_size, last_step(run)
        self.job.wait_until(lambda: acknowledged.stat().st_size > size and last_step(run) > step)


def soak(root, kills, pick):
    run, folder = root / "run", root / "events"
    folder.mkdir()
    lines = (json.dumps(event(it)) + "\n" for it in range(FIRST_EVENTS))
    (folder / "0.jsonl").write_text("".join(lines))
    (root / "tried").write_text(f"{FIRST_EVENTS}\n")
    (root / "acknowledged").touch()
    settings = [
        *("data=file", f"data.path={folder}", "data.stream=true", "data.label=y", "data.user=user"),
        *("data.item=item", "data.time=when", "data.features.before.kind=history", "device=cpu"),
        *("model.hidden=[8]", "trainer.batch_size=16", "trainer.log_every=1", "checkpoint.every=7"),
        *("export.every=3", "export.full_every=20", f"export.path={root}/live", f"run_dir={run}"),
    ]
    recsys.train(settings)
    with ExitStack() as stack:
        loop = Loop(root, settings, pick, stack)
        stack.callback(lambda: loop.poster and loop.poster.kill())
        for start in (parties := [loop.server, loop.stream, loop.client]):
            start()
        for number in range(kills):
            loop.wait_for_progress()
            time.sleep(3 * pick.random())
            party = parties[number] if number < len(parties) else pick.choice(parties)
            print(
                f"{number + 1:3}. killed {party.__name__}, after step {last_step(run)}", flush=True
            )
            party()
        loop.wait_for_progress()
        loop.stop_posting()
        until(lambda: not any(it.stat().st_size for it in (folder / ".open").iterdir()))
        loop.job.kill()
        summary = recsys.train(settings)

        times = trained_encoder(checkpoint_at(run)).transforms.state.events.events["time"]
        trained = Counter((times // 10**6 - START).tolist())
        acknowledged = {
            it + n for it in numbers_in(root / "acknowledged") for n in range(EVENTS_A_POST)
        }
        assert set(trained.values()) == {1} and summary["progressive"]["rows"] == len(trained)
        assert acknowledged <= trained.keys()

        rows = [event(it) | {"when": START + max(trained) + 1} for it in sorted(trained)[-200:]]
        (root / "rows.jsonl").write_text("".join(json.dumps(it) + "\n" for it in rows))
        predict(run, root / "rows.jsonl", root / "scores.csv", device="cpu")
        wanted = csv.read_csv(root / "scores.csv")["score"].to_numpy()

        def agrees():
            scores = loop.served.answer("/score", rows=rows)["scores"]
            return np.allclose(np.ravel(scores), wanted, atol=1e-4)

        until(lambda: all(agrees() for _ in range(10)))
    print(
        f"After {kills} kills, each of {len(acknowledged):,} acknowledged events was trained on "
        "once, and the server scores as the run does."
    )
