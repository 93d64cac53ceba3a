"""What the kernels are told of the shards: a form when compiled, and records when called."""

from dataclasses import dataclass, replace

import torch
import triton
import triton.language as tl

from recsys.embedding.backends.traced import array_names, program_of, reader_of, slow_weights
from recsys.embedding.spec import ShardSpec

# A record is a row of int64: these fields, then those of each array, then the rule's constants.
FAULT = tl.constexpr(0)
"""In the first record alone: set by a lookup that meets a bad id or a bad length."""
ROWS = tl.constexpr(1)
BASE = tl.constexpr(2)
"""The rows of all earlier shards."""
FIRST_ID = tl.constexpr(3)
STOP_ID = tl.constexpr(4)
CHANGES = tl.constexpr(5)
"""Whether this step updates the shard."""
STAMPS = tl.constexpr(6)
MATRICES = tl.constexpr(7)
STAMP = tl.constexpr(8)
ARRAYS = tl.constexpr(9)

ADDRESS = tl.constexpr(0)
FIRST = tl.constexpr(1)
ACROSS = tl.constexpr(2)
"""A value's place in the whole table is `FIRST + row * ACROSS + column`."""
KEY = tl.constexpr(3)
PER_ARRAY = tl.constexpr(4)
_USUAL_PITCH = 32


@dataclass(frozen=True)
class Form:
    """Shards of one form share their kernels. A set of arrays has bit `k` for array `k`."""

    width: int
    padded: int
    arrays: int
    per_row: int
    bf16: int
    written: int
    ensemble: bool
    slow: int
    """The array of the slow weights, or 0 if there is none or it stays zero."""
    constants: int
    """Where they begin in a record."""
    pitch: int
    """The length of a record."""

    def of_weights(self) -> "Form":
        """All that a lookup needs. Rules that agree on it share those kernels, and compile less."""
        bf16 = self.bf16 & (1 | 1 << self.slow)
        return replace(self, arrays=0, per_row=0, bf16=bf16, written=0, constants=0)

    def of_gradients(self) -> "Form":
        """All that summing gradients needs."""
        return replace(self.of_weights(), bf16=0, ensemble=False, slow=0)


def form_of(spec: ShardSpec) -> Form:
    """The constants that the kernels are compiled with for this shard."""
    stored, program = spec.arrays(), program_of(spec)
    arrays = [stored[name] for name in array_names(spec)]
    slow, stays_zero = slow_weights(spec)
    written = {*(program.written if program else ())}
    if slow:
        written |= {0} if stays_zero else {0, slow}
    programs = filter(None, (program, reader_of(spec, training=False)))
    slots = max((sum(node[0] == "constant" for node in it.nodes) for it in programs), default=0)
    constants = ARRAYS.value + PER_ARRAY.value * len(arrays)
    return Form(
        width=spec.shape[1],
        padded=triton.next_power_of_2(spec.shape[1]),
        arrays=len(arrays),
        per_row=sum(1 << k for k, array in enumerate(arrays) if len(array.shape) == 1),
        bf16=sum(1 << k for k, array in enumerate(arrays) if array.dtype == torch.bfloat16),
        written=sum(1 << k for k in written),
        ensemble=bool(slow),
        slow=0 if stays_zero else slow,
        constants=constants,
        pitch=_USUAL_PITCH * triton.cdiv(constants + triton.cdiv(slots, 2), _USUAL_PITCH),
    )


@triton.jit
def last_at_most(
    values: tl.tensor, pitch: tl.constexpr, count: tl.tensor, x: tl.tensor
) -> tl.tensor:
    """For each `x`, the index of the last of `count` ascending values that doesn't exceed it."""
    low = x * 0
    while count > 1:
        half = count // 2
        low += tl.where(tl.load(values + (low + half) * pitch) <= x, half, 0)
        count -= half
    return low


@triton.jit
def owner_of(records: tl.tensor, shards: tl.tensor, at: tl.tensor, form: tl.constexpr) -> tl.tensor:
    """The record of the shard to which each place among the ids belongs."""
    return records + last_at_most(records + FIRST_ID, form.pitch, shards, at) * form.pitch
