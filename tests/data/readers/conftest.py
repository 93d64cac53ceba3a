import pytest

from recsys.data.readers import jsonl as json_lines


@pytest.fixture(params=["DuckDB", "Python"])
def either_parser(request, monkeypatch):
    monkeypatch.setattr(json_lines, "_FEWEST_BYTES", 0 if request.param == "DuckDB" else 2**30)


@pytest.fixture
def log(tmp_path):
    (tmp_path / "log").mkdir()
    return tmp_path / "log"
