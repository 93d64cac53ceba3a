import pyarrow as pa
import pytest

from recsys.data.readers.files import find_files
from recsys.storage.moving import upload_folder
from tests.support.logs import contents, prepared

pytestmark = pytest.mark.services


def test_a_delta_table_in_a_store_is_read_through_its_log(bucket, tmp_path):
    deltalake = pytest.importorskip("deltalake")
    for users in (["a", "b", "c"], ["d", "e", "f"]):
        table = pa.table({"user": users, "town": ["New York", "New York", "Rome"], "y": [0, 1, 1]})
        deltalake.write_deltalake(tmp_path / "log", table, mode="overwrite", partition_by=["town"])
    upload_folder(tmp_path / "log", bucket / "log")
    found = contents(prepared(bucket / "log"))
    assert (found["user"], found["town"]) == (users, table["town"].to_pylist())
    assert len(find_files(f"{bucket}/log/town=Rome", "path").files) == 1
