"""The tensor operations that can be recorded, under torch's names and with its arguments.

Each is spelt in the primitives of `program`. Any operand may be a number where torch allows it.
"""

import math
from collections.abc import Callable
from functools import partial, reduce
from typing import Any

import torch

from recsys.kernels.rules.program import Untraceable
from recsys.kernels.rules.tape import MIXES_ROWS, Value, apply, as_number, divide

_LARGEST = torch.finfo(torch.float32).max
_LARGEST_WHOLE_POWER = 16


def _truth(name: str, x: Any, other: Any) -> Any:
    return apply(name, x, other, is_truth=True)


def _is_truth(x: Any) -> bool:
    return x.is_truth if isinstance(x, Value) else isinstance(x, bool)


def _sum_or_difference(name: str, x: Any, other: Any, *, alpha: Any = None) -> Any:
    if _is_truth(x) and _is_truth(other):
        raise Untraceable("adds truth values")
    return apply(name, x, other if alpha is None else other * alpha)


def _keeping_truth(name: str, x: Any, other: Any) -> Any:
    return apply(name, x, other, is_truth=_is_truth(x) and _is_truth(other))


def _logical(name: str, x: Any, other: Any) -> Any:
    return _truth(name, x != 0, other != 0)


def where(condition: Any, x: Any, other: Any) -> Any:
    """Record `torch.where`."""
    return apply("where", condition, x, other, is_truth=_is_truth(x) and _is_truth(other))


def clamp(x: Any, min: Any = None, max: Any = None) -> Any:
    """Record `torch.clamp`."""
    x = x if min is None else apply("maximum", x, min)
    return x if max is None else apply("minimum", x, max)


def power(x: Any, exponent: Any) -> Any:
    """Record `torch.pow`."""
    if not isinstance(x, Value):
        if (base := as_number(x)) < 0:
            raise Untraceable("raises a negative number to a tensor's power")
        return where(exponent == 0, 1, (exponent * (math.log(base) if base else -math.inf)).exp())
    if isinstance(exponent, Value):
        raise Untraceable("raises a tensor to a tensor's power")
    p = as_number(exponent)
    if abs(p) == 0.5:
        return apply("sqrt", x) if p > 0 else 1 / apply("sqrt", x)
    if not p.is_integer():
        return (apply("log", x) * p).exp()
    if abs(p) > _LARGEST_WHOLE_POWER:
        raise Untraceable(f"raises a tensor to a whole power above {_LARGEST_WHOLE_POWER}")
    product: Any = reduce(partial(apply, "mul"), [x] * int(abs(p))) if p else filled(x, 1)
    return 1 / product if p < 0 else product.clone()


def _log1p(x: Any) -> Any:
    # The quotient cancels the rounding of 1 + x (Goldberg, 1991, theorem 4).
    u = x + 1
    return where((u == 1) | (x == math.inf), x, u.log() * (x / (u - 1)))


def _expm1(x: Any) -> Any:
    series = x * (1 + x * (1 / 2 + x * (1 / 6 + x * (1 / 24 + x * (1 / 120 + x / 720)))))
    return where(x.abs() < 0.2, series, x.exp() - 1)


def _tanh(x: Any) -> Any:
    e = _expm1(2 * clamp(x, -20, 20))
    return e / (e + 2)


def _nan_to_num(x: Any, nan: Any = None, posinf: Any = None, neginf: Any = None) -> Any:
    x = where(x == math.inf, _LARGEST if posinf is None else posinf, x)
    x = where(x == -math.inf, -_LARGEST if neginf is None else neginf, x)
    return where(x != x, 0 if nan is None else nan, x)


def filled(x: Value, fill_value: Any, *, dtype: Any = None, device: Any = None) -> Any:
    """Record `torch.full_like`."""
    is_truth = x.is_truth if dtype is None else dtype == torch.bool
    if not is_truth and dtype not in (None, torch.float32):
        raise Untraceable(f"computes in {dtype}")
    return x.holding(x.tape.constant(fill_value), is_truth=is_truth)


def converted(x: Any, dtype: torch.dtype) -> Any:
    """Record a cast between float32 and bool."""
    if dtype not in (torch.float32, torch.bool):
        raise Untraceable(f"computes in {dtype}")
    if x.is_truth == (dtype == torch.bool):
        return x
    return x.holding(x.cell[0]) if x.is_truth else x != 0


def _reduced(name: str, x: Value, dim: Any = None, keepdim: bool = False) -> Any:
    if x.form == "flat" or dim not in (1, -1, (1,), (-1,), [1], [-1]):
        raise Untraceable(MIXES_ROWS)
    node = x.tape.note((name, x.cell[0])) if x.form == "full" else x.cell[0]
    return x.holding(node, "row" if keepdim else "flat", x.is_truth and name == "amax")


_sum, _amax = partial(_reduced, "sum"), partial(_reduced, "amax")


def _amin(x: Any, dim: Any = None, keepdim: bool = False) -> Any:
    return -_amax(-x, dim, keepdim)


def _mean(x: Any, dim: Any = None, keepdim: bool = False) -> Any:
    return _sum(x, dim, keepdim) / x.shape[-1]


