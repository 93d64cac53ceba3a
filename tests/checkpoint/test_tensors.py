import json
import math
import pickle
from dataclasses import replace
from itertools import pairwise, product

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from recsys import distributed
from recsys.checkpoint import load as tensors
from recsys.checkpoint.load import LocalShards, load_tensors
from recsys.checkpoint.manifest import Checkpoint, DamagedCheckpointError
from recsys.checkpoint.progress import Progress
from recsys.checkpoint.save import SaveBuffer, Saving
from recsys.errors import UserError
from tests.support.ranks import run_ranks
from tests.support.runs import flip_a_bit, tensors_of

pytestmark = pytest.mark.quick


def save_tensors(state, folder):
    return Saving(state, folder, SaveBuffer(0)).finish()


def save(state, folder):
    Checkpoint(folder, Progress(), {}, {}, save_tensors(state, folder), {}).write_manifest()
    return Checkpoint.open(folder)


def cut(tensor, cuts):
    """Strided views that tile the tensor."""
    edges = [sorted({0, size, *(c % size for c in cuts)}) for size in tensor.shape]
    boxes = product(*map(pairwise, edges))
    views = {tuple(a for a, _ in box): tensor[tuple(slice(*e) for e in box)] for box in boxes}
    return LocalShards(tuple(tensor.shape), views)


@given(
    shape=st.lists(st.integers(1, 17), max_size=3),
    dtype=st.sampled_from([torch.float32, torch.bfloat16, torch.int16, torch.bool]),
    cuts=st.tuples(*[st.lists(st.integers(0, 17), max_size=2)] * 2),
    block_bytes=st.sampled_from([1, 24, 100, 1 << 20]),
)
def test_any_cut_loads_from_any_other(tmp_path_factory, shape, dtype, cuts, block_bytes):
    values = (torch.arange(math.prod(shape)) * 7 % 251).reshape(shape).to(dtype)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("recsys.checkpoint.save.BLOCK_BYTES", block_bytes)
        checkpoint = save({"t": cut(values, cuts[0])}, tmp_path_factory.mktemp("c"))
    loaded = torch.zeros_like(values)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(tensors, "_BLOCKS_A_TASK", 2)
        load_tensors({"t": cut(loaded, cuts[1])}, checkpoint)
    assert torch.equal(loaded, values)


def test_tensors_with_no_elements(tmp_path):
    state = {"a": torch.zeros(0, 3), "b": torch.zeros(3, 0)}
    checkpoint = save({key: LocalShards.whole(tensor) for key, tensor in state.items()}, tmp_path)
    torch.testing.assert_close(tensors_of(checkpoint), state)


def _save_on_ranks(folder):
    rank = distributed.rank()
    shard = {(4 * rank, 0): torch.full((4, 2), float(rank))} if rank < 2 else {}
    index = save_tensors(
        {"t": LocalShards((8, 2), shard), "d": LocalShards.whole(torch.ones(5))}, folder
    )
    return {key: [chunk.rank for chunk in stored.chunks] for key, stored in index.items()}


def test_each_rank_writes_its_own_shards_and_replicas_are_written_once(tmp_path):
    writers = run_ranks(3, _save_on_ranks, tmp_path)[0]
    assert writers["t"] == [0, 1] and len(writers["d"]) == 1
    assert sum(path.stat().st_size for path in tmp_path.iterdir()) == (16 + 5) * 4


def _load_on_ranks(folder):
    boxes = {(0,): torch.zeros(6)} if distributed.rank() == 1 else {}
    with pytest.raises(DamagedCheckpointError) as error:
        load_tensors({"t": LocalShards((6,), boxes)}, Checkpoint.open(folder))
    return str(error.value)


def test_damage_that_one_rank_reads_is_damage_on_all(checkpoint):
    flip_a_bit(checkpoint.folder / "rank-0.bin")
    first, second = run_ranks(2, _load_on_ranks, checkpoint.folder)
    assert first == second and "fails its checksum" in first


@pytest.fixture
def checkpoint(tmp_path):
    return save({"t": LocalShards.whole(torch.arange(6.0))}, tmp_path)


@pytest.mark.parametrize(
    ("damage", "problem"),
    [
        (flip_a_bit, "t in rank-0.bin fails its checksum"),
        (lambda path: path.write_bytes(path.read_bytes()[:-1]), "cut short"),
        (lambda path: path.unlink(), "No such file"),
    ],
)
def test_damaged_data_is_named(checkpoint, damage, problem):
    damage(checkpoint.folder / "rank-0.bin")
    with pytest.raises(DamagedCheckpointError, match=problem):
        tensors_of(checkpoint)


def test_no_changed_byte_of_the_manifest_goes_unnoticed(checkpoint):
    path = checkpoint.folder / "manifest.json"
    for position in range(path.stat().st_size):
        flip_a_bit(path, position)
        with pytest.raises(DamagedCheckpointError):
            Checkpoint.open(checkpoint.folder)
        flip_a_bit(path, position)


def test_a_newer_format_is_refused_and_not_taken_for_damage(checkpoint):
    (checkpoint.folder / "manifest.json").write_text(json.dumps({"format": 99}))
    with pytest.raises(UserError, match=r"format 99.*Upgrade") as refusal:
        Checkpoint.open(checkpoint.folder)
    assert not isinstance(refusal.value, DamagedCheckpointError)


def test_nothing_is_skipped_silently(checkpoint):
    with pytest.raises(UserError, match="has no tensor u"):
        load_tensors({"u": LocalShards.whole(torch.zeros(6))}, checkpoint)
    with pytest.raises(UserError, match=r"shape \[6\].*\[5\]"):
        load_tensors({"t": LocalShards.whole(torch.zeros(5))}, checkpoint)


def test_loading_reads_no_pickle_and_follows_no_name(checkpoint, tmp_path):
    class Marker:
        def __reduce__(self):
            return (tmp_path / "ran").touch, ()

    assert {path.name for path in tmp_path.iterdir()} == {"manifest.json", "rank-0.bin"}
    (tmp_path / ".metadata").write_bytes(pickle.dumps(Marker()))
    assert tensors_of(checkpoint)["t"].tolist() == [0, 1, 2, 3, 4, 5]
    assert not (tmp_path / "ran").exists()
    named = replace(checkpoint, tensors={"t": replace(checkpoint.tensors["t"], dtype="load")})
    with pytest.raises(DamagedCheckpointError, match="no known dtype"):
        tensors_of(named)


@pytest.mark.parametrize("room", [0, 1, 100, 700, 870, 1070, 1500, 10**6])
def test_a_save_holds_the_values_of_its_beginning_in_any_room(room, tmp_path, monkeypatch):
    monkeypatch.setattr("recsys.checkpoint.save.BLOCK_BYTES", 100)
    live = {"a": torch.rand(50, 3), "b": torch.tensor(7), "c": torch.rand(5, 37).bfloat16().T}
    live |= {"none": torch.zeros(0, 2), "d": torch.arange(90)}
    then, buffer = {key: it.clone() for key, it in live.items()}, SaveBuffer(room / 2**30)
    saving = Saving({key: LocalShards.whole(it) for key, it in live.items()}, tmp_path, buffer)
    waiting = sum(it.nbytes for it in live.values()) - (tmp_path / "rank-0.bin").stat().st_size
    assert min(room, 1698) - 300 <= waiting <= room
    for tensor in live.values():
        tensor.zero_()
    Checkpoint(tmp_path, Progress(), {}, {}, saving.finish(), {}).write_manifest()
    torch.testing.assert_close(tensors_of(Checkpoint.open(tmp_path)), then, rtol=0, atol=0)
