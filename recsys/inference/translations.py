"""torch operators whose usual ONNX form is slow on the long lists of a request's histories."""

from collections.abc import Callable
from typing import Any

import torch
from onnxscript import INT64
from onnxscript import opset18 as op


def _repeat_interleave(repeats: Any, output_size: Any = None) -> Any:
    """A running count of where rows end. The usual form compares every row with every entry."""
    axis = op.Constant(value_int=0)
    zero, one, last = (op.Constant(value_ints=[value]) for value in (0, 1, -1))
    ends = op.CumSum(op.Cast(repeats, to=INT64.dtype), axis)
    marks = op.Expand(zero, op.Add(op.Gather(ends, last), one))
    marks = op.ScatterElements(marks, ends, op.Expand(one, op.Shape(ends)), reduction="add")
    return op.Slice(op.CumSum(marks, axis), zero, last)


def _prelu(x: Any, weight: Any) -> Any:
    """ONNX Runtime's own kernel branches on every value, and takes four times as long."""
    slopes = op.Reshape(weight, op.Constant(value_ints=[-1, *[1] * (len(x.shape) - 2)]))
    positive = op.Relu(x)
    return op.Add(positive, op.Mul(op.Sub(x, positive), slopes))


TRANSLATIONS: dict[Callable[..., Any], Callable[..., Any]] = {
    torch.ops.aten.repeat_interleave.Tensor: _repeat_interleave,
    torch.ops.aten.prelu.default: _prelu,
}
