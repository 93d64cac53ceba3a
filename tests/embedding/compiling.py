"""Compile the Triton kernels for a GPU that isn't there, as training would call them.

python -m tests.embedding.compiling 90 rules|widths|layers [folder for the PTX]
"""

import json
import re
import subprocess
import sys
import tempfile
from pathlib import Path
from types import SimpleNamespace

import torch
import triton
from triton.backends.compiler import GPUTarget

from recsys import optim
from recsys.embedding import Dtypes
from recsys.embedding.backends.choice import WIDEST_IN_TRITON
from recsys.embedding.backends.triton import launching
from recsys.kernels.triton.attention import attention
from recsys.kernels.triton.dropout import dropout
from recsys.kernels.triton.normalizing import normalize
from recsys.kernels.triton.softmax import sampled_softmax
from tests.support import own_rules
from tests.support.lookups import make_lookup, train
from tests.support.oracle import RULES

BF16 = Dtypes("bf16", "bf16")
ENSEMBLE = optim.EnsembleRowwiseAdagrad
PENALTY = optim.RowwiseRmsprop(weight_decay=0.1)


def every_operation(w, g):
    a = torch.maximum(w.abs().sqrt(), g.exp().log()) - torch.minimum(-w, g.floor()) / g
    b = torch.where(w < g, (w <= 1) * g, (w == g) * w + (w != 2) * g)
    return a.sum(1, keepdim=True) + b.amax(1, keepdim=True) * w


# Width, whether pooled, whether weighted, and options.
CASES = {
    **{name: (128, True, False, {"optimizer": rule()}) for name, rule in RULES.items()},
    "one wide": (1, True, True, {"optimizer": optim.Adam()}),
    "unpooled bf16": (10, False, False, {"optimizer": ENSEMBLE(step_ema=2), "dtype": BF16}),
    "scaling": (16, True, True, {"optimizer": ENSEMBLE(step_mode="scaling"), "dtype": BF16}),
    "idle rows": (16, True, False, {"optimizer": PENALTY, "average": 0.9}),
    "very wide": (5000, True, False, {"optimizer": optim.Lamb()}),
    "many states": (21, True, False, {"optimizer": own_rules.ManyStates()}),
    "every operation": (21, True, False, {"optimizer": own_rules.rule_of(every_operation)}),
}
# Each power of two, and widths that are odd, twice an odd number, and just past a power of two.
WIDTHS = sorted([*(2**n for n in range(12)), 3, 10, 33, 50, 100, 132, 300, 1028, 2047])
_BY_WIDTH = (optim.RowwiseAdagrad(), ENSEMBLE(step_mode="nesterov"), optim.Adam())
WIDTH_CASES = {
    f"{rule.name} {width}": (width, True, False, {"optimizer": rule})
    for width in WIDTHS
    for rule in _BY_WIDTH
} | {"widest": (WIDEST_IN_TRITON, True, False, {"optimizer": optim.Adam()})}


def _compile_only(architecture):
    """From now on a launch adds its kernel to the result, and runs nothing."""
    triton.runtime.driver.set_active(
        SimpleNamespace(
            get_current_device=lambda: 0,
            get_current_stream=lambda device: 0,
            get_current_target=lambda: GPUTarget("cuda", architecture, 32),
        )
    )
    run, used = triton.JITFunction.run, set()
    triton.JITFunction.run = lambda *args, warmup, **kwargs: used.add(
        run(*args, warmup=True, **kwargs)
    )
    launching.require_runnable = lambda device: None
    return used


def _use_layers(size, key, dtype, head, softmax):
    x = torch.randn(32 * size, 3 * head, dtype=dtype, requires_grad=True)
    dropout(x, key, size - 1, -size, 1.5).sum().backward()
    normalize(x, 2.0, 1e-6).sum().backward()
    examples = torch.zeros(len(x)).long(), torch.ones(len(x))
    ids = torch.zeros(size).long() if head > 10 else None
    sampled_softmax(x, x[:size], torch.zeros(size), *examples, ids)
    past = SimpleNamespace(
        positions=torch.zeros(size, 32).long(), times=torch.zeros(size, 32).double()
    )
    bias = torch.zeros(50), torch.zeros(130) if head > 10 else None
    attention(*x.chunk(3, 1), *bias, past, 1, softmax).sum().backward()


def compile_layers(architecture):
    used, kernels, later = _compile_only(architecture), {}, []
    for precision, *form in (
        ("tf32", torch.float32, 64, True),
        ("tf32", torch.bfloat16, 128, False),
        ("ieee", torch.float32, 10, True),
    ):
        used.clear()
        torch.backends.cuda.matmul.fp32_precision = precision
        _use_layers(3, 2**62 + 1, *form)
        kernels[case := f"{precision} {form[1]}"] = set(used)
        for size in (1, 16):
            _use_layers(size, size, *form)
        later += [f"{case}: {kernel.name}" for kernel in used - kernels[case]]
    return kernels, later


def compile_all(architecture, cases):
    """Each case's kernels, and those that later steps of other sizes and rates added."""
    used, kernels, later = _compile_only(architecture), {}, []
    for case, (width, pooled, weighted, options) in cases.items():
        used.clear()
        lookup = make_lookup(("triton", "cpu"), [(9, width), (50, width)], None, pooled, **options)
        train(lookup, 1, batch_size=256, weighted=weighted)
        kernels[case] = set(used)
        for size, lr in ((1, 0.0), (16, 1.0), (33, 1e-3)):
            lookup.shards[0].hyper["lr"] = lr
            train(lookup, 2, batch_size=size, weighted=weighted)
        later += [f"{case}: {kernel.name}" for kernel in used - kernels[case]]
    return kernels, later


def _facts(kernel):
    ptx = kernel.asm["ptx"]
    with tempfile.NamedTemporaryFile() as cubin:
        Path(cubin.name).write_bytes(kernel.asm["cubin"])
        command = [triton.knobs.nvidia.cuobjdump.path, "-res-usage", cubin.name]
        usage = subprocess.run(command, capture_output=True, text=True, check=True).stdout
    return {
        "name": kernel.name,
        "target": re.search(r"\.target (\w+)", ptx)[1],
        "warps": kernel.metadata.num_warps,
        "shared": kernel.metadata.shared,
        "registers": int(re.search(r"REG:(\d+)", usage)[1]),
        "spilled": int(re.search(r"STACK:(\d+)", usage)[1]),
        "barriers": len(re.findall(r"\b(?:bar|barrier)\.sync", ptx)),
        "instructions": sorted({*re.findall(r"^\s*(?:@!?%\w+\s+)?([a-z]\w*\.[\w.]+)", ptx, re.M)}),
    }


if __name__ == "__main__":
    torch.set_num_threads(1)
    architecture, cases = int(sys.argv[1]), {"rules": CASES, "widths": WIDTH_CASES}.get(sys.argv[2])
    kernels, later = compile_all(architecture, cases) if cases else compile_layers(architecture)
    for folder in sys.argv[3:]:
        for case, compiled in kernels.items():
            for kernel in compiled:
                Path(folder, f"{case}-{kernel.name}.ptx").write_text(kernel.asm["ptx"])
    facts = {case: [_facts(kernel) for kernel in compiled] for case, compiled in kernels.items()}
    print(json.dumps({"kernels": facts, "compiled_later": later}))
