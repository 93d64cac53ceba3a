"""A step of `triton` with other sizes of tile, warps and unrolling than its own.

python -m benchmarks.kernels.triton_tiles --device cuda [--widths 16 128]
"""

from unittest import mock

from benchmarks import harness
from benchmarks.kernels.workload import make_batches, make_grad, make_lookup, stepping
from recsys.embedding import TableOptions
from recsys.embedding.backends.triton import launching

TABLES, STEPS = 26, 4
_NAMES = ("VALUES_PER_TILE", "VALUES_PER_WARP", "TOGETHER")
_OTHERS = (
    (256, 256, 4),
    (512, 512, 4),
    (256, 128, 4),
    (1024, 256, 4),
    (128, 256, 2),
    (128, 256, 8),
)


def main() -> None:
    flags = harness.parser(__doc__, rounds=5)
    flags.add_argument("--widths", nargs="+", type=int, default=[16, 64, 128])
    arguments = flags.parse_args()
    device, cases = arguments.device, []
    tables, rows, size = (2, 50, 8) if arguments.quick else (TABLES, 1_000_000, 16_384)
    own = tuple(getattr(launching, name) for name in _NAMES)
    for width in arguments.widths:
        lookup = make_lookup(tables, rows, width, TableOptions(backend="triton"), device)
        grad = make_grad(tables * width, device, size)
        sides = {
            f"bags of {bag}": stepping(
                lookup, make_batches(STEPS, tables, rows, bag, True, device, size), grad
            )
            for bag in (1, 20)
        }
        for values in (own, *_OTHERS[: 1 if arguments.quick else None]):
            settings = dict(zip(_NAMES, values, strict=True))
            with mock.patch.multiple(launching, **settings):
                seconds = harness.take_turns(sides, arguments.rounds)
            times = {name: harness.milliseconds(it, STEPS) for name, it in seconds.items()}
            cases.append({"width": width, **settings, **times})
        lookup.close()
    harness.print_table("Lookup and rowwise Adagrad, in ms a step", cases)
    if arguments.json:
        harness.print_json({"cases": cases})


if __name__ == "__main__":
    main()
