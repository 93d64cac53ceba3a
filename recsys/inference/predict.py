"""Scores for a file's rows, and each user's best items, as files. All ranks must call."""

from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any, cast

import numpy as np
import pyarrow as pa
import torch

from recsys import distributed
from recsys.data.cells.chunk import shorten
from recsys.data.encoder.rows import Rows
from recsys.data.settings import SPLITS
from recsys.errors import UserError, require
from recsys.inference.load import BATCH_SIZE, Trained
from recsys.models import RetrievalModel
from recsys.models.outputs import evaluating
from recsys.models.retrieval import BestItems, search
from recsys.serving.item_values import ItemValues
from recsys.serving.output import write_tables
from recsys.serving.predicting import write_scores
from recsys.serving.rules import ItemFilter, Rules


def predict(trained: Trained, file: str | Path, output: Path, keep: Sequence[str]) -> None:
    """Write the kept columns and the scores of each row of a file."""
    names, unknown_in = trained.model.score_columns(), trained.unknown_in
    with evaluating(trained.module):
        write_scores(
            trained.encoder,
            names,
            lambda rows: trained.scores(rows).numpy(),
            unknown_in,
            file,
            output,
            keep,
        )


def recommend(
    trained: Trained, output: Path, top_k: int, rules: Rules, named: Sequence[Any] | None
) -> None:
    """Write the best items of the `named` users, or of all."""
    if trained.model.trained_on != "interactions":
        raise UserError(
            f"{trained.source} holds a model that scores the rows it is given: use `recsys "
            "predict`. To recommend, train with model=two_tower or sasrec."
        )
    encoder, model = trained.encoder, cast(RetrievalModel, trained.model)
    if warning := model.ranking_warning(bool(encoder.transforms.state.latest)):
        distributed.warn(warning)
    users, items = encoder.catalog("user", SPLITS), encoder.catalog("item", SPLITS)
    values, state = ItemValues(encoder), encoder.transforms.state
    allowed = ItemFilter(values).select(rules).mask(lambda: state.stored_until)
    chosen = np.arange(len(users)) if named is None else _positions_of(named, values)

    def table_of(mine: Any) -> pa.Table:
        who, best, scores = (
            torch.cat(distributed.gather_uneven(it)).cpu().numpy()
            for it in (mine.users, mine.items, mine.scores)
        )
        found = rows, places = np.nonzero(best >= 0)
        columns = [
            users.ids.take(who[rows]),
            places + 1,
            items.ids.take(best[found]),
            scores[found],
        ]
        return pa.table(columns, ["user", "rank", "item", "score"])

    def recommended(rows: Rows) -> BestItems:
        mine = np.array_split(np.arange(len(rows)), distributed.world_size())[distributed.rank()]
        vectors, scorer, own = trained.user_vectors(rows), trained.row_scorer, rows.only(mine)
        found = scorer.best(own, vectors[mine], min(top_k, len(items)), allowed)
        who, best, scores = (
            torch.tensor(it, device=device)
            for it in (own.records["user_item"][:, 0].copy(), *found)
        )
        return BestItems(who, best, scores, best[:0])

    with evaluating(trained.module) as device:
        if trained.recommender:
            batches: Iterator[BestItems] = map(recommended, users.chunks(chosen, BATCH_SIZE))
        else:
            batches = search(trained.module, users, chosen, items, top_k, device, allowed)
        write_tables(output, map(table_of, batches))
    count = len(items) if allowed is None else int(allowed.sum())
    top = min(top_k, count)
    distributed.say(
        f"Wrote the top {top} of {count:,} items for {len(chosen):,} users to {output}."
    )


def _positions_of(users: Sequence[Any], values: ItemValues) -> np.ndarray:
    """In the catalog, once for each user."""
    fitted = values.encoder.transforms
    require(len(users) > 0 and not isinstance(users, str), "users", users, "must list some users.")
    ids = values.parser.cells(fitted.schema.role("user"), list(users), "--user")
    found = fitted.state.catalogs["user"].index.positions(ids)
    if strangers := found.count(-1):
        raise UserError(
            f"--user {shorten(users[found.index(-1)])}: the model doesn't know this user "
            f"({strangers:,} unknown in all). For strangers, use `Scorer.recommend` or a server."
        )
    return np.array(list(dict.fromkeys(found)))
