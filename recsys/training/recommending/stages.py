"""A recommender's figures: its final list beside each stage alone."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from recsys.data.schema_inference.describe import aligned
from recsys.durations import spelled
from recsys.metrics.formulas import MISS
from recsys.recommender.recommender import CANDIDATES, Recommender, merged
from recsys.runs.record import baseline_of
from recsys.training.objectives.requests import Requests

Stages = dict[str, dict[str, float]]


def measure_stages(recommender: Recommender, requests: Requests, top_k: Sequence[int]) -> Stages:
    """`coverage` is the share of the catalog in any list of the first k. All ranks must call."""
    found = {}
    for name, lists in requests.lists(recommender, max(top_k)).items():
        places, k = requests.places(lists), top_k[0]
        if name == CANDIDATES:
            recall = requests.metrics(np.where(places < MISS, 0, MISS), [1])["recall@1"].mean()
            found[name] = {"recall": float(recall), "items": float(np.mean([*map(len, lists)]))}
        else:
            found[name] = {n: float(it.mean()) for n, it in requests.metrics(places, top_k).items()}
            found[name]["coverage"] = len(merged([it[:k] for it in lists])) / requests.past.items
    return found


def stage_table(split: str, stages: Stages, metrics: Mapping[str, Any]) -> str:
    """With the baseline among `metrics`."""
    lists = {name: its for name, its in stages.items() if name != CANDIDATES}
    names, (prefix, baseline) = list(next(iter(lists.values()))), baseline_of(metrics)
    lists[baseline] = {it: metrics[prefix + it] for it in names if prefix + it in metrics}
    rows = [
        [name, *(f"{it:.4f}" for it in its.values()), ""][: 1 + len(names)]
        for name, its in lists.items()
    ]
    lines = aligned([[split, *names], *rows])
    if held := stages.get(CANDIDATES):
        lines.append(
            f"  {held['items']:.0f} candidates a request have a recall of {held['recall']:.4f}."
        )
    return "\n".join(lines)


def what_was_chosen(recommender: Recommender) -> str:
    """A sentence on its stages, and a line for each retriever's settings."""
    stages, tried = recommender.stages, recommender.facts["tried"]
    text = f"a ranker orders the candidates of {', '.join(stages)}" if recommender.ranker else ""
    text = text or f"{stages[0]} alone makes the list"
    left_out = [it for it in tried if it not in stages]
    left_out += ["the ranker"] * (len(tried) > 1 and not recommender.ranker)
    lines = [
        f"Recommender: {text}." + f" No help on validation: {', '.join(left_out)}." * bool(left_out)
    ]
    for name, its in recommender.settings().items():
        keys = recommender.retrievers[name].choices
        told = (f"{it}={spelled(its[it]) if it == 'half_life' else f'{its[it]:g}'}" for it in keys)
        lines.append(f"  {name}: {' '.join(told)}")
    return "\n".join(lines)
