"""The `dllm-triton` command."""

import argparse
import gc
import importlib.metadata
import logging
import shlex
import sys
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from functools import partial
from pathlib import Path
from typing import Any, get_args

from pydantic import ByteSize, TypeAdapter

from dllm_backend.collector import collect_seldom, collector_paused
from dllm_backend.engine.llm import LocalClient
from dllm_backend.errors import StartupError
from dllm_backend.launch.endpoints import CLOSED_APIS, Addresses, first_free_port
from dllm_backend.launch.vllm_flags import ALIASES, add_pointers
from dllm_backend.logs import start_logging
from dllm_backend.repository import (
    DEFAULT_NAME,
    SETTINGS_FILE,
    SYNC_SUFFIX,
    TEMPLATE,
    settings_files,
    write_repository,
)
from dllm_backend.settings import Settings, load_settings
from dllm_client.commands import cli
from dllm_client.commands.batch.tasks import Options
from dllm_client.commands.target import Target, remote_target
from dllm_client.commands.terminal import harmless
from dllm_client.gateway.access import Access, add_access_flags, add_repeated

DEFAULT_PORTS = {"http": 8000, "grpc": 8001, "metrics": 8002}


def main() -> int:
    logging.basicConfig(format="dllm-triton: %(message)s")
    collect_seldom()
    arguments, triton_arguments = sys.argv[1:], []
    if arguments[:1] == ["serve"] and "--" in arguments:
        split = arguments.index("--")
        arguments, triton_arguments = arguments[:split], arguments[split + 1 :]
    parser, commands = _build_parser()
    parser.set_defaults(triton_arguments=triton_arguments)
    return cli.run_command(parser, commands, arguments, StartupError)


def _build_parser() -> "tuple[argparse.ArgumentParser, cli.Commands]":
    parser = argparse.ArgumentParser(
        "dllm-triton", description="Diffusion language models on Triton."
    )
    parser.add_argument(
        "--version", action="version", version=importlib.metadata.version("dllm-triton")
    )
    commands = parser.add_subparsers(dest="command", required=True)

    serving = cli.add_command(commands, "serve", "run tritonserver in the foreground", _serve)
    serving.epilog = "Arguments after -- go to tritonserver."
    serving.add_argument("served", nargs="?", metavar="MODEL", help="The same as --model.")
    serving.add_argument(
        "--model-repository", type=Path, metavar="DIR", help="Serve what `export` wrote there."
    )
    serving.add_argument("--host", default="127.0.0.1", help="Where to listen (127.0.0.1).")
    for endpoint, port in DEFAULT_PORTS.items():
        serving.add_argument(
            f"--{endpoint}-port", type=cli.port_number, default=port, help=f"({port})"
        )
    text = "For OpenAI's API and the page. `any` takes the first free one from 8080 (off)."
    serving.add_argument("--openai-port", "--port", type=_port_or_any, help=text)
    text = "Open one of Triton's administrative APIs"
    add_repeated(serving, "--open-api", text, choices=CLOSED_APIS)
    add_access_flags(serving)
    cli.add_tracing_flag(serving)
    _add_setting_flags(serving)

    export = cli.add_command(commands, "export", "add a model to a model repository", _export)
    export.add_argument("folder", type=Path, metavar="DIR")
    export.add_argument("--name", default=DEFAULT_NAME, help=f"The model's name ({DEFAULT_NAME}).")
    _add_setting_flags(export)

    check = cli.add_command(commands, "check", "compare served answers with a reference", _check)
    check.add_argument("checked", metavar="MODEL", help="Hub id or folder.")
    check.add_argument("--prompt", action="append", help="A chat message; may be repeated.")
    check.add_argument("--max-tokens", type=int, default=32, help="(32)")
    _add_setting_flags(check)

    gsm8k = cli.add_command(commands, "gsm8k", "score a model on GSM8K", _gsm8k)
    gsm8k.add_argument("checked", metavar="MODEL", help="Hub id or folder.")
    gsm8k.add_argument(
        "--questions", type=Path, metavar="FILE", help="GSM8K's test.jsonl (it is downloaded)."
    )
    gsm8k.add_argument("--limit", type=int, help="Ask only this many questions (all).")
    gsm8k.add_argument("--max-tokens", type=int, help="(1024; 256 under full attention)")
    _add_setting_flags(gsm8k)

    plan = cli.add_command(commands, "plan", "say whether and how a model fits", _plan)
    plan.add_argument("checked", metavar="MODEL", help="Hub id or folder.")
    text = "Of each card, such as 24GB (what is free here)."
    plan.add_argument("--device-memory", type=_byte_size, metavar="SIZE", help=text)
    plan.add_argument("--length", type=_count, help="A request's tokens, in and out (4096).")
    plan.add_argument("--json", action="store_true", help="Print JSON.")
    _add_setting_flags(plan)

    sweep = cli.add_command(
        commands, "sweep", "find the fastest setting that loses nothing", _sweep
    )
    sweep.add_argument("checked", metavar="MODEL", help="Hub id or folder.")
    text = "Prompts, as for generate. A column `expected` holds right answers."
    sweep.add_argument("--input", required=True, metavar="FILE", help=text)
    sweep.add_argument("--prompt-column", metavar="KEY", help="(prompt)")
    sweep.add_argument("--plot", type=Path, metavar="FILE.png", help="Draw the results there.")
    add_repeated(sweep, "--try", "Only this algorithm", metavar="ALGORITHM", dest="tried")
    cli.add_prompt_flags(sweep)
    _add_setting_flags(sweep)

    for client in cli.add_client_commands(commands):
        _add_setting_flags(client, "With --model, it runs in this process. ")
        client.set_defaults(open_target=_open_target)
    cli.add_gateway_command(commands)
    return parser, commands