def _var(
    x: Any, dim: Any = None, unbiased: bool = True, keepdim: bool = False, *, correction: Any = None
) -> Any:
    squares = _sum((x - _mean(x, dim, True)).square(), dim, keepdim)
    return squares / max(0, x.shape[-1] - (unbiased if correction is None else correction))


def _norm(x: Any, p: Any = 2, dim: Any = None, keepdim: bool = False, *, dtype: Any = None) -> Any:
    x = converted(x, dtype or torch.float32)
    if p in (2, "fro", None):
        return _sum(x * x, dim, keepdim).sqrt()
    if abs(p) == math.inf:
        return (_amax if p > 0 else _amin)(x.abs(), dim, keepdim)
    if p == 0:
        return _sum(x != 0, dim, keepdim)
    return power(_sum(power(x.abs(), p), dim, keepdim), 1 / p)


def _linalg_norm(x: Any, ord: Any = 2, *args: Any, **options: Any) -> Any:
    return _norm(x, ord, *args, **options)


class _Extremes(tuple[Any, None]):
    """What `max` gives along a dimension, less the positions."""

    @property
    def values(self) -> Any:
        return self[0]


def _extreme(name: str, x: Any, dim: Any = None, keepdim: bool = False) -> Any:
    if isinstance(dim, Value | torch.Tensor):
        return _keeping_truth(name, x, dim)
    return _Extremes(((_amax if name == "maximum" else _amin)(x, dim, keepdim), None))


OPERATIONS: dict[str, Callable[..., Any]] = {
    **{name: partial(apply, name) for name in ("neg", "abs", "sqrt", "exp", "log", "floor")},
    **{name: partial(_truth, name) for name in ("lt", "le", "eq", "ne")},
    **{name: partial(_keeping_truth, name) for name in ("mul", "maximum", "minimum")},
    **{name: partial(_sum_or_difference, name) for name in ("add", "sub")},
    "div": divide,
    "pow": power,
    "gt": lambda x, other: _truth("lt", other, x),
    "ge": lambda x, other: _truth("le", other, x),
    "logical_and": partial(_logical, "minimum"),
    "logical_or": partial(_logical, "maximum"),
    "logical_xor": partial(_logical, "ne"),
    "logical_not": lambda x: x == 0,
    "isnan": lambda x: x != x,
    "isinf": lambda x: x.abs() == math.inf,
    "isfinite": lambda x: x.abs() < math.inf,
    "where": where,
    "masked_fill": lambda x, mask, value: where(mask, value, x),
    "nan_to_num": _nan_to_num,
    "clamp": clamp,
    "clamp_min": lambda x, min: clamp(x, min=min),
    "clamp_max": lambda x, max: clamp(x, max=max),
    "relu": lambda x, inplace=False: x.assign(clamp(x, 0)) if inplace else clamp(x, 0),
    "softshrink": lambda x, lambd=0.5: x - clamp(x, -lambd, lambd),
    "sign": lambda x: apply("sub", x > 0, x < 0),
    "ceil": lambda x: -(-x).floor(),
    "square": lambda x: x * x,
    "reciprocal": lambda x: 1 / x,
    "rsqrt": lambda x: 1 / x.sqrt(),
    "log1p": _log1p,
    "expm1": _expm1,
    "tanh": _tanh,
    "sigmoid": lambda x: 1 / (1 + (-x).exp()),
    "lerp": lambda x, end, weight: x + weight * (end - x),
    "addcmul": lambda x, tensor1, tensor2, *, value=1: x + value * tensor1 * tensor2,
    "addcdiv": lambda x, tensor1, tensor2, *, value=1: x + value * tensor1 / tensor2,
    "clone": lambda x: x.holding(x.cell[0], is_truth=x.is_truth),
    "copy": lambda x, src: src,
    "fill": lambda x, value: value,
    "zero": lambda x: 0,
    "full_like": filled,
    "zeros_like": partial(filled, fill_value=0),
    "ones_like": partial(filled, fill_value=1),
    "sum": _sum,
    "mean": _mean,
    "var": _var,
    "std": lambda *args, **options: _var(*args, **options).sqrt(),
    "amax": _amax,
    "amin": _amin,
    "max": partial(_extreme, "maximum"),
    "min": partial(_extreme, "minimum"),
    "any": lambda x, dim=None, keepdim=False: _amax(x != 0, dim, keepdim),
    "all": lambda x, dim=None, keepdim=False: ~_amax(x == 0, dim, keepdim),
    "norm": _norm,
    "linalg_norm": _linalg_norm,
    "linalg_vector_norm": _linalg_norm,
    "normalize": lambda x, p=2, dim=1, eps=1e-12: x / clamp(_norm(x, p, dim, True), eps),
}
_SYNONYMS = {
    "subtract": "sub",
    "multiply": "mul",
    "divide": "div",
    "true_divide": "div",
    "negative": "neg",
    "absolute": "abs",
    "clip": "clamp",
    "sgn": "sign",
}
OPERATIONS |= {name: OPERATIONS[same] for name, same in _SYNONYMS.items()}
