"""Count what a steady training step starts on the GPU, by source line.

python -m tests.support.pretend_cuda.operations [--ranks N] [key=value ...]

An operation is a Triton kernel, or one of torch's operators that reads or writes the device's
values. Views and allocations don't count. Some operators start several kernels, such as a sort.
"""

import contextlib
from collections import Counter
from unittest import mock

from tests.support.pretend_cuda.waits import culprit, report

_FREE = {"empty", "empty_like", "empty_strided", "new_empty", "new_empty_strided", "_unsafe_view"}
_FREE |= {"record_stream", "is_pinned", "_local_scalar_dense", "set_", "resize_", "_pin_memory"}


@contextlib.contextmanager
def counting_operations():
    """In a rank on the pretend device: the block's operations, by source line and name."""
    import torch
    from torch.utils._python_dispatch import TorchDispatchMode, _disable_current_modes
    from torch.utils._pytree import tree_leaves
    from triton.runtime.interpreter import GridExecutor

    found, launch = Counter(), GridExecutor.__call__

    class Counting(TorchDispatchMode):
        def __torch_dispatch__(self, operator, types, arguments=(), options=None):
            result, name = operator(*arguments, **(options or {})), operator.overloadpacket.__name__
            leaves = tree_leaves((arguments, result))
            on_device = any(isinstance(it, torch.Tensor) and it.is_cuda for it in leaves)
            is_view = operator.is_view or torch.Tag.inplace_view in operator.tags
            if on_device and not is_view and name not in _FREE:
                found[f"{culprit()}: {name}"] += 1
            return result

    def counted_launch(self, *arguments, **options):
        found[f"{culprit()}: {self.fn.__name__}"] += 1
        with _disable_current_modes():
            return launch(self, *arguments, **options)

    with Counting(), mock.patch.object(GridExecutor, "__call__", counted_launch):
        yield found


if __name__ == "__main__":
    report(__doc__, counting_operations)
