"""vLLM's flags, for people who know those: some work here, and the rest point to ours."""

import argparse
from typing import Any

ALIASES = {"tensor_parallel_size": ("--tp", "-tp"), "max_running_requests": ("--max-num-seqs",)}
POINTERS = {
    "--max-num-batched-tokens": "use --max-batch-tokens",
    "--enable-prefix-caching": "leave it out, since the prefix cache is on",
    "--no-enable-prefix-caching": "use --no-prefix-cache",
    "--enable-chunked-prefill": "leave it out, or set --chunked-prefill-size",
    "--enforce-eager": "use --no-cuda-graphs",
    "--enable-auto-tool-choice": "leave it out, since tool calls need no flag",
    "--tool-call-parser": "leave it out, since the chat template decides",
    "--reasoning-parser": "leave it out, since the chat template decides",
    "--limit-mm-per-prompt": "use --max-images",
    "--download-dir": "set the variable HF_HUB_CACHE",
    "--ssl-certfile": "use --openai-tls-cert",
    "--ssl-keyfile": "use --openai-tls-key",
    "--allowed-origins": "use --cors-origin",
    "--enable-log-requests": "use --log-requests",
    "--enable-sleep-mode": "set the variable DLLM_ADMIN_KEY",
    "--data-parallel-size": "start a replica for each card, with --device cuda:N",
    "--pipeline-parallel-size": "use --tensor-parallel-size",
}


class _Pointer(argparse.Action):
    def __call__(self, parser: argparse.ArgumentParser, *_: Any, **__: Any) -> None:
        (flag,) = self.option_strings
        parser.exit(2, f"dllm-triton: {flag} is vLLM's; here, {POINTERS[flag]}\n")


def add_pointers(parser: argparse.ArgumentParser) -> None:
    for flag in POINTERS:
        parser.add_argument(flag, action=_Pointer, nargs="*", help=argparse.SUPPRESS)
