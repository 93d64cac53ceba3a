"""What a rule gets in place of tensors while it is recorded.

It is plain Python, with no dispatcher behind it, so that a recording is cheap enough for each step.
"""

from collections.abc import Callable, Mapping
from typing import Any

import torch

from recsys.kernels.rules.operations import OPERATIONS, converted, where
from recsys.kernels.rules.program import Program, Untraceable
from recsys.kernels.rules.tape import BRANCHES_ON_DATA, MIXES_ROWS, Form, Tape, Value

Update = Callable[[Any, Any, dict[str, Any], Any, Any], None]

_READS_DATA = ("item", "tolist", "numpy", "nonzero", "equal", "allclose", "masked_select")
_MIXES_ROWS = ("T", "mT", "t", "transpose", "matmul", "mm", "numel", "flatten", "roll", "flip")
_ALL = slice(None)


class _RowCount:
    """The number of rows, which can be passed on as a size but not computed with."""

    def __eq__(self, other: object) -> bool:
        if other is not self:
            raise Untraceable("depends on how many rows a step touches")
        return True

    def _refuse(self, *_: Any) -> Any:
        return self == 0

    __bool__ = __index__ = __float__ = __lt__ = __le__ = __gt__ = __ge__ = __hash__ = _refuse
    __add__ = __radd__ = __mul__ = __rmul__ = __truediv__ = __rtruediv__ = __pow__ = _refuse


_ROWS = _RowCount()


def _operation(name: str) -> Callable[..., Any]:
    if name in OPERATIONS:
        return OPERATIONS[name]
    if name.endswith("_") and (plain := OPERATIONS.get(name[:-1])):
        return lambda x, *args, **options: x.assign(plain(x, *args, **options))
    if name in _READS_DATA:
        raise Untraceable(BRANCHES_ON_DATA)
    raise Untraceable(MIXES_ROWS if name in _MIXES_ROWS else f"uses {name}, which has no kernel")


def _operator(name: str) -> Any:
    operation = _operation(name)
    return lambda x, *other: operation(x, *other)


def _reflected(name: str) -> Any:
    operation = _operation(name)
    return lambda x, other: operation(other, x)


