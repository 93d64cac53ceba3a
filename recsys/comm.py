"""The process group and the few collectives that we need beyond TorchRec's.

Everything here also works in a single process with no group.
"""

import os
import sys
import threading
import time
import uuid
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from datetime import timedelta
from typing import Any, TypeVar
from weakref import WeakKeyDictionary

import torch
import torch.distributed as dist
from torch import Tensor

from recsys.errors import UserError

T = TypeVar("T")

_MISTAKE = "UserError: "

_patient_groups: WeakKeyDictionary[Any, Any] = WeakKeyDictionary()


def rank() -> int:
    return dist.get_rank() if dist.is_initialized() else 0


def world_size() -> int:
    return dist.get_world_size() if dist.is_initialized() else 1


def local_world_size() -> int:
    """The number of ranks on this machine."""
    return int(os.environ.get("LOCAL_WORLD_SIZE", world_size()))


def start(device_type: str = "auto") -> torch.device:
    """Join torchrun's group, or make one of a single rank, and return this rank's device.

    Calling it again keeps the group. All ranks must call.
    """
    if device_type == "auto":
        device_type = "cuda" if torch.cuda.is_available() else "cpu"
    device = torch.device("cpu")
    if device_type == "cuda":
        if torch.cuda.device_count() < local_world_size():
            raise UserError(
                f"device=cuda needs a GPU for each of this machine's {local_world_size()} ranks, "
                f"but torch sees {torch.cuda.device_count()}. Use fewer ranks, or device=cpu."
            )
        device = torch.device("cuda", int(os.environ.get("LOCAL_RANK", 0)))
        torch.cuda.set_device(device)
    if not dist.is_initialized():
        backend = "nccl" if device.type == "cuda" else "gloo"
        if "RANK" in os.environ and "MASTER_ADDR" in os.environ:
            store, index, size = next(dist.rendezvous("env://"))
            store = _store_of_this_attempt(store, index, size)
            dist.init_process_group(backend, store=store, rank=index, world_size=size)
        else:
            dist.init_process_group(backend, store=dist.HashStore(), rank=0, world_size=1)
        _share_cores()
    return device


def _store_of_this_attempt(store: Any, index: int, size: int) -> dist.Store:
    """A fresh corner of torchrun's store, which outlives restarts and holds dead ranks' addresses.

    Machines disagree on the restart count, so rank 0 names the corner, in reply to each rank's
    new greeting. Replies to the greetings of dead ranks are never read.
    """
    token = uuid.uuid4().hex
    if index:
        store.set(f"recsys/greeting/{index}", token)
        token = store.get(f"recsys/reply/{token}").decode()
        store.add(f"recsys/joined/{token}", 1)
    else:
        deadline = time.monotonic() + store.timeout.total_seconds()
        greetings = [f"recsys/greeting/{other}" for other in range(1, size)]
        while store.add(f"recsys/joined/{token}", 0) < size - 1:
            if time.monotonic() > deadline:
                raise TimeoutError(f"not all {size} ranks joined within {store.timeout}")
            replies = [f"recsys/reply/{name.decode()}" for name in store.multi_get(greetings)]
            store.multi_set(replies, [token] * len(replies))
            time.sleep(0.01)
    return dist.PrefixStore(token, store)


