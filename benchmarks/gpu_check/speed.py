"""The kernels and the step, beside rivals and the bandwidth's floor, and with other settings."""

import json
import statistics
from typing import Any

from benchmarks.gpu_check.processes import Section, python, quoted, run_together

_REHEARSAL = "--device cpu --quick --rounds 1 --widths 16"


def time_kernels(with_fbgemm: bool, rehearse: bool, deadline: float) -> Section:
    """Beside FBGEMM, or without its kernels beside `nn.EmbeddingBag`."""
    rule = "rowwise_adagrad" if with_fbgemm else "adam"
    where = _REHEARSAL if rehearse else "--device cuda --batch-size 16384"
    result = _result(
        f"benchmarks.kernels.lookup --backend triton --rule {rule} --threads 1 {where}", deadline
    )
    return result if isinstance(result, Section) else Section(True, describe_speed(result, rule))


def time_tiles(rehearse: bool, deadline: float) -> Section:
    """The settings of `triton/launching.py` beside others."""
    result = _result(
        f"benchmarks.kernels.triton_tiles {_REHEARSAL if rehearse else '--device cuda'}", deadline
    )
    if isinstance(result, Section):
        return result
    names = list(result["cases"][0])
    cells = [names, ["---"] * len(names)]
    cells += [[f"{it:.4g}" for it in case.values()] for case in result["cases"]]
    lines = [
        "**Tiles:** a step's milliseconds. Each width's first row has the present settings.",
        "",
    ]
    return Section(True, lines + [f"| {' | '.join(row)} |" for row in cells])


def time_choices(compiling: str, rehearse: bool, deadline: float) -> Section:
    """A step with each choice changed. If time runs out, what was measured is still reported."""
    where = "--quick --rounds 1 --shapes small" if rehearse else "--device cuda"
    command = python("-m", "benchmarks.training.choices", "--compile", compiling, *where.split())
    ((status, said),) = run_together([command], deadline)
    lines = ["**A step** with one choice changed, and its speed-up over the defaults:", ""]
    lines += [f"- {line}" for line in said.splitlines() if " ms, " in line]
    ending = ["", "It ran out of time." if status is None else "It failed.", *quoted(said)]
    return Section(status == 0, lines + ending * (status != 0))


def time_training(deadline: float) -> Section:
    """Beside an eager loop of stock TorchRec, which needs FBGEMM's CUDA kernels."""
    flags = "--device cuda --ranks 1 --models dlrm dlrm_dcn --no-memory"
    if isinstance(result := _result(f"benchmarks.training.throughput {flags}", deadline), Section):
        return result
    found = ", ".join(f"{it:.2f}x for `{model}`" for model, it in result["by_model"].items())
    return Section(True, [f"**Against stock TorchRec,** both in fp32: {found}. The goal is 2x."])


def _result(command: str, deadline: float) -> dict[str, Any] | Section:
    ((status, said),) = run_together([python("-m", *command.split(), "--json")], deadline)
    if status != 0:
        ending = "ran out of time" if status is None else "failed"
        return Section(False, [f"**{command.split()[0]}:** {ending}.", *quoted(said)])
    (result,) = (json.loads(line) for line in said.splitlines() if line.startswith('{"'))
    return result


def describe_speed(result: dict[str, Any], rule: str) -> list[str]:
    rival = "EmbeddingBag" if rule == "adam" else "FBGEMM"
    cases = result[rule]["cases"]
    floors = [case["ours_ms"] / case["floor_ms"] for case in cases]
    return [
        f"**Benchmark:** with `{rule}`, `triton` is {result['speedup']:.2f}x as fast as {rival}, "
        f"and takes {statistics.geometric_mean(floors):.2f}x the floor that "
        f"{result['bandwidth'] / 1e9:.0f} GB/s allow (geometric means). The goals are above 1x "
        "FBGEMM's speed and at most 1.5x the floor.",
        "",
        f"| Width | Bag | Ids | Triton, ms | {rival}, ms | Floor, ms |",
        "|---|---|---|---|---|---|",
        *(
            "| {width} | {bag} | {ids} | {ours_ms:.2f} | {theirs_ms:.2f} | {floor_ms:.2f} |".format(
                **case
            )
            for case in cases
        ),
    ]
