"""What can be done with a trained model. Under torchrun, all ranks must call.

`source` is a run's folder (its best validation point), a checkpoint's, or an export's.
`model_class` is the dotted name of a user's own model, which is never taken from a stored file.
"""

from collections import Counter
from collections.abc import Iterator, Sequence
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import torch
from torch import Tensor

from recsys import comm
from recsys.batch import Batch
from recsys.data.loader import Loader
from recsys.errors import UserError, require
from recsys.inference.export import WEIGHTS, write_export
from recsys.inference.output import check_table_path, on_writer, staged, table_writer
from recsys.inference.scorer import BATCH_SIZE, score_names, scores_of
from recsys.models import TwoTower
from recsys.models.outputs import evaluating
from recsys.models.retrieval import SEARCH_BATCH, search
from recsys.run.scoring_source import Trained, from_export, open_trained
from recsys.run.stored import dataset_of
from recsys.training.display import say
from recsys.training.objectives import Evaluation, make_objective


def evaluate(
    source: str | Path,
    file: str | Path | None = None,
    *,
    model_class: str | None = None,
    device: str = "auto",
) -> dict[str, Any]:
    """The metrics on a raw file; with none, those of the run's parts, under `valid` and `test`."""
    with open_trained(Path(source), model_class, device) as trained:
        if file is None:
            loaders = _parts(trained)
            parts = {part: _evaluate_part(trained, part, loaders[part]) for part in loaders}
            for part, evaluation in parts.items():
                say(f"{part}: {_figures(evaluation.metrics)}")
            return {part: evaluation.metrics for part, evaluation in parts.items()}
        unseen: Counter[str] = Counter()

        def batches() -> Iterator[Batch]:
            for encoded in trained.encoder.read(file, labels=True):
                unseen.update(encoded.unseen)
                yield from encoded.batches(BATCH_SIZE, comm.rank(), comm.world_size())

        objective = make_objective(trained.model, trained.encoder)
        metrics = objective.evaluate(trained.module, batches(), "test").metrics
        say(f"{file}: {_figures(metrics)}")
        _say_unseen(unseen)
        return metrics


def predict(
    source: str | Path,
    file: str | Path,
    output: str | Path,
    *,
    keep: Sequence[str] = (),
    model_class: str | None = None,
    device: str = "auto",
) -> None:
    """Write the `keep` columns and `score` for each row of a raw file, in order."""
    output = Path(output)
    check_table_path(output)
    if output.exists() and Path(file).exists() and output.samefile(file):
        raise UserError(f"--output {output}: is the input file. Choose another name.")
    rows, unseen = 0, Counter[str]()
    with open_trained(Path(source), model_class, device) as trained:
        names = score_names(trained.model)
        for name in keep:
            require(name not in names, "--keep", name, "is the name of the scores' own column.")
        with evaluating(trained.module) as place, table_writer(output) as write:
            for encoded in trained.encoder.read(file, keep=tuple(dict.fromkeys(keep))):
                pieces = [torch.zeros(0, len(names), dtype=torch.float64)]
                for batch in encoded.batches(BATCH_SIZE, comm.rank(), comm.world_size()):
                    scores = scores_of(trained.model, trained.module(batch.to(place)))
                    pieces.append(comm.gather_rows(scores)[: batch.total_rows].cpu())
                write(partial(_scored, encoded.kept, names, torch.cat(pieces)))
                rows += len(encoded)
                unseen.update(encoded.unseen)
            if not rows:
                raise UserError(f"{file} has no rows to score.")
    say(f"Wrote {rows:,} scored rows to {output}.")
    _say_unseen(unseen)


