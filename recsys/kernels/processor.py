"""What this CPU can do. Kernels are chosen by this and by shapes, never by timing."""

import math

import llvmlite.binding
import torch

_INSTRUCTIONS = torch.backends.cpu.get_cpu_capability()
"""It follows ATEN_CPU_CAPABILITY, so that setting holds for our choices too."""
_FEATURES = llvmlite.binding.get_host_cpu_features() if _INSTRUCTIONS.startswith("AVX") else {}

AVX512 = _INSTRUCTIONS == "AVX512"
AVX2 = AVX512 or _INSTRUCTIONS == "AVX2"

SUMMED_LANES = 128 if AVX512 else 64 if AVX2 else 32
"""Floats in eight vector registers: as many running sums as keep the adders busy."""

SKIPS_ZEROS = _FEATURES.get("avx512vbmi2", False) if AVX512 else AVX2
"""Whether our product suits it. The first CPUs with AVX-512 lack the cache for its wide tiles."""
_IS_AMD = _FEATURES.get("sse4a", False)
MKL_IS_SLOW_FROM = math.inf if not _IS_AMD else 0 if _FEATURES.get("avx512f") else 1 << 21
"""Weights in a layer. On an AMD with AVX-512, MKL leaves that unused, and trails oneDNN even when
both are held to AVX2. On Zen 3 it trails only in the largest layers."""
BF16 = AVX512 and _FEATURES.get("avx512bf16", False)
