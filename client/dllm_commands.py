"""Where both commands start. It stands outside the packages, whose imports take a while."""

import importlib
import os
import signal

INTERRUPTED = 130


def dllm_triton() -> int:
    return _run("dllm_backend.launch.cli")


def dllm_client() -> int:
    return _run("dllm_client.commands.cli")


def _run(name: str) -> int:
    # A KeyboardInterrupt inside an import ends in a traceback, often as some other error.
    if (usual := signal.getsignal(signal.SIGINT)) is signal.default_int_handler:
        signal.signal(signal.SIGINT, lambda *_: os._exit(INTERRUPTED))
    module = importlib.import_module(name)
    try:
        signal.signal(signal.SIGINT, usual)
        return int(module.main())
    except KeyboardInterrupt:
        return INTERRUPTED
