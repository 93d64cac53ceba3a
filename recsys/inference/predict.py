"""Scores for a file's rows, and each user's best items, as files. All ranks must call."""

from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import cast

import numpy as np
import pyarrow as pa
import torch
from torch import Tensor

from recsys import distributed
from recsys.data.preparation.catalogs.extending import extended
from recsys.errors import UserError, require
from recsys.inference.load import Trained
from recsys.inference.output import table_writer
from recsys.models import RetrievalModel
from recsys.models.outputs import evaluating
from recsys.models.retrieval import search

# By whether all items are ranked for each user, and whether the histories are extended.
_HISTORIES = {
    (False, False): "from the stored log alone. --extend-histories adds the earlier rows of {}.",
    (False, True): "from the stored log, and from the earlier rows of {}.",
    (True, False): (
        "from the stored log alone, up to its test part. With --extend-histories, the new users "
        "and items of {} are ranked too."
    ),
    (True, True): (
        "from the stored log up to its test part, since each user is ranked once. The new users "
        "and items of {} are ranked too."
    ),
}


@contextmanager
def with_histories(
    trained: Trained, file: str | Path, extend: bool, ranks_items: bool = False
) -> Iterator[Trained]:
    """Yield the model as it should read `file`, and say what its built histories then hold."""
    histories = ", ".join(trained.encoder.transforms.schema.built_histories)
    with ExitStack() as stack:
        if extend:
            extension = extended(trained.encoder, file, ranks_items)
            trained = replace(
                trained, encoder=distributed.together(lambda: stack.enter_context(extension))
            )
        if histories:
            distributed.say(
                f"Histories ({histories}): {_HISTORIES[ranks_items, extend].format(file)}"
            )
        yield trained


def predict(trained: Trained, file: str | Path, output: Path, keep: Sequence[str]) -> None:
    """Write the kept columns and the scores of each row of a file."""
    rows, unseen = 0, Counter[str]()
    names = trained.model.score_columns()
    for name in keep:
        require(name not in names, "--keep", name, "is the name of the scores' own column.")
    with evaluating(trained.module), table_writer(output) as write:
        for encoded in trained.encoder.read(file, keep=tuple(dict.fromkeys(keep))):
            write(partial(_scored, encoded.kept, names, trained.scores(encoded.rows)))
            rows += len(encoded)
            unseen.update(trained.unknown_in(encoded))
        if not rows:
            raise UserError(f"{file} has no rows to score.")
    distributed.say(f"Wrote {rows:,} scored rows to {output}.")
    say_unseen(unseen)


def recommend(trained: Trained, output: Path, top_k: int) -> None:
    """Write each user's best unseen items."""
    if trained.model.trained_on != "interactions":
        raise UserError(
            f"{trained.source} holds a model that scores the rows it is given: use `recsys "
            "predict`. To recommend, train with model=two_tower or sasrec."
        )
    if warning := cast(RetrievalModel, trained.model).ranking_warning(
        bool(trained.encoder.transforms.latest)
    ):
        distributed.warn(warning)
    encoder, parts = trained.encoder, ("train", "valid", "test")
    users, items = encoder.catalog("user", parts), encoder.catalog("item", parts)
    with evaluating(trained.module) as device, table_writer(output) as write:
        for found in search(trained.module, users, np.arange(len(users)), items, top_k, device):
            mine = (found.users, found.items, found.scores)
            everyone = [torch.cat(distributed.gather_uneven(x)).cpu().numpy() for x in mine]
            write(partial(_recommended, users.ids, items.ids, *everyone))
    top = min(top_k, len(items))
    distributed.say(
        f"Wrote the top {top} of {len(items):,} items for {len(users):,} users to {output}."
    )


def say_unseen(unseen: Counter[str]) -> None:
    """Print how many ids of each feature were outside its vocabulary."""
    if counts := ", ".join(f"{name} {count:,}" for name, count in unseen.items() if count):
        distributed.say(f"Ids outside the vocabularies, scored as unknown: {counts}.")


def _scored(kept: pa.Table, names: Sequence[str], scores: Tensor) -> pa.Table:
    columns = [*kept.columns, *scores.T.contiguous().numpy()]
    return pa.table(columns, [*kept.column_names, *names])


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
