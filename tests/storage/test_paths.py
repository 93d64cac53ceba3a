import os
import threading

import numpy as np
import pytest

from recsys.data import DataSettings, prepare
from recsys.data.preparation import origin
from recsys.data.readers.files import find_files
from recsys.errors import UserError
from recsys.storage import Address, Blocks, DamagedFileError, lease, moving, resolve_path, stores
from recsys.storage.copies import local_file
from recsys.storage.lease import Held, Lease
from recsys.storage.local import local_dir
from recsys.storage.moving import download, in_parallel, upload, upload_folder
from recsys.storage.pages import PAGE, PagedArray, PagePool
from recsys.storage.paths import fences
from tests.support.s3_server import KEY, SECRET, forget_connections

pytestmark = pytest.mark.services


def test_more_than_a_page_of_objects_is_listed_as_a_folder_would_be(bucket, tmp_path):
    names = [f"day=1/part-{n}.csv" for n in range(1030)] + ["day=10/a b+c%20é.csv", "day=2/x.csv"]
    names += ["day=1/_SUCCESS", "README.md", "_temporary/0/part.csv"]
    for name in names:
        (file := tmp_path / "log" / name).parent.mkdir(parents=True, exist_ok=True)
        file.write_text("a\n")
    upload_folder(tmp_path / "log", bucket / "log")
    for pattern in ("log", "log/", "log/day=?/*.csv", "log/**/part-7*", "log/day=2/x.csv"):
        theirs, ours = (find_files(f"{it}/{pattern}", "path") for it in (tmp_path, bucket))
        assert [str(it).replace(str(bucket), str(tmp_path)) for it in ours.files] == [
            str(it) for it in theirs.files
        ]
        assert list(ours.partitions.values()) == list(theirs.partitions.values())
        assert [it.replace(str(bucket), str(tmp_path)) for it in ours.notes] == theirs.notes
    assert len(find_files(f"{bucket}/log", "path").files) == 1032
    with pytest.raises(UserError, match=r"no such file in s3://.*Did you mean 'log'"):
        find_files(f"{bucket}/logs", "path")


def test_a_large_file_goes_both_ways_in_parts(bucket, tmp_path, monkeypatch):
    monkeypatch.setattr(moving, "PART_BYTES", 100_003)
    (tmp_path / "file").write_bytes(content := os.urandom(1_000_000))
    upload(tmp_path / "file", bucket / "file")
    download({bucket / "file": tmp_path / "back"})
    assert (tmp_path / "back").read_bytes() == content
    with (bucket / "file").open("rb") as file:
        assert file.read(5) == content[:5] and file.read() == content[5:]
        assert file.seek(-70_000, os.SEEK_END) and file.read(10**6) == content[-70_000:]


def test_an_object_that_is_written_over_gives_no_bytes_of_both(bucket, tmp_path):
    (path := bucket / "a b+c%20é").write_bytes(b"a" * 300_000)
    (listed,) = bucket.iterdir()
    with path.open("rb") as file:
        assert file.read(5) == listed.read_range(0, 5) == b"aaaaa"
        path.write_bytes(b"b" * 300_000)
        for read in (file.read, lambda: download({listed: tmp_path / "copy"})):
            with pytest.raises(UserError, match="changed while it was being read"):
                read()
    assert path.open("rb").read() == b"b" * 300_000


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({}, r"^The bucket s3://absent does not exist"),
        ({"AWS_SECRET_ACCESS_KEY": "anothersecret"}, "the credentials were refused"),
        ({"AWS_ACCESS_KEY_ID": "anotherkey"}, "the credentials were refused"),
        ({"AWS_ACCESS_KEY_ID": "", "AWS_SECRET_ACCESS_KEY": ""}, "the credentials were not found"),
    ],
)
def test_a_missing_bucket_or_bad_credentials_give_one_message(bucket, monkeypatch, change, message):
    for name, value in change.items():
        monkeypatch.setenv(name, value)
    forget_connections()
    place = (bucket if change else resolve_path("s3://absent")) / "a/b"
    for use in (place.exists, lambda: list(place.iterdir()), lambda: place.write_text("")):
        with pytest.raises(UserError, match=message) as error:
            use()
        assert not any(it in str(error.value) for it in (KEY, SECRET, "another", "\n"))
    forget_connections()


def test_a_bad_endpoint_or_name_is_explained_without_its_password(server, bucket, monkeypatch):
    with pytest.raises(UserError, match='Invalid bucket name "a!b"'):
        resolve_path("s3://a!b/c").exists()
    monkeypatch.setenv("AWS_ENDPOINT_URL", f"me:{SECRET}@127.0.0.1:{server.port}")
    forget_connections()
    with pytest.raises(UserError, match=r"Invalid endpoint: 127\.0\.0\.1:\d+\.$"):
        (bucket / "a").exists()
    forget_connections()


