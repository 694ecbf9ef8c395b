"""Compiles a Triton kernel for a GPU that is not here, from the very call that would launch it."""

import re
import subprocess
import tempfile
from contextlib import contextmanager
from dataclasses import dataclass
from unittest import mock

import triton
from triton.backends.compiler import GPUTarget
from triton.compiler import ASTSource, make_backend
from triton.runtime.jit import JITFunction, create_function_from_signature

from dllm_backend.kernels import target as targets


@dataclass
class Compiled:
    name: str
    capability: int
    shared_bytes: int
    spilled_bytes: int
    asm: dict


@contextmanager
def compiled_for(capability):
    """Each launch within adds to the list. Triton's own binder specialises its arguments."""
    target, kernels = GPUTarget("cuda", capability, 32), []
    backend = make_backend(target)

    def compile_instead(kernel, *arguments, grid, warmup, **keywords):
        bind = create_function_from_signature(kernel.signature, kernel.params, backend)
        bound, specialization, options = bind(*arguments, **keywords)
        options, *source = kernel._pack_args(backend, keywords, bound, specialization, options)
        binary = triton.compile(ASTSource(kernel, *source), target, vars(options))
        spilled = _stack_bytes(binary.asm["cubin"])
        kernels.append(
            Compiled(binary.name, capability, binary.metadata.shared, spilled, binary.asm)
        )

    with (
        mock.patch.object(JITFunction, "run", compile_instead),
        mock.patch.object(targets, "IS_INTERPRETED", True),  # so that a CPU takes the CUDA path
        mock.patch.object(targets, "capability", return_value=divmod(capability, 10)),
    ):
        yield kernels


def _stack_bytes(cubin):
    with tempfile.NamedTemporaryFile() as file:
        file.write(cubin)
        file.flush()
        command = [triton.knobs.nvidia.cuobjdump.path, "--dump-resource-usage", file.name]
        return int(re.search(r"STACK:(\d+)", subprocess.check_output(command, text=True))[1])
