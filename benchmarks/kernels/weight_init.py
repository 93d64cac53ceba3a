"""GB of initial weights a second, beside torch's own generator, whose values depend on the plan.

    python -m benchmarks.kernels.weight_init [--threads N] [--json]

Both sides fill the same 256 MB of fp32, which has been written before.
"""

import statistics
from collections.abc import Callable
from functools import partial
from typing import Any

import torch

from benchmarks import harness
from recsys.embedding import Init, Normal, TruncatedNormal, Uniform
from recsys.embedding.init.policy import Region

WIDTH = 64
POLICIES: dict[str, tuple[Init, Callable[[torch.Tensor], object]]] = {
    "uniform": (Uniform(), torch.nn.init.uniform_),
    "normal": (Normal(), torch.nn.init.normal_),
    "truncated_normal": (TruncatedNormal(), torch.nn.init.trunc_normal_),
}


def main() -> None:
    flags = harness.parser(__doc__, rounds=5)
    flags.add_argument("--threads", type=int, default=1)
    arguments = flags.parse_args()
    torch.set_num_threads(arguments.threads)
    rows = 2**10 if arguments.quick else 10**6
    out = torch.zeros(rows, WIDTH, device=arguments.device)
    region = Region("t", (rows, WIDTH), range(rows), range(WIDTH))
    results: list[dict[str, Any]] = []
    for name, (policy, theirs) in POLICIES.items():
        sides: dict[str, Callable[[], object]] = {
            "ours": partial(policy.fill, out, region, 0),
            "torch": partial(theirs, out),
        }
        seconds = harness.take_turns(sides, arguments.rounds)
        speeds = {side: out.nbytes / 1e9 / statistics.median(seconds[side]) for side in sides}
        results.append(
            {"init": name, **speeds, "ratio": harness.ratio(seconds["torch"], seconds["ours"])}
        )
    harness.print_table("Initial weights, GB/s", results)
    if arguments.json:
        slowest = min(result["ours"] for result in results)
        harness.print_json({"slowest": slowest, "results": results})


if __name__ == "__main__":
    main()
