"""The `dllm-client` command, and what it shares with `dllm-triton`."""

import argparse
import logging
import os
import sys
from typing import TypeAlias

from dllm_client.commands.definitions import add_client_commands, add_gateway_command
from dllm_client.commands.terminal import harmless
from dllm_client.protocol.errors import DllmError
from dllm_client.protocol.hints import hint

Commands: TypeAlias = "argparse._SubParsersAction[argparse.ArgumentParser]"


def main() -> int:
    logging.basicConfig(format="dllm-client: %(message)s")
    parser = argparse.ArgumentParser("dllm-client", description="Clients of a dllm-triton server.")
    commands = parser.add_subparsers(dest="command", required=True)
    add_client_commands(commands)
    add_gateway_command(commands)
    return run_command(parser, commands, sys.argv[1:])


def run_command(
    parser: argparse.ArgumentParser,
    commands: Commands,
    arguments: list[str],
    *expected: type[Exception],
) -> int:
    """Returns the exit status. An `expected` error is shown without a traceback."""
    expected = (DllmError, *expected)
    args, unknown = parser.parse_known_args(arguments)
    if unknown:
        near = hint(
            unknown[0].partition("=")[0], commands.choices[args.command]._option_string_actions
        )
        parser.exit(2, f"{parser.prog}: unknown argument {unknown[0]!r:.80}{near}\n")
    try:
        return int(args.run(args) or 0)
    except expected as error:
        print(harmless(f"{parser.prog}: {error}"), file=sys.stderr)
        return 1
    except BrokenPipeError:
        # Otherwise the flush at exit fails too.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 141
