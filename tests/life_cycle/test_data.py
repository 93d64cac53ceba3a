"""Settings that go with few others, and so are no axis, live a whole life."""

import numpy as np
import pytest

from tests.life_cycle.axes import PLAIN, life_of
from tests.life_cycle.stages import Life, live

SHORT = ["device=cpu", "trainer.batch_size=10", "embedding_dim=8", "data=file"]
STREAMED = PLAIN | {"vocabulary": "lru", "label": "some missing", "feature": "list"}
LATE_LABELS = ["data.label_delay=1d", "trainer.order=time", "trainer.restart_tables=true"]
STREAM = ["data.stream=true", "data.shuffle_rows=25", "export.every=2"]


def of_sequences(folder, name, *model):
    rng = np.random.default_rng(0)
    for file, users, most in (("train.txt", 20, 9), ("test.txt", 23, 3)):
        lines = [rng.permutation(19)[: rng.integers(1, most)] for _ in range(users)]
        text = (f"u{user} {' '.join(map(str, its))}\n" for user, its in enumerate(lines))
        (folder / file).write_text("".join(text))
    settings = [
        *(f"data.path={folder}/train.txt", f"data.test_path={folder}/test.txt"),
        *("data.format=sequences", "data.split=leave_one_out"),
        *("data.features.before={kind:history,max_length:3}", "model.top_k=[3]", *model),
    ]
    return Life([*SHORT, *settings], folder / name, folder / "test.txt", None, True)


def test_a_row_has_one_score_all_through_a_models_life(files, tmp_path):
    lives = [
        of_sequences(tmp_path, "towers", "model=two_tower", "model.negatives=4"),
        of_sequences(tmp_path, "sasrec", "model=sasrec", "dense_optimizer.eps=1e-3"),
        life_of(PLAIN, files, tmp_path / "sampled", "data.negatives_kept=0.25"),
        life_of(PLAIN | {"label": "drawn"}, files, tmp_path / "context", "data.context=[price]"),
        life_of(PLAIN, files, tmp_path / "in passes", "trainer.micro_batches=3", *LATE_LABELS),
        life_of(STREAMED, files, tmp_path / "streamed", *STREAM),
    ]
    live(lives, ranks=2)


@pytest.mark.pairs
def test_a_compiled_model_lives_as_any_other(files, tmp_path):
    case = PLAIN | {"vocabulary": "lru", "average": "0.7"}
    live([life_of(case, files, tmp_path, "trainer.compile=true", "model.hidden=[8]")], ranks=2)
