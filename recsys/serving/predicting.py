"""Scores for a file's rows, as a file. An export in one process needs no torch for that."""

from collections import Counter
from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path

import numpy as np
import pyarrow as pa

from recsys import distributed
from recsys.data.encoder.encoder import Encoded, Encoder
from recsys.data.encoder.extending import extended
from recsys.data.encoder.rows import Rows
from recsys.errors import UserError, require
from recsys.serving.export import Export, reading_export
from recsys.serving.output import check_table_path, write_tables
from recsys.serving.served import Served
from recsys.storage import resolve_path

# By whether all items are ranked for each user, and whether the histories are extended.
_HISTORIES = {
    (False, False): "from the stored log alone. --extend-histories adds the earlier rows of {}.",
    (False, True): "from the stored log, and from the earlier rows of {}.",
    (True, False): (
        "from the stored log alone, up to its test split. With --extend-histories, the new users "
        "and items of {} are ranked too."
    ),
    (True, True): (
        "from the stored log up to its test split, since each user is ranked once. The new users "
        "and items of {} are ranked too."
    ),
}


def predict(
    folder: Path, file: str | Path, output: str | Path, keep: Sequence[str], extend_histories: bool
) -> None:
    """Score a file with an export's graph."""
    check_table_path(output := resolve_path(output), file)
    with reading_export(folder) as export:
        export.encoder.files.verify_all()
        served = Served(export, None, exact=True)
    assert not (extend_histories and export.recommender), "its retrievers read their own events"
    encoder = with_histories(for_files(export), file, extend_histories)
    write_scores(
        encoder, served.score_columns, served.score_encoded, served.unknown_in, file, output, keep
    )


def for_files(export: Export) -> Encoder:
    """The export's encoder, made ready for many rows. It says what the weights are."""
    encoder, fitted = export.encoder, export.encoder.transforms
    if encoder.refit_of:
        distributed.say("Weights: refitted on the run's held-out rows.")
    for note in export.notes:
        distributed.say(note)
    return encoder.with_state(fitted.state.compacted(fitted.schema, bounded=False))


def with_histories(
    encoder: Encoder, file: str | Path, extend: bool, ranks_items: bool = False
) -> Encoder:
    """The encoder as it should read `file`. It says what its histories and counters then hold."""
    schema = encoder.transforms.schema
    replays = ranks_items and schema.replays
    if extend := extend or replays:
        encoder = distributed.together(lambda: extended(encoder, file, ranks_items))
    for kind, names in (("Histories", schema.built_histories), ("Counters", schema.counters)):
        if names:
            whence = _HISTORIES[ranks_items and not replays, extend].format(file)
            distributed.say(f"{kind} ({', '.join(names)}): {whence}")
    return encoder


def write_scores(
    encoder: Encoder,
    names: list[str],
    scores_of: Callable[[Rows], np.ndarray],
    unknown_in: Callable[[Encoded], Mapping[str, int]],
    file: str | Path,
    output: Path,
    keep: Sequence[str],
) -> None:
    """Write the kept columns and the scores of each row of a file. All ranks must call."""
    rows, unseen = 0, Counter[str]()
    for name in keep:
        require(name not in names, "--keep", name, "is the name of the scores' own column.")

    def tables() -> Iterator[pa.Table]:
        nonlocal rows
        for encoded in encoder.read(file, keep=tuple(dict.fromkeys(keep))):
            rows += len(encoded)
            unseen.update(unknown_in(encoded))
            kept, scores = encoded.kept, np.ascontiguousarray(scores_of(encoded.rows).T)
            yield pa.table([*kept.columns, *scores], [*kept.column_names, *names])
        if not rows:
            raise UserError(f"{file} has no rows to score.")

    write_tables(output, tables())
    distributed.say(f"Wrote {rows:,} scored rows to {output}.")
    say_unseen(unseen)


def say_unseen(unseen: Counter[str]) -> None:
    """Print how many ids of each feature were outside its vocabulary."""
    if counts := ", ".join(f"{name} {count:,}" for name, count in unseen.items() if count):
        distributed.say(f"Ids outside the vocabularies, scored as unknown: {counts}.")
