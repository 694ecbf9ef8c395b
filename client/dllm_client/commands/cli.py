"""The `dllm-client` command: `generate`, `chat` and `gateway`. `dllm-triton` has them too."""

import argparse
import contextlib
import logging
import os
import signal
import sys
from collections.abc import Callable
from functools import partial
from typing import Any, TypeAlias
from urllib.parse import urljoin, urlsplit

from dllm_client.client import DEFAULT_MODEL, DEFAULT_URL
from dllm_client.commands.batch.lines import read_lines
from dllm_client.commands.batch.results import ResultFile
from dllm_client.commands.batch.run import Batch
from dllm_client.commands.batch.tasks import Options
from dllm_client.commands.chat import Chat, key_and_value
from dllm_client.commands.target import Target, remote_target
from dllm_client.commands.terminal import harmless, show
from dllm_client.commands.watch import watch
from dllm_client.gateway.access import Access, add_access_flags, add_repeated
from dllm_client.protocol.errors import DllmError, InvalidRequest, hint
from dllm_client.protocol.requests import Prompt, own_inputs
from dllm_client.protocol.tracing import ENDPOINT_VARIABLE

Commands: TypeAlias = "argparse._SubParsersAction[argparse.ArgumentParser]"
FLAG_PARAMETERS = {"max_tokens": int, "temperature": float, "top_p": float, "seed": int}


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
        flags = commands.choices[args.command]._option_string_actions
        near = hint(unknown[0].partition("=")[0], flags)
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


def add_command(
    commands: Commands, name: str, text: str, run: Callable[[argparse.Namespace], int | None]
) -> argparse.ArgumentParser:
    parser = commands.add_parser(name, help=text, allow_abbrev=False)
    parser.set_defaults(run=run)
    return parser


def add_client_commands(commands: Commands) -> list[argparse.ArgumentParser]:
    generate = add_command(commands, "generate", "answer a prompt, or a file of them", _generate)
    source = generate.add_mutually_exclusive_group(required=True)
    source.add_argument("prompt", nargs="?", help="A chat message, or - for standard input.")
    source.add_argument(
        "--input", metavar="FILE", help="Text, JSON, CSV or TSV, or - for standard input."
    )
    generate.add_argument(
        "--output", metavar="FILE", help="Results, as JSON Lines (standard output)."
    )
    text = "A key or column that is your data, though named as a parameter"
    add_repeated(generate, "--extra", text, metavar="KEY")
    generate.add_argument(
        "--prompt-column", metavar="KEY", help="The key or column that holds the prompt (prompt)."
    )
    generate.add_argument("--concurrency", type=int, help="Lines at once (32 for a server).")
    generate.add_argument("--watch", action="store_true", help="Show each block as it settles.")
    generate.add_argument("--raw", action="store_true", help="Apply no chat template.")
    add_repeated(generate, "--image", "A picture to show", metavar="FILE")
    chat = add_command(commands, "chat", "hold a conversation", _chat)
    for parser in (generate, chat):
        parser.set_defaults(open_target=remote_target)
        parser.add_argument("--url", help=f"grpc:// or http:// ({DEFAULT_URL}).")
        parser.add_argument("--name", help=f"The model's name on that server ({DEFAULT_MODEL}).")
        add_prompt_flags(parser)
    return [generate, chat]