def _add_setting_flags(parser: argparse.ArgumentParser, lead: str = "") -> None:
    group = parser.add_argument_group(
        "settings", f"{lead}Each is also a DLLM_ variable and a key of model.json."
    )
    for name, field in Settings.model_fields.items():
        flag, kinds = "--" + name.replace("_", "-"), (field.annotation, *get_args(field.annotation))
        text = f"{field.description} ({'automatic' if field.default is None else field.default})"
        if bool in kinds:
            group.add_argument(flag, action=argparse.BooleanOptionalAction, help=text)
        elif name == "lora_modules":
            group.add_argument(flag, nargs="+", action="extend", metavar="NAME=PATH", help=text)
        else:
            choices = "|".join(kind for kind in kinds if isinstance(kind, str))
            group.add_argument(flag, *ALIASES.get(name, ()), metavar=choices or "VALUE", help=text)
    add_pointers(parser)


def _setting_flags(args: argparse.Namespace) -> dict[str, Any]:
    values = {key: getattr(args, key) for key in Settings.model_fields}
    return {key: value for key, value in values.items() if value is not None}


def _settings(args: argparse.Namespace) -> Settings:
    return load_settings(TEMPLATE / SETTINGS_FILE, _setting_flags(args))


def _settings_for_here(args: argparse.Namespace, usual_level: str) -> Settings:
    """For a command that runs the model in this process."""
    settings = _settings(args)
    level = settings.log_level if "log_level" in settings.model_fields_set else usual_level
    start_logging(level, requests=settings.log_requests)
    return settings


def _refuse_settings(args: argparse.Namespace, reason: str) -> None:
    for key in _setting_flags(args):
        raise StartupError(f"--{key.replace('_', '-')} {reason}")


