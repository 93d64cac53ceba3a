"""Silences what TorchRec says on every rank although its user can do nothing about it."""

import logging
import warnings
from collections.abc import Iterator
from contextlib import contextmanager

from torch.fx._symbolic_trace import is_fx_tracing


@contextmanager
def quietly() -> Iterator[None]:
    """For planning and sharding, which log each process group and each proposal that won't fit."""
    before = logging.root.manager.disable
    logging.disable(max(before, logging.WARNING))
    # TorchRec calls these deprecated names in every exchange, long after this block has ended.
    warnings.filterwarnings(
        "ignore",
        r"`torch\.distributed\.(reduce_scatter_tensor|all_gather_into_tensor)` is deprecated",
        FutureWarning,
    )
    try:
        # Its notice is logged once a process, at the first call, which would be the first lookup.
        is_fx_tracing()
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", "`broadcast_buffers` is deprecated", FutureWarning)
            # TorchRec 1.6 asks torch for a group's device in a deprecated way.
            warnings.filterwarnings("ignore", "`_get_pg_default_device`|Multiple backends are")
            yield
    finally:
        logging.disable(before)
