"""Folders of small click files, in which `x` numbers the rows."""

import numpy as np

from recsys import distributed
from recsys.app.training import open_trainer
from recsys.errors import UserError
from tests.support.runs import SignalledStep, config_of

HEADER = "y,x,user,item\n"


def lines(first, count):
    rng = np.random.default_rng(first)
    users, items = rng.integers(12, size=count) + first // 10, rng.integers(9, size=count)
    labels = (items % 2) ^ (rng.random(count) < 0.2)
    rows = zip(labels, range(first, first + count), users, items, strict=True)
    return "".join(f"{y},{x},u{user},i{item}\n" for y, x, user, item in rows)


def write_files(folder, sizes, first_file=0, first_row=0):
    folder.mkdir(exist_ok=True)
    for number, size in enumerate(sizes, first_file):
        (folder / f"part-{number}.csv").write_text(HEADER + lines(first_row, size))
        first_row += size


def settings_for(folder):
    return [
        *("data=file", f"data.path={folder}", "data.stream=true", "data.label=y"),
        *("data.user=user", "data.item=item", "data.features.x={kind:number,transform:none}"),
        *("model.hidden=[8]", "model.cross_layers=1", "model.dropout=0.2", "embedding_dim=8"),
        *("tables.user.capacity=10", "tables.item.capacity=20", "trainer.batch_size=8"),
        *("device=cpu", "trainer.log_every=2", "dense_optimizer.lr=1e-4"),
        "data.shuffle_rows=1",
    ]


class Watching(SignalledStep):
    """Notes the `x` of each step's global batch."""

    def __init__(self, step, number, signal_number):
        super().__init__(step, number, signal_number)
        self.seen = []

    def take(self, number, batch, *more, **options):
        self.seen.append(
            distributed.gather_rows(batch.numbers)[: batch.total_rows, 0].int().tolist()
        )
        return super().take(number, batch, *more, **options)


def stream(settings, folder, *more, signal_at=None):
    """How the run ended, and the rows of each of its steps."""
    watching = Watching(None, None, None)
    try:
        with open_trainer(config_of(settings, folder, *more)) as trainer:
            trainer.step = watching = Watching(trainer.step, signal_at, 15)
            return trainer.fit(), watching.seen
    except (UserError, SystemExit) as end:
        return end, watching.seen


def flat(steps):
    return [row for rows in steps for row in rows]
