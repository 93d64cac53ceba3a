import multiprocessing
import os
import shutil

import pytest

from recsys.storage import lease
from recsys.storage.lease import Held, Lease
from tests.support.servers import until


def _hold_and_die(stem):
    Lease(stem).acquire()
    os._exit(0)


def test_one_holds_it_until_it_lets_go_and_a_copy_of_the_folder_is_free(tmp_path):
    (tmp_path / "run").mkdir()
    first, second = Lease(tmp_path / "run/a"), Lease(tmp_path / "run/a")
    first.acquire()
    with pytest.raises(Held, match=f"process {os.getpid()} on"):
        second.acquire()
    for other in (tmp_path / "run/b", shutil.copytree(tmp_path / "run", tmp_path / "copy") / "a"):
        (free := Lease(other)).acquire()
        free.release()
    first.release()
    second.acquire()
    assert second.check() and not first.check()
    second.release()
    assert not list(tmp_path.glob("*/*"))


def test_that_of_a_dead_process_is_free_at_once(tmp_path, monkeypatch):
    monkeypatch.setattr(lease, "EXPIRY_SECONDS", 10**6)
    process = multiprocessing.get_context("fork").Process(
        target=_hold_and_die, args=[tmp_path / "a"]
    )
    process.start()
    process.join()
    (mine := Lease(tmp_path / "a")).acquire()
    assert [path.name for path in tmp_path.iterdir()] == ["a.lease-2"]
    mine.release()


def test_from_another_machine_it_is_free_once_it_stops_being_renewed(tmp_path, monkeypatch):
    machines = iter(range(10**9))
    monkeypatch.setattr(lease, "_machine", lambda: str(next(machines)))
    monkeypatch.setattr(lease, "BEAT_SECONDS", 0.01)
    first, second = Lease(tmp_path / "a"), Lease(tmp_path / "a")
    first.acquire()
    with pytest.raises(Held):
        second.acquire()
    stalled = first._record(0)
    monkeypatch.setattr(first, "_record", lambda beat: stalled)
    until(lambda: (tmp_path / "a.lease-1").read_text().startswith(stalled))
    monkeypatch.setattr(lease, "EXPIRY_SECONDS", 0.2)
    second.acquire()
    until(lambda: first.is_lost)
    first.release()
    assert second.check()
    second.release()
