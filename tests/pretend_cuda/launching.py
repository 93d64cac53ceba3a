"""Ranks on the pretend device, forked from a process that has installed it once."""

import functools
import importlib
import multiprocessing
import os
from concurrent.futures import ProcessPoolExecutor

from tests.pretend_cuda import device

DEVICES = 4


def run_on_pretend_gpus(world_size, work, *args, **options):
    """As `tests.ranks.run_ranks`, with a pretend GPU for each rank and an NCCL group."""
    if reason := device.obstacle():
        import pytest

        (pytest.fail if os.environ.get("CI") else pytest.skip)(reason)
    return _server().submit(_launch, dict(os.environ), world_size, work, args, options).result()


@functools.cache
def _server():
    # The device must come before torch, so this can't be a fork of the caller.
    return ProcessPoolExecutor(1, multiprocessing.get_context("spawn"), _start)


def _start():
    os.environ.update(TRITON_INTERPRET="1", OMP_NUM_THREADS="1")
    device.install(DEVICES)
    importlib.import_module("tests.preload")


def _launch(environment, world_size, work, args, options):
    from tests.ranks import run_ranks

    os.environ.clear()
    os.environ.update(environment, TRITON_INTERPRET="1")
    fork = multiprocessing.get_context("fork")
    return run_ranks(world_size, work, *args, device="cuda", context=fork, **options)
