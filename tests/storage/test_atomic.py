import json

import pytest

from recsys.errors import UserError
from recsys.storage import (
    AtomicWrite,
    DamagedFileError,
    Format,
    atomic_write,
    discard_drafts,
    discard_drafts_of,
    remove_whole,
    write_whole,
)

pytestmark = pytest.mark.quick


def names_in(folder):
    return sorted(path.name for path in folder.iterdir())


def test_a_failure_leaves_the_old_content_and_no_draft(tmp_path):
    write_whole(tmp_path / "a.txt", "old")
    with pytest.raises(KeyboardInterrupt), atomic_write(tmp_path / "a.txt") as draft:
        draft.write_text("new")
        raise KeyboardInterrupt
    assert names_in(tmp_path) == ["a.txt"] and (tmp_path / "a.txt").read_text() == "old"


@pytest.mark.parametrize("name", ["folder", "[a] *", "é" * 127])
def test_a_folder_is_not_seen_before_it_is_whole(tmp_path, name):
    with atomic_write(tmp_path / "new" / name) as draft:
        draft.mkdir()
        (draft / "part").write_text("x")
        assert not (tmp_path / "new" / name).exists()
    assert names_in(tmp_path / "new") == [name] and names_in(tmp_path / "new" / name) == ["part"]
    remove_whole(tmp_path / "new" / name)
    assert names_in(tmp_path / "new") == []


def test_a_folder_that_holds_something_is_never_replaced(tmp_path):
    write_whole(tmp_path / "mine" / "notes", "keep")
    with (
        pytest.raises(UserError, match="Could not write"),
        atomic_write(tmp_path / "mine") as draft,
    ):
        draft.mkdir()
    assert names_in(tmp_path) == ["mine"] and names_in(tmp_path / "mine") == ["notes"]


def test_the_drafts_of_one_name_are_dropped_without_those_of_another(tmp_path):
    drafts = [AtomicWrite.of(tmp_path / name) for name in ("[a]", "[a]", "a")]
    for draft in drafts:
        draft.path.mkdir()
    discard_drafts_of(tmp_path / "[a]")
    assert names_in(tmp_path) == [drafts[2].path.name]
    discard_drafts(tmp_path)
    assert names_in(tmp_path) == []


def test_a_release_reads_its_own_format_and_earlier_ones(tmp_path):
    Format(2).write(tmp_path / "a.json", {"x": 1})
    assert json.loads((tmp_path / "a.json").read_text()) == {"format": 2, "x": 1}
    assert Format(2).read(tmp_path / "a.json")["x"] == Format(3).read(tmp_path / "a.json")["x"] == 1
    with pytest.raises(UserError, match=r"a\.json has format 2.*up to 1\. Upgrade") as refusal:
        Format(1).read(tmp_path / "a.json")
    assert not isinstance(refusal.value, DamagedFileError)


@pytest.mark.parametrize(
    "content", [None, b"", b"\xff\0", b"[1]", b"{}", b'{"format": "1"}', b'{"format": 0}']
)
def test_anything_else_is_damage(tmp_path, content):
    if content is not None:
        (tmp_path / "a.json").write_bytes(content)
    with pytest.raises(DamagedFileError, match=r"a\.json is damaged or missing"):
        Format(1).read(tmp_path / "a.json")
