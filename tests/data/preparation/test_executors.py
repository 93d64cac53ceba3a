"""Local workers and Ray give the same bytes, whatever is killed."""

import os
import secrets
import shutil
import signal
import socket
import subprocess
import sys
import tempfile
import time
from contextlib import closing, suppress
from functools import partial
from pathlib import Path

import psutil
import pytest

from recsys.data import PrepareSettings
from recsys.data.preparation import parse, ray_executor
from recsys.data.preparation.ray_executor import RayExecutor
from recsys.errors import UserError
from recsys.storage import checksums_of
from tests.data.preparation.dying import parse_or_die
from tests.data.preparation.sharded_logs import HISTORIES, log, made
from tests.support.logs import write

pytestmark = [pytest.mark.quick, pytest.mark.usefixtures("cache")]


def test_any_number_of_workers_gives_the_same_bytes(tmp_path, cache):
    path, settings = write(tmp_path / "a.csv", log()), HISTORIES | {"negatives": 1}
    expected = checksums_of(made(path, **settings).folder)
    shutil.rmtree(cache)
    assert checksums_of(made(path, PrepareSettings(workers=3), **settings).folder) == expected


_KILLED = """if True:
    import os, signal, sys, psutil
    from recsys.data import DataSettings, PrepareSettings, prepare
    from recsys.data.preparation import counting, parse, pipeline
    parse.SPLIT_BYTES, counting.PARTITION_IDS = 6000, 100
    def kill(*_):
        print(*(child.pid for child in psutil.Process().children()), flush=True)
        os.kill(os.getpid(), signal.SIGKILL)
    pipeline.fit = kill
    settings = DataSettings(sys.argv[1], label="y", unknown_rate=0)
    prepare(settings, where=PrepareSettings(workers=2))
"""


def test_finished_shards_survive_a_kill_and_workers_do_not(tmp_path, cache, read):
    path = write(tmp_path / "a.csv", log())
    # The pipe closes only once the workers have ended too.
    killed = subprocess.run(
        [sys.executable, "-c", _KILLED, path], capture_output=True, text=True, timeout=60
    )
    assert killed.returncode == -signal.SIGKILL and len(killed.stdout.split()) >= 2
    continued = checksums_of(made(path).folder)
    assert not read
    shutil.rmtree(cache)
    assert checksums_of(made(path).folder) == continued


def test_a_killed_worker_is_one_message(tmp_path, monkeypatch):
    monkeypatch.setattr(parse, "_run", partial(parse_or_die, tmp_path))
    with pytest.raises(UserError, match=r"One of the 2 processes .* lower prepare\.workers"):
        made(write(tmp_path / "a.csv", log()), PrepareSettings(workers=2))


def test_ray_is_an_extra(tmp_path, monkeypatch):
    monkeypatch.setattr(ray_executor, "find_spec", lambda name: None)
    with pytest.raises(UserError, match=r"pip install 'recsys\[ray\]'"):
        made(write(tmp_path / "a.csv", log()), PrepareSettings("ray"))
    with pytest.raises(UserError, match=r"needs prepare\.engine=ray"):
        PrepareSettings(address="head:6379")


_TOKEN = secrets.token_hex()  # Ray reads it once in a process.
_CLUSTER = """if True:
    import sys
    from ray._private.node import Node
    from ray.cluster_utils import Cluster
    # Even with no dashboard and no usage reports, this process asks cloud metadata servers.
    Node.start_api_server = lambda *_, **__: None
    cluster = Cluster()
    node = {"num_cpus": 1, "num_gpus": 0, "object_store_memory": 80 * 2**20}
    node |= {"node_ip_address": "127.0.0.1", "include_log_monitor": False}
    cluster.add_node(include_dashboard=False, no_monitor=True, **node)
    cluster.add_node(**node)
    print(cluster.address, flush=True)
    sys.stdin.read()
    cluster.shutdown()
"""


@pytest.fixture
def loopback(monkeypatch):
    """Ray reads these as it is imported."""
    monkeypatch.setenv("RAY_USAGE_STATS_ENABLED", "0")
    monkeypatch.setenv("RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER", "0")  # Or Ray looks for a network.
    monkeypatch.setenv("RAY_AUTH_MODE", "token")


@pytest.fixture
def two_nodes(monkeypatch, loopback):
    """The address of a Ray cluster on loopback, and the process that holds it."""
    monkeypatch.setenv("RAY_AUTH_TOKEN", _TOKEN)
    monkeypatch.setenv("PYTHONPATH", str(Path(__file__).parents[3]), prepend=os.pathsep)
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as folder:
        monkeypatch.setenv("RAY_TMPDIR", folder)  # A socket's path must be short.
        with subprocess.Popen([sys.executable, "-c", _CLUSTER], **pipes) as holder:
            address = holder.stdout.readline().strip()
            assert address.startswith("127.0.0.1:")
            yield address, psutil.Process(holder.pid)


@pytest.mark.services
def test_ray_gives_the_same_bytes_though_a_worker_is_killed(
    tmp_path, monkeypatch, two_nodes, cache
):
    address, holder = two_nodes
    monkeypatch.chdir(tmp_path)
    write(tmp_path / "a.csv", log())
    on_cluster, settings = PrepareSettings("ray", address=address), HISTORIES | {"negatives": 1}
    expected = checksums_of(made("a.csv", **settings).folder)
    shutil.rmtree(cache)
    with monkeypatch.context() as patch:
        patch.setattr(parse, "_run", partial(parse_or_die, tmp_path))
        assert checksums_of(made("a.csv", on_cluster, **settings).folder) == expected
    assert (tmp_path / "killed").exists() and len([*tmp_path.glob("node-*")]) == 2

    with Path("a.csv").open("a") as file:
        file.write("u1,i1\n")
    with pytest.raises(UserError, match=r"^a\.csv, line 602, column 'when'"):
        made("a.csv", on_cluster, **settings)
    hosts = set()
    for process in holder.children(recursive=True):
        with suppress(psutil.NoSuchProcess):
            ends = (end for it in process.net_connections() for end in (it.laddr, it.raddr) if end)
            hosts |= {end.ip.removeprefix("::ffff:") for end in ends}
    assert hosts == {"127.0.0.1"}


@pytest.fixture
def short_of_memory(monkeypatch):
    monkeypatch.setenv("RAY_memory_usage_threshold", "0.001")
    monkeypatch.setenv("RAY_task_oom_retry_delay_base_ms", "10")


@pytest.mark.services
def test_ray_gives_up_on_a_job_that_is_always_killed_for_memory(short_of_memory, two_nodes):
    with (
        closing(RayExecutor(lambda *_: None, two_nodes[0], None)) as ray,
        pytest.raises(UserError, match="memory"),
    ):
        list(ray.map("sleeping", time.sleep, [60, 60], 2))


@pytest.mark.services
def test_a_ray_cluster_that_is_down_is_one_message(tmp_path, loopback):
    with socket.socket() as deaf:
        deaf.bind(("127.0.0.1", 0))
        address = "{}:{}".format(*deaf.getsockname())
        with pytest.raises(UserError, match=f"could not join a Ray cluster at {address}.*refused"):
            made(write(tmp_path / "a.csv", log()), PrepareSettings("ray", address=address))
