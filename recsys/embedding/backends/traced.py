"""What the backends with generated kernels share: each step's numbers, from the rules."""

import warnings
from abc import abstractmethod
from collections.abc import Hashable, Sequence
from typing import NoReturn

from torch import Tensor

from recsys.embedding.backends.backend import Site
from recsys.embedding.backends.portable import PortableBackend
from recsys.embedding.bags import Bags, bad_lengths
from recsys.embedding.spec import ShardSpec
from recsys.kernels.rules.program import Program, Untraceable
from recsys.optim.backlog import SLOW
from recsys.optim.lazy import Clocks, Lazy
from recsys.optim.tracing import identity, recording, trace

Constants = dict[int, list[float]]
"""By shard, for those that this step changes."""
_MARKED = Clocks(-7_654_321, -1_234_567.5)
"""Shows where the clocks lie among a training lookup's constants, whose others never change."""


def program_of(spec: ShardSpec) -> Program | None:
    """Of a shard whose rule can be traced. None if it is frozen."""
    if spec.options.rule is None:
        return None
    program = trace(spec.options.rule, spec.shape[1])
    assert isinstance(program, Program), program
    return program


def reader_of(spec: ShardSpec, training: bool) -> Program | None:
    """The program whose weights a lookup gives. None if it gives the stored ones."""
    rule = spec.options.rule
    if isinstance(rule, Lazy) and rule.changes_reads(training):
        return rule.reader(spec.shape[1], training).program
    return None


def array_names(spec: ShardSpec) -> list[str]:
    """In the order of its program."""
    return ["weight", *(spec.options.rule.states if spec.options.rule else ())]


def slow_weights(spec: ShardSpec) -> tuple[int, bool]:
    """Which array events maintain beside the weights (0 for none), and whether it stays zero."""
    rule, program = spec.options.rule, program_of(spec)
    if rule is None or program is None or rule.new_timeline() is None:
        return 0, False
    k = array_names(spec).index(SLOW)
    return k, rule.stored_arrays()[SLOW].stays_zero and k not in program.written


class TracedBackend(PortableBackend):
    """A step on which a rule leaves its program is taken with tensor operations."""

    def __init__(
        self, specs: Sequence[ShardSpec], feature_counts: Sequence[int], pooled: bool, site: Site
    ) -> None:
        super().__init__(specs, feature_counts, pooled, site)
        self.programs = [program_of(spec) for spec in specs]
        kinds = [shard.rule and (identity(shard.rule), shard.cols) for shard in self.shards]
        firsts = {kind: index for index, kind in reversed(list(enumerate(kinds)))}
        self.first_alike = [firsts[kind] for kind in kinds]
        """For each shard, the first with its rule and width."""
        self.readers = {it: [reader_of(spec, it) for spec in specs] for it in (True, False)}
        """In training and in evaluation, each shard's."""
        self._templates = {
            index: shard.lazy.at(_MARKED).reader(shard.cols, training=True).constants
            for index, shard in enumerate(self.shards)
            if shard.lazy and self.readers[True][index]
        }

    @abstractmethod
    def update_with_kernels(self, bags: Bags, grad: Tensor, constants: Constants) -> None: ...

    def update(self, bags: Bags, grad: Tensor) -> None:
        try:
            constants = self._constants()
        except Untraceable as reason:
            warnings.warn(
                f"An update rule {reason}, which its kernel doesn't cover. Such steps are taken "
                "as by backend=portable: they are right, but slower.",
                stacklevel=1,
            )
            if not self.halted:
                self._flush()
                super().update(bags, grad)
                self._flush()
            return
        if constants:
            self.update_with_kernels(bags, grad, constants)

    def reading_constants(self, training: bool) -> Constants:
        """The numbers of the `readers`."""
        recorded: dict[Hashable, list[float]] = {}
        constants = {}
        for index, reader in enumerate(self.readers[training]):
            if reader and (lazy := self.shards[index].lazy):
                key = self.first_alike[index], lazy.now
                if key not in recorded and training:
                    clocks = {_MARKED.steps: lazy.now.steps, _MARKED.rates: lazy.now.rates}
                    recorded[key] = [clocks.get(it, it) for it in self._templates[index]]
                elif key not in recorded:
                    recorded[key] = lazy.reader(self.shards[index].cols, training).constants
                constants[index] = recorded[key]
        return constants

    def refuse(self, bags: Bags) -> NoReturn:
        """Say what is wrong with bags at which a kernel balked."""
        self.touched(bags).check()
        raise bad_lengths()

    def _flush(self) -> None:
        for shard in self.shards:
            shard.flush()

    def _constants(self) -> Constants:
        recorded: dict[Hashable, list[float] | None] = {}
        constants = {}
        for index, shard in enumerate(self.shards):
            if shard.rule is None:
                continue
            lr, step = float(shard.hyper["lr"]), shard.step + 1
            key = self.first_alike[index], lr, step, shard.lazy and shard.lazy.now
            if key not in recorded:
                program, numbers = recording(shard.rule, shard.cols, lr, step)
                if program != self.programs[index] and program.written:
                    raise Untraceable("does something else on some steps")
                recorded[key] = numbers if program.written else None
            if (found := recorded[key]) is not None:
                constants[index] = found
        return constants