def recommend(
    source: str | Path,
    output: str | Path,
    *,
    top_k: int = 10,
    model_class: str | None = None,
    device: str = "auto",
) -> None:
    """Write each user's `top_k` best items as raw ids, leaving out all that the user has seen."""
    output = Path(output)
    check_table_path(output)
    require(top_k >= 1, "--top-k", top_k, "must be 1 or more.")
    with open_trained(Path(source), model_class, device) as trained:
        if not isinstance(trained.model, TwoTower):
            raise UserError(
                f"{source} holds a {type(trained.model).__name__}, which scores the rows it is "
                "given: use `recsys predict`. To recommend, train with model=two_tower."
            )
        encoder, parts = trained.encoder, ("train", "valid", "test")
        users, items = encoder.catalog("user", parts), encoder.catalog("item", parts)
        slices = (SEARCH_BATCH, comm.rank(), comm.world_size())
        catalogs = users.batches(*slices), items.batches(*slices)
        with evaluating(trained.module) as place, table_writer(output) as write:
            for found in search(
                trained.module, *catalogs, encoder.interactions(parts), top_k, place
            ):
                mine = (found.users, found.items, found.scores)
                everyone = [torch.cat(comm.gather_uneven(x)).cpu().numpy() for x in mine]
                write(partial(_recommended, users.ids, items.ids, *everyone))
    say(f"Wrote the top {top_k} of {len(items):,} items for {len(users):,} users to {output}.")


def export(
    run: str | Path,
    folder: str | Path,
    *,
    int8: bool = False,
    model_class: str | None = None,
    device: str = "auto",
) -> None:
    """Write a self-contained model. With `int8`, print what that costs on the run's own data."""
    folder = Path(folder)
    with open_trained(Path(run), model_class, device) as trained:
        if trained.tables is None:
            raise UserError(f"{run} is an export already. Name the run's folder.")
        on_writer(folder, _require_unused, folder)
        with staged(folder) as draft:
            on_writer(folder, draft.mkdir)
            write_export(draft, trained.model, trained.tables, trained.encoder, int8)
        size = on_writer(folder, lambda: (folder / WEIGHTS).stat().st_size)
        say(f"Exported to {folder}, with {size / 1e6:,.2f} MB of weights.")
        if int8:
            _say_int8_cost(trained, folder, comm.start(device))


def _require_unused(folder: Path) -> None:
    if folder.exists() and (not folder.is_dir() or any(folder.iterdir())):
        raise UserError(f"{folder} exists already. Name a new or empty folder, or remove it.")


def _say_int8_cost(trained: Trained, folder: Path, device: torch.device) -> None:
    try:
        part, loader = _parts(trained).popitem()
    except UserError as error:
        say(f"What int8 costs was not measured: {error} Use `recsys evaluate {folder} FILE`.")
        return
    small = comm.together(lambda: from_export(folder, type(trained.model), device))
    before, after = (_evaluate_part(model, part, loader) for model in (trained, small))
    name = before.watched
    say(
        f"{part} {name}: {before.metrics[name]:.5f} in fp32, {after.metrics[name]:.5f} in int8, "
        f"a loss of {before.score - after.score:.5f}."
    )


def _parts(trained: Trained) -> dict[str, Loader]:
    if trained.run is None:
        raise UserError("An export holds no rows to evaluate on. Name a file after it.")
    dataset = dataset_of(trained.run)
    names = [part for part in ("valid", "test") if dataset.rows(part)]
    if not names:
        raise UserError(f"{trained.run} has no validation or test rows. Name a file to evaluate.")
    loader = partial(dataset.loader, rank=comm.rank(), world_size=comm.world_size())
    return {part: loader(part, BATCH_SIZE) for part in names}


def _evaluate_part(trained: Trained, part: str, loader: Loader) -> Evaluation:
    return make_objective(trained.model, trained.encoder).evaluate(trained.module, loader, part)


def _scored(kept: pa.Table, names: Sequence[str], scores: Tensor) -> pa.Table:
    columns = dict(zip(kept.column_names, kept.columns, strict=True))
    return pa.table(columns | dict(zip(names, scores.T.contiguous().numpy(), strict=True)))


def _recommended(
    user_ids: pa.Array, item_ids: pa.Array, users: np.ndarray, items: np.ndarray, scores: np.ndarray
) -> pa.Table:
    rows, places = np.nonzero(items >= 0)
    return pa.table(
        {
            "user": user_ids.take(users[rows]),
            "rank": places + 1,
            "item": item_ids.take(items[rows, places]),
            "score": scores[rows, places],
        }
    )


def _figures(metrics: dict[str, float]) -> str:
    return "  ".join(
        f"{name} {value:,}" if isinstance(value, int) else f"{name} {value:.5f}"
        for name, value in metrics.items()
    )


def _say_unseen(unseen: Counter[str]) -> None:
    if counts := ", ".join(f"{name} {count:,}" for name, count in unseen.items() if count):
        say(f"Ids outside the vocabularies, scored as unknown: {counts}.")
