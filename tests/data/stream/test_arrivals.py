"""Which files of a folder a stream takes, while the folder changes."""

import gzip
import shutil

from recsys.data.stream.arrivals import Arrivals
from recsys.data.stream.contents import Contents, Stamp
from recsys.storage import resolve_path


def names_from(arrivals):
    return [it.name for it in iter(arrivals.next, False) if not it.match.is_copy]


def test_a_rotated_log_is_known_by_its_content_and_its_name_serves_again(tmp_path):
    log, arrivals = tmp_path / "log.csv", Arrivals(str(tmp_path), [], False, Contents())
    log.write_text("y\n1\n")
    assert names_from(arrivals) == ["log.csv"]
    log.rename(tmp_path / "log.csv.1")
    log.write_text("y\n0\n0\n")
    (_, successor) = iter(arrivals.next, False)
    assert (successor.name, successor.match.earlier) == ("log.csv", None)
    (tmp_path / "log.csv.2.gz").write_bytes(gzip.compress(b"y\n1\n"))
    log.replace(tmp_path / "log.csv.1")
    shutil.copy(tmp_path / "log.csv.1", tmp_path / "twin.csv")
    assert names_from(arrivals) == []


def test_an_object_that_a_store_moves_by_copying_is_known(tmp_path):
    folder = resolve_path(f"memory://{tmp_path.name}/log")
    (folder / "a.csv").write_text("y\n1\n")
    arrivals = Arrivals(str(folder), [], False, Contents())
    assert names_from(arrivals) == ["a.csv"]
    (folder / "done/a.csv").write_bytes((folder / "a.csv").read_bytes())
    (folder / "a.csv").unlink()
    (folder / "b.csv").write_text("y\n0\n")
    assert names_from(arrivals) == ["b.csv"]


def test_equal_files_of_two_partitions_hold_different_rows(tmp_path):
    arrivals = Arrivals(str(tmp_path), [], False, Contents())
    for folder in ("shop=a", "shop=b", "spare", "spare/shop=b"):
        (tmp_path / folder).mkdir()
        (tmp_path / folder / "0.csv").write_text("y\n1\n")
    assert names_from(arrivals) == ["shop=a/0.csv", "shop=b/0.csv"]


def test_an_unfinished_name_is_read_only_where_the_path_spells_it_out(tmp_path, capsys):
    (tmp_path / "a.csv.part").write_text("y\n1\n")
    assert names_from(Arrivals(str(tmp_path), [], False, Contents())) == []
    assert "Passed over as unfinished" in capsys.readouterr().err
    assert names_from(Arrivals(f"{tmp_path}/*.part", [], False, Contents())) == ["a.csv.part"]


def test_a_replaced_side_table_is_not_read_and_hides_no_file_that_gets_its_inode(tmp_path):
    (side := tmp_path / "items.csv").write_text("item\n1\n")
    arrivals = Arrivals(str(tmp_path), [side], False, Contents())
    assert names_from(arrivals) == []
    side.rename(tmp_path / "a.csv").write_text("y\n1\n")
    side.write_text("item\n2\n")
    assert names_from(arrivals) == ["a.csv"]


def test_a_run_that_continues_on_a_path_with_no_files_says_so(tmp_path, capsys):
    (known := Contents()).add(Stamp(1, 0, 1, 1))
    assert names_from(Arrivals(f"{tmp_path}/typo", [], False, known)) == []
    assert capsys.readouterr().err.count(f"data.path='{tmp_path}/typo': no such file") == 1
