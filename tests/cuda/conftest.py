"""Spares Triton's interpreter two chores that take half of its time, and that check nothing."""

import dataclasses
import functools

from triton.runtime import interpreter

_patch_language_once = functools.cache(interpreter._patch_lang)


def _call_within_a_kernel(function, *arguments, **keywords):
    """Triton would patch its whole language anew at each such call."""
    _patch_language_once(function.fn)
    return function.rewrite()(*arguments, **keywords)


interpreter.InterpretedFunction.__call__ = _call_within_a_kernel

# Each integer sum is done again in 64 bits, for an assertion that only a debug build makes.
_builder = interpreter.interpreter_builder
assert not _builder.options.debug
_builder.options = dataclasses.replace(_builder.options, sanitize_overflow=False)