class StandIn(Value):
    """A recorded value with a tensor's operators and methods."""

    __slots__ = ()
    __array_ufunc__ = None  # Makes NumPy's numbers leave the operators to us.
    device = torch.device("cpu")

    __add__, __radd__, __iadd__ = _operator("add"), _reflected("add"), _operator("add_")
    __sub__, __rsub__, __isub__ = _operator("sub"), _reflected("sub"), _operator("sub_")
    __mul__, __rmul__, __imul__ = _operator("mul"), _reflected("mul"), _operator("mul_")
    __pow__, __rpow__, __ipow__ = _operator("pow"), _reflected("pow"), _operator("pow_")
    __truediv__, __itruediv__ = _operator("div"), _operator("div_")
    __rtruediv__, __neg__, __abs__ = _reflected("div"), _operator("neg"), _operator("abs")
    __lt__, __le__, __eq__ = _operator("lt"), _operator("le"), _operator("eq")
    __gt__, __ge__, __ne__ = _operator("gt"), _operator("ge"), _operator("ne")
    __and__, __iand__ = _operator("logical_and"), _operator("logical_and_")
    __or__, __ior__ = _operator("logical_or"), _operator("logical_or_")
    __xor__, __invert__ = _operator("logical_xor"), _operator("logical_not")

    def __getattr__(self, name: str) -> Any:
        if name.startswith("__"):
            raise AttributeError(name)
        operation = _operation(name)
        return lambda *args, **options: operation(self, *args, **options)

    @classmethod
    def __torch_function__(
        cls, function: Any, _types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        options = dict(kwargs or {})
        out, name = options.pop("out", None), function.__name__
        if name in ("squeeze", "unsqueeze", "reshape"):
            return getattr(args[0], name)(*args[1:], **options)
        result = _operation(name)(*args, **options)
        return result if out is None else out.assign(result)

    def __len__(self) -> int:
        return _ROWS.__index__()

    def __matmul__(self, _: Any) -> Any:
        raise Untraceable(MIXES_ROWS)

    def __getitem__(self, index: Any) -> Any:
        parts = index if isinstance(index, tuple) else (index,)
        if any(isinstance(part, Value) for part in parts):
            raise Untraceable("picks values by a mask or an index; torch.where has a kernel")
        if parts[0] not in (_ALL, ...):
            raise Untraceable(MIXES_ROWS)
        if parts[1:] in ((), (_ALL,)):
            return self
        if (self.form, parts[1:]) == ("flat", (None,)):
            return self.viewed("row")
        if (self.form, parts[1:]) == ("row", (0,)):
            return self.viewed("flat")
        raise Untraceable("treats some columns apart from the others")

    def __setitem__(self, index: Any, value: Any) -> None:
        if isinstance(index, Value) and index.is_truth and not isinstance(value, Value):
            mask = index.viewed("row") if index.form == "flat" != self.form else index
            self.assign(where(mask, value, self))
        else:
            self[index].assign(value)

    @property
    def shape(self) -> tuple[Any, ...]:
        return (_ROWS, *{"full": [self.tape.width], "row": [1], "flat": []}[self.form])

    @property
    def dtype(self) -> torch.dtype:
        return torch.bool if self.is_truth else torch.float32

    @property
    def ndim(self) -> int:
        return len(self.shape)

    def dim(self) -> int:
        return self.ndim

    def size(self, dim: int | None = None) -> Any:
        return self.shape if dim is None else self.shape[dim]

    def detach(self) -> Any:
        return self

    contiguous, data = detach, property(detach)

    def where(self, condition: Any, other: Any) -> Any:
        return where(condition, self, other)

    def to(self, dtype: Any) -> Any:
        if isinstance(dtype, torch.device):
            return self
        return converted(self, getattr(dtype, "dtype", dtype))

    type_as = to

    def float(self) -> Any:
        return self.to(torch.float32)

    def bool(self) -> Any:
        return self.to(torch.bool)

    def new_tensor(self, number: Any) -> Any:
        return torch.tensor(number, dtype=self.dtype, device=self.device)

    def unsqueeze(self, dim: int) -> Any:
        return self[:, None] if dim in (1, -1) else self[None]

    def squeeze(self, dim: int = 1) -> Any:
        return self[:, 0] if dim in (1, -1) else self[0]

    def view(self, *sizes: Any) -> Any:
        rows, *rest = sizes[0] if isinstance(sizes[0], tuple | list) else sizes
        if (rows is _ROWS or rows == -1) and tuple(rest) == self.shape[1:]:
            return self
        if self.form == "full" or rest not in ([], [1]):
            raise Untraceable(MIXES_ROWS)
        return self.viewed("row" if rest else "flat")

    reshape = view

    def view_as(self, other: Any) -> Any:
        return self.view(other.shape)

    def expand_as(self, other: Any) -> Any:
        if self.form != other.form and (self.form, other.form) != ("row", "full"):
            raise Untraceable(MIXES_ROWS)
        return self.viewed(other.form)


def record(
    update: Update, states: Mapping[str, Form], width: int, lr: Any, step: Any
) -> tuple[Program, list[float]]:
    """What one call of `update` does to a row, and the numbers that it does it with."""
    tape = Tape(width)
    forms: list[Form] = ["full", *states.values()]
    w, *rest = (StandIn(tape, [tape.note(("array", k))], form) for k, form in enumerate(forms))
    state = dict(zip(states, rest, strict=True))
    try:
        update(w, StandIn(tape, [tape.note(("gradient",))], "full"), state, lr, step)
    except (TypeError, AttributeError) as error:
        raise Untraceable(f"does what can't be recorded ({error})") from None
    fits = state.keys() == states.keys() and all(
        isinstance(value, Value) and (value.form == "full") == (states[name] == "full")
        for name, value in state.items()
    )
    if not fits:
        raise Untraceable("replaces a state by something of another shape")
    results = w.cell[0], *(state[name].cell[0] for name in states)
    return Program(tuple(f == "row" for f in forms), tuple(tape.nodes), results), tape.constants
