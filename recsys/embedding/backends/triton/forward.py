"""The lookup. It writes nothing to a table: rows that lag are caught up in registers."""

import triton
import triton.language as tl

from recsys.embedding.backends.triton.records import FAULT, FIRST_ID, ROWS, STOP_ID, owner_of
from recsys.embedding.backends.triton.rows import catching_up, load_arrays, load_rows, run_program


@triton.jit
def _vectors(
    shard: tl.tensor, row: tl.tensor, live: tl.tensor, form: tl.constexpr, reader: tl.constexpr
) -> tl.tensor:
    if reader is None:
        vectors = _weights(shard, row, live, form)
    else:
        arrays = load_arrays(shard, row, live, form)
        # A reader takes no gradient, so anything may stand in for it.
        vectors = tl.where(live, run_program(reader, shard, arrays, arrays[0], form)[0], 0.0)
    return vectors


@triton.jit
def _weights(shard: tl.tensor, row: tl.tensor, live: tl.tensor, form: tl.constexpr) -> tl.tensor:
    vectors = load_rows(shard, row, live, 0, form)
    if form.ensemble:
        matrix = catching_up(shard, row, live)
        vectors *= tl.load(matrix)
        if form.slow:
            share = tl.load(matrix + 1)
            vectors += share * load_rows(shard, row, live & (share != 0), form.slow, form)
    return vectors


@triton.jit(do_not_specialize=["ids", "offsets", "weights", "bags", "batch_size"])
def pool(
    records: tl.tensor,
    shard_of_feature: tl.tensor,
    ids: tl.tensor,
    offsets: tl.tensor,
    weights: tl.tensor,
    out: tl.tensor,
    bags: int,
    batch_size: int,
    form: tl.constexpr,
    reader: tl.constexpr,
    together: tl.constexpr,
    tile: tl.constexpr,
) -> None:
    """Each program sums `tile` bags, with `together` rows of each on their way at once."""
    bag = tl.program_id(0) * tile + tl.arange(0, tile)[:, None]
    live = bag < bags
    feature = bag // batch_size
    shard = records + tl.load(shard_of_feature + feature, live, 0) * form.pitch
    rows = tl.load(shard + ROWS)
    low, high = tl.load(offsets + bag, live, 0), tl.load(offsets + bag + 1, live, 0)
    sound = (tl.load(shard + FIRST_ID) <= low) & (low <= high) & (high <= tl.load(shard + STOP_ID))
    bad = live & ~sound
    length = tl.where(sound, high - low, 0).to(tl.int32)
    total = tl.full([tile, form.padded], 0, tl.float32)
    done, longest = 0, tl.max(length)
    while done < longest:
        for k in tl.static_range(together):
            inside = done + k < length
            row = tl.load(ids + low + (done + k), inside, 0)
            valid = (row >= 0) & (row < rows)
            bad |= inside & ~valid
            vectors = _vectors(shard, row, inside & valid, form, reader)
            if weights is not None:
                vectors *= tl.load(weights + low + (done + k), inside, 0)
            total += vectors
        done += together
    column = tl.arange(0, form.padded)[None, :]
    place = (bag % batch_size * (bags // batch_size) + feature).to(tl.int64)
    tl.store(out + place * form.width + column, total, live & (column < form.width))
    tl.store(records + FAULT + bag * 0, 1, bad)


@triton.jit(do_not_specialize=["shards", "ids", "count"])
def gather(
    records: tl.tensor,
    shards: int,
    ids: tl.tensor,
    out: tl.tensor,
    count: int,
    form: tl.constexpr,
    reader: tl.constexpr,
    tile: tl.constexpr,
) -> None:
    """The kernel that copies each id's row to the output, without pooling."""
    at = tl.program_id(0) * tile + tl.arange(0, tile)[:, None]
    live = at < count
    row = tl.load(ids + at, live, 0)
    shard = owner_of(records, shards, at, form)
    valid = (row >= 0) & (row < tl.load(shard + ROWS))
    vectors = _vectors(shard, row, live & valid, form, reader)
    column = tl.arange(0, form.padded)[None, :]
    tl.store(out + at.to(tl.int64) * form.width + column, vectors, live & (column < form.width))
    tl.store(records + FAULT + at * 0, 1, live & ~valid)
