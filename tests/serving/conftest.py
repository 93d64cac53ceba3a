import pytest

from tests.serving.shop import exported
from tests.support.servers import serving_in_thread

LIMITS = ["--max-body-mb", 0.1, "--max-rows", 100, "--max-top-k", 20, "--max-waiting", 3]


@pytest.fixture(scope="module")
def ranking(tmp_path_factory):
    return exported(tmp_path_factory, "ranking")


@pytest.fixture(scope="module")
def towers(tmp_path_factory):
    return exported(tmp_path_factory, "towers")


@pytest.fixture(scope="module")
def server(ranking):
    with serving_in_thread(ranking, *LIMITS) as client:
        yield client


@pytest.fixture(scope="module")
def both(towers, ranking):
    with serving_in_thread(towers, "--ranker", ranking, "--candidates", 12, *LIMITS) as client:
        yield client
