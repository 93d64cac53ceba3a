"""Seconds from importing torch and TorchRec to the end of the demo's first step, on 2 ranks.

    python -m benchmarks.training.startup [--json]

A first launch fills the caches of prepared data and compiled kernels, and is shown apart.
Importing recsys and its other libraries is counted, and also shown by itself.
"""

import os
import subprocess
import sys
import tempfile
import time

from benchmarks import harness


def first_step(device: str) -> None:
    from recsys.cli.installation import require_torchrec

    require_torchrec()
    start = time.perf_counter()
    from recsys import distributed
    from recsys.app.training import open_trainer
    from recsys.config import compose

    imports = time.perf_counter() - start
    with open_trainer(compose(["experiment=demo", f"device={device}"])) as trainer:
        trainer.step.take(*next(trainer.step.batches(0, 1)))
        distributed.say(f"\nseconds {time.perf_counter() - start} {imports}")


def main() -> None:
    arguments = harness.parser(__doc__, rounds=7).parse_args()
    if "LOCAL_RANK" in os.environ:
        first_step(arguments.device)
        return
    ranks = "2" if arguments.device == "cpu" else "gpu"
    launch = [
        sys.executable,
        "-m",
        "torch.distributed.run",
        "--standalone",
        "--nproc-per-node",
        ranks,
    ]
    command = [*launch, "-m", "benchmarks.training.startup", "--device", arguments.device]
    seconds, imports = [], []
    with tempfile.TemporaryDirectory() as folder:
        environment = os.environ | {
            "RECSYS_CACHE_DIR": folder,
            "NUMBA_CACHE_DIR": folder,
            "PYTHONPATH": os.pathsep.join(sys.path),
            "PYTHONDONTWRITEBYTECODE": "",
        }
        for _ in range(arguments.rounds + 1):
            output = subprocess.run(
                command, cwd=folder, env=environment, capture_output=True, text=True, check=True
            )
            total, importing = output.stdout.split("\nseconds ")[1].split()[:2]
            seconds.append(float(total))
            imports.append(float(importing))
    warm, warm_imports = harness.Spread.of(seconds[1:]), harness.Spread.of(imports[1:])
    print(f"To the end of the first step: {warm} s warm, {seconds[0]:.2f} s at the first launch")
    print(f"Of the warm time, importing recsys and its other libraries: {warm_imports} s")
    if arguments.json:
        harness.print_json(
            {"seconds": warm, "import_seconds": warm_imports, "first_seconds": seconds[0]}
        )


if __name__ == "__main__":
    main()
