"""The `dllm-triton` command."""

import argparse
import importlib.metadata
import logging
import os
import sys
from pathlib import Path
from typing import get_args

from dllm_backend.errors import StartupError
from dllm_backend.launch.repository import SETTINGS_FILE, TEMPLATE, write_repository
from dllm_backend.launch.serve import Addresses, serve
from dllm_backend.settings import Settings, load_settings
from dllm_backend.validation import unknown_name
from dllm_client import DllmError
from dllm_client._commands import add_client_commands

DEFAULT_PORTS = {"http": 8000, "grpc": 8001, "metrics": 8002}


def main() -> int:
    logging.basicConfig(format="dllm-triton: %(message)s")
    arguments, triton_arguments = sys.argv[1:], []
    if arguments[:1] == ["serve"] and "--" in arguments:
        split = arguments.index("--")
        arguments, triton_arguments = arguments[:split], arguments[split + 1 :]
    parser, commands = _build_parser()
    args, unknown = parser.parse_known_args(arguments)
    if unknown:
        flags = commands.choices[args.command]._option_string_actions
        parser.exit(2, f"dllm-triton: {unknown_name('argument', unknown[0], flags)}\n")
    args.triton_arguments = triton_arguments
    try:
        return int(args.run(args) or 0)
    except (StartupError, DllmError) as error:
        print(f"dllm-triton: {error}", file=sys.stderr)
        return 1
    except KeyboardInterrupt:
        return 130
    except BrokenPipeError:
        os.dup2(
            os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno()
        )  # or the exit flush fails too
        return 141


def _build_parser() -> (
    "tuple[argparse.ArgumentParser, argparse._SubParsersAction[argparse.ArgumentParser]]"
):
    parser = argparse.ArgumentParser(
        "dllm-triton", description="Diffusion language models on Triton."
    )
    parser.add_argument(
        "--version", action="version", version=importlib.metadata.version("dllm-triton")
    )
    commands = parser.add_subparsers(dest="command", required=True)

    serving = commands.add_parser(
        "serve",
        help="run tritonserver in the foreground",
        epilog="Arguments after -- go to tritonserver.",
        allow_abbrev=False,
    )
    serving.add_argument(
        "--host", default="127.0.0.1", help="The address to listen on (127.0.0.1)."
    )
    for endpoint, port in DEFAULT_PORTS.items():
        serving.add_argument(f"--{endpoint}-port", type=_port, default=port, help=f"({port})")
    _add_setting_flags(serving)
    serving.set_defaults(run=_serve)

    export = commands.add_parser(
        "export", help="write a model repository for a stock tritonserver", allow_abbrev=False
    )
    export.add_argument("folder", type=Path, metavar="DIR")
    _add_setting_flags(export)
    export.set_defaults(run=_export)

    add_client_commands(commands)
    return parser, commands


def _add_setting_flags(parser: argparse.ArgumentParser) -> None:
    group = parser.add_argument_group(
        "settings", "Each is also a DLLM_ variable and a key of model.json."
    )
    for name, field in Settings.model_fields.items():
        flag, kinds = "--" + name.replace("_", "-"), (field.annotation, *get_args(field.annotation))
        text = f"{field.description} ({'automatic' if field.default is None else field.default})"
        if bool in kinds:
            group.add_argument(flag, action=argparse.BooleanOptionalAction, help=text)
        else:
            choices = "|".join(kind for kind in kinds if isinstance(kind, str))
            group.add_argument(flag, metavar=choices or "VALUE", help=text)


def _settings(args: argparse.Namespace) -> Settings:
    flags = {name: getattr(args, name) for name in Settings.model_fields}
    return load_settings(
        TEMPLATE / SETTINGS_FILE, {k: v for k, v in flags.items() if v is not None}
    )


def _serve(args: argparse.Namespace) -> None:
    ports = {endpoint: getattr(args, f"{endpoint}_port") for endpoint in DEFAULT_PORTS}
    serve(_settings(args), Addresses(args.host, ports), args.triton_arguments)


def _export(args: argparse.Namespace) -> None:
    write_repository(args.folder, _settings(args))
    print(f"Wrote {args.folder}. Serve it with: tritonserver --model-repository {args.folder}")


def _port(text: str) -> int:
    if not text.isdecimal() or not 1 <= int(text) <= 65535:
        raise argparse.ArgumentTypeError(f"{text!r} is not a port from 1 to 65535")
    return int(text)
