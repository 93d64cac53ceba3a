"""Run a command as on a CPU with fewer instructions, in every library that chooses its own.

    python -m benchmarks.limit_isa avx2 python -m benchmarks.kernels.lookup
    python -m benchmarks.limit_isa plain pytest tests/kernels tests/models

`plain` is the path of ARM and of x86 before AVX2. Caches and memory stay this machine's.
"""

import argparse
import os

_AVX2_FEATURES = "avx avx2 bmi bmi2 f16c fma lzcnt popcnt sse3 sse4.1 sse4.2 ssse3"
LIMITS = {
    "avx2": {
        "ATEN_CPU_CAPABILITY": "avx2",
        "MKL_ENABLE_INSTRUCTIONS": "AVX2",
        "ONEDNN_MAX_CPU_ISA": "AVX2",
        "FBGEMM_ENABLE_INSTRUCTIONS": "AVX2",
        "NUMBA_CPU_NAME": "x86-64-v3",
        "NUMBA_CPU_FEATURES": ",".join(f"+{name}" for name in _AVX2_FEATURES.split()),
    },
    "plain": {
        "ATEN_CPU_CAPABILITY": "default",
        "MKL_ENABLE_INSTRUCTIONS": "SSE4_2",
        "ONEDNN_MAX_CPU_ISA": "SSE41",
        "NUMBA_CPU_NAME": "generic",
        "NUMBA_CPU_FEATURES": "",
    },
}


def main() -> None:
    flags = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    flags.add_argument("limit", choices=LIMITS)
    flags.add_argument("program")
    flags.add_argument("arguments", nargs=argparse.REMAINDER)
    given = flags.parse_args()
    os.execvpe(given.program, [given.program, *given.arguments], os.environ | LIMITS[given.limit])


if __name__ == "__main__":
    main()
