"""Which files of a folder a stream takes, while the folder changes."""

import shutil

from recsys.data.stream.arrivals import Arrivals, Stamp


def names_from(arrivals):
    return [arrival.name for arrival in iter(arrivals.next, False)]


def test_a_rotated_file_is_read_once_and_its_successor_is_never_read_in_part(tmp_path):
    log, arrivals = tmp_path / "log.csv", Arrivals(str(tmp_path), [], False, {})
    log.write_text("y\n1\n")
    assert names_from(arrivals) == ["log.csv"]
    log.rename(tmp_path / "log.csv.1")
    log.write_text("y\n0\n0\n")
    assert names_from(arrivals) == []
    log.write_text("y\n0\n0\n0\n")
    assert names_from(arrivals) == []
    log.rename(tmp_path / "log.csv.2")
    assert names_from(arrivals) == ["log.csv.2"]
    shutil.copy2(tmp_path / "log.csv.2", tmp_path / "twin.csv")
    assert names_from(arrivals) == ["twin.csv"]


def test_an_unfinished_name_is_read_only_where_the_path_spells_it_out(tmp_path, capsys):
    (tmp_path / "a.csv.part").write_text("y\n1\n")
    assert names_from(Arrivals(str(tmp_path), [], False, {})) == []
    assert "Passed over as unfinished" in capsys.readouterr().err
    assert names_from(Arrivals(f"{tmp_path}/*.part", [], False, {})) == ["a.csv.part"]


def test_a_replaced_side_table_is_not_read_and_hides_no_file_that_gets_its_inode(tmp_path):
    (side := tmp_path / "items.csv").write_text("item\n1\n")
    arrivals = Arrivals(str(tmp_path), [side], False, {})
    assert names_from(arrivals) == []
    side.rename(tmp_path / "a.csv").write_text("y\n1\n")
    side.write_text("item\n2\n")
    assert names_from(arrivals) == ["a.csv"]


def test_a_run_that_continues_on_a_path_with_no_files_says_so(tmp_path, capsys):
    assert names_from(Arrivals(f"{tmp_path}/typo", [], False, {1: Stamp(1, 1, 1)})) == []
    assert capsys.readouterr().err.count(f"data.path='{tmp_path}/typo': no such file") == 1