def add_prompt_flags(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--system", help="A system message.")
    for name, kind in FLAG_PARAMETERS.items():
        parser.add_argument("--" + name.replace("_", "-"), type=kind)
    parser.add_argument("--stop", action="append", help="A stop string; may be repeated.")
    text = "Any other sampling parameter, whose value is JSON or else text"
    add_repeated(parser, "-p --parameter", text, type=key_and_value, metavar="KEY=VALUE")


def add_gateway_command(commands: Commands) -> None:
    gateway = add_command(commands, "gateway", "serve OpenAI's API for a running Triton", _gateway)
    gateway.add_argument("--url", default=DEFAULT_URL, help=f"Triton's address ({DEFAULT_URL}).")
    gateway.add_argument("--host", default="127.0.0.1", help="(127.0.0.1)")
    gateway.add_argument("--port", "--openai-port", type=port_number, default=8080, help="(8080)")
    name = os.environ.get("DLLM_SERVED_MODEL_NAME") or os.environ.get("DLLM_MODEL") or "dllm"
    gateway.add_argument("--served-model-name", default=name, help="What to call the model dllm.")
    gateway.add_argument("--metrics-url", help="Triton's, as http://HOST:8002/metrics, to relay.")
    add_access_flags(gateway)
    add_tracing_flag(gateway)


def add_tracing_flag(parser: argparse.ArgumentParser) -> None:
    text = (
        f"Send OpenTelemetry spans there, as to http://HOST:4318/v1/traces ({ENDPOINT_VARIABLE})."
    )
    parser.add_argument("--otlp-traces-endpoint", type=_export_endpoint, metavar="URL", help=text)


def _export_endpoint(url: str) -> str:
    """The variable is what the exporters read, in this process and in its children."""
    if not url.startswith(("http://", "https://")):
        raise argparse.ArgumentTypeError(f"{url!r} is not a URL such as http://HOST:4318/v1/traces")
    os.environ[ENDPOINT_VARIABLE] = url = (
        url if urlsplit(url).path[1:] else urljoin(url, "v1/traces")
    )
    return url


def port_number(text: str) -> int:
    if not text.isdecimal() or not 1 <= int(text) <= 65535:
        raise argparse.ArgumentTypeError(f"{text!r} is not a port from 1 to 65535")
    return int(text)


def _gateway(args: argparse.Namespace) -> None:
    from dllm_client.gateway.app import make_server

    names = {DEFAULT_MODEL: args.served_model_name}
    server = make_server(
        args.url, names, Access.of(args), args.host, args.port, metrics_url=args.metrics_url
    )
    # uvicorn drains on SIGTERM, and then raises the signal again for this handler.
    signal.signal(signal.SIGTERM, lambda *_: None)
    print(f"dllm-triton gateway: {args.host} port {args.port}, for {args.url}", flush=True)
    server.run()


def _generate(args: argparse.Namespace) -> int:
    if args.raw and args.system:
        raise InvalidRequest("--system needs the chat template, which --raw turns off")
    for name in ("output", "extra", "prompt_column"):
        if getattr(args, name) and not args.input:
            raise InvalidRequest(f"--{name.replace('_', '-')} needs --input")
    if args.input and args.watch:
        raise InvalidRequest("--watch shows one answer, so it can't go with --input")
    if args.concurrency is not None and args.concurrency < 1:
        raise InvalidRequest(f"--concurrency is {args.concurrency}: it must be at least 1")

    def to_prompt(text: str) -> Prompt:
        return text if args.raw else as_chat(args, text)

    parameters = read_parameters(args) | ({"images": args.image} if args.image else {})
    if args.input:
        options = Options(to_prompt, parameters, frozenset(args.extra), args.prompt_column)
        with (results := ResultFile(args.output or "-")).locked():
            batch = Batch(read_lines(args.input, args.prompt_column), results, options)
            with args.open_target(args) as target:
                return int(batch.run(target, args.concurrency or target.concurrency) > 0)
    text = sys.stdin.read().removesuffix("\n") if args.prompt == "-" else args.prompt
    with args.open_target(args) as target:
        _answer(target, to_prompt(text), parameters, watched=args.watch)
    return 0


def _chat(args: argparse.Namespace) -> int:
    with args.open_target(args) as target:
        return Chat(partial(_answer, target), _opening(args), read_parameters(args)).run()


def _answer(
    target: Target, prompt: Prompt, parameters: dict[str, Any], watched: bool = False
) -> str:
    if parameters.get("n", 1) != 1:
        raise InvalidRequest(f"n is {parameters['n']}: this command shows one answer")
    answer = ""
    with contextlib.closing(target.send(own_inputs(prompt, parameters, watched))) as chunks:
        if watched:
            return watch(chunks)
        for chunk in chunks:
            show(chunk.text)
            answer += chunk.text
    show("\n")
    return answer


def as_chat(args: argparse.Namespace, text: str) -> Prompt:
    return [*_opening(args), {"role": "user", "content": text}]


def _opening(args: argparse.Namespace) -> list[dict[str, str]]:
    return [{"role": "system", "content": args.system}] if args.system else []


def read_parameters(args: argparse.Namespace) -> dict[str, Any]:
    flags = {name: getattr(args, name) for name in [*FLAG_PARAMETERS, "stop"]}
    given = {name: value for name, value in flags.items() if value is not None}
    return dict(args.parameter) | given
