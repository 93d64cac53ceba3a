"""Latency, start-up and memory of serving, beside ONNX Runtime alone on the same graph.

python -m benchmarks.serving.latency [--only scorer candidates events vocabulary retrieval http ...]
"""

import json
import os
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from itertools import product
from pathlib import Path
from typing import Any

import numpy as np

from benchmarks import harness
from benchmarks.serving import http_load, shop_log
from benchmarks.serving.scorer_process import median_seconds
from recsys import Scorer
from recsys.serving.onnx_runner import OUTPUTS, Graph
from recsys.serving.served import Served

ROOT = Path(__file__).parents[2]
PARTS = ("scorer", "candidates", "events", "vocabulary", "retrieval", "http", "replacing")
CASES = {"dcn_v2": 1, "din": 200}
"""Each model's rows in a request."""
Table = list[dict[str, Any]]


class Bench:
    def __init__(self, folder: Path, quick: bool, rounds: int) -> None:
        self.folder, self.quick, self.rounds = folder, quick, rounds
        self.rows, self.users, self.items = (3000, 50, 300) if quick else (300_000, 5000, 20_000)
        self.settings = shop_log.write_shop(
            folder / "shop", self.rows, self.users, self.items, True
        )
        own = {"PYTHONPATH": str(ROOT), "RECSYS_CACHE_DIR": str(folder / "cache")}
        self._environment = os.environ | own | {"PYTHONDONTWRITEBYTECODE": ""}

    def command(self, *arguments: str) -> str:
        """What `recsys` printed."""
        command, env = [sys.executable, "-m", "recsys", *arguments], self._environment
        done = subprocess.run(command, cwd=self.folder, env=env, capture_output=True, text=True)
        if done.returncode:
            raise RuntimeError(done.stderr)
        return done.stdout

    def export(self, model: str) -> Path:
        if not (folder := self.folder / f"{model}-export").exists():
            settings = [*self.settings, f"model={model}", "trainer.max_steps=50"]
            self.command("train", *settings, f"run_dir={model}", f"export.path={folder}")
        return folder

    def bodies(self, model: str) -> Table:
        count = 5 if self.quick else 200 if CASES[model] == 1 else 50
        return shop_log.requests(count, CASES[model], self.users, self.items)

    @contextmanager
    def side(self, export: Path, arguments: list[Any]) -> Iterator["Side"]:
        (file := self.folder / "requests.json").write_text(json.dumps(arguments))
        command = [
            sys.executable,
            "-P",
            f"{ROOT}/benchmarks/serving/scorer_process.py",
            str(export),
            str(file),
        ]
        start = time.perf_counter()
        pipes: Any = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
        with subprocess.Popen(command, env=self._environment, **pipes) as process:
            yield Side(process, start)


class Side:
    def __init__(self, process: Any, start: float) -> None:
        self._process = process
        self.first_scores = json.loads(process.stdout.readline())
        self.start_up = time.perf_counter() - start
        self.seconds: list[float] = []

    def take_turn(self) -> None:
        print(file=self._process.stdin, flush=True)
        seconds, self.megabytes = json.loads(self._process.stdout.readline())
        self.seconds.append(seconds)


def scorer(bench: Bench) -> Table:
    table = []
    for model in CASES:
        bodies, export = bench.bodies(model), bench.export(model)
        columns, shared = ([shop_log.as_columns(it, how) for it in bodies] for how in (False, True))
        starts = []
        for _ in range(1 + min(bench.rounds, 5)):  # The first fills the cache of bytecode.
            with bench.side(export, columns) as side:
                starts.append(side.start_up)
        with bench.side(export, columns) as plain, bench.side(export, shared) as with_context:
            np.testing.assert_allclose(with_context.first_scores, plain.first_scores, atol=1e-5)
            for side in [plain, with_context] * bench.rounds:
                side.take_turn()
        table.append(
            {
                "model": model,
                "rows": CASES[model],
                "ms": harness.milliseconds(plain.seconds, 1),
                "context_ms": harness.milliseconds(with_context.seconds, 1),
                "onnx_ms": 1e3 * _bare_graph(export, columns),
                "start_s": float(np.median(starts[1:])),
                "mb": plain.megabytes,
            }
        )
    return table


def _bare_graph(export: Path, arguments: list[Any]) -> float:
    served = Served.open(export)
    graph = served.runner
    assert isinstance(graph, Graph)
    inputs = [graph.inputs(next(served.encoder.read(it[0])).rows) for it in arguments]
    return median_seconds(lambda given: graph.session.run(OUTPUTS, given), 5 * inputs)


def candidates(bench: Bench) -> Table:
    """CPU time for rows whose context holds the user, the time and a history of 50.

    `first_ms` is of the first pass over the requests, in which most items are new to the scorer.
    """
    table = []
    for model, rows in product(CASES, (200,) if bench.quick else (1, 200, 500)):
        bodies = shop_log.requests(5 if bench.quick else 50, rows, bench.users, bench.items)
        bodies, export = shop_log.with_histories(bodies, bench.items), bench.export(model)
        arguments = [shop_log.as_columns(body, shared=True) for body in bodies]
        scorer = Scorer.load(export)
        first, *later = (
            median_seconds(lambda it, by=scorer: by.score(*it), arguments, time.thread_time)  # type: ignore[misc]
            for _ in range(1 + bench.rounds)
        )
        row = {"first_ms": 1e3 * first, "ms": harness.milliseconds(later, 1)}
        served = http_load.latency(export, bodies, 1, 0.2 if bench.quick else 3)
        table.append({"model": model, "rows": rows, **row, "http_ms": served["cpu_ms"]})
    return table


