"""CPU seconds of `recsys plan` for many tables, from the config to the text, after the imports.

    python -m benchmarks.training.planner [--tables 1000 10000] [--ranks 1 2 8 64] [--json]

Tables have 100 to 10 million rows of width 64, under Adagrad. The GPUs, 8 to a node, have ten times
the memory that they need (roomy), 2% more (tight), or half of it (short, which is refused).
"""

import statistics
import tempfile
import time
from pathlib import Path

import numpy as np
import yaml

from benchmarks import harness
from recsys import UserError, app

MEMORY = {"roomy": 10.0, "tight": 1.02, "short": 0.5}
WIDTH = 64


def write_recipe(file: Path, tables: int) -> float:
    """Returns the GiB of GPU memory that the tables ask for."""
    generator = np.random.default_rng(0)
    rows = (10 ** generator.uniform(2, 7, tables)).astype(int).tolist()
    lengths = generator.choice([1, 1, 1, 3, 20], tables).tolist()
    described = {f"t{n}": {"rows": rows[n], "ids_per_bag": lengths[n]} for n in range(tables)}
    groups = {"data": "described", "model": "dcn_v2", "optimizer": "adagrad"}
    recipe = {
        "defaults": [*({f"override /{key}": name} for key, name in groups.items()), "_self_"],
        "embedding_dim": WIDTH,
        "model": {"rank": 8, "hidden": [8]},
        "trainer": {"batch_size": 512},
        "data": {"tables": described},
    }
    file.write_text(yaml.safe_dump(recipe))
    return sum(rows) * WIDTH * 8 / 0.85 / 2**30


def seconds_to_plan(recipe: Path, ranks: int, gb: float, fits: bool) -> float:
    sizes = {"world_size": ranks, "ranks_per_node": min(ranks, 8), "device_gb": gb / ranks}
    cluster = [f"cluster.{key}={value}" for key, value in sizes.items()]
    start = time.process_time()
    try:
        text = app.plan([f"experiment={recipe}", "cluster.host_gb=100000", *cluster]).render()
    except UserError as error:
        text = str(error)
    seconds = time.process_time() - start
    assert text.startswith("Plan for" if fits else "The tables don't fit"), text[:300]
    return seconds


def main() -> None:
    flags = harness.parser(__doc__, rounds=3)
    flags.add_argument("--tables", type=int, nargs="+", default=[1000, 10000])
    flags.add_argument("--ranks", type=int, nargs="+", default=[1, 2, 8, 64])
    arguments = flags.parse_args()
    rows = []
    with tempfile.TemporaryDirectory() as folder:
        recipe = Path(folder, "many.yaml")
        for tables in [30] if arguments.quick else arguments.tables:
            gb = write_recipe(recipe, tables)
            for ranks in arguments.ranks:
                seconds = {
                    name: statistics.median(
                        seconds_to_plan(recipe, ranks, gb * factor, factor > 1)
                        for _ in range(arguments.rounds)
                    )
                    for name, factor in MEMORY.items()
                }
                rows.append({"tables": tables, "ranks": ranks, **seconds})
    harness.print_table("CPU seconds to plan", rows)
    if arguments.json:
        harness.print_json({"rows": rows, "worst": max(row[m] for row in rows for m in MEMORY)})


if __name__ == "__main__":
    main()
