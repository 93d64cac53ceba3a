"""How fit each kind of refit leaves a model for the period that follows its log.

The figure is HR@10 of the next interactions, which no run reads. `--period earlier` ends the log
sooner, and is the one to choose settings on. Set RECSYS_DATA_DIR for `--log movietweetings`.
"""

import argparse
import contextlib
import io
import os
import shutil
import tempfile
from dataclasses import replace
from pathlib import Path
from typing import Any
from unittest.mock import patch

import numpy as np
import pandas as pd

import recsys
from recsys.app import refit, training
from recsys.app.scoring import export
from recsys.config import Config
from recsys.optim import Schedule

MODELS = {
    "sasrec": ["model=sasrec", "model.layers=1", "embedding_dim=32"],
    "two_tower": ["model=two_tower", "model.negatives=256"],
    "ranker": ["data.negatives=4"],
}
FALLING = Schedule("polynomial", power=1.0)
REFITS = {
    "shuffled, falling": ("shuffled", FALLING),
    "oldest first, falling": ("time", FALLING),
    "oldest first, constant": ("time", Schedule()),
}
HOUR, TOPICS, MEASURED = 3600, 8, 1000


def news(seed: int, hours: int = 24) -> pd.DataFrame:
    """Articles appear and fade within hours. A session mostly keeps to its reader's topic."""
    rng, articles, sessions = np.random.default_rng(seed), 15 * (hours + 6), 500 * hours
    born, topics = rng.uniform(-6, hours, articles) * HOUR, rng.integers(TOPICS, size=articles)
    appeal, rows = rng.lognormal(size=articles), []
    for time, user in zip(
        rng.uniform(0, hours * HOUR, sessions), rng.integers(3000, size=sessions), strict=True
    ):
        topic = user % TOPICS if rng.random() < 0.6 else rng.integers(TOPICS)
        odds = appeal * (born < time) * np.exp(-abs(time - born) / (2 * HOUR))
        odds *= np.where(topics == topic, 8, 1)
        for item in rng.choice(articles, min(rng.geometric(0.4), 10), False, odds / odds.sum()):
            rows.append((f"u{user}", f"a{item}", 1_700_000_000 + int(time)))
            time += rng.uniform(10, 120)
    return pd.DataFrame(rows, columns=["user", "item", "time"]).sort_values("time", kind="stable")


def movietweetings(seed: int) -> pd.DataFrame:
    """The last 40,000 ratings, as interactions."""
    text = Path(os.environ["RECSYS_DATA_DIR"], "movietweetings/ratings.dat").read_text()
    cells = (line.split("::") for line in text.splitlines())
    rows = [(f"u{user}", f"m{movie}", int(time)) for user, movie, _, time in cells]
    log = pd.DataFrame(rows, columns=["user", "item", "time"])
    return log.sort_values("time", kind="stable")[-40_000:]


def hit_rate(model: str, past: pd.DataFrame, future: pd.DataFrame) -> float:
    """Of the export. A ranker orders the 200 items that are the most popular of late."""
    scorer, hits = recsys.Scorer.load("export"), 0
    lately = past["item"][-len(past) // 5 :].value_counts().index[:200].to_numpy()
    events = {user: its.to_numpy().tolist() for user, its in past.groupby("user")[["item", "time"]]}
    for user, item, time in future.itertuples(index=False):
        own, context = events.setdefault(user, []), {"user": user, "time": time}
        seen = [it for it, _ in own]
        if model == "ranker":
            ranked = lately[np.argsort(-scorer.score({"item": lately.tolist()}, context=context))]
        else:
            given = {"history": seen, "history_times": [it for _, it in own]}
            context = context | given if model == "sasrec" else {"user": user}
            ranked = scorer.recommend(context, top_k=10 + len(seen))["item"].to_pylist()
        hits += item in [it for it in ranked if it not in seen][:10]
        own.append([item, time])
    return hits / len(future)


def refitted(settings: list[str], order: Any, schedule: Schedule) -> None:
    """Train, or go on with the run that is there, and export it after this kind of refit."""

    def changed(config: Config, epochs: float, share: float) -> Config:
        config = refit.refit_config(config, epochs, share)
        return replace(config, schedule=schedule, trainer=replace(config.trainer, order=order))

    for folder in ("run/refit", "export"):
        shutil.rmtree(folder, ignore_errors=True)
    with patch.object(training, "refit_config", changed), contextlib.redirect_stdout(io.StringIO()):
        recsys.train(settings)
        export("run", "export")


def main() -> None:
    flags = argparse.ArgumentParser(description=__doc__)
    flags.add_argument("--log", choices=("news", "movietweetings"), default="news")
    flags.add_argument("--period", choices=("earlier", "last"), default="last")
    flags.add_argument("--models", nargs="+", choices=MODELS, default=list(MODELS))
    flags.add_argument("--seeds", type=int, default=3)
    flags.add_argument("settings", nargs="*", help="more settings for each run")
    given = flags.parse_args()
    for model in given.models:
        found: dict[str, list[float]] = {name: [] for name in REFITS}
        for seed in range(given.seeds):
            log = {"news": news, "movietweetings": movietweetings}[given.log](seed)
            end = len(log) - MEASURED * (1 if given.period == "last" else 5)
            past, future = log[:end], log[end : end + MEASURED]
            settings = ["data=file", "data.path=past.csv", "data.split=time", "run_dir=run"]
            settings += [*(f"data.{it}={it}" for it in log.columns), f"seed={seed}", *MODELS[model]]
            with tempfile.TemporaryDirectory() as scratch, contextlib.chdir(scratch):
                past.to_csv("past.csv", index=False)
                for name, choices in REFITS.items():
                    refitted([*settings, *given.settings], *choices)
                    found[name].append(hit_rate(model, past, future))
        for name, rates in found.items():
            spread = f"{min(rates):.3f} to {max(rates):.3f}"
            print(f"{model:10} {name:24} {np.mean(rates):.3f} ({spread})", flush=True)


if __name__ == "__main__":
    main()
