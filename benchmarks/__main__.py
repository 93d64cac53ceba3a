"""Every benchmark of speed and memory, one after the other, each in a process of its own."""

import argparse
import subprocess
import sys

ON_A_DEVICE = (
    ["kernels.lookup", "--rule", "rowwise_adagrad", "adam"],
    ["kernels.custom_rules"],
    ["kernels.ensemble"],
    ["kernels.idle_rows"],
    ["training.throughput"],
    ["training.throughput", "--precision", "bf16", "--models", "dlrm", "dcn_v2", "--no-memory"],
    ["training.command_line", "--models", "dlrm", "dcn_v2"],
    ["training.choices"],
    ["training.startup"],
    ["kernels.weight_init"],
    ["kernels.disk_tables"],
    ["training.checkpoint"],
    ["stream", "--parts", "step", "map", "freshness"],
)


def main() -> None:
    flags = argparse.ArgumentParser(description=__doc__)
    flags.add_argument("--device", choices=("cpu", "cuda"), default="cpu")
    device = flags.parse_args().device
    for name, *arguments in [
        *([*command, "--device", device] for command in ON_A_DEVICE),
        ["training.cpu_contention", "--models", "dlrm", "dcn_v2", "--widths", "16"],
        ["data.preparation"],
        ["data.loader"],
        ["commands"],
        ["training.planner"],
        ["training.large_catalog"],
        ["data.file_shapes"],
        ["serving.latency"],
    ]:
        print(f"\n$ python -m benchmarks.{name}", *arguments, flush=True)
        subprocess.run([sys.executable, "-m", f"benchmarks.{name}", *arguments], check=True)


if __name__ == "__main__":
    main()
