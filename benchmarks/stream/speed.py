"""What growing costs: a whole training step, and the id map alone beside TorchRec's."""

import contextlib
import io
from collections.abc import Callable
from functools import partial
from itertools import count, islice
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import torch
from pyarrow import parquet
from torchrec import JaggedTensor
from torchrec.modules import mc_modules

from benchmarks.harness import draw_ids, milliseconds, ratio, take_turns
from recsys.app.training import open_trainer
from recsys.config import compose
from recsys.data.shuffle import random_bits
from recsys.growing.growth import Evict, Growth
from recsys.growing.id_maps import IdMaps
from recsys.training.step import TrainingStep

_TABLES, _NUMBERS, _BATCH, _STEPS = 26, 13, 1024, 20
_MODELS = ("dcn_v2", "dlrm", "deepfm")
_POLICIES = {"lru": mc_modules.LRU_EvictionPolicy, "lfu": mc_modules.LFU_EvictionPolicy}


def steps(scratch: Path, device: str, rounds: int, quick: bool) -> list[dict[str, Any]]:
    """On 26 Zipf columns and 13 numbers, in tables so small that every step evicts from each."""
    random, size, rows = np.random.default_rng(0), *((32, 50) if quick else (_BATCH, 10_000))
    warm_up = 10 * _STEPS // (10 if quick else 1)
    total = size * (warm_up + _STEPS * (rounds + 1))
    columns = {f"C{i}": draw_ids(total, 100 * rows, True, random) for i in range(_TABLES)}
    settings = [f"data.ids=[{','.join(columns)}]", f"data.max_ids={rows}", f"device={device}"]
    columns |= {f"I{i}": random.normal(size=total) for i in range(_NUMBERS)}
    parquet.write_table(pa.table(columns | {"y": random.integers(2, size=total)}), scratch / "wide")
    settings += ["data=file", f"data.path={scratch}/wide", "data.label=y"]
    settings += ["data.valid_fraction=0", "data.test_fraction=0", f"trainer.batch_size={size}"]
    found = []
    for model in _MODELS[:1] if quick else _MODELS:
        with contextlib.ExitStack() as stack, contextlib.redirect_stdout(io.StringIO()):
            sides = {}
            for kind in ("fixed", "growing"):
                more = [
                    f"model={model}",
                    f"data.vocabulary={kind}",
                    f"run_dir={scratch}/{model}-{kind}",
                ]
                step = stack.enter_context(open_trainer(compose([*settings, *more]))).step
                sides[kind] = _stepper(step, warm_up)
            step.maps.statistics(recent=True)
            seconds = take_turns(sides, rounds)
            evicted = sum(it["evictions"] for it in step.maps.statistics(recent=True).values())
        row: dict[str, Any] = {kind: milliseconds(seconds[kind], _STEPS) for kind in sides}
        row["evictions a step"] = int(evicted) // (_STEPS * (rounds + 1))
        found.append({"model": model, **row, "ratio": ratio(seconds["growing"], seconds["fixed"])})
    return found


def _stepper(step: TrainingStep, warm_up: int) -> Callable[[], None]:
    batches = step.batches(0, step.total)

    def take(steps: int) -> None:
        for arguments in islice(batches, steps):
            step.take(*arguments)

    take(warm_up)
    return partial(take, _STEPS)


def maps(rounds: int, quick: bool) -> list[dict[str, Any]]:
    """Both start full, and admit an id at its first sighting. TorchRec's may put evictions off."""
    found = []
    cases = [(2**10, 2**8)] if quick else [(2**16, 2**12), (2**20, 2**16)]
    for (capacity, size), evict in ((case, evict) for case in cases for evict in _POLICIES):
        random = np.random.default_rng(0)
        ids = draw_ids(size * _STEPS * (rounds + 1), 100 * capacity, True, random)
        filling, keys = (
            random_bits(0, it).view(np.int64) for it in (-1 - np.arange(2 * capacity), ids)
        )
        own, ours = _ours(capacity, evict)  # type: ignore[arg-type]
        sides = {"ours": ours} | {
            f"TorchRec, every {n}": _theirs(capacity, evict, n) for n in (1, 10)
        }
        turns = {}
        for name, side in sides.items():
            for batch in filling.reshape(-1, size):
                side(batch)
            turns[name] = partial(_take, side, iter(keys.reshape(-1, size)))
        seconds = take_turns(turns, rounds)
        row = {"rows": capacity, "ids a step": size, "evict": evict}
        row |= {name: 1e6 * milliseconds(its, _STEPS * size) for name, its in seconds.items()}
        row["ratio to the faster"] = ratio(
            min(list(seconds.values())[1:], key=sum), seconds["ours"]
        )
        waiting = IdMaps({"t": Growth(capacity, admit_after=2)})
        row["bytes a row"] = (
            f"{own.bytes / capacity:.1f}, {waiting.bytes / capacity:.1f} if ids wait"
        )
        found.append(row)
    return found


def _take(side: Callable[[np.ndarray], object], batches: Any) -> None:
    for batch in islice(batches, _STEPS):
        side(batch)


def _ours(capacity: int, evict: Evict) -> tuple[IdMaps, Callable[[np.ndarray], object]]:
    own, numbers = IdMaps({"t": Growth(capacity, 1, evict)}), count(1)
    return own, lambda keys: own.admit(keys, ["t"], [len(keys)], next(numbers))


def _theirs(capacity: int, evict: str, interval: int) -> Callable[[np.ndarray], object]:
    policy, cpu = _POLICIES[evict](), torch.device("cpu")
    module = mc_modules.MCHManagedCollisionModule(capacity, cpu, policy, interval)

    def step(keys: np.ndarray) -> object:
        ids = torch.from_numpy(keys & 2**62 - 1)
        found = module({"t": JaggedTensor(ids, lengths=torch.tensor([len(keys)]))})
        return found, module.evict()

    return step
