"""Spare Triton's interpreter work that has no effect. Import this once TRITON_INTERPRET is set."""

from dataclasses import replace

import triton.language as tl
from triton.runtime import interpreter

# It would compute overflow checks, and then drop them, since `debug` is off.
_builder = interpreter.interpreter_builder
_builder.options = replace(_builder.options, sanitize_overflow=_builder.options.debug)

_patch, _launch = interpreter._patch_lang, interpreter.GridExecutor.__call__
_patched = set()


def _patch_once_a_launch(function):
    """Every call of a helper would patch the whole language again."""
    modules = tuple(any(it is own for it in function.__globals__.values()) for own in (tl, tl.core))
    if modules not in _patched:
        _patched.add(modules)
        return _patch(function)


def _launch_afresh(*arguments, **options):
    _patched.clear()
    return _launch(*arguments, **options)


interpreter._patch_lang = _patch_once_a_launch
interpreter.GridExecutor.__call__ = _launch_afresh
