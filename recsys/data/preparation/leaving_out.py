"""What a user is told about the rows that a leave-one-out split can't treat as the papers do."""

import numpy as np

from recsys.data.encoder.transforms import Transforms
from recsys.data.preparation.scratch import pieces
from recsys.data.settings import SPLITS


def notes_on_held_out(fitted: Transforms) -> list[str]:
    """Notes that count the held-out items that are new or repeated."""
    if (log := fitted.state.events) is None:
        return []
    trained = fitted.state.catalogs["item"].counts > 0
    unseen, repeats = np.zeros((2, len(SPLITS)), np.int64)
    for users in pieces(len(log.offsets) - 1):
        offsets = log.offsets[users.start : users.stop + 1]
        events = log.events[offsets[0] : offsets[-1]]
        pairs = np.repeat(np.arange(len(offsets) - 1), np.diff(offsets)) << 32 | events["item"]
        unseen += np.bincount(events["part"][~trained[events["item"]]], minlength=len(SPLITS))
        for part in range(1, len(SPLITS)):
            earlier = pairs[events["part"] < part]
            repeats[part] += np.isin(pairs[events["part"] == part], earlier).sum()
    fates = {
        "have an item that no training row has. They count, and it is an unknown id": unseen,
        "repeat an item of their user's. Recall ranks only new items, and leaves them out": repeats,
    }
    return [
        f"{' and '.join(found)} rows {fate}."
        for fate, counts in fates.items()
        if (found := [f"{n:,} {part}" for part, n in zip(SPLITS[1:], counts[1:], strict=True) if n])
    ]