def _serve(args: argparse.Namespace) -> None:
    from dllm_backend.launch.serve import serve  # imports httpx, which would slow every command

    ports = {endpoint: getattr(args, f"{endpoint}_port") for endpoint in DEFAULT_PORTS}
    if args.openai_port:
        is_any = args.openai_port == "any"
        ports["openai"] = (
            first_free_port(Addresses(args.host, ports)) if is_any else args.openai_port
        )
    for name in ("cors_origin", "allowed_host", "openai_tls_cert", "openai_tls_key"):
        if getattr(args, name) and not args.openai_port:
            flag = "--" + name.replace("_", "-")
            raise StartupError(f"{flag} is for the OpenAI gateway, and --openai-port is not set")
    if args.served is not None:
        if args.model not in (None, args.served):
            raise StartupError(f"the model is given twice: {args.served!r} and {args.model!r}")
        args.model = args.served
    if args.model_repository:
        _refuse_settings(args, "can't go with --model-repository; give it to `export`")
    source = args.model_repository or _settings(args)
    addresses = Addresses(args.host, ports)
    serve(source, addresses, args.triton_arguments, Access.of(args), args.open_api)


@contextmanager
def _open_target(args: argparse.Namespace) -> Iterator[Target]:
    if args.model is None:
        _refuse_settings(args, "needs --model: a running server has its own settings")
        with remote_target(args) as target:
            yield target
        return
    if args.url or args.name:
        raise StartupError("--url and --name are for a server, and --model runs without one")
    client = LocalClient(_settings_for_here(args, "warning"))
    with client.engine:
        yield Target(client.send, client.send_async, concurrency=client.engine.window)


def _check(args: argparse.Namespace) -> int:
    with collector_paused():
        from dllm_backend.check.command import check  # imports torch

    args.model = args.checked
    return int(not check(_settings_for_here(args, "warning"), args.prompt, args.max_tokens))


def _gsm8k(args: argparse.Namespace) -> None:
    with collector_paused():
        from dllm_backend.check.gsm8k import score  # imports torch

    args.model = args.checked
    settings = _settings_for_here(args, "info")  # a score is of these settings, so they are shown
    score(settings, args.questions, args.limit, args.max_tokens)


def _plan(args: argparse.Namespace) -> None:
    args.model = args.checked
    settings = _settings_for_here(args, "warning")
    with collector_paused():  # nearly all of its time goes to imports
        from dllm_backend.engine import loading, planning

        checkpoint, _ = loading.open_model(settings)
        print(planning.plan(checkpoint, settings, args.device_memory, args.length, args.json))
        gc.freeze()  # or the exit would walk them all


def _sweep(args: argparse.Namespace) -> None:
    with collector_paused():
        from dllm_backend.check.sweep import EXPECTED, sweep  # imports torch

    args.model = args.checked
    to_prompt, parameters = partial(cli.as_chat, args), cli.read_parameters(args)
    options = Options(to_prompt, parameters, frozenset([EXPECTED]), args.prompt_column)
    sweep(_settings_for_here(args, "warning"), args.input, options, args.tried, args.plot)


def _port_or_any(text: str) -> int | str:
    return text if text == "any" else cli.port_number(text)


def _count(text: str) -> int:
    if not text.isdecimal() or not int(text):
        raise argparse.ArgumentTypeError(f"{text!r} is not a whole number above 0")
    return int(text)


def _byte_size(text: str) -> int:
    with suppress(ValueError):
        if text.strip()[-1:].isalpha():  # a bare 24 would be bytes
            return int(TypeAdapter(ByteSize).validate_python(text))
    raise argparse.ArgumentTypeError(f"{text!r} is not a size with its unit, such as 24GB or 80GiB")


def _export(args: argparse.Namespace) -> None:
    write_repository(args.folder, settings := _settings(args), args.name)
    models, weights = f"{args.name} and {args.name}{SYNC_SUFFIX}", settings.model or "bundled:toy"
    lines = [f"Wrote {models} into {args.folder}, for {weights}."]
    if len(settings_files(args.folder)) > 1 and not settings.max_total_tokens:
        lines.append("Models that share a GPU should each be exported with --max-total-tokens.")
    command = [sys.argv[0], "serve", "--model-repository", str(args.folder)]
    print(harmless("\n".join([*lines, f"Serve it with: {shlex.join(command)}"])))
