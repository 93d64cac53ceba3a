"""The sentences that a report starts with: what was trained on what, and against a baseline."""

from collections.abc import Iterator, Mapping
from typing import Any

from recsys.checkpoint.progress import REFIT
from recsys.durations import spelled
from recsys.runs.record import WINDOW, RunRecord, baseline_of


def what_was_trained(record: RunRecord) -> str:
    """Empty for a run that has no record of it."""
    if not (about := record.about):
        return ""
    rows = "a stream" if about["rows"] is None else _counted(about["rows"], "row")
    aim = "rank each user's items"
    if not about["retrieves"]:
        aim = f"predict {' and '.join(task['name'] for task in about['tasks'])}"
    kinds = {"id feature": about["ids"], "number": about["numbers"]}
    features = " and ".join(_counted(count, kind) for kind, count in kinds.items() if count)
    start = f", starting from {about['init_from']}" if about["init_from"] else ""
    data = f"{rows} of {about['data']}{start}"
    text = f"{about['model']} was trained on {data}, to {aim} from {features}."
    if chosen := record.summary.get("recommender"):
        stages = ", ".join(chosen["stages"])
        text += f" A ranker orders the candidates of {stages}." * chosen["ranker"]
        text += f" The list is that of {stages} alone." * (not chosen["ranker"])
    if refit := record.summary.get(REFIT):
        text += (
            f" It was then refitted on {_counted(refit['rows'], 'held-out row')}. Exports take "
            "those weights, and the figures here are from before."
        )
    return text


def against_a_baseline(record: RunRecord) -> list[str]:
    """One sentence for each task, on the last split that was measured."""
    split = next((it for it in ("test", "valid", "progressive") if record.summary.get(it)), None)
    if split is None:
        return []
    where = "Over the stream" if split == "progressive" else f"On the {split} split"
    margins = (
        record.slices.get("margins", {}) if record.slices.get("on") == f"the {split} split" else {}
    )
    tasks = record.about.get("tasks", ())
    return [f"{where}, {it}." for it in _comparisons(record.summary[split], margins, tasks)]


def _comparisons(
    metrics: Mapping[str, Any], margins: Mapping[str, Any], tasks: list[dict[str, Any]]
) -> Iterator[str]:
    def shown(name: str) -> str:
        margin = f" ±{margins[name]:.4f}" if margins.get(name) is not None else ""
        return f"{name} is {metrics[name]:.4f}{margin}"

    known = {name for name, value in metrics.items() if value is not None}
    prefix, baseline = baseline_of(metrics)[0], "the most popular items"
    if WINDOW in known:
        baseline = f"recent popularity (window: {spelled(metrics[WINDOW])}), event by event"
    for name in [it for it in metrics if prefix + it in known][:1]:
        yield f"{shown(name)}, against {metrics[prefix + name]:.4f} for {baseline}"
    for name in metrics:
        task, slash, metric = name.rpartition("/")
        if metric == "ne" and {name, auc := f"{task}{slash}auc"} <= known:
            yield (
                f"{shown(auc)}, against 0.5 for a guess, and the log loss is "
                f"{_beside(metrics[name])} that of giving every row the average rate"
            )
        spreads = [it["std"] for it in tasks if it["name"] == task or not slash]
        if metric == "rmse" and name in known and spreads and spreads[0]:
            yield (
                f"{shown(name)}: {_beside(metrics[name] / spreads[0])} the {spreads[0]:.4f} that "
                "predicting the mean has on the training rows"
            )


def _beside(ratio: float) -> str:
    return f"{abs(1 - ratio):.1%} {'below' if ratio <= 1 else 'above'}"


def _counted(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'s' * (count != 1)}"