def test_an_object_that_is_replaced_just_after_the_listing_is_not_read_in_part(bucket, monkeypatch):
    (bucket / "log/a.csv").write_text("a,y\n" + "p,1\nq,0\n" * 20)
    input_files = origin.input_files

    def and_replace(*args):
        found = input_files(*args)
        (bucket / "log/a.csv").write_text("a,y\n" + "r,1\ns,0\n" * 40)
        return found

    monkeypatch.setattr(origin, "input_files", and_replace)
    with pytest.raises(UserError, match=r"a\.csv changed while it was being read"):
        prepare(DataSettings(f"{bucket}/log", label="y"))


def test_a_store_that_stays_down_is_given_up_and_is_not_called_damaged(server, bucket, monkeypatch):
    monkeypatch.setenv("AWS_MAX_ATTEMPTS", "1")
    monkeypatch.setattr(stores, "PATIENCE_SECONDS", 0.5)
    forget_connections()
    (bucket / "a").write_text("a")
    server.kill()
    try:
        with pytest.raises(stores.StoreError, match=r"Could not read s3://.*/a: Could not connect"):
            (bucket / "a").read_bytes()
    finally:
        server.start()
    assert (bucket / "a").read_text() == "a"


def test_of_jobs_that_start_together_one_gets_the_lease(bucket):
    leases, barrier = [Lease(bucket / "run") for _ in range(6)], threading.Barrier(6)

    def tried(its):
        barrier.wait()
        try:
            its.acquire()
        except Held:
            return False
        return True

    assert sum(in_parallel(tried, leases)) == 1
    assert sum(it.check() for it in leases) == 1
    in_parallel(Lease.release, leases)
    assert not list(bucket.iterdir())


def test_a_store_that_ignores_conditions_is_refused(bucket, monkeypatch):
    monkeypatch.setattr(Address, "create", Address.put)
    with pytest.raises(UserError, match="ignores conditional writes"):
        Lease(bucket / "run").acquire()


@pytest.mark.parametrize("before", [None, "old"])
def test_a_job_that_stalls_just_after_checking_its_lease_overwrites_nothing(
    bucket, monkeypatch, before
):
    monkeypatch.setattr(lease, "_lives", lambda record: False)
    first, second, file = Lease(bucket / "run"), Lease(bucket / "run"), bucket / "summary.json"
    first.acquire()
    if before:
        file.write_text(before)

    def check_and_stall():
        if not first.check():
            raise UserError("taken over")
        second.acquire()
        file.put(b"the successor's")

    monkeypatch.setitem(fences, bucket, check_and_stall)
    with pytest.raises(UserError, match="taken over"):
        file.write_text("stale")
    assert file.read_text() == "the successor's"
    first.release()
    assert second.check()
    second.release()


def test_copies_make_room_for_each_other_and_follow_their_objects(bucket, monkeypatch):
    monkeypatch.setenv("RECSYS_LOCAL_GB", str(6500 / 2**30))
    for number in range(10):
        (bucket / str(number)).write_bytes(bytes([number]) * 1000)
        assert local_file(bucket / str(number)).read_bytes() == bytes([number]) * 1000
    assert sorted(it.name for it in local_dir().glob("copies/*/*")) == list("456789")
    (bucket / "9").write_bytes(b"new")
    assert local_file(bucket / "9").read_bytes() == b"new"


@pytest.mark.parametrize("width", [1, 37, PAGE // 4 + 9])
def test_pages_give_the_arrays_values_within_their_room(bucket, tmp_path, width):
    rng, dtype = np.random.default_rng(0), np.dtype([("a", "<i4", (width,))])
    array = rng.integers(2**31, size=(PAGE * 10 // width, width), dtype="<i4").view(dtype).ravel()
    (tmp_path / "entry").mkdir()
    array.tofile(tmp_path / "entry/a.bin")
    Blocks.write_for(tmp_path / "entry/a.bin")
    upload_folder(tmp_path / "entry", bucket)

    def opened(key):
        pool = PagePool(key, {bucket / "a.bin": array.nbytes}, 20 * PAGE)
        return PagedArray(pool, bucket / "a.bin", array.nbytes, dtype)

    def agrees(paged):
        picks = [np.random.default_rng(n).integers(len(array), size=n) for n in (0, 1, 9, 150)]
        return all((paged[it] == array[it]).all() for it in picks)

    assert all(in_parallel(agrees, [opened("shared"), opened("shared")]))
    assert (opened("shared")["a"] == array["a"]).all()
    assert sum(it.stat().st_size for it in local_dir().glob("copies/*/*")) <= 21 * PAGE
    (bucket / "a.bin").write_bytes(bytes(array.nbytes))
    with pytest.raises(DamagedFileError, match=r"s3://.*/a.bin.*checksum from byte 0 on"):
        opened("other")[np.array([0])]
