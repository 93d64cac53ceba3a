"""`experiment=recommender` on four logs, beside its best stage and the simple recommenders.

Set RECSYS_DATA_DIR to the folder that holds the data sets, and give the peers an environment:

    python -m venv ../peers && ../peers/bin/pip install lightgbm implicit
    python -m benchmarks.peers.recommender ../peers/bin/python --runs recommenders
"""

import argparse
import contextlib
import io
import os
import tempfile
from pathlib import Path
from statistics import mean, pstdev
from typing import Any

import numpy as np
import torch

from benchmarks.harness import print_table
from benchmarks.peers.__main__ import result_of
from benchmarks.quality.recipes import summary_of
from recsys.app.recommending import Recommending, training_events, withheld_requests
from recsys.app.training import open_trainer
from recsys.config import compose
from recsys.data import Dataset, DataSettings, prepare
from recsys.data.settings import SPLITS
from recsys.recommender.recommender import CANDIDATES, FINAL, Recommender
from recsys.training.recommending.choosing import solved, tuned, windows_of
from recsys.training.recommending.ranking import Examples
from recsys.training.recommending.withholding import Withholding

LOGS = {
    "amazon-toys": "data=amazon_toys",
    "online-retail": "data=file data.path={}/online-retail data.user=CustomerID "
    "data.item=StockCode data.time=InvoiceDate data.infer=false",
    "movietweetings": "data=file data.path={}/movietweetings/ratings.dat data.ignore=[rating] "
    "data.columns=[user,movie,rating,time] data.user=user data.item=movie data.time=time",
    "ml-latest-small": "data=file data.path={}/ml-latest-small/ratings.csv data.user=userId "
    "data.item=movieId data.ignore=[rating,timestamp] data.split=random data.test_fraction=0.2 "
    "model.top_k=[20]",
}


def write_candidates(settings: list[str], folder: Path) -> None:
    """Those of `trending` and `covisitation`, with all that our ranker would read of them."""
    config = compose([*settings, "model=trending", f"run_dir={folder}/run"])
    with contextlib.redirect_stdout(io.StringIO()), open_trainer(config) as trainer:
        stage = Recommending.after(trainer, config)
        assert stage is not None
        valid, events = stage.requests["valid"], training_events(stage.data)
        withheld = withheld_requests(trainer, Withholding(stage.data.folder, "time"))
    names = ["trending", "covisitation"]
    retrievers = solved({it: tuned(it, {}, events, valid, 10) for it in names}, events)
    recommender = Recommender(retrievers, names, windows=windows_of(valid, events))
    for split, requests in (stage.requests | {"train": withheld.sample(20_000)}).items():
        if split in SPLITS and (found := Examples.of(recommender, requests, 10)):
            present = found.retrieved.any(2)
            shared = found.request.repeat_interleave(present.sum(1), 0)
            inputs = torch.cat([found.items[present].float(), shared], 1)
            np.savez(folder / f"{split}.npz", inputs=inputs, present=present, hits=found.gains)


def write_pairs(settings: list[str], folder: Path) -> None:
    """Each split's users and items."""
    data = compose([*settings, "model=two_tower"]).data
    assert isinstance(data, DataSettings)
    dataset = Dataset(prepare(data, progress=False))
    pairs: dict[str, Any] = {it: dataset.loader(it, 1).data.records["user_item"] for it in SPLITS}
    np.savez(folder / "pairs.npz", **pairs)


def peers(python: str, log: str, settings: list[str], folder: Path, seeds: range) -> dict[str, Any]:
    """The papers have those of amazon-toys."""
    sides: dict[str, list[str]] = {}
    if log == "ml-latest-small":
        write_pairs(settings, folder)
        sides = {it: ["implicit_side.py", it] for it in ("ALS", "EASE")}
    elif log != "amazon-toys":
        if not (folder / "train.npz").exists():
            write_candidates(settings, folder)
        sides = {"LambdaRank": ["lambdarank_side.py"]}
    return {
        name: [
            result_of(
                [python, str(Path(__file__).with_name(script)), str(folder), *more, str(seed)],
                folder / f"{name}-{seed}.json",
            )
            for seed in seeds
        ]
        for name, (script, *more) in sides.items()
    }


def row_of(side: str, results: list[dict[str, Any]]) -> dict[str, str]:
    row = {"side": side}
    for split in SPLITS[1:]:
        for name in (it for it in results[0][split] if "@" in it):
            values = [it[split][name] for it in results]
            row[f"{split} {name}"] = f"{mean(values):.4f} ± {pstdev(values):.4f}"
    return row


def main() -> None:
    flags = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    flags.add_argument("python", help="the interpreter that has LightGBM and implicit")
    flags.add_argument("--logs", nargs="+", choices=LOGS, default=list(LOGS))
    flags.add_argument("--seeds", type=int, default=3, help="how many, counting from 0")
    flags.add_argument("--runs", type=Path, help="keep the runs here, and reuse finished ones")
    flags.add_argument("--peers-only", action="store_true")
    given = flags.parse_args()
    for log in given.logs:
        settings, seeds = LOGS[log].format(os.environ["RECSYS_DATA_DIR"]), range(given.seeds)
        with tempfile.TemporaryDirectory() as scratch:
            (folder := (given.runs or Path(scratch)).resolve() / log).mkdir(
                parents=True, exist_ok=True
            )
            sides = peers(given.python, log, settings.split(), folder, seeds)
            arguments = f"experiment=recommender trainer.refit=false {settings}"
            runs = [summary_of(arguments, it, folder) for it in seeds if not given.peers_only]
        for stage in (it for it in (runs[0]["stages"]["test"] if runs else ()) if it != CANDIDATES):
            own = [{split: it["stages"][split][stage] for split in SPLITS[1:]} for it in runs]
            sides["the recommender" if stage == FINAL else f"our {stage} alone"] = own
        print_table(f"{log}: over {len(seeds)} seeds", [row_of(*it) for it in sides.items()])


if __name__ == "__main__":
    main()