def events(bench: Bench) -> Table:
    """CPU time, with counters: of one row's score, and of a worker that takes batches of 100."""
    export, count = bench.export("dcn_v2"), 5 if bench.quick else 1000
    batches = shop_log.events(count, 100, bench.rows, bench.users, bench.items)
    rows = [shop_log.as_columns(body, shared=False) for body in bench.bodies("dcn_v2")]
    served = Served.open(export)
    assert served.encoder.transforms.state.counters

    def milliseconds() -> float:
        def one_pass() -> float:
            return median_seconds(lambda it: served.score(*it), rows, time.thread_time)

        return harness.milliseconds([one_pass() for _ in range(bench.rounds)], 1)

    row: dict[str, Any] = {"row_ms": milliseconds()}
    for batch in batches:
        served.observe(batch["rows"])
    row["row_after_events_ms"] = milliseconds()
    return [row | http_load.posting(export, batches, bench.folder / "events")]


def vocabulary(bench: Bench) -> Table:
    """One row, whose user is drawn from all of them."""
    sizes = (100, 1000) if bench.quick else (10_000, 1_000_000, 10_000_000)
    sides = []
    with ExitStack() as stack:
        for users in sizes:
            name, rows = f"users-{users}", max(users, 3000)
            settings = shop_log.write_shop(
                bench.folder / f"{name}-log", rows, users, bench.items, False
            )
            bench.command("train", *settings, "trainer.max_steps=1", f"run_dir={name}")
            bench.command("export", name, f"{name}-export")
            bodies = shop_log.requests(5 if bench.quick else 5000, 1, users, bench.items)
            arguments = [shop_log.as_columns(body, shared=False) for body in bodies]
            sides.append(
                stack.enter_context(bench.side(bench.folder / f"{name}-export", arguments))
            )
        for side in sides * (1 + bench.rounds):
            side.take_turn()
    return [
        {
            "users": users,
            "first_ms": 1e3 * side.seconds[0],
            "again_ms": harness.milliseconds(side.seconds[1:], 1),
            "start_s": side.start_up,
        }
        for users, side in zip(sizes, sides, strict=True)
    ]


def retrieval(bench: Bench) -> Table:
    table = []
    for items in (1000,) if bench.quick else (20_000, 1_000_000):
        name = f"items-{items}"
        settings = shop_log.write_shop(
            bench.folder / f"{name}-log", bench.rows, bench.users, items, True
        )
        bench.command("train", *settings, "model=two_tower", "trainer.epochs=1", f"run_dir={name}")
        bench.command("export", name, f"{name}-export", "--faiss")
        users = [{"user": f"u{user}"} for user in range(min(bench.users, 200))]
        row: dict[str, Any] = {"items": items}
        lists = []
        for key, exact in (("exact_ms", True), ("faiss_ms", False)):
            served = Served.open(bench.folder / f"{name}-export", exact=exact)
            lists.append([served.recommend(user, 10).scores for user in users])
            row[key] = 1e3 * median_seconds(lambda user, it=served: it.recommend(user, 10), users)  # type: ignore[misc]
        exact_scores, found = np.array(lists)
        table.append(row | {"recall": float((found >= exact_scores[:, -1:]).mean())})
    return table


def http(bench: Bench) -> Table:
    seconds = 0.2 if bench.quick else 10
    return [
        {"model": model, "rows": CASES[model], "clients": clients, "workers": workers}
        | http_load.latency(bench.export(model), bench.bodies(model), clients, seconds, workers)
        for model in CASES
        for clients, workers in ((1, 1), (16, 1), (16, 2))
    ]


def replacing(bench: Bench) -> Table:
    requests, swaps = (200, 2) if bench.quick else (100_000, 20)
    exports, body = [bench.export(model) for model in CASES], bench.bodies("dcn_v2")[0]
    return [
        {"workers": workers} | http_load.replacements(exports, body, requests, swaps, workers)
        for workers in (1, 2)
    ]


def main() -> None:
    flags = harness.parser(__doc__, rounds=9)
    flags.add_argument("--only", nargs="+", choices=PARTS, default=PARTS)
    arguments = flags.parse_args()
    if arguments.device != "cpu":
        flags.error("serving runs on the CPU")
    results = {}
    with tempfile.TemporaryDirectory() as folder:
        bench = Bench(Path(folder), arguments.quick, arguments.rounds)
        for part in (scorer, candidates, events, vocabulary, retrieval, http, replacing):
            if part.__name__ in arguments.only:
                results[part.__name__] = part(bench)
                harness.print_table(part.__name__, results[part.__name__])
    if arguments.json:
        harness.print_json(results)


if __name__ == "__main__":
    main()