def _share_cores() -> None:
    """Split the machine's cores between its ranks, unless the user chose a number."""
    chosen = os.environ.get("OMP_NUM_THREADS")
    # torchrun sets 1 by itself whenever it starts several ranks on a machine.
    if chosen is None or (chosen == "1" and local_world_size() > 1):
        affinity = getattr(os, "sched_getaffinity", None)
        cores = len(affinity(0)) if affinity else os.cpu_count() or 1
        torch.set_num_threads(max(1, cores // local_world_size()))


def patient_group() -> Any:
    """A gloo group that waits for slow work, yet fails at once when a peer's process ends."""
    world = dist.group.WORLD
    if world not in _patient_groups:
        _patient_groups[world] = dist.new_group(backend="gloo", timeout=timedelta(days=30))
    return _patient_groups[world]


def gather_objects(value: T) -> list[T]:
    """Every rank's value, in rank order, with no time limit. All ranks must call."""
    if world_size() == 1:
        return [value]
    values: list[Any] = [None] * world_size()
    dist.all_gather_object(values, value, group=patient_group())
    return values


def together(work: Callable[[], T]) -> T:
    """Run `work`, which must not communicate; a `UserError` on any rank is raised on all.

    All ranks must call.
    """
    if world_size() == 1:
        return work()
    patient_group()
    try:
        result = work()
    except UserError as error:
        gather_objects(str(error))
        raise
    for message in gather_objects(None):
        if message is not None:
            raise UserError(message)
    return result


def on_rank_zero(work: Callable[[], T]) -> T:
    """Run `work` on rank 0 alone, however long it takes, and share its result or `UserError`.

    All ranks must call.
    """
    result: Any = together(work if rank() == 0 else lambda: None)
    return gather_objects(result)[0]


@contextmanager
def watch_ranks() -> Iterator[None]:
    """When a rank raises or dies within the block, end the others promptly with the cause.

    A `UserError` is raised on all ranks; for any other cause the others print it and exit with
    status 1. All ranks must enter.
    """
    if world_size() == 1:
        yield
        return
    watch = _Watch()
    try:
        yield
    except (Exception, KeyboardInterrupt) as error:
        # A collective's error is the symptom of a peer's failure, whose cause is on its way.
        if isinstance(error, RuntimeError) and watch.heard.wait(2) and watch.cause:
            if watch.cause.startswith(_MISTAKE):
                raise UserError(watch.cause.removeprefix(_MISTAKE)) from None
            watch.report()
            raise SystemExit(1) from None
        if isinstance(error, UserError):
            watch.tell(f"{_MISTAKE}{error}")
        else:
            watch.tell(f"rank {rank()} raised {type(error).__name__}: {error}")
        raise
    finally:
        watch.close()


class _Watch:
    """A ring in which every rank sends the next one message: a cause, or nothing if all is well."""

    _TAG = 0x5EC5
    _BYTES = 4096
    _GRACE_SECONDS = 10

    def __init__(self) -> None:
        self.cause = ""
        self.heard = threading.Event()
        self._group = patient_group()
        self._told = False
        self._lock = threading.Lock()
        self._closed = threading.Event()
        self._thread = threading.Thread(target=self._listen, daemon=True)
        self._thread.start()

    def tell(self, cause: str) -> None:
        with self._lock, suppress(RuntimeError):  # The next rank may be the one that died.
            if not self._told:
                self._told = True
                text = cause.encode(errors="replace")[: self._BYTES].ljust(self._BYTES, b"\0")
                message = torch.frombuffer(bytearray(text), dtype=torch.uint8)
                dist.send(message, (rank() + 1) % world_size(), self._group, self._TAG)

    def report(self) -> None:
        cause = self.cause.removeprefix(_MISTAKE)
        sys.stderr.write(f"Rank {rank()} is stopping: {cause}\n")
        sys.stderr.flush()

    def close(self) -> None:
        self._closed.set()
        self.tell("")
        self._thread.join(self._GRACE_SECONDS)

    def _listen(self) -> None:
        previous = (rank() - 1) % world_size()
        message = torch.zeros(self._BYTES, dtype=torch.uint8)
        try:
            dist.recv(message, previous, self._group, self._TAG)
            self.cause = message.numpy().tobytes().rstrip(b"\0").decode(errors="replace")
        except RuntimeError:
            self.cause = f"rank {previous} died (it was killed, ran out of memory or lost its link)"
        if self.cause:
            self.tell(self.cause)
        self.heard.set()
        # A rank that waits in a collective for a peer that is still there never gets an error.
        if self.cause and not self._closed.wait(self._GRACE_SECONDS / 2):
            self.report()
            os._exit(2 if self.cause.startswith(_MISTAKE) else 1)


def sum_over_ranks(tensor: Tensor) -> Tensor:
    """The sum of all ranks' tensors; differentiable. All ranks must call."""
    return tensor if world_size() == 1 else _SumOverRanks.apply(tensor)


def start_sum(tensor: Tensor) -> Callable[[], Tensor]:
    """Begin to sum all ranks' tensors in place; the result waits for it. All ranks must call."""
    work = dist.all_reduce(tensor, async_op=True) if world_size() > 1 else None

    def wait() -> Tensor:
        if work is not None:
            work.wait()
        return tensor

    return wait


def gather_rows(tensor: Tensor) -> Tensor:
    """All ranks' [B, ...] tensors as [world * B, ...]; differentiable. All ranks must call."""
    return tensor if world_size() == 1 else _GatherRows.apply(tensor)


def gather_uneven(tensor: Tensor, group: Any = None) -> list[Tensor]:
    """Every rank's tensor, where their first dimensions may differ. All ranks must call."""
    if world_size() == 1:
        return [tensor]
    ranks = dist.get_world_size(group)
    sizes = torch.empty(ranks, dtype=torch.int64, device=tensor.device)
    dist.all_gather(list(sizes.split(1)), sizes.new_tensor([len(tensor)]), group=group)
    lengths = sizes.tolist()
    padded = tensor.new_zeros(max(1, *lengths), *tensor.shape[1:])
    padded[: len(tensor)] = tensor
    pieces = [torch.empty_like(padded) for _ in range(ranks)]
    dist.all_gather(pieces, padded, group=group)
    return [piece[:length] for piece, length in zip(pieces, lengths, strict=True)]


class _SumOverRanks(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, tensor: Tensor) -> Tensor:
        total = tensor.clone(memory_format=torch.contiguous_format)
        dist.all_reduce(total)
        return total

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> Tensor:
        return sum_over_ranks(grad)


class _GatherRows(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, tensor: Tensor) -> Tensor:
        pieces = tensor.new_empty(world_size(), *tensor.shape)
        dist.all_gather(list(pieces), tensor.contiguous())
        return pieces.flatten(0, 1)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> Tensor:
        return sum_over_ranks(grad).chunk(world_size())[rank()]
