"""The end of a run: what it prints, `summary.json` and `curves.json`. All ranks must call."""

from collections.abc import Callable, Collection, Mapping
from typing import Any

from recsys import distributed
from recsys.checkpoint.progress import Progress, Validation
from recsys.data.schema_inference.describe import aligned
from recsys.growing.id_maps import IdMaps
from recsys.inference.evaluation import Evaluation, figures
from recsys.runs.run_dir import RunFolder
from recsys.training.settings import TrainerSettings


def of_training(
    progress: Progress,
    best: Validation | None,
    total: int,
    steps_per_epoch: int,
    settings: TrainerSettings,
) -> dict[str, Any]:
    """The summary's entries on how far training went, and how fast."""
    summary: dict[str, Any] = {
        "steps": progress.step,
        "epochs": progress.step / max(steps_per_epoch, 1),
        "stopped_early": progress.step < total,
        "best_step": best.step if best else progress.step,
    }
    if summary["stopped_early"]:
        missed = f"gain above {settings.min_gain:g}" if settings.min_gain else "new best"
        distributed.say(f"Stopped early: no {missed} in {settings.patience} validations.")
    distributed.say(f"{'Best' if best else 'Last'} weights: step {summary['best_step']:,}.")
    if best:
        summary |= {"watched": best.watched, "score": best.score, "valid": best.metrics}
        distributed.say(f"valid  {figures(best.metrics)}")
    return summary


def of_growth(maps: IdMaps) -> dict[str, Any]:
    """Print how full each growing table is, and return that for the summary."""
    if not maps.growths:
        return {}
    tables = maps.statistics()
    rows: list[tuple[str, ...]] = [
        ("growing table", "ids", "full", "admitted", "evicted", "lookups on row 0")
    ]
    for name, its in tables.items():
        cells = "{ids:,} {occupancy:.0%} {admissions:,} {evictions:,} {row_0_share:.1%}"
        rows.append((name, *cells.format(**its).split()))
    distributed.say("\n".join(aligned(rows)))
    return {"growing": tables}


def of_held_out(
    folder: RunFolder, parts: Collection[str], evaluate: Callable[[str], Evaluation]
) -> dict[str, Any]:
    """The test metrics. The curves are the validation part's where there is no other."""
    if not parts:
        return {}
    part = "test" if "test" in parts else "valid"
    result = evaluate(part)
    folder.write_json("curves.json", {"part": part, "tasks": result.curves})
    if part != "test":
        return {}
    distributed.say(f"test   {figures(result.metrics)}")
    return {"test": result.metrics}


def write(
    folder: RunFolder, progress: Progress, results: Mapping[str, Any], about: Mapping[str, Any]
) -> dict[str, Any]:
    """Add the timing and the launch, and return what was written."""
    timing = {
        "rows_per_second": progress.overall.rows_per_second,
        "seconds": progress.overall.seconds,
    }
    launch = {"world_size": distributed.world_size(), "run_dir": str(folder.path)}
    summary = {**results, **distributed.gather_objects(timing)[0], **launch, **about}
    return folder.write_json("summary.json", summary, indent=2)
